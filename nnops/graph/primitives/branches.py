"""`cond` and `while`, whose data decides what runs."""

from collections.abc import Iterable, Sequence

from nnops.errors import DTypeError, ShapeError
from nnops.graph.backward import or_zeros, pull_through
from nnops.graph.build import apply, items, recording
from nnops.graph.compose import as_tensor
from nnops.graph.primitives.bodies import (
    closed,
    expect_fit,
    inlined,
    is_closed,
    rerun,
    result_specs,
)
from nnops.graph.primitives.loops import Loop, expect_same_carries
from nnops.graph.program import Program
from nnops.graph.registry import Backward, Gradients, define
from nnops.graph.sizes import known
from nnops.graph.spec import BOOL, INT64, Spec
from nnops.graph.tensor import Tensor


def expect_condition(x: Tensor) -> None:
    if x.spec != ((), BOOL):
        raise DTypeError(f"expects one boolean as its condition, got {x!r}")


def either(a: Spec, b: Spec) -> Spec:
    """What is known of a value that is one of two."""
    if len(a.shape) != len(b.shape) or a.dtype != b.dtype:
        raise ShapeError("needs one rank and dtype on both sides")
    pairs = zip(a.shape, b.shape, strict=True)
    return Spec([m if m == n and known(m) == known(n) else None for m, n in pairs], a.dtype)


def choice(
    condition: Tensor, sides: Sequence[Sequence[Tensor]], inside: Iterable[Tensor]
) -> list[Tensor]:
    """The first of two `sides` if `condition` holds, else the second. Each runs its `inside`."""
    (if_true, if_false), captures = closed([], sides, inside)
    return items(apply("cond", condition, *captures, if_true=if_true, if_false=if_false))


def _cond(condition: Tensor, *captures: Tensor, **sides: Program) -> list[Spec]:
    expect_condition(condition)
    for body in sides.values():
        expect_fit(body, [x.spec for x in captures])
    results = [result_specs(body, body.outputs, [], captures) for body in sides.values()]
    return [either(*pair) for pair in zip(*results, strict=True)]


def _cond_gradient(
    back: Backward, condition: Tensor, *captures: Tensor, if_true: Program, if_false: Program
) -> Gradients:
    """The same branch again, which redoes the chosen side and then differentiates it."""
    wanted, sides = back.wanted[1:], []
    chosen = [i for i, is_wanted in enumerate(wanted) if is_wanted]
    with recording() as made:
        for body in if_true, if_false:
            found = pull_through(
                lambda *inputs, body=body: inlined(body, inputs, rerun),
                captures,
                back.gradients,
                wanted,
            )
            sides.append([or_zeros(found[i], captures[i]) for i in chosen])
    gradients = dict(zip(chosen, choice(condition, sides, made), strict=True))
    return [None, *map(gradients.get, range(len(captures)))]


# (condition, *captures) -> the outputs of one of two bodies. The other does not run.
define(
    "cond",
    _cond,
    attrs={"if_true": is_closed, "if_false": is_closed},
    gradient=_cond_gradient,
    is_internal=True,
)


def close_while(loop: Loop, carries: Sequence[Tensor], max_steps: Tensor) -> list[Tensor]:
    """The final carries of a `loop` with no sequences, which runs while its first carry holds."""
    taken = loop.carry(as_tensor(0, INT64)) + 1
    outputs = [carries[0] & (taken < max_steps), *carries[1:], taken]
    (body,), captures = closed(list(loop.carries), [outputs], loop.inside)
    goes, *first = loop.carries.values()
    return items(apply("while", goes & (max_steps > 0), *first, *captures, body=body))[:-1]


def most_steps(node: Tensor) -> int | None:
    """How often a loop or a branch can run its body, unless data decides that."""
    if node.primitive == "scan":
        return node.inputs[node.attrs["carries"]].shape[0]
    if node.primitive == "cond":
        return 1
    _, is_within = node.attrs["body"].outputs[0].inputs  # as `close_while` wrote it
    bound = is_within.inputs[1].symbolic
    return None if bound is None else known(bound.item())


def _while(*inputs: Tensor, body: Program) -> list[Spec]:
    expect_condition(inputs[0])
    expect_fit(body, [x.spec for x in inputs])
    return expect_same_carries(inputs[: len(body.outputs)], body.outputs)


def _while_gradient(back: Backward, *inputs: Tensor, body: Program) -> Gradients:
    """Once it has run, it is a scan of as many steps as it took."""

    def as_scan(*given: Tensor) -> list[Tensor]:
        loop, count = Loop(), len(body.outputs)
        loop.step(apply("arange", back.results[-1]))
        inner = [*map(loop.carry, given[:count]), *given[count:]]
        return loop.close(inlined(body, inner, rerun), [])[0]

    return pull_through(as_scan, inputs, back.gradients, back.wanted)


# (*carries, *captures) -> the final carries. The body gives the new carries, and runs while the
# first of them holds. The last counts the steps.
define(
    "while",
    _while,
    attrs={"body": is_closed},
    gradient=_while_gradient,
    is_costly=True,
    is_internal=True,
)
