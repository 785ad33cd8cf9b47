"""Functions that make, rearrange and select elements, with NumPy's argument names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnops.backend.elementwise import equal, where
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, apply, as_tensor
from nnops.graph.compose import cast, holds_tensor, promote, size, transpose, wrap_negative
from nnops.graph.spec import BOOL, INT64, as_axes, as_axis, as_dtype
from nnops.validate import is_integer

__all__ = [
    "shape",
    "reshape",
    "flatten",
    "broadcast_to",
    "expand_dims",
    "squeeze",
    "transpose",
    "swapaxes",
    "moveaxis",
    "flip",
    "concatenate",
    "stack",
    "unstack",
    "split",
    "tile",
    "repeat",
    "pad",
    "take",
    "take_along_axis",
    "scatter_add",
    "tril",
    "triu",
    "one_hot",
    "arange",
    "eye",
    "full",
    "zeros",
    "ones",
    "zeros_like",
    "ones_like",
]


def shape(x: Any) -> tuple[Any, ...]:
    """The size of each axis: an `int` where it is known, else a scalar tensor."""
    x = as_tensor(x)
    return tuple(size(x, axis) for axis in range(x.ndim))


def _listed(sizes: Any) -> list[Any]:
    sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    is_scalar = not isinstance(sizes, Iterable) or (isinstance(sizes, Tensor) and not sizes.ndim)
    return [sizes] if is_scalar else list(sizes)


def _is_size(n: object) -> bool:
    return n.dtype.kind in "iu" if isinstance(n, Tensor) else is_integer(n) and n >= -1


def split_sizes(sizes: Any) -> tuple[list[Tensor], tuple[int | None, ...]]:
    """Sizes given as ints and scalar tensors, as a primitive's inputs and `shape` attribute."""
    listed = _listed(sizes)
    if not all(map(_is_size, listed)):
        raise ShapeError(
            f"sizes are ints or integer scalar tensors, got {sizes!r}; "
            "K.shape(x) gives the size of an unknown axis"
        )
    dims = [cast(n, INT64) for n in listed if isinstance(n, Tensor)]
    return dims, tuple(None if isinstance(n, Tensor) else int(n) for n in listed)


def reshape(a: Any, shape: Any) -> Tensor:
    """`a` in a new shape, whose sizes are ints, scalar tensors, or one -1."""
    dims, static = split_sizes(shape)
    return apply("reshape", as_tensor(a), *dims, shape=static)


def with_sizes(x: Tensor, sizes: Mapping[int, Any]) -> Tensor:
    """`x`, whose axes must prove to have these sizes. None broadcasts, or makes up for another."""
    for left, (axis, n) in zip(reversed(range(len(sizes))), sizes.items(), strict=True):
        wanted = list(shape(x))
        wanted[axis] = n
        # Each reshape checks one axis. TensorFlow would join two of them but for the transposes.
        x = reshape(x.T, wanted[::-1]).T if left % 2 else reshape(x, wanted)
    return x


def broadcast_to(array: Any, shape: Any) -> Tensor:
    """`array` repeated along new leading axes and axes of size 1, to fill `shape`."""
    dims, static = split_sizes(shape)
    return apply("broadcast_to", as_tensor(array), *dims, shape=static)


def flatten(a: Any, outdim: int = 1) -> Tensor:
    """`a` with `outdim` axes: the leading ones kept, and the rest merged into the last."""
    sizes = shape(a)
    if not 1 <= outdim <= len(sizes) + 1:
        raise ShapeError(f"cannot flatten shape {as_tensor(a).shape} to {outdim} axes")
    return reshape(a, (*sizes[: outdim - 1], math.prod(sizes[outdim - 1 :])))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`fill_value` in the given shape. `dtype=None` takes the value's type."""
    return broadcast_to(as_tensor(fill_value, dtype), shape)


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """Zeros in the given shape, of `floatX` by default."""
    return full(shape, 0, as_dtype(dtype))


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """Ones in the given shape, of `floatX` by default."""
    return full(shape, 1, as_dtype(dtype))


def zeros_like(a: Any, dtype: Any = None) -> Tensor:
    """Zeros in the shape of `a`, and by default in its dtype."""
    return zeros(shape(a), as_tensor(a).dtype if dtype is None else dtype)


def ones_like(a: Any, dtype: Any = None) -> Tensor:
    """Ones in the shape of `a`, and by default in its dtype."""
    return ones(shape(a), as_tensor(a).dtype if dtype is None else dtype)


