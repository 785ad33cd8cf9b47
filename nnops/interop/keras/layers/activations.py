"""The activation layers."""

from nnops import backend as K
from nnops.graph import Tensor
from nnops.graph.spec import as_axes
from nnops.interop.keras.layers import functions
from nnops.interop.keras.layers.base import OneOp, Value, as_value, converts
from nnops.interop.keras.settings import Activation, Axes
from nnops.ops import NNOps, PReLU

FAR_BELOW = -1e9  # the score that Keras gives to what is masked


class Function(OneOp):
    """A layer without weights, which may also be another layer's activation."""

    keeps_mask = True

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def make(self, x: Tensor) -> NNOps:
        return self.function(self.compute)


@converts("Activation")
class NamedActivation(Function):
    activation: Activation

    def compute(self, x: Tensor) -> Tensor:
        return self.activation(x)

    def make(self, x: Tensor) -> NNOps:
        return self.function(self.activation)


@converts("ReLU")
class ReLU(Function):
    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0

    def compute(self, x: Tensor) -> Tensor:
        return functions.relu(x, self.negative_slope, self.max_value, self.threshold)


@converts("LeakyReLU")
class LeakyReLU(Function):
    negative_slope: float = 0.3
    alpha: float | None = None  # its name in Keras 2

    def compute(self, x: Tensor) -> Tensor:
        return K.leaky_relu(x, self.negative_slope if self.alpha is None else self.alpha)


@converts("ELU")
class ELU(Function):
    alpha: float = 1.0

    def compute(self, x: Tensor) -> Tensor:
        return K.elu(x, self.alpha)


@converts("ThresholdedReLU")
class ThresholdedReLU(Function):
    theta: float = 1.0

    def compute(self, x: Tensor) -> Tensor:
        return K.where(x > self.theta, x, 0.0)


@converts("Softmax")
class Softmax(Function):
    axis: Axes = -1
    robust_masking: bool = False

    def compute(self, x: Tensor) -> Tensor:
        return functions.softmax(x, self.axis)

    def call(self, inputs: Value) -> Value:
        inputs = as_value(inputs)
        if (mask := inputs.mask) is None:
            return super().call(inputs)
        scores = hide(self.floats(inputs), mask, self.is_keras3 or self.robust_masking)
        y = self.apply(scores)
        return Value(K.where(mask, y, 0.0) if self.since(3, 10) else y, mask)


@converts("PReLU")
class ParametricReLU(OneOp):
    shared_axes: Axes | None = None
    keeps_mask = True

    def variables(self) -> list[str]:
        return ["alpha"]

    def make(self, x: Tensor) -> NNOps:
        shared = as_axes(self.shared_axes or (), x.ndim)
        sizes = [1 if axis in shared else x.shape[axis] for axis in range(1, x.ndim)]
        return PReLU(self.weight("alpha", *sizes), shared, name=self.site.name)


def hide(scores: Tensor, mask: Tensor, replace: bool) -> Tensor:
    """`scores`, far below the rest where `mask` is false. Keras 2 adds, and Keras 3 replaces."""
    return K.where(mask, scores, FAR_BELOW if replace else scores + FAR_BELOW)
