"""The rows for products, convolutions and pooling, and what a product can do on the way."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nnops.engines.exact.planner.arrays import Row
from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import Instruction, View
from nnops.errors import ShapeError
from nnops.graph import Tensor, geometry
from nnops.graph.sizes import Dim

_LONGEST = 2**30  # of a window or a stride, so that no tap's position can overflow
_FINISHING = ("matmul", "conv", "depthwise")  # whose last two arguments are a bias and a relu


def _matrix(b: Builder, view: View) -> tuple[View, list[Any]]:
    """The last two axes as the kernel takes them, and the view that those describe."""
    (rows, columns), (down, across) = view.sizes[-2:], view.strides[-2:]
    if across == 1 or columns == 1:
        return view, [view, rows, columns, down, False]
    if down == 1 or rows == 1:
        return view, [view, rows, columns, across, True]
    return _matrix(b, b.contiguous(view))


def _packed(b: Builder, view: View) -> View:
    def pack() -> View:
        (depth, columns), (_, matrix), call = view.sizes, _matrix(b, view), b.call()
        call.add("pack", packed := call.new([depth, geometry.padded(columns)]), *matrix)
        return packed

    return b.once(("packed", view), pack)


def _matmul(b: Builder, node: Tensor, left: Tensor, right: Tensor) -> View:
    depth, columns = left.sizes[-1], right.sizes[-1]
    b.require_equal(depth, right.sizes[-2], "cannot multiply {} columns by {} rows")
    # A weight's gradient is a product of two new matrices, so no packing is worth keeping.
    is_gradient = left.ndim == 2 and left.primitive == "transpose" and right.inputs
    if right.ndim == 2 and not is_gradient:
        _, rows = _matrix(b, b.reshaped(b.view(left), [math.prod(left.sizes[:-1]), depth]))
        packed, call = _packed(b, b.view(right)), b.call()
        call.add("matmul", y := call.new(node.sizes), packed, columns, *rows, 0, False)
        return y
    batch, matrices, strides = node.sizes[:-2], [], []
    for x in left, right:
        view, matrix = _matrix(b, b.view(x))
        matrices += matrix
        strides += [*b.broadcast(view, (*batch, *x.sizes[-2:])).strides[:-2], 0]
    call = b.call()
    y = call.new(node.sizes)
    call.add("batched_matmul", y, *matrices, len(batch) + 1, *batch, 1, *strides)
    return y


def _windows(
    b: Builder, image: Sequence[Dim], features: Sequence[Dim], taps: Any, attrs: Mapping[str, Any]
) -> list[Dim]:
    """Where windows lie on an image, having checked that they give `features`."""
    found = [image[0], image[3], features[3]]
    b.require_equal(features[0], image[0], "{} rows cannot come from {} images")
    spacings, padding = attrs.get("dilation", (1, 1)), attrs["padding"]
    axes = zip(image[1:3], features[1:3], taps, attrs["strides"], spacings, strict=False)
    for pixels, count, length, stride, spacing in axes:
        if max(span := geometry.dilated(length, spacing), stride) >= _LONGEST:
            raise ShapeError(f"a window and its stride must be below 2**30, got {span}, {stride}")
        if padding == "valid":
            b.require_at_least(pixels, span, "an axis of {} does not fit a window of {}")
        fitting = geometry.window_count(pixels, span, stride, padding)
        b.require_equal(count, fitting, "got {} steps where the windows give {}")
        before, _ = geometry.window_padding(pixels, span, stride, padding)
        found += [pixels, count, length, stride, spacing, before]
    return found


def _flat_kernel(b: Builder, kernel: Tensor) -> View:
    return b.reshaped(b.view(kernel), [math.prod(kernel.sizes[:3]), kernel.sizes[3]])


def _conv(b: Builder, node: Tensor, x: Tensor, kernel: Tensor) -> View:
    b.require_equal(x.sizes[3], kernel.sizes[2], "got {} channels for a kernel of {}")
    windows = _windows(b, x.sizes, node.sizes, kernel.shape, node.attrs)
    image, packed, call = b.contiguous(x), _packed(b, _flat_kernel(b, kernel)), b.call()
    call.add("conv", y := call.new(node.sizes), image, packed, *windows, 0, False)
    return y


def _conv_transpose(b: Builder, node: Tensor, x: Tensor, kernel: Tensor, *dims: Tensor) -> View:
    b.require_shape("a kernel", kernel.sizes[2:], [node.sizes[3], x.sizes[3]])
    if 0 in x.shape[1:3]:  # No window fits, so nothing need be said of where they lie.
        return b.call().zeros(node.sizes)
    windows = _windows(b, node.sizes, x.sizes, kernel.shape, node.attrs)
    packed = _packed(b, _flat_kernel(b, kernel).transposed([1, 0]))
    features, call = b.contiguous(x), b.call()
    call.add("conv_transpose", y := call.new(node.sizes), features, packed, *windows)
    return y


def _conv_kernel_gradient(b: Builder, node: Tensor, x: Tensor, dy: Tensor) -> View:
    windows = _windows(b, x.sizes, dy.sizes, node.attrs["window"], node.attrs)
    image, upstream, call = b.contiguous(x), b.contiguous(dy), b.call()
    call.add("conv_kernel_gradient", y := call.new(node.sizes), image, upstream, *windows)
    return y


def _depthwise(b: Builder, node: Tensor, first: Tensor, second: Tensor, *dims: Tensor) -> View:
    """Also its gradients, which have the same three arrays in other roles."""
    image, features, kernel = {
        "depthwise": (first, node, second),
        "depthwise_input_gradient": (node, first, second),
        "depthwise_kernel_gradient": (first, second, node),
    }[node.primitive]
    for x in image, features:
        b.require_equal(x.sizes[3], kernel.sizes[3], "got {} channels for a kernel of {}")
    windows = _windows(b, image.sizes, features.sizes, kernel.shape, node.attrs)
    operands, call = [b.contiguous(first), b.contiguous(second)], b.call()
    finish = (0, False) if features is node else ()
    call.add(node.primitive, y := call.new(node.sizes), *operands, *windows, *finish)
    return y


def _pool(b: Builder, node: Tensor, x: Tensor) -> View:
    windows = _windows(b, x.sizes, node.sizes, node.attrs["window"], node.attrs)
    image, call = b.contiguous(x), b.call()
    call.add("pool", y := call.new(node.sizes), image, *windows, node.attrs["mode"] == "avg")
    return y


def _pool_gradient(b: Builder, node: Tensor, x: Tensor, y: Tensor, dy: Tensor) -> View:
    windows = _windows(b, x.sizes, y.sizes, node.attrs["window"], node.attrs)
    b.require_shape("a gradient", (*dy.sizes, x.sizes[3]), (*y.sizes, y.sizes[3]))
    values = [b.contiguous(x), b.contiguous(y)] if node.attrs["mode"] == "max" else [0, 0]
    upstream, call = b.contiguous(dy), b.call()
    call.add("pool_gradient", dx := call.new(node.sizes), *values, upstream, *windows)
    return dx


def finished_by_product(b: Builder, node: Tensor) -> View | None:
    """Let a product add a bias, rectify and pool while its result is in cache. No bit changes."""
    source = node.inputs[0]
    is_made_here = source.primitive in _FINISHING or ("finishing", source) in b.shared
    if node.primitive not in ("add", "relu", "pool") or not is_made_here or b.readers[source] != 1:
        return None
    y = b.values[source]
    call = y.buffer.writer
    kernel, operands = call.instructions[-1]
    # A size that was read since may have checks that would come too late for this call.
    if kernel not in _FINISHING or call.after is not b.latest_load:
        return None
    if node.primitive == "relu":
        operands[-1] = True
    elif node.primitive == "add":
        bias = node.inputs[1]
        if operands[-2:] != [0, False] or bias.sizes != source.sizes[-1:] or None in bias.shape:
            return None
        operands[-2] = b.contiguous(bias)
    elif kernel == "conv":
        pooling = _windows(b, source.sizes, node.sizes, node.attrs["window"], node.attrs)
        call.writes.clear()
        y = call.new(node.sizes)
        is_average = node.attrs["mode"] == "avg"
        call.instructions[-1] = Instruction("conv_pool", [y, *operands[1:], *pooling, is_average])
    else:
        return None
    b.shared["finishing", node] = True
    return y


PRODUCTS: dict[str, Row] = {
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_input_gradient": _conv_transpose,
    "conv_kernel_gradient": _conv_kernel_gradient,
    **dict.fromkeys(
        ("depthwise", "depthwise_input_gradient", "depthwise_kernel_gradient"), _depthwise
    ),
    "pool": _pool,
    "pool_gradient": _pool_gradient,
}
