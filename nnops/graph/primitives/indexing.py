"""Primitives that select, join and pad."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.errors import OutOfRangeError, ShapeError
from nnops.graph.backward import or_zeros
from nnops.graph.build import apply, apply_sized, fill_shape
from nnops.graph.compose import arange, as_tensor, reshaped, shaped_like, size, sizes_of, zeros
from nnops.graph.primitives import elementwise
from nnops.graph.primitives.checks import (
    ANY,
    FLOAT,
    INTEGER,
    LOGICAL,
    all_but,
    at_least,
    expect_axes,
    expect_shape,
    natural,
    optional,
    shared_dtype,
    tuple_of,
)
from nnops.graph.primitives.reductions import rows_along
from nnops.graph.primitives.shapes import SHAPE, Static, given_sizes
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.sizes import Dim, Size, known, maximum, minimum
from nnops.graph.spec import INT64, Spec, compatible
from nnops.graph.tensor import Tensor

Slice = tuple[int | None, int | None, int | None]
Entries = Sequence[int | Slice | None]
Widths = tuple[tuple[int, int], ...]

_position = optional(at_least(-(2**63) + 1))


def _entry(value: Any) -> bool:
    return _position(value) or (tuple_of(_position, 3)(value) and value[2] != 0)


def as_index(entries: Entries) -> tuple[Any, ...]:
    """The entries as a Python index."""
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in entries)


def is_whole(entry: int | Slice | None) -> bool:
    return isinstance(entry, tuple) and not entry[0] and entry[1] is None and entry[2] in (None, 1)


def slice_range(entry: Slice, length: Dim) -> tuple[Dim, Dim]:
    """The first position that a slice selects, and how many it selects."""
    step = entry[2] or 1
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start, stop = (
        default if at is None else minimum(at, high) if at >= 0 else maximum(length + at, low)
        for at, default in zip(entry, (low, high) if step > 0 else (high, low), strict=False)
    )
    distance = stop - start if step > 0 else start - stop
    if entry[:2] == (None, None) or is_whole(entry):
        distance = length  # which may be a size that is not known to be natural
    elif isinstance(length, Size):
        distance = maximum(Size({}) + distance, 0)
    else:
        distance = maximum(distance, 0)
    return start, (distance + (abs(step) - 1)) // abs(step)


def _index(x: Tensor, *, entries: Entries) -> Spec:
    if len(entries) - entries.count(None) != x.ndim:
        raise OutOfRangeError(f"needs one entry for each axis of shape {x.shape}")
    lengths = iter(x.sizes)
    shape: list[Dim] = []
    for entry in entries:
        length = 1 if entry is None else next(lengths)
        if not isinstance(entry, int):
            shape.append(1 if entry is None else slice_range(entry, length)[1])
        elif isinstance(length, int) and not -length <= entry < length:
            raise OutOfRangeError(f"{entry} is out of range for an axis of shape {x.shape}")
    return Spec(shape, x.dtype)


def _index_rows(node: Tensor, x: Tensor, *, entries: Entries) -> Signature:
    labelled = [(entry, i if is_whole(entry) else None) for i, entry in enumerate(entries)]
    return Signature(
        [[label for entry, label in labelled if entry is not None]],
        [[label for entry, label in labelled if not isinstance(entry, int)]],
    )


# NumPy's basic indexing. An entry is an integer, (start, stop, step), or None for a new axis.
define(
    "index",
    _index,
    attrs={"entries": tuple_of(_entry)},
    rows=_index_rows,
    on_sizes=lambda x, *, entries: x[as_index(entries)],
    gradient=lambda back, x, *, entries: [
        apply_sized("index_gradient", back.dy, sizes_of(x), entries=entries)
    ],
)


def _scattered(dy: Tensor, *dims: Tensor, shape: Static, entries: Entries) -> Tensor:
    """`index_gradient`, as a `scatter_add` along each axis that is not whole."""
    lengths, lined_up = iter(sizes_of(dy)), []
    for entry in entries:
        length = 1 if isinstance(entry, int) else next(lengths)
        lined_up += [] if entry is None else [length]
    result, cuts = reshaped(dy, lined_up), [entry for entry in entries if entry is not None]
    for axis, (entry, length) in enumerate(zip(cuts, fill_shape(shape, dims), strict=True)):
        if not is_whole(entry):
            positions = apply("index", arange(length), entries=(entry,))
            lined_up[axis] = length
            blank = zeros(lined_up, dy.dtype)
            result = apply("scatter_add", blank, reshaped(positions, [-1]), result, axis=axis)
    return result


# Zeros of `shape` that hold `dy` at `entries`.
define(
    "index_gradient",
    lambda dy, *dims, shape, entries: Spec(given_sizes(shape, dims), shared_dtype(FLOAT, dy)),
    attrs={**SHAPE, "entries": tuple_of(_entry)},
    decompose=_scattered,
    gradient=lambda back, dy, *dims, shape, entries: [
        shaped_like(apply("index", back.dy, entries=entries), dy)
    ],
    first_size=1,
    is_internal=True,
)


def _take(x: Tensor, indices: Tensor, *, axis: int) -> Spec:
    expect_axes(x, axis)
    shared_dtype(INTEGER, indices)
    return Spec((*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]), x.dtype)


def _take_rows(node: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Signature:
    source, chosen = all_but(x, [axis]), range(-indices.ndim, 0)
    return Signature([source, chosen], [[*source[:axis], *chosen, *source[axis + 1 :]]])


def index_error(index: int, size: int) -> OutOfRangeError:
    reason = f"{index} is out of range for an axis of size {size}"
    return OutOfRangeError(reason, primitive="take", size=size)


def check_indices(extremes: Sequence[int], size: int) -> None:
    for index in extremes:
        if not 0 <= index < size:
            raise index_error(index, size)


# An index outside 0 .. n-1 is an error.
define(
    "take",
    _take,
    attrs={"axis": natural},
    rows=_take_rows,
    gradient=lambda back, x, indices, *, axis: [
        apply("scatter_add", or_zeros(None, x), indices, back.dy, axis=axis)
    ],
)


def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Spec:
    expect_shape("updates", updates, list(map(known, _take(x, indices, axis=axis).shape)))
    return Spec(x.sizes, shared_dtype(INTEGER if x.dtype == INT64 else FLOAT, x, updates))


def _scatter_add_rows(
    node: Tensor, x: Tensor, indices: Tensor, _: Tensor, *, axis: int
) -> Signature:
    target, whole = all_but(x, [axis]), [None] * indices.ndim
    return Signature([target, whole, [*target[:axis], *whole, *target[axis + 1 :]]], [target])


# `x` with `updates` added where `take` would read them, in row-major order of the indices. They
# hold floats or int64.
define(
    "scatter_add",
    _scatter_add,
    attrs={"axis": natural},
    rows=_scatter_add_rows,
    gradient=lambda back, x, indices, updates, *, axis: [
        back.dy,
        None,
        shaped_like(apply("take", back.dy, indices, axis=axis), updates),
    ],
)


def _checked(x: Tensor, holds: Tensor, *, message: str) -> Spec:
    shared_dtype(LOGICAL, holds)
    expect_shape("a condition", holds, x.shape)
    return Spec(x.sizes, shared_dtype(INTEGER, x))


def _checked_by_take(x: Tensor, holds: Tensor, *, message: str) -> Tensor:
    return x + apply("take", as_tensor([0], x.dtype), as_tensor(~holds, INT64), axis=0)


# The integers `x`, if every entry of `holds` is true. Otherwise a `ShapeError` with the message.
define(
    "checked",
    _checked,
    attrs={"message": lambda text: isinstance(text, str)},
    rows=elementwise.rows,
    decompose=_checked_by_take,
)


def _concatenate(first: Tensor, *rest: Tensor, axis: int) -> Spec:
    expect_axes(first, axis)
    shape = list(first.sizes)
    for part in rest:
        others = [None if i == axis or isinstance(n, Size) else n for i, n in enumerate(shape)]
        if not compatible(part.shape, others):
            raise ShapeError(f"cannot join shapes {first.shape} and {part.shape} on axis {axis}")
        shape = [
            mine + its if i == axis else its if isinstance(its, int) else mine
            for i, (mine, its) in enumerate(zip(shape, part.sizes, strict=True))
        ]
    return Spec(shape, shared_dtype(ANY, first, *rest))


def _concatenate_gradient(back: Backward, *parts: Tensor, axis: int) -> Gradients:
    """A part is a slice if each of its ends is at a known distance from one end of the whole."""
    lengths = [part.shape[axis] for part in parts]
    unknown = [i for i, length in enumerate(lengths) if length is None]
    offsets = [0, *itertools.accumulate(length or 0 for length in lengths)]
    bounds: dict[int, int | None] = dict(
        enumerate(offsets[: unknown[0] + 1] if unknown else offsets)
    )
    for i in range(unknown[-1] + 1, len(offsets)) if unknown else ():
        bounds[i] = offsets[i] - offsets[-1] or None
    gradients, start = [], 0
    for i, part in enumerate(parts):
        if lengths[i] == 0:
            piece = or_zeros(None, part)
        elif i in bounds and i + 1 in bounds:
            piece = back.dy[(*[slice(None)] * axis, slice(bounds[i], bounds[i + 1]))]
        else:
            positions = arange(size(part, axis)) + start
            piece = apply("take", back.dy, positions, axis=axis)
        gradients.append(shaped_like(piece, part))
        start += size(part, axis)
    return gradients


define(
    "concatenate",
    _concatenate,
    attrs={"axis": natural},
    rows=rows_along,
    gradient=_concatenate_gradient,
    on_sizes=lambda *parts, axis: np.concatenate(parts, axis),
)


def _pad(x: Tensor, *, widths: Widths) -> Spec:
    if len(widths) != x.ndim:
        raise ShapeError(f"needs a pair of widths for each axis of shape {x.shape}, got {widths}")
    return Spec([n + sum(pair) for n, pair in zip(x.sizes, widths, strict=True)], x.dtype)


def _pad_rows(node: Tensor, x: Tensor, *, widths: Widths) -> Signature:
    labels = all_but(x, [axis for axis, pair in enumerate(widths) if any(pair)])
    return Signature([labels], [labels])


def _pad_gradient(back: Backward, x: Tensor, *, widths: Widths) -> Gradients:
    inside = tuple(slice(before or None, -after or None) for before, after in widths)
    return [shaped_like(back.dy[inside], x)]


# With zeros.
define(
    "pad",
    _pad,
    attrs={"widths": tuple_of(tuple_of(natural, 2))},
    rows=_pad_rows,
    gradient=_pad_gradient,
)
