"""Making batches of sequences: windows of a series, padding, and buckets of similar length."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnops.errors import ArgumentError, ShapeError
from nnops.module import tables
from nnops.module.tables import Column, Sequences
from nnops.validate import integer, is_integer, positive


def windows(
    data: Any, past: int, horizon: int = 1, targets: Any = None, *, stride: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Cut a series into each run of `past` rows, and the `horizon` rows that follow it.

    Args:
        data: An array or DataFrame `[rows, ...]`. Give a recurrent model one series as a column,
            `series[:, None]`.
        targets: The columns to forecast: one, a list or a slice, by number or by a DataFrame's
            names. `None` is all of them.
        stride: A window starts at every so many rows.

    Returns:
        `x [windows, past, ...]` and `y [windows, horizon, ...]`. They are read-only views, so a
            window costs no memory.
    """
    past, horizon = positive(past, "past"), positive(horizon, "horizon")
    stride, column = positive(stride, "stride"), tables.as_column(data, "the series")
    if isinstance(column, Sequences):
        raise ShapeError("windows takes one series [rows, ...]; call it for each of several")
    if (rows := column.shape[0]) < past + horizon:
        raise ArgumentError(
            f"one window needs past + horizon = {past + horizon} rows, and the series has {rows}; "
            "shorten the window, or give more data"
        )
    series = np.asarray(column)
    wanted = series if targets is None else _chosen(series, targets, tables.column_names(data))

    def slid(array: np.ndarray, size: int) -> np.ndarray:
        return np.moveaxis(sliding_window_view(array, size, axis=0), -1, 1)[::stride]

    return slid(series[:-horizon], past), slid(wanted[past:], horizon)


def _chosen(series: np.ndarray, targets: Any, names: list[Any] | None) -> np.ndarray:
    if series.ndim < 2:
        raise ShapeError(f"targets choose columns, and a series of shape {series.shape} has none")
    count = series.shape[1]

    def number(target: Any) -> int:
        if names and target in names:
            return names.index(target)
        if not is_integer(target) or not -count <= target < count:
            known = names or f"numbered from 0 to {count - 1}"
            raise ArgumentError(f"the series has no column {target!r}; its columns are {known}")
        return target

    if isinstance(targets, slice):
        return series[:, targets]
    if not np.ndim(targets):
        return series[:, number(targets)]
    numbers = [number(target) % count for target in targets]
    if not numbers:
        raise ArgumentError("targets lists no column; leave it out to forecast them all")
    is_run = numbers == list(range(numbers[0], numbers[-1] + 1))  # which needs no copy
    return series[:, numbers[0] : numbers[-1] + 1] if is_run else series[:, numbers]


def pad_sequences(
    sequences: Any, value: float = 0, *, steps: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pad sequences at their ends with `value`, to make one array.

    Args:
        steps: The padded length. `None` is the longest sequence's, and less than that is an error.

    Returns:
        The array `[rows, steps, ...]`, and the int64 lengths `[rows]`.
    """
    column = Sequences(list(sequences), "the sequences", steps and positive(steps, "steps"))
    if steps is not None and steps < column.lengths.max():
        raise ArgumentError(
            f"the longest sequence has {column.lengths.max()} steps, more than steps={steps}; "
            "cut the sequences first"
        )
    padded = column[:]
    padded = padded.astype(np.promote_types(padded.dtype, _least_type(value, padded)), copy=False)
    padded[~tables.real_steps(padded, column.lengths)] = value
    return padded, column.lengths


def _least_type(value: float, array: np.ndarray) -> np.dtype:
    return array.dtype if array.dtype.kind == "f" or not value else np.min_scalar_type(value)


class Buckets:
    """Batches of rows of similar length. A pass depends only on the seed and its number."""

    def __init__(self, x: Column, y: Column, lengths: np.ndarray, size: int, seed: int | None):
        self._x, self._y, self._lengths, self._size, self._seed = x, y, lengths, size, seed
        self._epoch = 0

    def __len__(self) -> int:
        return -(-len(self._lengths) // self._size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        rows, batches = np.arange(len(self._lengths)), np.arange(len(self))
        if self._seed is not None:
            random = np.random.RandomState([self._seed, self._epoch])
            rows, batches = random.permutation(rows), random.permutation(batches)
        self._epoch += 1
        rows = rows[self._lengths[rows].argsort(kind="stable")]
        for batch in batches:
            chosen = np.sort(rows[batch * self._size : (batch + 1) * self._size])
            yield self._x[chosen], self._y[chosen], self._lengths[chosen]


def bucket_batches(x: Any, y: Any, batch_size: int = 32, *, seed: int | None = 0) -> Buckets:
    """Batch sequences of similar length together, so that little is padded.

    Args:
        x: A list of sequences.
        y: A target, or a sequence of them, for each.
        seed: Gives every pass another order of the batches, and of the rows of one length. With
            `None` they always go from short to long.

    Returns:
        A re-iterable of padded `(x, y, lengths)`, to pass to `fit`.
    """
    inputs, targets = Sequences(list(x), "x"), tables.as_column(y, "y")
    if targets.shape[0] != inputs.shape[0]:
        raise ShapeError(f"x has {inputs.shape[0]} sequences, and y has {targets.shape[0]} rows")
    seed = None if seed is None else integer(seed, "seed", 0, 2**32 - 1)

    return Buckets(inputs, targets, inputs.lengths, positive(batch_size, "batch_size"), seed)
