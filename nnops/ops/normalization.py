"""Ops that standardise their input, then scale and shift it."""

import math
from collections.abc import Sequence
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
from nnops.ops.inputs import check_input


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
        raise NotImplementedError

    def _sizes(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(shape[axis] for axis in self._parameter_axes(len(shape)))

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
        if self._sizes(X.shape) != wanted:  # An unknown size must not broadcast against a 1.
            known = dict(zip(axes, wanted, strict=True))
            X = K.reshape(X, [known.get(axis, size) for axis, size in enumerate(K.shape(X))])
        return as_float(X)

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
        return self._from_arguments(arguments_of(self) | fresh | unnamed)


def _moments(X: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `X` less that, and the variance. With no elements they are zero, not NaN."""
    count = K.cast(K.maximum(math.prod(K.shape(X)[axis] for axis in axes), 1), X.dtype)
    mean = K.sum(X, axes, keepdims=True) / count
    centred = X - mean
    return mean, centred, K.sum(centred * centred, axes, keepdims=True) / count


@built_in()
class BatchNorm(_Normalization):
    """`activation((X - mean) * (gamma / sqrt(variance + epsilon)) + beta)`.

    Statistics are taken over `axes`; `"auto"` is every axis but the last. Training uses the
    batch's, and moves each average by `(1 - momentum) * (batch - average)`. Inference, and a
    frozen op in either mode, use `moving_mean` and `moving_variance`. An init of `None` drops
    that parameter. `W_regularizer` acts on `gamma`, and `b_regularizer` on `beta`.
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

    def _apply(self, X: Tensor) -> Tensor:
        X = self._checked(X)
        y = self._standardized(
            X - self._spread("moving_mean", X), self._spread("moving_variance", X)
        )
        if pinned_mode() is None or self.trainable:  # Unpinned, compiling looks at the frozen flag.
            y = K.in_training(self._on_batch(X), y)
        return self.activation(y)

    def _on_batch(self, X: Tensor) -> Tensor:
        mean, centred, variance = _moments(X, self._reduced_axes(X.ndim))
        has_rows = K.greater(math.prod(K.shape(X)), 0)
        updates = []
        for average, batch in (self.moving_mean, mean), (self.moving_variance, variance):
            moved = average + (K.reshape(batch, average.shape) - average) * (1 - self.momentum)
            updates.append((average, K.where(has_rows, moved, average)))
        return K.with_updates(self._standardized(centred, variance), updates)


@built_in()
class LayerNorm(_Normalization):
    """`activation((X - mean) * (gamma / sqrt(variance + epsilon)) + beta)`, within each sample.

    Statistics are taken over `axes`, whose sizes `gamma` and `beta` have. An init of `None` drops
    that parameter. `W_regularizer` acts on `gamma`, and `b_regularizer` on `beta`.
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

    def _parameter_axes(self, rank: int) -> tuple[int, ...]:
        return as_axes(self.axes, rank)

    def _initialize(self) -> None:
        self._create(roles.NormScale, roles.NormShift)

    def _apply(self, X: Tensor) -> Tensor:
        _, centred, variance = _moments(self._checked(X), self._parameter_axes(X.ndim))
        return self.activation(self._standardized(centred, variance))
