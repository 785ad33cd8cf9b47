"""Elementwise primitives, with NumPy's meaning and broadcasting. Operands share one dtype.

NaN passes through `relu`, `maximum` and `minimum`. `round` takes ties to even.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nnops.graph import sizes
from nnops.graph.build import apply, constant_value, make_constant
from nnops.graph.compose import as_tensor
from nnops.graph.primitives.checks import ANY, FLOAT, LOGICAL, NUMBER, one_of, shared_dtype
from nnops.graph.registry import Signature, define
from nnops.graph.spec import BOOL, DTYPES, INT64, Spec, broadcast_sizes
from nnops.graph.tensor import Tensor


def rows(node: Tensor, *inputs: Tensor, **_: Any) -> Signature:
    return Signature([range(-x.ndim, 0) for x in inputs], [range(-node.ndim, 0)])


def _define(name: str, shape: Callable[..., Spec], **fields: Any) -> None:
    define(name, shape, rows=rows, is_elementwise=True, **fields)


def _unary(name: str, kinds: str = FLOAT, **fields: Any) -> None:
    _define(name, lambda x: Spec(x.sizes, shared_dtype(kinds, x)), **fields)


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


_unary("exp")
_unary("expm1", decompose=_expm1)
_unary("log")
_unary("log1p", decompose=_log1p)
_unary("sqrt")
_unary("tanh")
_unary("sigmoid")
_unary("erf")
_unary("sin")
_unary("cos")
_unary("floor")
_unary("round")
_unary("negative", NUMBER, on_sizes=operator.neg)
_unary("abs", NUMBER)
_unary("sign", NUMBER)
_unary("relu", NUMBER, decompose=lambda x: apply("maximum", x, as_tensor(0, x.dtype)))
_unary("identity", ANY, on_sizes=lambda x: x)
_unary("stop_gradient", ANY, on_sizes=lambda x: x)
_unary("not", LOGICAL)

_arithmetic("add", operator.add)
_arithmetic("subtract", operator.sub)
_arithmetic("multiply", operator.mul)
_arithmetic("floor_divide", operator.floordiv)
_arithmetic("mod", operator.mod)
_arithmetic("maximum", sizes.maximum)
_arithmetic("minimum", sizes.minimum)
_binary("divide", FLOAT)
_binary("power", FLOAT)
_binary("less", NUMBER, BOOL)
_binary("less_equal", NUMBER, BOOL)
_binary("equal", ANY, BOOL)
_binary("and", LOGICAL)
_binary("or", LOGICAL)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Spec:
    shared_dtype(LOGICAL, condition)
    return Spec(broadcast_sizes(condition.sizes, a.sizes, b.sizes), shared_dtype(ANY, a, b))


_define("where", _where)
_define(
    "cast",
    lambda x, *, dtype: Spec(x.sizes, DTYPES[dtype]),
    attrs={"dtype": one_of(*DTYPES)},
    simplify=lambda node: node.inputs[0] if node.dtype == node.inputs[0].dtype else None,
    on_sizes=lambda x, *, dtype: x,
)
