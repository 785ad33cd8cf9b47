"""Starting, reading and ending a step mask."""

import functools
import math
import numbers
from typing import Any

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.module import NNOps, built_in, calling, masks


@built_in()
class Masking(NNOps):
    """Start a step mask for the ops after this one, and set the masked steps to zero.

    It is called as `masking(X, lengths=None)` on `X [B, T, ...]`, and keeps that shape. It masks
    the steps past `lengths [B]`. Steps that were masked already stay so. With neither `lengths` nor
    a `value`, it changes nothing.

    Args:
        value: Also mask each step whose features all equal this number, which may be NaN.
    """

    def __init__(self, value: float | None = None, name: str | None = None) -> None:
        super().__init__(name)
        if value is not None and not isinstance(value, numbers.Real):
            raise ArgumentError(f"value must be a number or None, got {value!r}")
        self.value = value

    def _apply(self, X: Tensor, lengths: Any = None) -> Tensor:
        if lengths is None and self.value is None:
            return X
        if X.ndim < 2:
            raise ShapeError.of_op(f"expects [batch, time, ...], got shape {X.shape}")
        parts = [mask.real for mask in [masks.step_mask_on(X)] if mask]
        if lengths is not None:
            parts.append(masks.lengths_mask(lengths, *K.shape(X)[:2]))
        if self.value is not None:
            differs = K.equal(X, X) if math.isnan(self.value) else K.not_equal(X, self.value)
            parts.append(K.any(differs, range(2, X.ndim)))
        return masks.with_mask(X, functools.reduce(K.logical_and, parts), lengths=lengths)

    def _transpose(self) -> "Masking":
        return Masking()


@built_in()
class Unmask(NNOps):
    """End the step mask. The ops after this one read the masked steps as real zeros."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def _apply(self, X: Tensor) -> Tensor:
        return masks.with_mask(X, None)


def masked(y: Tensor, step_mask: Tensor | None) -> Tensor:
    """How an op that changes the steps hands on a new mask. It is a call, so a trace keeps it."""
    return y if step_mask is None else Masking()(y, step_mask=step_mask)


def mask_of(tensor: Tensor) -> Tensor | None:
    """The step mask that flows with `tensor`, as booleans `[B, T]`, or `None` if it has none.

    Use it outside a model, as when you write a loss. Inside an op it is an error: take the keyword
    `step_mask` there.
    """
    if not isinstance(tensor, Tensor):
        raise DTypeError(
            f"mask_of takes a tensor, got {type(tensor).__name__}; for arrays, end the model "
            "with N.Lambda(lambda y, step_mask: (y, step_mask))"
        )
    if calling.inside_op():  # A saved trace would not ask again.
        raise ArgumentError.of_op("calls mask_of; give its _apply the keyword step_mask instead")
    if time_major := masks.step_mask_on(tensor, (1, 0)):
        return time_major.real
    try:
        return masks.needed_mask(tensor)
    except ShapeError as error:
        raise ShapeError(f"the code that reads {tensor!r} {error}") from None
