"""Attention, the Transformer's block, and positions for them."""

from typing import Any

import numpy as np

from nnops import backend as K
from nnops import roles, validate
from nnops.backend import portable
from nnops.backend.shapes import lookup
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float, checked
from nnops.graph.spec import compatible
from nnops.module import (
    Activation,
    Init,
    NNOps,
    Regularizer,
    as_activation,
    built_in,
    check_init,
    regularize,
)
from nnops.module.masks import checked_mask, needed_mask, with_mask
from nnops.module.state import own_stream
from nnops.ops.inputs import check_input, input_features


def _optional_size(value: int | None, what: str) -> int | None:
    return None if value is None else validate.positive(value, what)


class _Attending(NNOps):
    """An op with named projections, which reads a memory whose width its first call may decide."""

    def _configure(self, memory_features: int | None, W_init: Init, b_init: Init | None) -> None:
        self.memory_features = _optional_size(memory_features, "memory_features")
        self.W_init = check_init(W_init, "W_init")
        self.b_init = check_init(b_init, "b_init", optional=True)

    def _create(self, name: str, inputs: int, outputs: int, has_bias: bool = True) -> None:
        self.config.create_params(self.W_init, (inputs, outputs), f"W_{name}", roles=roles.Weight)
        if has_bias and self.b_init is not None:
            self.config.create_params(self.b_init, (outputs,), f"b_{name}", roles=roles.Bias)

    def _create_for_memory(self, features: int) -> None:
        raise NotImplementedError

    def _projected(self, name: str, x: Tensor) -> Tensor:
        product = K.dot(x, self.config[f"W_{name}"])
        return product + self.config[f"b_{name}"] if f"b_{name}" in self.config else product

    def _fit_to(self, memory: Tensor) -> None:
        if self.memory_features is None:
            if not (features := memory.shape[2]):
                raise ShapeError.of_op(f"needs a memory of known width, got shape {memory.shape}")
            self._create_for_memory(features)
            self.memory_features = features
        if memory.shape[2] not in (self.memory_features, None):
            raise ShapeError.of_op(
                f"expects a memory with {self.memory_features} features, got shape {memory.shape}"
            )


def _memory(
    X: Tensor, memory: Any, step_mask: Tensor | None, memory_mask: Any
) -> tuple[Tensor, Tensor | None]:
    """What `X` attends to, with zeros for its padding, and the `[B, T]` mask of that or `None`."""
    is_own = memory is None
    memory = X if is_own else as_tensor(memory, X.dtype)
    if memory.ndim != 3 or not compatible(memory.shape[:1], X.shape[:1]):
        raise ShapeError.of_op(
            f"expects a memory of shape [batch, time, features] for an input of shape {X.shape}, "
            f"got {memory.shape}"
        )
    real = step_mask if is_own else needed_mask(memory) if memory_mask is None else None
    if memory_mask is not None:
        if not compatible(found := as_tensor(memory_mask).shape, memory.shape[:2]):
            raise ShapeError.of_op(
                f"expects a memory_mask of shape {memory.shape[:2]}, got {found}"
            )
        given = checked_mask(memory_mask, memory)
        real = given if real is None else real & given
    memory = with_mask(memory, None)  # or the result could take it for its own
    return memory if real is None else K.where(real[:, :, None], memory, 0), real


def _with_steps(X: Tensor) -> Tensor:
    """The queries as a sequence. A decoder's single step comes as `[B, features]`."""
    if X.ndim not in (2, 3):
        raise ShapeError.of_op(
            f"expects [batch, time, features], or one step as [batch, features]; got {X.shape}"
        )
    return as_float(X if X.ndim == 3 else X[:, None])


