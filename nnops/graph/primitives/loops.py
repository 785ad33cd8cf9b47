"""`scan`, the one loop, and the way to build one."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from nnops.errors import DTypeError, ShapeError
from nnops.graph.backward import blocked_sum, or_zeros, pull_back
from nnops.graph.build import apply, items, make_placeholder
from nnops.graph.compose import as_tensor
from nnops.graph.primitives.checks import at_least, expect_shape, flag, natural
from nnops.graph.primitives.products import summed_product
from nnops.graph.program import Program, rewrite
from nnops.graph.registry import Backward, Gradients, define
from nnops.graph.sizes import Dim, known, roots
from nnops.graph.spec import BOOL, INT64, Spec
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import post_order, topological_order

Value = TypeVar("Value")


def split_inputs(
    inputs: Sequence[Value], carries: int, sequences: int
) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """The carries, the sequences and the captures."""
    return inputs[:carries], inputs[carries : carries + sequences], inputs[carries + sequences :]


def step_count(lengths: Sequence[int]) -> int:
    if len(set(lengths)) > 1:
        raise ShapeError(f"expects sequences of one length, got {list(lengths)}")
    return lengths[0]


class Loop:
    """Builds a scan. Write one step on what `carry` and `step` give, then `close` it.

    The step may use any other tensor. What does not vary between steps stays outside the loop.
    """

    def __init__(self, reverse: bool = False) -> None:
        self._reverse = reverse
        self._carries: dict[Tensor, Tensor] = {}
        self._sequences: dict[Tensor, Tensor] = {}

    def carry(self, initial: Tensor) -> Tensor:
        self._carries[inner := make_placeholder(Spec(initial.sizes, initial.dtype))] = initial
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
        fed = {**self._carries, **self._sequences}
        (body,), captures = closed(list(fed), [[*carries, *computed]])
        node = apply(
            "scan",
            *fed.values(),
            *captures,
            body=body,
            carries=len(self._carries),
            sequences=len(self._sequences),
            reverse=self._reverse,
        )
        found = items(node)
        stacked = {**self._sequences, **dict(zip(computed, found[len(carries) :], strict=True))}
        return found[: len(carries)], [stacked[y] for y in results]

    def close_while(self, carries: Sequence[Tensor], max_steps: Tensor) -> list[Tensor]:
        """The final carries of a loop with no sequences, which runs while the first carry holds."""
        first = next(iter(self._carries))
        self._carries[first] = self._carries[first] & (max_steps > 0)
        taken = self.carry(as_tensor(0, INT64)) + 1
        outputs = [carries[0] & (taken < max_steps), *carries[1:], taken]
        (body,), captures = closed(list(self._carries), [outputs])
        return items(apply("while", *self._carries.values(), *captures, body=body))[:-1]


def choice(
    condition: Tensor, sides: Sequence[Sequence[Tensor]], inside: Iterable[Tensor]
) -> list[Tensor]:
    """The first of two `sides` if `condition` holds, else the second. Each runs its `inside`."""
    (if_true, if_false), captures = closed([], sides, inside)
    return items(apply("cond", condition, *captures, if_true=if_true, if_false=if_false))


def closed(
    fed: Sequence[Tensor], bodies: Sequence[Sequence[Tensor]], inside: Iterable[Tensor] = ()
) -> tuple[list[Program], list[Tensor]]:
    """A program for each of `bodies`' outputs, and the captures that they take after `fed`.

    They hold the nodes that are `inside`, and whatever depends on those or on `fed`.
    """
    outputs, varying = [y for body in bodies for y in body], {*fed, *inside}
    order, targets = topological_order(outputs), set[Tensor]()
    while True:
        for node in order:
            if not (varying.isdisjoint(node.inputs) and targets.isdisjoint(node.inputs)):
                varying.add(node)
        # A gradient that is taken inside needs the whole way from its target.
        wrt = {
            x for y in order if y.primitive == "gradients" and y in varying for x in y.inputs[1:]
        }
        if wrt <= targets:
            break
        targets = wrt
    # A group of results cannot be handed in, so each of its items goes where the group is.
    varying -= {y for y in order if y.primitive == "item" and y.inputs[0] not in varying}
    nodes = post_order(outputs, lambda node: node.inputs if node in varying else ())
    captures = {x: stand_in(x) for x in nodes if x not in varying and x.primitive != "constant"}
    new, inputs = rewrite(nodes, given=captures), [*fed, *captures.values()]
    return [Program.of(inputs, [new[y] for y in body]) for body in bodies], list(captures)


def expect_condition(x: Tensor) -> None:
    if x.spec != ((), BOOL):
        raise DTypeError(f"expects one boolean as its condition, got {x!r}")


def either(a: Spec, b: Spec) -> Spec:
    """What is known of a value that is one of two."""
    if len(a.shape) != len(b.shape) or a.dtype != b.dtype:
        raise ShapeError("needs one rank and dtype on both sides")
    pairs = zip(a.shape, b.shape, strict=True)
    return Spec([m if m == n and known(m) == known(n) else None for m, n in pairs], a.dtype)


def stand_in(x: Tensor) -> Tensor:
    inner = make_placeholder(Spec(x.sizes, x.dtype))
    inner.symbolic = x.symbolic
    return inner


def _scan(*inputs: Tensor, body: Program, carries: int, sequences: int, **_: Any) -> list[Spec]:
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    counts_fit = len(body.inputs) == len(inputs) and len(body.outputs) >= carries
    if not counts_fit or len(stepped) != sequences or not all(x.ndim for x in stepped):
        raise ShapeError(
            f"cannot give {carries} carries and {sequences} sequences among {len(inputs)} inputs "
            f"to a body with {len(body.inputs)} inputs and {len(body.outputs)} outputs"
        )
    for i, (inner, x) in enumerate(zip(body.inputs, inputs, strict=True)):
        time = stepped[0].shape[:1] if carries <= i < carries + sequences else ()
        expect_shape(f"input {i}", x, (*time, *inner.shape))
    for x, new in zip(first, body.outputs, strict=False):
        expect_shape("a new carry", new, x.shape)
    pairs = [*zip(inputs, body.inputs, strict=True), *zip(first, body.outputs, strict=False)]
    for x, inner in pairs:
        if x.dtype != inner.dtype:
            raise DTypeError(f"has {x.dtype} outside its body for {inner.dtype} inside")
    shapes = [*(x.sizes for x in first), *(x.sizes[1:] for x in stepped)]
    results = _step_results(body, carries, shapes, captures)
    stacked = [Spec([stepped[0].sizes[0], *sizes], dtype) for sizes, dtype in results]
    return [*(Spec(x.sizes, x.dtype) for x in first), *stacked]


def _step_results(
    body: Program, carries: int, shapes: Sequence[Sequence[Dim]], captures: Sequence[Tensor]
) -> list[Spec]:
    """One step of each result, in terms of the sizes outside the loop, where those decide it.

    `shapes` are those of the carries and the steps, whose values change and so decide nothing.
    """

    def sizes_in(x: Tensor) -> Sequence[Dim]:
        return x.sizes if x.symbolic is None else (*x.sizes, *x.symbolic.flat)

    results, changing = body.outputs[carries:], body.inputs[: len(shapes)]
    inner = [*(x.sizes for x in changing), *map(sizes_in, body.inputs[len(shapes) :])]
    outer = [*shapes, *map(sizes_in, captures)]
    if inner != outer and any(None in y.shape for y in results):
        given = [make_placeholder(Spec(n, x.dtype)) for n, x in zip(shapes, changing, strict=True)]
        new = rewrite(body.nodes, given=dict(zip(body.inputs, [*given, *captures], strict=True)))
        results = tuple(new[y] for y in results)
    decided = set(roots([n for sizes in outer for n in sizes]))
    return [
        Spec([n if decided.issuperset(roots([n])) else None for n in y.sizes], y.dtype)
        for y in results
    ]


def _scan_gradient(
    back: Backward, *inputs: Tensor, body: Program, carries: int, sequences: int, reverse: bool
) -> Gradients:
    """A scan the other way. Only the carries are kept, and each step is redone from them."""
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    recording = Program.of(body.inputs, [*body.outputs, *body.inputs[:carries]])
    attrs = {"carries": carries, "sequences": sequences, "reverse": reverse}
    history = items(apply("scan", *inputs, body=recording, **attrs))[len(body.outputs) :]

    loop = Loop(not reverse)
    own = [*map(loop.step, (*history, *stepped)), *(apply("identity", x) for x in captures)]
    new = rewrite(body.nodes, given=dict(zip(body.inputs, own, strict=True)))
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
    finals, stacks = loop.close(list(totals.values()), [x for *_, xs in later for x in xs])

    gradients, remaining = dict(zip(totals, finals, strict=True)), iter(stacks)
    for i, term, operands in later:
        whole = [next(remaining) for _ in operands]
        part = whole[0] if i < carries + sequences else _summed_over_steps(term, *whole)
        gradients[i] = gradients[i] + part if i in gradients else part
    return [gradients.get(i) for i in range(len(inputs))]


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


def _is_closed(body: object) -> bool:
    if not isinstance(body, Program) or body.updates:
        return False
    leaves = {node for node in body.nodes if not node.inputs and node.primitive != "constant"}
    return leaves <= set(body.inputs)


# (*carries, *sequences, *captures) -> (*final carries, *stacked results). The body takes the
# carries, one step of each sequence and the captures, and gives the new carries and one step of
# each result. Time is axis 0, and the results keep the sequences' order even with `reverse`.
define(
    "scan",
    _scan,
    attrs={"body": _is_closed, "carries": natural, "sequences": at_least(1), "reverse": flag},
    gradient=_scan_gradient,
    is_costly=True,
    is_internal=True,
)
