"""Layers that join several tensors, and their masks."""

import functools
import math
from collections.abc import Callable
from typing import Annotated

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.graph.spec import as_axis
from nnops.interop.keras.layers.base import Layer, Value, as_values, converts

_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": K.add,
    "Average": K.add,
    "Subtract": K.subtract,
    "Multiply": K.multiply,
    "Maximum": K.maximum,
    "Minimum": K.minimum,
}


class _Merge(Layer):
    def join(self, parts: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def joined(self, parts: list[Tensor]) -> Tensor:
        if self.site.kind in ("Subtract", "Dot") and len(parts) != 2:
            raise IncompatibleWeightsError(f"it takes two tensors, but is given {len(parts)}")
        return self.run(self.once("op", lambda: self.function(self.join)), parts)


@converts(" ".join(_JOINS))
class Elementwise(_Merge):
    def join(self, parts: list[Tensor]) -> Tensor:
        # An input with fewer axes gets new ones after the batch axis.
        rank = max(x.ndim for x in parts)
        parts = [K.expand_dims(x, range(1, 1 + rank - x.ndim)) if x.ndim else x for x in parts]
        total = functools.reduce(_JOINS[self.site.kind], parts)
        return total / len(parts) if self.site.kind == "Average" else total

    def call(self, inputs: list[Value]) -> Value:
        values = as_values(inputs)
        parts, masks = [v.tensor for v in values], [v.mask for v in values if v.mask is not None]
        if not masks:
            return Value(self.joined(parts))
        if not self.since(3, 4):
            return Value(self.joined(parts), functools.reduce(K.logical_and, masks))
        mask = functools.reduce(K.logical_or, masks) if len(masks) == len(values) else None
        # Since Keras 3.4, three of them leave out an input at the steps where it is masked.
        if self.site.kind in ("Maximum", "Minimum"):
            return Value(self.joined(_standing_in(values)), mask)
        if self.site.kind != "Multiply":
            return Value(self.joined(parts), mask)
        y = self.joined([_filled(value, 1.0) for value in values])
        return Value(_filled(Value(y, mask), 0.0), mask)


def _filled(value: Value, filling: Tensor | float) -> Tensor:
    if value.mask is None:
        return value.tensor
    return K.where(value.mask[..., None], value.tensor, filling)


def _standing_in(values: list[Value]) -> list[Tensor]:
    """The inputs, each with another's value at its masked steps: the first that has one there."""
    first = values[0].tensor
    for value in reversed(values):
        first = _filled(value, first)
    return [_filled(value, first) for value in values]


@converts("Concatenate")
class Concatenate(_Merge):
    axis: int = -1

    def join(self, parts: list[Tensor]) -> Tensor:
        return K.concatenate(parts, self.axis)

    def call(self, inputs: list[Value]) -> Value:
        values = as_values(inputs)
        y = self.joined([value.tensor for value in values])
        if all(value.mask is None for value in values):
            return Value(y)
        masks = [self._step_mask(value) for value in values]
        if (axis := as_axis(self.axis, y.ndim)) < y.ndim - 1:
            return Value(y, K.concatenate(masks, axis))
        join = K.logical_or if self.since(3, 4) else K.logical_and
        return Value(y, functools.reduce(join, masks))

    def _step_mask(self, value: Value) -> Tensor:
        if value.mask is None:
            return K.ones(K.shape(value.tensor)[:-1], "bool")
        if value.mask.ndim < value.tensor.ndim:
            return value.mask
        return (K.any if self.since(3, 4) else K.all)(value.mask, axis=-1)


@converts("Dot")
class Dot(_Merge):
    axes: int | Annotated[list[int], lambda axes: len(axes) == 2]
    normalize: bool = False

    def join(self, parts: list[Tensor]) -> Tensor:
        axes = self.axes if isinstance(self.axes, list) else [self.axes] * 2
        if any(as_axis(axis, x.ndim) == 0 for x, axis in zip(parts, axes, strict=True)):
            raise IncompatibleWeightsError(f"its axes {self.axes} include the batch axis")
        a, b = (K.moveaxis(x, axis, -1) for x, axis in zip(parts, axes, strict=True))
        if self.normalize:
            a, b = (K.l2_normalize(x, epsilon=1e-14 if self.is_keras3 else 1e-12) for x in (a, b))
        batch, *left, _ = K.shape(a)
        right = K.shape(b)[1:-1]
        a, b = (K.reshape(x, (batch, math.prod(K.shape(x)[1:-1]), K.shape(x)[-1])) for x in (a, b))
        return K.reshape(a @ K.swapaxes(b, 1, 2), (batch, *([*left, *right] or [1])))

    def call(self, inputs: list[Value]) -> Value:
        return Value(self.joined(list(map(self.floats, as_values(inputs)))))
