"""Ops that rearrange their input's axes. Each counts the batch axis as axis 0."""

import math
from collections.abc import Sequence
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.errors import ArgumentError, ShapeError, UnsupportedError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes, as_axis, element_count
from nnops.module import NNOps, built_in, place


@built_in()
class Flatten(NNOps):
    """Keep the first `outdim - 1` axes, and merge the rest into one.

    By default, `[B, height, width, C]` becomes `[B, height * width * C]`.
    """

    def __init__(self, outdim: int = 2, name: str | None = None) -> None:
        super().__init__(name)
        self.outdim = validate.positive(outdim, "outdim")

    def _apply(self, X: Tensor) -> Tensor:
        return K.flatten(X, self.outdim)

    def _transpose(self) -> "Reshape":
        return _reshape_back(self, {axis: axis for axis in range(self.outdim - 1)})


@built_in()
class Reshape(NNOps):
    """Give the input's elements a new shape, as in `Reshape((None, 7, 7, -1))`.

    Args:
        shape: The new shape, including the batch axis. An entry is a size, `None` for the input's
            size on the same axis, or `[i]` for its size on axis `i`. One entry may be -1, for
            whatever is left.
    """

    def __init__(self, shape: Sequence[Any], name: str | None = None) -> None:
        super().__init__(name)
        listed = validate.entries(shape, _is_size, "shape", "a size, -1, None or [axis]")
        self.shape = tuple([int(n[0])] if isinstance(n, list | tuple) else n for n in listed)
        if self.shape.count(-1) > 1:
            raise ArgumentError(f"shape can hold only one -1, got {shape!r}")

    def _copied(self, rank: int) -> dict[int, int]:
        """The output's axes that take their size from the input, each with its source there."""
        return {
            position: as_axis(position if entry is None else entry[0], rank)
            for position, entry in enumerate(self.shape)
            if not isinstance(entry, int)
        }

    def _apply(self, X: Tensor) -> Tensor:
        sizes, copied = K.shape(X), self._copied(X.ndim)
        target = [sizes[copied[i]] if i in copied else n for i, n in enumerate(self.shape)]
        if -1 in self.shape and len(set(copied.values())) == len(copied):
            # Leaving the copied axes out keeps the size static, and defined for an empty batch.
            left = math.prod(n for axis, n in enumerate(sizes) if axis not in copied.values())
            fixed = math.prod(abs(n) for n in self.shape if isinstance(n, int))
            if validate.is_integer(left) and left % fixed:
                raise ShapeError(f"cannot turn shape {X.shape} into {self.shape}")
            target[self.shape.index(-1)] = left // fixed
        elif not copied and -1 not in self.shape and element_count(X.shape) != math.prod(target):
            raise ShapeError(
                f"cannot turn shape {X.shape} into {self.shape}; the batch axis counts too, and "
                "None keeps it"
            )
        return K.reshape(X, target)

    def _transpose(self) -> "Reshape":
        copied = self._copied(len(self.input_shape))
        return _reshape_back(self, {source: position for position, source in copied.items()})


def _is_size(entry: object) -> bool:
    if isinstance(entry, list | tuple):
        return len(entry) == 1 and validate.is_axis(entry[0])
    return entry is None or (validate.is_integer(entry) and (entry == -1 or 0 < entry < 2**63))


def _reshape_back(op: NNOps, kept: dict[int, int]) -> Reshape:
    """The way back to `op`'s input shape. `kept` says where its output has the input's axes."""
    shape = [[kept[i]] if i in kept else size or -1 for i, size in enumerate(op.input_shape)]
    if shape.count(-1) > 1:
        raise UnsupportedError(
            f"{place(op)} has no transpose: it merges several unknown axes of {op.input_shape}"
        )
    if shape and 0 not in kept and -1 not in shape:
        shape[0] = -1  # so that any batch size will do
    return Reshape(shape)


@built_in()
class Dimshuffle(NNOps):
    """Reorder, add and drop axes. `Dimshuffle((0, 2, "x", 1))` makes `[B, T, C]` `[B, C, 1, T]`.

    Args:
        pattern: For each axis of the output, an axis of the input, or `"x"` for a new one of
            size 1. An axis that is left out is dropped, and must have size 1.
    """

    def __init__(self, pattern: Sequence[int | str], name: str | None = None) -> None:
        super().__init__(name)
        self.pattern = validate.entries(pattern, _is_place, "pattern", 'an axis or "x"')
        axes = [entry for entry in self.pattern if entry != "x"]
        if len(set(axes)) != len(axes):
            raise ArgumentError(f"pattern names an axis twice: {pattern!r}")

    def _resolved(self, rank: int) -> list[Any]:
        return [entry if entry == "x" else as_axis(entry, rank) for entry in self.pattern]

    def _apply(self, X: Tensor) -> Tensor:
        pattern = self._resolved(X.ndim)
        order = [entry for entry in pattern if entry != "x"]
        if len(set(order)) != len(order):
            raise ShapeError(f"the pattern {self.pattern} names an axis of shape {X.shape} twice")
        if dropped := [axis for axis in range(X.ndim) if axis not in order]:
            X = K.squeeze(X, dropped)
        X = K.transpose(X, [sorted(order).index(axis) for axis in order])
        return X[tuple(None if entry == "x" else slice(None) for entry in pattern)]

    def _transpose(self) -> "Dimshuffle":
        rank = len(self.input_shape)
        pattern = self._resolved(rank)
        return Dimshuffle([pattern.index(i) if i in pattern else "x" for i in range(rank)])


def _is_place(entry: object) -> bool:
    return entry == "x" if isinstance(entry, str) else validate.is_axis(entry)


@built_in()
class Squeeze(NNOps):
    """Drop one axis, or several, of size 1. The batch is axis 0."""

    def __init__(self, axis: int | Sequence[int] = -1, name: str | None = None) -> None:
        super().__init__(name)
        self.axis = validate.axes(axis, "axis")

    def _apply(self, X: Tensor) -> Tensor:
        return K.squeeze(X, self.axis)

    def _transpose(self) -> Dimshuffle:
        rank = len(self.input_shape)
        dropped, kept = as_axes(self.axis, rank), iter(range(rank))
        return Dimshuffle(["x" if axis in dropped else next(kept) for axis in range(rank)])
