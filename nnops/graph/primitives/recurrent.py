"""The fused recurrence, and the state that it carries between calls."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.primitives.checks import (
    ANY,
    FLOAT,
    INTEGER,
    at_least,
    expect_axes,
    expect_shape,
    flag,
    natural,
    one_of,
    only,
    shared_dtype,
)
from nnops.graph.registry import Signature, define
from nnops.graph.spec import Spec, compatible
from nnops.graph.tensor import Tensor

Value = TypeVar("Value")


def states_and_lengths(rest: Sequence[Value], mode: str) -> tuple[Sequence[Value], Value | None]:
    """An `rnn`'s inputs after its parameters, told apart."""
    count = 1 + (mode == "lstm")
    return rest[:count], rest[count] if len(rest) > count else None


def check_lengths(lengths: np.ndarray, batch: int, time: int) -> None:
    if lengths.shape != (batch,):
        reason = f"expects lengths of shape {(batch,)}, got {lengths.shape}"
        raise ShapeError(reason, primitive="rnn")
    if batch and not 0 <= lengths.min() <= lengths.max() <= time:
        reason = f"expects lengths from 0 to {time}, got {lengths.min()} to {lengths.max()}"
        raise ShapeError(reason, primitive="rnn")


def _rnn(
    x: Tensor,
    params: Tensor,
    *rest: Tensor,
    mode: str,
    units: int,
    layers: int,
    bidirectional: bool,
) -> list[Spec]:
    count, directions = 1 + (mode == "lstm"), 1 + bidirectional
    if len(rest) - count not in (0, 1):
        raise ShapeError(f"takes {count} states and optional lengths, got {len(rest)} inputs")
    if x.ndim != 3 or not x.shape[2]:
        raise ShapeError(f"expects [batch, time, features] with known features, got {x.shape}")
    gates = len(geometry.GATES[mode])
    size = geometry.rnn_params_size(gates, x.shape[2], units, layers, directions)
    if params.shape != (size,):
        raise ShapeError(f"expects {size} flat parameters, got shape {params.shape}")
    states, lengths = states_and_lengths(rest, mode)
    for name, state in zip(("h0", "c0"), states, strict=False):
        expect_shape(name, state, (layers * directions, x.shape[0], units))
    if lengths is not None:
        expect_shape("lengths", lengths, x.shape[:1])
        shared_dtype(INTEGER, lengths)
    dtype = shared_dtype(FLOAT, x, params, *states)
    final = Spec((layers * directions, x.sizes[0], units), dtype)
    return [Spec((*x.sizes[:2], directions * units), dtype), *[final] * count]


def _rnn_rows(node: Tensor, x: Tensor, params: Tensor, *rest: Tensor, **_: Any) -> Signature:
    states = [only(3, 1) for tensor in rest if tensor.ndim == 3]
    lengths = [only(1, 0)] * (len(rest) - len(states))
    return Signature([only(3, 0), [None], *states, *lengths], [only(3, 0), *states])


# (x [B, T, I], cuDNN's flat buffer, h0, c0 if LSTM, lengths if any) -> (y, h, c if LSTM).
# States are [layers*dirs, B, H]. A length outside 0 .. T is an error.
define(
    "rnn",
    _rnn,
    attrs={
        "mode": one_of(*geometry.GATES),
        "units": at_least(1),
        "layers": at_least(1),
        "bidirectional": flag,
    },
    rows=_rnn_rows,
    is_costly=True,
)


def _carry(kept: Tensor, fresh: Tensor, *, axis: int) -> Spec:
    expect_axes(fresh, axis)
    expect_shape("a state", kept, [None if i == axis else n for i, n in enumerate(fresh.shape)])
    rows = kept.shape[axis]
    if rows and not compatible([rows], [fresh.shape[axis]]):
        raise ShapeError(
            f"carries the state of {rows} rows, got a batch of {fresh.shape[axis]}; "
            "call reset_states() before changing the batch size"
        )
    return Spec(fresh.sizes, shared_dtype(ANY, kept, fresh))


def carry(kept: Any, fresh: Any, *, axis: int) -> Any:
    """The primitive itself, for the engines whose values know their shapes."""
    if kept.shape[axis] and kept.shape != fresh.shape:
        raise ShapeError(f"carries a state of shape {tuple(kept.shape)}, got {tuple(fresh.shape)}")
    return kept if kept.shape[axis] else fresh


# `fresh` if `kept` is empty along `axis`, else `kept`, which must match it.
define("carry", _carry, attrs={"axis": natural})
