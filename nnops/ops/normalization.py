"""Ops that standardise their input, then scale and shift it."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from nnops import backend as K
from nnops import roles, validate
from nnops.errors import ShapeError
from nnops.graph import Shape, Tensor
from nnops.graph.compose import as_float
from nnops.graph.mode import pinned_mode
from nnops.graph.spec import as_axes, compatible
from nnops.module import (
    Activation,
    Init,
    NNOps,
    Regularizer,
    arguments_of,
    as_activation,
    built_in,
    check_init,
    first_input,
    regularize,
)
from nnops.module.mask_tracking import Mask, masks_of
from nnops.ops.inputs import check_input, with_known_sizes


class _Normalization(NNOps):
    """`activation((X - mean) * (gamma / sqrt(variance + epsilon)) + beta)`."""

    def _configure(
        self,
        activation: Activation,
        epsilon: float,
        gamma_init: Init | None,
        beta_init: Init | None,
    ) -> None:
        self.activation = as_activation(activation)
        self.epsilon = validate.number(epsilon, "epsilon")
        self.gamma_init = check_init(gamma_init, "gamma_init", optional=True)
        self.beta_init = check_init(beta_init, "beta_init", optional=True)

    def _parameter_axes(self, rank: int) -> tuple[int, ...]:
        """The axes of the input along which the parameters vary."""
        return as_axes(self.axes, rank)

    def _reduced_axes(self, rank: int) -> tuple[int, ...]:
        """Those over which the statistics are taken."""
        return self._parameter_axes(rank)

    def _needs_mask(self, rank: int, time_axis: int) -> bool:
        return time_axis == 1 and rank > 1 and not {0, 1}.isdisjoint(self._reduced_axes(rank))

    def _sizes(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(shape[axis] for axis in self._parameter_axes(len(shape)))

    def _initialize(self) -> None:
        self._create(roles.NormScale, roles.NormShift)

    def _create(self, scale: type[roles.Role], shift: type[roles.Role]) -> None:
        for name, init, role in ("gamma", self.gamma_init, scale), ("beta", self.beta_init, shift):
            if init is not None:
                self.config.create_params(init, self._sizes(self.input_shape), name, roles=role)

    def _checked(self, X: Tensor) -> Tensor:
        if not self.config:
            return as_float(X)  # With no variables, any size will do.
        axes, wanted = self._parameter_axes(X.ndim), self._sizes(self.input_shape)
        if not compatible(self._sizes(X.shape), wanted):
            raise ShapeError.of_op(f"expects sizes {wanted} on axes {axes}, got shape {X.shape}")
        return as_float(with_known_sizes(self, X, dict(zip(axes, wanted, strict=True))))

    def _spread(self, name: str, X: Tensor) -> Tensor:
        """A parameter, with new axes where it must broadcast against `X`."""
        axes = self._parameter_axes(X.ndim)
        first = min(axes, default=X.ndim)
        return self.config[name][
            tuple(slice(None) if axis in axes else None for axis in range(first, X.ndim))
        ]

    def _standardized(self, centred: Tensor, variance: Tensor) -> Tensor:
        gamma = self._spread("gamma", centred) if "gamma" in self.config else 1.0
        y = centred * (gamma / K.sqrt(variance + self.epsilon))
        return y + self._spread("beta", centred) if "beta" in self.config else y

    def _transpose(self) -> NNOps:
        """One of the same kind with its own parameters: it will see other statistics."""
        inits = {"gamma_init": 1.0, "beta_init": 0.0}
        fresh = {key: None if getattr(self, key) is None else new for key, new in inits.items()}
        unnamed = dict.fromkeys(("name", "W_regularizer", "b_regularizer", "activity_regularizer"))
        changes = fresh | unnamed
        return self._from_arguments({k: changes.get(k, v) for k, v in arguments_of(self).items()})


def _real(X: Tensor, axes: Collection[int], step_mask: Tensor | None) -> Tensor | None:
    """Which elements count in statistics over `axes`, wherever `X` has its steps or rows."""
    found = {mask.axes: mask for mask in masks_of(X) if isinstance(mask, Mask)}
    found |= {} if step_mask is None else {(0, 1): Mask(step_mask)}
    parts = [mask.spread(X.ndim) for own, mask in found.items() if set(own).intersection(axes)]
    return functools.reduce(K.logical_and, parts) if parts else None


def _count(X: Tensor, axes: tuple[int, ...], real: Tensor | None) -> Tensor:
    """The number of elements in each statistic, or 1 where there is none."""
    if real is None:
        return K.cast(K.maximum(math.prod(K.shape(X)[axis] for axis in axes), 1), X.dtype)
    sizes = [K.shape(X if axis in axes else real)[axis] for axis in range(X.ndim)]
    return K.maximum(K.sum(K.broadcast_to(K.cast(real, X.dtype), sizes), axes, keepdims=True), 1)


def _moments(
    X: Tensor, axes: tuple[int, ...], real: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `X` less that, and the variance. With no elements they are zero, not NaN."""
    count = _count(X, axes, real)
    mean = K.sum(X, axes, keepdims=True) / count
    centred = X - mean if real is None else K.where(real, X - mean, 0)
    return mean, centred, K.sum(centred * centred, axes, keepdims=True) / count


