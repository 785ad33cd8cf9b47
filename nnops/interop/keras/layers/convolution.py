"""Convolution and pooling."""

from typing import Any, Literal

import numpy as np

from nnops import backend as K
from nnops import ops
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, geometry
from nnops.interop.keras.layers.base import (
    PartReader,
    Spatial,
    Value,
    as_value,
    converts,
    expect_rank,
    named_if,
)
from nnops.interop.keras.settings import Activation, Count, Sizes, Width
from nnops.ops import NNOps

_THEANO = "Theano's, whose windows lie otherwise than TensorFlow's"


class _Convolution(Spatial):
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Literal["valid", "same", "causal"] = "valid"
    dilation_rate: Sizes = 1
    activation: Activation = K.linear
    use_bias: bool = True
    ignored = "rank"
    takes_penalties = True

    def read(self, reader: PartReader) -> None:
        is_odd = all(np.ravel(self.kernel_size) % 2) and all(np.ravel(self.strides) == 1)
        is_alike = isinstance(self, Conv) and (self.padding != "same" or is_odd)
        if self.site.source.is_theano and not is_alike:
            reader.refuse(self.site, f"it is {_THEANO}")

    def variables(self) -> list[str]:
        return named_if(kernel=True, bias=self.use_bias)

    def windows(self) -> tuple[Any, ...]:
        size, strides, dilation = map(
            self.per_axis, (self.kernel_size, self.strides, self.dilation_rate)
        )
        return size, strides, self.padding, dilation

    def kernel(self, name: str, *channels: int | None) -> np.ndarray:
        kernel = self.weight(name, *self.per_axis(self.kernel_size), *channels)
        # Theano convolves, where the other backends correlate.
        return np.flip(kernel, tuple(range(self.rank))) if self.site.source.is_theano else kernel

    def finished(self, cls: Any, filters: int, W: np.ndarray, **options: Any) -> NNOps:
        b = self.optional("bias", filters)
        return cls(filters, *self.windows(), self.activation, W, b, self.site.name, **options)


@converts("Conv1D Conv2D")
class Conv(_Convolution):
    filters: Count
    groups: Count = 1

    def make(self, x: Tensor) -> NNOps:
        W = self.kernel("kernel", None, self.filters)
        return self.finished(ops.Conv, self.filters, W, groups=self.groups, **self.regularizers())


@converts("Conv1DTranspose Conv2DTranspose")
class ConvTranspose(_Convolution):
    filters: Count
    padding: Literal["valid", "same"] = "valid"
    output_padding: Width | list[Width] | None = None
    groups: Literal[1] = 1

    def make(self, x: Tensor) -> NNOps:
        extras = None if self.output_padding is None else self.per_axis(self.output_padding)
        if extras is not None and self.padding == "same":  # Keras then counts from an odd window.
            size, _, _, dilation = self.windows()
            spans = map(geometry.dilated, size, dilation)
            extras = [extra + span % 2 - 1 for extra, span in zip(extras, spans, strict=True)]
        W, options = self.kernel("kernel", self.filters, x.shape[-1]), self.regularizers()
        return self.finished(ops.TransposeConv, self.filters, W, output_padding=extras, **options)


@converts("DepthwiseConv1D DepthwiseConv2D")
class DepthwiseConv(_Convolution):
    depth_multiplier: Count = 1
    groups: Literal[1] = 1
    filters: Count | None = None

    def variables(self) -> list[str]:
        return named_if(depthwise_kernel=True, bias=self.use_bias)

    def grouped(self, x: Tensor) -> tuple[np.ndarray, int]:
        """The kernel of a convolution with a group for each channel, and the number of those."""
        W = self.kernel("depthwise_kernel", x.shape[-1], self.depth_multiplier)
        return W.reshape(*W.shape[:-2], 1, -1), W.shape[-2]

    def make(self, x: Tensor) -> NNOps:
        (W, groups), penalties = self.grouped(x), self.regularizers("depthwise")
        return self.finished(ops.Conv, W.shape[-1], W, groups=groups, **penalties)


@converts("SeparableConv1D SeparableConv2D")
class SeparableConv(DepthwiseConv):
    filters: Count

    def variables(self) -> list[str]:
        return named_if(depthwise_kernel=True, pointwise_kernel=True, bias=self.use_bias)

    def make(self, x: Tensor) -> NNOps:
        (D, groups), penalty = self.grouped(x), self.site.penalties.get("depthwise")
        P = self.weight("pointwise_kernel", *[1] * self.rank, D.shape[-1], self.filters)
        size, strides, pad, dilation = self.windows()
        own: dict[str, Any] = {"name": "depthwise", "groups": groups, "W_regularizer": penalty}
        depthwise = ops.Conv(D.shape[-1], size, strides, pad, dilation, None, D, None, **own)
        own = {"name": "pointwise", "activation": self.activation, **self.regularizers("pointwise")}
        b = self.optional("bias", self.filters)
        pair = [depthwise, ops.Conv(self.filters, 1, W_init=P, b_init=b, **own)]
        return ops.Sequence(pair, name=self.site.name)


@converts("MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D")
class Pooling(Spatial):
    pool_size: Sizes = 2
    strides: Sizes | None = None
    padding: Literal["valid", "same"] = "valid"

    def read(self, reader: PartReader) -> None:
        if self.site.source.is_theano and self.padding == "same":
            reader.refuse(self.site, f'its padding="same" is {_THEANO}')

    def make(self, x: Tensor) -> NNOps:
        size, strides = map(self.per_axis, (self.pool_size, self.strides or self.pool_size))
        mode = "max" if "Max" in self.site.kind else "avg"
        return ops.Pool(size, strides, self.padding, mode, self.site.name)


@converts("GlobalMaxPooling1D GlobalMaxPooling2D GlobalAveragePooling1D GlobalAveragePooling2D")
class GlobalPooling(Spatial):
    keepdims: bool = False

    def make(self, x: Tensor) -> NNOps:
        return ops.GlobalPool("max" if "Max" in self.site.kind else "mean", name=self.site.name)

    def call(self, inputs: Value) -> Value:
        x, mask = self.floats(inputs), as_value(inputs).mask
        expect_rank(x, self.rank + 2)
        first = 2 if self.data_format == "channels_first" else 1  # of the spatial axes
        x = K.moveaxis(x, 1, -1) if first == 2 else x
        # Of the four, only this one looks at a mask.
        is_masked = mask is not None and self.site.kind == "GlobalAveragePooling1D"
        if is_masked and mask is not None and mask.ndim != 2:
            raise IncompatibleWeightsError(f"it takes a mask of 2 axes, not of shape {mask.shape}")
        y = self.run(self.once("op", lambda: self.make(x)), x, mask if is_masked else None)
        return Value(K.expand_dims(y, range(first, first + self.rank)) if self.keepdims else y)
