"""NaN sorts above every number. Ties keep their order, in either direction."""

from typing import Any

from nnops import validate
from nnops.backend.reductions import as_ordered
from nnops.backend.shapes import flatten, swapaxes, take_along_axis
from nnops.graph import Tensor, apply, as_tensor

__all__ = ["sort", "argsort", "top_k"]


def _positions(a: Tensor, axis: int, descending: bool, count: int | None = None) -> Tensor:
    rows, descending = swapaxes(as_ordered(a), axis, -1), validate.flag(descending, "descending")
    return swapaxes(apply("argsort", rows, descending=descending, count=count), axis, -1)


def argsort(a: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The int64 positions that sort `a` along `axis`, or flattened if that is `None`."""
    return _positions(flatten(a) if axis is None else as_tensor(a), axis or 0, descending)


def sort(a: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """`a` in order along `axis`, or flattened if that is `None`."""
    a, axis = flatten(a) if axis is None else as_tensor(a), axis or 0
    return take_along_axis(a, _positions(a, axis, descending), axis)


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest entries along `axis`, the largest first, and their int64 positions.

    With `largest=False` they are the smallest, the smallest first.
    """
    x = as_tensor(x)
    indices = _positions(x, axis, validate.flag(largest, "largest"), validate.integer(k, "k"))
    return take_along_axis(x, indices, axis), indices
