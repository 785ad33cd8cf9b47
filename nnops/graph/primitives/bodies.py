"""The body of a loop or a branch: a closed program, which takes what it captures as inputs."""

from collections.abc import Iterable, Sequence

from nnops.errors import DTypeError, ShapeError
from nnops.graph.build import apply, make_placeholder
from nnops.graph.program import Program, Rule, rewrite, with_body
from nnops.graph.sizes import Dim, roots
from nnops.graph.spec import Spec, compatible
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import post_order, topological_order


def closed(
    fed: Sequence[Tensor], bodies: Sequence[Sequence[Tensor]], inside: Iterable[Tensor] = ()
) -> tuple[list[Program], list[Tensor]]:
    """A program for each of `bodies`' outputs, and the captures that they take after `fed`.

    They hold the nodes that are `inside`, and whatever depends on those or on `fed`.
    """
    outputs = [y for body in bodies for y in body]
    varying = _varying(topological_order(outputs), {*fed, *inside})
    nodes = post_order(outputs, lambda node: node.inputs if node in varying else ())
    captures = {x: stand_in(x) for x in nodes if x not in varying and x.primitive != "constant"}
    new, inputs = rewrite(nodes, given=captures), [*fed, *captures.values()]
    return [Program.of(inputs, [new[y] for y in body]) for body in bodies], list(captures)


def _varying(order: Sequence[Tensor], varying: set[Tensor]) -> set[Tensor]:
    targets: set[Tensor] = set()
    while True:
        for node in order:
            if not (varying.isdisjoint(node.inputs) and targets.isdisjoint(node.inputs)):
                varying.add(node)
        count, inner = len(targets) + len(varying), [node for node in order if node in varying]
        # A gradient needs the whole way from its target, and a foreign function's needs its tape.
        targets.update(x for y in inner if y.primitive == "gradients" for x in y.inputs[1:])
        varying.update(y.inputs[0].inputs[0] for y in inner if y.primitive == "opaque_gradient")
        if len(targets) + len(varying) == count:
            # A group of results cannot be handed in, so its items go where it is.
            return varying - {
                y for y in inner if y.primitive == "item" and y.inputs[0] not in varying
            }


def stand_in(x: Tensor) -> Tensor:
    inner = make_placeholder(Spec(x.sizes, x.dtype))
    inner.symbolic = x.symbolic
    return inner


def inlined(body: Program, inputs: Sequence[Tensor], rule: Rule | None = None) -> list[Tensor]:
    """The outputs of `body`, as nodes on `inputs`."""
    new = rewrite(body.nodes, rule, dict(zip(body.inputs, inputs, strict=True)))
    return [new[y] for y in body.outputs]


def rerun(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
    """The rule by which a gradient runs a body again, which a random foreign function cannot be."""
    if node.primitive == "opaque":
        return apply("opaque", *inputs, **{**node.attrs, "is_rerun": True})
    return with_body(node, inputs, lambda body: body.rewritten(rerun))


def is_closed(body: object) -> bool:
    if not isinstance(body, Program) or body.updates:
        return False
    leaves = {node for node in body.nodes if not node.inputs and node.primitive != "constant"}
    return leaves <= set(body.inputs)


def expect_fit(body: Program, given: Sequence[Spec]) -> None:
    if len(given) != len(body.inputs):
        raise ShapeError(f"cannot give {len(given)} inputs to a body with {len(body.inputs)}")
    for i, (inner, (shape, dtype)) in enumerate(zip(body.inputs, given, strict=True)):
        if not compatible(inner.shape, shape):
            raise ShapeError(f"expects input {i} of its body to be {inner.shape}, got {shape}")
        if dtype != inner.dtype:
            raise DTypeError(f"has {dtype} outside its body for {inner.dtype} inside")


def sizes_in(x: Tensor) -> Sequence[Dim]:
    """Those of its axes, and those that it holds."""
    return x.sizes if x.symbolic is None else (*x.sizes, *x.symbolic.flat)


def result_specs(
    body: Program,
    results: Sequence[Tensor],
    shapes: Sequence[Sequence[Dim]],
    captures: Sequence[Tensor],
) -> list[Spec]:
    """Some of `body`'s nodes, in terms of the sizes outside it, where those decide them.

    `shapes` are those of the inputs before the captures, whose values change and so decide nothing.
    """
    changing = body.inputs[: len(shapes)]
    inner = [*(x.sizes for x in changing), *map(sizes_in, body.inputs[len(shapes) :])]
    outer = [*shapes, *map(sizes_in, captures)]
    if inner != outer and any(None in y.shape for y in results):
        given = [make_placeholder(Spec(n, x.dtype)) for n, x in zip(shapes, changing, strict=True)]
        results = inlined(Program.of(body.inputs, results), [*given, *captures])
    decided = set(roots([n for sizes in outer for n in sizes]))
    return [
        Spec([n if decided.issuperset(roots([n])) else None for n in y.sizes], y.dtype)
        for y in results
    ]
