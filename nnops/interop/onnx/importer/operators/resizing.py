"""Resizing, one axis at a time. Coordinates are float32, as they are in ONNX Runtime."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes, as_axis
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import Entry, Vector, entries, is_known, number
from nnops.interop.onnx.importer.operators.common import along, larger, one_of, smaller
from nnops.interop.onnx.importer.table import operator


def _float(value: Entry) -> Entry:
    return np.float32(value) if is_known(value) else K.cast(value, "float32")


def _whole(value: Entry) -> Entry:
    return int(value) if is_known(value) else K.cast(value, "int64")


@dataclass(frozen=True)
class _Axis:
    index: int
    size: Entry
    count: Entry  # the size that it gets
    scale: Entry
    start: Entry  # of the region of interest, from 0 to 1
    end: Entry

    def cropped(self, y: Tensor) -> Tensor:
        extent, gaps = _float(self.size - 1), _float(larger(self.count - 1, 1))
        spread = self.start * extent + y * (self.end - self.start) * extent / gaps
        return K.where(self.count > 1, spread, _float(0.5 * (self.start + self.end) * extent))

    def centred(self, y: Tensor) -> Tensor:
        size = _float(self.size)
        offset = size / 2 * (1 - _float(self.count) / (self.scale * size))
        return (y + 0.5) / self.scale + offset - 0.5


# Where in the input each position `y` of the output lies.
_COORDINATES: dict[str, Callable[[_Axis, Tensor], Tensor]] = {
    "half_pixel": lambda a, y: (y + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": _Axis.centred,
    "pytorch_half_pixel": lambda a, y: K.where(a.count > 1, (y + 0.5) / a.scale - 0.5, 0),
    "align_corners": lambda a, y: y * _float(a.size - 1) / _float(larger(a.count - 1, 1)),
    "asymmetric": lambda a, y: y / a.scale,
    "tf_half_pixel_for_nn": lambda a, y: (y + 0.5) / a.scale,
    "tf_crop_and_resize": _Axis.cropped,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: K.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: K.floor(at + 0.5),
    "floor": K.floor,
    "ceil": K.ceil,
}


@operator("Resize", "Upsample")
def _resize_by_scales(x: Tensor, scales: Vector, mode: str = "nearest") -> Tensor:
    """Before opset 11, the nearest cell lies below when enlarging, and above when shrinking."""
    mode = "linear" if mode == "bilinear" else one_of(mode, ("nearest", "linear"), "mode")
    for axis in _axes(x, range(x.ndim), None, scales, None, "stretch"):
        at = _COORDINATES["asymmetric"](axis, K.arange(axis.count, dtype="float32"))
        if mode == "nearest":
            x = _picked(x, axis, K.where(axis.scale < 1, K.ceil(at), K.floor(at)))
        else:
            x = _interpolated(x, axis, at, _triangle, 1)
    return x


@operator("Resize", since=11, widens=True)
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    how = one_of(coordinate_transformation_mode, _COORDINATES, "coordinate_transformation_mode")
    rounding = _ROUNDINGS[one_of(nearest_mode, _ROUNDINGS, "nearest_mode")]
    is_cubic = one_of(mode, ("nearest", "linear", "cubic"), "mode") == "cubic"
    shape = functools.partial(_cubic, a=cubic_coeff_a) if is_cubic else _triangle
    roi = roi if how == "tf_crop_and_resize" else None
    for axis in _axes(x, axes or range(x.ndim), roi, scales, sizes, keep_aspect_ratio_policy):
        at = _COORDINATES[how](axis, K.arange(axis.count, dtype="float32"))
        if mode == "nearest":
            x = _picked(x, axis, rounding(at))
        else:
            narrowing = min(float(number([axis.scale], "scale")), 1) if antialias else 1
            is_normalized = bool(exclude_outside or antialias)
            options = 1 + is_cubic, narrowing, is_normalized, bool(exclude_outside)
            x = _interpolated(x, axis, at, shape, *options)
        if how == "tf_crop_and_resize":
            is_outside = along((at < 0) | (at > _float(axis.size - 1)), axis.index, x.ndim)
            x = K.where(is_outside, K.cast(extrapolation_value, x.dtype), x)
    return x


def _axes(
    x: Tensor,
    chosen: Sequence[int],
    roi: Vector | None,
    scales: Vector | None,
    sizes: Vector | None,
    policy: str,
) -> list[_Axis]:
    """The axes that may change."""
    rank = len(as_axes(chosen, x.ndim))
    factors, counts, region = (
        [] if given is None else entries(given, "scales, sizes and roi")
        for given in (scales, sizes, roi)
    )
    if sorted(map(len, (factors, counts))) != [0, rank] or len(region) not in (0, 2 * rank):
        raise ShapeError(f"needs either a scale or a size for each of {rank} axes")
    own = [K.shape(x)[axis] for axis in chosen]
    if counts:
        factors, counts = _fitted(own, counts, policy)
    else:
        counts = list(map(_scaled, own, factors))
    if any(is_known(factor) and not 0 < factor < math.inf for factor in factors):
        raise IncompatibleWeightsError(f"its scales must be positive, got {factors}")
    region = list(map(_float, region or [0] * rank + [1] * rank))
    found = [
        _Axis(as_axis(axis, x.ndim), own[i], counts[i], _float(factors[i]), *region[i::rank])
        for i, axis in enumerate(chosen)
    ]

    def is_kept(axis: _Axis) -> bool:
        facts = axis.scale, axis.start, axis.end
        return all(map(is_known, facts)) and facts == (1, 0, 1)

    return [axis for axis in found if not is_kept(axis)]


def _scaled(size: Entry, factor: Entry) -> Entry:
    if is_known(factor) and float(factor).is_integer():
        return size * int(factor)
    return _whole(_float(size) * _float(factor))


def _fitted(own: list[Entry], counts: list[Entry], policy: str) -> tuple[list[Entry], list[Entry]]:
    """The scales and sizes, for the sizes that were asked for."""

    def ratio(count: Entry, size: Entry) -> Entry:
        are_open = not is_known(count) and not is_known(size)
        is_same = are_open and count.symbolic.item() == size.symbolic.item()
        return 1 if is_same else _float(count) / _float(size)

    factors = list(map(ratio, counts, own))
    if one_of(policy, ("stretch", "not_larger", "not_smaller"), "its policy") == "stretch":
        return factors, counts
    factor = functools.reduce(smaller if policy == "not_larger" else larger, factors)
    return [factor] * len(own), [_whole(_float(size) * factor + 0.5) for size in own]


def _picked(x: Tensor, axis: _Axis, cells: Tensor) -> Tensor:
    """Past either end, the cell at that end."""
    return K.take(x, K.clip(K.cast(cells, "int64"), 0, axis.size - 1), axis.index)


def _triangle(distance: Tensor) -> Tensor:
    return K.maximum(1 - distance, 0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, in factors, which keep the digits near its zeros."""
    near = (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return K.where(distance <= 1, near, K.where(distance < 2, far, 0))


def _interpolated(
    x: Tensor,
    axis: _Axis,
    at: Tensor,
    shape: Callable[[Tensor], Tensor],
    radius: int,
    narrowing: float = 1,
    is_normalized: bool = False,
    excludes_outside: bool = False,
) -> Tensor:
    """The cells around `at`, weighted by the `shape` of their distance times `narrowing`."""
    if x.dtype.kind != "f":
        raise IncompatibleWeightsError(f"it interpolates {x.dtype}, which runtimes round unalike")
    reach = math.ceil(radius / narrowing)
    limits.check(2 * reach, limits.MAX_TAPS, "a resize blends {} cells")
    cells = [K.floor(at) + offset for offset in range(1 - reach, reach + 1)]
    weights = [shape(abs(cell - at) * narrowing) for cell in cells]
    if excludes_outside:
        inside = [(cell >= 0) & (cell < _float(axis.size)) for cell in cells]
        weights = list(map(K.where, inside, weights, [0] * len(cells)))
    if is_normalized:
        total = functools.reduce(K.add, weights)
        weights = [weight / K.where(K.equal(total, 0), 1, total) for weight in weights]
    terms = [
        _picked(x, axis, cell) * along(K.cast(weight, x.dtype), axis.index, x.ndim)
        for cell, weight in zip(cells, weights, strict=True)
    ]
    return functools.reduce(K.add, terms)
