"""Each primitive in TensorFlow. A row takes the inputs' values, then the attributes."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow import windows
from nnops.engines.tensorflow.checks import at_least, with_shape
from nnops.engines.tensorflow.fence import fence, fenced_inputs
from nnops.graph import fill_shape
from nnops.graph.primitives.indexing import as_index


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


def _softmax(x: tf.Tensor) -> tf.Tensor:
    y = tf.nn.softmax(x)  # which can leave finite entries in a row that has a NaN
    total = tf.stop_gradient(tf.reduce_sum(y, -1, keepdims=True))
    return y + tf.where(tf.math.is_nan(total), total, 0)


def _take(x: tf.Tensor, indices: tf.Tensor, *, axis: int) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    taken = tf.gather(x, indices, axis=axis)
    if "GPU" not in taken.device:
        return taken
    # A GPU answers a bad index with zeros, where a CPU raises an error in these words.
    low, high, size = tf.reduce_min(indices), tf.reduce_max(indices), _size(x, axis)
    worst = tf.where(low < 0, low, high)
    message = tf.strings.format("indices = {} is not in [0, {})", [worst, size])
    with tf.control_dependencies([tf.debugging.Assert((low >= 0) & (high < size), [message])]):
        return tf.identity(taken)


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


def _gradients(loss: tf.Tensor, *wrt: tf.Tensor) -> list[tf.Tensor]:
    if not wrt:
        return []
    found = tf.gradients(loss, list(wrt), unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]


TABLE: dict[str, Callable[..., Any]] = {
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
    "conv_transpose": windows.conv_transpose,
    "pool": windows.pool,
    "carry": _carry,
    "random": _random,
    "gradients": _gradients,
    "item": lambda results, *, position: results[position],
    "opaque": lambda *inputs, label, call, infer: call(*inputs),
}
