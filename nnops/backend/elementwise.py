"""Elementwise functions and activations. Operands broadcast as in NumPy."""

import math
from typing import Any

import numpy as np

from nnops.graph import Tensor, apply, as_tensor
from nnops.graph.compose import as_float, binary, cast, power, promote
from nnops.graph.spec import BOOL

__all__ = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "mod",
    "power",
    "maximum",
    "minimum",
    "negative",
    "abs",
    "sign",
    "square",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logaddexp",
    "log2",
    "log10",
    "sin",
    "cos",
    "erf",
    "floor",
    "ceil",
    "round",
    "clip",
    "where",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "logical_not",
    "isnan",
    "isinf",
    "isfinite",
    "cast",
    "identity",
    "stop_gradient",
    "linear",
    "relu",
    "leaky_relu",
    "relu6",
    "elu",
    "selu",
    "gelu",
    "silu",
    "softplus",
    "softsign",
    "sigmoid",
    "tanh",
]


def exp(x: Any) -> Tensor:
    """`e ** x`."""
    return apply("exp", as_float(x))


def expm1(x: Any) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return apply("expm1", as_float(x))


def log(x: Any) -> Tensor:
    """The natural logarithm."""
    return apply("log", as_float(x))


def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply("log1p", as_float(x))


def sqrt(x: Any) -> Tensor:
    """The square root."""
    return apply("sqrt", as_float(x))


def sin(x: Any) -> Tensor:
    """The sine, in radians."""
    return apply("sin", as_float(x))


def cos(x: Any) -> Tensor:
    """The cosine, in radians."""
    return apply("cos", as_float(x))


