"""Layers that give images another size, with the pixels of Keras's TensorFlow backend."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from nnops import backend as K
from nnops import ops
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.interop.keras.layers.base import Spatial, converts, expect_rank
from nnops.interop.keras.settings import Count, Sizes, conforms
from nnops.ops import NNOps

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"]

_CUBIC_STEPS = 1024  # TensorFlow looks the cubic up in a table, with so many entries to a pixel.


def _cubic(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return K.where(distance < 1, near, far)


def _lanczos(distance: Tensor, radius: int) -> Tensor:
    angle = K.maximum(distance, 1e-3) * math.pi
    return K.where(distance > 1e-3, radius * K.sin(angle) * K.sin(angle / radius) / angle**2, 1.0)


# The radius of each, and the weight of a pixel at a distance within that.
_KERNELS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, _cubic),
    "lanczos3": (3, functools.partial(_lanczos, radius=3)),
    "lanczos5": (5, functools.partial(_lanczos, radius=5)),
}


def _resampled(x: Tensor, axis: int, kept: Any, count: Any, method: str, antialias: bool) -> Tensor:
    """The middle `kept` pixels along `axis`, as `count` pixels."""
    start = (K.shape(x)[axis] - kept) // 2
    scale = K.cast(kept, "float32") / K.cast(count, "float32")
    centres = (K.arange(count, dtype="float32") + 0.5) * scale
    if method == "nearest":
        return K.take(x, K.minimum(K.cast(centres, "int32"), kept - 1) + start, axis)

    radius, kernel = _KERNELS[method]
    at = centres[:, None] - 0.5
    if method == "bicubic" and not antialias:
        at = K.round(at * _CUBIC_STEPS) / _CUBIC_STEPS
    widening = K.maximum(scale, 1.0) if antialias else 1.0
    reach = K.cast(K.ceil(radius * widening), "int32") if antialias else radius
    pixels = K.cast(K.floor(at), "int32") + (K.arange(2 * reach, dtype="int32") + 1 - reach)
    distances = abs(K.cast(pixels, "float32") - at) / widening
    weights = K.where(
        (distances < radius) & (pixels >= 0) & (pixels < kept), kernel(distances), 0.0
    )
    weights = K.expand_dims(weights / K.sum(weights, 1, True), range(2, x.ndim + 1 - axis))
    taps = K.take(x, K.clip(pixels, 0, kept - 1) + start, axis)
    return K.sum(taps * K.cast(weights, x.dtype), axis + 1)


def _with_aspect_of(x: Tensor, size: Sequence[Any]) -> list[Any]:
    """The largest height and width within `x` that have the proportions of `size`."""
    own = K.shape(x)[1:3]
    return [K.clip(own[1 - i] * size[i] // size[1 - i], 1, own[i]) for i in (0, 1)]


def _resized(
    x: Tensor, kept: Sequence[Any], size: Sequence[Any], method: str, antialias: bool = False
) -> Tensor:
    for axis, (part, count) in enumerate(zip(kept, size, strict=True), start=1):
        x = _resampled(x, axis, part, count, method, antialias)
    return x


def resize(
    images: Tensor,
    size: Sequence[Any],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """`keras.ops.image.resize`, and `tf.image.resize`."""
    expect_rank(images, 4)
    if not conforms(interpolation, Interpolation) or fill_mode != "constant":
        raise IncompatibleWeightsError(
            f"resizing by {interpolation!r} with fill_mode={fill_mode!r} is not supported"
        )
    x = K.moveaxis(images, 1, -1) if data_format == "channels_first" else images
    x = x if interpolation == "nearest" or x.dtype.kind == "f" else K.cast(x, "float32")
    size = [size[0], size[1]]
    if not all(isinstance(count, Tensor) or conforms(count, Count) for count in size):
        raise IncompatibleWeightsError(f"it needs a positive height and width, got {size}")
    if pad_to_aspect_ratio:
        x = _padded_to_aspect_of(x, size, fill_value)
    kept = _with_aspect_of(x, size) if crop_to_aspect_ratio else K.shape(x)[1:3]
    y = _resized(x, kept, size, interpolation, antialias)
    return K.moveaxis(y, -1, 1) if data_format == "channels_first" else y


def _padded_to_aspect_of(x: Tensor, size: Sequence[Any], fill: float) -> Tensor:
    own = K.shape(x)[1:3]
    for axis in 1, 2:
        wanted = own[2 - axis] * size[axis - 1] // size[2 - axis]
        lacking = (wanted - own[axis - 1]) // 2
        shape = list(K.shape(x))
        shape[axis] = max(lacking, 0) if isinstance(lacking, int) else K.maximum(lacking, 0)
        border = K.full(shape, fill, x.dtype)
        x = K.concatenate([border, x, border], axis)
    return x


@converts("UpSampling1D UpSampling2D")
class UpSampling(Spatial):
    size: Sizes = 2
    interpolation: Interpolation = "nearest"

    def make(self, x: Tensor) -> NNOps:
        factors, method = self.per_axis(self.size), self.interpolation
        if method in ("nearest", "bilinear"):
            return ops.Upsample(factors, method.removeprefix("bi"), name=self.site.name)
        return self.function(
            lambda x: resize(x, [K.shape(x)[1 + i] * n for i, n in enumerate(factors)], method)
        )


@converts("Resizing")
class Resizing(Spatial):
    height: Count
    width: Count
    interpolation: Interpolation = "bilinear"
    antialias: bool = False
    crop_to_aspect_ratio: bool = False
    pad_to_aspect_ratio: bool = False
    fill_mode: Literal["constant"] = "constant"
    fill_value: float = 0.0
    ignored = "bounding_box_format"

    def make(self, x: Tensor) -> NNOps:
        how = (self.height, self.width), self.interpolation, self.antialias
        crops, pads, fill = self.crop_to_aspect_ratio, self.pad_to_aspect_ratio, self.fill_value
        return self.function(lambda x: resize(x, *how, crops, pads, fill_value=fill))


@converts("CenterCrop")
class CenterCrop(Spatial):
    """An image that is too small is cropped to the proportions, and enlarged."""

    height: Count
    width: Count
    ignored = "bounding_box_format"

    def make(self, x: Tensor) -> NNOps:
        size = self.height, self.width

        def crop(x: Tensor) -> Tensor:
            fits = K.logical_and(K.shape(x)[1] >= size[0], K.shape(x)[2] >= size[1])
            parts = zip(size, _with_aspect_of(x, size), strict=True)
            return _resized(x, [K.where(fits, *pair) for pair in parts], size, "bilinear")

        return self.function(crop)
