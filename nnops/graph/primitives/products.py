"""The matrix product, and the primitives that slide a window over `[batch, height, width, C]`."""

from collections.abc import Sequence
from typing import Any

from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.geometry import Pair
from nnops.graph.primitives.checks import (
    FLOAT,
    at_least,
    expect_shape,
    one_of,
    only,
    optional,
    shared_dtype,
    tuple_of,
)
from nnops.graph.registry import Labels, Signature, define
from nnops.graph.sizes import Dim
from nnops.graph.spec import Spec, broadcast_sizes, compatible
from nnops.graph.tensor import Tensor

_pair = tuple_of(at_least(1), 2)
_WINDOWS = {"strides": _pair, "padding": one_of("valid", "same")}


def _matmul(a: Tensor, b: Tensor) -> Spec:
    if min(a.ndim, b.ndim) < 2 or not compatible(a.shape[-1:], b.shape[-2:-1]):
        raise ShapeError(f"cannot multiply shapes {a.shape} and {b.shape}")
    batch = broadcast_sizes(a.sizes[:-2], b.sizes[:-2])
    return Spec((*batch, a.sizes[-2], b.sizes[-1]), shared_dtype(FLOAT, a, b))


def _matmul_rows(node: Tensor, a: Tensor, b: Tensor) -> Signature:
    def labels(x: Tensor, *last: str) -> Labels:
        return [*range(2 - x.ndim, 0), *last]

    return Signature([labels(a, "i", "k"), labels(b, "k", "j")], [labels(node, "i", "j")])


# Both sides have rank 2 or more, and leading axes broadcast.
define("matmul", _matmul, rows=_matmul_rows, is_costly=True)


def _spans(kernel: Tensor, dilation: Pair) -> list[int]:
    if kernel.ndim != 4 or not all(kernel.shape):
        raise ShapeError(f"expects a kernel with four known sizes, got shape {kernel.shape}")
    return geometry.spans(kernel.shape, dilation)


def _window_counts(x: Tensor, spans: Sequence[int], strides: Pair, padding: str) -> list[Dim]:
    axes = zip(x.sizes[1:3], spans, strides, strict=True)
    return [geometry.window_count(*axis, padding) for axis in axes]


def _window_rows(node: Tensor, x: Tensor, *kernel: Tensor, **_: Any) -> Signature:
    return Signature([only(4, 0), *(only(4, None) for _ in kernel)], [only(4, 0)])


def _conv(x: Tensor, kernel: Tensor, *, strides: Pair, padding: str, dilation: Pair) -> Spec:
    spans = _spans(kernel, dilation)
    expect_shape("an input", x, (None, None, None, kernel.shape[2]))
    counts = _window_counts(x, spans, strides, padding)
    return Spec((x.sizes[0], *counts, kernel.shape[3]), shared_dtype(FLOAT, x, kernel))


# The kernel is [h, w, in, out], and the padding is `geometry.window_padding`.
define("conv", _conv, attrs={**_WINDOWS, "dilation": _pair}, rows=_window_rows, is_costly=True)


def _conv_transpose(x: Tensor, kernel: Tensor, *, dilation: Pair, **attrs: Any) -> Spec:
    spans = _spans(kernel, dilation)
    expect_shape("an input", x, (None, None, None, kernel.shape[3]))
    sizes = geometry.transposed_sizes(x.sizes[1:3], spans, **attrs)
    return Spec((x.sizes[0], *sizes, kernel.shape[2]), shared_dtype(FLOAT, x, kernel))


# The gradient of `conv` for its input, with kernel [h, w, out, in]. Where `size` is None the
# output has `geometry.transposed_size`.
define(
    "conv_transpose",
    _conv_transpose,
    attrs={**_WINDOWS, "dilation": _pair, "size": tuple_of(optional(at_least(1)), 2)},
    rows=_window_rows,
    is_costly=True,
)


def _pool(x: Tensor, *, window: Pair, strides: Pair, padding: str, mode: str) -> Spec:
    expect_shape("an input", x, (None,) * 4)
    counts = _window_counts(x, window, strides, padding)
    return Spec((x.sizes[0], *counts, x.sizes[3]), shared_dtype(FLOAT, x))


# Padding counts in neither a maximum nor an average.
define(
    "pool",
    _pool,
    attrs={**_WINDOWS, "window": _pair, "mode": one_of("max", "avg")},
    rows=_window_rows,
)
