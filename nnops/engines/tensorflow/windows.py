"""Convolution and pooling in TensorFlow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow.checks import at_least
from nnops.graph import geometry
from nnops.graph.geometry import Pair


def _same_padding(size: tf.Tensor, span: int, stride: int) -> list[tf.Tensor]:
    total = tf.maximum((-(-size // stride) - 1) * stride + span - size, 0)
    return [total // 2, total - total // 2]


def _with_room(x: tf.Tensor, spans: Sequence[int], padding: str) -> tf.Tensor:
    if padding == "same":
        return x
    sizes = {axis: span for axis, span in enumerate(spans, 1) if span > 1}
    return at_least(x, sizes, f"a window of {tuple(spans)} does not fit, without padding, in shape")


@functools.cache
def _misshapes_empty_batches() -> bool:
    """With oneDNN, the convolution of an empty batch has the shape of its input."""
    with tf.init_scope(), tf.device("/CPU:0"):
        y = tf.nn.conv2d(tf.zeros((0, 1, 1, 1)), tf.zeros((1, 1, 1, 2)), 1, "VALID")
    return y.shape[3] != 2


def _never_empty(row: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Where TensorFlow needs it, lend an empty batch a row. Other batches are not copied."""

    @functools.wraps(row)
    def padded(x: tf.Tensor, kernel: tf.Tensor, **attrs: Any) -> tf.Tensor:
        if x.shape[0] or "GPU" in x.device or not _misshapes_empty_batches():
            return row(x, kernel, **attrs)
        batch = tf.shape(x)[0]
        rows = tf.pad(x, [[0, tf.maximum(1 - batch, 0)], [0, 0], [0, 0], [0, 0]])
        y = row(tf.ensure_shape(rows, [None, *x.shape[1:]]), kernel, **attrs)
        return tf.slice(y, [0, 0, 0, 0], [batch, -1, -1, -1])

    return padded


@_never_empty
def conv(
    x: tf.Tensor, kernel: tf.Tensor, *, strides: Pair, padding: str, dilation: Pair
) -> tf.Tensor:
    x = _with_room(x, geometry.spans(kernel.shape, dilation), padding)
    if dilation == (1, 1):
        return tf.nn.conv2d(x, kernel, strides, padding.upper())
    # On a CPU only `convolution` can differentiate a dilated kernel, and it takes no strides.
    x = _padded(x, geometry.spans(kernel.shape, dilation), strides, padding)
    return tf.nn.convolution(x, kernel, dilations=dilation)[:, :: strides[0], :: strides[1]]


def _padded(x: tf.Tensor, spans: Sequence[int], strides: Pair, padding: str) -> tf.Tensor:
    if padding == "valid":
        return x
    widths = map(_same_padding, tf.unstack(tf.shape(x)[1:3]), spans, strides)
    return tf.pad(x, [[0, 0], *widths, [0, 0]])


def grouped_conv(x: tf.Tensor, kernel: tf.Tensor, *, groups: int, **attrs: Any) -> tf.Tensor:
    if kernel.shape[2] == 1:
        return _depthwise(x, tf.reshape(kernel, [*kernel.shape[:2], groups, -1]), **attrs)
    # On a CPU, TensorFlow's own groups have no gradient.
    parts = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
    return tf.concat([conv(*part, **attrs) for part in parts], 3)


@_never_empty
def _depthwise(
    x: tf.Tensor, kernel: tf.Tensor, *, strides: Pair, padding: str, dilation: Pair
) -> tf.Tensor:
    spans = geometry.spans(kernel.shape, dilation)
    x = _with_room(x, spans, padding)
    if dilation == (1, 1) and (strides[0] == strides[1] or x.shape[1] == 1):
        return tf.nn.depthwise_conv2d(x, kernel, [1, strides[1], strides[1], 1], padding.upper())
    x = _padded(x, spans, strides, padding)
    y = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID", dilations=dilation)
    return y[:, :: strides[0], :: strides[1]]


