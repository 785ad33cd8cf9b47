"""Moving out of a scan what does not depend on its carry, to be done for all steps at once.

A product of each step's input becomes one large product, and so do its gradients.
"""

from nnops.graph.build import apply, recording
from nnops.graph.compose import reshaped, sizes_of
from nnops.graph.primitives.loops import Loop, split_inputs
from nnops.graph.program import Program, reapplied, rewrite, with_body
from nnops.graph.registry import PRIMITIVES
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order

_WORTH_MOVING = ("matmul", "take")
_REDUCING = ("sum", "max", "min")


def hoist(program: Program) -> Program:
    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | list[Tensor] | None:
        inner = with_body(node, inputs, hoist)
        return _hoisted(inner) if inner is not None and inner.primitive == "scan" else inner

    has_scans = any(node.primitive == "scan" for node in program.all_nodes())
    return program.rewritten(rule) if has_scans else program


def _hoisted(scan: Tensor) -> Tensor | list[Tensor]:
    body, count, sequences = (scan.attrs[key] for key in ("body", "carries", "sequences"))
    if body.find("gradients"):  # which must see the whole way from its targets
        return scan
    pairs = list(zip(body.inputs, scan.inputs, strict=True))
    first, stepped, captured = map(dict, split_inputs(pairs, count, sequences))
    fixed = captured | {node: node for node in body.find("constant")}
    whole, gains = dict(stepped), set[Tensor]()  # each node at all steps; those past a product
    for node in body.nodes:
        is_free = all(x in whole or x in fixed for x in node.inputs)
        if is_free and node.inputs and (found := _at_all_steps(node, whole, fixed)) is not None:
            whole[node] = found
            if node.primitive in _WORTH_MOVING or not gains.isdisjoint(node.inputs):
                gains.add(node)
    if not gains:
        return scan

    # Slices stay inside, where they cost nothing and their gradients are joined at each step.
    ends = {node for node in gains if node.primitive != "index"}
    nodes = topological_order(body.outputs, ends)
    loop = Loop(scan.attrs["reverse"])
    given = {x: loop.carry(initial) for x, initial in first.items()} | captured
    given |= {x: loop.step(whole[x]) for x in (*stepped, *(x for x in nodes if x in ends))}
    with recording() as loop.inside:
        new = rewrite(nodes, given=given)
    outputs = [new[y] for y in body.outputs]
    finals, stacks = loop.close(outputs[:count], outputs[count:])
    return [*finals, *stacks]


def _at_all_steps(
    node: Tensor, whole: dict[Tensor, Tensor], fixed: dict[Tensor, Tensor]
) -> Tensor | None:
    """`node` with time as a new first axis, if that takes no more memory than its operands do."""
    name, attrs, (x, *rest) = node.primitive, node.attrs, node.inputs
    inputs = [whole[x] if x in whole else fixed[x] for x in node.inputs]
    if PRIMITIVES[name].is_elementwise:
        if not any(x in whole and x.sizes == node.sizes for x in node.inputs):
            return None
        for i, x in enumerate(node.inputs):
            if x in whole and x.ndim < node.ndim:
                steps, *sizes = sizes_of(inputs[i])
                inputs[i] = reshaped(inputs[i], [steps, *[1] * (node.ndim - x.ndim), *sizes])
        return reapplied(node, inputs)
    if name == "take" and x in fixed and rest[0] in whole and not attrs["axis"] and x.ndim < 3:
        return reapplied(node, inputs)
    if name == "matmul" and x in whole and rest[0] in fixed and rest[0].ndim == 2:
        return reapplied(node, inputs)
    if not all(x in whole for x in node.inputs):
        return None
    if name in _REDUCING:
        return apply(name, *inputs, **{**attrs, "axes": tuple(i + 1 for i in attrs["axes"])})
    if name == "index":
        return apply(name, *inputs, entries=((None, None, None), *attrs["entries"]))
    return apply(name, *inputs, axis=attrs["axis"] + 1) if name == "concatenate" else None
