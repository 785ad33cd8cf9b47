"""Ops that shrink or stretch the spatial axes of sequences and images."""

from nnops import backend as K
from nnops.backend import windows
from nnops.backend.windows import Sizes, per_axis
from nnops.errors import UnsupportedError
from nnops.graph import Tensor, geometry
from nnops.graph.compose import as_float
from nnops.module import NNOps, built_in, first_input, place
from nnops.validate import one_of, spatial_sizes

_MOST_CROPPED = -(2**31) + 1


@built_in()
class Pool(NNOps):
    """The `"max"` or `"avg"` of each window: `[B, *space, C] -> [B, *space', C]`, in 1-D or 2-D.

    `strides` defaults to `pool_size`. The padding of `pad="same"` counts in neither mode.
    """

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        pad: str = "valid",
        mode: str = "max",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.pool_size = spatial_sizes(pool_size, "pool_size")
        self.strides = None if strides is None else spatial_sizes(strides, "strides")
        self.pad = one_of(pad, windows.POOL_PADS, "pad")
        self.mode = one_of(mode, windows.POOL_MODES, "mode")

    def _apply(self, X: Tensor) -> Tensor:
        return K.pool(X, self.pool_size, self.strides, self.pad, self.mode)

    def _transpose(self) -> "Upsample":
        X = first_input(self)
        spans = per_axis(self.pool_size, X, "pool_size")
        strides = per_axis(self.strides or self.pool_size, X, "strides")
        missing = []
        for size, span, stride in zip(X.shape[1:-1], spans, strides, strict=True):
            size = geometry.transposed_size(1, span, stride, self.pad) if size is None else size
            missing.append(size - stride * geometry.window_count(size, span, stride, self.pad))
        return Upsample(strides, output_padding=missing)


@built_in()
class Upsample(NNOps):
    """Stretch each spatial axis `size` times: `[B, *space, C] -> [B, *(space * size), C]`.

    `"nearest"` repeats each cell; `"linear"` interpolates between cell centres. `output_padding`
    then adds that many zeros at the end of each axis, or drops cells if it is negative.
    """

    def __init__(
        self,
        size: Sizes = 2,
        mode: str = "nearest",
        output_padding: Sizes = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.size = spatial_sizes(size, "size")
        self.mode = one_of(mode, ("nearest", "linear"), "mode")
        self.output_padding = spatial_sizes(output_padding, "output_padding", _MOST_CROPPED)

    def _apply(self, X: Tensor) -> Tensor:
        stretch = K.repeat if self.mode == "nearest" else _interpolate
        for axis, factor in enumerate(per_axis(self.size, X, "size"), start=1):
            X = stretch(X, factor, axis)
        extras = per_axis(self.output_padding, X, "output_padding", _MOST_CROPPED)
        return windows.resize_ends(X, [(0, extra) for extra in extras])

    def _transpose(self) -> Pool:
        X = first_input(self)
        extras = per_axis(self.output_padding, X, "output_padding", _MOST_CROPPED)
        parts = [e / n for e, n in zip(extras, per_axis(self.size, X, "size"), strict=True)]
        if min(parts) * max(parts) < 0 or max(map(abs, parts)) >= 1:
            raise UnsupportedError(f"{place(self)} has no transpose for output_padding={extras}")
        return Pool(self.size, pad="same" if min(extras) < 0 else "valid", mode="avg")


def _interpolate(x: Tensor, factor: int, axis: int) -> Tensor:
    """Each new cell moves from its old one towards the nearer neighbour. Edges repeat."""
    x, count = as_float(x), K.shape(x)[axis]
    cells = K.arange(count * factor)
    own = cells // factor
    offset = (K.cast(cells % factor, x.dtype) + 0.5) / factor - 0.5
    nearer = K.clip(K.where(offset < 0, own - 1, own + 1), 0, count - 1)
    start, weight = K.take(x, own, axis), abs(offset)[(..., *[None] * (x.ndim - 1 - axis))]
    return start + (K.take(x, nearer, axis) - start) * weight