@built_in()
class BatchNorm(_Normalization):
    """Batch normalization. It keeps the input's shape.

    It computes `activation((X - mean) * (gamma / sqrt(variance + epsilon)) + beta)`. Training uses
    the batch's mean and variance, and updates the averages `moving_mean` and `moving_variance`.
    Inference uses those averages. So does a frozen op, in either mode, and it leaves them as they
    are. A graph whose mode was fixed at the op's call keeps the frozen flag that it was built with.

    Args:
        axes: The axes that the statistics are taken over. `"auto"` is every axis but the last. The
            parameters and the averages have the sizes of the other axes.
        momentum: A training call moves each average by `(1 - momentum) * (batch - average)`.
    """

    def __init__(
        self,
        axes: int | Sequence[int] | str = "auto",
        activation: Activation = None,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        gamma_init: Init | None = 1.0,
        beta_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.axes = (
            axes if isinstance(axes, str) and axes == "auto" else validate.axes(axes, "axes")
        )
        self.momentum = validate.number(momentum, "momentum", high=1.0)
        self._configure(activation, epsilon, gamma_init, beta_init)

    def _reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(max(rank - 1, 1))) if self.axes == "auto" else as_axes(self.axes, rank)

    def _parameter_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self._reduced_axes(rank))

    def _initialize(self) -> None:
        check_input(first_input(self))
        self._create(roles.BatchNormScale, roles.BatchNormShift)
        shape = self._sizes(self.input_shape)
        self.config.create_params(0.0, shape, "moving_mean", roles=roles.BatchNormMean)
        self.config.create_params(1.0, shape, "moving_variance", roles=roles.BatchNormVariance)

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        X, real = self._checked(X), _real(X, self._reduced_axes(X.ndim), step_mask)
        y = self._standardized(
            X - self._spread("moving_mean", X), self._spread("moving_variance", X)
        )
        if pinned_mode() is None or self.trainable:  # Unpinned, compiling looks at the frozen flag.
            y = K.in_training(self._on_batch(X, real), y)
        return self.activation(y)

    def _on_batch(self, X: Tensor, real: Tensor | None) -> Tensor:
        axes = self._reduced_axes(X.ndim)
        mean, centred, variance = _moments(X, axes, real)
        has_rows = K.greater(math.prod(K.shape(X)), 0)
        if real is not None:
            has_rows &= K.any(real, axes)
        updates = []
        for average, batch in (self.moving_mean, mean), (self.moving_variance, variance):
            moved = average + (K.reshape(batch, average.shape) - average) * (1 - self.momentum)
            updates.append((average, K.where(has_rows, moved, average)))
        return K.with_updates(self._standardized(centred, variance), updates)


