"""Elementwise primitives, with NumPy's meaning and broadcasting. Operands share one dtype.

NaN passes through `relu`, `maximum` and `minimum`. `round` takes ties to even.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nnops.graph import sizes
from nnops.graph.backward import constant_gradient, dropped, kept, summed_to
from nnops.graph.build import apply, constant_value, make_constant
from nnops.graph.compose import as_tensor
from nnops.graph.primitives.checks import ANY, FLOAT, LOGICAL, NUMBER, one_of, shared_dtype
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.spec import BOOL, DTYPES, INT64, Spec, broadcast_sizes
from nnops.graph.tensor import Tensor


def rows(node: Tensor, *inputs: Tensor, **_: Any) -> Signature:
    return Signature([range(-x.ndim, 0) for x in inputs], [range(-node.ndim, 0)])


def _define(name: str, shape: Callable[..., Spec], **fields: Any) -> None:
    define(name, shape, rows=rows, is_elementwise=True, **fields)


def _unary(
    name: str, slope: Callable[..., Tensor] | None, kinds: str = FLOAT, **fields: Any
) -> None:
    """`slope(x, y, dy)` is the gradient of `x`. Without one, the result counts as a constant."""
    gradient = (lambda back, x: [slope(x, back.y, back.dy)]) if slope else constant_gradient
    _define(name, lambda x: Spec(x.sizes, shared_dtype(kinds, x)), gradient=gradient, **fields)


def fused_gradient(name: str, parts: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Define `<name>_gradient(y, dy)`, which frameworks compute in one pass, and give its slope."""
    define(
        f"{name}_gradient",
        lambda y, dy: Spec(y.sizes, shared_dtype(FLOAT, y, dy)),
        decompose=parts,
        is_internal=True,
    )
    return lambda x, y, dy: apply(f"{name}_gradient", y, dy)


def _binary(name: str, kinds: str, result: np.dtype | None = None, **fields: Any) -> None:
    def shape(a: Tensor, b: Tensor) -> Spec:
        dtype = shared_dtype(kinds, a, b)
        return Spec(broadcast_sizes(a.sizes, b.sizes), dtype if result is None else result)

    _define(name, shape, **fields)


def _arithmetic(name: str, on_sizes: Callable[[Any, Any], sizes.Dim], **fields: Any) -> None:
    _binary(name, NUMBER, on_sizes=np.frompyfunc(on_sizes, 2, 1), simplify=_folded, **fields)


def _folded(node: Tensor) -> Tensor | None:
    """Arithmetic on known sizes gives a known size."""
    if node.spec != ((), INT64) or any(constant_value(x) is None for x in node.inputs):
        return None
    value = None if node.symbolic is None else node.symbolic.item()
    is_known = isinstance(value, int) and -(2**63) <= value < 2**63
    return make_constant(np.array(value, INT64)) if is_known else None


def _expm1(x: Tensor) -> Tensor:
    return apply("tanh", x * 0.5) * (apply("exp", x) + 1)  # keeps the digits that e^x - 1 cancels


def _log1p(x: Tensor) -> Tensor:
    total = x + 1
    rounded, log = total - 1, apply("log", total)
    # Scaling by x / ((1 + x) - 1) undoes the rounding of the sum.
    corrected = apply("where", apply("equal", rounded, x), log, log * (x / rounded))
    return apply("where", total == 1, x, corrected)


def _relu(x: Tensor) -> Tensor:
    return apply("maximum", x, as_tensor(0, x.dtype))


