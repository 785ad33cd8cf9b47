"""Convolution and pooling in PyTorch, whose images have their channels first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from nnops.graph import geometry
from nnops.graph.geometry import Pair

aten = torch.ops.aten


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
    x: torch.Tensor,
    kernel: torch.Tensor,
    *,
    strides: Pair,
    padding: str,
    dilation: Pair,
    groups: int = 1,
) -> torch.Tensor:
    spans = geometry.spans(kernel.shape, dilation)
    if 0 in x.shape[1:3]:
        return _no_windows(x, spans, strides, padding, kernel.shape[3])
    margins = _margins(x.shape[1:3], spans, strides, padding)
    # The convolution adds equal margins itself, without a copy.
    image = _padded(x.permute(0, 3, 1, 2), [(0, after - before) for before, after in margins])
    equal = [before for before, _ in margins]
    y = functional.conv2d(image, _filters(kernel), None, strides, equal, dilation, groups)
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


def _conv_backward(
    image: torch.Tensor,
    filters: torch.Tensor,
    dy: torch.Tensor,
    margins: Sequence[Pair],
    strides: Pair,
    dilation: Pair,
    which: int,
) -> torch.Tensor:
    """The gradient of the image (0) or of the filters (1), whose own values are not read."""
    groups = image.shape[1] // filters.shape[1]
    options = strides, [before for before, _ in margins], dilation, False, (0, 0), groups
    wanted = [i == which for i in range(3)]
    found = aten.convolution_backward(
        dy.permute(0, 3, 1, 2), image, filters, None, *options, wanted
    )
    return found[which]


def conv_input_gradient(
    dy: torch.Tensor,
    kernel: torch.Tensor,
    shape: Sequence[int],
    *,
    strides: Pair,
    padding: str,
    dilation: Pair,
) -> torch.Tensor:
    if not dy.numel():
        return dy.new_zeros(shape)
    margins = _margins(shape[1:3], geometry.spans(kernel.shape, dilation), strides, padding)
    sizes = [n + after - before for n, (before, after) in zip(shape[1:3], margins, strict=True)]
    image = dy.new_empty(shape[0], *sizes, shape[3]).permute(0, 3, 1, 2)
    dx = _conv_backward(image, _filters(kernel), dy, margins, strides, dilation, 0)
    return dx.permute(0, 2, 3, 1)[:, : shape[1], : shape[2]]


def conv_kernel_gradient(
    x: torch.Tensor,
    dy: torch.Tensor,
    *,
    window: Pair,
    strides: Pair,
    padding: str,
    dilation: Pair,
    groups: int = 1,
) -> torch.Tensor:
    kernel = x.new_empty(*window, x.shape[3] // groups, dy.shape[3])
    if not dy.numel():
        return kernel.zero_()
    margins = _margins(x.shape[1:3], geometry.spans(window, dilation), strides, padding)
    image = _padded(x.permute(0, 3, 1, 2), [(0, after - before) for before, after in margins])
    found = _conv_backward(image, _filters(kernel), dy, margins, strides, dilation, 1)
    return found.permute(2, 3, 1, 0).contiguous()


def _sums(image: torch.Tensor, margins: Sequence[Pair], window: Pair, strides: Pair) -> Any:
    return functional.avg_pool2d(_padded(image, margins), window, strides, divisor_override=1)


def taped_pool(
    x: torch.Tensor, *, window: Pair, strides: Pair, padding: str, mode: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The result, and its tape: where each maximum lies, or how many pixels each average has."""
    if 0 in x.shape[1:3]:
        return _no_windows(x, window, strides, padding, x.shape[3]), None
    margins = _margins(x.shape[1:3], window, strides, padding)
    image = x.permute(0, 3, 1, 2)
    if mode == "max":
        image = _padded(image, margins, -math.inf)
        y, tape = functional.max_pool2d_with_indices(image, window, strides)
    else:
        tape = _sums(x.new_ones(1, 1, *x.shape[1:3]), margins, window, strides)
        y = _sums(image, margins, window, strides) / tape
    return y.permute(0, 2, 3, 1), tape


def pool_gradient(
    x: torch.Tensor,
    tape: torch.Tensor,
    dy: torch.Tensor,
    *,
    window: Pair,
    strides: Pair,
    padding: str,
    mode: str,
) -> torch.Tensor:
    if not dy.numel():
        return torch.zeros_like(x)
    (batch, height, width, channels), dy = x.shape, dy.permute(0, 3, 1, 2)
    down, across = _margins((height, width), window, strides, padding)
    image = x.new_empty(batch, height + sum(down), width + sum(across), channels).permute(
        0, 3, 1, 2
    )
    if mode == "max":
        dx = aten.max_pool2d_with_indices_backward(dy, image, window, strides, 0, 1, False, tape)
    else:
        dx = aten.avg_pool2d_backward(dy / tape, image, window, strides, 0, False, True, 1)
    return dx.permute(0, 2, 3, 1)[:, down[0] : down[0] + height, across[0] : across[0] + width]
