"""The recurrent op, with cuDNN's equations and weight layout on every device."""

from collections.abc import Sequence
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.backend import rnn_params
from nnops.backend.rnn import StackedRNN, reverse_real
from nnops.errors import ArgumentError
from nnops.graph import Spec, Tensor, Variable, apply
from nnops.graph.arguments import defaults
from nnops.graph.spec import BOOL
from nnops.module import (
    Init,
    NNOps,
    OutputLayout,
    Regularizer,
    arguments_of,
    built_in,
    check_init,
    regularize,
)
from nnops.module.masks import within_lengths
from nnops.module.parameters import create_state
from nnops.module.registry import is_built_in
from nnops.module.state import own_stream
from nnops.ops.inputs import check_input, input_features
from nnops.roles import Bias, CarriedState, InitialState, Weight

_MAX_LAYERS = 1024


class Recurrent(NNOps):
    """What the fused op and the op that runs a cell share: four options, and carried state."""

    def _configure(
        self, return_sequences: bool, return_states: bool, go_backwards: bool, stateful: bool
    ) -> None:
        self.return_sequences = validate.flag(return_sequences, "return_sequences")
        self.return_states = validate.flag(return_states, "return_states")
        self.go_backwards = validate.flag(go_backwards, "go_backwards")
        self.stateful = validate.flag(stateful, "stateful")

    @property
    def states(self) -> list[Variable]:
        """The variables in which a stateful op carries its states, each `[layers*dirs, B, H]`.

        Their batch axis is empty before the first call and after a reset.
        """
        states = [self.config.get(f"carried_{name}") for name in self._state_names()]
        return [state for state in states if isinstance(state, Variable)]

    def _state_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _carried(self) -> list[Variable]:
        if not self.states:
            raise ArgumentError.of_op(
                "was built without carried state; pass stateful=True when making it"
            )
        return self.states

    def _output_layout(self) -> OutputLayout:
        return OutputLayout(states=len(self._state_names()) if self.return_states else 0)


