"""The fused recurrence over steps that a mask picks, and the gathering that it is made of."""

from typing import Any

from nnops.errors import ShapeError
from nnops.graph.build import apply, items
from nnops.graph.compose import arange, cast, reshaped, sizes_of
from nnops.graph.primitives import recurrent  # noqa: F401 (it defines `rnn`)
from nnops.graph.primitives.checks import LOGICAL, expect_shape, only, shared_dtype
from nnops.graph.registry import PRIMITIVES, Signature, define
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor


def take_steps(x: Tensor, source: Tensor) -> Tensor:
    """`[B, S, ...]`: each row of `x [B, T, ...]` at its own steps `source [B, S]`."""
    batch, time, *rest = sizes_of(x)
    flat = source + arange(batch)[:, None] * time
    return apply("take", reshaped(x, [batch * time, *rest]), flat, axis=0)


def real_steps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's steps with the real ones first; each step's place among those; their number."""
    ones = cast(mask, INT64)
    order = apply("argsort", ones, descending=True, count=None)
    counts = apply("sum", ones, axes=(1,), keepdims=False)
    so_far, steps = (
        apply("cumsum", ones, axis=1),
        arange(sizes_of(mask)[1]),
    )
    return order, apply("where", mask, so_far - 1, counts[:, None] + steps - so_far), counts


def _masked_rnn(x: Tensor, *rest: Tensor, **attrs: Any) -> Spec | list[Spec]:
    if len(rest) != 3 + (attrs["mode"] == "lstm"):
        raise ShapeError(f"takes parameters, states and a mask, got {len(rest)} inputs after x")
    expect_shape("a step mask", rest[-1], x.shape[:2])
    shared_dtype(LOGICAL, rest[-1])
    return PRIMITIVES["rnn"].shape(x, *rest[:-1], **attrs)


def _rows(node: Tensor, x: Tensor, params: Tensor, *rest: Tensor, **_: Any) -> Signature:
    states = [only(3, 1)] * (len(rest) - 1)
    return Signature([only(3, 0), [None], *states, only(2, 0)], [only(3, 0), *states])


def _with_lengths(x: Tensor, *rest: Tensor, **attrs: Any) -> list[Tensor]:
    order, places, lengths = real_steps(reshaped(rest[-1], sizes_of(x)[:2]))
    y, *last = items(apply("rnn", take_steps(x, order), *rest[:-1], lengths, **attrs))
    return [take_steps(y, places), *last]


# `rnn` with a mask [B, T] in place of the lengths. A masked step keeps the state, and gives zero.
define(
    "masked_rnn",
    _masked_rnn,
    attrs=PRIMITIVES["rnn"].attrs,
    rows=_rows,
    decompose=_with_lengths,
    is_costly=True,
)
