"""Each primitive on arrays. A row takes the inputs' values, then the attributes.

`EXACT` has what NumPy computes with one correct rounding or none, for any dtype. `KERNEL` has the
rest for float32, since NumPy's own sums and transcendentals differ from one CPU to the next.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnops import kernels
from nnops.errors import EngineError
from nnops.graph import fill_shape, geometry
from nnops.graph.primitives.indexing import as_index, check_indices
from nnops.graph.primitives.recurrent import carry, gradients_and_inputs, states_and_lengths

Row = Callable[..., Any]


def _with_plus_zero(function: Row) -> Row:
    """Which of -0 and +0 is larger depends on the CPU, so a zero result is always +0."""

    def row(*operands: np.ndarray, **attrs: Any) -> np.ndarray:
        result = function(*operands, **attrs)
        if result.dtype.kind == "f":
            result += 0
        return result

    return row


def _division(function: np.ufunc) -> Row:
    def row(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if b.dtype.kind != "f" and not b.all():
            raise EngineError("integer division by zero")
        return function(a, b)

    return row


def _cast(x: np.ndarray, *, dtype: str) -> np.ndarray:
    if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return x.astype(dtype)
    # CPUs differ on floats that do not fit, so these saturate and NaN gives 0.
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    above = wide >= float(limits.max)
    fitting = np.where(above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(above, limits.max, fitting)


def _take(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    check_indices([int(indices.min()), int(indices.max())] if indices.size else [], x.shape[axis])
    return np.take(x, indices, axis)


def _random(
    key: np.ndarray, *dims: np.ndarray, shape: Any, distribution: str, dtype: str
) -> np.ndarray:
    # NumPy keeps the raw stream of a generator stable between versions, but not its distributions.
    sizes = [int(size) for size in fill_shape(shape, dims)]
    draws = 1 if distribution == "uniform" else 2
    words = np.random.Philox(key=key.astype(np.uint64)).random_raw(draws * math.prod(sizes))
    precision = np.finfo(dtype).nmant + 1
    working: Any = np.float64 if dtype == "float64" else np.float32
    uniform = (words >> (64 - precision)).astype(working) * 2.0**-precision
    if distribution == "uniform":
        return uniform.astype(dtype, copy=False).reshape(sizes)
    log, cos = (np.log, np.cos) if dtype == "float64" else (KERNEL["log"], KERNEL["cos"])
    normal = np.sqrt(-2 * log(1 - uniform[::2])) * cos(2 * math.pi * uniform[1::2])
    return normal.astype(dtype, copy=False).reshape(sizes)


EXACT: dict[str, Row] = {
    "sqrt": np.sqrt,
    "floor": np.floor,
    "round": np.rint,
    "negative": np.negative,
    "abs": np.abs,
    "sign": _with_plus_zero(np.sign),
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor_divide": _division(np.floor_divide),
    "mod": _division(np.mod),
    "maximum": _with_plus_zero(np.maximum),
    "minimum": _with_plus_zero(np.minimum),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "cast": _cast,
    "max": _with_plus_zero(lambda x, *, axes, keepdims: x.max(axes, keepdims=keepdims)),
    "min": _with_plus_zero(lambda x, *, axes, keepdims: x.min(axes, keepdims=keepdims)),
    "argmax": lambda x, *, axis: x.argmax(axis).astype(np.int64, copy=False),
    "size": lambda x, *, axis: np.int64(x.shape[axis]),
    "arange": lambda count: np.arange(count, dtype=np.int64),
    "reshape": lambda x, *dims, shape: x.reshape(fill_shape(shape, dims)),
    "broadcast_to": lambda x, *dims, shape: np.broadcast_to(x, fill_shape(shape, dims)),
    "transpose": lambda x, *, axes: x.transpose(axes),
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "index": lambda x, *, entries: x[as_index(entries)],
    "take": _take,
    "pad": lambda x, *, widths: np.pad(x, widths) if widths else x.copy(),
    "carry": carry,
    "random": _random,
    "item": lambda results, *, position: results[position],
}


def transposed_sizes(x: np.ndarray, kernel: Any, *, dilation: Any, **attrs: Any) -> list[int]:
    return geometry.transposed_sizes(x.shape[1:3], geometry.spans(kernel.shape, dilation), **attrs)


def _conv_transpose(x: np.ndarray, kernel: kernels.Packed, **attrs: Any) -> np.ndarray:
    attrs["size"] = transposed_sizes(x, kernel, **attrs)
    return kernels.conv_transpose(x, kernel, **attrs)


def _rnn(x: np.ndarray, packed: Any, *rest: np.ndarray, **attrs: Any) -> list[np.ndarray]:
    stack = kernels.Stack(inputs=x.shape[2], **attrs)
    return stack.forward(x, packed, *states_and_lengths(rest, attrs["mode"]))


def _rnn_gradient(y: np.ndarray, *rest: np.ndarray, needs_dx: bool, **attrs: Any) -> Any:
    given, (x, params, *more) = gradients_and_inputs(rest, attrs["mode"])
    states, lengths = states_and_lengths(more, attrs["mode"])
    stack = kernels.Stack(inputs=x.shape[2], **attrs)
    tape: list[np.ndarray] = []
    stack.forward(x, stack.pack(params), states, lengths, tape)
    return stack.backward(x, params, states[0], lengths, tape, given, needs_dx)


def either_way(cumsum: Callable[[np.ndarray, int], np.ndarray]) -> Row:
    def row(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        return np.flip(cumsum(np.flip(x, axis), axis), axis) if reverse else cumsum(x, axis)

    return row


KERNEL: dict[str, Row] = {
    **{name: functools.partial(kernels.apply, name) for name in kernels.FUNCTIONS},
    "power": kernels.power,
    "sum": kernels.sum_,
    "cumsum": either_way(kernels.cumsum),
    "softmax": kernels.softmax,
    "log_softmax": functools.partial(kernels.softmax, logarithm=True),
    "matmul": kernels.matmul,
    "conv": kernels.conv,
    "conv_transpose": _conv_transpose,
    "pool": kernels.pool,
    "rnn": _rnn,
    "rnn_gradient": _rnn_gradient,
}

# These rows of `KERNEL` take their second input packed. Each entry gives a node's packing function.
PACKERS: dict[str, Callable[[Any], Row]] = {
    "matmul": lambda node: kernels.pack,
    "conv": lambda node: kernels.pack_conv,
    "conv_transpose": lambda node: kernels.pack_conv_transpose,
    "rnn": lambda node: kernels.Stack(inputs=node.inputs[0].shape[2], **node.attrs).pack,
}
