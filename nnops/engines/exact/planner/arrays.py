"""The rows that rearrange, select and reduce. A row takes the builder, the node and its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops import kernels
from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import Call, View
from nnops.errors import OutOfRangeError, ShapeError
from nnops.graph import Tensor, apply
from nnops.graph.primitives.indexing import Entries, index_error, slice_range
from nnops.graph.sizes import Dim, maximum, minimum
from nnops.graph.spec import INT64

Row = Callable[..., Any]

_MOST_ELEMENTS = 2**44


def size_as_tensor(b: Builder, node: Tensor) -> View:
    assert node.symbolic is not None
    call = b.call()
    call.add("store", y := call.new((), node.dtype), node.dtype.itemsize, node.symbolic.item())
    return y


def _arange(b: Builder, node: Tensor, count: Tensor) -> View:
    call = b.call()
    call.add("arange", y := call.new(node.sizes, INT64), y.count)
    return y


def _reshape(b: Builder, node: Tensor, x: Tensor, *dims: Tensor) -> View:
    counts = math.prod(x.sizes), math.prod(node.sizes)
    b.require_equal(*counts, "cannot reshape {} elements into a shape of {}")
    return b.reshaped(b.view(x), node.sizes)


def _broadcast_to(b: Builder, node: Tensor, x: Tensor, *dims: Tensor) -> View:
    # No other view can be larger than its memory, and a kernel's arithmetic on it could overflow.
    message = "a tensor has at most {} elements, got {}"
    b.require_at_least(_MOST_ELEMENTS, math.prod(node.sizes), message)
    return b.broadcast(b.view(x), node.sizes)


def _selected(b: Builder, view: View, entries: Entries) -> View:
    axes = zip(view.sizes, view.strides, strict=True)
    sizes: list[Dim] = []
    strides: list[Dim] = []
    shift: Dim = 0
    for entry in entries:
        length, stride = (1, 0) if entry is None else next(axes)
        if isinstance(entry, int):
            message = f"{entry} is out of range for an axis of size {{}}"
            b.require_at_least(length, max(entry + 1, -entry), message, OutOfRangeError)
            shift += (entry if entry >= 0 else length + entry) * stride
            continue
        first, count = slice_range(entry or (None, None, None), length)
        step = 1 if count == 1 or not entry else entry[2] or 1
        shift += first * stride
        sizes.append(count)
        strides.append(
            stride * (step if abs(step) < 2**31 else step * minimum(maximum(count - 1, 0), 1))
        )
    return view.arranged(sizes, strides, shift)


def _index_gradient(b: Builder, node: Tensor, dy: Tensor, *dims: Tensor) -> View:
    source, call = b.view(dy), b.call()
    place = _selected(b, y := call.zeros(node.sizes, node.dtype), node.attrs["entries"])
    b.require_shape("a gradient", source.sizes, place.sizes)
    call.copy(place, source)
    return y


def _concatenate(b: Builder, node: Tensor, *parts: Tensor) -> View:
    views, call, axis = list(map(b.view, parts)), b.call(), node.attrs["axis"]
    y = call.new(node.sizes, node.dtype)
    start: Dim = 0
    for view in views:
        place = y.part(axis, start, view.sizes[axis])
        b.require_shape("a part to be joined", view.sizes, place.sizes)
        call.copy(place, view)
        start += view.sizes[axis]
    return y


def _pad(b: Builder, node: Tensor, x: Tensor) -> View:
    source, call = b.view(x), b.call()
    y = place = call.zeros(node.sizes, node.dtype)
    for axis, (before, _) in enumerate(node.attrs["widths"]):
        place = place.part(axis, before, x.sizes[axis])
    call.copy(place, source)
    return y


def _carry(b: Builder, node: Tensor, kept: Tensor, fresh: Tensor) -> View:
    old, new, axis = b.view(kept), b.view(fresh), node.attrs["axis"]
    is_kept = minimum(old.sizes[axis], 1)
    b.require_shape("a carried state", *([n * is_kept for n in x.sizes] for x in (old, new)))
    call = b.call()
    y = call.new(node.sizes, node.dtype)
    call.copy(y.part(axis, 0, old.sizes[axis]), old)
    call.copy(y.part(axis, 0, new.sizes[axis] * (1 - is_kept)), new)
    return y


def _bad_index(low: int, high: int, size: int) -> Exception:
    return index_error(high if 0 <= low < size else low, size)


def _look_up(kernel: str, call: Call, table: View, chosen: View, indices: View, axis: int) -> None:
    outer, size, inner = math.prod(table.sizes[:axis]), table.sizes[axis], table.sizes[axis + 1 :]
    call.add("check_range", indices, indices.count, size, _bad_index)
    width = math.prod(inner) * table.dtype.itemsize
    call.add(kernel, table, chosen, indices, outer, size, indices.count, width)


def _take(b: Builder, node: Tensor, x: Tensor, indices: Tensor) -> View:
    table, chosen, call = b.contiguous(x), b.integers(indices), b.call()
    _look_up("take", call, table, y := call.new(node.sizes, node.dtype), chosen, node.attrs["axis"])
    return y


def _scatter_add(b: Builder, node: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> View:
    axis = node.attrs["axis"]
    wanted = *x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]
    b.require_shape("an update", updates.sizes, wanted)
    start, added, chosen, call = b.view(x), b.contiguous(updates), b.integers(indices), b.call()
    kernel = "scatter_add" if x.dtype.kind == "f" else "scatter_add_integers"
    _look_up(kernel, call, y := call.copy_of(start), added, chosen, axis)
    return y


def _checked(b: Builder, node: Tensor, x: Tensor, holds: Tensor) -> View:
    b.fuser.add(fails := apply("not", holds))
    flags, source, call = b.integers(fails), b.view(x), b.call()
    message = node.attrs["message"]
    call.add("check_range", flags, flags.count, 1, lambda *_: ShapeError(message))
    return call.copy_of(source)


def _argsort(b: Builder, node: Tensor, x: Tensor) -> View:
    on_integers, terms, count = x.dtype.kind != "f", x.sizes[-1], node.sizes[-1]
    b.require_at_least(terms, count, "an axis of size {} does not have {} entries")
    rows, call = b.integers(x) if on_integers else b.contiguous(x), b.call()
    y, sizes = call.new(node.sizes, INT64), (math.prod(x.sizes[:-1]), terms, count)
    call.add("argsort", y, rows, on_integers, node.attrs["descending"], *sizes)
    return y


def _reduce(b: Builder, node: Tensor, x: Tensor) -> View:
    kind = "reverse_cumsum" if node.attrs.get("reverse") else node.primitive
    axes: Sequence[int] = node.attrs.get("axes") or [node.attrs["axis"]]
    if kind in ("max", "min", "argmax"):
        for axis in axes:
            b.require_at_least(x.sizes[axis], 1, "an empty axis has no maximum or minimum")
    # The reduced axes go next to each other, where the last of them is.
    before = [i for i in range(axes[-1]) if i not in axes]
    after = range(axes[-1] + 1, x.ndim)
    on_integers = x.dtype.kind != "f"
    view = b.integers(x) if on_integers else b.view(x)
    terms, call = b.contiguous(view.transposed([*before, *axes, *after])), b.call()
    y = call.new(node.sizes, INT64 if on_integers else node.dtype)
    counts = [math.prod(x.sizes[i] for i in group) for group in (before, axes, after)]
    call.add("reduce", y, terms, kernels.native.REDUCTIONS[kind], on_integers, *counts)
    if y.dtype == node.dtype:
        return y
    wide = Tensor("placeholder", (), None, node.spec._replace(shape=node.sizes, dtype=INT64))
    b.values[wide] = y
    b.fuser.add(narrow := apply("cast", wide, dtype=node.dtype.name))
    return b.view(narrow)


def _random(b: Builder, node: Tensor, key: Tensor, *dims: Tensor) -> View:
    seed, call = b.contiguous(key), b.call()
    call.add("random", y := call.new(node.sizes, np.float32), seed, y.count)
    return y


# These move elements without looking at them, so they serve every dtype.
MOVING: dict[str, Row] = {
    "arange": _arange,
    "reshape": _reshape,
    "broadcast_to": _broadcast_to,
    "transpose": lambda b, node, x: b.view(x).transposed(node.attrs["axes"]),
    "index": lambda b, node, x: _selected(b, b.view(x), node.attrs["entries"]),
    "index_gradient": _index_gradient,
    "concatenate": _concatenate,
    "pad": _pad,
    "carry": _carry,
    "take": _take,
    "item": lambda b, node, results: b.values[results][node.attrs["position"]],
}
COMPUTING: dict[str, Row] = {
    **dict.fromkeys(("sum", "blocked_sum", "max", "min", "argmax", "cumsum"), _reduce),
    "scatter_add": _scatter_add,
    "checked": _checked,
    "argsort": _argsort,
    "random": _random,
}
