"""`scan`, the loop along a sequence, and the way to build one."""

from collections.abc import Sequence
from typing import Any, TypeVar

from nnops.errors import ShapeError
from nnops.graph.backward import blocked_sum, or_zeros, pull_back
from nnops.graph.build import apply, items, make_placeholder
from nnops.graph.primitives.bodies import closed, expect_fit, is_closed, rerun, result_specs
from nnops.graph.primitives.checks import ANY, at_least, expect_shape, flag, natural, shared_dtype
from nnops.graph.primitives.products import summed_product
from nnops.graph.program import Program, rewrite
from nnops.graph.registry import PRIMITIVES, Backward, Gradients, define
from nnops.graph.sizes import roots
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order

Value = TypeVar("Value")
# A size: known, or that of a node's input and axis, or `None` if it is neither.
Source = int | tuple[int, int] | None

# Slower to compute again than to read back. To print again would only confuse.
_SLOW = {
    *("exp", "log", "tanh", "sigmoid", "erf", "logaddexp", "softmax", "log_softmax", "sum"),
    "debug_print",
}


def split_inputs(
    inputs: Sequence[Value], carries: int, sequences: int
) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """The carries, the sequences and the captures."""
    return inputs[:carries], inputs[carries : carries + sequences], inputs[carries + sequences :]


def step_count(lengths: Sequence[int]) -> int:
    if len(set(lengths)) > 1:
        raise ShapeError(f"expects sequences of one length, got {list(lengths)}")
    return lengths[0]


def size_sources(scan: Tensor) -> list[list[Source]]:
    """Where to find the sizes of each stacked result without taking a step."""
    places = {n: (i, axis) for i, x in enumerate(scan.inputs) for axis, n in enumerate(x.sizes)}
    results = (scan.parts or ())[scan.attrs["carries"] :]
    return [[n if isinstance(n, int) else places.get(n) for n in sizes] for sizes, _ in results]