def arange(start: Any, stop: Any = None, step: float = 1, dtype: Any = None) -> Tensor:
    """A vector from `start` up to but not including `stop`. One argument counts from 0.

    Either bound may be an integer scalar tensor. By default integers give int64, and floats
    `floatX`.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(step, Tensor) or not step:
        raise ArgumentError(f"arange needs a number other than zero as its step, got {step!r}")
    bounds = promote(start, stop)
    if bounds[0].dtype.kind not in "iu" or not is_integer(step):
        if holds_tensor([start, stop]):
            raise DTypeError("arange takes tensors only with integers; scale the result for floats")
        return as_tensor(np.arange(start, stop, step), dtype)
    first, last = (cast(bound, INT64) for bound in bounds)
    numbers = apply("arange", (last - first + (step - (1 if step > 0 else -1))) // step)
    numbers = numbers if step == 1 else numbers * step
    numbers = numbers if is_integer(start) and start == 0 else numbers + first
    return numbers if dtype is None else cast(numbers, dtype)


def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    """`[N, M]`, with ones on the diagonal that is `k` above the main one. `M=None` is `N`."""
    return one_hot(arange(k, N + k), N if M is None else M, dtype)


def one_hot(indices: Any, depth: Any, dtype: Any = None) -> Tensor:
    """`[..., depth]` of `floatX` by default, with a one at each of `indices [...]`.

    An index out of range gives a row of zeros.
    """
    if not _is_size(depth) or (is_integer(depth) and depth < 0):
        raise ArgumentError(f"one_hot needs the number of classes as its depth, got {depth!r}")
    return cast(equal(as_tensor(indices)[..., None], arange(depth)), dtype)


def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    """`a` with two axes exchanged."""
    order = list(range(as_tensor(a).ndim))
    first, second = as_axis(axis1, len(order)), as_axis(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


def moveaxis(a: Any, source: int, destination: int) -> Tensor:
    """`a` with one axis moved to `destination`, and the others in their order."""
    order = list(range(as_tensor(a).ndim))
    source, destination = as_axis(source, len(order)), as_axis(destination, len(order))
    order.insert(destination, order.pop(source))
    return transpose(a, order)


def _at(axes: Iterable[int], entry: Any, rank: int) -> tuple[Any, ...]:
    return tuple(entry if axis in axes else slice(None) for axis in range(rank))


def expand_dims(a: Any, axis: int | Sequence[int]) -> Tensor:
    """`a` with an axis of size 1 at each given position of the result."""
    a = as_tensor(a)
    rank = a.ndim + np.size(axis)
    return a[_at(as_axes(axis, rank), None, rank)]


def squeeze(a: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """`a` without the given axes of size 1; by default, without all that are known to be."""
    a = as_tensor(a)
    axes = [i for i, n in enumerate(a.shape) if n == 1] if axis is None else as_axes(axis, a.ndim)
    if any(a.shape[i] not in (1, None) for i in axes):
        raise ShapeError(f"cannot squeeze axis {axis} of shape {a.shape}: its size is not 1")
    return reshape(a, [n for i, n in enumerate(shape(a)) if i not in axes])


def flip(m: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """`m` reversed along the given axes, or along all."""
    m = as_tensor(m)
    return m[_at(as_axes(axis, m.ndim), slice(None, None, -1), m.ndim)]


def concatenate(arrays: Iterable[Any], axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have. `axis=None` flattens each first."""
    listed = list(arrays if axis is not None else map(flatten, arrays))
    if not listed:
        raise ArgumentError("concatenate needs at least one tensor")
    parts = promote(*listed)
    axis = as_axis(axis or 0, parts[0].ndim)
    return parts[0] if len(parts) == 1 else apply("concatenate", *parts, axis=axis)