_unary("exp", lambda x, y, dy: dy * y)
_unary("expm1", lambda x, y, dy: dy * apply("exp", x), decompose=_expm1)
_unary("log", lambda x, y, dy: dy / x)
_unary("log1p", lambda x, y, dy: dy / (x + 1), decompose=_log1p)
_unary("sqrt", lambda x, y, dy: dy * 0.5 / y)
_unary("tanh", fused_gradient("tanh", lambda y, dy: dy * (1 - y * y)))
_unary("sigmoid", fused_gradient("sigmoid", lambda y, dy: dy * (y * (1 - y))))
_unary("erf", lambda x, y, dy: dy * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)))
_unary("sin", lambda x, y, dy: dy * apply("cos", x))
_unary("cos", lambda x, y, dy: -dy * apply("sin", x))
_unary("floor", None)
_unary("round", None)
_unary("negative", lambda x, y, dy: -dy, NUMBER, on_sizes=operator.neg)
_unary("abs", lambda x, y, dy: dy * apply("sign", x), NUMBER)
_unary("sign", None, NUMBER)
_unary("relu", fused_gradient("relu", lambda y, dy: kept(y > 0, dy)), NUMBER, decompose=_relu)
_unary("identity", lambda x, y, dy: dy, ANY, on_sizes=lambda x: x)
_unary("stop_gradient", None, ANY, on_sizes=lambda x: x)
_unary("not", None, LOGICAL)


def _subtract_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    return back.dy, -summed_to(back.dy, b)


def _multiply_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    return [back.dy * 2 * a] if a is b else [back.dy * b, back.dy * a]


def _divide_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    return back.dy / b, -summed_to(back.dy * back.y, b) / b


def _mod_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    return back.dy, -summed_to(back.dy * (a // b), b)


def _power_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    """`0 ** 0` is flat both ways, and a base that is not positive gives its exponent nothing."""
    one, exponent = as_tensor(1, a.dtype), constant_value(b)
    is_never_zero = exponent is not None and exponent.all()
    base = a if is_never_zero else apply("where", (a == 0) & (b == 0), one, a)
    logarithm = apply("log", apply("where", a <= 0, one, a))
    return back.dy * b * apply("power", base, b - 1), back.dy * dropped(a <= 0, back.y) * logarithm


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Beyond `limit` the smaller term would only make slow denormals. Two like infinities, whose
    gap is NaN, take that way too."""
    gap, limit = apply("abs", a - b), 700 if a.dtype == "float64" else 80
    tail = apply("log1p", apply("exp", -apply("minimum", gap, as_tensor(limit, a.dtype))))
    return apply("maximum", a, b) + kept(gap < limit, tail)


def _logaddexp_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    lead = dropped(apply("equal", a, b) & (apply("abs", a) == math.inf), a - b)
    return back.dy * apply("sigmoid", lead), back.dy * apply("sigmoid", -lead)


def _chosen(first: Tensor, dy: Tensor) -> Gradients:
    return kept(first, dy), dropped(first, dy)


_arithmetic("add", operator.add, gradient=lambda back, a, b: [back.dy, back.dy])
_arithmetic("subtract", operator.sub, gradient=_subtract_gradient)
_arithmetic("multiply", operator.mul, gradient=_multiply_gradient)
_arithmetic("floor_divide", operator.floordiv, gradient=constant_gradient)
_arithmetic("mod", operator.mod, gradient=_mod_gradient)
# At a tie the first operand takes the whole gradient.
_arithmetic("maximum", sizes.maximum, gradient=lambda back, a, b: _chosen(a >= b, back.dy))
_arithmetic("minimum", sizes.minimum, gradient=lambda back, a, b: _chosen(a <= b, back.dy))
_binary("divide", FLOAT, gradient=_divide_gradient)
_binary("power", FLOAT, gradient=_power_gradient)
_binary("logaddexp", FLOAT, decompose=_logaddexp, gradient=_logaddexp_gradient)
_binary("less", NUMBER, BOOL)
_binary("less_equal", NUMBER, BOOL)
_binary("equal", ANY, BOOL)
_binary("and", LOGICAL)
_binary("or", LOGICAL)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Spec:
    shared_dtype(LOGICAL, condition)
    return Spec(broadcast_sizes(condition.sizes, a.sizes, b.sizes), shared_dtype(ANY, a, b))


_define("where", _where, gradient=lambda back, first, a, b: [None, *_chosen(first, back.dy)])
_define(
    "cast",
    lambda x, *, dtype: Spec(x.sizes, DTYPES[dtype]),
    attrs={"dtype": one_of(*DTYPES)},
    simplify=lambda node: node.inputs[0] if node.dtype == node.inputs[0].dtype else None,
    on_sizes=lambda x, *, dtype: x,
    gradient=lambda back, x, *, dtype: [as_tensor(back.dy, x.dtype)],
)
