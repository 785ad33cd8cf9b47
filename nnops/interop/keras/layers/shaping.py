"""Layers that rearrange, pad and crop their input."""

from typing import Annotated, Literal

from nnops import backend as K
from nnops import ops
from nnops.backend.windows import resize_ends
from nnops.graph import Tensor
from nnops.interop.keras.layers.base import OneOp, Spatial, converts, expect_rank
from nnops.interop.keras.settings import Count, DataFormat, Width
from nnops.ops import NNOps

Pair = Annotated[list[Width], lambda pair: len(pair) == 2]
Borders = Width | Pair | list[Pair]


class _Rearranging(OneOp):
    takes_floats = False


@converts("Flatten")
class Flatten(_Rearranging):
    data_format: DataFormat = None

    def make(self, x: Tensor) -> NNOps:
        return ops.Flatten(name=self.site.name)

    def apply(self, x: Tensor) -> Tensor:
        moves = self.data_format == "channels_first" and x.ndim > 2
        return super().apply(K.moveaxis(x, 1, -1) if moves else x)


@converts("Reshape")
class Reshape(_Rearranging):
    target_shape: list[Count | Literal[-1]]

    def make(self, x: Tensor) -> NNOps:
        return ops.Reshape([None, *self.target_shape], self.site.name)


@converts("Permute")
class Permute(_Rearranging):
    dims: list[Count]

    def make(self, x: Tensor) -> NNOps:
        expect_rank(x, len(self.dims) + 1)
        return ops.Dimshuffle([0, *self.dims], self.site.name)


@converts("RepeatVector")
class RepeatVector(_Rearranging):
    n: Count

    def make(self, x: Tensor) -> NNOps:
        expect_rank(x, 2)
        count = self.n
        return self.function(lambda x: K.repeat(x[:, None], count, axis=1))


class _Bordering(Spatial):
    takes_floats = False

    def resizing(self, borders: Borders, sign: int) -> NNOps:
        # In 1-D a pair is the two ends. In 2-D it is the two axes.
        axes = self.per_axis([borders] if self.rank == 1 else borders)
        pairs = [ends if isinstance(ends, list) else [ends, ends] for ends in axes]
        changes = [(sign * before, sign * after) for before, after in pairs]
        return self.function(lambda x: resize_ends(x, changes))


@converts("ZeroPadding1D ZeroPadding2D")
class ZeroPadding(_Bordering):
    padding: Borders = 1

    def make(self, x: Tensor) -> NNOps:
        return self.resizing(self.padding, 1)


@converts("Cropping1D Cropping2D")
class Cropping(_Bordering):
    cropping: Borders

    def make(self, x: Tensor) -> NNOps:
        return self.resizing(self.cropping, -1)
