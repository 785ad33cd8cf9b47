"""Convolution and pooling. The primitives have channels last, and one or two spatial axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor, geometry
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import Entry, is_known
from nnops.interop.onnx.importer.layout import channels_first, channels_last, permuted
from nnops.interop.onnx.importer.operators.common import along, at, larger, one_of
from nnops.interop.onnx.importer.operators.padding import Widths, padded
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator

Sizes = Sequence[int] | None

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Windows:
    """Where windows lie on `[B, *space, C]`."""

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Widths
    auto_pad: str = "NOTSET"

    @classmethod
    def of(
        cls, x: Tensor, taps: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
    ) -> "_Windows":
        rank = x.ndim - 2
        sizes = [list(given or [1] * rank) for given in (taps, strides, dilations)]
        pads = pads or [0] * (2 * rank)
        if rank < 1 or {len(pads) / 2, *map(len, sizes)} != {rank}:
            raise ShapeError(f"its window, strides, dilations or pads do not fit shape {x.shape}")
        if not all(n and n > 0 for group in sizes for n in group) or min(pads) < 0:
            raise IncompatibleWeightsError("it needs positive, known sizes, and no negative pads")
        is_given = one_of(auto_pad or "NOTSET", _AUTO_PADS, "auto_pad") == "NOTSET"
        widths = list(zip(pads[:rank], pads[rank:], strict=True)) if is_given else [(0, 0)] * rank
        return cls(sizes[0], sizes[1], sizes[2], widths, auto_pad)

    @property
    def spans(self) -> list[int]:
        return list(map(geometry.dilated, self.taps, self.dilations))

    def widths(self, x: Tensor) -> Widths:
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        found = []
        for size, span, stride in zip(K.shape(x)[1:], self.spans, self.strides, strict=False):
            total = span - 1 if stride == 1 else larger(span - 1 - (size - 1) % stride, 0)
            pair = total // 2, total - total // 2
            found.append(pair if self.auto_pad == "SAME_UPPER" else pair[::-1])
        return found

    def are_same(self, x: Tensor) -> bool:
        """Whether the primitives' own `"same"` pads as asked, which saves a copy."""
        own, asked = replace(self, auto_pad="SAME_UPPER").widths(x), self.widths(x)
        are_known = all(is_known(n) for pair in (*own, *asked) for n in pair)
        return self.auto_pad == "SAME_UPPER" or (are_known and own == asked and any(map(any, own)))

    def rounded_up(self, x: Tensor) -> Widths:
        """Widths that let a last window hang over, if it starts before the padding does."""
        return [
            (before, larger(after, min(after + stride, span) - 1) if is_known(after) else after)
            for (before, after), span, stride in zip(
                self.widths(x), self.spans, self.strides, strict=True
            )
        ]

    def taps_along(self, x: Tensor, i: int) -> list[Tensor]:
        """What each tap sees on spatial axis `i` of `x`, which is padded already."""
        limits.check(math.prod(self.taps), limits.MAX_TAPS, "a window has {} taps")
        if (size := x.shape[1 + i]) is not None:
            geometry.window_count(size, self.spans[i], self.strides[i], "valid")
        starts = range(0, self.spans[i], self.dilations[i])
        cuts = [slice(n, n + 1 - self.spans[i] or None, self.strides[i]) for n in starts]
        return [at(x, 1 + i, cut) for cut in cuts]


def _bordered(x: Tensor, widths: Widths, fill: Entry = 0) -> Tensor:
    return padded(x, [(0, 0), *widths, (0, 0)], fill)


