"""Ops that shrink or stretch the spatial axes of sequences and images."""

import math

from nnops import backend as K
from nnops.backend import windows
from nnops.backend.reductions import root
from nnops.backend.windows import Sizes, per_axis
from nnops.errors import ShapeError, UnsupportedError
from nnops.graph import Tensor, geometry
from nnops.graph.compose import as_float
from nnops.graph.primitives.masked import take_steps
from nnops.module import NNOps, built_in, first_input, place
from nnops.ops import masked_windows
from nnops.ops.masked_windows import along_steps
from nnops.ops.masking import masked
from nnops.validate import flag, one_of, spatial_sizes

_MOST_CROPPED = -(2**31) + 1


@built_in()
class Pool(NNOps):
    """The maximum or average of each window: `[B, *space, C] -> [B, *new_space, C]`, 1-D or 2-D.

    Args:
        pool_size: The window: one size, or one for each spatial axis.
        strides: `None` means `pool_size`, so that windows do not overlap.
        pad: `"valid"`, `"same"` or, in 1-D, `"causal"`.
        mode: `"max"` or `"avg"`. Padding and masked steps count in neither.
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
        self.pad = one_of(pad, windows.CONV_PADS, "pad")
        self.mode = one_of(mode, windows.POOL_MODES, "mode")

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        if step_mask is None and self.pad != "causal":
            return K.pool(X, self.pool_size, self.strides, self.pad, self.mode)
        if self.pad == "causal" and X.ndim != 3:
            raise ShapeError.of_op(
                f"expects [batch, steps, channels] for causal padding, got {X.shape}"
            )
        X, window = as_float(X), per_axis(self.pool_size, X, "pool_size")
        strides = per_axis(self.strides or self.pool_size, X, "strides")
        if step_mask is None:
            return masked_windows.causally_pooled(X, window[0], strides[0], self.mode, None)
        return masked(*masked_windows.pooled(X, step_mask, window, strides, self.pad, self.mode))

    def _transpose(self) -> "Upsample":
        X = first_input(self)
        spans = per_axis(self.pool_size, X, "pool_size")
        strides = per_axis(self.strides or self.pool_size, X, "strides")
        missing, pad = [], "valid" if self.pad == "valid" else "same"
        for size, span, stride in zip(X.shape[1:-1], spans, strides, strict=True):
            size = geometry.transposed_size(1, span, stride, pad) if size is None else size
            missing.append(size - stride * geometry.window_count(size, span, stride, pad))
        return Upsample(strides, output_padding=missing)


@built_in()
class GlobalPool(NNOps):
    """Reduce all the steps or pixels to one value for each channel: `[B, *space, C] -> [B, C]`.

    Masked steps are left out, and a row that has no real step gives zeros.

    Args:
        mode: `"mean"`, `"max"` or `"sum"`; `"last"` for a sequence's last real step; or `"stats"`
            for the means followed by the standard deviations, `[B, 2*C]`.
        keepdims: Keep the spatial axes, with size 1.
    """

    def __init__(self, mode: str = "mean", keepdims: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.mode = one_of(mode, ("mean", "max", "sum", "last", "stats"), "mode")
        self.keepdims = flag(keepdims, "keepdims")

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        if X.ndim < 3 or (self.mode == "last" and X.ndim > 3):
            wanted = "steps" if self.mode == "last" else "*space"
            raise ShapeError.of_op(f"expects [batch, {wanted}, channels], got shape {X.shape}")
        X, axes = as_float(X), tuple(range(1, X.ndim - 1))
        y = self._of_all(X, axes) if step_mask is None else self._of_real(X, axes, step_mask)
        return K.expand_dims(y, axes) if self.keepdims else y

    def _of_all(self, X: Tensor, axes: tuple[int, ...]) -> Tensor:
        if self.mode == "stats":
            return K.concatenate([K.mean(X, axes), K.std(X, axes)], axis=-1)
        return X[:, -1] if self.mode == "last" else getattr(K, self.mode)(X, axes)

    def _of_real(self, X: Tensor, axes: tuple[int, ...], mask: Tensor) -> Tensor:
        real, steps = along_steps(mask, X), K.sum(mask, 1, keepdims=True)
        if self.mode == "last":
            last = K.max(K.where(mask, K.arange(K.shape(X)[1]), 0), 1, keepdims=True)
            return take_steps(X, last)[:, 0]
        if self.mode == "max":
            return K.where(steps > 0, K.max(K.where(real, X, -math.inf), axes), 0)
        if self.mode == "sum":
            return K.sum(X, axes)
        wide = K.cast(X, "float32") if X.dtype == "float16" else X  # whose sums overflow
        count = K.cast(K.maximum(steps * math.prod(K.shape(X)[2:-1]), 1), wide.dtype)
        y = K.sum(wide, axes) / count
        if self.mode == "stats":
            squares = K.where(real, K.square(wide - K.expand_dims(y, axes)), 0)
            y = K.concatenate([y, root(K.sum(squares, axes) / count)], -1)
        return K.cast(y, X.dtype)


@built_in()
class Upsample(NNOps):
    """Stretch each spatial axis, in 1-D or 2-D: `[B, *space, C] -> [B, *(space * size), C]`.

    Args:
        size: The factor: one for all spatial axes, or one for each.
        mode: `"nearest"` repeats each cell, and `"linear"` interpolates between the cells' centres.
        output_padding: The number of zeros to add at the end of each axis. A negative number drops
            that many cells.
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

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        factors = per_axis(self.size, X, "size")
        for axis, factor in enumerate(factors, start=1):
            if self.mode == "nearest":
                X = K.repeat(X, factor, axis)
            else:
                X = _interpolate(X, factor, axis, step_mask if axis == 1 else None)
        extras = per_axis(self.output_padding, X, "output_padding", _MOST_CROPPED)
        y = windows.resize_ends(X, [(0, extra) for extra in extras])
        if step_mask is None:
            return y
        return masked(y, masked_windows.stretched_mask(step_mask, factors[0], y))

    def _transpose(self) -> Pool:
        X = first_input(self)
        extras = per_axis(self.output_padding, X, "output_padding", _MOST_CROPPED)
        parts = [e / n for e, n in zip(extras, per_axis(self.size, X, "size"), strict=True)]
        if min(parts) * max(parts) < 0 or max(map(abs, parts)) >= 1:
            raise UnsupportedError(f"{place(self)} has no transpose for output_padding={extras}")
        return Pool(self.size, pad="same" if min(extras) < 0 else "valid", mode="avg")


def _interpolate(x: Tensor, factor: int, axis: int, mask: Tensor | None) -> Tensor:
    """Each new cell moves from its old one towards the nearer neighbour. Edges repeat."""
    x, count = as_float(x), K.shape(x)[axis]
    cells = K.arange(count * factor)
    own = cells // factor
    offset = (K.cast(cells % factor, x.dtype) + 0.5) / factor - 0.5
    nearer = K.clip(K.where(offset < 0, own - 1, own + 1), 0, count - 1)
    start, weight = K.take(x, own, axis), abs(offset)[(..., *[None] * (x.ndim - 1 - axis))]
    end = K.take(x, nearer, axis)
    if mask is not None:  # A masked step is an edge too, and stays zero.
        both = K.take(mask, own, axis) & K.take(mask, nearer, axis)
        end = K.where(along_steps(both, x), end, start)
    return start + (end - start) * weight
