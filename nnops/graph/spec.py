"""Static shapes and element types."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from nnops import settings
from nnops.errors import DTypeError, NNOpsError, ShapeError
from nnops.graph.sizes import Dim, Size, broadcast, known
from nnops.validate import MAX_RANK, is_integer

Dims = Sequence[int | None]

DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}
BOOL, INT64 = DTYPES["bool"], DTYPES["int64"]
_SUPPORTED = frozenset(DTYPES.values())


class Shape(tuple):
    """A tuple of sizes, `None` where unknown, that also acts like TensorFlow's `TensorShape`."""

    __slots__ = ()

    @property
    def ndims(self) -> int:
        return len(self)

    rank = ndims

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if isinstance(index, slice) else found

    def as_list(self) -> list[int | None]:
        return list(self)

    def num_elements(self) -> int | None:
        return element_count(self)

    def is_fully_defined(self) -> bool:
        return None not in self

    def is_compatible_with(self, other: Iterable[int | None]) -> bool:
        return compatible(self, tuple(other))

    def assert_is_compatible_with(self, other: Iterable[int | None]) -> None:
        if not self.is_compatible_with(other):
            raise ShapeError(f"shapes {self} and {tuple(other)} are incompatible")


class Spec(NamedTuple):
    """What is known of a tensor before it has a value.

    A shape rule may give a `Size` for an unknown axis. `None` stands for one with a new identity.
    """

    shape: Sequence[Any]
    dtype: np.dtype


def floatx() -> np.dtype:
    return DTYPES[settings.current().floatX]


def as_dtype(dtype: Any) -> np.dtype:
    """A NumPy dtype from a name, a NumPy or TensorFlow type, or `None` for `floatX`."""
    if dtype is None or dtype is float:
        return floatx()
    try:
        found = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except TypeError:
        found = None
    if found is None or found not in _SUPPORTED:
        raise DTypeError(f"expected one of the dtypes {', '.join(DTYPES)}, got {dtype!r}")
    return found


def as_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    valid = all(size is None or (is_integer(size) and 0 <= size < 2**63) for size in sizes)
    if shape is None or not valid or len(sizes) > MAX_RANK:
        raise ShapeError(f"a shape lists sizes that are None or at least 0, got {shape!r}")
    return Shape(size if size is None else int(size) for size in sizes)


def as_array(value: Any, dtype: np.dtype | None = None, what: str = "a value") -> np.ndarray:
    """`value` as an array, without a needless copy. Floats become `floatX` unless told otherwise.

    A conversion to integers or booleans that would change a number is refused.
    """
    try:
        array = np.asarray(value)
    except NNOpsError:
        raise
    except ValueError as error:
        remedy = "for sequences of unequal length, use training.pad_sequences or training.predict"
        raise ShapeError(f"{what} is not a rectangular array; {remedy}") from error
    if array.dtype.kind not in "biuf":
        raise DTypeError(
            f"{what} must hold real numbers, got {type(value).__name__} of {array.dtype}"
        )
    if dtype is None:
        dtype = array.dtype if array.dtype in _SUPPORTED else INT64
        dtype = floatx() if array.dtype.kind == "f" else dtype
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise DTypeError(f"{what} must fit {dtype}, got {array.dtype} values that do not")
    return converted


def frozen(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array, order="C")
    array.flags.writeable = False
    return array


def compatible(a: Dims, b: Dims) -> bool:
    """Whether one array could have both shapes."""
    if len(a) != len(b):
        return False
    return all(m is None or n is None or m == n for m, n in zip(a, b, strict=True))


def covers(general: Dims, specific: Dims) -> bool:
    """Whether every array of shape `specific` has shape `general`."""
    if len(general) != len(specific):
        return False
    return all(m is None or m == n for m, n in zip(general, specific, strict=True))


def common_shape(a: Dims, b: Dims) -> Shape:
    """The most specific shape that covers two of the same rank."""
    return Shape(m if m == n else None for m, n in zip(a, b, strict=True))


def broadcast_sizes(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    if shapes.count(shapes[0]) == len(shapes) and not any(isinstance(n, Size) for n in shapes[0]):
        return tuple(shapes[0])
    found = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(set(map(known, column)) - {1, None}) > 1:
            listed = " and ".join(str(tuple(shape)) for shape in shapes)
            raise ShapeError(f"cannot broadcast shapes {listed}")
        found.append(functools.reduce(broadcast, column))
    return tuple(reversed(found))


def may_hold_sizes(shape: Dims, dtype: np.dtype) -> bool:
    """Whether a tensor is like a size or a shape, whose entries are worth following."""
    is_short = not shape or (len(shape) == 1 and shape[0] is not None and shape[0] <= MAX_RANK)
    return is_short and dtype.kind == "i" and dtype.itemsize >= 4


def element_count(shape: Dims) -> int | None:
    known_sizes = [size for size in shape if size is not None]
    return math.prod(known_sizes) if len(known_sizes) == len(shape) else None


def as_axis(axis: Any, rank: int) -> int:
    if not is_integer(axis) or not -rank <= axis < rank:
        raise ShapeError(f"axis {axis!r} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """Sorted, non-negative axes from one, several, or `None` for all."""
    if axis is None:
        return tuple(range(rank))
    axis = axis.tolist() if isinstance(axis, np.ndarray) else axis
    axes = [as_axis(item, rank) for item in (axis if isinstance(axis, Iterable) else [axis])]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"axes {axis!r} name one axis twice")
    return tuple(sorted(axes))
