"""Convolutions over sequences and images, with channels last."""

from typing import Any

import numpy as np

from nnops import backend as K
from nnops import validate
from nnops.backend.windows import CONV_PADS, Padding, Sizes, as_padding, pad_widths, per_axis
from nnops.errors import ArgumentError, ShapeError, UnsupportedError
from nnops.graph import Tensor, geometry
from nnops.module import (
    Activation,
    Init,
    NNOps,
    Regularizer,
    as_activation,
    built_in,
    check_init,
    first_input,
    place,
    regularize,
)
from nnops.ops.inputs import check_input, input_features
from nnops.ops.masked_windows import own_same_padding, stretched_mask, window_mask
from nnops.ops.masking import masked
from nnops.roles import Bias, ConvKernel


class _Convolution(NNOps):
    pad: Any

    def __init__(
        self,
        num_filters: int,
        filter_size: Sizes,
        strides: Sizes = 1,
        pad: Padding = "valid",
        dilation: Sizes = 1,
        activation: Activation = None,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        name: str | None = None,
        *,
        groups: int = 1,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.num_filters = validate.positive(num_filters, "num_filters")
        self.filter_size = validate.spatial_sizes(filter_size, "filter_size")
        self.strides = validate.spatial_sizes(strides, "strides")
        self.dilation = validate.spatial_sizes(dilation, "dilation")
        self.pad = as_padding(pad)
        self.groups = validate.positive(groups, "groups")
        if self.num_filters % self.groups:
            raise ArgumentError(f"groups={groups} must divide num_filters, got {num_filters}")
        self.W_init = check_init(W_init, "W_init")
        self.b_init = check_init(b_init, "b_init", optional=True)
        self.activation = as_activation(activation)

    def _per_axis(self, argument: str) -> tuple[int, ...]:
        return per_axis(getattr(self, argument), first_input(self), argument)

    def _create(self, channels: tuple[int, int]) -> None:
        shape = (*self._per_axis("filter_size"), *channels)
        self.config.create_params(self.W_init, shape, "W", roles=ConvKernel)
        if self.b_init is not None:
            self.config.create_params(self.b_init, (self.num_filters,), "b", roles=Bias)

    def _finish(self, y: Tensor, step_mask: Tensor | None) -> Tensor:
        y = y + self.b if "b" in self.config else y
        if step_mask is None:
            return self.activation(y)
        if isinstance(self.activation, NNOps):  # It may need the mask itself.
            return self.activation(y, step_mask=step_mask)
        return masked(self.activation(y), step_mask)

    def _tied(self, cls: type["_Convolution"], **options: Any) -> NNOps:
        windows = (self.filter_size, self.strides, self.pad, self.dilation)
        b_init = None if self.b_init is None else 0.0
        return cls(input_features(self), *windows, self.activation, self.W, b_init, **options)


@built_in(added={"groups": 1})
class Conv(_Convolution):
    """A 1-D or 2-D convolution: `[B, *space, in] -> [B, *new_space, num_filters]`.

    It computes `activation(K.conv(X, W) + b)`, which is a cross-correlation, as in Keras. The
    parameters are `W [*filter_size, in / groups, num_filters]` and `b [num_filters]`.

    Args:
        filter_size: The window: one size, or one for each spatial axis. `strides` and `dilation`
            are given in the same way.
        pad: `"valid"`, `"same"` or, in 1-D, `"causal"`. It may also give widths of zeros: one for
            all sides, or for each spatial axis a width or `(before, after)`. For a sequence, that
            is written `pad=[(2, 1)]`.
        groups: Split the channels and the filters into this many groups, and let each filter see
            only the channels of its group. `groups=in` is a depthwise convolution.
    """

    def _initialize(self) -> None:
        if (channels := input_features(self)) % self.groups:
            raise ShapeError.of_op(
                f"expects channels that groups={self.groups} divides, got shape {self.input_shape}"
            )
        self._create((channels // self.groups, self.num_filters))

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        check_input(X, self.W.ndim, self.W.shape[-2] * self.groups)
        options = (self.W, self.strides, self.pad, self.dilation, self.groups)
        if step_mask is None:
            return self._finish(K.conv(X, *options), None)
        span = geometry.dilated(self.W.shape[0], self._per_axis("dilation")[0])
        stride = self._per_axis("strides")[0]
        if self.pad == "same" and stride > 1:
            y = K.conv(own_same_padding([X], step_mask, span, stride)[0], *options)[:, :-1]
        else:
            y = K.conv(X, *options)
        pad = self.pad if isinstance(self.pad, str) else pad_widths(self.pad, X)[0]
        return self._finish(y, window_mask(step_mask, span, stride, pad))

    def _transpose(self) -> NNOps:
        if self.groups > 1 or not isinstance(self.pad, str):
            raise UnsupportedError(f"{place(self)} has no transpose with groups or pad widths")
        # Strides drop a remainder. Putting it back returns the size that this op was built for.
        extras = []
        axes = map(self._per_axis, ("filter_size", "strides", "dilation"))
        for size, window, stride, dilation in zip(self.input_shape[1:-1], *axes, strict=True):
            span = geometry.dilated(window, dilation)
            size = geometry.transposed_size(1, span, stride, self.pad) if size is None else size
            extras.append((size - (span if self.pad == "valid" else 1)) % stride)
        return self._tied(TransposeConv, output_padding=extras)


@built_in()
class TransposeConv(_Convolution):
    """A 1-D or 2-D transposed convolution: `[B, *space, in] -> [B, *new_space, num_filters]`.

    It computes `activation(K.conv_transpose(X, W) + b)`. The parameters are
    `W [*filter_size, num_filters, in]`, which is the layout of the `Conv` that it reverses, and
    `b [num_filters]`.

    Args:
        filter_size: The window: one size, or one for each spatial axis. `strides` and `dilation`
            are given in the same way.
        pad: `"valid"`, `"same"` or, in 1-D, `"causal"`.
        output_padding: A strided convolution maps several sizes to the same one. This picks among
            them, from 0 for the smallest up to `strides - 1`. With `None`, `n` cells become
            `n * stride`, and for `"valid"` as many more as the window is wider than the stride.
    """

    def __init__(
        self,
        num_filters: int,
        filter_size: Sizes,
        strides: Sizes = 1,
        pad: str = "valid",
        dilation: Sizes = 1,
        activation: Activation = None,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        name: str | None = None,
        *,
        output_padding: Sizes | None = None,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        windows = (filter_size, strides, validate.one_of(pad, CONV_PADS, "pad"), dilation)
        super().__init__(num_filters, *windows, activation, W_init, b_init, name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.output_padding = output_padding
        if output_padding is not None:
            self.output_padding = validate.spatial_sizes(output_padding, "output_padding", 0)
        if (np.ravel(self.output_padding or 0) >= np.ravel(self.strides)).any():
            raise ArgumentError(f"output_padding {output_padding} must be below strides {strides}")

    def _initialize(self) -> None:
        self._create((self.num_filters, input_features(self)))

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        check_input(X, self.W.ndim, self.W.shape[-1])
        y = K.conv_transpose(X, self.W, self.strides, self.pad, self.dilation, self.output_padding)
        if step_mask is not None:
            step_mask = stretched_mask(step_mask, self._per_axis("strides")[0], y)
        return self._finish(y, step_mask)

    def _transpose(self) -> NNOps:
        return self._tied(Conv)
