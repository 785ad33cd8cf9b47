"""The recurrence, with cuDNN's equations on every device."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from nnops.backend import initializers, rnn_params
from nnops.backend.elementwise import where
from nnops.backend.random import dropout as drop
from nnops.backend.random import in_training
from nnops.backend.rnn_params import check_mode, params_to_cudnn
from nnops.backend.shapes import arange, broadcast_to, concatenate, flatten, reshape, shape
from nnops.backend.state import variable_scope
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, apply, as_tensor, constant_value, items
from nnops.graph.compose import as_float, cast
from nnops.graph.geometry import GATES
from nnops.graph.primitives.masked import real_steps, take_steps
from nnops.graph.spec import BOOL, INT64, compatible
from nnops.validate import dropout_level, positive

__all__ = ["cudnn_rnn", "reverse_sequence"]


def cudnn_rnn(
    X: Any,
    num_units: int,
    rnn_mode: str,
    num_layers: int = 1,
    parameters: Any = None,
    h0: Any = None,
    c0: Any = None,
    lengths: Any = None,
    skip_input: bool = False,
    is_bidirectional: bool = False,
    dropout: float = 0.0,
    is_training: bool | None = None,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """Run a stacked RNN with cuDNN's equations, on any device. `N.CudnnRNN` is the op for it.

    Args:
        X: `[B, T, features]`.
        num_units: The width `H` of a state.
        rnn_mode: `"lstm"`, `"gru"`, `"rnn_tanh"` or `"rnn_relu"`.
        parameters: cuDNN's flat vector, or the `(weights, biases)` of `K.init_rnn`. With `None`,
            new variables are made under the scope `name`.
        h0: The first state, `[layers*dirs, B, H]`. A number, `[B, H]` or a batch of 1 is broadcast,
            and `None` is zeros.
        c0: An LSTM's first cell state, likewise.
        lengths: Integers `[B]`. Past a row's length its output is zero and its state is kept.
        skip_input: The first layer has no input matrices, and every gate gets `X` itself, which
            must be `H` wide.
        is_bidirectional: Each layer runs both ways, so `dirs` is 2.
        dropout: The level of dropout between layers, in training.
        is_training: `None` follows the mode of the call or function.

    Returns:
        `(y, h)`, or `(y, h, c)` for an LSTM. `y` is `[B, T, dirs*H]`, and the final states are
            `[layers*dirs, B, H]`.
    """
    x, mode = as_float(X), check_mode(rnn_mode)
    units, layers = positive(num_units, "num_units"), positive(num_layers, "num_layers")
    with variable_scope(name) if name else nullcontext():
        try:
            if x.ndim != 3 or not x.shape[2]:
                raise ShapeError(f"expects [batch, time, known features], got shape {x.shape}")
            sizes = (x.shape[2], units, layers, mode, skip_input, is_bidirectional)
            if isinstance(parameters, tuple) and len(parameters) == 2:  # as `init_rnn` gives them
                parameters = params_to_cudnn(*parameters)
            flat = None if parameters is None else cast(parameters, x.dtype)
            if flat is None:
                slots, glorot = rnn_params.layout(*sizes), initializers.glorot_uniform
                weights, biases = rnn_params.make_variables(slots, glorot, 0.0, x.dtype)
            else:
                weights, biases = rnn_params.cudnn_to_params(flat, *sizes)
            stack = StackedRNN(mode, units, layers, bool(is_bidirectional), bool(skip_input))
            states = stack.initial_states(x, h0, c0)
            return stack.run(x, weights, biases, states, lengths, dropout, is_training, flat)
        except ShapeError as error:
            raise ShapeError(f"{name or 'cudnn_rnn'} {error}") from None


class StackedRNN:
    """The fixed sizes of a stacked RNN, and the graph that runs it."""

    def __init__(
        self, mode: str, units: int, layers: int, bidirectional: bool, skip_input: bool
    ) -> None:
        self.mode, self.units, self.layers = mode, units, layers
        self.bidirectional, self.skip_input = bidirectional, skip_input
        self.directions = 1 + bidirectional

    def initial_states(self, x: Tensor, h0: Any, c0: Any) -> list[Tensor]:
        """The given states, or zeros, broadcast to `[layers*dirs, B, H]`."""
        if c0 is not None and self.mode != "lstm":
            raise ArgumentError(f"only an LSTM has a cell state, but a {self.mode} was given c0")
        given = {"h0": h0, "c0": c0} if self.mode == "lstm" else {"h0": h0}
        return [self._broadcast(name, state, x) for name, state in given.items()]

    def _broadcast(self, name: str, state: Any, x: Tensor) -> Tensor:
        state = as_tensor(0.0 if state is None else state, x.dtype)
        full = (self.layers * self.directions, x.shape[0], self.units)
        accepted = [(), full, full[1:], (full[0], 1, full[2]), (1, full[2])]
        if not any(compatible(state.shape, option) for option in accepted):
            raise ShapeError.of_op(
                f"expects {name} of shape {full} (or a number, [batch, units], or a batch of 1), "
                f"got {state.shape}"
            )
        return broadcast_to(state, (full[0], shape(x)[0], full[2]))

    def run(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        states: Sequence[Tensor],
        lengths: Any,
        dropout: float,
        training: bool | None = None,
        flat: Tensor | None = None,
        *,
        step_mask: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """`(y, h[, c])`. `flat` is the vector that `weights` and `biases` were cut from, if any.

        A `step_mask` takes the place of `lengths`.
        """
        extra = [] if lengths is None else [checked_lengths(lengths, x)]
        extra = extra if step_mask is None else [step_mask]
        if self.skip_input:
            weights, flat = self._with_identity_inputs(weights), None
        flat = params_to_cudnn(weights, biases) if flat is None else flat
        whole = self._primitive(self.layers, x, flat, *states, *extra)
        if not dropout_level(dropout) or self.layers == 1:
            return tuple(whole)

        # cuDNN's own dropout state cannot be saved, so training goes a layer at a time.
        per_layer = len(biases) // self.layers
        finals = []
        for layer in range(self.layers):
            own = slice(layer * per_layer, (layer + 1) * per_layer)
            rows = slice(layer * self.directions, (layer + 1) * self.directions)
            x = drop(x, dropout, training=True) if layer else x
            params = params_to_cudnn(weights[own], biases[own])
            x, *last = self._primitive(1, x, params, *(state[rows] for state in states), *extra)
            finals.append(last)
        dropped = [x, *map(concatenate, zip(*finals, strict=True))]
        return tuple(in_training(a, b, training) for a, b in zip(dropped, whole, strict=True))

    def _primitive(self, layers: int, *inputs: Tensor) -> list[Tensor]:
        sizes = {"units": self.units, "layers": layers, "bidirectional": self.bidirectional}
        primitive = "masked_rnn" if inputs[-1].dtype == BOOL else "rnn"
        return items(apply(primitive, *inputs, mode=self.mode, **sizes))

    def _with_identity_inputs(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """A product with the identity is exact, so no engine needs to know of `skip_input`."""
        gates, count = len(GATES[self.mode]), arange(self.units)
        identity = cast(apply("equal", count[:, None], count), weights[0].dtype)
        filled: list[Tensor] = []
        for start in range(0, gates * self.directions, gates):
            filled += [identity] * gates + list(weights[start : start + gates])
        return filled + list(weights[gates * self.directions :])


def checked_lengths(lengths: Any, x: Tensor) -> Tensor:
    lengths = lengths if isinstance(lengths, Tensor) else as_tensor(lengths, INT64)
    if lengths.dtype.kind not in "iu":
        raise DTypeError(f"lengths must be integers, got {lengths.dtype}")
    if not compatible(lengths.shape, x.shape[:1]):
        raise ShapeError.of_op(f"expects lengths of shape {x.shape[:1]}, got {lengths.shape}")
    if (values := constant_value(lengths)) is not None:
        time = x.shape[1]
        if np.any(values < 0) or (time is not None and np.any(values > time)):
            raise ShapeError.of_op(
                f"expects lengths from 0 to {time}, got {values.min()} to {values.max()}"
            )
    return lengths


def reverse_real(x: Tensor, step_mask: Tensor) -> Tensor:
    """`x [B, T, ...]` with each row's real steps reversed, and its masked ones where they were."""
    order, places, counts = real_steps(step_mask)
    mirrored = where(step_mask, counts[:, None] - 1 - places, places)
    return take_steps(x, take_steps(order, mirrored))


def reverse_sequence(x: Any, lengths: Any = None) -> Tensor:
    """`x [B, T, ...]` with each row's real steps reversed, and its padding left at the end.

    `lengths` is integers `[B]`, or `None` for whole rows.
    """
    x = as_tensor(x)
    if lengths is None:
        return x[:, ::-1]
    batch, time, *rest = shape(x)
    steps, ends = arange(time), cast(checked_lengths(lengths, x), INT64)[:, None]
    # A length that is too large is clamped here; the recurrence is what reports it.
    ends = where(ends > time, time, ends)
    source = where(steps < ends, ends - 1 - steps, steps) + arange(batch)[:, None] * time
    rows = apply("take", reshape(x, (batch * time, *rest)), flatten(source), axis=0)
    return reshape(rows, (batch, time, *rest))