class Loop:
    """Builds a scan. Write one step on what `carry` and `step` give, then `close` it.

    The step may use any other tensor. What does not vary between steps stays outside the loop.
    """

    def __init__(self, reverse: bool = False) -> None:
        self._reverse = reverse
        self.carries: dict[Tensor, Tensor] = {}
        self._sequences: dict[Tensor, Tensor] = {}
        # What must run at each step, though its inputs do not vary.
        self.inside: set[Tensor] = set()

    def carry(self, initial: Tensor) -> Tensor:
        self.carries[inner := make_placeholder(Spec(initial.sizes, initial.dtype))] = initial
        return inner

    def step(self, sequence: Tensor) -> Tensor:
        inner = make_placeholder(Spec(sequence.sizes[1:], sequence.dtype))
        self._sequences[inner] = sequence
        return inner

    def close(
        self, carries: Sequence[Tensor], results: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The final carries and the stacked results, from their values after one step."""
        computed = [y for y in dict.fromkeys(results) if y not in self._sequences]
        read = set(topological_order([*carries, *computed]))
        sequences = [x for x in self._sequences if x in read] or list(self._sequences)[:1]
        fed = self.carries | {x: self._sequences[x] for x in sequences}
        (body,), captures = closed(list(fed), [[*carries, *computed]], self.inside)
        counts = {"carries": len(self.carries), "sequences": len(sequences)}
        node = apply("scan", *fed.values(), *captures, body=body, reverse=self._reverse, **counts)
        found = items(node)
        stacked = {**self._sequences, **dict(zip(computed, found[len(carries) :], strict=True))}
        return found[: len(carries)], [stacked[y] for y in results]


def expect_same_carries(old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Spec]:
    for before, after in zip(old, new, strict=False):
        expect_shape("a new carry", after, before.shape)
        shared_dtype(ANY, before, after)
    return [Spec(x.sizes, x.dtype) for x in old]


def _scan(*inputs: Tensor, body: Program, carries: int, sequences: int, **_: Any) -> list[Spec]:
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    if len(body.outputs) < carries or len(stepped) != sequences or not all(x.ndim for x in stepped):
        raise ShapeError(
            f"cannot give {carries} carries and {sequences} sequences among {len(inputs)} inputs "
            f"to a body with {len(body.outputs)} outputs"
        )
    step_count([x.shape[0] for x in stepped if x.shape[0] is not None] or [0])
    steps = [Spec(x.shape[1:], x.dtype) for x in stepped]
    expect_fit(body, [*(x.spec for x in first), *steps, *(x.spec for x in captures)])
    shapes = [*(x.sizes for x in first), *(x.sizes[1:] for x in stepped)]
    results = result_specs(body, body.outputs[carries:], shapes, captures)
    stacked = [Spec([stepped[0].sizes[0], *sizes], dtype) for sizes, dtype in results]
    return [*expect_same_carries(first, body.outputs), *stacked]


def _scan_gradient(
    back: Backward, *inputs: Tensor, body: Program, carries: int, sequences: int, reverse: bool
) -> Gradients:
    """A scan the other way. It takes what was costly from the first, and redoes the rest."""
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    loop = Loop(not reverse)
    own = [make_placeholder(Spec(x.sizes, x.dtype)) for x in first]
    own += [*map(loop.step, stepped), *(apply("identity", x) for x in captures)]
    new = rewrite(body.nodes, rerun, dict(zip(body.inputs, own, strict=True)))
    floats = [i for i, x in enumerate(first) if x.dtype.kind == "f"]
    seeds = {i: loop.carry(or_zeros(back.gradients[i], first[i])) for i in floats}
    for i, dy in enumerate(back.gradients[carries:], carries):
        if dy is not None:
            seeds[i] = loop.step(dy)
    targets = floats + [i for i in range(carries, len(inputs)) if back.wanted[i]]
    pulled = pull_back(
        [(new[body.outputs[i]], dy) for i, dy in seeds.items()], [own[i] for i in targets], True
    )
    found = {i: dx for i, dx in zip(targets, pulled, strict=True) if dx is not None}

    # A sequence's gradient is stacked, and a capture's is summed over the steps. Where that is a
    # product or a sum already, its operands are stacked, for one large product or sum afterwards.
    totals = {i: or_zeros(found.get(i), own[i]) for i in floats}
    later: list[tuple[int, Tensor, Sequence[Tensor]]] = []
    for i, dx in found.items():
        if carries <= i < carries + sequences:
            later.append((i, dx, [dx]))
        elif i >= carries:
            for term in _terms(dx):
                if operands := _operands_to_stack(term):
                    later.append((i, term, operands))
                elif i in totals:
                    totals[i] += term
                else:
                    totals[i] = loop.carry(or_zeros(None, inputs[i])) + term
    outputs = [*totals.values(), *(x for *_, xs in later for x in xs)]

    kept = {new[x]: x for x in _worth_keeping(body, carries)}
    nodes = topological_order(outputs, {*own, *kept})
    read = [node for node in nodes if node in kept]
    recording = Program.of(body.inputs, [*body.outputs, *map(kept.__getitem__, read)])
    attrs = {"carries": carries, "sequences": sequences, "reverse": reverse}
    history = items(apply("scan", *inputs, body=recording, **attrs))[len(body.outputs) :]
    given = {x: x for x in own} | dict(zip(read, map(loop.step, history), strict=True))
    outputs = list(map(rewrite(nodes, given=given).__getitem__, outputs))
    finals, stacks = loop.close(outputs[: len(totals)], outputs[len(totals) :])

    gradients, remaining = dict(zip(totals, finals, strict=True)), iter(stacks)
    for i, term, operands in later:
        whole = [next(remaining) for _ in operands]
        part = whole[0] if i < carries + sequences else _summed_over_steps(term, *whole)
        gradients[i] = gradients[i] + part if i in gradients else part
    return [gradients.get(i) for i in range(len(inputs))]


def _worth_keeping(body: Program, carries: int) -> list[Tensor]:
    """The carries, and the costly values that have one shape at all steps."""
    steady = set(roots([n for x in body.inputs for n in x.sizes]))
    costly = (
        node
        for node in body.nodes
        if node.inputs and node.parts is None
        if node.primitive in _SLOW or PRIMITIVES[node.primitive].is_costly
    )
    return [*body.inputs[:carries], *(x for x in costly if steady.issuperset(roots(x.sizes)))]


def _terms(total: Tensor) -> list[Tensor]:
    terms = []
    while total.primitive == "add" and all(x.sizes == total.sizes for x in total.inputs):
        total, last = total.inputs
        terms.append(last)
    return [total, *reversed(terms)]


def _operands_to_stack(term: Tensor) -> Sequence[Tensor]:
    if term.primitive == "matmul" and term.ndim == 2 and term.inputs[0].primitive == "transpose":
        left, right = term.inputs
        return [left.inputs[0], right] if left.attrs["axes"] == (1, 0) else ()
    return term.inputs if term.primitive == "blocked_sum" else ()


def _summed_over_steps(term: Tensor, *stacks: Tensor) -> Tensor:
    if term.primitive == "matmul":
        return summed_product(*stacks)
    keepdims = term.attrs["keepdims"]
    total = blocked_sum(stacks[0], [0, *(axis + 1 for axis in term.attrs["axes"])], keepdims)
    return total[0] if keepdims else total


# (*carries, *sequences, *captures) -> (*final carries, *stacked results). The body takes the
# carries, one step of each sequence and the captures, and gives the new carries and one step of
# each result. Time is axis 0, and the results keep the sequences' order even with `reverse`.
define(
    "scan",
    _scan,
    attrs={"body": is_closed, "carries": natural, "sequences": at_least(1), "reverse": flag},
    gradient=_scan_gradient,
    is_costly=True,
    is_internal=True,
)
