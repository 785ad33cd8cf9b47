"""Ops that perturb their input in training, and pass it through otherwise."""

from collections.abc import Sequence

from nnops import backend as K
from nnops import validate
from nnops.backend.random import noise_sizes
from nnops.graph import Tensor
from nnops.graph.compose import as_float
from nnops.module import NNOps, built_in
from nnops.module.state import own_stream

NoiseShape = Sequence[int | None] | None


class _Random(NNOps):
    def _configure(self, noise_shape: NoiseShape, seed: int | None) -> None:
        if noise_shape is not None:
            noise_shape = validate.entries(noise_shape, _is_size, "noise_shape", "a size or None")
        self.noise_shape, self.seed = noise_shape, validate.seed(seed)

    def _initialize(self) -> None:
        own_stream(self, self.seed)


def _is_size(value: object) -> bool:
    return value is None or (validate.is_integer(value) and 0 < value < 2**63)


@built_in()
class Dropout(_Random):
    """Set random elements to zero in training, and pass the input through otherwise.

    Args:
        level: The probability that an element is dropped. The rest are divided by `1 - level`.
        noise_shape: The shape of the random draw, by default the input's. A 1 shares the draw along
            that axis, and `None` stands for the input's size there.
    """

    def __init__(
        self,
        level: float = 0.5,
        noise_shape: NoiseShape = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.level = validate.dropout_level(level)
        self._configure(noise_shape, seed)

    def _apply(self, X: Tensor) -> Tensor:
        return K.dropout(X, self.level, self.noise_shape)

    def _transpose(self) -> "Dropout":
        return Dropout(self.level, self.noise_shape)


@built_in()
class Noise(_Random):
    """Add `level * noise` to the input in training, and pass it through otherwise.

    Args:
        distribution: `"normal"` for standard normal noise, or `"uniform"` for noise on `[-1, 1)`.
        noise_shape: The shape of the random draw, by default the input's. A 1 shares the draw along
            that axis, and `None` stands for the input's size there.
    """

    def __init__(
        self,
        level: float = 0.1,
        distribution: str = "normal",
        noise_shape: NoiseShape = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.level = validate.number(level, "level")
        self.distribution = validate.one_of(distribution, ("normal", "uniform"), "distribution")
        self._configure(noise_shape, seed)

    def _apply(self, X: Tensor) -> Tensor:
        X = as_float(X)
        sizes = noise_sizes(X, self.noise_shape)
        if self.distribution == "normal":
            noise = K.random_normal(sizes, std=self.level, dtype=X.dtype)
        else:
            noise = K.random_uniform(sizes, -self.level, self.level, X.dtype)
        return K.in_training(X + noise, X)

    def _transpose(self) -> "Noise":
        return Noise(self.level, self.distribution, self.noise_shape)
