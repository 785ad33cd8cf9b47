"""Users' data as columns of numbers that are read some rows at a time, and its checks."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import INT64, as_array

# Anything with a `shape` that gives an array for a slice of rows, or for their ascending numbers.
Column = Any

_CHUNK = 2**18  # elements


class Sequences:
    """Sequences of unequal length. The rows read are padded to their longest, or to `steps`."""

    def __init__(self, items: Iterable[Any], what: str, steps: int | None = None) -> None:
        self.items = [as_column(item, f"sequence {i} of {what}") for i, item in enumerate(items)]
        self.lengths = np.array([item.shape[0] for item in self.items], INT64)
        # An empty list says nothing of its type or its features.
        filled = [item for item in self.items if item.shape[0]] or self.items
        if not filled:
            raise ArgumentError(f"{what} is empty")
        if odd := [item.shape for item in filled if item.shape[1:] != filled[0].shape[1:]]:
            raise ShapeError(
                f"the sequences of {what} may differ in their first axis only, got shapes "
                f"{filled[0].shape} and {odd[0]}"
            )
        self.shape: tuple[Any, ...] = (len(self.items), steps, *filled[0].shape[1:])
        self.dtype = np.result_type(*{item.dtype for item in filled})

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        chosen = self.items[rows] if isinstance(rows, slice) else [self.items[i] for i in rows]
        lengths = self.lengths[rows]
        steps = self.shape[1] or lengths.max(initial=1)
        padded = np.zeros((len(chosen), steps, *self.shape[2:]), self.dtype)
        for row, item, length in zip(padded, chosen, lengths, strict=True):
            if length:
                row[:length] = item
        return padded


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Tensor)


def column_names(data: object) -> list[Any] | None:
    """Those of a DataFrame."""
    return list(data.columns) if hasattr(data, "columns") and hasattr(data, "iloc") else None


def as_column(data: Any, what: str) -> Column:
    """Arrays on disk stay there, and a list of sequences of unequal length becomes `Sequences`."""
    if isinstance(data, Sequences):
        return data
    if column_names(data) is not None:
        parts = [_numbers(part, f"the column {name!r} of {what}") for name, part in data.items()]
        return np.column_stack(parts) if parts else _numbers(data, what)
    if is_array(data) and (hasattr(data, "to_numpy") or hasattr(data, "numpy")):
        data = np.asarray(data) if _holds_sequences(np.asarray(data)) else _numbers(data, what)
    if isinstance(data, list | tuple | np.ndarray) and _holds_sequences(data):
        is_even = len(set(map(len, data))) == 1
        sequences = Sequences(data, what)
        return sequences[:] if is_even else sequences
    if not is_array(data) or data.dtype.kind not in "biuf":
        data = _numbers(data, what)
    if not len(data.shape):
        raise ShapeError(f"{what} needs an axis of rows, got the single number {data}")
    return data


def _holds_sequences(data: Sequence[Any] | np.ndarray) -> bool:
    if isinstance(data, np.ndarray) and (data.dtype != object or data.ndim != 1):
        return False
    return len(data) > 0 and all(
        isinstance(item, list | tuple | range) or len(getattr(item, "shape", ())) for item in data
    )


def _numbers(data: Any, what: str) -> np.ndarray:
    if data is None or isinstance(data, Tensor | str | os.PathLike):
        raise DTypeError(f"{what} must be an array, a DataFrame or a list, got {data!r}")
    array = np.asarray(data)
    if array.dtype == object and hasattr(data, "isna"):  # pandas's own mark of a missing value
        array = np.where(data.isna(), np.nan, array)
    if array.dtype.kind in "biuf":
        return array
    for position, value in np.ndenumerate(array):
        if array.dtype != object or not isinstance(value, int | float | np.number | np.bool_):
            place = f"column {position[-1]} of {what}" if array.ndim > 1 else what
            shown = value.item() if isinstance(value, np.str_) else value
            raise DTypeError(
                f"{place} must hold numbers, got {shown!r}; drop it, or encode it as numbers, as "
                "pandas.get_dummies and pandas.factorize do"
            )
    return np.array(array.tolist())


def checked_lengths(lengths: Any, column: Column, what: str) -> np.ndarray:
    """The number of real steps in each row of the padded `column`."""
    if isinstance(column, Sequences) or len(column.shape) < 2:
        raise ArgumentError(
            f"lengths go with a padded array [rows, steps, ...], and {what} is none"
        )
    found, (rows, steps) = as_array(lengths, INT64, "lengths"), column.shape[:2]
    if found.shape != (rows,):
        raise ShapeError(f"lengths needs one for each of {rows} rows, got shape {found.shape}")
    if (wrong := found[(found < 0) | (found > steps)]).size:
        raise ArgumentError(
            f"lengths must be from 0 to the {steps} steps of {what}, got {wrong[0]}"
        )
    return found


def chunks(column: Column) -> Iterator[tuple[slice, np.ndarray]]:
    """All the rows, a bounded number at a time."""
    sizes = [column.lengths.max() if size is None else size for size in column.shape[1:]]
    count = max(_CHUNK // max(math.prod(sizes), 1), 1)
    for start in range(0, column.shape[0], count):
        rows = slice(start, start + count)
        yield rows, np.asarray(column[rows])


def real_steps(array: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The mask `[rows, steps]` of a padded array."""
    return np.arange(array.shape[1]) < lengths[:, None]


def check_finite(
    array: np.ndarray,
    what: str,
    names: Sequence[Any] | None,
    first_row: int,
    is_real: np.ndarray | None,
) -> None:
    """Refuse NaN and infinities, but for those in the padding that `is_real` leaves."""
    if array.dtype.kind != "f":
        return
    is_finite = np.isfinite(array)
    if is_real is not None:
        is_finite[~is_real] = True
    if is_finite.all():
        return
    at = np.unravel_index(is_finite.argmin(), array.shape)
    place = [f"row {first_row + at[0]}", *(f"step {step}" for step in at[1:-1] if len(at) == 3)]
    if len(at) > 1:
        place.append(f"column {names[at[-1]]!r}" if names else f"column {at[-1]}")
    raise ArgumentError(
        f"{what} has {'NaN' if np.isnan(array[at]) else 'an infinity'} in {', '.join(place)}; "
        "fill or drop such values, or pass lengths= if they are padding"
    )