@built_in()
class LayerNorm(_Normalization):
    """Layer normalization, within each sample. It keeps the input's shape.

    It computes `activation((X - mean) * (gamma / sqrt(variance + epsilon)) + beta)`.

    Args:
        axes: The axes that the statistics are taken over. `gamma` and `beta` have their sizes.
    """

    def __init__(
        self,
        axes: int | Sequence[int] = -1,
        activation: Activation = None,
        epsilon: float = 1e-3,
        gamma_init: Init | None = 1.0,
        beta_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.axes = validate.axes(axes, "axes")
        self._configure(activation, epsilon, gamma_init, beta_init)

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        axes = self._reduced_axes(X.ndim)
        _, centred, variance = _moments(self._checked(X), axes, _real(X, axes, step_mask))
        return self.activation(self._standardized(centred, variance))


@built_in()
class RMSNorm(_Normalization):
    """Normalization by the root mean square, within each sample. It keeps the input's shape.

    It computes `activation(X * (gamma / sqrt(mean(X**2) + epsilon)))`.

    Args:
        axes: The axes that the mean is taken over. `gamma` has their sizes.
    """

    def __init__(
        self,
        axes: int | Sequence[int] = -1,
        activation: Activation = None,
        epsilon: float = 1e-6,
        gamma_init: Init | None = 1.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, activity=activity_regularizer)
        self.axes = validate.axes(axes, "axes")
        self._configure(activation, epsilon, gamma_init, None)

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        axes = self._reduced_axes(X.ndim)
        X, real = self._checked(X), _real(X, axes, step_mask)
        square = K.sum(X * X, axes, keepdims=True) / _count(X, axes, real)
        return self.activation(self._standardized(X, square))


@built_in()
class GroupNorm(_Normalization):
    """Group normalization of `[B, *space, C]`. It keeps the input's shape.

    It has the equation of `LayerNorm`, with statistics over all of a sample's spatial axes and each
    group of channels. The parameters are `gamma [C]` and `beta [C]`.

    Args:
        groups: The number of groups of neighbouring channels, which must divide `C`. With -1, each
            channel is a group of its own, which is instance normalization.
    """

    def __init__(
        self,
        groups: int = 32,
        activation: Activation = None,
        epsilon: float = 1e-3,
        gamma_init: Init | None = 1.0,
        beta_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        is_each = validate.is_integer(groups) and groups == -1
        self.groups = -1 if is_each else validate.positive(groups, "groups")
        self._configure(activation, epsilon, gamma_init, beta_init)

    def _parameter_axes(self, rank: int) -> tuple[int, ...]:
        return (rank - 1,)

    def _reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank - 1))  # and a group's channels

    def _initialize(self) -> None:
        self._group_count(first_input(self))
        super()._initialize()

    def _group_count(self, X: Tensor) -> int:
        if X.ndim < 2 or not (channels := X.shape[-1]) or channels % self.groups:
            raise ShapeError.of_op(
                f"expects [batch, ..., channels] with a known number of channels that groups="
                f"{self.groups} divides, got shape {X.shape}"
            )
        return channels if self.groups == -1 else self.groups

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None) -> Tensor:
        real = _real(X, self._reduced_axes(X.ndim), step_mask)
        X = self._checked(X)
        groups, (*outer, channels) = self._group_count(X), K.shape(X)
        grouped = K.reshape(X, (*outer, groups, channels // groups))
        axes = (*self._reduced_axes(X.ndim), X.ndim)
        _, centred, variance = _moments(grouped, axes, None if real is None else real[..., None])
        variance = K.repeat(variance[..., 0], channels // groups, axis=-1)
        return self.activation(self._standardized(K.reshape(centred, K.shape(X)), variance))
