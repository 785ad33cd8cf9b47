"""What a tensor's operators mean: conversion, dtype promotion, products and indexing."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nnops.errors import DTypeError, OutOfRangeError, ShapeError
from nnops.graph.build import apply, apply_sized, constant_value, make_constant
from nnops.graph.spec import BOOL, INT64, as_array, as_axis, as_dtype, floatx
from nnops.graph.tensor import Tensor
from nnops.validate import is_integer

_EVERYTHING = (None, None, None)
_BASIC = (slice, type(None), type(...))
_NEEDS_FLOATS = ("divide", "power", "matmul")
_TAKES_BOOLEANS = ("and", "or", "equal")


def holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_tensor, value))
    return isinstance(value, Tensor)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """A tensor as it is, a nested list of tensors stacked, and other data as a constant."""
    if isinstance(value, Tensor):
        return value if dtype is None else cast(value, dtype)
    if holds_tensor(value):
        rows = [row[None] for row in promote(*value)]
        return as_tensor(apply("concatenate", *rows, axis=0), dtype)
    if isinstance(value, getattr(sys.modules.get("tensorflow"), "Variable", ())):
        raise DTypeError("a tf.Variable would become a constant here; make one with K.variable")
    return make_constant(np.array(as_array(value, None if dtype is None else as_dtype(dtype))))


def cast(x: Any, dtype: Any) -> Tensor:
    """`x` in another dtype, where `None` is `floatX`. Floats become integers by truncation."""
    dtype = as_dtype(dtype)
    tensor = as_tensor(x, dtype) if dtype.kind == "f" and not holds_tensor(x) else as_tensor(x)
    return apply("cast", tensor, dtype=dtype.name)


def as_float(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else cast(tensor, floatx())


def promote(*values: Any, floats: bool = False) -> list[Tensor]:
    """Tensors of one dtype. Plain numbers and float data follow the tensors among them."""
    operands = [as_tensor(v) if holds_tensor(v) or _is_integer_array(v) else v for v in values]
    strong = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    weak = [as_tensor(operand) for operand in operands if not isinstance(operand, Tensor)]
    if float_types := [dtype for dtype in strong if dtype.kind == "f"]:
        dtype = np.result_type(*float_types)
    elif floats or any(tensor.dtype.kind == "f" for tensor in weak):
        dtype = floatx()
    else:
        dtype = np.result_type(*strong, BOOL)
        if not all(_fits(tensor.attrs["value"], dtype) for tensor in weak):
            dtype = np.result_type(dtype, *(tensor.dtype for tensor in weak))
    return [as_tensor(operand, dtype) for operand in operands]


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "iu"


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    return array.dtype == BOOL or (dtype != BOOL and np.array_equal(array.astype(dtype), array))


def unary(primitive: str, x: Any) -> Tensor:
    return apply(primitive, as_tensor(x))


def binary(primitive: str, a: Any, b: Any) -> Tensor:
    operands = promote(a, b, floats=primitive in _NEEDS_FLOATS)
    if operands[0].dtype == BOOL and primitive not in _TAKES_BOOLEANS:
        operands = [cast(operand, INT64) for operand in operands]
    return apply(primitive, *operands)


def power(x: Any, exponent: Any) -> Tensor:
    """`x ** exponent`, in floats, unless `x` holds integers and the exponent is a positive int."""
    if not isinstance(exponent, int | float | np.integer):
        return binary("power", x, exponent)
    base = as_tensor(x) if is_integer(exponent) else as_float(x)
    if exponent in (1, 2, 3, 4):  # Products are faster, and their gradient is right at zero.
        result = base
        for _ in range(int(exponent) - 1):
            result = result * base
        return result
    if base.dtype.kind != "f" and exponent > 0:
        half = power(base * base, exponent // 2)
        return half * base if exponent % 2 else half
    return binary("power", base, exponent)


def matmul(a: Any, b: Any) -> Tensor:
    """NumPy's `matmul`, in floats: `[..., n, k]` times `[..., k, m]` gives `[..., n, m]`.

    Leading axes broadcast. A vector is a row on the left and a column on the right.
    """
    left, right = promote(a, b, floats=True)
    product = apply(
        "matmul",
        left[None] if left.ndim == 1 else left,
        right[:, None] if right.ndim == 1 else right,
    )
    if left.ndim == 1:
        product = product[..., 0, :]
    return product[..., 0] if right.ndim == 1 else product


def transpose(x: Any, axes: Iterable[int] | None = None) -> Tensor:
    """`x` with its axes in the given order; reversed by default."""
    tensor = as_tensor(x)
    listed = reversed(range(tensor.ndim)) if axes is None else axes
    order = tuple(as_axis(axis, tensor.ndim) for axis in listed)
    return tensor if order == tuple(range(tensor.ndim)) else apply("transpose", tensor, axes=order)


def size(x: Tensor, axis: int) -> Any:
    """The size of an axis: an `int` if it is known, else an int64 scalar tensor."""
    axis = as_axis(axis, x.ndim)
    return apply("size", x, axis=axis) if x.shape[axis] is None else x.shape[axis]


def sizes_of(x: Tensor) -> list[int | Tensor]:
    return [size(x, axis) for axis in range(x.ndim)]


def reshaped(x: Tensor, sizes: Sequence[int | Tensor]) -> Tensor:
    return apply_sized("reshape", x, sizes)


def shaped_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the sizes of `like`, their identities included."""
    is_same = x.sizes == like.sizes and x.shape == like.shape
    return x if is_same else reshaped(x, sizes_of(like))


