"""Max pooling's gradient, on `[batch, height, width, channels]`."""

from collections.abc import Sequence

import numpy as np

from nnops.graph import geometry
from nnops.kernels.runtime import dense, empty, native, threads

Axis = tuple[int, int, int, int]  # taps, stride, dilation, padding before


def max_pool_gradient(
    x: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    padding: str,
) -> np.ndarray:
    """The gradient for `x`, given its maxima `y`. Of equal pixels, the first takes it all."""
    _, (down, across) = windows(x.shape[1:3], window, strides, padding)
    dx = empty(x.shape)
    native.max_pool_gradient(dense(x), dense(y), dense(dy), dx, down, across, threads())
    return dx


def windows(
    size: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: str,
    dilation: Sequence[int] = (1, 1),
) -> tuple[list[int], list[Axis]]:
    """How many windows fit down and across an image, and where they lie."""
    counts, axes = [], []
    for pixels, length, stride, spacing in zip(size, taps, strides, dilation, strict=True):
        span = geometry.dilated(length, spacing)
        counts.append(geometry.window_count(pixels, span, stride, padding))
        before, _ = geometry.window_padding(pixels, span, stride, padding)
        axes.append((length, stride, spacing, before))
    return counts, axes
