"""Operators that combine the elements along some axes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from nnops import backend as K
from nnops.graph import Tensor
from nnops.graph.spec import as_axes, as_axis
from nnops.interop.onnx.importer.evaluation import Vector, number, numbers
from nnops.interop.onnx.importer.operators.common import at, one_of
from nnops.interop.onnx.importer.operators.elementwise import divided
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator

Axes = tuple[int, ...]
Reduction = Callable[[Tensor, Axes, bool], Tensor]


def _extreme(is_max: bool, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    if all(x.shape[axis] != 0 for axis in axes):
        return (K.max if is_max else K.min)(x, axes, keepdims)
    if x.dtype.kind in "iu":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)  # type: ignore[assignment]
    return K.full(K.shape(K.sum(x, axes, keepdims)), low if is_max else high, x.dtype)


def _mean(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    if x.dtype.kind == "f":
        return K.mean(x, axes, keepdims)
    count = math.prod(K.shape(x)[axis] for axis in axes)
    return divided(K.sum(x, axes, keepdims), K.cast(count, "int64"))


def _product(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    for axis in axes:
        if x.shape[axis] is None:
            steps = K.moveaxis(x, axis, 0)
            start = K.ones([1, *K.shape(steps)[1:]], x.dtype)
            total, _ = K.scan(lambda total, step: (total * step, None), start, steps[None])
            x = K.moveaxis(total, 0, axis)
    return K.prod(x, axes, keepdims)


def _log_sum_exp(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """The largest term is set apart, so that the others count even if they are tiny beside it."""
    if any(x.shape[axis] == 0 for axis in axes):
        return K.log(K.sum(x, axes, keepdims))
    peak = K.max(x, axes, keepdims=True)
    peak = K.stop_gradient(K.where(K.isfinite(peak), peak, 0))
    ones = K.cast(K.equal(x, peak), x.dtype)
    rest = K.sum(K.exp(x - peak) - ones, axes, True) + (K.sum(ones, axes, True) - 1)
    return K.log1p(rest) + peak if keepdims else K.squeeze(K.log1p(rest) + peak, axes)


@operator("Log", widens=True)
def _log(x: Tensor) -> Tensor:
    """Exporters write a log-softmax out in steps, whose sum would lose small probabilities."""
    total = _before_rounding(x)
    if total.primitive == "sum" and (terms := _before_rounding(total.inputs[0])).primitive == "exp":
        return K.cast(_log_sum_exp(terms.inputs[0], **total.attrs), x.dtype)
    return K.log(x)


def _before_rounding(x: Tensor) -> Tensor:
    while x.primitive == "cast" and x.dtype.kind == x.inputs[0].dtype.kind == "f":
        x = x.inputs[0]
    return x


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": K.sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": functools.partial(_extreme, True),
    "Min": functools.partial(_extreme, False),
    "L1": lambda x, *how: K.sum(abs(x), *how),
    "L2": lambda x, *how: K.norm(x, 2, *how),
    "SumSquare": lambda x, *how: K.sum(x * x, *how),
    "LogSum": lambda x, *how: K.log(K.sum(x, *how)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    x: Tensor,
    axes: Vector | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = [] if axes is None else numbers(axes, "axes")
    chosen = as_axes(listed if listed or noop_with_empty_axes else None, x.ndim)
    return K.cast(reduction(x, chosen, bool(keepdims)), x.dtype)


for _name, _reduction in _REDUCTIONS.items():
    operator(f"Reduce{_name}", widens=True)(functools.partial(_reduce, _reduction))


@operator("GlobalAveragePool", widens=True)
def _global_average_pool(x: Tensor) -> Tensor:
    return K.mean(x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return K.max(x, range(2, x.ndim), keepdims=True)


@operator("ArgMax", "ArgMin")
def _arg_extreme(
    x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node
) -> Tensor:
    find = K.argmax if node.op_type == "ArgMax" else K.argmin
    if select_last_index:
        return K.shape(x)[as_axis(axis, x.ndim)] - 1 - find(K.flip(x, axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@operator("CumSum", widens=True)
def _cumsum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    chosen = as_axis(number(axis, "axis"), x.ndim)
    if exclusive:
        width = (0, 1) if reverse else (1, 0)
        x = K.pad(x, [width if i == chosen else (0, 0) for i in range(x.ndim)])
        x = at(x, chosen, slice(1, None) if reverse else slice(-1))
    return K.cast(K.cumsum(x, chosen, reverse=bool(reverse)), x.dtype)


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    if x.dtype != "float16":
        return K.softmax(x, axis)
    # Each step is rounded, as in the standard's definition.
    terms = K.cast(K.exp(K.cast(x - K.max(x, axis, keepdims=True), "float32")), x.dtype)
    return terms / K.cast(K.sum(terms, axis, keepdims=True, dtype="float32"), x.dtype)


def _log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    if x.dtype == "float32" or 0 in x.shape:
        return K.log_softmax(x, axis)
    shifted = x - K.stop_gradient(K.max(x, axis, keepdims=True))
    return shifted - _log_sum_exp(shifted, (as_axis(axis, x.ndim),), True)


def _hardmax(x: Tensor, axis: int = -1) -> Tensor:
    size = K.shape(x)[as_axis(axis, x.ndim)]
    return K.moveaxis(K.one_hot(K.argmax(x, axis), size, x.dtype), -1, axis)


def _on_trailing_axes(function: Callable[..., Tensor], x: Tensor, axis: int = 1) -> Tensor:
    """Before opset 13, the axes from `axis` on count as one."""
    if (axis := as_axis(axis, x.ndim)) == x.ndim - 1:
        return function(x)
    return K.reshape(function(K.flatten(x, axis + 1)), K.shape(x))


for _name, _row in ("Softmax", _softmax), ("LogSoftmax", _log_softmax), ("Hardmax", _hardmax):
    operator(_name, widens=_row is _log_softmax)(functools.partial(_on_trailing_axes, _row))
    operator(_name, since=13, widens=_row is _log_softmax)(_row)


@operator("LpNormalization", widens=True)
def _lp_normalization(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = K.norm(x, one_of(p, (1, 2), "p"), axis, keepdims=True)
    return x / K.where(K.equal(norm, 0), 1, norm)
