"""The attention layers. Each becomes one `Model`, around the ops that hold its weights."""

import functools
import math
from typing import Annotated, ClassVar, Literal

from nnops import backend as K
from nnops import ops
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes
from nnops.interop.keras.layers.activations import hide
from nnops.interop.keras.layers.base import (
    Layer,
    PartReader,
    Value,
    as_value,
    as_values,
    converts,
    named_if,
)
from nnops.interop.keras.settings import Axes, Count, Rate, Sizes


class _Attention(Layer):
    dropout: Rate | None = 0.0
    ignored = "seed flash_attention query_shape key_shape value_shape"
    records_training = True

    def dropped(self, weights: Tensor) -> Tensor:
        if not self.dropout:
            return weights
        rate = self.dropout
        return self.run(self.once("dropout", lambda: ops.Dropout(rate, name="dropout")), weights)


def _causal(queries: Tensor | int, keys: Tensor | int) -> Tensor:
    """`[1, queries, keys]`. Keras aligns the two at their start."""
    return (K.arange(queries)[:, None] >= K.arange(keys))[None]


def _all_of(masks: list[Tensor]) -> Tensor | None:
    return functools.reduce(K.logical_and, masks) if masks else None


@converts("Attention")
class Attention(_Attention):
    use_scale: bool = False
    score_mode: Literal["dot", "concat"] = "dot"
    causal: bool = False  # before it was an argument of the call

    def variables(self) -> list[str]:
        return named_if(scale=self.use_scale, concat_score_weight=self.score_mode == "concat")

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        scale = self.variable("scale", K.role.Weight) if self.use_scale else 1.0
        if self.score_mode == "dot":
            return (query @ K.swapaxes(key, -1, -2)) * scale
        pairs = K.tanh((query[..., None, :] + key[..., None, :, :]) * scale)
        return K.sum(pairs, -1) * self.variable("concat_score_weight", K.role.Weight)

    def call(
        self,
        inputs: list[Value],
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> list[Value]:
        values = as_values(inputs)
        if len(values) not in (2, 3):
            raise IncompatibleWeightsError(f"it takes 2 or 3 tensors, but is given {len(values)}")
        flags = bool(return_attention_scores), bool(use_causal_mask or self.causal)
        return self.scoped(self._attend, *values[:2], values[-1], *flags)

    def _attend(
        self, query: Value, value: Value, key: Value, with_scores: bool, is_causal: bool
    ) -> list[Value]:
        scores = self.scores(self.floats(query), self.floats(key))
        masks = [] if value.mask is None else [value.mask[..., None, :]]
        mask = _all_of([*masks, _causal(*K.shape(scores)[-2:])] if is_causal else masks)
        weights = K.softmax(scores if mask is None else hide(scores, mask, self.since(3, 16)))
        if self.since(3, 16) and mask is not None:
            weights = K.where(mask, weights, 0.0)
        weights = self.dropped(weights)
        y = weights @ self.floats(value)
        y = y if query.mask is None else K.where(query.mask[..., None], y, 0.0)
        return [Value(y, query.mask), Value(weights)][: 1 + with_scores]


@converts("AdditiveAttention")
class AdditiveAttention(Attention):
    use_scale: bool = True
    score_mode: Literal["dot"] = "dot"

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        scale = self.variable("scale", K.role.Weight, query.shape[-1]) if self.use_scale else 1.0
        return K.sum(K.tanh(query[..., None, :] + key[..., None, :, :]) * scale, -1)


@converts("MultiHeadAttention")
class MultiHeadAttention(_Attention):
    num_heads: Count
    key_dim: Count
    value_dim: Count | None = None
    use_bias: bool = True
    output_shape: Annotated[Sizes, bool] | None = None
    attention_axes: Axes | None = None
    softmax_robust_masking: bool = False
    use_gate: bool = False
    sliding_window: Count | None = None
    takes_penalties = True
    takes_masks_off: ClassVar[bool] = True

    @property
    def key_heads(self) -> int:
        return self.num_heads

    def variables(self) -> list[str]:
        uses = named_if(query=True, key=True, gate=self.use_gate, value=True, output=True)
        own = named_if(kernel=True, bias=self.use_bias)
        return [f"{use}_dense/{name}" for use in uses for name in own]

    def call(
        self,
        query: Value,
        value: Value,
        key: Value | None = None,
        query_mask: Value | None = None,
        value_mask: Value | None = None,
        key_mask: Value | None = None,
        attention_mask: Value | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> list[Value]:
        query, value = as_value(query), as_value(value)
        key = value if key is None else as_value(key)
        # One that takes the masks off uses the query's own, whatever `query_mask` is.
        is_own = self.takes_masks_off or query_mask is None
        real = query.mask if is_own else as_value(query_mask).tensor
        masks = [] if real is None else [real[..., None]]
        for given, owner in (value_mask, value), (key_mask, key):
            if (mask := owner.mask if given is None else as_value(given).tensor) is not None:
                masks.append(mask[..., None, :])
        if attention_mask is not None:
            masks.append(K.cast(as_value(attention_mask).tensor, "bool"))
        bare = {each: Value(self.floats(each)) for each in (query, key, value)}
        mask, flags = _all_of(masks), (bool(return_attention_scores), bool(use_causal_mask))
        inputs = bare[query], bare[key], bare[value], None if mask is None else Value(mask)
        outputs = self.scoped(self._attend, *inputs, *flags)
        outputs[0].mask = query.mask
        if self.takes_masks_off and self.since(3, 8):  # Later layers then see none.
            query.mask = key.mask = value.mask = None
        return outputs

    def _attend(
        self,
        query: Value,
        key: Value,
        value: Value,
        given: Value | None,
        with_scores: bool,
        is_causal: bool,
    ) -> list[Value]:
        rank, value_dim = query.tensor.ndim, self.value_dim or self.key_dim
        axes = as_axes(self.attention_axes or range(1, rank - 1), rank)
        if not axes or not set(axes) <= set(range(1, rank - 1)):
            raise IncompatibleWeightsError(f"it cannot attend to axes {axes} of {rank}")
        if rank > 3 and (given or with_scores or is_causal or self.sliding_window):
            raise IncompatibleWeightsError("its masks and scores are read for sequences only")
        # Other axes join the batch, and the attended ones become one.
        order = [*(axis for axis in range(rank - 1) if axis not in axes), *axes, rank - 1]

        def heads(use: str, x: Tensor, count: int, size: int) -> Tensor:
            y = self._project(use, x, [x.shape[-1]], [count, size])
            sizes = K.shape(y := K.transpose(y, order))
            rows, steps = math.prod(sizes[: -len(axes) - 1]), math.prod(sizes[-len(axes) - 1 : -1])
            y = K.swapaxes(K.reshape(y, (rows, steps, count, size)), 1, 2)
            return y if count == self.num_heads else K.repeat(y, self.num_heads // count, axis=1)

        q = heads("query", query.tensor, self.num_heads, self.key_dim)
        k = heads("key", key.tensor, self.key_heads, self.key_dim)
        v = heads("value", value.tensor, self.key_heads, value_dim)
        masks = [] if given is None else [given.tensor]
        if self.sliding_window:
            distances = abs(K.arange(K.shape(q)[2])[:, None] - K.arange(K.shape(k)[2]))
            masks.append(distances[None] < self.sliding_window)
        mask = _all_of([*masks, _causal(K.shape(q)[2], K.shape(k)[2])] if is_causal else masks)
        weights = self._weights(q, k, mask, with_scores)
        y = self.dropped(weights) @ v
        if not masks and (query is key or not is_causal):
            fused = K.attention(q, k, v, causal=is_causal)
            y = K.in_training(y, fused) if self.dropout else fused
        if self.use_gate:
            y = y * K.sigmoid(heads("gate", query.tensor, self.num_heads, value_dim))

        outer = [K.shape(query.tensor)[axis] for axis in order[:-1]]
        y = K.reshape(K.swapaxes(y, 1, 2), (*outer, self.num_heads * value_dim))
        y = K.transpose(y, [order.index(axis) for axis in range(rank)])
        shape = self.output_shape or query.tensor.shape[-1]
        sizes = shape if isinstance(shape, list) else [shape]
        y = self._project("output", y, [self.num_heads, value_dim], sizes)
        y = K.reshape(y, (*K.shape(y)[:-1], *sizes)) if sizes[1:] else y
        return [Value(y), Value(weights)][: 1 + with_scores]

    def _weights(self, q: Tensor, k: Tensor, mask: Tensor | None, with_scores: bool) -> Tensor:
        scores = (q * (1 / math.sqrt(self.key_dim))) @ K.swapaxes(k, 2, 3)
        if mask is None:
            return K.softmax(scores)
        mask = mask[..., None, :, :] if mask.ndim == 3 else mask
        weights = K.softmax(hide(scores, mask, self.is_keras3 or self.softmax_robust_masking))
        # A query that sees no key weighs all alike, except on this path of Keras 3.
        is_zeroed = self.since(3, 10) and (self.dropout or with_scores)
        return K.where(mask, weights, 0.0) if is_zeroed else weights

    def _project(self, use: str, x: Tensor, ins: list[int | None], outs: list[int]) -> Tensor:
        def make() -> ops.Dense:
            kernel = self.weight(f"{use}_dense/kernel", *ins, *outs)
            bias = self.optional(f"{use}_dense/bias", *outs)
            W = kernel.reshape(math.prod(kernel.shape[: len(ins)]), -1)
            b = None if bias is None else bias.ravel()
            return ops.Dense(W.shape[1], W, b, name=use, **self.regularizers())

        return self.run(self.once(use, make), x)


@converts("GroupedQueryAttention GroupQueryAttention")
class GroupedQueryAttention(MultiHeadAttention):
    head_dim: Count
    num_query_heads: Count
    num_key_value_heads: Count
    num_heads: Count = 1  # These two come from the three above.
    key_dim: Count = 1
    takes_masks_off = False

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads

    def read(self, reader: PartReader) -> None:
        self.num_heads, self.key_dim = self.num_query_heads, self.head_dim
        if self.num_heads % self.key_heads:
            reader.refuse(self.site, "num_query_heads is no multiple of num_key_value_heads")
