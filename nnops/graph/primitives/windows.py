"""The primitives that slide a window over `[batch, height, width, C]`."""

import math
from collections.abc import Sequence
from typing import Any

from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.backward import blocked_sum, kept, or_zeros, pull_through
from nnops.graph.build import apply, apply_sized, fill_shape
from nnops.graph.compose import (
    arange,
    as_tensor,
    binary,
    cast,
    reshaped,
    shaped_like,
    size,
    sizes_of,
    transpose,
    zeros,
)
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
from nnops.graph.primitives.products import summed_product
from nnops.graph.primitives.shapes import SHAPE, Static, given_sizes
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.sizes import Dim
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor

_pair = tuple_of(at_least(1), 2)
_WINDOWS = {"strides": _pair, "padding": one_of("valid", "same")}
CONV = {**_WINDOWS, "dilation": _pair}
_POOL = {**_WINDOWS, "window": _pair, "mode": one_of("max", "avg")}


def kernel_spans(kernel: Tensor, dilation: Pair) -> list[int]:
    if kernel.ndim != 4 or not all(kernel.shape):
        raise ShapeError(f"expects a kernel with four known sizes, got shape {kernel.shape}")
    return geometry.spans(kernel.shape, dilation)


def window_counts(x: Tensor, spans: Sequence[int], strides: Pair, padding: str) -> list[Dim]:
    axes = zip(x.sizes[1:3], spans, strides, strict=True)
    return [geometry.window_count(*axis, padding) for axis in axes]


def window_rows(node: Tensor, x: Tensor, *kernel: Tensor, **_: Any) -> Signature:
    return Signature([only(4, 0), *(only(4, None) for _ in kernel)], [only(4, 0)])


def _conv(x: Tensor, kernel: Tensor, *, strides: Pair, padding: str, dilation: Pair) -> Spec:
    spans = kernel_spans(kernel, dilation)
    expect_shape("an input", x, (None, None, None, kernel.shape[2]))
    counts = window_counts(x, spans, strides, padding)
    return Spec((x.sizes[0], *counts, kernel.shape[3]), shared_dtype(FLOAT, x, kernel))


def _for_input(dy: Tensor, kernel: Tensor, x: Tensor, attrs: dict[str, Any]) -> Tensor:
    return apply_sized("conv_input_gradient", [dy, kernel], sizes_of(x), **attrs)


def _for_kernel(x: Tensor, dy: Tensor, kernel: Tensor, attrs: dict[str, Any]) -> Tensor:
    x, dy = _with_channels(x, size(kernel, 2)), _with_channels(dy, size(kernel, 3))
    return apply("conv_kernel_gradient", x, dy, window=tuple(kernel.shape[:2]), **attrs)


def _with_channels(image: Tensor, count: int) -> Tensor:
    return image if image.shape[3] else reshaped(image, [*sizes_of(image)[:3], count])


def _conv_gradient(back: Backward, x: Tensor, kernel: Tensor, **attrs: Any) -> Gradients:
    return _for_input(back.dy, kernel, x, attrs), _for_kernel(x, back.dy, kernel, attrs)


def _transposed_gradient(
    back: Backward, x: Tensor, kernel: Tensor, *dims: Tensor, **attrs: Any
) -> Gradients:
    if 0 in x.shape[1:3]:  # No window fits the result.
        return or_zeros(None, x), or_zeros(None, kernel)
    attrs = {key: attrs[key] for key in CONV}
    dx = apply("conv", back.dy, kernel, **attrs)
    return shaped_like(dx, x), _for_kernel(back.dy, x, kernel, attrs)


# The kernel is [h, w, in, out], and the padding is `geometry.window_padding`.
define("conv", _conv, attrs=CONV, rows=window_rows, gradient=_conv_gradient, is_costly=True)


def _conv_transpose(x: Tensor, kernel: Tensor, *, dilation: Pair, **attrs: Any) -> Spec:
    spans = kernel_spans(kernel, dilation)
    expect_shape("an input", x, (None, None, None, kernel.shape[3]))
    sizes = geometry.transposed_sizes(x.sizes[1:3], spans, **attrs)
    return Spec((x.sizes[0], *sizes, kernel.shape[2]), shared_dtype(FLOAT, x, kernel))


# The gradient of `conv` for its input, with kernel [h, w, out, in]. Where `size` is None the
# output has `geometry.transposed_size`.
define(
    "conv_transpose",
    _conv_transpose,
    attrs={**CONV, "size": tuple_of(optional(at_least(1)), 2)},
    rows=window_rows,
    gradient=_transposed_gradient,
    is_costly=True,
)


def _pool(x: Tensor, *, window: Pair, strides: Pair, padding: str, mode: str) -> Spec:
    expect_shape("an input", x, (None,) * 4)
    counts = window_counts(x, window, strides, padding)
    return Spec((x.sizes[0], *counts, x.sizes[3]), shared_dtype(FLOAT, x))


