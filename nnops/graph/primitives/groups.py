"""The convolution whose channels fall into groups that do not meet."""

import functools
import itertools
import operator
from typing import Any

from nnops.errors import ShapeError
from nnops.graph import geometry, sizes
from nnops.graph.backward import pull_through
from nnops.graph.build import apply, apply_sized, fill_shape
from nnops.graph.compose import arange, binary, reshaped, size, sizes_of, zeros
from nnops.graph.geometry import Pair
from nnops.graph.primitives.checks import FLOAT, at_least, expect_shape, shared_dtype, tuple_of
from nnops.graph.primitives.shapes import SHAPE, Static, given_sizes
from nnops.graph.primitives.windows import CONV, kernel_spans, window_counts, window_rows
from nnops.graph.registry import Backward, Gradients, define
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


def _shifted_sum(
    x: Tensor, kernel: Tensor, *, strides: Pair, padding: str, dilation: Pair
) -> Tensor:
    """`depthwise`, as a sum of shifted images that are each scaled by one tap."""
    slices = []
    for axis, taps, stride, spacing in zip((1, 2), kernel.shape, strides, dilation, strict=False):
        span = geometry.dilated(taps, spacing)
        x = _padded(x, axis, span, stride, padding)
        starts = range(0, span, spacing)
        slices.append([slice(at or None, at - span + 1 or None, stride) for at in starts])
    terms = (
        x[:, down, across] * kernel[i, j, 0]
        for (i, down), (j, across) in itertools.product(*map(enumerate, slices))
    )
    return functools.reduce(operator.add, terms)


def _by_parts(x: Tensor, kernel: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    inputs, filters = kernel.shape[2], kernel.shape[3] // groups
    x = x if x.shape[3] else reshaped(x, [*sizes_of(x)[:3], groups * inputs])
    if inputs == 1:
        copied = arange(kernel.shape[3]) // filters
        x = x if filters == 1 else apply("take", x, copied, axis=3)
        return apply("depthwise", x, kernel, **attrs)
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


def _depthwise_gradient(back: Backward, x: Tensor, kernel: Tensor, **attrs: Any) -> Gradients:
    return (
        apply_sized("depthwise_input_gradient", [back.dy, kernel], sizes_of(x), **attrs),
        apply("depthwise_kernel_gradient", x, back.dy, window=tuple(kernel.shape[:2]), **attrs),
    )


def _pulled(x: Tensor, kernel: Tensor, dy: Tensor, position: int, attrs: dict[str, Any]) -> Any:
    """The gradient for one operand, whose own values do not matter."""
    wanted = [i == position for i in range(2)]
    return pull_through(functools.partial(_shifted_sum, **attrs), [x, kernel], [dy], wanted)[
        position
    ]


def _input_gradient(dy: Tensor, kernel: Tensor, *dims: Tensor, shape: Static, **attrs: Any) -> Any:
    image = zeros(fill_shape(shape, dims), dy.dtype)
    return _pulled(image, kernel, dy, 0, attrs)


def _kernel_gradient(x: Tensor, dy: Tensor, *, window: Pair, **attrs: Any) -> Any:
    kernel = zeros([*window, 1, size(x, 3)], dy.dtype)
    return _pulled(x, kernel, dy, 1, attrs)


# `grouped_conv` with one channel and one filter in each group, and its two gradients.
_INTERNAL: dict[str, Any] = {"is_costly": True, "is_internal": True}
define(
    "depthwise",
    lambda x, kernel, **attrs: _grouped_conv(x, kernel, groups=kernel.shape[3], **attrs),
    attrs=CONV,
    decompose=_shifted_sum,
    gradient=_depthwise_gradient,
    **_INTERNAL,
)
define(
    "depthwise_input_gradient",
    lambda dy, kernel, *dims, shape, **_: Spec(given_sizes(shape, dims), dy.dtype),
    attrs={**SHAPE, **CONV},
    decompose=_input_gradient,
    first_size=2,
    **_INTERNAL,
)
define(
    "depthwise_kernel_gradient",
    lambda x, dy, *, window, **_: Spec((*window, 1, x.sizes[3]), dy.dtype),
    attrs={**CONV, "window": tuple_of(at_least(1), 2)},
    decompose=_kernel_gradient,
    **_INTERNAL,
)
