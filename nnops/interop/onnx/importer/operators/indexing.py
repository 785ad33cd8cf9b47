"""Operators that select elements, or write them, by position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from nnops import backend as K
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import INT64, as_axes, as_axis
from nnops.interop.onnx.importer.evaluation import (
    Entry,
    Vector,
    entries,
    entry,
    is_known,
    is_natural,
    known_scalar,
    numbers,
)
from nnops.interop.onnx.importer.layout import permuted
from nnops.interop.onnx.importer.operators.common import along, at, larger, one_of, smaller
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator

_FAR = 2**31 - 1  # Exporters write an open end as the largest int32 or int64.
_COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul": K.multiply,
    "max": K.maximum,
    "min": K.minimum,
}


@operator("Slice")
def _slice(
    x: Tensor,
    starts: Vector,
    ends: Vector,
    axes: Vector | None = None,
    steps: Tensor | None = None,
    *,
    node: Node,
    shared: dict[Any, Any],
) -> Tensor:
    first, last = entries(starts, "starts"), entries(ends, "ends")
    chosen = range(len(first)) if axes is None else numbers(axes, "axes")
    strides = [1] * len(first) if steps is None else numbers(steps, "steps")
    as_axes(chosen, x.ndim)
    source, y = node.inputs[0], x
    without_last = source and shared.get(source.producer)  # which a `Conv` offers
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        axis, step = as_axis(axis, x.ndim), max(min(step, _FAR), -_FAR)
        cuts_end = (
            is_known(start) and is_known(end) and (axis, start, step) == (2, 0, 1) and end < 0
        )
        shorter = without_last(-end) if without_last and cuts_end and y is x else None
        y = _sliced(y, axis, start, end, step) if shorter is None else K.cast(shorter, x.dtype)
    shared[node] = without_last if y is x else None  # PyTorch slices one axis at a time.
    return y


def _sliced(x: Tensor, axis: int, start: Entry, end: Entry, step: int) -> Tensor:
    size = K.shape(x)[axis]
    if is_known(start) and not is_known(end) and end.symbolic.item() == x.sizes[axis]:
        end = _FAR if step > 0 else end
    if is_known(start) and is_known(end):
        start, end = (max(min(bound, _FAR), -_FAR) for bound in (start, end))
        stop = None if end == (_FAR if step > 0 else -_FAR) else end
        if step > 0:
            return at(x, axis, slice(start or None, stop, None if step == 1 else step))
        # Backwards from before the first element, Python selects nothing, and ONNX that element.
        if start >= -1 or is_known(size):
            start = max(start, -size) if start < -1 else None if start == -1 else start
            return at(x, axis, slice(start, stop, step))
    high = size if step > 0 else size - 1
    start, end = _clamped(start, size, 0, high), _clamped(end, size, -(step < 0), high)
    return K.take(x, K.arange(start, end, step), axis)


def _clamped(bound: Entry, size: Entry, low: int, high: Entry) -> Entry:
    if is_known(bound) and (bound == 0 or bound >= _FAR):
        return high if bound else 0
    if is_natural(bound):
        return smaller(bound, high)
    bound = bound + size if is_known(bound) else K.where(bound < 0, bound + size, bound)
    return smaller(larger(bound, low), high)


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    position = None if indices.ndim else known_scalar(indices)
    return K.take(x, indices, axis) if position is None else at(x, axis, position)


def _checked(indices: Tensor, size: Entry) -> Tensor:
    """Counted from the start. One that is out of range would land in a neighbouring row."""
    return K.take(K.arange(size), indices, axis=0)


def _element_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in the flattened `x` lie the elements that `indices` picks along `axis`."""
    if indices.ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} need the rank of shape {x.shape}")
    axis, flat = as_axis(axis, x.ndim), K.constant(0, INT64)
    for i, (size, count) in enumerate(zip(K.shape(x), K.shape(indices), strict=True)):
        chosen = indices if i == axis else along(K.arange(count), i, x.ndim)
        flat = flat * size + _checked(chosen, size)
    return flat


def _slice_positions(sizes: Sequence[Entry], indices: Tensor) -> Tensor:
    """The same for the tuples on the last axis of `indices`, among axes of `sizes`."""
    flat = K.zeros(K.shape(indices)[:-1], INT64)
    for i, size in enumerate(sizes):
        flat = flat * size + _checked(indices[..., i], size)
    return flat


