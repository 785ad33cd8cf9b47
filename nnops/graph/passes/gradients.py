"""Replacing each `gradients` node by the nodes that compute it, so that no engine has to."""

import operator
from collections.abc import Hashable, Sequence

from nnops.graph.backward import or_zeros, pull_back
from nnops.graph.build import apply
from nnops.graph.compose import as_tensor
from nnops.graph.passes.decomposition import Supports, decompose
from nnops.graph.passes.hoisting import hoist
from nnops.graph.program import Program, reapplied, rewrite, with_body
from nnops.graph.registry import PRIMITIVES
from nnops.graph.sizes import Dim
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order


def translate(program: Program, supports: Supports) -> Program:
    """`program` with no `gradients`, and with what an engine or exporter lacks decomposed."""
    program = hoist(program)
    # A recurrence is differentiated in the form in which it runs, or it would run twice.
    program = decompose(
        program, lambda node: node.primitive not in ("rnn", "masked_rnn") or supports(node)
    )
    return decompose(_with_shared_scans(expand(program)), supports)


def has_gradients(program: Program) -> bool:
    return any(node.primitive == "gradients" for node in program.all_nodes())


def expand(program: Program) -> Program:
    """`program` with no `gradients`. Inner ones go first, so any order works."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | list[Tensor] | None:
        if node.primitive == "gradients":
            return _gradients(*inputs)
        return with_body(node, inputs, expand)

    return program.rewritten(rule) if has_gradients(program) else program


def _gradients(loss: Tensor, *targets: Tensor) -> list[Tensor]:
    found = pull_back([(loss, as_tensor(1, loss.dtype))], targets)
    return _tidied(list(map(or_zeros, found, targets)), topological_order([loss, *targets]))


def _tidied(gradients: list[Tensor], forward: Sequence[Tensor]) -> list[Tensor]:
    """The same bits for less work and memory.

    Each size is read once, from the first tensor that has it, so none is kept for its shape alone.
    A broadcast is put off for as long as elementwise nodes can do without it.
    """
    first: dict[Dim, tuple[Tensor, int]] = {}
    for node in forward:
        for axis, size in enumerate(node.sizes):
            if node.shape[axis] is None:
                first.setdefault(size, (node, axis))
    read: dict[Dim, Tensor] = {}

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if node.primitive == "identity":
            return inputs[0]
        if node.primitive == "size":
            size = inputs[0].sizes[node.attrs["axis"]]
            source, axis = first.get(size, (inputs[0], node.attrs["axis"]))
            return read.setdefault(size, apply("size", source, axis=axis))
        wide = [x for x in inputs if x.primitive == "broadcast_to" and x.sizes == node.sizes]
        if not wide or not PRIMITIVES[node.primitive].is_elementwise:
            return None
        thin = reapplied(node, [x.inputs[0] if x in set(wide) else x for x in inputs])
        return thin if thin.sizes == node.sizes else reapplied(wide[0], [thin, *wide[0].inputs[1:]])

    done = {node: node for node in forward}
    new = rewrite(topological_order(gradients, done), rule, done)
    return [new[gradient] for gradient in gradients]


def _with_shared_scans(program: Program) -> Program:
    """A scan's gradient runs it again, with its carries as further results. One run serves both."""

    def loop(node: Tensor) -> Hashable:
        return tuple(map(id, (*node.inputs, *node.attrs["body"].inputs))), node.attrs["reverse"]

    scans = sorted(program.find("scan"), key=lambda node: len(node.parts or ()))
    fullest = {loop(node): node for node in scans}
    made: dict[Tensor, Tensor] = {}

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if node.primitive != "scan":
            return None
        full = fullest[loop(node)]
        if not all(map(operator.is_, node.attrs["body"].outputs, full.attrs["body"].outputs)):
            return None
        return made.setdefault(full, reapplied(full, inputs))

    return program.rewritten(rule) if len(fullest) < len(scans) else program