class _MultiHead(_Attending):
    def __init__(
        self,
        num_heads: int,
        head_size: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        name: str | None = None,
        *,
        memory_features: int | None = None,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        seed: int | None = None,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.num_heads = validate.positive(num_heads, "num_heads")
        self.head_size = _optional_size(head_size, "head_size")
        self.causal = validate.flag(causal, "causal")
        self.dropout, self.seed = validate.dropout_level(dropout), validate.seed(seed)
        self._configure(memory_features, W_init, b_init)

    def _initialize(self) -> None:
        features = input_features(self)
        if self.head_size is None and features % self.num_heads:
            raise ShapeError.of_op(
                f"cannot share {features} features equally among {self.num_heads} heads; "
                "give head_size"
            )
        width = self.num_heads * self.head_size if self.head_size else features
        self._create("query", features, width)
        self._create("output", width, features)
        if self.dropout:
            own_stream(self, self.seed)
        if self.memory_features:
            self._create_for_memory(self.memory_features)

    def _create_for_memory(self, features: int) -> None:
        for name in ("key", "value"):
            self._create(name, features, self.W_query.shape[1])

    def _attended(self, X: Tensor, memory: Tensor, real: Tensor | None) -> Tensor:
        width = self.W_query.shape[1]

        def heads(name: str, x: Tensor) -> Tensor:
            shape = (*K.shape(x)[:2], self.num_heads, width // self.num_heads)
            return K.swapaxes(K.reshape(self._projected(name, x), shape), 1, 2)

        self._fit_to(memory)
        mask = None if real is None else real[:, None, None]
        q, k, v = heads("query", X), heads("key", memory), heads("value", memory)
        y = K.attention(q, k, v, mask, self.causal, dropout=self.dropout)
        return self._projected("output", K.reshape(K.swapaxes(y, 1, 2), (*K.shape(X)[:2], width)))


@built_in()
class MultiHeadAttention(_MultiHead):
    """Scaled dot-product attention with several heads. It keeps the input's shape.

    It is called as `op(X, memory=None, step_mask=None, memory_mask=None)`. `X [B, T, features]`
    attends to `memory [B, S, memory_features]`, or to itself if there is none. With a memory, `X`
    may also be one step, `[B, features]`. `memory_mask [B, S]` is true at the memory's real steps,
    and defaults to the mask that flows with it. A query that sees no real step attends to zeros.

    The parameters are `W_query`, `W_key`, `W_value` and `W_output`, each `[in, out]` with the heads
    side by side, and the biases `b_query`, `b_key`, `b_value` and `b_output`.

    Args:
        head_size: The width of each head. `None` means `features / num_heads`.
        causal: Hide later steps from each query. The last query lines up with the last key.
        dropout: The dropout level on the attention weights, in training.
        memory_features: The memory's width. `None` takes it from the first call.
    """

    def _apply(
        self,
        X: Tensor,
        memory: Any = None,
        step_mask: Tensor | None = None,
        memory_mask: Any = None,
    ) -> Tensor:
        check_input(X, 3 if memory is None else None, self.W_query.shape[0])
        queries = _with_steps(X)
        y = self._attended(queries, *_memory(queries, memory, step_mask, memory_mask))
        return y if X.ndim == 3 else y[:, 0]


@built_in()
class TransformerBlock(_MultiHead):
    """One layer of a Transformer: `[B, T, features] -> [B, T, features]`.

    Self-attention is followed by a two-layer network, and each of these two parts has a layer norm
    and a skip connection. Besides the parameters of `MultiHeadAttention`, it has
    `W_hidden [features, hidden_units]`, `W_final [hidden_units, features]`, `b_hidden` and
    `b_final`, and for the norms `gamma_1`, `beta_1`, `gamma_2` and `beta_2`.

    Args:
        hidden_units: The width of the network's hidden layer.
        causal: Hide later steps from each step.
        dropout: The dropout level, in training, on the attention weights, the hidden units and each
            part's result.
        activation: The hidden layer's activation.
        norm_first: Each part computes `X + part(norm(X))`. With `False`, it is `norm(X + part(X))`.
        epsilon: What the layer norms add to the variance.
        head_size: The width of each head. `None` means `features / num_heads`.
    """

    def __init__(
        self,
        num_heads: int,
        hidden_units: int,
        causal: bool = False,
        dropout: float = 0.0,
        name: str | None = None,
        *,
        activation: Activation = "relu",
        norm_first: bool = True,
        epsilon: float = 1e-5,
        head_size: int | None = None,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        seed: int | None = None,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        heads = (num_heads, head_size, causal, dropout)
        super().__init__(*heads, name, W_init=W_init, b_init=b_init, seed=seed)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.hidden_units = validate.positive(hidden_units, "hidden_units")
        self.activation = as_activation(activation)
        self.norm_first = validate.flag(norm_first, "norm_first")
        self.epsilon = validate.number(epsilon, "epsilon")

    def _initialize(self) -> None:
        self.memory_features = features = input_features(self, 3)
        super()._initialize()
        self._create("hidden", features, self.hidden_units)
        self._create("final", self.hidden_units, features)
        for part in (1, 2):
            self.config.create_params(1.0, features, f"gamma_{part}", roles=roles.NormScale)
            self.config.create_params(0.0, features, f"beta_{part}", roles=roles.NormShift)

    def _normalized(self, part: int, x: Tensor) -> Tensor:
        centred = x - K.mean(x, -1, keepdims=True)
        deviation = K.sqrt(K.mean(centred * centred, -1, keepdims=True) + self.epsilon)
        return centred / deviation * self.config[f"gamma_{part}"] + self.config[f"beta_{part}"]

    def _apply(self, X: Tensor, step_mask: Tensor | None = None) -> Tensor:
        check_input(X, 3, self.W_query.shape[0])

        def network(x: Tensor) -> Tensor:
            hidden = self.activation(self._projected("hidden", x))
            return self._projected("final", K.dropout(hidden, self.dropout))

        y = as_float(X)
        for part, layer in (1, lambda x: self._attended(x, x, step_mask)), (2, network):
            y += K.dropout(layer(self._normalized(part, y) if self.norm_first else y), self.dropout)
            y = y if self.norm_first else self._normalized(part, y)
        return y


@built_in()
class Attention(_Attending):
    """Attention with one head, whose result is a weighted mean of the memory's own steps.

    It is called as `MultiHeadAttention` is. `X [B, T, features]` and
    `memory [B, S, memory_features]` give `[B, T, memory_features]`. A decoder's single step,
    `X [B, features]`, gives `[B, memory_features]`. The weights are a softmax of the scores.

    Args:
        score: How a step `x` of `X` scores a step `m` of the memory. `"dot"` is their dot product,
            unscaled, and has no parameters. `"additive"` is
            `tanh(x @ W_query + b_query + m @ W_key) @ W_score`.
        num_units: The width inside the additive score. `None` means the features of `X`.
        memory_features: The memory's width. `None` takes it from the first call.
    """

    def __init__(
        self,
        score: str = "dot",
        num_units: int | None = None,
        name: str | None = None,
        *,
        memory_features: int | None = None,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.score = validate.one_of(score, ("dot", "additive"), "score")
        self.num_units = _optional_size(num_units, "num_units")
        if self.score == "dot" and num_units is not None:
            raise ArgumentError('num_units is for score="additive"; the dot score has no weights')
        self._configure(memory_features, W_init, b_init)

    def _initialize(self) -> None:
        if self.score == "additive":
            units = self.num_units or input_features(self)
            self._create("query", input_features(self), units)
            self._create("score", units, 1, has_bias=False)
            if self.memory_features:
                self._create_for_memory(self.memory_features)

    def _create_for_memory(self, features: int) -> None:
        self._create("key", features, self.W_query.shape[1], has_bias=False)

    def _apply(
        self,
        X: Tensor,
        memory: Any = None,
        step_mask: Tensor | None = None,
        memory_mask: Any = None,
    ) -> Tensor:
        features = self.W_query.shape[0] if self.score == "additive" else None
        check_input(X, 3 if memory is None else None, features)
        queries = _with_steps(X)
        memory, real = _memory(queries, memory, step_mask, memory_mask)
        mask = None if real is None else real[:, None]
        y = (self._dot if self.score == "dot" else self._additive)(queries, memory, mask)
        return y if X.ndim == 3 else y[:, 0]

    def _dot(self, X: Tensor, memory: Tensor, mask: Tensor | None) -> Tensor:
        if not compatible(X.shape[2:], memory.shape[2:]):
            raise ShapeError.of_op(
                f"needs as many features in its input as in the memory, got {X.shape[2]} and "
                f'{memory.shape[2]}; put a Dense before it, or use score="additive"'
            )
        return K.attention(X, memory, memory, mask, scale=1)

    def _additive(self, X: Tensor, memory: Tensor, mask: Tensor | None) -> Tensor:
        self._fit_to(memory)
        pairs = self._projected("query", X)[:, :, None] + self._projected("key", memory)[:, None]
        scores = K.sum(K.tanh(pairs) * self.W_score[:, 0], -1)
        if mask is not None:  # A row with no real step then takes the mean of its zeros.
            scores = K.where(mask, scores, np.finfo(scores.dtype).min)
        return K.softmax(scores) @ memory


@built_in()
class PositionalEncoding(NNOps):
    """Add a vector for each position to `X [B, T, features]`. Masked steps are not counted.

    By default, features `2i` and `2i + 1` get the sine and the cosine of
    `position / base ** (2i / features)`.

    Args:
        max_steps: Learn the vectors instead, as the parameter `W [max_steps, features]`. A longer
            sequence is then an error.
        W_init: The default is uniform between -0.05 and 0.05.
    """

    def __init__(
        self,
        max_steps: int | None = None,
        base: float = 10000.0,
        name: str | None = None,
        *,
        W_init: Init = K.initializers.uniform,
        W_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer)
        self.max_steps = _optional_size(max_steps, "max_steps")
        self.base = validate.number(base, "base", low=1.0)
        self.W_init = check_init(W_init, "W_init")

    def _initialize(self) -> None:
        if self.max_steps:
            shape = self.max_steps, input_features(self, 3)
            self.config.create_params(self.W_init, shape, "W", roles=roles.EmbeddingWeight)

    def _apply(self, X: Tensor, step_mask: Tensor | None = None) -> Tensor:
        check_input(X, 3, self.W.shape[1] if self.max_steps else None)
        X, steps = as_float(X), K.arange(K.shape(X)[1])
        positions = steps if step_mask is None else K.maximum(K.cumsum(step_mask, 1) - 1, 0)
        if self.max_steps:
            message = f"{self.name} has max_steps={self.max_steps}, and got a longer sequence"
            return X + lookup(self.W, checked(positions, positions < self.max_steps, message))
        return X + self._waves(positions, X)

    def _waves(self, positions: Tensor, X: Tensor) -> Tensor:
        if (features := X.shape[2]) is None:
            raise ShapeError.of_op(f"needs a known last axis, got shape {X.shape}")
        dtype = np.result_type(X.dtype, np.float32)
        rates = [portable.power(self.base, -i / features) for i in range(0, features, 2)]
        angles = K.cast(positions, dtype)[..., None] * as_tensor(rates, dtype)
        pairs = K.stack([K.sin(angles), K.cos(angles)], -1)
        waves = K.reshape(pairs, (*K.shape(positions), 2 * len(rates)))
        return K.cast(waves[..., :features], X.dtype)