# Padding counts in neither a maximum nor an average.
define(
    "pool",
    _pool,
    attrs=_POOL,
    rows=window_rows,
    gradient=lambda back, x, **attrs: [apply("pool_gradient", x, back.y, back.dy, **attrs)],
)


# The backward primitives. Their decompositions gather each window's pixels with `take`.


def _patches(
    x: Tensor,
    dy: Tensor,
    window: Sequence[Any],
    strides: Pair,
    padding: str,
    dilation: Pair = (1, 1),
) -> tuple[Tensor, Tensor]:
    """`[B, down, across, taps, C]`, the pixels of the windows behind `dy`, and which are real.

    A tap on the padding reads the nearest pixel.
    """
    inside = []
    for axis, taps, stride, spacing in zip(
        (2, 1), window[::-1], strides[::-1], dilation[::-1], strict=True
    ):
        pixels, count = size(x, axis), as_tensor(size(dy, axis), INT64)
        excess = (count - 1) * stride + geometry.dilated(taps, spacing) - pixels
        before = binary("maximum", excess, 0) // 2 if padding == "same" else 0
        at = apply("arange", count)[:, None] * stride + [k * spacing for k in range(taps)] - before
        inside.append((at >= 0) & (at < pixels))
        x = apply("take", x, binary("minimum", binary("maximum", at, 0), pixels - 1), axis=axis)
    batch, down, across, _ = sizes_of(dy)
    real = inside[1][:, None, :, None] & inside[0][None, :, None, :]
    shape = [batch, down, across, math.prod(window), size(x, 5)]
    return reshaped(transpose(x, (0, 1, 3, 2, 4, 5)), shape), reshaped(real, [*shape[1:4], 1])


def _columns(x: Tensor, dy: Tensor, window: Sequence[Any], **attrs: Any) -> Tensor:
    pixels, real = _patches(x, dy, window, **attrs)
    return reshaped(kept(real, pixels), [*sizes_of(dy)[:3], math.prod(window) * size(x, 3)])


def _input_gradient(dy: Tensor, kernel: Tensor, *dims: Tensor, shape: Static, **attrs: Any) -> Any:
    image = zeros(fill_shape(shape, dims), dy.dtype)
    spread = dy @ reshaped(kernel, [-1, size(kernel, 3)]).T
    return pull_through(
        lambda x: _columns(x, dy, kernel.shape[:2], **attrs), [image], [spread], [True]
    )[0]


# `conv_transpose` onto an image of `shape`.
define(
    "conv_input_gradient",
    lambda dy, kernel, *dims, shape, **_: Spec(
        given_sizes(shape, dims), shared_dtype(FLOAT, dy, kernel)
    ),
    attrs={**SHAPE, **CONV},
    decompose=_input_gradient,
    gradient=_transposed_gradient,
    first_size=2,
    is_costly=True,
    is_internal=True,
)


def _kernel_gradient(x: Tensor, dy: Tensor, *, window: Pair, **attrs: Any) -> Tensor:
    product = summed_product(_columns(x, dy, window, **attrs), dy)
    return reshaped(product, [*window, size(x, 3), size(dy, 3)])


def _kernel_gradient_gradient(
    back: Backward, x: Tensor, dy: Tensor, *, window: Pair, **attrs: Any
) -> Gradients:
    return _for_input(dy, back.dy, x, attrs), shaped_like(apply("conv", x, back.dy, **attrs), dy)


# The gradient of `conv` for its kernel, [h, w, in, out].
define(
    "conv_kernel_gradient",
    lambda x, dy, *, window, **_: Spec(
        (*window, x.sizes[3], dy.sizes[3]), shared_dtype(FLOAT, x, dy)
    ),
    attrs={**CONV, "window": _pair},
    decompose=_kernel_gradient,
    gradient=_kernel_gradient_gradient,
    is_costly=True,
    is_internal=True,
)


def _pool_gradient(x: Tensor, y: Tensor, dy: Tensor, *, mode: str, **attrs: Any) -> Any:
    frozen, each = apply("stop_gradient", x), dy[:, :, :, None]
    pixels, real = _patches(frozen, dy, **attrs)
    if mode == "max":
        taps = arange(size(pixels, 3))[:, None]
        spread = kept(apply("argmax", pixels, axis=3)[:, :, :, None] == taps, each)
    else:
        spread = kept(real, each / blocked_sum(cast(real, x.dtype), [2], keepdims=True))
    return pull_through(lambda x: _patches(x, dy, **attrs)[0], [frozen], [spread], [True])[0]


# The gradient of `y = pool(x)`. Of a window's equal maxima, the first takes it all.
define(
    "pool_gradient",
    lambda x, y, dy, **_: Spec(x.sizes, shared_dtype(FLOAT, x, y, dy)),
    attrs=_POOL,
    decompose=_pool_gradient,
    is_internal=True,
)
