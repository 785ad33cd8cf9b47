"""Convolution and pooling in PyTorch, whose images have their channels first."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from nnops.graph import geometry
from nnops.graph.geometry import Pair


def _margins(sizes: Sequence[int], spans: Sequence[int], strides: Pair, padding: str) -> list[Pair]:
    return [
        geometry.window_padding(*axis, padding) for axis in zip(sizes, spans, strides, strict=True)
    ]


def _padded(image: torch.Tensor, margins: Sequence[Pair], value: float = 0.0) -> torch.Tensor:
    """A negative margin crops."""
    widths = (*margins[1], *margins[0])
    return functional.pad(image, widths, value=value) if any(widths) else image


def _no_windows(
    x: torch.Tensor, spans: Sequence[int], strides: Pair, padding: str, channels: int
) -> torch.Tensor:
    """The result for an image with an empty axis, which PyTorch refuses."""
    axes = zip(x.shape[1:3], spans, strides, strict=True)
    return x.new_zeros(len(x), *(geometry.window_count(*axis, padding) for axis in axes), channels)


def _filters(kernel: torch.Tensor) -> torch.Tensor:
    # PyTorch guesses a layout from the strides, and its gradient fails if an axis of 1 misleads it.
    filters = kernel.permute(3, 2, 0, 1)
    return (
        filters.clone(memory_format=torch.contiguous_format) if 1 in kernel.shape[2:] else filters
    )


def conv(
    x: torch.Tensor, kernel: torch.Tensor, *, strides: Pair, padding: str, dilation: Pair
) -> torch.Tensor:
    spans = geometry.spans(kernel.shape, dilation)
    if 0 in x.shape[1:3]:
        return _no_windows(x, spans, strides, padding, kernel.shape[3])
    margins = _margins(x.shape[1:3], spans, strides, padding)
    # The convolution adds equal margins itself, without a copy.
    image = _padded(x.permute(0, 3, 1, 2), [(0, after - before) for before, after in margins])
    equal = [before for before, _ in margins]
    y = functional.conv2d(image, _filters(kernel), None, strides, equal, dilation)
    return y.permute(0, 2, 3, 1)


def conv_transpose(
    x: torch.Tensor,
    kernel: torch.Tensor,
    *,
    strides: Pair,
    padding: str,
    dilation: Pair,
    size: Sequence[int | None],
) -> torch.Tensor:
    counts, spans, margins = x.shape[1:3], geometry.spans(kernel.shape, dilation), []
    sizes = geometry.transposed_sizes(counts, spans, size=size, strides=strides, padding=padding)
    for wanted, count, span, stride in zip(sizes, counts, spans, strides, strict=True):
        before, _ = geometry.window_padding(wanted, span, stride, padding)
        margins.append((-before, wanted + before - (count - 1) * stride - span))
    if 0 in x.shape[1:3]:
        return x.new_zeros(len(x), *sizes, kernel.shape[2])
    y = functional.conv_transpose2d(
        x.permute(0, 3, 1, 2), _filters(kernel), stride=strides, dilation=dilation
    )
    return _padded(y, margins).permute(0, 2, 3, 1)


def pool(x: torch.Tensor, *, window: Pair, strides: Pair, padding: str, mode: str) -> torch.Tensor:
    if 0 in x.shape[1:3]:
        return _no_windows(x, window, strides, padding, x.shape[3])
    margins = _margins(x.shape[1:3], window, strides, padding)
    image = x.permute(0, 3, 1, 2)
    if mode == "max":
        y = functional.max_pool2d(_padded(image, margins, -math.inf), window, strides)
    else:
        sums, cells = (
            functional.avg_pool2d(_padded(source, margins), window, strides, divisor_override=1)
            for source in (image, x.new_ones(1, 1, *x.shape[1:3]))
        )
        y = sums / cells
    return y.permute(0, 2, 3, 1)