def _convolved(x: Tensor, kernel: Tensor, windows: _Windows, groups: int) -> Tensor:
    """`kernel` is `[*taps, in, out]`."""
    if x.ndim <= 4 and windows.are_same(x):
        return K.conv(x, kernel, windows.strides, "same", windows.dilations, groups)
    x = _bordered(x, windows.widths(x))
    if x.ndim <= 4:
        return K.conv(x, kernel, windows.strides, "valid", windows.dilations, groups)
    # Each tap along the first axis is a convolution over the others.
    no_pads, terms = [(0, 0)] * (len(windows.taps) - 1), []
    rest = _Windows(windows.taps[1:], windows.strides[1:], windows.dilations[1:], no_pads)
    for tap, planes in enumerate(windows.taps_along(x, 0)):
        batch, depth, *others = K.shape(planes)
        y = _convolved(K.reshape(planes, [batch * depth, *others]), kernel[tap], rest, groups)
        terms.append(K.reshape(y, [batch, depth, *K.shape(y)[1:]]))
    return functools.reduce(K.add, terms)


def _taps_of(kernel: Tensor, kernel_shape: Sizes) -> Sequence[int]:
    if kernel_shape and tuple(kernel_shape) != kernel.shape[2:]:
        raise ShapeError(f"its kernel_shape is {kernel_shape}, but its kernel is {kernel.shape}")
    return kernel.shape[2:]


@operator("Conv", widens=True)
def _conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
    node: Node,
    shared: dict[Any, Any],
) -> Tensor:
    windows = _Windows.of(x, _taps_of(kernel, kernel_shape), strides, dilations, pads, auto_pad)
    kernel = permuted(kernel, [*range(2, x.ndim), 1, 0])

    def convolved(windows: _Windows) -> Tensor:
        y = _convolved(channels_last(x), kernel, windows, group)
        return channels_first(y if bias is None else y + bias)

    def without_last(steps: int) -> Tensor | None:
        """A causal convolution is often padded at both ends, and a `Slice` then cuts the last."""
        before, after = windows.pads[0]
        is_padding = list(windows.strides) == [1] and steps <= after
        return convolved(replace(windows, pads=[(before, after - steps)])) if is_padding else None

    shared[node] = without_last
    return convolved(windows)


