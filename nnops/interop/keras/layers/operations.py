"""Tensor operations between layers: `keras.ops` in Keras 3, and TensorFlow's in Keras 2."""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, as_tensor
from nnops.graph.spec import as_axis
from nnops.graph.traversal import leaves, map_leaves
from nnops.interop.keras.config import Config, snake_case
from nnops.interop.keras.layers import functions, resizing
from nnops.interop.keras.layers.base import Layer, Value
from nnops.interop.keras.settings import dtype_name

MAX_PARTS = 4096  # of a `split` or an `unstack`

Function = Callable[..., Any]


class Operation(Layer):
    """A call of `compute`. It has no weights and drops masks, so it becomes part of the graph."""

    compute: Function
    settings: Config  # the arguments that Keras 3 keeps in the config
    constants: dict[int, Any]  # the inputs that a `TensorFlowOpLayer` keeps there, by position

    def arguments(self, args: list[Any], kwargs: Config) -> inspect.BoundArguments:
        """The call in the terms of `compute`. Raises `TypeError` if it has an unknown argument."""
        signature, given = inspect.signature(self.compute), self.settings | kwargs
        known = {
            key if key in signature.parameters else _ALIASES.get(key, key): value
            for key, value in given.items()
            if key not in _WITHOUT_EFFECT
            and (value is not None or key == "axis")
            and (key not in _OPTIONAL or value)
        }
        if "dtype" in known:
            known["dtype"] = dtype_name(known["dtype"])
        if "equation" in known:
            args = [known.pop("equation"), *args]
        args = list(args)
        for position in sorted(self.constants):
            args.insert(position, self.constants[position])
        return signature.bind(*args, **known)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(_operand, (args, kwargs))
        bound = self.arguments(list(args), kwargs)
        result = self.compute(*bound.args, **bound.kwargs)
        if isinstance(result, _Shape | int):
            return Value(as_tensor(result), sizes=result)
        return map_leaves(lambda x: Value(as_tensor(x)), result)


class _Shape(tuple[Any, ...]):
    """A shape, kept as its sizes so that those which are known stay known."""


def _operand(leaf: Any) -> Any:
    if isinstance(leaf, slice):
        return slice(*map(_operand, (leaf.start, leaf.stop, leaf.step)))
    if not isinstance(leaf, Value):
        return leaf
    return leaf.tensor if leaf.sizes is None else leaf.sizes


def _on_sizes(on_ints: Callable[[int, int], int], on_tensors: Function) -> Function:
    def compute(x1: Any, x2: Any) -> Any:
        return (on_ints if type(x1) is type(x2) is int else on_tensors)(x1, x2)

    return compute


def _getitem(x: Any, key: Any) -> Any:
    if isinstance(x, _Shape) and isinstance(key, int | slice):
        return _Shape(x[key]) if isinstance(key, slice) else x[key]
    return as_tensor(x)[tuple(key) if isinstance(key, list) else key]


def _concatenate(xs: list[Any], axis: int | None = 0) -> Any:
    if all(isinstance(x, _Shape | list) and len(leaves(list(x))) == len(x) for x in xs):
        return _Shape(size for x in xs for size in x)
    return K.concatenate(xs, axis)


def _stack(xs: list[Any], axis: int = 0) -> Any:
    scalars = [as_tensor(x) for x in xs]
    are_sizes = all(not x.ndim and x.dtype.kind == "i" for x in scalars)
    return _Shape(xs) if are_sizes else K.stack(xs, axis)


def _check_parts(count: Any) -> None:
    if isinstance(count, int) and count > MAX_PARTS:
        raise IncompatibleWeightsError(f"it makes {count:,} tensors, and {MAX_PARTS:,} are allowed")


def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    _check_parts(indices_or_sections)
    return K.split(x, indices_or_sections, axis)


