"""Each primitive in TensorFlow. A row takes the inputs' values, then the attributes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow import tapes, windows
from nnops.engines.tensorflow.checks import at_least, checked, checked_lengths, in_range, with_shape
from nnops.engines.tensorflow.fence import fence, fenced_inputs
from nnops.graph import fill_shape
from nnops.graph.primitives.indexing import Entries, as_index

Row = Callable[..., Any]


def _size(x: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.shape(x, tf.int64)[axis]


def _shape(shape: Sequence[int | None], dims: Sequence[tf.Tensor]) -> Any:
    return tf.convert_to_tensor(fill_shape(shape, dims), tf.int64)


def _add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    # TensorFlow fuses a BiasAdd into the product before it, and has a faster gradient for one.
    # On a GPU that gradient adds in no fixed order, so runs would not repeat.
    is_bias = a.shape.rank in (2, 3, 4) and b.shape.rank == 1 and b.shape[0] is not None
    if is_bias and a.shape[-1] == b.shape[0] and a.dtype == tf.float32 and "GPU" not in a.device:
        return fence(tf.nn.bias_add(a, b))
    return fence(tf.add(a, b))  # or `1 - p + tiny` would become `(1 + tiny) - p`


def _multiply(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    # A square's gradient makes one pass fewer over the data.
    return tf.square(a) if a is b and a.dtype.is_floating else tf.multiply(a, b)


def _reshape(x: tf.Tensor, *dims: tf.Tensor, shape: Sequence[int | None]) -> tf.Tensor:
    only_pins_one_size = x.shape.as_list().count(None) == 1 and not dims and -1 not in shape
    if only_pins_one_size and 0 not in shape and x.shape.is_compatible_with(shape):
        # Grappler would take this reshape for granted, and remove it.
        return with_shape(x, shape, f"reshape: expects shape {tuple(shape)}, got")
    return tf.reshape(x, _shape(shape, dims))


def _matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if a.shape.rank == 2 or b.shape.rank > 2:
        return tf.matmul(a, b)
    # One large product is much faster than a broadcast batch of them, above all in the gradient.
    rows = tf.shape(a, tf.int64)[:-1]
    product = tf.matmul(tf.reshape(a, [tf.reduce_prod(rows), _size(a, -1)]), b)
    return tf.reshape(product, tf.concat([rows, [_size(b, -1)]], 0))


def _widened(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """For the functions that TensorFlow lacks on narrow integers."""

    def row(*operands: tf.Tensor) -> tf.Tensor:
        dtype = operands[0].dtype
        if dtype.is_floating or dtype.size >= 4:
            return function(*operands)
        return tf.cast(function(*(tf.cast(operand, tf.int32) for operand in operands)), dtype)

    return row


def _floor_divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if not a.dtype.is_floating:
        return tf.math.floordiv(a, b)
    # TensorFlow floors the rounded quotient, so its 1 // 0.1 is 10 though its 1 % 0.1 is not 0.
    rest = tf.sign(a) * tf.math.floormod(tf.abs(a), tf.abs(b))
    below = tf.cast(tf.sign(rest) * tf.sign(b) < 0, a.dtype)
    return tf.stop_gradient(tf.where(b == 0, a / b, tf.round((a - rest) / b) - below))


def _extreme(reduce: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def row(x: tf.Tensor, *, axes: Sequence[int], keepdims: bool) -> tf.Tensor:
        message = "an empty axis has no maximum or minimum, got shape"
        x = fence(x)  # or `max(log(x))` would become `log(max(x))`, which hides a NaN
        return reduce(at_least(x, dict.fromkeys(axes, 1), message), axes, keepdims)

    return row


def _argmax(x: tf.Tensor, *, axis: int) -> tf.Tensor:
    if not x.dtype.is_floating:
        return tf.argmax(x, axis)
    nans = tf.math.is_nan(x)  # which TensorFlow would pass over
    return tf.where(tf.reduce_any(nans, axis), tf.argmax(nans, axis), tf.argmax(x, axis))


def _argsort(x: tf.Tensor, *, descending: bool, count: int | None) -> tf.Tensor:
    """`top_k` keeps ties in order. It gets integers that order as `x` does, since NaN upsets it."""
    if x.dtype.is_floating:
        words = tf.bitcast(x, f"int{8 * x.dtype.size}")
        magnitudes = tf.bitwise.bitwise_and(words, words.dtype.max)
        keys = tf.where(words < 0, tf.bitwise.invert(magnitudes - 1), magnitudes)
        x = tf.where(tf.math.is_nan(x), tf.constant(words.dtype.max, words.dtype), keys)
    keys = tf.cast(x, tf.int64 if x.dtype.size == 8 else tf.int32)
    keys = keys if descending else tf.bitwise.invert(keys)
    chosen = tf.math.top_k(keys, tf.shape(x)[-1] if count is None else count)
    return tf.cast(chosen.indices, tf.int64)


def _softmax(x: tf.Tensor) -> tf.Tensor:
    y = tf.nn.softmax(x)  # which can leave finite entries in a row that has a NaN
    total = tf.stop_gradient(tf.reduce_sum(y, -1, keepdims=True))
    return y + tf.where(tf.math.is_nan(total), total, 0)


def _take(x: tf.Tensor, indices: tf.Tensor, *, axis: int) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    taken = tf.gather(x, indices, axis=axis)
    if "GPU" not in taken.device:
        return taken
    with tf.control_dependencies([in_range(indices, _size(x, axis))]):  # A GPU would give zeros.
        return tf.identity(taken)


def _scatter_add(
    x: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor, *, axis: int, onto_zeros: bool
) -> tf.Tensor:
    indices, size = tf.cast(indices, tf.int64), _size(x, axis)
    end = axis + indices.shape.rank
    if axis:
        updates = tf.transpose(
            updates, [*range(axis, end), *range(axis), *range(end, updates.shape.rank)]
        )
    with tf.control_dependencies([in_range(indices, size)]):
        total = tf.math.unsorted_segment_sum(updates, indices, size)
    if axis:
        total = tf.transpose(total, [*range(1, axis + 1), 0, *range(axis + 1, x.shape.rank)])
    return total if onto_zeros else x + total


def _index_gradient(dy: tf.Tensor, *dims: tf.Tensor, shape: Any, entries: Entries) -> tf.Tensor:
    spans = [e if isinstance(e, tuple) else (e or 0, (e or 0) + 1, 1) for e in entries]

    def mask(flags: Iterable[bool]) -> int:
        return sum(flag << i for i, flag in enumerate(flags))

    return tf.raw_ops.StridedSliceGrad(
        shape=_shape(shape, dims),
        begin=tf.constant([start or 0 for start, _, _ in spans], tf.int64),
        end=tf.constant([stop or 0 for _, stop, _ in spans], tf.int64),
        strides=tf.constant([step or 1 for _, _, step in spans], tf.int64),
        dy=dy,
        begin_mask=mask(start is None for start, _, _ in spans),
        end_mask=mask(stop is None for _, stop, _ in spans),
        new_axis_mask=mask(entry is None for entry in entries),
        shrink_axis_mask=mask(isinstance(entry, int) for entry in entries),
    )


def _blocked_sum(x: tf.Tensor, *, axes: tuple[int, ...], keepdims: bool) -> tf.Tensor:
    is_for_bias = axes == tuple(range(x.shape.rank - 1)) and not keepdims
    # That op is faster, but on a GPU it adds in no fixed order, so runs would not repeat.
    if is_for_bias and x.dtype == tf.float32 and "GPU" not in x.device:
        # oneDNN would fuse it with a kernel's gradient, and then fail on an empty batch.
        return tf.raw_ops.BiasAddGrad(out_backprop=fence(x))
    return tf.reduce_sum(x, axes, keepdims)


def _conv_input_gradient(
    dy: tf.Tensor, kernel: tf.Tensor, *dims: tf.Tensor, shape: Any, **attrs: Any
) -> tf.Tensor:
    return windows.conv_input_gradient(dy, kernel, tf.cast(_shape(shape, dims), tf.int32), **attrs)


def _carry(kept: tf.Tensor, fresh: tf.Tensor, *, axis: int) -> tf.Tensor:
    rows, batch = _size(kept, axis), _size(fresh, axis)
    fits = tf.debugging.Assert((rows == 0) | (rows == batch), ["the batch size changed"])
    with tf.control_dependencies([fits]):
        return tf.gather(tf.concat([kept, fresh], axis), tf.range(batch), axis=axis)


def _random(
    key: tf.Tensor, *dims: tf.Tensor, shape: Any, distribution: str, dtype: str
) -> tf.Tensor:
    draw = tf.random.stateless_uniform if distribution == "uniform" else tf.random.stateless_normal
    return draw(_shape(shape, dims), key, dtype=dtype, alg="philox")


TABLE: dict[str, Row] = {
    "exp": tf.exp,
    "expm1": tf.math.expm1,
    "log": tf.math.log,
    "log1p": tf.math.log1p,
    "sqrt": tf.sqrt,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "erf": tf.math.erf,
    "sin": tf.sin,
    "cos": tf.cos,
    "floor": tf.floor,
    "round": tf.round,
    "negative": _widened(tf.negative),
    "abs": _widened(tf.abs),
    "sign": _widened(tf.sign),
    "relu": _widened(fenced_inputs(tf.nn.relu)),  # oneDNN's fused relu turns NaN into 0
    "identity": tf.identity,
    "stop_gradient": tf.stop_gradient,
    "add": _add,
    "subtract": lambda a, b: fence(tf.subtract(a, b)),
    "multiply": _multiply,
    "floor_divide": _widened(_floor_divide),
    "mod": _widened(tf.math.floormod),
    "maximum": _widened(fenced_inputs(tf.maximum)),  # `max(x, 2 * x)` is no leaky relu
    "minimum": _widened(tf.minimum),
    "divide": tf.realdiv,
    "power": tf.pow,
    "less": tf.less,
    "less_equal": tf.less_equal,
    "equal": tf.equal,
    "and": tf.logical_and,
    "or": tf.logical_or,
    "not": lambda x: tf.equal(x, False),  # or `~(a < b)` would be `a >= b`, false for NaN
    "where": tf.where,
    "cast": tf.cast,
    "sum": lambda x, *, axes, keepdims: tf.reduce_sum(x, axes, keepdims),
    "max": _extreme(tf.reduce_max),
    "min": _extreme(tf.reduce_min),
    "argmax": _argmax,
    "argsort": _argsort,
    "cumsum": tf.cumsum,
    "softmax": _softmax,
    "log_softmax": tf.nn.log_softmax,
    "size": _size,
    "arange": lambda count: tf.range(tf.maximum(count, 0)),
    "reshape": _reshape,
    "broadcast_to": lambda x, *dims, shape: tf.broadcast_to(x, _shape(shape, dims)),
    "transpose": lambda x, *, axes: tf.transpose(x, axes),
    "concatenate": lambda *parts, axis: tf.concat(parts, axis),
    "index": lambda x, *, entries: x[as_index(entries)],
    "take": _take,
    "pad": lambda x, *, widths: fence(tf.pad(x, widths)),  # oneDNN's conv pads only pixels
    "matmul": _matmul,
    "conv": windows.conv,
    "grouped_conv": windows.grouped_conv,
    "conv_transpose": windows.conv_transpose,
    "pool": windows.pool,
    "carry": _carry,
    "random": _random,
    "item": lambda results, *, position: results[position],
    "opaque": tapes.opaque,
    "opaque_gradient": tapes.opaque_gradient,
    "relu_gradient": lambda y, dy: tf.raw_ops.ReluGrad(gradients=dy, features=y),
    "tanh_gradient": lambda y, dy: tf.raw_ops.TanhGrad(y=y, dy=dy),
    "sigmoid_gradient": lambda y, dy: tf.raw_ops.SigmoidGrad(y=y, dy=dy),
    "blocked_sum": _blocked_sum,
    "scatter_add": _scatter_add,
    "index_gradient": _index_gradient,
    "conv_input_gradient": _conv_input_gradient,
    # The kernel's gradient has no such row, since on a GPU TensorFlow's adds in no fixed order.
    "depthwise_input_gradient": functools.partial(_conv_input_gradient, is_depthwise=True),
    "conv_kernel_gradient": windows.conv_kernel_gradient,
    "pool_gradient": windows.pool_gradient,
    "checked": checked,
    "checked_lengths": checked_lengths,
}
