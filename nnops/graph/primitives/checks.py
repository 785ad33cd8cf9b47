"""What the records share: checks of attributes and inputs, and labels for axes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nnops.errors import DTypeError, ShapeError
from nnops.graph.registry import Labels
from nnops.graph.spec import Dims, compatible
from nnops.graph.tensor import Tensor

Check = Callable[[Any], bool]

FLOAT, INTEGER, NUMBER, LOGICAL, ANY = "f", "iu", "fiu", "b", "fiub"
_KIND_NAMES = {FLOAT: "floats", INTEGER: "integers", NUMBER: "numbers", LOGICAL: "booleans"}


def at_least(low: int) -> Check:
    return lambda value: type(value) is int and low <= value < 2**63


def optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def one_of(*choices: str) -> Check:
    return lambda value: isinstance(value, str) and value in choices


def tuple_of(check: Check, length: int | None = None) -> Check:
    return lambda value: (
        type(value) is tuple and length in (None, len(value)) and all(map(check, value))
    )


def flag(value: object) -> bool:
    return type(value) is bool


natural, naturals = at_least(0), tuple_of(at_least(0))


def shared_dtype(kinds: str, *tensors: Tensor) -> np.dtype:
    dtype = tensors[0].dtype
    if any(tensor.dtype != dtype for tensor in tensors):
        raise DTypeError(f"expects one dtype, got {', '.join(str(t.dtype) for t in tensors)}")
    if dtype.kind not in kinds:
        raise DTypeError(f"expects {_KIND_NAMES[kinds]}, got {dtype}")
    return dtype


def expect_shape(what: str, tensor: Tensor, shape: Dims) -> None:
    if not compatible(tensor.shape, shape):
        raise ShapeError(f"expects {what} of shape {tuple(shape)}, got {tensor.shape}")


def expect_axes(x: Tensor, *axes: int) -> None:
    if list(axes) != sorted(set(axes)) or any(axis >= x.ndim for axis in axes):
        raise ShapeError(f"cannot use axes {axes} of shape {x.shape}")


def all_but(x: Tensor, whole: Collection[int]) -> Sequence[int | None]:
    """Labels that let every axis of `x` be cut, except the `whole` ones."""
    return [None if i in whole else i for i in range(x.ndim)]


def only(rank: int, axis: int | None) -> Labels:
    """Labels that let one axis be cut, or none."""
    return ["rows" if i == axis else None for i in range(rank)]