@built_in()
class CudnnRNN(Recurrent):
    """A stacked LSTM, GRU or plain RNN: `[B, T, features] -> [B, T, dirs*H]`.

    It has cuDNN's equations and weight layout on every device. `H` is `num_units`, and `dirs` is 2
    if it is bidirectional and 1 otherwise. It is called as
    `rnn(X, h0=None, c0=None, lengths=None)`, with states `[layers*dirs, B, H]` and `lengths [B]`.

    Unlike Keras's layers, it returns sequences by default, and starts with no extra bias on the
    forget gate and no orthogonal recurrent matrices.

    Args:
        W_init: One initializer for every gate's matrices, or a list of variables or arrays in the
            order of `weights`.
        b_init: The same for `biases`. `None` means no biases.
        rnn_mode: `"lstm"`, `"gru"`, `"rnn_tanh"` or `"rnn_relu"`.
        num_layers: At most 1,024.
        skip_input: Give the first layer no input matrices, so that every gate gets the input
            itself. The input must then have `H` features.
        is_bidirectional: Run each layer in both directions, and give the next layer both results.
        return_states: Return `(y, h)`, or `(y, h, c)` for an LSTM, with the final states.
        dropout: The dropout level between layers, in training.
        return_sequences: With `False`, `y` is the top layer's final states, `[B, dirs*H]`.
        go_backwards: Reverse each row's real steps first. The outputs come in the order in which
            they were computed, as in Keras.
        time_major: Take and give sequences as `[T, B, ...]`.
        stateful: Start each call from the final states of the call before.
        h0_init: Learn the first state, as the parameter `h0 [layers*dirs, 1, H]`, which starts from
            this initializer. With `None` the first state is zero.
        c0_init: The same for an LSTM's `c0`.
        W_regularizer: A penalty on the input matrices.
        R_regularizer: A penalty on the recurrent matrices.
    """

    def __init__(
        self,
        num_units: int,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        rnn_mode: str = "lstm",
        num_layers: int = 1,
        skip_input: bool = False,
        is_bidirectional: bool = False,
        return_states: bool = False,
        dropout: float = 0.0,
        return_sequences: bool = True,
        go_backwards: bool = False,
        time_major: bool = False,
        stateful: bool = False,
        h0_init: Init | None = None,
        c0_init: Init | None = None,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        R_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        regularize(self, R=R_regularizer)
        self.num_units = validate.positive(num_units, "num_units")
        self.rnn_mode = rnn_params.check_mode(rnn_mode)
        self.num_layers = validate.positive(num_layers, "num_layers")
        self.W_init = check_init(W_init, "W_init")
        self.b_init = check_init(b_init, "b_init", optional=True)
        self.h0_init = check_init(h0_init, "h0_init", optional=True)
        self.c0_init = check_init(c0_init, "c0_init", optional=True)
        self.skip_input = validate.flag(skip_input, "skip_input")
        self.is_bidirectional = validate.flag(is_bidirectional, "is_bidirectional")
        self._configure(return_sequences, return_states, go_backwards, stateful)
        self.time_major = validate.flag(time_major, "time_major")
        self.dropout = validate.dropout_level(dropout)
        if self.num_layers > _MAX_LAYERS:
            raise ArgumentError(f"num_layers must be at most {_MAX_LAYERS}, got {num_layers}")
        if c0_init is not None and self.rnn_mode != "lstm":
            raise ArgumentError(
                f"only an LSTM has a cell state, but a {rnn_mode} was given c0_init"
            )

    @property
    def weights(self) -> list[Tensor]:
        """The matrices in cuDNN's order: by layer, by direction, and then by gate.

        In each direction, every gate's input matrix `[H, in]` comes before the recurrent matrices
        `[H, H]`. The list is empty until the op is built.
        """
        return [self.config[slot.name] for slot in self._slots()[0]] if self.is_built else []

    @property
    def biases(self) -> list[Tensor]:
        """The biases `[H]`, two for each gate, ordered as `weights` is. `b_init=None` has none."""
        names = [slot.name for slot in self._slots()[1]] if self.is_built else []
        return [self.config[name] for name in names if name in self.config]

    def _slots(self) -> tuple[list[rnn_params.Slot], list[rnn_params.Slot]]:
        sizes = (input_features(self, rank=3), self.num_units, self.num_layers, self.rnn_mode)
        return rnn_params.layout(*sizes, self.skip_input, self.is_bidirectional)

    def _state_names(self) -> str:
        return "hc" if self.rnn_mode == "lstm" else "h"

    def _initialize(self) -> None:
        weights, biases = self._slots()
        groups = [(weights, self.W_init, "W_init", Weight), (biases, self.b_init, "b_init", Bias)]
        for slots, init, what, role in groups[: 1 if self.b_init is None else 2]:
            for slot, spec in zip(slots, rnn_params.specs_for(init, slots, what), strict=True):
                self.config.create_params(spec, slot.shape, slot.name, roles=role)
        rows, dtype = self.num_layers * (1 + self.is_bidirectional), self.weights[0].dtype
        for name, init in zip(self._state_names(), (self.h0_init, self.c0_init), strict=False):
            if init is not None:
                self.config.create_params(
                    init, (rows, 1, self.num_units), f"{name}0", roles=InitialState
                )
            if self.stateful:
                create_state(
                    self, f"carried_{name}", Spec((rows, None, self.num_units), dtype), CarriedState
                )
        if self.dropout and self.num_layers > 1:
            own_stream(self)
        if self.stateful and (self.h0_init is not None or self.c0_init is not None):
            create_state(self, "carried_rows", Spec((None,), BOOL), CarriedState)

    def _apply(
        self,
        X: Tensor,
        h0: Any = None,
        c0: Any = None,
        lengths: Any = None,
        *,
        step_mask: Tensor | None = None,
    ) -> Any:
        weights, width = self.weights, input_features(self)
        check_input(X, rank=3, features=width)
        x = K.cast(K.swapaxes(X, 0, 1) if self.time_major else X, weights[0].dtype)
        x = x if x.shape[2] else K.reshape(x, (*K.shape(x)[:2], width))
        real = within_lengths(step_mask, lengths)
        if self.go_backwards:
            x = K.reverse_sequence(x, lengths) if real is None else reverse_real(x, real)

        stack = StackedRNN(
            self.rnn_mode, self.num_units, self.num_layers, self.is_bidirectional, self.skip_input
        )
        biases = self.biases or [K.zeros(self.num_units, x.dtype)] * len(self._slots()[1])
        first = self._first_states(stack, x, h0, c0)
        y, *last = stack.run(x, weights, biases, first, lengths, self.dropout, step_mask=real)

        if not self.return_sequences:
            y = K.concatenate([last[0][i] for i in range(-stack.directions, 0)], axis=-1)
        elif self.time_major:
            y = K.swapaxes(y, 0, 1)
        results = [y, *last] if self.return_states else [y]
        if self.stateful:
            results = [K.with_updates(result, self._carrying(last)) for result in results]
        return tuple(results) if self.return_states else results[0]

    def _first_states(self, stack: StackedRNN, x: Tensor, h0: Any, c0: Any) -> list[Tensor]:
        given = {"h": h0, "c": c0}
        chosen = [
            self.config.get(f"{n}0") if state is None else state for n, state in given.items()
        ]
        first = stack.initial_states(x, *chosen)
        for i, name in enumerate(self._state_names() if self.stateful else ""):
            if given[name] is None:
                kept = apply("carry", self._carried()[i], first[i], axis=1)
                if "carried_rows" in self.config:  # A row that was reset takes the learned state.
                    rows = apply("carry", self.carried_rows, K.ones(K.shape(x)[0], BOOL), axis=0)
                    kept = K.where(rows[:, None], kept, first[i])
                first[i] = kept
        return first

    def _carrying(self, last: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        updates: list[tuple[Tensor, Tensor]] = list(zip(self._carried(), last, strict=True))
        if "carried_rows" in self.config:
            updates.append((self.carried_rows, K.ones(K.shape(last[0])[1], BOOL)))
        return updates

    def _output_layout(self) -> OutputLayout:
        batch_axis = int(self.time_major and self.return_sequences)
        return super()._output_layout()._replace(batch_axis=batch_axis)


class _FixedMode(CudnnRNN):
    _mode: str

    def __init__(
        self,
        num_units: int,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        **options: Any,
    ) -> None:
        if "rnn_mode" in options:
            raise ArgumentError(
                f"{type(self).__name__} has a fixed mode; use CudnnRNN to choose one"
            )
        # Every argument is stored, defaults included, so that no later default can change a file.
        if is_built_in(self):
            given = arguments_of(self)
            arguments = defaults(CudnnRNN) | given
            given.clear()
            given.update((key, value) for key, value in arguments.items() if key != "rnn_mode")
        super().__init__(num_units, W_init, b_init, self._mode, **options)


@built_in()
class LSTM(_FixedMode):
    """A `CudnnRNN` with `rnn_mode="lstm"`: `[B, T, features] -> [B, T, dirs*num_units]`.

    Args:
        **options: Any other argument of `CudnnRNN`, by keyword, with the same default.
    """

    _mode = "lstm"


@built_in()
class GRU(_FixedMode):
    """A `CudnnRNN` with `rnn_mode="gru"`: `[B, T, features] -> [B, T, dirs*num_units]`.

    Args:
        **options: Any other argument of `CudnnRNN`, by keyword, with the same default.
    """

    _mode = "gru"
