"""TensorFlow's common functions as primitives, so that they run on every engine and can be saved.

A row takes TensorFlow's arguments. A call that does not fit its signature, or for which it returns
`None`, becomes an opaque node instead.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from nnops.backend import elementwise as E
from nnops.backend import losses, products, random, shapes
from nnops.backend import reductions as R
from nnops.backend.losses import compute_weighted_loss
from nnops.graph import Tensor, as_tensor, compose
from nnops.graph.spec import as_axis
from nnops.graph.traversal import map_leaves, tensors_in
from nnops.validate import is_integer

Row = Callable[..., Any]
_BY_NONZERO_WEIGHTS = tf.compat.v1.losses.Reduction.SUM_BY_NONZERO_WEIGHTS


def _reduction(function: Row) -> Row:
    def row(input_tensor: Any, axis: Any = None, keepdims: bool = False) -> Tensor | None:
        if as_tensor(input_tensor).dtype.kind != "f" or tensors_in(axis):
            return None
        return function(input_tensor, None if axis is None else np.ravel(axis), keepdims)

    return row


def _norm(tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Any:
    if (axis is not None and not is_integer(axis)) or ord == "fro":
        return None
    return R.norm(tensor, 2 if ord == "euclidean" else ord, axis, bool(keepdims))


def _one_hot(indices: Any, depth: Any, *, axis: Any = None, dtype: Any = None) -> Any:
    return shapes.one_hot(indices, depth, dtype or "float32") if axis in (None, -1) else None


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    if as_tensor(a).dtype.kind != "f":
        return None
    left = shapes.swapaxes(a, -1, -2) if transpose_a else a
    return compose.matmul(left, shapes.swapaxes(b, -1, -2) if transpose_b else b)


def _shape(input: Any, out_type: Any = None) -> Any:
    sizes = [compose.cast(size, out_type or "int32") for size in shapes.shape(input)]
    return shapes.stack(sizes) if sizes else None


def _split(value: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    return shapes.split(value, num_or_size_splits, axis) if is_integer(num_or_size_splits) else None


def _one_operand(function: Row) -> Row:
    def row(*args: Any, **named: Any) -> Any:
        operands = [*args, *named.values()]  # TensorFlow has many names for the one argument
        return function(*operands) if len(operands) == 1 else None

    return row


def _two_operands(function: Row) -> Row:
    return lambda x, y: function(x, y)


def _namesakes(module: ModuleType, prefix: str, names: str) -> dict[str, Row]:
    """The functions of `module` that TensorFlow has under the same names, after `prefix`."""
    return {prefix + name: getattr(module, name) for name in names.split()}


def _transpose(a: Any, perm: Any = None, conjugate: bool = False) -> Tensor:
    return compose.transpose(a, perm)


def _weighted_loss(
    losses: Any,
    weights: Any = 1.0,
    scope: Any = None,
    loss_collection: Any = None,
    reduction: str = _BY_NONZERO_WEIGHTS,
) -> Tensor | None:
    is_default = reduction == _BY_NONZERO_WEIGHTS
    return compute_weighted_loss(losses, weights) if is_default else None


def _gather(params: Any, indices: Any, *, axis: Any = None, batch_dims: int = 0) -> Tensor | None:
    return None if batch_dims else shapes.lookup(params, indices, axis or 0)


def _uniform(
    shape: Any, minval: Any = 0, maxval: Any = 1, dtype: Any = "float32", seed: Any = None
) -> Tensor | None:
    is_float = tf.as_dtype(dtype).is_floating
    return random.random_uniform(shape, minval, maxval, dtype, seed) if is_float else None


def _dropout(x: Any, rate: Any, *, seed: Any = None) -> Tensor | None:
    return None if isinstance(rate, Tensor) else random.dropout(x, rate, training=True, seed=seed)


def _gelu(features: Any, approximate: bool = False) -> Tensor:
    if not approximate:
        return E.gelu(features)
    x = as_tensor(features)
    return 0.5 * x * (1 + E.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _pad(tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Any:
    is_plain = mode.upper() == "CONSTANT" and not tensors_in([paddings, constant_values])
    fits = is_plain and np.shape(paddings) == (as_tensor(tensor).ndim, 2)
    return shapes.pad(tensor, paddings, constant_values=constant_values) if fits else None


def _sequence_mask(lengths: Any, maxlen: Any = None, dtype: Any = "bool") -> Tensor | None:
    if maxlen is None:
        return None
    return compose.cast(shapes.arange(maxlen) < shapes.expand_dims(lengths, -1), dtype)


def _einsum(equation: str, *inputs: Any, optimize: Any = None) -> Tensor:
    return products.einsum(equation, *inputs)


def _tensordot(a: Any, b: Any, axes: Any) -> Tensor | None:
    return None if tensors_in(axes) else products.tensordot(a, b, axes)


def _cumsum(x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False) -> Any:
    if tensors_in(axis):
        return None
    x = as_tensor(x)
    axis = as_axis(int(axis), x.ndim)
    totals = compose.cast(R.cumsum(x, axis, reverse=reverse), x.dtype)
    if not exclusive:
        return totals
    # Shifted, since subtracting `x` again would lose digits, and turn an infinity into NaN.
    widths = [((0, 1) if reverse else (1, 0)) if i == axis else (0, 0) for i in range(x.ndim)]
    kept = slice(1, None) if reverse else slice(-1)
    return shapes.pad(totals, widths)[(*[slice(None)] * axis, kept)]


def _with_axis(function: Row) -> Row:
    return lambda logits, axis=None: function(logits, -1 if axis is None else axis)


_ONE_OPERAND: dict[str, Row] = {
    **_namesakes(E, "math.", "exp expm1 log log1p sqrt rsqrt square sin cos erf tanh sigmoid"),
    **_namesakes(E, "math.", "abs sign floor ceil round negative logical_not"),
    **_namesakes(E, "nn.", "relu relu6 elu selu silu softplus softsign"),
    "math.log_sigmoid": lambda x: -E.softplus(-x),
    "math.is_nan": E.isnan,
    "math.is_finite": E.isfinite,
    "stop_gradient": E.stop_gradient,
    "identity": E.identity,
    "convert_to_tensor": as_tensor,
    "nn.l2_loss": lambda t: R.sum(E.square(t)) / 2,
}
_TWO_OPERANDS = {
    **_namesakes(E, "", "add subtract multiply maximum minimum logical_and logical_or"),
    **_namesakes(E, "", "equal not_equal less less_equal greater greater_equal"),
    "math.squared_difference": lambda x, y: E.square(E.subtract(x, y)),
    "nn.bias_add": E.add,
}
_REDUCTIONS = _namesakes(R, "reduce_", "sum mean max min logsumexp")

_ROWS: dict[str, Row] = {
    **{name: _one_operand(f) for name, f in _ONE_OPERAND.items()},
    **{name: _two_operands(f) for name, f in _TWO_OPERANDS.items()},
    **{name: _reduction(f) for name, f in _REDUCTIONS.items()},
    "math.reduce_variance": _reduction(R.var),
    "math.reduce_std": _reduction(R.std),
    "divide": lambda x, y: E.divide(x, y) if as_tensor(x).dtype.kind == "f" else None,
    "pow": lambda x, y: compose.power(x, y) if as_tensor(x).dtype.kind == "f" else None,
    "nn.gelu": _gelu,
    "nn.softmax": _with_axis(R.softmax),
    "nn.log_softmax": _with_axis(R.log_softmax),
    "nn.leaky_relu": lambda features, alpha=0.2: E.leaky_relu(features, alpha),
    "math.l2_normalize": lambda x, axis=None, epsilon=1e-12: R.l2_normalize(x, axis, epsilon),
    "norm": _norm,
    # Several functions fail, and so reach the dispatcher, inside their older namesakes.
    "compat.v1.norm": _norm,
    "compat.v1.transpose": _transpose,
    "compat.v1.shape": lambda input, name=None, out_type=None: _shape(input, out_type),
    "compat.v1.squeeze": lambda input, axis=None, name=None: shapes.squeeze(input, axis),
    **{
        f"compat.v1.losses.{name}": getattr(losses, name)
        for name in losses.__all__
        if hasattr(tf.compat.v1.losses, name)
    },
    "compat.v1.losses.compute_weighted_loss": _weighted_loss,
    "one_hot": _one_hot,
    "matmul": _matmul,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "cumsum": _cumsum,
    "shape": _shape,
    "split": _split,
    "cast": lambda x, dtype: compose.cast(x, dtype),
    "argmax": lambda input, axis=None, output_type="int64": compose.cast(
        R.argmax(input, axis or 0), output_type
    ),
    "where": lambda condition, x, y: E.where(condition, x, y),
    "clip_by_value": lambda t, clip_value_min, clip_value_max: E.clip(
        t, clip_value_min, clip_value_max
    ),
    "reshape": lambda tensor, shape: shapes.reshape(tensor, shape),
    "transpose": _transpose,
    "expand_dims": lambda input, axis: shapes.expand_dims(input, axis),
    "squeeze": lambda input, axis=None: shapes.squeeze(input, axis),
    "concat": lambda values, axis: shapes.concatenate(values, axis),
    "stack": lambda values, axis=0: shapes.stack(values, axis),
    "unstack": lambda value, *, axis=0: shapes.unstack(value, axis),
    "sequence_mask": _sequence_mask,
    "reverse": lambda tensor, axis: shapes.flip(tensor, axis),
    "gather": _gather,
    "compat.v1.gather": _gather,
    "nn.embedding_lookup": lambda params, ids: shapes.lookup(params, ids),
    "pad": _pad,
    "compat.v1.pad": lambda tensor, paddings, mode="CONSTANT", name=None, constant_values=0: _pad(
        tensor, paddings, mode, constant_values
    ),
    "tile": lambda input, multiples: shapes.tile(input, multiples),
    "zeros": lambda shape, dtype="float32": shapes.zeros(shape, dtype),
    "ones": lambda shape, dtype="float32": shapes.ones(shape, dtype),
    "random.normal": lambda shape, mean=0.0, stddev=1.0, dtype="float32", seed=None: (
        random.random_normal(shape, mean, stddev, dtype, seed)
    ),
    "random.uniform": _uniform,
    "nn.dropout": _dropout,
    "compat.v1.nn.softmax_cross_entropy_with_logits_v2": lambda labels, logits, axis=-1: (
        -R.sum(labels * R.log_softmax(logits, axis), axis)
    ),
    "compat.v1.nn.sigmoid_cross_entropy_with_logits": lambda labels, logits: (
        E.softplus(logits) - logits * labels
    ),
    "add_n": lambda inputs: functools.reduce(E.add, inputs),
    "zeros_like": lambda input, dtype=None: shapes.zeros_like(input, dtype),
    "ones_like": lambda input, dtype=None: shapes.ones_like(input, dtype),
}


def _identity(function: Callable[..., Any]) -> tuple[str, str]:
    # A dispatcher may be handed any one of the wrappers around the exported function.
    return function.__module__, function.__name__


_TABLE = {_identity(operator.attrgetter(name)(tf)): row for name, row in _ROWS.items()}


def _as_data(value: Any) -> Any:
    return value.numpy() if isinstance(value, tf.Tensor) and hasattr(value, "numpy") else value


def as_primitives(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a TensorFlow function in primitives, or `None` if there is no such form."""
    row = _TABLE.get(_identity(op))
    options = {key: value for key, value in kwargs.items() if key != "name" and value is not None}
    if row is None:
        return None
    args, options = map_leaves(_as_data, [list(args), options])
    try:
        inspect.signature(row).bind(*args, **options)
    except TypeError:
        return None
    return row(*args, **options)
