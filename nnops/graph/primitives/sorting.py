"""Sorting along the last axis."""

from nnops.errors import ShapeError
from nnops.graph.primitives.checks import NUMBER, expect_axes, flag, natural, optional, shared_dtype
from nnops.graph.primitives.reductions import rows_along
from nnops.graph.registry import define
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor


def check_count(count: int | None, size: int | None) -> None:
    if count is not None and size is not None and count > size:
        raise ShapeError(f"cannot choose {count} entries from an axis of size {size}")


def _argsort(x: Tensor, *, descending: bool, count: int | None) -> Spec:
    expect_axes(x, 0)
    shared_dtype(NUMBER, x)
    check_count(count, x.shape[-1])
    return Spec([*x.sizes[:-1], x.sizes[-1] if count is None else count], INT64)


# The positions of the first `count` entries in sorted order, or of all. NaN is above every number,
# the two zeros are equal, and ties keep their order in either direction.
define("argsort", _argsort, attrs={"descending": flag, "count": optional(natural)}, rows=rows_along)
