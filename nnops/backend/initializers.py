"""Initial values. A seed gives the same bits on every engine and platform."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from nnops import settings
from nnops.backend import portable
from nnops.backend.state import computed
from nnops.errors import ArgumentError, ShapeError
from nnops.graph.spec import as_array, as_dtype, as_shape
from nnops.validate import is_integer

__all__ = [
    "Initializer",
    "constant",
    "zeros",
    "ones",
    "uniform",
    "normal",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "orthogonal",
]

Sizes = Sequence[int]

NAMED: dict[str, "Initializer"] = {}


class Initializer:
    """A named way to draw an array of any shape, with some of its arguments fixed.

    Every function of `K.initializers` is one. Called with a shape, it returns an array, of `floatX`
    unless the keyword `dtype` is given. Called with only its other arguments, as in
    `normal(std=0.1)`, it returns another initializer.

    Args:
        draw: A function from the shape, and any options, to an array. One of your own is saved
            as any function given for `W_init` is.
        **options: The arguments that are fixed.
    """

    def __init__(self, draw: Callable[..., np.ndarray], **options: Any) -> None:
        self._draw, self.options = draw, options
        self.name = draw.__name__
        # `help` shows no signature for an instance.
        self.__doc__ = f"{self.name}{inspect.signature(draw)}\n\n{inspect.getdoc(draw)}"

    def __call__(self, *args: Any, dtype: Any = None, **options: Any) -> Any:
        if "shape" in options:
            args = (as_shape(options.pop("shape")), *args)
        has_shape = bool(args) and _is_shape(args[0])
        signature = inspect.signature(self._draw)
        try:
            given = signature.bind_partial(
                *(args if has_shape else ((), *args)), **options
            ).arguments
        except TypeError as error:
            raise ArgumentError(f"the {self.name} initializer {error}") from None
        shape = tuple(as_shape(given.pop("shape")))
        if not has_shape:
            return Initializer(self._draw, **{**self.options, **given})
        if None in shape:
            raise ShapeError(f"the {self.name} initializer needs known sizes, got shape {shape}")
        if 0 in shape:
            return np.empty(shape, as_dtype(dtype))
        return self._draw(shape, **{**self.options, **given}).astype(as_dtype(dtype))

    def for_part(self, index: int) -> "Initializer":
        """The initializer for part `index` of several, such as an RNN's gates.

        A fixed seed becomes another for each part, so that they do not all get the same draw.
        """
        seed = self.options.get("seed")
        if seed is None:
            return self
        return self(seed=int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Initializer) and self._draw is other._draw
        return is_alike and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.options.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        if is_built_in(self):
            return named, (self.name, self.options)
        return Initializer, (self._draw,), {"options": self.options}


def is_built_in(value: object) -> TypeGuard[Initializer]:
    """Whether `value` is an initializer that its name can stand for in a file."""
    if not isinstance(value, Initializer) or value.name not in NAMED:
        return False
    return value._draw is NAMED[value.name]._draw


def _is_shape(value: Any) -> bool:
    is_listed = isinstance(value, tuple | list) or hasattr(value, "as_list")
    is_listed = is_listed or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_listed and all(size is None or is_integer(size) for size in value)


def _initializer(draw: Callable[..., np.ndarray]) -> Initializer:
    return NAMED.setdefault(draw.__name__, Initializer(draw))


def named(name: str, options: dict[str, Any] | None = None) -> Initializer:
    if name not in NAMED:
        raise ArgumentError(f"unknown initializer {name!r}; the names are {', '.join(NAMED)}")
    return NAMED[name](**options) if options else NAMED[name]


def _generator(seed: int | None) -> np.random.RandomState:
    return settings.get_rng() if seed is None else np.random.RandomState(seed)


def _uniform(shape: Sizes, low: float, high: float, seed: int | None) -> np.ndarray:
    width = np.subtract(high, low, dtype=np.float64)
    if not np.isfinite(width).all():
        raise ArgumentError(f"a uniform draw needs finite limits, got {low} and {high}")
    values = _generator(seed).random_sample(shape)
    values *= width  # apart from the sum, which NumPy's own draw may fuse with it
    values += low
    return values


def _normal(shape: Sizes, mean: float, std: float, seed: int | None) -> np.ndarray:
    if np.any(np.less(std, 0)):
        raise ArgumentError(f"a normal draw needs a deviation of at least 0, got {std}")
    values = portable.standard_normal(_generator(seed), math.prod(shape)).reshape(shape)
    values *= std
    values += mean
    return values


def _fans(shape: Sizes) -> tuple[int, int]:
    """Inputs and outputs per unit, for a kernel `[*window, in, out]`."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    window = math.prod(shape[:-2])
    return shape[-2] * window, shape[-1] * window


