"""Primitives that combine the entries along some axes. They keep the dtype."""

from collections.abc import Callable
from typing import Any

from nnops.errors import ShapeError
from nnops.graph.backward import blocked_sum, kept
from nnops.graph.build import apply, apply_sized
from nnops.graph.compose import cast, reshaped, sizes_of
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
from nnops.graph.primitives.elementwise import fused_gradient
from nnops.graph.registry import Backward, Gradients, Signature, define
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


def _aligned(reduced: Tensor, x: Tensor, *, axes: Axes, keepdims: bool) -> Tensor:
    """`reduced` in a shape that broadcasts against `x`."""
    if keepdims or axes == tuple(range(len(axes))):
        return reduced
    return reshaped(reduced, [1 if i in axes else n for i, n in enumerate(sizes_of(x))])


def _sum_gradient(back: Backward, x: Tensor, **attrs: Any) -> Gradients:
    return [apply_sized("broadcast_to", _aligned(back.dy, x, **attrs), sizes_of(x))]


def _extreme_gradient(back: Backward, x: Tensor, **attrs: Any) -> Gradients:
    """Equal entries share it equally."""
    hits = apply("equal", x, _aligned(back.y, x, **attrs))
    count = blocked_sum(cast(hits, x.dtype), **attrs)
    return [kept(hits, _aligned(back.dy / count, x, **attrs))]


# The axes are sorted and non-negative.
_REDUCTION: dict[str, Any] = {
    "attrs": {"axes": naturals, "keepdims": flag},
    "simplify": lambda node: None if node.attrs["axes"] else node.inputs[0],
}
define("sum", _reduced, rows=_sum_rows, gradient=_sum_gradient, **_REDUCTION)
define("max", _extreme, rows=_extreme_rows, gradient=_extreme_gradient, **_REDUCTION)
define("min", _extreme, rows=_extreme_rows, gradient=_extreme_gradient, **_REDUCTION)

# Every sum in a gradient. The order of `sum` is frozen, and this one is free to have a faster one.
define(
    "blocked_sum",
    _reduced,
    decompose=lambda x, **attrs: apply("sum", x, **attrs),
    gradient=_sum_gradient,
    is_internal=True,
    **_REDUCTION,
)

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
    gradient=lambda back, x, *, axis, reverse: [
        apply("cumsum", back.dy, axis=axis, reverse=not reverse)
    ],
)


def _softmax(x: Tensor) -> Spec:
    expect_axes(x, 0)
    return Spec(x.sizes, shared_dtype(FLOAT, x))


def _row_sums(x: Tensor) -> Tensor:
    return blocked_sum(x, [x.ndim - 1], keepdims=True)


def _define_softmax(name: str, parts: Callable[[Tensor, Tensor], Tensor]) -> None:
    slope = fused_gradient(name, parts)
    define(name, _softmax, rows=rows_along, gradient=lambda back, x: [slope(x, back.y, back.dy)])


# Over the last axis.
_define_softmax("softmax", lambda y, dy: y * (dy - _row_sums(dy * y)))
_define_softmax("log_softmax", lambda y, dy: dy - apply("exp", y) * _row_sums(dy))