@operator("ConvTranspose", widens=True)
def _conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    windows = _Windows.of(x, _taps_of(kernel, kernel_shape), strides, dilations, pads, auto_pad)
    y, rank = _spread(channels_last(x), kernel, windows, group), x.ndim - 2
    changes = []
    for i, extra in zip(range(rank), output_padding or [0] * rank, strict=True):
        before, after = windows.pads[i]
        if output_shape or auto_pad.startswith("SAME"):
            total = extra + windows.spans[i] - windows.strides[i]
            total = K.shape(y)[1 + i] + extra - output_shape[i - rank] if output_shape else total
            before = (larger(total, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = total - before
        changes.append((-before, extra - after))
    y = _bordered(y, changes)
    return channels_first(y if bias is None else y + bias)


def _spread(x: Tensor, kernel: Tensor, windows: _Windows, groups: int) -> Tensor:
    """The whole transposed convolution by `kernel [in, out / groups, *taps]`, with nothing cut."""
    space = range(2, x.ndim)
    if groups == 1 and x.ndim <= 4:
        kernel = permuted(kernel, [*space, 1, 0])
        return K.conv_transpose(x, kernel, windows.strides, "valid", windows.dilations, 0)
    # It is a convolution by the mirrored kernel, of the input with zeros between its cells.
    for axis, stride in enumerate(windows.strides, 1):
        sizes = list(K.shape(x))
        gaps = [(0, (stride - 1) * (i == axis + 1)) for i in range(x.ndim + 1)]
        sizes[axis] *= stride
        x = K.reshape(padded(K.expand_dims(x, axis + 1), gaps), sizes)
    inputs, outputs, *taps = K.shape(kernel)
    kernel = K.reshape(K.flip(kernel, space), [groups, inputs // groups, outputs, *taps])
    kernel = K.transpose(kernel, [*(axis + 1 for axis in space), 1, 0, 2])
    kernel = K.reshape(kernel, [*taps, inputs // groups, groups * outputs])
    pads = [(n - 1, n - stride) for n, stride in zip(windows.spans, windows.strides, strict=True)]
    return _convolved(x, kernel, _Windows(taps, [1] * len(taps), windows.dilations, pads), groups)


def _has_primitive(x: Tensor, windows: _Windows) -> bool:
    return x.ndim <= 4 and x.dtype.kind == "f" and max(windows.dilations) == 1


def _pooled(x: Tensor, windows: _Windows, mode: str) -> Tensor:
    """Of `x`, which is padded already."""
    if _has_primitive(x, windows):
        return K.pool(x, windows.taps, windows.strides, "valid", mode)
    for i in range(x.ndim - 2):
        x = functools.reduce(K.maximum if mode == "max" else K.add, windows.taps_along(x, i))
    return x if mode == "max" else x / math.prod(windows.taps)


@operator("AveragePool", widens=True)
def _average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    windows, x = _Windows.of(x, kernel_shape, strides, dilations, pads, auto_pad), channels_last(x)
    ceil_mode = ceil_mode and auto_pad == "NOTSET"
    if ceil_mode and count_include_pad and max(windows.dilations) > 1:
        raise IncompatibleWeightsError(
            "it has dilations, ceil_mode and count_include_pad, where the standard's reference and "
            "ONNX Runtime divide by different counts"
        )
    if _has_primitive(x, windows) and windows.are_same(x) and not (ceil_mode or count_include_pad):
        return channels_first(K.pool(x, windows.taps, windows.strides, "same", "avg"))
    asked = windows.widths(x)
    widths = windows.rounded_up(x) if ceil_mode else asked
    y = _pooled(_bordered(x, widths), windows, "avg")
    counted = _bordered(cells := K.ones([1, *K.shape(x)[1:-1], 1], x.dtype), asked, 1)
    if not count_include_pad:
        counted, asked = cells, [(0, 0)] * len(asked)
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(widths, asked, strict=True)]
    if (whole := _bordered(counted, rest)) is not counted:
        y = y / _pooled(whole, windows, "avg")
    return channels_first(y)


@operator("MaxPool", widens=True)
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    node: Node,
) -> list[Tensor]:
    windows, x = _Windows.of(x, kernel_shape, strides, dilations, pads, auto_pad), channels_last(x)
    ceil_mode = ceil_mode and auto_pad == "NOTSET"
    widths = windows.rounded_up(x) if ceil_mode else windows.widths(x)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    if _has_primitive(x, windows) and windows.are_same(x) and not ceil_mode:
        y = K.pool(x, windows.taps, windows.strides, "same", "max")
    else:  # Zeros are cheaper, and do as well after a `relu`.
        y = _pooled(_bordered(x, widths, 0 if x.primitive == "relu" else lowest), windows, "max")
    results = [y]
    if node.has_output(1):
        results.append(_peak_positions(x, y, windows, widths, bool(storage_order)))
    return list(map(channels_first, results))


def _peak_positions(
    x: Tensor, peaks: Tensor, windows: _Windows, widths: Widths, column_major: bool
) -> Tensor:
    """The first tap that holds each peak, as a position in the flattened `[B, C, *space]`."""
    sizes, space = K.shape(x), range(1, x.ndim - 1)
    flat = K.constant(0, "int64")
    for axis in (0, x.ndim - 1, *(space[::-1] if column_major else space)):
        flat = flat * sizes[axis] + along(K.arange(sizes[axis]), axis, x.ndim)
    values, positions = [_bordered(x, widths)], [_bordered(flat, widths, -1)]
    for i in range(len(space)):
        values, positions = (
            [tap for part in parts for tap in windows.taps_along(part, i)]
            for parts in (values, positions)
        )
    found = positions[-1]
    for value, position in zip(values[::-1], positions[::-1], strict=True):
        found = K.where(K.equal(value, peaks) & (position >= 0), position, found)
    return found
