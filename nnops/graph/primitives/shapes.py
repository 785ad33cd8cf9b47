"""Primitives that read sizes, or make a tensor of given sizes.

Each `None` in a `shape` attribute is filled, in order, by one of the int64 scalars that end the
inputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.errors import DTypeError, ShapeError
from nnops.graph import sizes
from nnops.graph.build import apply, apply_sized, as_size, constant_value, fill_shape, make_constant
from nnops.graph.compose import shaped_like
from nnops.graph.primitives import elementwise
from nnops.graph.primitives.checks import (
    at_least,
    expect_axes,
    natural,
    naturals,
    one_of,
    optional,
    tuple_of,
)
from nnops.graph.registry import Signature, define
from nnops.graph.sizes import Dim, Size
from nnops.graph.spec import DTYPES, INT64, Spec, element_count
from nnops.graph.tensor import Tensor

Static = tuple[int | None, ...]
SHAPE = {"shape": tuple_of(optional(at_least(-1)))}


def _size(x: Tensor, *, axis: int) -> Spec:
    expect_axes(x, axis)
    return Spec((), INT64)


def _identify_size(node: Tensor) -> Tensor | None:
    size = node.inputs[0].sizes[node.attrs["axis"]]
    node.symbolic = np.array(size, object)
    return None if isinstance(size, Size) else make_constant(np.array(size, INT64))


define("size", _size, attrs={"axis": natural}, simplify=_identify_size)


def given_sizes(shape: Static, dims: Sequence[Tensor]) -> list[Dim]:
    if shape.count(None) != len(dims) or any(dim.spec != ((), INT64) for dim in dims):
        raise ShapeError(f"needs one int64 scalar for each unknown size of {shape}")
    # Only a constant's value shows in `.shape`.
    found = [as_size(dim) + (Size({}) if constant_value(dim) is None else 0) for dim in dims]
    return fill_shape(shape, found)


def _arange(count: Tensor) -> Spec:
    return Spec([sizes.maximum(given_sizes((None,), [count])[0], 0)], INT64)


# 0 .. count-1; empty for a negative count.
define("arange", _arange, rows=lambda node, count: Signature([()], [[0]]), first_size=0)


def _with_constant_sizes(node: Tensor) -> Tensor | None:
    """Move constant sizes from the inputs into the attribute."""
    source, *dims = node.inputs
    values = list(map(constant_value, dims))
    if all(value is None for value in values):
        return None
    dims = [dim if n is None else n.item() for dim, n in zip(dims, values, strict=True)]
    return apply_sized(node.primitive, source, fill_shape(node.attrs["shape"], dims), **node.attrs)


def _simpler(node: Tensor) -> Tensor | None:
    is_same = node.shape == node.inputs[0].shape and None not in node.attrs["shape"]
    return node.inputs[0] if is_same and None not in node.shape else _with_constant_sizes(node)


def _reshape(x: Tensor, *dims: Tensor, shape: Static) -> Spec:
    given = given_sizes(shape, dims)
    have, want = element_count(x.shape), element_count([n for n in shape if n != -1])
    fits = shape.count(-1) <= 1 and not (-1 in shape and want == 0)
    if fits and have is not None and want is not None:
        fits = have % want == 0 if -1 in shape else have == want
    if not fits:
        raise ShapeError(f"cannot turn shape {x.shape} into {shape}")

    def resolved(axis: int, size: Dim) -> Dim:
        if size != -1 and not (isinstance(size, Size) and size.from_data):
            return size
        # A Size, so that an empty `rest` is for the engine to report.
        total, rest = Size({}) + math.prod(x.sizes), math.prod(given[:axis] + given[axis + 1 :])
        if size == -1:
            return total // rest
        return sizes.derive("reshaped", size, total // sizes.maximum(rest, 1))  # it may prove -1

    return Spec([resolved(*pair) for pair in enumerate(given)], x.dtype)


def _simpler_reshape(node: Tensor) -> Tensor | None:
    """Also work out a -1, if every unknown axis of the source is carried over as it is."""
    source, *dims = node.inputs
    if -1 not in node.attrs["shape"] or any(constant_value(dim) is not None for dim in dims):
        return _simpler(node)
    left = dict(enumerate(source.shape))
    for dim in dims:
        if dim.primitive != "size" or dim.inputs[0] is not source or dim.attrs["axis"] not in left:
            return None
        del left[dim.attrs["axis"]]
    count = element_count(list(left.values()))
    fixed = -math.prod(n for n in node.attrs["shape"] if n is not None)
    if count is None or not fixed or count % fixed:
        return None
    shape = [count // fixed if n == -1 else n for n in node.attrs["shape"]]
    return apply_sized("reshape", source, fill_shape(shape, dims))


def _reshape_rows(node: Tensor, x: Tensor, *dims: Tensor, shape: Static) -> Signature:
    """Rows stay in one run only if the axes before them hold as many elements as they did."""
    before, after = (
        [math.prod(t.sizes[:i]) if sizes.counts_rows(n) else None for i, n in enumerate(t.sizes)]
        for t in (x, node)
    )
    shared = set(before) & set(after)
    before, after = ([n if n in shared else None for n in side] for side in (before, after))
    return Signature([before, *[()] * len(dims)], [after])


# One size may be -1.
define(
    "reshape",
    _reshape,
    attrs=SHAPE,
    rows=_reshape_rows,
    gradient=lambda back, x, *dims, shape: [shaped_like(back.dy, x)],
    simplify=_simpler_reshape,
    on_sizes=lambda x, *dims, shape: x.reshape([-1] * len(shape)),
    first_size=1,
)


def _broadcast_to(x: Tensor, *dims: Tensor, shape: Static) -> Spec:
    given = given_sizes(shape, dims)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = all(have in (1, None) or want in (have, None) for have, want in pairs)
    if not fits or x.ndim > len(shape) or -1 in shape:
        raise ShapeError(f"cannot broadcast shape {x.shape} to {shape}")
    return Spec(given, x.dtype)


define(
    "broadcast_to",
    _broadcast_to,
    attrs=SHAPE,
    rows=elementwise.rows,
    gradient=lambda back, x, *dims, shape: [back.dy],
    simplify=_simpler,
    first_size=1,
)


def _transpose(x: Tensor, *, axes: tuple[int, ...]) -> Spec:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"needs each axis of shape {x.shape} once, got {axes}")
    return Spec([x.sizes[axis] for axis in axes], x.dtype)


define(
    "transpose",
    _transpose,
    attrs={"axes": naturals},
    rows=lambda node, x, *, axes: Signature([range(x.ndim)], [axes]),
    gradient=lambda back, x, *, axes: [
        apply("transpose", back.dy, axes=tuple(map(axes.index, range(x.ndim))))
    ],
    simplify=lambda node: None if node.ndim else node.inputs[0],
)


def _random(key: Tensor, *dims: Tensor, shape: Static, distribution: str, dtype: str) -> Spec:
    given = given_sizes(shape, dims)
    if key.spec != ((2,), INT64) or DTYPES[dtype].kind != "f" or -1 in shape:
        raise DTypeError(f"draws floats from an int64 seed and counter, got {dtype} from {key!r}")
    return Spec(given, DTYPES[dtype])


def _random_rows(node: Tensor, key: Tensor, *dims: Tensor, **_: Any) -> Signature:
    return Signature([[None], *[()] * len(dims)], [range(node.ndim)])


# A pure function of an int64 [seed, counter]: uniform on [0, 1), or standard normal.
define(
    "random",
    _random,
    attrs={**SHAPE, "distribution": one_of("uniform", "normal"), "dtype": one_of(*DTYPES)},
    rows=_random_rows,
    simplify=_with_constant_sizes,
    first_size=1,
)
