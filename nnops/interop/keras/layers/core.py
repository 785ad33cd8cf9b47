"""Dense layers, embeddings, masking, dropout and noise."""

import math
from typing import Annotated, Any

from nnops import backend as K
from nnops import ops
from nnops.graph import Tensor
from nnops.interop.keras.layers.base import (
    Layer,
    OneOp,
    PartReader,
    Value,
    as_value,
    converts,
    named_if,
)
from nnops.interop.keras.settings import Activation, Count, DataFormat, Numbers, Rate, Width
from nnops.ops import NNOps

Seed = Annotated[int, lambda seed: seed >= 0] | None


@converts("InputLayer")
class Input(Layer):
    """Its shape and dtype are read where the whole model's inputs are made."""

    ignored = "optional"

    def call(self, inputs: Value) -> Value:
        return as_value(inputs)


@converts("Dense")
class Dense(OneOp):
    units: Count
    activation: Activation = K.linear
    use_bias: bool = True
    keeps_mask = takes_penalties = True

    def variables(self) -> list[str]:
        return named_if(kernel=True, bias=self.use_bias)

    def make(self, x: Tensor) -> NNOps:
        W, b = self.weight("kernel", x.shape[-1], self.units), self.optional("bias", self.units)
        return ops.Dense(self.units, W, b, self.activation, self.site.name, **self.regularizers())


@converts("EinsumDense")
class EinsumDense(Layer):
    equation: str
    activation: Activation = K.linear
    bias_axes: str | None = None
    ignored = "output_shape"  # which the kernel has

    def variables(self) -> list[str]:
        return named_if(kernel=True, bias=self.bias_axes)

    def call(self, inputs: Value) -> Value:
        return self.scoped(self._project, Value(self.floats(inputs)))

    def _project(self, x: Value) -> Value:
        roles = {"kernel": K.role.Weight, "bias": K.role.Bias}
        kernel, *bias = (self.variable(n, roles[n], *self.arrays[n].shape) for n in self.arrays)
        return Value(self.activation(sum(bias, K.einsum(self.equation, x.tensor, kernel))))


@converts("Embedding")
class Embedding(OneOp):
    input_dim: Count
    output_dim: Count
    mask_zero: bool = False
    ignored = "input_length"
    takes_penalties = True

    def read(self, reader: PartReader) -> None:
        if self.mask_zero:
            _note_guessed_rules(self, reader)

    def variables(self) -> list[str]:
        return ["embeddings"]

    def make(self, x: Tensor) -> NNOps:
        sizes, penalties = (self.input_dim, self.output_dim), self.regularizers("embeddings")
        return ops.Embedding(*sizes, self.weight("embeddings", *sizes), self.site.name, **penalties)

    def call(self, inputs: Value) -> Value:
        x = as_value(inputs).tensor
        y = self.apply(x if x.dtype.kind == "i" else K.cast(x, "int32"))
        return Value(K.cast(y, self.site.dtype), K.not_equal(x, 0) if self.mask_zero else None)


@converts("Masking")
class Masking(Layer):
    mask_value: Numbers = 0.0

    def read(self, reader: PartReader) -> None:
        _note_guessed_rules(self, reader)

    def call(self, inputs: Value) -> Value:
        padding = self.mask_value

        def masked(x: Tensor) -> list[Tensor]:
            mask = K.any(K.not_equal(x, padding), axis=-1)
            return [K.where(mask[..., None], x, 0.0), mask]

        return Value(*self.run(self.once("op", lambda: self.function(masked)), self.floats(inputs)))


def _note_guessed_rules(layer: Layer, reader: PartReader) -> None:
    if layer.site.source.is_version_guessed:
        version = ".".join(map(str, layer.site.source.version))
        reader.note(
            layer.site,
            f"its mask follows the rules of Keras {version}, since the config has no version. "
            'If another saved it, add "keras_version" to the JSON',
        )


@converts("Identity")
class Identity(Layer):
    def call(self, inputs: Any) -> Any:
        return inputs


@converts("ActivityRegularization")
class ActivityRegularization(Identity):
    ignored = "l1 l2"

    def read(self, reader: PartReader) -> None:
        reader.note(self.site, "its penalty is left out")


@converts("RandomFlip RandomRotation RandomZoom RandomTranslation RandomContrast RandomBrightness")
class Augmentation(Layer):
    """Outside training these do nothing."""

    ignored = (
        "mode seed factor height_factor width_factor fill_mode fill_value interpolation "
        "value_range data_format bounding_box_format rng_type force_generator"
    )

    def read(self, reader: PartReader) -> None:
        reader.note(self.site, "it passes images on unchanged, in training too")

    def call(self, inputs: Value) -> Value:
        return Value(self.floats(inputs))


class _Random(OneOp):
    seed: Seed = None
    keeps_mask = True
    ignored = "rng_type force_generator"
    records_training = True


@converts("Dropout")
class Dropout(_Random):
    rate: Rate
    noise_shape: list[Width | None] | None = None

    def shared_draws(self, x: Tensor) -> list[int | None] | None:
        if self.noise_shape is None:
            return None
        sizes = [1] * (x.ndim - len(self.noise_shape)) + self.noise_shape
        return [1 if size == 1 else None for size in sizes]

    def make(self, x: Tensor) -> NNOps:
        return ops.Dropout(self.rate, self.shared_draws(x), self.seed, self.site.name)


@converts("SpatialDropout1D SpatialDropout2D")
class SpatialDropout(Dropout):
    data_format: DataFormat = None

    def shared_draws(self, x: Tensor) -> list[int | None]:
        channels = 1 if self.data_format == "channels_first" else x.ndim - 1
        return [None if axis in (0, channels) else 1 for axis in range(x.ndim)]


@converts("AlphaDropout")
class AlphaDropout(Dropout):
    def make(self, x: Tensor) -> NNOps:
        rate, seed, shared = self.rate, self.seed, self.shared_draws(x) or [None] * x.ndim
        floor = -1.6732632423543772 * 1.0507009873554805  # the limit of `selu`
        scale = 1 / math.sqrt((1 - rate) * (1 + rate * floor * floor))

        def drop(x: Tensor) -> Tensor:
            sizes = [one or size for one, size in zip(shared, K.shape(x), strict=True)]
            kept = K.where(K.random_uniform(sizes, seed=seed) >= rate, x, floor)
            return K.in_training((kept - floor * rate) * scale, x)

        return self.function(drop)


@converts("GaussianDropout")
class GaussianDropout(_Random):
    rate: Rate

    def make(self, x: Tensor) -> NNOps:
        std, seed = math.sqrt(self.rate / (1 - self.rate)), self.seed
        return self.function(
            lambda x: K.in_training(x * K.random_normal(K.shape(x), 1.0, std, x.dtype, seed), x)
        )


@converts("GaussianNoise")
class GaussianNoise(_Random):
    stddev: float

    def make(self, x: Tensor) -> NNOps:
        return ops.Noise(self.stddev, seed=self.seed, name=self.site.name)
