"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, Variable
from nnops.interop.onnx.importer.evaluation import Vector, holds_naturals, known_scalar, number
from nnops.interop.onnx.importer.operators.common import one_of
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.importer.tensors import dtype_of


def _of_many(binary: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(binary, operands)


_SAME_MEANING: dict[str, Callable[..., Tensor]] = {
    **{"Abs": K.abs, "Neg": K.negative, "Sign": K.sign, "Floor": K.floor, "Ceil": K.ceil},
    **{"Round": K.round, "Sqrt": K.sqrt, "Relu": K.relu, "Sub": K.subtract, "Mul": K.multiply},
    **{"Equal": K.equal, "Less": K.less, "LessOrEqual": K.less_equal, "Greater": K.greater},
    **{"GreaterOrEqual": K.greater_equal, "And": K.logical_and, "Or": K.logical_or},
    **{"Xor": K.logical_xor, "Not": K.logical_not, "Where": K.where, "IsNaN": K.isnan},
    "Identity": lambda x: x,
    "Reciprocal": lambda x: 1 / x,
    "Max": _of_many(K.maximum),
    "Min": _of_many(K.minimum),
}
_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    **{"Exp": K.exp, "Expm1": K.expm1, "Log1p": K.log1p, "Erf": K.erf},
    **{"Sin": K.sin, "Cos": K.cos, "Tanh": K.tanh, "Sigmoid": K.sigmoid},
    **{"Softplus": K.softplus, "Softsign": K.softsign},
    "Tan": lambda x: K.sin(x) / K.cos(x),
    "Mish": lambda x: x * K.tanh(K.softplus(x)),
    "Sum": _of_many(K.add),
}
for _name, _function in (_SAME_MEANING | _ON_FLOATS).items():
    operator(_name, widens=_name in _ON_FLOATS)(_function)


@operator("Add")
def _add(a: Tensor, b: Tensor) -> Tensor:
    # A product takes in a bias that comes second.
    return b + a if isinstance(a, Variable) else a + b


@operator("Mean", widens=True)
def _mean(*operands: Tensor) -> Tensor:
    return functools.reduce(K.add, operands) / len(operands)


def divided(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded towards zero."""
    if a.dtype.kind == "f":
        return a / b
    return a // b if holds_naturals(a) and holds_naturals(b) else (a - _remainder(a, b)) // b


operator("Div")(divided)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of `a`."""
    if a.dtype.kind == "f":
        magnitude = abs(a) % abs(b)
        return K.where(a < 0, -magnitude, K.where(K.equal(a, 0), a + magnitude * a, magnitude))
    rest = a % b  # `abs` would overflow at the most negative integer
    return K.where(K.not_equal(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


@operator("Mod", widens=True)
def _mod(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return _remainder(a, b) if one_of(fmod, (0, 1), "fmod") else a % b


@operator("Pow", widens=True)
def _pow(x: Tensor, y: Tensor) -> Tensor:
    exponent = known_scalar(y) if y.ndim <= x.ndim else None
    if exponent in (1, 2, 3, 4):
        return K.power(x, int(exponent))
    if x.dtype.kind == "f":
        return K.power(x, K.cast(y, x.dtype))
    if y.dtype.kind == "f":
        return K.cast(K.power(K.cast(x, "float64"), K.cast(y, "float64")), x.dtype)
    return _integer_power(x, y)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring, since floats would lose the low digits. Past 2**64 only 0 and 1 fit."""
    result, square, bits = K.ones_like(x), x, K.where(abs(y) < 64, abs(y), 62 + y % 2)
    for _ in range(6):
        result = K.where(K.equal(bits % 2, 1), result * square, result)
        square, bits = square * square, bits // 2
    return K.where((y < 0) & (abs(x) > 1), 0, result)


@operator("Clip")
def _clip(x: Tensor, min: Vector | None = None, max: Vector | None = None) -> Tensor:
    return K.clip(x, min, max)


@operator("IsInf")
def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return K.isinf(x) & K.where(x < 0, bool(detect_negative), bool(detect_positive))


# `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
@operator("Cast")
def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return K.cast(x, dtype_of(to))


@operator("CastLike")
def _cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return K.cast(x, like.dtype)


@operator("Dropout")
def _dropout(
    x: Tensor,
    ratio: Vector | None = None,
    training: Tensor | None = None,
    *,
    seed: int = 0,
    node: Node,
) -> list[Tensor]:
    is_training = training is not None and number(training, "training_mode")
    if is_training and (ratio is None or number(ratio, "ratio")):
        raise IncompatibleWeightsError(
            "it is in training mode, so its output is random; export the model for inference"
        )
    is_boolean = (node.opset or 0) >= 10
    return [x, K.ones_like(x, np.bool_ if is_boolean else None)] if node.has_output(1) else [x]


@operator("HardSigmoid", widens=True)
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return K.clip(x * alpha + beta, 0, 1)


@operator("HardSwish", widens=True)
def _hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float | Tensor = 0.01) -> Tensor:
    return K.where(x < 0, x * alpha, x)


operator("PRelu")(leaky_relu)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return K.where(x > alpha, x, 0)


operator("Elu", widens=True)(K.elu)


@operator("Selu", widens=True)
def _selu(
    x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return K.elu(x, alpha) * gamma


@operator("Celu", widens=True)
def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return K.where(x > 0, x, K.expm1(K.minimum(x, 0) / alpha) * alpha)


@operator("Swish", widens=True)
def _swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * K.sigmoid(x * alpha)


@operator("Gelu", widens=True)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if one_of(approximate, ("none", "tanh"), "approximate") == "none":
        return K.gelu(x)
    return x * 0.5 * (1 + K.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)))
