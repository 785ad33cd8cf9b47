"""The convolution whose channels fall into groups that do not meet."""

import functools
import itertools
import operator
from typing import Any

import numpy as np

from nnops.errors import ShapeError
from nnops.graph import geometry, sizes
from nnops.graph.backward import reshaped, sizes_of
from nnops.graph.build import apply
from nnops.graph.compose import as_tensor, binary, size
from nnops.graph.geometry import Pair
from nnops.graph.primitives.checks import FLOAT, at_least, expect_shape, shared_dtype
from nnops.graph.primitives.windows import CONV, kernel_spans, window_counts, window_rows
from nnops.graph.registry import define
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor


def _grouped_conv(
    x: Tensor, kernel: Tensor, *, groups: int, strides: Pair, padding: str, dilation: Pair
) -> Spec:
    spans = kernel_spans(kernel, dilation)
    inputs, filters = kernel.shape[2:]
    if filters % groups:
        raise ShapeError(f"cannot share {filters} filters equally among {groups} groups")
    expect_shape(f"for {groups} groups an input", x, (None, None, None, groups * inputs))
    counts = window_counts(x, spans, strides, padding)
    return Spec((x.sizes[0], *counts, filters), shared_dtype(FLOAT, x, kernel))


def _padded(x: Tensor, axis: int, span: int, stride: int, padding: str) -> Tensor:
    """`x` with the padding of one axis, at a size from which every tap cuts a like slice."""
    length, widths = x.sizes[axis], [(0, 0)] * 4
    if padding == "same":
        is_fixed = isinstance(length, int) or stride == 1 or span == 1
        known = length if isinstance(length, int) else 1
        margins = geometry.window_padding(known, span, stride, padding)
        widths[axis] = margins if is_fixed else (span - 1, span - 1)
        if not is_fixed:  # The margins depend on the size, so the widest are cut down to them.
            last = (size(x, axis) + (stride - 1)) % stride
            start = span - 1 - binary("maximum", span - 1 - last, 0) // 2
            at = apply("arange", size(x, axis) + (span - 1)) + start
            return apply("take", apply("pad", x, widths=tuple(widths)), at, axis=axis)
        return apply("pad", x, widths=tuple(widths)) if any(margins) else x
    if sizes.is_natural(length - (span - 1)):
        return x
    at = apply("arange", binary("maximum", size(x, axis) - span, 0) + span)
    return apply("take", x, at, axis=axis)  # which fails if no window fits


def _depthwise(x: Tensor, kernel: Tensor, strides: Pair, padding: str, dilation: Pair) -> Tensor:
    """A sum of shifted images, each scaled by one tap."""
    slices = []
    for axis, taps, stride, spacing in zip((1, 2), kernel.shape, strides, dilation, strict=False):
        span = geometry.dilated(taps, spacing)
        x = _padded(x, axis, span, stride, padding)
        starts = range(0, span, spacing)
        slices.append([slice(at or None, at - span + 1 or None, stride) for at in starts])
    if (copies := kernel.shape[3] // x.shape[3]) > 1:
        x = apply("take", x, as_tensor(np.arange(kernel.shape[3]) // copies), axis=3)
    terms = (
        x[:, down, across] * kernel[i, j, 0]
        for (i, down), (j, across) in itertools.product(*map(enumerate, slices))
    )
    return functools.reduce(operator.add, terms)


def _by_parts(x: Tensor, kernel: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    inputs, filters = kernel.shape[2], kernel.shape[3] // groups
    x = x if x.shape[3] else reshaped(x, [*sizes_of(x)[:3], groups * inputs])
    if inputs == 1:
        return _depthwise(x, kernel, **attrs)
    parts = [
        apply(
            "conv",
            x[..., g * inputs : (g + 1) * inputs],
            kernel[..., g * filters : (g + 1) * filters],
            **attrs,
        )
        for g in range(groups)
    ]
    return apply("concatenate", *parts, axis=3)


# `conv` with a kernel of [h, w, in / groups, out]. Each group is a run of neighbouring channels.
define(
    "grouped_conv",
    _grouped_conv,
    attrs={**CONV, "groups": at_least(2)},
    rows=window_rows,
    decompose=_by_parts,
    is_costly=True,
)