@_initializer
def constant(shape: Sizes, value: float = 0.0) -> np.ndarray:
    """`value` everywhere."""
    return np.full(shape, value)


@_initializer
def zeros(shape: Sizes) -> np.ndarray:
    """0 everywhere."""
    return np.zeros(shape)


@_initializer
def ones(shape: Sizes) -> np.ndarray:
    """1 everywhere."""
    return np.ones(shape)


@_initializer
def uniform(
    shape: Sizes, low: float = -0.05, high: float = 0.05, seed: int | None = None
) -> np.ndarray:
    """Uniform on `[low, high)`."""
    return _uniform(shape, low, high, seed)


@_initializer
def normal(
    shape: Sizes, mean: float = 0.0, std: float = 0.05, seed: int | None = None
) -> np.ndarray:
    """Normal, with no truncation."""
    return _normal(shape, mean, std, seed)


@_initializer
def glorot_uniform(shape: Sizes, gain: float = 1.0, seed: int | None = None) -> np.ndarray:
    """Uniform with variance `2 * gain**2 / (fan_in + fan_out)`."""
    limit = gain * math.sqrt(6 / sum(_fans(shape)))
    return _uniform(shape, -limit, limit, seed)


@_initializer
def glorot_normal(shape: Sizes, gain: float = 1.0, seed: int | None = None) -> np.ndarray:
    """Normal with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _normal(shape, 0, gain * math.sqrt(2 / sum(_fans(shape))), seed)


@_initializer
def he_uniform(shape: Sizes, gain: float = 1.0, seed: int | None = None) -> np.ndarray:
    """Uniform with variance `2 * gain**2 / fan_in`."""
    limit = gain * math.sqrt(6 / _fans(shape)[0])
    return _uniform(shape, -limit, limit, seed)


@_initializer
def he_normal(shape: Sizes, gain: float = 1.0, seed: int | None = None) -> np.ndarray:
    """Normal with variance `2 * gain**2 / fan_in`."""
    return _normal(shape, 0, gain * math.sqrt(2 / _fans(shape)[0]), seed)


@_initializer
def orthogonal(shape: Sizes, gain: float = 1.0, seed: int | None = None) -> np.ndarray:
    """Orthonormal rows or columns, with all axes but the last merged, times `gain`."""
    if len(shape) < 2:
        raise ShapeError(f"an orthogonal matrix needs at least two axes, got shape {shape}")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    vectors = _normal((max(rows, columns), min(rows, columns)), 0, 1, seed).T.copy()
    portable.orthonormalize(vectors)
    return gain * (vectors.T if rows >= columns else vectors).reshape(shape)


def draw(spec: Any, shape: Sizes, dtype: np.dtype | None, what: str) -> np.ndarray:
    """A new array from a number, an array, an initializer's name or any function of the shape."""
    shape = tuple(shape)
    if isinstance(spec, str):
        spec = named(spec)
    if isinstance(spec, Initializer):
        spec = spec(shape, dtype=dtype)
    elif callable(spec):
        spec = _reseeded(spec() if isinstance(spec, type) else spec)(shape)
    array = as_array(computed(spec), dtype, what)
    if not array.ndim:
        return np.full(shape, array)
    if array.shape != shape:
        raise ShapeError(f"{what} must have shape {shape}, got {array.shape}")
    return np.array(array, order="C")


def _reseeded(initializer: Any) -> Any:
    """A Keras initializer repeats its draw, so give each parameter a clone with its own seed."""
    if not (hasattr(initializer, "get_config") and hasattr(initializer, "from_config")):
        return initializer
    config = initializer.get_config()
    if "seed" not in config:
        return initializer
    own = config["seed"] if isinstance(config["seed"], int) else 0
    return initializer.from_config({**config, "seed": (settings.randint() + own) % (2**31 - 1)})
