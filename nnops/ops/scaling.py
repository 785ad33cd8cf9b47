"""Scaling by statistics of the data, kept inside the model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from nnops import backend as K
from nnops import validate
from nnops.backend import portable
from nnops.backend.shapes import with_sizes
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor
from nnops.graph.compose import as_float
from nnops.graph.spec import as_shape
from nnops.module import Init, NNOps, built_in, check_init, place, tables
from nnops.ops.inputs import check_input, input_features
from nnops.roles import State


@built_in()
class Normalize(NNOps):
    """Scale each feature by statistics of your data. It keeps the input's shape.

    It computes `(X - mean) / deviation`, with the features on the last axis. `adapt` sets `mean`
    and `deviation`. They are saved with the model, and never trained.

    `T` shares them and undoes the scaling, so a model can take and give the original units. To
    forecast one column of several, end the model with the `T` of a second `Normalize`, adapted to
    that column alone.

    Args:
        inverse: Compute `X * deviation + mean` instead, as `T` does.
        shape: The shape of `mean` and `deviation`. `None` means `[features]`, or a scalar if the
            input is a vector.
    """

    def __init__(
        self,
        mean_init: Init = 0.0,
        deviation_init: Init = 1.0,
        inverse: bool = False,
        shape: Sequence[int] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.mean_init = check_init(mean_init, "mean_init")
        self.deviation_init = check_init(deviation_init, "deviation_init")
        self.inverse = validate.flag(inverse, "inverse")
        self.shape = None if shape is None else as_shape(shape)

    def _initialize(self) -> None:
        shape: Sequence[int | None] | None = self.shape
        if shape is None:
            shape = (input_features(self),) if len(self.input_shape) > 1 else ()
        self.config.create_params(self.mean_init, shape, "mean", roles=State)
        self.config.create_params(self.deviation_init, shape, "deviation", roles=State)

    def _apply(self, X: Tensor) -> Tensor:
        # One target's scale serves a forecast of any length.
        if self.mean.ndim and not (self.inverse and self.mean.shape == (1,)):
            check_input(X, features=self.mean.shape[-1])
            X = with_sizes(X, {-1: self.mean.shape[-1]})
        X = as_float(X)
        return X * self.deviation + self.mean if self.inverse else (X - self.mean) / self.deviation

    def _transpose(self) -> "Normalize":
        return Normalize(self.mean, self.deviation, not self.inverse, self.mean.shape)

    def adapt(self, data: Any, lengths: Any = None) -> Self:
        """Set each feature's mean and standard deviation from `data`, and return the op.

        The statistics are taken over every axis but the last. A constant feature gets a deviation
        of 1. NaN or an infinity in the data is an error, unless it lies in the padding.

        Args:
            data: An array `[rows, ..., features]`, a DataFrame, a list of sequences, or an iterable
                of batches of inputs. A vector counts as one feature.
            lengths: For padded data `[rows, steps, ...]`, the number of real steps in each row.
                `None` means that every step counts.
        """
        what, moments = f"the data of {place(self)}", _Moments()
        for rows in _real_rows(data, lengths, what):
            moments.add(rows, what)
        if not moments.count:
            raise ArgumentError(f"{what} is empty")
        if not self.is_built:
            self(K.placeholder((None, *moments.origin.shape)))
        if moments.origin.size != self.mean.read().size:
            raise ShapeError(
                f"{place(self)} has {self.mean.read().size} features, and its data has "
                f"{moments.origin.size}"
            )
        deviation = np.sqrt(moments.squares / moments.count).astype(self.deviation.dtype)
        found = [moments.origin + moments.mean, np.where(deviation > 0, deviation, 1)]
        K.set_value([self.mean, self.deviation], [x.reshape(self.mean.shape) for x in found])
        return self


def _real_rows(data: Any, lengths: Any, what: str) -> Iterator[np.ndarray]:
    """`data` without its padding, in pieces `[rows, features]` or `[rows]`."""
    is_batched = isinstance(data, Iterable) and not isinstance(data, list | tuple | str | Tensor)
    for batch in data if is_batched and not tables.is_array(data) else [data]:
        column = tables.as_column(batch, what)
        counts = None if lengths is None else tables.checked_lengths(lengths, column, what)
        counts = column.lengths if isinstance(column, tables.Sequences) else counts
        for rows, array in tables.chunks(column):
            is_real = None if counts is None else tables.real_steps(array, counts[rows])
            tables.check_finite(array, what, tables.column_names(batch), rows.start, is_real)
            array = array if is_real is None else array[is_real]
            yield array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array


class _Moments:
    """A mean and a sum of squared distances from it, in float64, with the same bits anywhere."""

    def __init__(self) -> None:
        self.count = 0
        self.origin = self.mean = self.squares = np.zeros(())

    def add(self, rows: np.ndarray, what: str) -> None:
        if not len(rows):
            return
        if not self.count:  # Measured from its first value, a constant feature is exactly 0.
            self.origin = rows[0].astype(np.float64)
        if rows.shape[1:] != self.origin.shape:
            raise ShapeError(f"{what} has {self.origin.size} features, and then {rows[0].size}")
        values, count = (rows - self.origin).T, self.count + len(rows)
        mean = portable.total(values) / len(rows)
        centred, moved = values - mean[..., None], mean - self.mean
        between = moved * moved * (self.count * len(rows) / count)
        self.squares = self.squares + portable.total(centred * centred) + between
        self.mean, self.count = self.mean + moved * (len(rows) / count), count
