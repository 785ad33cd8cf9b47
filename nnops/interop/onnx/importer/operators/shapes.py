"""Operators that read shapes, make tensors from them, or rearrange a tensor as a whole."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor, make_constant
from nnops.graph.spec import INT64, as_axes, as_axis
from nnops.interop.onnx.importer.evaluation import (
    Entry,
    Vector,
    entries,
    entry,
    is_known,
    is_natural,
    numbers,
)
from nnops.interop.onnx.importer.operators.common import at, larger, one_of, require, unreshaped
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.importer.tensors import dtype_of


@operator("Shape")
def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [K.cast(size, INT64) for size in K.shape(x)[start:end]]
    return K.stack(sizes) if sizes else make_constant(np.zeros(0, INT64))


@operator("Size")
def _size(x: Tensor) -> Tensor:
    return K.cast(math.prod(K.shape(x)), INT64)


@operator("Reshape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = entries(shape, "shape")
    # A zero stands for the input's own size.
    for axis, (size, own) in enumerate(zip(sizes, () if allowzero else K.shape(x), strict=False)):
        if is_known(size):
            sizes[axis] = size or own
        elif not is_natural(size):
            sizes[axis] = K.where(K.equal(size, 0), own, size)
    return K.reshape(unreshaped(x), _without_minus_one(sizes, x))


def _without_minus_one(sizes: list[Entry], x: Tensor) -> list[Entry]:
    """A -1 becomes a number if the open sizes cancel, as from `[B, T, 8]` to `[B, T, -1]`."""
    rest = [size for size in sizes if not is_known(size) or size != -1]
    if len(rest) != len(sizes) - 1:
        return sizes
    others = math.prod(size if is_known(size) else size.symbolic.item() for size in rest)
    quotient = math.prod(x.sizes) // others if others != 0 else 0
    terms = getattr(quotient, "terms", {})
    if list(terms) != [()] or quotient * others != math.prod(x.sizes):
        return sizes
    return [terms[()] if is_known(size) and size == -1 else size for size in sizes]


@operator("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    sizes, axis = K.shape(x), axis if axis == x.ndim else as_axis(axis, x.ndim)
    return K.reshape(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


@operator("Squeeze")
def _squeeze(x: Tensor, axes: Vector | None = None) -> Tensor:
    chosen = as_axes(numbers(axes, "axes"), x.ndim) if axes is not None else ()
    if not chosen:
        chosen = tuple(i for i, size in enumerate(x.shape) if size == 1)
        if opened := [size for size in K.shape(x) if not is_known(size)]:
            message = "a Squeeze without axes drops an open size of 1; import with input_shapes="
            (x,) = require(K.all(K.not_equal(K.stack(opened), 1)), message, [x])
    if any(x.shape[axis] != 1 for axis in chosen):
        return K.squeeze(x, chosen)
    return x[tuple(0 if axis in chosen else slice(None) for axis in range(x.ndim))]


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Vector) -> Tensor:
    return K.expand_dims(x, numbers(axes, "axes"))


@operator("Transpose")
def _transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return K.transpose(x, perm)


@operator("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    # PyTorch joins an empty vector to a tensor of any rank.
    return K.concatenate([x for x in parts if x.shape != (0,)] or parts, axis)


def pieces(x: Tensor, axis: int, lengths: Sequence[Entry]) -> list[Tensor]:
    ends = list(itertools.accumulate(lengths))
    if is_known(total := ends[-1]) and x.shape[axis] not in (None, total):
        raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {lengths}")
    return [
        at(x, axis, slice(end - length, end))
        if is_known(end)
        else K.take(x, K.arange(length) + (end - length), axis)
        for end, length in zip(ends, lengths, strict=True)
    ]


@operator("Split")
def _split(
    x: Tensor, split: Vector | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> list[Tensor]:
    axis, count = as_axis(axis, x.ndim), len(node.outputs)
    if not (lengths := [] if split is None else entries(split, "split")):
        size = K.shape(x)[axis]
        each = (size + count - 1) // count
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
    if len(lengths) != count or num_outputs not in (0, count):
        raise IncompatibleWeightsError(f"its {count} outputs are not as many as its pieces")
    if any(is_known(length) and length < 0 for length in lengths):
        raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {lengths}")
    return pieces(x, axis, lengths)


@operator("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    pairs = itertools.zip_longest(K.shape(x)[::-1], entries(shape, "shape")[::-1], fillvalue=1)
    return K.broadcast_to(x, [_broadcast_size(*pair) for pair in pairs][::-1])


def _broadcast_size(own: Entry, asked: Entry) -> Entry:
    if is_known(own):
        return own if is_known(asked) and asked == 1 else asked if own == 1 else own
    if is_known(asked):
        return own if asked == 1 else asked
    if own.symbolic.item() == asked.symbolic.item():
        return own
    # Adding two ranges gives the size that they broadcast to, with an identity.
    return K.shape(K.arange(own) + K.arange(asked))[0]


@operator("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    if len(counts := entries(repeats, "repeats")) != x.ndim:
        raise ShapeError(f"needs a count for each axis of shape {x.shape}, got {len(counts)}")
    return K.tile(x, counts)


@operator("ConstantOfShape")
def _constant_of_shape(shape: Tensor, value: Callable[[], np.ndarray] | None = None) -> Tensor:
    fill = value().reshape(()) if value else np.zeros((), np.float32)
    return K.broadcast_to(make_constant(fill), entries(shape, "shape"))


@operator("Range", widens=True)
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    one_of(stash_type, [1], "stash_type")
    first, last, step = (entry(x, "bound") for x in (start, limit, delta))
    if start.dtype.kind != "f" and is_known(step):
        return K.arange(first, last, step, start.dtype)
    if start.dtype.kind != "f":
        count = -((first - last) // step)
    elif all(map(is_known, (first, last, step))):
        count = math.ceil((last - first) / step)
    else:
        count = K.cast(K.ceil(K.reshape((limit - start) / delta, [])), INT64)
    return K.arange(larger(count, 0), dtype=start.dtype) * step + first


@operator("EyeLike")
def _eye_like(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = K.shape(x)
    return K.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = K.shape(x), blocksize
    depth = channels // (n * n)
    if one_of(mode, ("DCR", "CRD"), "mode") == "DCR":
        blocks = K.transpose(K.reshape(x, [batch, n, n, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = K.transpose(K.reshape(x, [batch, depth, n, n, height, width]), [0, 1, 4, 2, 5, 3])
    return K.reshape(blocks, [batch, depth, height * n, width * n])


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = K.shape(x), blocksize
    blocks = K.reshape(x, [batch, channels, height // n, n, width // n, n])
    is_depth_last = one_of(mode, ("DCR", "CRD"), "mode") == "DCR"
    blocks = K.transpose(blocks, [0, 3, 5, 1, 2, 4] if is_depth_last else [0, 1, 3, 5, 2, 4])
    return K.reshape(blocks, [batch, channels * n * n, height // n, width // n])
