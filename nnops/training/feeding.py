"""Fitting the batches given to `train` to its placeholders."""

from collections.abc import Sequence

import numpy as np

from nnops import backend as K
from nnops.errors import ArgumentError, OutOfRangeError
from nnops.graph import Tensor
from nnops.training.data import Batch
from nnops.training.objectives import Pair
from nnops.training.targets import holds_classes


class Feeder:
    """Drops the repeat of a placeholder that is listed twice, and converts labels.

    `listed` is X and then y_true, as the user gave them. Labels may be class numbers or one-hot,
    whichever of the two their placeholder takes. One whose `weights` are 0 may be any integer.
    """

    def __init__(
        self, listed: Sequence[Tensor], pairs: Sequence[Pair], weights: Tensor | None
    ) -> None:
        self._weights = weights
        self._listed, self.inputs = list(listed), list(dict.fromkeys(listed))
        self._labels = [
            (self.inputs.index(y_true), y_true, y_pred)
            for y_true, y_pred in pairs
            if y_true in self.inputs and y_pred.ndim > 1
        ]

    def __call__(self, batch: Batch) -> Batch:
        arrays = list(batch)
        if len(self.inputs) < len(self._listed) == len(batch):
            arrays = self._without_repeats(batch)
        if len(arrays) == len(self.inputs):
            given = list(arrays)
            for position, y_true, y_pred in self._labels:
                arrays[position] = _as_labels(given[position], y_true, y_pred)
            for position, y_true, _ in self._labels:
                if arrays[position].size > given[position].size:  # it was made one-hot
                    self._check_classes(given[position], arrays, position, y_true)
        return tuple(arrays)

    def _check_classes(
        self, numbers: np.ndarray, arrays: list[np.ndarray], position: int, y_true: Tensor
    ) -> None:
        is_wrong, classes = ~arrays[position].any(axis=-1), arrays[position].shape[-1]
        if is_wrong.any() and self._weights is not None:
            weights = K.eval(self._weights, dict(zip(self.inputs, arrays, strict=True)))
            is_wrong &= (
                weights.reshape((*weights.shape, *[1] * is_wrong.ndim)[: is_wrong.ndim]) != 0
            )
        if is_wrong.any():
            raise OutOfRangeError(
                f"the labels for {y_true!r} must be classes from 0 to {classes - 1}, "
                f"got {numbers.reshape(is_wrong.shape)[is_wrong][0]}"
            )

    def _without_repeats(self, batch: Batch) -> list[np.ndarray]:
        fed: dict[Tensor, np.ndarray] = {}
        for tensor, array in zip(self._listed, batch, strict=True):
            if not np.array_equal(fed.setdefault(tensor, array), array, equal_nan=True):
                raise ArgumentError(
                    f"{tensor!r} is both input and target, but is given different arrays; "
                    "make a second placeholder for the target"
                )
        return list(fed.values())


def _as_labels(array: np.ndarray, y_true: Tensor, y_pred: Tensor) -> np.ndarray:
    classes, rank = y_pred.shape[-1], y_pred.ndim
    is_column = array.ndim == rank and array.shape[-1] == 1
    is_flat = array.ndim == rank - 1
    if classes == 1 or classes is None:  # one score a row: only the axis may differ
        if is_flat and y_true.ndim == rank and y_true.shape[-1] == 1:
            return array[..., None]
        return array[..., 0] if is_column and y_true.ndim == rank - 1 else array
    if is_flat or is_column:
        numbers = array[..., 0] if is_column else array
        if not holds_classes(y_true, y_pred):
            return (numbers[..., None] == np.arange(classes)).astype(y_true.dtype)
    elif holds_classes(y_true, y_pred) and array.ndim == rank and array.shape[-1] == classes:
        numbers = array.argmax(axis=-1)
    else:
        return array
    return numbers[..., None] if y_true.ndim == rank else numbers