def erf(x: Any) -> Tensor:
    """The error function."""
    return apply("erf", as_float(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", as_float(x))


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", as_float(x))


def floor(x: Any) -> Tensor:
    """The largest whole number not above `x`, as a float."""
    return apply("floor", as_float(x))


def negative(x: Any) -> Tensor:
    """`-x`."""
    return apply("negative", as_tensor(x))


def abs(x: Any) -> Tensor:
    """The absolute value."""
    return apply("abs", as_tensor(x))


def sign(x: Any) -> Tensor:
    """-1, 0 or 1."""
    return apply("sign", as_tensor(x))


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by gradients."""
    return apply("stop_gradient", as_tensor(x))


def add(x1: Any, x2: Any) -> Tensor:
    """`x1 + x2`."""
    return binary("add", x1, x2)


def subtract(x1: Any, x2: Any) -> Tensor:
    """`x1 - x2`."""
    return binary("subtract", x1, x2)


def multiply(x1: Any, x2: Any) -> Tensor:
    """`x1 * x2`."""
    return binary("multiply", x1, x2)


def divide(x1: Any, x2: Any) -> Tensor:
    """`x1 / x2`, in floats."""
    return binary("divide", x1, x2)


def floor_divide(x1: Any, x2: Any) -> Tensor:
    """`x1 // x2`."""
    return binary("floor_divide", x1, x2)


def mod(x1: Any, x2: Any) -> Tensor:
    """`x1 % x2`, with the sign of `x2`."""
    return binary("mod", x1, x2)


def maximum(x1: Any, x2: Any) -> Tensor:
    """The larger of each pair; NaN if either is."""
    return binary("maximum", x1, x2)


def minimum(x1: Any, x2: Any) -> Tensor:
    """The smaller of each pair; NaN if either is."""
    return binary("minimum", x1, x2)


def equal(x1: Any, x2: Any) -> Tensor:
    """Whether each pair is equal."""
    return binary("equal", x1, x2)


def less(x1: Any, x2: Any) -> Tensor:
    """`x1 < x2`."""
    return binary("less", x1, x2)


def less_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 <= x2`."""
    return binary("less_equal", x1, x2)


def identity(x: Any, name: str | None = None) -> Tensor:
    """`x` as a new tensor, which may have a name of its own. A training loop reports it by that."""
    copy = apply("identity", as_tensor(x))
    copy.name = name
    return copy


def not_equal(x1: Any, x2: Any) -> Tensor:
    """Whether each pair differs."""
    return ~equal(x1, x2)


def greater(x1: Any, x2: Any) -> Tensor:
    """`x1 > x2`."""
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 >= x2`."""
    return less_equal(x2, x1)


def logical_and(x1: Any, x2: Any) -> Tensor:
    """Whether both are non-zero."""
    return cast(x1, BOOL) & cast(x2, BOOL)


def logical_or(x1: Any, x2: Any) -> Tensor:
    """Whether either is non-zero."""
    return cast(x1, BOOL) | cast(x2, BOOL)


def logical_xor(x1: Any, x2: Any) -> Tensor:
    """Whether exactly one of the two is non-zero."""
    return cast(x1, BOOL) ^ cast(x2, BOOL)


def logical_not(x: Any) -> Tensor:
    """Whether `x` is zero."""
    return ~cast(x, BOOL)


def isnan(x: Any) -> Tensor:
    """Whether `x` is NaN."""
    return not_equal(x, x)


def isinf(x: Any) -> Tensor:
    """Whether `x` is an infinity of either sign."""
    return equal(abs(as_float(x)), math.inf)


def isfinite(x: Any) -> Tensor:
    """Whether `x` is neither NaN nor an infinity."""
    return abs(as_float(x)) < math.inf


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    return apply("where", cast(condition, BOOL), *promote(x, y))


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    """`a` kept within the bounds that are given. `min` and `max` are other names for them."""
    clipped = as_tensor(a)
    for limit, bound in (maximum, a_min), (maximum, min), (minimum, a_max), (minimum, max):
        clipped = clipped if bound is None else limit(clipped, bound)
    return clipped


def round(x: Any, decimals: int = 0) -> Tensor:
    """`x` to so many decimal places; ties go to the even digit."""
    x, scale = as_float(x), 10.0**decimals
    return apply("round", x * scale) / scale if decimals else apply("round", x)


def logaddexp(x1: Any, x2: Any) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return apply("logaddexp", *promote(x1, x2, floats=True))


def log2(x: Any) -> Tensor:
    """The logarithm to base 2."""
    return log(x) / math.log(2)


def log10(x: Any) -> Tensor:
    """The logarithm to base 10."""
    return log(x) / math.log(10)


def square(x: Any) -> Tensor:
    """`x * x`."""
    return as_tensor(x) ** 2


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def ceil(x: Any) -> Tensor:
    """The smallest whole number not below `x`, as a float."""
    return -floor(-as_float(x))


def linear(x: Any) -> Tensor:
    """`x`, unchanged."""
    return as_tensor(x)


def relu(x: Any, alpha: Any = 0.0) -> Tensor:
    """`max(x, 0)`, or `alpha * x` below zero."""
    return apply("relu", as_tensor(x)) if np.isscalar(alpha) and not alpha else leaky_relu(x, alpha)


def leaky_relu(x: Any, alpha: Any = 0.2) -> Tensor:
    """`x` above zero, else `alpha * x`."""
    x = as_float(x)
    return where(x > 0, x, x * alpha)


def relu6(x: Any) -> Tensor:
    """`x` clipped to the range from 0 to 6."""
    return minimum(relu(x), 6)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` above zero, else `alpha * (exp(x) - 1)`."""
    x = as_float(x)
    return where(x > 0, x, expm1(minimum(x, 0)) * alpha)


def selu(x: Any) -> Tensor:
    """The self-normalizing activation, `1.0507 * elu(x, 1.6733)`."""
    return elu(x, 1.6732632423543772) * 1.0507009873554805


def gelu(x: Any) -> Tensor:
    """`x` times the standard normal distribution function of `x`, with no tanh approximation."""
    x = as_float(x)
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return as_float(x) * sigmoid(x)


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    x = as_float(x)
    # One comparison picks both terms, which keeps the gradient right at zero.
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def softsign(x: Any) -> Tensor:
    """`x / (1 + |x|)`."""
    return as_float(x) / (1 + abs(x))
