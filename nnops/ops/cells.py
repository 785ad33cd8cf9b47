"""Recurrent cells: ops that take one step, and that `RNN` repeats."""

from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.spec import compatible
from nnops.module import (
    Activation,
    Init,
    NNOps,
    OpLike,
    Regularizer,
    as_activation,
    built_in,
    check_init,
    regularize,
)
from nnops.module.state import own_stream
from nnops.ops.inputs import check_input, input_features
from nnops.roles import Bias, NormScale, NormShift, Role, Weight

_EPSILON = 1e-5
_HARD_SIGMOIDS: dict[str, Callable[[Tensor], Tensor]] = {
    "hard_sigmoid": lambda x: K.clip(x / 6 + 0.5, 0, 1),
    "keras2_hard_sigmoid": lambda x: K.clip(0.2 * x + 0.5, 0, 1),
}


def _as_activation(value: Activation) -> OpLike:
    return value if isinstance(value, str) and value in _HARD_SIGMOIDS else as_activation(value)


def _activated(function: OpLike, x: Tensor) -> Tensor:
    return (_HARD_SIGMOIDS[function] if isinstance(function, str) else function)(x)


class _Cell(NNOps):
    """What the cells share: `W [in, gates*H]`, `R [H, gates*H]` and `b [gates*H]`."""

    _gates: int

    def __init__(
        self,
        num_units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        recurrent_dropout: float = 0.0,
        layer_norm: bool = False,
        W_init: Init = K.initializers.glorot_uniform,
        R_init: Init = K.initializers.orthogonal,
        b_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        R_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, R=R_regularizer, b=b_regularizer)
        self.num_units = validate.positive(num_units, "num_units")
        self.activation = _as_activation(activation)
        self.recurrent_activation = _as_activation(recurrent_activation)
        self.recurrent_dropout = validate.dropout_level(recurrent_dropout)
        self.layer_norm = validate.flag(layer_norm, "layer_norm")
        self.W_init, self.R_init = check_init(W_init, "W_init"), check_init(R_init, "R_init")
        self.b_init = check_init(b_init, "b_init", optional=True)

    @property
    def state_size(self) -> int | tuple[int, int]:
        """The width of `h`, which is `num_units`."""
        return self.num_units

    def _initialize(self) -> None:
        width = self.state_size[0] if isinstance(self.state_size, tuple) else self.state_size
        self._create_gates(self.W_init, "W", Weight, input_features(self, rank=2))
        self._create_gates(self.R_init, "R", Weight, width)
        if self.b_init is not None:
            self._create_gates(self.b_init, "b", Bias)
        for name in ("gamma_W", "gamma_R") if self.layer_norm else ():
            self._create_gates(1.0, name, NormScale)
        if self.recurrent_dropout:
            own_stream(self)

    def _create_gates(self, init: Init, name: str, role: type[Role], *rows: int) -> None:
        """An array is the whole parameter. Anything else makes each gate's part of it."""
        parts = 1 if getattr(init, "ndim", 0) else self._gates
        shape = (*rows, self._gates * self.num_units // parts)
        self.config.create_params(init, shape, name, roles=role, nb_params=parts)

    def _from_input(self, X: Tensor) -> Tensor:
        check_input(X, rank=2, features=self.W.shape[0])
        product = K.cast(X, self.W.dtype) @ self.W
        product = _normalized(product, self.gamma_W) if self.layer_norm else product
        return product + self.b if "b" in self.config else product

    def _from_state(self, h: Tensor, columns: slice = slice(None)) -> Tensor:
        product = h @ self.R[:, columns]
        return _normalized(product, self.gamma_R[columns]) if self.layer_norm else product

    def _dropped(self, h: Tensor, mask: Tensor | None) -> Tensor:
        return K.dropout(h, self.recurrent_dropout) if mask is None else h * mask

    def _checked(self, X: Tensor, state: Any, width: int) -> Tensor:
        state = as_tensor(state, self.W.dtype)
        if not compatible(state.shape, (X.shape[0], width)):
            raise ShapeError.of_op(
                f"expects a state of shape {(X.shape[0], width)}, got {state.shape}"
            )
        return state

    def _split(self, x: Tensor) -> list[Tensor]:
        return K.split(x, (x.shape[1] or 0) // self.num_units, axis=1)


def _normalized(x: Tensor, gamma: Tensor) -> Tensor:
    centred = x - K.mean(x, axis=-1, keepdims=True)
    variance = K.mean(centred * centred, axis=-1, keepdims=True)
    return centred * (1 / K.sqrt(variance + _EPSILON)) * gamma


@built_in()
class LSTMCell(_Cell):
    """One step of an LSTM, for `RNN`: `cell(X [B, in], (h, c))` gives `(h, (h, c))`.

    With `H = num_units`, the parameters are `W [in, 4*H]`, `R [H, 4*H]` and `b [4*H]`. The gates
    lie side by side in the order input, forget, candidate, output.

    Args:
        activation: The function in place of tanh.
        recurrent_activation: The function in place of the gates' sigmoid.
        recurrent_dropout: In training, drop this share of the units of `h` before the product with
            `R`. The same units are dropped at every step of a sequence.
        layer_norm: Normalize `X @ W`, `h @ R`, and `c` on its way to `h`.
        peepholes: Let the gates also see `c`, through the parameters `peephole_i`, `peephole_f` and
            `peephole_o`, each `[H]`.
        projection: Multiply `h` by a parameter `P [H, projection]`. `h` then has that width, and
            `R` that many rows.
        cell_clip: Keep `c` between minus and plus this number.
        b_init: `[0, 1, 0, 0]` starts with the forget gate open, as Keras does.
    """

    _gates = 4

    def __init__(
        self,
        num_units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        recurrent_dropout: float = 0.0,
        layer_norm: bool = False,
        peepholes: bool = False,
        projection: int | None = None,
        cell_clip: float | None = None,
        W_init: Init = K.initializers.glorot_uniform,
        R_init: Init = K.initializers.orthogonal,
        b_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        R_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
    ) -> None:
        shared = (num_units, activation, recurrent_activation, recurrent_dropout, layer_norm)
        super().__init__(*shared, W_init, R_init, b_init, name)
        regularize(self, W=W_regularizer, R=R_regularizer, b=b_regularizer)
        self.peepholes = validate.flag(peepholes, "peepholes")
        self.projection = (
            None if projection is None else validate.positive(projection, "projection")
        )
        self.cell_clip = None if cell_clip is None else validate.number(cell_clip, "cell_clip")
        if self.cell_clip is not None and self.cell_clip <= 0:
            raise ArgumentError(f"cell_clip must be above 0, or None, got {cell_clip!r}")

    @property
    def state_size(self) -> tuple[int, int]:
        """The widths of `h` and `c`."""
        return self.projection or self.num_units, self.num_units

    def _initialize(self) -> None:
        super()._initialize()
        create, units = self.config.create_params, self.num_units
        for gate in "ifo" if self.peepholes else "":
            create(0.0, units, f"peephole_{gate}", roles=Weight)
        if self.layer_norm:
            create(1.0, units, "gamma_c", roles=NormScale)
            create(0.0, units, "beta_c", roles=NormShift)
        if self.projection:
            create(K.initializers.glorot_uniform, (units, self.projection), "P", roles=Weight)

    def _apply(self, X: Tensor, state: Any, recurrent_mask: Tensor | None = None) -> Any:
        if not isinstance(state, list | tuple) or len(state) != 2:
            raise ArgumentError.of_op("expects its state as a pair, (h, c)")
        from_input = self._from_input(X)
        h, c = (self._checked(X, *pair) for pair in zip(state, self.state_size, strict=True))
        from_state = self._from_state(self._dropped(h, recurrent_mask))
        i, f, candidate, o = self._split(from_input + from_state)
        kept = self._gate(f, "f", c) * c
        c = kept + self._gate(i, "i", c) * _activated(self.activation, candidate)
        c = c if self.cell_clip is None else K.clip(c, -self.cell_clip, self.cell_clip)
        shown = _normalized(c, self.gamma_c) + self.beta_c if self.layer_norm else c
        h = self._gate(o, "o", c) * _activated(self.activation, shown)
        h = h @ self.P if self.projection else h
        return h, (h, c)

    def _gate(self, x: Tensor, gate: str, c: Tensor) -> Tensor:
        seen = x + c * self.config[f"peephole_{gate}"] if self.peepholes else x
        return _activated(self.recurrent_activation, seen)


@built_in()
class GRUCell(_Cell):
    """One step of a GRU, for `RNN`: `cell(X [B, in], h)` gives `(h, h)`.

    With `H = num_units`, the parameters are `W [in, 3*H]`, `R [H, 3*H]` and `b [3*H]`. The gates
    lie side by side in the order reset, update, candidate.

    Args:
        activation: The function in place of tanh.
        recurrent_activation: The function in place of the gates' sigmoid.
        recurrent_dropout: In training, drop this share of the units of `h` before the product with
            `R`. The same units are dropped at every step of a sequence.
        layer_norm: Normalize the products with `W` and with `R`.
        reset_after: The reset gate scales `h @ R + b_R`, as in cuDNN and PyTorch, with a second
            bias `b_R [3*H]`. With `False`, it scales `h` before the product.
    """

    _gates = 3

    def __init__(
        self,
        num_units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        recurrent_dropout: float = 0.0,
        layer_norm: bool = False,
        reset_after: bool = True,
        W_init: Init = K.initializers.glorot_uniform,
        R_init: Init = K.initializers.orthogonal,
        b_init: Init | None = 0.0,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        R_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
    ) -> None:
        shared = (num_units, activation, recurrent_activation, recurrent_dropout, layer_norm)
        super().__init__(*shared, W_init, R_init, b_init, name)
        regularize(self, W=W_regularizer, R=R_regularizer, b=b_regularizer)
        self.reset_after = validate.flag(reset_after, "reset_after")

    def _initialize(self) -> None:
        super()._initialize()
        if self.reset_after and self.b_init is not None:
            self._create_gates(0.0, "b_R", Bias)

    def _apply(self, X: Tensor, state: Any, recurrent_mask: Tensor | None = None) -> Any:
        x_reset, x_update, x_new = self._split(self._from_input(X))
        h, gates = self._checked(X, state, self.num_units), 2 * self.num_units
        seen = self._dropped(h, recurrent_mask)
        product = self._from_state(seen, slice(None if self.reset_after else gates))
        parts = self._split(product + self.b_R if "b_R" in self.config else product)
        reset = _activated(self.recurrent_activation, x_reset + parts[0])
        update = _activated(self.recurrent_activation, x_update + parts[1])
        if self.reset_after:
            h_new = reset * parts[2]
        else:
            h_new = self._from_state(reset * seen, slice(gates, None))
        h = (1 - update) * _activated(self.activation, x_new + h_new) + update * h
        return h, h


@built_in()
class SimpleCell(_Cell):
    """One step of a plain RNN, for `RNN`: `cell(X [B, in], h)` gives `(h, h)`.

    The new `h` is `activation(X @ W + b + h @ R)`. With `H = num_units`, the parameters are
    `W [in, H]`, `R [H, H]` and `b [H]`.

    Args:
        recurrent_activation: It has no effect, since this cell has no gate.
        recurrent_dropout: In training, drop this share of the units of `h` before the product with
            `R`. The same units are dropped at every step of a sequence.
        layer_norm: Normalize `X @ W` and `h @ R`.
    """

    _gates = 1

    def _apply(self, X: Tensor, state: Any, recurrent_mask: Tensor | None = None) -> Any:
        from_input = self._from_input(X)
        seen = self._dropped(self._checked(X, state, self.num_units), recurrent_mask)
        h = _activated(self.activation, from_input + self._from_state(seen))
        return h, h