@_never_empty
def conv_transpose(
    x: tf.Tensor,
    kernel: tf.Tensor,
    *,
    strides: Pair,
    padding: str,
    dilation: Pair,
    size: Sequence[int | None],
) -> tf.Tensor:
    batch, *counts, _ = tf.unstack(tf.shape(x))
    spans = geometry.spans(kernel.shape, dilation)
    sizes = [
        wanted or geometry.transposed_size(count, span, stride, padding)
        for wanted, count, span, stride in zip(size, counts, spans, strides, strict=True)
    ]
    for axis, step in enumerate(dilation):
        if step > 1:  # The CPU kernel takes no dilation, so spread the taps out among zeros.
            taps = kernel.shape[axis]
            source = [i // step if i % step == 0 else taps for i in range(spans[axis])]
            zeros = tf.zeros_like(tf.gather(kernel, [0], axis=axis))
            kernel = tf.gather(tf.concat([kernel, zeros], axis), source, axis=axis)
    shape = tf.stack([batch, *sizes, kernel.shape[2]])
    return tf.nn.conv2d_transpose(x, kernel, shape, strides, padding.upper())


def _dealt(
    dy: tf.Tensor,
    sizes: tf.Tensor,
    taps: Sequence[int],
    strides: Pair,
    padding: str,
    dilation: Pair,
) -> tuple[tf.Tensor, list[list[Any]]]:
    """`dy` for a plain convolution of the image's interleaved parts, and that image's margins.

    On a CPU, TensorFlow's gradients take no dilation.
    """
    margins, steps, spare = [], [], []
    for i, span in enumerate(geometry.spans(taps, dilation)):
        before, after = _same_padding(sizes[i], span, strides[i]) if padding == "same" else (0, 0)
        padded = before + sizes[i] + after
        spare.append([0, -padded % dilation[i]])
        margins.append([before, after + spare[i][1]])
        steps.append(tf.maximum(padded - span + 1, 0))
    if strides != (1, 1):
        shape, everything = [tf.shape(dy)[0], *steps, tf.shape(dy)[3]], [0] * 4
        dy = tf.raw_ops.StridedSliceGrad(
            shape=shape, begin=everything, end=shape, strides=[1, *strides, 1], dy=dy
        )
    return tf.space_to_batch(dy, dilation, spare), margins


def conv_input_gradient(
    dy: tf.Tensor,
    kernel: tf.Tensor,
    shape: tf.Tensor,
    *,
    strides: Pair,
    padding: str,
    dilation: Pair,
    is_depthwise: bool = False,
) -> tf.Tensor:
    def transposed(dy: tf.Tensor, shape: tf.Tensor, strides: Pair, padding: str) -> tf.Tensor:
        if not is_depthwise:
            return tf.nn.conv2d_transpose(dy, kernel, shape, strides, padding)
        filters, steps = tf.transpose(kernel, (0, 1, 3, 2)), [1, *strides, 1]
        return tf.nn.depthwise_conv2d_backprop_input(shape, filters, dy, steps, padding)

    if dilation == (1, 1) and (strides[0] == strides[1] or not is_depthwise):
        return transposed(dy, shape, strides, padding.upper())
    dy, margins = _dealt(dy, shape[1:3], kernel.shape, strides, padding, dilation)
    parts = tf.add(tf.shape(dy)[:3], [0, kernel.shape[0] - 1, kernel.shape[1] - 1])
    dx = transposed(dy, tf.concat([parts, shape[3:]], 0), (1, 1), "VALID")
    return tf.batch_to_space(dx, dilation, margins)


def conv_kernel_gradient(
    x: tf.Tensor, dy: tf.Tensor, *, window: Pair, strides: Pair, padding: str, dilation: Pair
) -> tf.Tensor:
    shape = [*window, x.shape[3], dy.shape[3]]
    if dilation != (1, 1):
        dy, margins = _dealt(dy, tf.shape(x)[1:3], window, strides, padding, dilation)
        x, strides, padding = tf.space_to_batch(x, dilation, margins), (1, 1), "valid"
    return tf.raw_ops.Conv2DBackpropFilter(
        input=x,
        filter_sizes=shape,
        out_backprop=dy,
        strides=[1, *strides, 1],
        padding=padding.upper(),
    )


def pool_gradient(
    x: tf.Tensor,
    y: tf.Tensor,
    dy: tf.Tensor,
    *,
    window: Pair,
    strides: Pair,
    padding: str,
    mode: str,
) -> tf.Tensor:
    options = {"ksize": [1, *window, 1], "strides": [1, *strides, 1], "padding": padding.upper()}
    if mode == "avg":
        return tf.raw_ops.AvgPoolGrad(orig_input_shape=tf.shape(x), grad=dy, **options)
    return tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=dy, **options)


def pool(x: tf.Tensor, *, window: Pair, strides: Pair, padding: str, mode: str) -> tf.Tensor:
    x, options = _with_room(x, window, padding), (window, strides, padding.upper())
    if mode == "avg":
        return tf.nn.avg_pool2d(x, *options)
    y, frozen = tf.nn.max_pool2d(x, *options), tf.stop_gradient(x)

    def missed() -> tf.Tensor:
        """What to add where TensorFlow has passed over a NaN, or over nothing but -inf."""
        kinds = tf.where(tf.math.is_nan(frozen), 2.0, tf.cast(frozen > -math.inf, tf.float32))
        worst = tf.cast(tf.nn.max_pool2d(kinds, *options), tf.int32)
        return tf.gather(tf.constant([-math.inf, 0, math.nan], x.dtype), worst)

    is_ordinary = tf.reduce_sum(frozen) > -math.inf
    return y + tf.stop_gradient(tf.cond(is_ordinary, lambda: tf.zeros([1] * 4, x.dtype), missed))
