"""Layers that standardise or rescale their input."""

from typing import Any, Literal

import numpy as np

from nnops import backend as K
from nnops import ops
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes, as_axis
from nnops.interop.keras.layers.base import OneOp, PartReader, Value, as_value, converts, named_if
from nnops.interop.keras.settings import Axes, Count, Numbers
from nnops.ops import NNOps


class _Standardizing(OneOp):
    axis: Axes = -1
    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    keeps_mask = takes_penalties = True

    def variables(self) -> list[str]:
        return named_if(gamma=self.scale, beta=self.center)

    def axes(self, x: Tensor) -> list[int]:
        return sorted(as_axes(self.axis, x.ndim))

    def along_axes(self, name: str, x: Tensor) -> np.ndarray | None:
        """A weight with the sizes of `axes`. Keras 2 may store it with ones for the others."""
        axes = self.axes(x)
        if name in self.arrays and len(self.arrays[name].shape) == x.ndim:
            spread = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            array = self.weight(name, *spread)
            return array.reshape([array.shape[axis] for axis in axes])
        return self.optional(name, *(x.shape[axis] for axis in axes))

    def options(self, x: Tensor) -> dict[str, Any]:
        inits = {f"{name}_init": self.along_axes(name, x) for name in ("gamma", "beta")}
        own = {"epsilon": self.epsilon, "name": self.site.name}
        return inits | own | self.regularizers("gamma", "beta")


@converts("BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization")
class BatchNormalization(_Standardizing):
    momentum: float = 0.99
    renorm: Literal[False] = False
    virtual_batch_size: None = None
    ignored = "synchronized fused renorm_clipping renorm_momentum"

    def variables(self) -> list[str]:
        return [*super().variables(), "moving_mean", "moving_variance"]

    def make(self, x: Tensor) -> NNOps:
        others = [axis for axis in range(x.ndim) if axis not in self.axes(x)]
        op = ops.BatchNorm(others, momentum=self.momentum, **self.options(x))
        op(x)
        for name in ("moving_mean", "moving_variance"):
            K.set_value(op.config[name], self.along_axes(name, x))
        return op

    def call(self, inputs: Value) -> Value:
        x, mask = self.floats(inputs), as_value(inputs).mask
        y = self.apply(x)
        if mask is None or mask.ndim != 2 or x.ndim != 3 or self.training is False:
            return Value(y, mask)
        # In training, padding stays out of the statistics.
        op = self.once("op", lambda: self.make(x))
        trained = K.where(mask[..., None], self.run(op, x, mask), op(x, training=False))
        return Value(trained if self.training else K.in_training(trained, y), mask)


@converts("LayerNormalization")
class LayerNormalization(_Standardizing):
    rms_scaling: Literal[False] = False

    def make(self, x: Tensor) -> NNOps:
        return ops.LayerNorm(self.axes(x), **self.options(x))


@converts("RMSNormalization")
class RMSNormalization(_Standardizing):
    epsilon: float = 1e-6
    keeps_mask = takes_penalties = False

    def variables(self) -> list[str]:
        return ["scale"]

    def make(self, x: Tensor) -> NNOps:
        gamma, name = self.along_axes("scale", x), self.site.name
        return ops.RMSNorm(self.axes(x), epsilon=self.epsilon, gamma_init=gamma, name=name)


@converts("GroupNormalization")
class GroupNormalization(_Standardizing):
    groups: Count | Literal[-1] = 32
    axis: int = -1

    def axes(self, x: Tensor) -> list[int]:
        return [x.ndim - 1]

    def make(self, x: Tensor) -> NNOps:
        groups = x.shape[-1] if self.groups == -1 else self.groups
        return ops.GroupNorm(groups, **self.options(x))

    def apply(self, x: Tensor) -> Tensor:
        if (axis := as_axis(self.axis, x.ndim)) == x.ndim - 1:
            return super().apply(x)
        return K.moveaxis(super().apply(K.moveaxis(x, axis, -1)), -1, axis)

    def call(self, inputs: Value) -> Value:
        if as_value(inputs).mask is not None and not self.is_keras3:
            raise IncompatibleWeightsError("it is given a mask, which Keras 2 lays along features")
        return super().call(inputs)


@converts("UnitNormalization")
class UnitNormalization(OneOp):
    axis: Axes | None = -1
    keeps_mask = True

    def make(self, x: Tensor) -> NNOps:
        axis, floor = self.axis, 1e-24 if self.is_keras3 else 1e-12
        return self.function(lambda x: K.l2_normalize(x, axis, floor))


class _Preprocessing(OneOp):
    def call(self, inputs: Value) -> Value:
        return Value(super().call(inputs).tensor, as_value(inputs).mask if self.is_keras3 else None)


@converts("Normalization")
class Normalization(_Preprocessing):
    axis: Axes | None = -1
    mean: Numbers | None = None
    variance: Numbers | None = None
    invert: bool = False

    def read(self, reader: PartReader) -> None:
        if (self.mean is None) != (self.variance is None):
            reader.refuse(self.site, "it has only one of mean and variance")

    def variables(self) -> list[str]:
        return ["mean", "variance", "count"] if self.mean is None else []

    def make(self, x: Tensor) -> NNOps:
        axes = sorted(as_axes([] if self.axis is None else self.axis, x.ndim))
        sizes = [x.shape[axis] for axis in axes]

        def statistic(name: str) -> np.ndarray:
            given = getattr(self, name)
            array = self.weight(name, *sizes) if given is None else np.array(given, self.site.dtype)
            kept = iter((1,) * (len(axes) - array.ndim) + array.shape)
            return array.reshape([next(kept) if axis in axes else 1 for axis in range(x.ndim)])

        mean, deviation = statistic("mean"), np.maximum(np.sqrt(statistic("variance")), 1e-7)
        if self.invert:
            return self.function(lambda x: x * deviation + mean)
        return self.function(lambda x: (x - mean) / deviation)


@converts("Rescaling")
class Rescaling(_Preprocessing):
    scale: Numbers
    offset: Numbers = 0.0

    def make(self, x: Tensor) -> NNOps:
        scale, offset = (np.array(given, self.site.dtype) for given in (self.scale, self.offset))
        return self.function(lambda x: x * scale + offset)