def _split_by_sizes(x: Tensor, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    if isinstance(sizes := num_or_size_splits, int):
        return _split(x, sizes, axis)
    rest = K.shape(x)[as_axis(axis, x.ndim)] - sum(size for size in sizes if size != -1)
    cuts = [0]
    for size in sizes[:-1]:
        cuts.append(cuts[-1] + (rest if size == -1 else size))
    return K.split(x, cuts[1:], axis)


def _unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    x = as_tensor(x)
    _check_parts(x.shape[as_axis(axis, x.ndim)])
    return K.unstack(x, axis)


def _matmul(x1: Tensor, x2: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a = K.swapaxes(x1, -1, -2) if transpose_a else x1
    return K.matmul(a, K.swapaxes(x2, -1, -2) if transpose_b else x2)


def _pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    return K.pad(x, pad_width, mode.lower(), constant_values)


def _divide_no_nan(x1: Any, x2: Any) -> Tensor:
    is_zero = K.equal(x2, 0)
    return K.where(is_zero, 0.0, K.divide(x1, K.where(is_zero, 1.0, x2)))


def _normalize(x: Tensor, axis: Any = -1, order: int = 2, epsilon: float = 1e-7) -> Tensor:
    return x / K.maximum(K.norm(x, order, axis, keepdims=True), epsilon)


def _one_hot(x: Tensor, num_classes: int, axis: int | None = -1, dtype: Any = None) -> Tensor:
    return K.moveaxis(K.one_hot(x, num_classes, dtype), -1, -1 if axis is None else axis)


def _range(start: Any, limit: Any = None, delta: int = 1, dtype: Any = None) -> Tensor:
    if any(isinstance(bound, float) for bound in (start, limit, delta)):
        raise IncompatibleWeightsError("a range is read for integers only")
    return K.arange(start, limit, delta, dtype)


def _bias_add(x: Tensor, bias: Any, data_format: str = "NHWC") -> Tensor:
    if data_format.startswith("NC"):
        return K.moveaxis(K.add(K.moveaxis(x, 1, -1), bias), -1, 1)
    return K.add(x, bias)


def _depth_to_space(x: Tensor, block_size: int, data_format: str = "NHWC") -> Tensor:
    if data_format not in ("NHWC", "channels_last"):
        raise IncompatibleWeightsError(f"data_format={data_format!r} is not supported")
    (rows, height, width, depth), n = K.shape(x), block_size
    if n < 1:
        raise IncompatibleWeightsError(f"its block_size must be positive, got {n}")
    blocks = K.reshape(x, (rows, height, width, n, n, depth // n**2))
    return K.reshape(K.swapaxes(blocks, 2, 3), (rows, height * n, width * n, depth // n**2))


def _softmax_along(function: Function) -> Function:
    return lambda x, axis=-1: function(x, -1 if axis is None else axis)


# Where Keras, TensorFlow and nnops have one name and one meaning, as NumPy has.
_SAME = (
    "abs negative sign floor ceil round square sqrt rsqrt exp expm1 log log1p log2 log10 sin cos "
    "erf divide mod maximum minimum equal not_equal less less_equal greater greater_equal "
    "logical_and logical_or logical_xor logical_not isnan isinf isfinite matmul dot sum prod mean "
    "var std max min any all argmax argmin cumsum logsumexp expand_dims squeeze swapaxes moveaxis "
    "flip broadcast_to repeat take take_along_axis zeros_like ones_like stop_gradient identity "
    "tril triu"
)
_SHARED: dict[str, Function] = {
    **functions.ACTIVATIONS,
    **{name: getattr(K, name) for name in _SAME.split()},
    "add": _on_sizes(operator.add, K.add),
    "subtract": _on_sizes(operator.sub, K.subtract),
    "multiply": _on_sizes(operator.mul, K.multiply),
    "floor_divide": _on_sizes(operator.floordiv, K.floor_divide),
    "divide_no_nan": _divide_no_nan,
    "power": lambda x1, x2: K.power(x1, x2),
    "einsum": lambda equation, *operands: K.einsum(equation, *operands),
    "reciprocal": lambda x: K.divide(1.0, x),
    "where": lambda condition, x1, x2: K.where(condition, x1, x2),
    "clip": lambda x, x_min=None, x_max=None: K.clip(x, x_min, x_max),
    "cast": lambda x, dtype: K.cast(x, dtype),
    "reshape": lambda x, shape: K.reshape(x, shape),
    "transpose": lambda x, axes=None: K.transpose(x, axes),
    "tile": lambda x, repeats: K.tile(x, repeats),
    "relu": functions.relu,
    "leaky_relu": functions.leaky_relu,
    "gelu": functions.gelu,
    "get_item": _getitem,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "pad": _pad,
    "one_hot": _one_hot,
    "depth_to_space": _depth_to_space,
}
_KERAS_3: dict[str, Function] = {
    **_SHARED,
    "absolute": K.abs,
    "true_divide": K.divide,
    "amax": K.max,
    "amin": K.min,
    "copy": K.identity,
    "re_lu": functions.relu,
    "convert_to_tensor": lambda x, dtype=None: as_tensor(x, dtype),
    "softmax": lambda x, axis=-1: functions.softmax(
        x, list(range(x.ndim)) if axis is None else axis
    ),
    "split": _split,
    "normalize": _normalize,
    "average": lambda x, axis=None: K.mean(x, axis),
    "resize": resizing.resize,
    "ravel": lambda x: K.flatten(x),
}
_REDUCTIONS = "sum prod mean std max min any all logsumexp"
TENSORFLOW: dict[str, Function] = {
    **_SHARED,
    **{f"reduce_{name}": _SHARED[name] for name in _REDUCTIONS.split()},
    "reduce_variance": K.var,
    "hard_sigmoid": functions.keras2_hard_sigmoid,
    "truediv": K.divide,
    "realdiv": K.divide,
    "floordiv": _SHARED["floor_divide"],
    "floormod": K.mod,
    "pow": _SHARED["power"],
    "eq": K.equal,
    "ne": K.not_equal,
    "is_nan": K.isnan,
    "is_inf": K.isinf,
    "is_finite": K.isfinite,
    "squared_difference": lambda x1, x2: K.square(K.subtract(x1, x2)),
    "add_n": lambda xs: sum(xs[1:], xs[0]),
    "clip_by_value": _SHARED["clip"],
    "convert_to_tensor": _KERAS_3["convert_to_tensor"],
    "softmax": _softmax_along(K.softmax),
    "log_softmax": _softmax_along(K.log_softmax),
    "leaky_relu": lambda x, alpha=0.2: K.leaky_relu(x, alpha),
    "argmax": lambda x, axis=None, dtype=None: K.cast(K.argmax(x, axis or 0), dtype or "int64"),
    "argmin": lambda x, axis=None, dtype=None: K.cast(K.argmin(x, axis or 0), dtype or "int64"),
    "cumsum": lambda x, axis=0, reverse=False: K.cumsum(x, axis, reverse=reverse),
    "l2_normalize": lambda x, axis=None, epsilon=1e-12: K.l2_normalize(x, axis, epsilon),
    "norm": lambda x, ord=2, axis=None, keepdims=False: K.norm(x, ord, axis, keepdims),
    "matmul": _matmul,
    "bias_add": _bias_add,
    "getitem": _getitem,
    "shape": lambda x, dtype=None: _Shape(K.shape(x)),
    "size": lambda x, dtype=None: math.prod(K.shape(x)),
    "concat": _concatenate,
    "split": _split_by_sizes,
    "reverse": K.flip,
    "resize": resizing.resize,
    "gather": lambda x, indices, axis=None: K.take(x, indices, axis or 0),
    "range": _range,
    "zeros": K.zeros,
    "ones": K.ones,
    "fill": lambda dims, value: K.full(dims, value),
    "sequence_mask": lambda x, maxlen, dtype="bool": K.cast(K.sequence_mask(x, maxlen), dtype),
}
_SCOPES = ("", "math", "nn", "linalg", "image", "__operators__", "compat.v1", "compat.v1.nn")
# Other names of arguments, by the name that the functions above give them.
_ALIASES = {
    other: name
    for name, others in {
        "x1": "x",
        "x2": "y b",
        "x_min": "clip_value_min",
        "x_max": "clip_value_max",
        "key": "slice_spec",
        "shape": "newshape",
        "axes": "perm",
        "repeats": "multiples",
        "pad_width": "paddings",
        "num_classes": "depth",
        "dtype": "out_type output_type",
        "keepdims": "keep_dims",
        "axis": "dim",
        "equation": "subscripts",
        "interpolation": "method",
    }.items()
    for other in others.split()
}
_WITHOUT_EFFECT = ("name", "optimize", "validate_indices", "a_is_sparse", "b_is_sparse")
# Arguments that are known only while they are off.
_OPTIONAL = (
    *("sparse", "ragged", "conjugate", "batch_dims", "exclusive", "preserve_aspect_ratio"),
    *("adjoint_a", "adjoint_b", "grad_a", "grad_b"),
)


def keras3_operation(kind: str) -> Function | None:
    return _KERAS_3.get(snake_case(kind))


def tensorflow_operation(symbol: str) -> Function | None:
    scope, _, name = symbol.rpartition(".")
    return TENSORFLOW.get(name) if scope in _SCOPES else None
