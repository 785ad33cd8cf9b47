"""Primitives that combine the entries along some axes. They keep the dtype."""

from typing import Any

from nnops.errors import ShapeError
from nnops.graph.primitives.checks import (
    FLOAT,
    NUMBER,
    all_but,
    expect_axes,
    flag,
    natural,
    naturals,
    shared_dtype,
)
from nnops.graph.registry import Signature, define
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor

Axes = tuple[int, ...]


def _reduced(x: Tensor, *, axes: Axes, keepdims: bool) -> Spec:
    expect_axes(x, *axes)
    kept = [(1 if i in axes else n) for i, n in enumerate(x.sizes) if keepdims or i not in axes]
    return Spec(kept, shared_dtype(NUMBER, x))


def _extreme(x: Tensor, *, axes: Axes, keepdims: bool) -> Spec:
    spec = _reduced(x, axes=axes, keepdims=keepdims)
    if any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"has no answer for an empty axis of shape {x.shape}")
    return spec


def _extreme_rows(node: Tensor, x: Tensor, *, axes: Axes, keepdims: bool) -> Signature:
    labels = all_but(x, axes)
    return Signature([labels], [[label for label in labels if keepdims or label is not None]])


def _sum_rows(node: Tensor, x: Tensor, **attrs: Any) -> Signature:
    return Signature([range(x.ndim)], _extreme_rows(node, x, **attrs).results)


# The axes are sorted and non-negative.
_REDUCTION: dict[str, Any] = {
    "attrs": {"axes": naturals, "keepdims": flag},
    "simplify": lambda node: None if node.attrs["axes"] else node.inputs[0],
}
define("sum", _reduced, rows=_sum_rows, **_REDUCTION)
define("max", _extreme, rows=_extreme_rows, **_REDUCTION)
define("min", _extreme, rows=_extreme_rows, **_REDUCTION)

# The position of the first maximum, or of the first NaN.
define(
    "argmax",
    lambda x, *, axis: Spec(_extreme(x, axes=(axis,), keepdims=False).shape, INT64),
    attrs={"axis": natural},
    rows=lambda node, x, *, axis: _extreme_rows(node, x, axes=(axis,), keepdims=False),
)


def rows_along(node: Tensor, *inputs: Tensor, axis: int = -1, **_: Any) -> Signature:
    labels = all_but(node, [axis % node.ndim])
    return Signature([labels] * len(inputs), [labels])


def _cumsum(x: Tensor, *, axis: int, reverse: bool) -> Spec:
    expect_axes(x, axis)
    return Spec(x.sizes, shared_dtype(NUMBER, x))


# With `reverse`, the running total starts at the end.
define(
    "cumsum",
    _cumsum,
    attrs={"axis": natural, "reverse": flag},
    defaults={"reverse": False},
    rows=rows_along,
)


def _softmax(x: Tensor) -> Spec:
    expect_axes(x, 0)
    return Spec(x.sizes, shared_dtype(FLOAT, x))


# Over the last axis.
define("softmax", _softmax, rows=rows_along)
define("log_softmax", _softmax, rows=rows_along)
