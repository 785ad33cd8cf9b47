"""Operators that standardise their input, then scale and shift it."""

import math
from collections.abc import Sequence

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_axis, compatible
from nnops.interop.onnx.importer.operators.common import along
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.importer.tensors import dtype_of

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32, which is what a file would hold


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less that, and the variance."""
    centred = x - (mean := K.mean(x, axes, keepdims=True))
    return mean, centred, K.mean(centred * centred, axes, keepdims=True)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    if not compatible(vector.shape, x.shape[1:2] or [1]):
        raise ShapeError(f"expects a value for each channel of shape {x.shape}, got {vector.shape}")
    return along(K.cast(vector, x.dtype), 1, x.ndim)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` with at least the precision that the node asks for."""
    return K.cast(x, max(x.dtype, dtype_of(stash_type), key=lambda dtype: dtype.itemsize))


@operator("BatchNormalization", widens=True)
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    node: Node,
) -> list[Tensor]:
    if not spatial or (any(node.outputs[1:]) and not training_mode):
        raise IncompatibleWeightsError("it has spatial=0 or is set up for training in an old opset")
    averages = []
    if training_mode:
        batch_mean, _, batch_variance = _moments(x, [0, *range(2, x.ndim)])
        old, (mean, variance) = (mean, variance), map(K.flatten, (batch_mean, batch_variance))
        pairs = zip(old, (mean, variance), strict=True)
        averages = [K.cast(a * momentum + b * (1 - momentum), a.dtype) for a, b in pairs]
    gain = _by_channel(scale / K.sqrt(variance + epsilon), x)
    return [(x - _by_channel(mean, x)) * gain + _by_channel(bias, x), *averages]


@operator("InstanceNormalization", widens=True)
def _instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = _EPSILON
) -> Tensor:
    _, centred, variance = _moments(x, range(2, x.ndim))
    return centred / K.sqrt(variance + epsilon) * _by_channel(scale, x) + _by_channel(bias, x)


@operator("GroupNormalization", widens=True)
def _group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    batch, channels, *space = K.shape(x)
    groups = [batch, num_groups, (members := channels // num_groups) * math.prod(space)]
    _, centred, variance = _moments(K.reshape(_stashed(x, stash_type), groups), [2])
    y = K.cast(K.reshape(centred / K.sqrt(variance + epsilon), K.shape(x)), x.dtype)
    if scale.shape == (num_groups,):  # as in opset 18
        scale, bias = K.repeat(scale, members), K.repeat(bias, members)
    return y * _by_channel(scale, x) + _by_channel(bias, x)


@operator("LayerNormalization")
def _layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(as_axis(axis, x.ndim), x.ndim)
    mean, centred, variance = _moments(_stashed(x, stash_type), axes)
    inverse = 1 / K.sqrt(variance + epsilon)
    y = K.cast(centred * inverse, x.dtype) * scale
    statistics = [K.cast(value, dtype_of(stash_type)) for value in (mean, inverse)]
    return [y if bias is None else y + bias, *statistics]


@operator("RMSNormalization")
def _rms_normalization(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    wide, axes = _stashed(x, stash_type), range(as_axis(axis, x.ndim), x.ndim)
    y = wide / K.sqrt(K.mean(wide * wide, axes, keepdims=True) + epsilon)
    return K.cast(y, scale.dtype) * scale
