"""Reductions, and normalizations along axes.

`axis` is one axis, several, or `None` for all. The result lacks the reduced axes, unless `keepdims`
leaves them with size 1.
"""

import math
from collections.abc import Sequence
from typing import Any

from nnops.backend import elementwise as E
from nnops.backend.shapes import (
    concatenate,
    expand_dims,
    flatten,
    ones,
    reshape,
    shape,
    squeeze,
    swapaxes,
)
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, apply, as_tensor
from nnops.graph.compose import as_float, cast, matmul, promote, size
from nnops.graph.spec import BOOL, INT64, as_axes, as_axis, compatible

__all__ = [
    "softmax",
    "log_softmax",
    "sum",
    "prod",
    "mean",
    "var",
    "std",
    "max",
    "min",
    "any",
    "all",
    "argmax",
    "argmin",
    "cumsum",
    "logsumexp",
    "norm",
    "l2_normalize",
]

Axis = int | Sequence[int] | None


def _reduce(primitive: str, a: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return apply(primitive, a, axes=as_axes(axis, a.ndim), keepdims=bool(keepdims))


def _summable(a: Any) -> Tensor:
    a = as_tensor(a)
    return a if a.dtype.kind == "f" else cast(a, INT64)


def as_ordered(a: Any) -> Tensor:
    a = as_tensor(a)
    return cast(a, INT64) if a.dtype == BOOL else a


def sum(a: Any, axis: Axis = None, keepdims: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over `axis`, or over everything. Integers and booleans sum in int64 by default."""
    if dtype is not None:
        return cast(sum(cast(a, dtype), axis, keepdims), dtype)
    return _reduce("sum", _summable(a), axis, keepdims)


def prod(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, or over everything. Those axes need known sizes."""
    a = _summable(a)
    axes = as_axes(axis, a.ndim)
    for i in axes:
        if a.shape[i] is None:
            raise ShapeError(f"prod needs the size of axis {i} of shape {a.shape}")
        rows = swapaxes(a, 0, i)
        while (count := rows.shape[0]) != 1:
            if count % 2 or not count:
                rows = concatenate([rows, ones((1, *shape(rows)[1:]), a.dtype)])
            else:
                rows = rows[::2] * rows[1::2]
        a = swapaxes(rows, 0, i)
    return a if keepdims else squeeze(a, axes)


def max(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or over everything."""
    return _reduce("max", as_ordered(a), axis, keepdims)


def min(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or over everything."""
    return _reduce("min", as_ordered(a), axis, keepdims)


def _average(a: Tensor, axis: Axis, keepdims: bool, ddof: int = 0) -> Tensor:
    if a.dtype == "float16":  # whose sums and counts overflow at 65504
        return cast(_average(cast(a, "float32"), axis, keepdims, ddof), a.dtype)
    count = math.prod(size(a, i) for i in as_axes(axis, a.ndim))
    return sum(a, axis, keepdims) / (count - ddof if ddof else count)


def root(total: Tensor, degree: float = 2) -> Tensor:
    """The root of a sum of powers. At zero its gradient is zero, where the chain rule gives NaN."""
    is_zero = E.equal(total, 0)
    safe = E.where(is_zero, 1, total)
    return E.where(is_zero, 0, E.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def mean(a: Any, axis: Axis = None, keepdims: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over `axis`, or over everything, in floats. `a` is first cast to any `dtype`."""
    return _average(as_float(a if dtype is None else cast(a, dtype)), axis, keepdims)


def var(a: Any, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The variance: the sum of squared distances from the mean, over their number less `ddof`."""
    a = as_float(a)
    return _average(E.square(a - mean(a, axis, keepdims=True)), axis, keepdims, ddof)


def std(a: Any, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`. Where it is zero, so is its gradient."""
    return root(var(a, axis, keepdims, ddof=ddof))


def any(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether any element is non-zero, over `axis` or over everything."""
    return sum(cast(a, BOOL), axis, keepdims) > 0


def all(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero, over `axis` or over everything."""
    return ~any(E.logical_not(a), axis, keepdims)


def _along(primitive: str, a: Tensor, axis: int | None, **attrs: Any) -> Tensor:
    a = flatten(a) if axis is None else a
    return apply(primitive, a, axis=as_axis(axis or 0, a.ndim), **attrs)


def argmax(a: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first maximum, or of the first NaN. `axis=None` flattens `a`."""
    a = as_ordered(a)
    found = _along("argmax", a, axis)
    return expand_dims(found, as_axes(axis, a.ndim)) if keepdims else found


def argmin(a: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first minimum, or of the first NaN. `axis=None` flattens `a`."""
    a = _summable(a)
    return argmax(-a if a.dtype.kind == "f" else -1 - a, axis, keepdims)  # -a can overflow


def cumsum(a: Any, axis: int | None = None, *, reverse: bool = False) -> Tensor:
    """The running total along `axis`, from the end with `reverse`. `axis=None` flattens `a`."""
    return _along("cumsum", _summable(a), axis, reverse=bool(reverse))


def logsumexp(a: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(a)))` over `axis`, or over everything, without overflow."""
    a = as_float(a)
    peak = max(a, axis, keepdims=True)
    peak = E.stop_gradient(E.where(E.isfinite(peak), peak, 0))
    result = E.log(sum(E.exp(a - peak), axis, keepdims=True)) + peak
    return result if keepdims else squeeze(result, as_axes(axis, a.ndim))


def norm(x: Any, ord: float | str | None = 2, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The `ord`-norm of the elements along `axis`, or of all of them as one vector.

    `ord` is a positive number or `math.inf`. `None`, `"fro"` and `"euclidean"` mean 2. Where the
    norm is zero, so is its gradient.
    """
    x = as_float(x)
    ord = 2 if ord is None or ord in ("fro", "euclidean") else ord
    if isinstance(ord, str) or not ord > 0:
        raise ArgumentError(f"a norm needs a positive order, got {ord!r}")
    if ord == math.inf:
        return max(abs(x), axis, keepdims)
    if ord == 1:
        return sum(abs(x), axis, keepdims)
    return root(sum(x * x if ord == 2 else abs(x) ** ord, axis, keepdims), ord)


def l2_normalize(x: Any, axis: Axis = -1, epsilon: float = 1e-12) -> Tensor:
    """`x / sqrt(max(sum(x**2), epsilon))`, with the sum over `axis`."""
    x = as_float(x)
    return x / E.sqrt(E.maximum(sum(x * x, axis, keepdims=True), epsilon))


def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`."""
    return swapaxes(apply("softmax", swapaxes(as_float(x), axis, -1)), axis, -1)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, accurate where the softmax underflows."""
    return swapaxes(apply("log_softmax", swapaxes(as_float(x), axis, -1)), axis, -1)


def dot(a: Any, b: Any) -> Tensor:
    """NumPy's `dot`, in floats: the last axis of `a` against the last but one of `b`."""
    a, b = promote(a, b, floats=True)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    if not compatible(a.shape[-1:], b.shape[-2:-1]):
        raise ShapeError(f"dot: cannot multiply shapes {a.shape} and {b.shape}")
    *outer, inner, columns = shape(b)
    right = reshape(swapaxes(b, -1, -2), (math.prod([*outer, columns]), inner))
    return reshape(matmul(a, right.T), (*shape(a)[:-1], *outer, columns))