def _tuple_length(x: Tensor, indices: Tensor, skipped: int = 0) -> int:
    length = indices.shape[-1]
    if length is None or not 0 <= skipped < indices.ndim or skipped + length > x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    return length


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return K.take(K.flatten(x), _element_positions(x, indices, axis), axis=0)


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    sizes, end = K.shape(x), batch_dims + _tuple_length(x, indices, batch_dims)
    rows = K.reshape(K.arange(math.prod(sizes[:batch_dims])), sizes[:batch_dims])
    first = along(rows, batch_dims - 1, indices.ndim - 1) * math.prod(sizes[batch_dims:end])
    positions = _slice_positions(sizes[batch_dims:end], indices) + first
    return K.take(K.reshape(x, [math.prod(sizes[:end]), *sizes[end:]]), positions, axis=0)


@operator("ScatterElements", "Scatter", widens=True)
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, x.ndim, _element_positions(x, indices, axis), updates, reduction)


@operator("ScatterND", widens=True)
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    length = _tuple_length(x, indices)
    return _scattered(x, length, _slice_positions(K.shape(x)[:length], indices), updates, reduction)


def _scattered(x: Tensor, axes: int, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`positions` count the slices of `x` that its first so many `axes` index."""
    one_of(reduction, ("none", "add", "mean", *_COMBINATIONS), "reduction")
    sizes, positions = K.shape(x), K.flatten(positions)
    count, width = math.prod(sizes[:axes]), math.prod(sizes[axes:])
    rows, updates = K.reshape(x, [count, width]), K.reshape(updates, [K.shape(positions)[0], width])
    if reduction != "none" and x.dtype.kind != "f":
        rows, updates = K.cast(rows, INT64), K.cast(updates, INT64)
    if reduction in ("add", "mean"):
        rows = K.scatter_add(rows, positions, updates)
    else:
        rows = _combined(rows, positions, updates, _COMBINATIONS.get(reduction))
    if reduction == "mean":
        terms = K.scatter_add(K.ones([count, 1], rows.dtype), positions, 1)
        rows = rows / terms if x.dtype.kind == "f" else rows // terms
    return K.reshape(K.cast(rows, x.dtype), sizes)


def _combined(
    rows: Tensor,
    positions: Tensor,
    updates: Tensor,
    combine: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """Sorting brings each row's updates together. The last of them, or their total, replaces it."""
    order = K.argsort(positions)
    positions, updates = K.take(positions, order), K.take(updates, order, axis=0)
    if combine:

        def step(carry: tuple[Tensor, Tensor], update: tuple[Tensor, Tensor]) -> tuple:
            (previous, total), (position, value) = carry, update
            old = K.where(K.equal(position, previous), total, K.take(rows, position, axis=0))
            return (position, new := combine(old, value)), new

        start = K.full([1], -1, INT64), K.zeros([1, K.shape(rows)[1]], rows.dtype)
        updates = K.scan(step, start, (positions[None], updates[None]))[1][0]
    is_last = K.not_equal(positions, K.pad(positions, [(0, 1)], constant_values=-1)[1:])
    count = K.shape(rows)[0]
    leaps = K.where(is_last, count + K.arange(K.shape(positions)[0]) - positions, 0)
    sources = K.scatter_add(K.arange(count), positions, leaps)
    return K.take(K.concatenate([rows, updates]), sources, axis=0)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count, indices = entry(K.cast(depth, INT64), "depth"), K.cast(indices, INT64)
    is_hot = K.one_hot(K.where(indices < 0, indices + count, indices), count, "bool")
    return K.moveaxis(K.where(is_hot, values[1], values[0]), -1, axis)


@operator("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return (K.triu if upper else K.tril)(x, 0 if k is None else entry(k, "k"))


@operator("TopK")
def _top_k(x: Tensor, k: Vector, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    if is_known(count := entry(k, "k")):
        return list(K.top_k(x, count, axis, largest=bool(largest)))
    indices = K.take(K.argsort(x, axis, descending=bool(largest)), K.arange(count), axis)
    return [K.take_along_axis(x, indices, axis), indices]


@operator("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    axes = [*one_of((batch_axis, time_axis), [(0, 1), (1, 0)], "axes"), *range(2, x.ndim)]
    return permuted(K.reverse_sequence(permuted(x, axes), lengths), axes)
