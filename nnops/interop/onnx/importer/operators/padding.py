"""Padding, by widths that may be negative, or known only when the model runs."""

from collections.abc import Sequence

from nnops import backend as K
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes
from nnops.interop.onnx.importer.evaluation import (
    Entry,
    Vector,
    entries,
    entry,
    is_known,
    numbers,
)
from nnops.interop.onnx.importer.operators.common import along, at, larger, one_of, smaller
from nnops.interop.onnx.importer.table import operator

Widths = Sequence[tuple[Entry, Entry]]


@operator("Pad")
def _pad(
    x: Tensor,
    pads: Vector,
    value: Vector | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    one_of(mode, ("constant", "edge", "reflect", "wrap"), "mode")
    chosen = list(range(x.ndim)) if axes is None else numbers(axes, "axes")
    if len(given := entries(pads, "pads")) != 2 * len(as_axes(chosen, x.ndim)):
        raise ShapeError(f"needs two widths for each of {len(chosen)} axes, got {len(given)}")
    widths: list[tuple[Entry, Entry]] = [(0, 0)] * x.ndim
    for i, axis in enumerate(chosen):
        widths[axis] = given[i], given[len(chosen) + i]
    is_empty = value is None or (isinstance(value, Tensor) and value.shape == (0,))
    return padded(x, widths, 0 if is_empty or value is None else entry(value, "value"), mode)


def padded(x: Tensor, widths: Widths, fill: Entry = 0, mode: str = "constant") -> Tensor:
    """What is negative is cut off first."""
    if mode != "constant" or not all(is_known(n) for pair in widths for n in pair):
        for axis, (before, after) in enumerate(widths):
            if not (is_known(before) and is_known(after) and before == after == 0):
                x = _extended(x, axis, before, after, fill, mode)
        return x
    for axis, (before, after) in enumerate(widths):
        x = at(x, axis, slice(max(-before, 0) or None, min(after, 0) or None))
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not any(map(any, added)):
        return x
    if is_known(fill) and fill == 0:
        return K.pad(x, added)
    inner = [size if any(pair) else 1 for size, pair in zip(K.shape(x), added, strict=True)]
    return K.where(K.pad(K.ones(inner, "bool"), added), K.pad(x, added), K.cast(fill, x.dtype))


def _extended(x: Tensor, axis: int, before: Entry, after: Entry, fill: Entry, mode: str) -> Tensor:
    whole = K.shape(x)[axis]
    first, size = larger(-before, 0), whole + smaller(before, 0) + smaller(after, 0)
    is_fixed = all(map(is_known, (before, after, size)))
    # Slices are quicker than a look-up, but a border wider than the axis needs several turns.
    if mode == "reflect" and is_fixed and 0 <= min(before, after) <= max(before, after) < size:
        ends = at(x, axis, slice(before, 0, -1)), at(x, axis, slice(-2, -2 - after, -1))
        return K.concatenate([ends[0], x, ends[1]], axis)
    positions = K.arange(whole + before + after) - larger(before, 0)
    if mode == "constant":  # The fill is one more element, at the end.
        is_inside = (positions >= 0) & (positions < size)
        x = K.pad(x, [(0, int(i == axis)) for i in range(x.ndim)])
        y = K.take(x, K.where(is_inside, positions + first, whole), axis)
        return K.where(along(is_inside, axis, x.ndim), y, K.cast(fill, x.dtype))
    if mode == "reflect":
        positions = positions % (period := larger(2 * size - 2, 1))
        positions = K.minimum(positions, period - positions)
    positions = positions % size if mode == "wrap" else K.clip(positions, 0, size - 1)
    return K.take(x, positions + first, axis)