def stack(arrays: Iterable[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concatenate([expand_dims(part, axis) for part in promote(*arrays)], axis)


def unstack(x: Any, axis: int = 0) -> list[Tensor]:
    """A list of the slices of `x` along an axis of known size, each without that axis."""
    return list(moveaxis(x, axis, 0))


def split(ary: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `ary` along `axis` into a number of equal sections, or at a list of indices."""
    ary = as_tensor(ary)
    axis = as_axis(axis, ary.ndim)
    if isinstance(indices_or_sections, Iterable):
        cuts = list(indices_or_sections)
    else:
        length, sections = ary.shape[axis], indices_or_sections
        if not is_integer(sections) or sections < 1 or (length or 0) % sections:
            raise ShapeError(f"cannot split axis {axis} of shape {ary.shape} into {sections}")
        if length is None:
            sizes = shape(ary)
            parts = (*sizes[:axis], sections, sizes[axis] // sections, *sizes[axis + 1 :])
            return unstack(reshape(ary, parts), axis)
        cuts = [length // sections * i for i in range(1, sections)]
    bounds = zip([None, *cuts], [*cuts, None], strict=True)
    return [ary[_at([axis], slice(*pair), ary.ndim)] for pair in bounds]


def _stretch(a: Tensor, counts: Sequence[Any], copies_outside: bool) -> Tensor:
    for axis, count in enumerate(counts):
        if is_integer(count) and count == 1:
            continue
        sizes = shape(a)
        pair = (count, sizes[axis]) if copies_outside else (sizes[axis], count)
        widened = expand_dims(a, axis if copies_outside else axis + 1)
        copies = broadcast_to(widened, (*sizes[:axis], *pair, *sizes[axis + 1 :]))
        a = reshape(copies, (*sizes[:axis], sizes[axis] * count, *sizes[axis + 1 :]))
    return a


def tile(A: Any, reps: Any) -> Tensor:
    """`A` laid end to end `reps[i]` times along each axis."""
    A, counts = as_tensor(A), _listed(reps)
    A = A[(None,) * max(len(counts) - A.ndim, 0)]
    return _stretch(A, [1] * (A.ndim - len(counts)) + counts, copies_outside=True)


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element of `a` along `axis`, `repeats` times over. `axis=None` flattens `a`.

    `repeats` is one count for all elements.
    """
    a = flatten(a) if axis is None else as_tensor(a)
    return _stretch(a, [1] * as_axis(axis or 0, a.ndim) + [repeats], copies_outside=False)


def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """`array` within a border of `constant_values`. The only `mode` is `"constant"`.

    `pad_width` is one width, one `(before, after)`, or such a pair for each axis.
    """
    array = as_tensor(array)
    if mode != "constant":
        raise ArgumentError(f'pad has only the mode "constant", got {mode!r}')
    if constant_values:
        inside = pad(ones_like(array, "int32"), pad_width)
        return where(inside, pad(array, pad_width), as_tensor(constant_values, array.dtype))
    try:
        widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"cannot pad shape {array.shape} by {pad_width!r}") from None
    return apply("pad", array, widths=tuple(map(tuple, widths))) if widths else array


def take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `a` at `indices` along `axis`. `axis=None` flattens `a`.

    The axes of `indices` take the place of that axis. Negative indices count from the end.
    """
    a = flatten(a) if axis is None else as_tensor(a)
    axis = as_axis(axis or 0, a.ndim)
    return apply("take", a, wrap_negative(indices, size(a, axis)), axis=axis)


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Tensor:
    """For each position of the other axes, the entries at its own `indices` along `axis`.

    `indices` has the rank of `arr`, and the other axes of the two broadcast.
    """
    arr, indices = as_tensor(arr), as_tensor(indices)
    axis, sizes = as_axis(axis, arr.ndim), shape(arr)
    if indices.ndim != arr.ndim:
        raise ShapeError(f"indices of shape {indices.shape} need the rank of shape {arr.shape}")
    # An index past its own axis would land in a neighbouring row, so it is looked up there first.
    chosen = take(arange(sizes[axis]), indices, axis=0)
    flat = as_tensor(0, INT64)
    for i, length in enumerate(sizes):
        along = arange(length)[(slice(None),) + (None,) * (arr.ndim - 1 - i)]
        flat = flat * length + (chosen if i == axis else along)
    return apply("take", flatten(arr), flat, axis=0)


def scatter_add(a: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """`a` with `updates` added where `take` would read, as `np.add.at` does. Repeats add up."""
    a, updates = promote(a, updates)
    if a.dtype == BOOL:
        raise DTypeError("scatter_add expects numbers, got booleans; convert them with K.cast")
    axis, sizes = as_axis(axis, a.ndim), shape(a)
    indices, wide = wrap_negative(indices, sizes[axis]), a.dtype if a.dtype.kind == "f" else INT64
    try:
        updates = broadcast_to(updates, [*sizes[:axis], *shape(indices), *sizes[axis + 1 :]])
    except ShapeError as error:
        raise ShapeError(f"scatter_add: the updates do not fit the indices ({error})") from None
    return cast(
        apply("scatter_add", cast(a, wide), indices, cast(updates, wide), axis=axis), a.dtype
    )


def _offsets_from_diagonal(m: Tensor, k: Any) -> Tensor:
    if not m.ndim:
        raise ShapeError("a triangle needs a matrix, got a scalar")
    if as_tensor(k).ndim or as_tensor(k).dtype.kind not in "iu":
        raise ArgumentError(f"k must be an integer, got {k!r}")
    sizes = shape(m)[-2:]
    return arange(sizes[-1]) - arange(sizes[0])[:, None] - k


def tril(m: Any, k: Any = 0) -> Tensor:
    """Each matrix of `m`, with zeros above the diagonal that is `k` above the main one."""
    m = as_tensor(m)
    return where(_offsets_from_diagonal(m, k) <= 0, m, as_tensor(0, m.dtype))


def triu(m: Any, k: Any = 0) -> Tensor:
    """Each matrix of `m`, with zeros below the diagonal that is `k` above the main one."""
    m = as_tensor(m)
    return where(_offsets_from_diagonal(m, k) >= 0, m, as_tensor(0, m.dtype))


def lookup(table: Any, indices: Any, axis: int = 0) -> Tensor:
    """`take` for labels and ids, where a negative index is an error."""
    table = as_tensor(table)
    return apply("take", table, as_tensor(indices), axis=as_axis(axis, table.ndim))
