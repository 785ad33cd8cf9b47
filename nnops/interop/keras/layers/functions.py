"""Keras's activation functions."""

import math
from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops.graph import Tensor


def relu(
    x: Tensor, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> Tensor:
    above = x if max_value is None else K.minimum(x, max_value)
    if not negative_slope and not threshold:
        return K.relu(above)
    return K.where(x > threshold, above, (x - threshold) * negative_slope)


def leaky_relu(x: Tensor, negative_slope: float = 0.2) -> Tensor:
    return K.leaky_relu(x, negative_slope)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if not approximate:
        return K.gelu(x)
    return x * 0.5 * (1 + K.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def softmax(x: Tensor, axis: Any = -1) -> Tensor:
    axes = axis if isinstance(axis, list) else [axis]
    return K.softmax(x, axes[0]) if len(axes) == 1 else K.exp(x - K.logsumexp(x, axes, True))


def hard_sigmoid(x: Tensor) -> Tensor:
    return K.relu6(x + 3) / 6


def keras2_hard_sigmoid(x: Tensor) -> Tensor:
    return K.clip(x * 0.2 + 0.5, 0.0, 1.0)


def hard_silu(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


def mish(x: Tensor) -> Tensor:
    return x * K.tanh(K.softplus(x))


def log_sigmoid(x: Tensor) -> Tensor:
    return -K.softplus(-x)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return K.elu(x / alpha) * alpha


def glu(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = K.split(x, 2, axis)
    return values * K.sigmoid(gates)


def hard_tanh(x: Tensor) -> Tensor:
    return K.clip(x, -1.0, 1.0)


def hard_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return K.where(abs(x) > threshold, x, 0.0)


def soft_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return x - K.clip(x, -threshold, threshold)


def tanh_shrink(x: Tensor) -> Tensor:
    return x - K.tanh(x)


def squareplus(x: Tensor, b: float = 4.0) -> Tensor:
    return (x + K.sqrt(x * x + b)) / 2


def sparse_plus(x: Tensor) -> Tensor:
    return K.where(x < 1, K.square(K.relu(x + 1)) / 4, x)


def sparse_sigmoid(x: Tensor) -> Tensor:
    return K.clip((x + 1) / 2, 0.0, 1.0)


_OURS = (
    "linear relu relu6 leaky_relu elu selu gelu silu softplus softsign sigmoid tanh softmax "
    "log_softmax"
)
_COMPOSED = (
    *(hard_sigmoid, hard_silu, mish, log_sigmoid, celu, glu, hard_tanh, hard_shrink),
    *(soft_shrink, tanh_shrink, squareplus, sparse_plus, sparse_sigmoid),
)
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(K, name) for name in _OURS.split()},
    **{function.__name__: function for function in _COMPOSED},
    "exponential": K.exp,
    "swish": K.silu,
    "hard_swish": hard_silu,
    "softmax_v2": K.softmax,  # the names of TensorFlow's own functions
    "log_softmax_v2": K.log_softmax,
}


def named_activation(name: str, is_keras3: bool) -> Callable[..., Tensor] | None:
    if name == "hard_sigmoid" and not is_keras3:
        return keras2_hard_sigmoid
    return ACTIVATIONS.get(name)
