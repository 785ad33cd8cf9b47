"""Random tensors, and tensors that depend on the training mode or change state.

A random tensor is drawn anew at each call, from a seed and a counter held in a variable with the
role `RandomState`. So a stream is saved, restored and rolled back like any other state. `seed=None`
takes a seed from the process's generator, and `dtype=None` is `floatX`. Each engine repeats its own
stream, but two engines give different numbers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops import settings
from nnops.backend import shapes
from nnops.backend.elementwise import where
from nnops.backend.state import variable
from nnops.backend.updates import checked_update
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, apply, as_tensor
from nnops.graph.compose import as_float, promote
from nnops.graph.mode import context, pin
from nnops.graph.spec import as_dtype
from nnops.roles import RandomState
from nnops.validate import dropout_level, is_integer

__all__ = ["in_training", "with_updates", "random_uniform", "random_normal", "dropout"]


def stream_start(seed: int | None = None) -> np.ndarray:
    """A stream's first value, `[seed, 0]`."""
    return np.array([settings.randint() if seed is None else seed, 0], np.int64)


def _draw(distribution: str, shape: Any, dtype: Any, seed: int | None) -> Tensor:
    if (caller := context().caller) is not None:
        stream = caller.stream(seed)
    else:
        stream = variable(stream_start(seed), name="random_state", roles=RandomState)
    dims, static = shapes.split_sizes(shape)
    name = as_dtype(dtype).name
    return apply("random", stream, *dims, shape=static, distribution=distribution, dtype=name)


def random_uniform(
    shape: Any, low: Any = 0.0, high: Any = 1.0, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Numbers from `[low, high)`, drawn anew at each call. `shape` may hold scalar tensors."""
    return _draw("uniform", shape, dtype, seed) * (high - low) + low


def random_normal(
    shape: Any, mean: Any = 0.0, std: Any = 1.0, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Normally distributed numbers, drawn anew at each call. `shape` may hold scalar tensors."""
    return _draw("normal", shape, dtype, seed) * std + mean


def noise_sizes(x: Tensor, noise_shape: Sequence[Any] | None) -> tuple[Any, ...]:
    """The shape of a draw that broadcasts against `x` without growing it."""
    sizes = shapes.shape(x)
    if noise_shape is None:
        return sizes
    if len(noise_shape) != x.ndim:
        raise ArgumentError(f"noise_shape {noise_shape} needs the rank of shape {x.shape}")
    pairs = list(zip(noise_shape, sizes, strict=True))
    if any(is_integer(n) and is_integer(own) and n not in (1, own) for n, own in pairs):
        raise ShapeError(f"noise_shape {noise_shape} does not fit shape {x.shape}")
    return tuple(own if n is None else n for n, own in pairs)


def dropout(
    x: Any,
    level: float = 0.5,
    noise_shape: Sequence[Any] | None = None,
    training: bool | None = None,
    seed: int | None = None,
) -> Tensor:
    """In training, zero each element with probability `level`, and scale the rest to keep the mean.

    Args:
        noise_shape: An entry for each axis of `x`. A 1 shares the decision along that axis, and
            `None` keeps the axis's size. By default each element has its own.
        training: `None` follows the mode of the call or function.
    """
    x, level = as_float(x), dropout_level(level)
    if not level:
        return x
    kept = _draw("uniform", noise_sizes(x, noise_shape), "float32", seed) >= level
    return in_training(where(kept, x * (1 / (1 - level)), 0), x, training)


def in_training(x: Any, alternative: Any, training: bool | None = None) -> Tensor:
    """`x` in training and `alternative` otherwise. Only the chosen one runs.

    `training=None` follows the mode of the call or function.
    """
    with pin(training):
        return apply("by_mode", *promote(x, alternative))


def with_updates(x: Any, updates: Any) -> Tensor:
    """`x`, such that each call that computes it also assigns the `updates`, once.

    `updates` is a dict, or `(variable, new value)` pairs. If one call updates a variable in several
    places, the last in the graph wins, and the function's own `updates` win over them all.
    """
    result = as_tensor(x)
    for target, new in updates.items() if isinstance(updates, dict) else updates:
        result = apply("update", result, *checked_update(target, new))
    return result