def zeros(sizes: Sequence[int | Tensor], dtype: Any) -> Tensor:
    return apply_sized("broadcast_to", as_tensor(0, dtype), sizes)


def arange(count: int | Tensor) -> Tensor:
    return apply("arange", as_tensor(count, INT64))


def wrap_negative(indices: Any, length: Any) -> Tensor:
    """Indices counted from the end, as indices counted from the start."""
    positions = as_tensor(indices, INT64 if isinstance(indices, list) and not indices else None)
    if positions.dtype.kind not in "iu":
        remedy = "mask with K.where" if positions.dtype == BOOL else "convert them with K.cast"
        raise DTypeError(f"indices must be integers, got {positions.dtype}; {remedy}")
    if (values := constant_value(positions)) is not None and (values >= 0).all():
        return cast(positions, INT64)
    positions = cast(positions, INT64)
    return apply("where", positions < 0, positions + length, positions)


def getitem(x: Tensor, index: Any) -> Tensor:
    """NumPy's indexing, with at most one axis indexed by an array."""
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    missing = x.ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"the index {index!r} does not fit shape {x.shape}")
    _check_array_index(entries, missing)
    at = dots[0] if dots else len(entries)
    entries[at : at + 1] = [slice(None)] * missing

    basic: list[Any] = []
    gathered: list[tuple[int, Tensor]] = []
    for entry in entries:
        if entry is None or is_integer(entry):
            basic.append(entry if entry is None else int(entry))
            continue
        bounds = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else None
        if bounds is not None and is_integer(entry.step) and not entry.step:
            raise ShapeError("a slice's step cannot be zero")
        if bounds is not None and all(bound is None or is_integer(bound) for bound in bounds):
            basic.append(tuple(bound if bound is None else int(bound) for bound in bounds))
            continue
        length = size(x, len(basic) - basic.count(None))
        positions = wrap_negative(entry, length) if bounds is None else _span(entry, length)
        gathered.append((sum(not isinstance(done, int) for done in basic), positions))
        basic.append(_EVERYTHING)

    if any(entry != _EVERYTHING for entry in basic):
        x = apply("index", x, entries=tuple(basic))
    for axis, positions in reversed(gathered):
        x = apply("take", x, positions, axis=axis)
    return x


def _check_array_index(entries: list[Any], dotted: int) -> None:
    # NumPy pairs such indices up, or moves their axis to the front. Refuse rather than differ.
    # Even a `...` parts them when it stands for no axis, which `dotted` counts.
    advanced = [i for i, e in enumerate(entries) if not isinstance(e, _BASIC)]
    arrays = [i for i in advanced if not is_integer(entries[i]) and as_tensor(entries[i]).ndim]
    before = entries[: arrays[0]] if arrays else []
    is_first = not any(e is None or isinstance(e, slice) or (e is ... and dotted) for e in before)
    if len(arrays) > 1 or (not is_first and advanced[-1] - advanced[0] >= len(advanced)):
        raise ShapeError("index one axis with an array at a time, or use K.take_along_axis")


def _span(entry: slice, length: Any) -> Tensor:
    """The positions that a slice with symbolic bounds selects."""
    step = 1 if entry.step is None else entry.step
    if not is_integer(step) or step < 1:
        raise ShapeError(f"a slice with symbolic bounds needs a positive whole step, got {step!r}")

    def bound(value: Any, default: Any) -> Tensor:
        if value is None:
            return as_tensor(default, INT64)
        return binary("minimum", binary("maximum", wrap_negative(value, length), 0), length)

    start, stop = bound(entry.start, 0), bound(entry.stop, length)
    return apply("arange", (stop - start + (step - 1)) // step) * step + start


def checked(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """The integers `x`. Computing them raises a `ShapeError` unless all of `holds` is true."""
    return apply("checked", x, holds, message=message)
