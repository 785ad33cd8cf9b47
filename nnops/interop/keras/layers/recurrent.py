"""Recurrent layers: the fused op where its equations fit, and a cell in an `RNN` otherwise."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nnops import backend as K
from nnops import ops
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, as_tensor
from nnops.graph.geometry import GATES
from nnops.graph.traversal import leaves
from nnops.interop.keras.config import Config, both_directions
from nnops.interop.keras.layers.base import (
    Layer,
    PartReader,
    Value,
    as_value,
    converts,
    expect_rank,
    named_if,
)
from nnops.interop.keras.rnn_calls import MODES
from nnops.interop.keras.rnn_layers import decode
from nnops.interop.keras.settings import Activation, Count, Rate
from nnops.interop.rnn import Cell, RNNStack
from nnops.interop.rnn.cells import cell_op
from nnops.ops import NNOps
from nnops.ops.branches import checked_merge, merge


class _Cell(Layer):
    def call(self, inputs: Value, states: Any = None) -> Any:
        raise IncompatibleWeightsError("a cell is read inside an RNN only")


@converts("LSTMCell GRUCell SimpleRNNCell")
class CellLayer(_Cell):
    """A cell's settings and weights, which the layers `LSTM`, `GRU` and `SimpleRNN` have too."""

    units: Count
    activation: Activation = K.tanh
    recurrent_activation: Activation = K.sigmoid
    use_bias: bool = True
    reset_after: bool = False
    dropout: Rate = 0.0
    recurrent_dropout: Rate = 0.0
    ignored = "unit_forget_bias implementation seed unroll use_cudnn enable_caching_device"
    takes_penalties = True

    @property
    def mode(self) -> str:
        return MODES[self.site.kind]

    def variables(self) -> list[str]:
        return named_if(kernel=True, recurrent_kernel=True, bias=self.use_bias)

    def sequence_op(self, width: int | None, name: str, **options: Any) -> NNOps:
        """An op that runs this cell over a sequence."""
        cell, penalties = self._arrays(width), self.regularizers()
        if penalty := self.site.penalties.get("recurrent"):
            penalties["R_regularizer"] = penalty
        if mode := self._fused_mode():
            W, b = RNNStack(mode, [[cell]]).params()
            cls = {"lstm": ops.LSTM, "gru": ops.GRU}.get(mode, ops.CudnnRNN)
            options |= penalties | ({"rnn_mode": mode} if cls is ops.CudnnRNN else {})
            return cls(self.units, W, b if self.use_bias else None, name=name, **options)
        activity = penalties.pop("activity_regularizer", None)
        step = self._cell_op(cell, penalties)
        return ops.RNN(step, name=name, activity_regularizer=activity, **options)

    def _resets_after(self) -> bool:
        return self.reset_after or self.site.kind == "CuDNNGRU"

    def _fused_mode(self) -> str | None:
        if self.recurrent_dropout or (self.mode == "gru" and not self._resets_after()):
            return None
        if self.mode == "rnn":
            is_fused = self.activation in (K.tanh, K.relu)
            return f"rnn_{self.activation.__name__}" if is_fused else None
        is_usual = self.activation is K.tanh and self.recurrent_activation is K.sigmoid
        return self.mode if is_usual else None

    def _arrays(self, width: int | None) -> Cell:
        mode = "rnn_tanh" if self.mode == "rnn" else self.mode
        columns = len(GATES[mode]) * self.units
        arrays = [self.arrays[name] for name in self.variables()]
        for array, rows in zip(arrays, (width, self.units), strict=False):
            if array.shape != (rows, columns):
                raise IncompatibleWeightsError(
                    f"its config and input call for a kernel of shape {(rows, columns)}, but the "
                    f"weights have {array.shape}"
                )
        if mode == "gru" and self.use_bias and not self._resets_after():  # It has one bias.
            bias = self.weight(self.variables()[2], columns)
            pair = np.stack([bias, np.zeros_like(bias)])
            arrays[2] = replace(arrays[2], shape=pair.shape, fetch=lambda: pair)
        return decode(mode, arrays)

    def _cell_op(self, cell: Cell, penalties: dict[str, Any]) -> NNOps:
        options = penalties | {"recurrent_dropout": self.recurrent_dropout}
        options |= {"reset_after": self._resets_after()} if self.mode == "gru" else {}
        for key in ("activation", "recurrent_activation"):
            f = getattr(self, key)  # A cell knows both kinds of `hard_sigmoid` by name.
            options[key] = f.__name__ if f.__name__.endswith("hard_sigmoid") else f
        return cell_op(cell, self.use_bias, self.site.dtype, **options)


@converts("StackedRNNCells")
class StackedCells(_Cell):
    cells: list[Config]

    def read(self, reader: PartReader) -> None:
        self.parts = [reader.layer(*pair) for pair in self.site.place.members("cells", self.cells)]


class _Recurrent(Layer):
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    time_major: bool = False
    zero_output_for_mask: bool = False
    records_training = True

    def cell_layers(self) -> list[CellLayer]:
        raise NotImplementedError

    def call(self, inputs: Any, initial_state: Any = None) -> list[Value]:
        sequence, states = _with_states(inputs, initial_state)
        arguments = sequence, states, _obeys_mask(self, states)
        if len(self.cell_layers()) > 1:
            return self.scoped(self.over_steps, *arguments)
        return self.over_steps(*arguments)

    def over_steps(self, sequence: Value, states: list[Value], obeys_mask: bool) -> list[Value]:
        x, cells = self.floats(sequence), self.cell_layers()
        mask = sequence.mask if obeys_mask else None
        expect_rank(x, 3)
        self._check_states(states)
        if mask is not None:
            mask = K.squeeze(mask, 2) if mask.ndim == 3 else mask
            mask = self._along_steps(mask, self.go_backwards)
        x = self._along_steps(x, self.go_backwards)

        given, last = iter(map(self.floats, states)), []
        for depth, cell in enumerate(cells):
            first = dict(zip(("h0", "c0")[: 1 + (cell.mode == "lstm")], given, strict=False))
            x, *ends = self._run_cell(depth, cell, x, mask, first)
            last += [Value(state[0]) for state in ends]

        if mask is not None:
            x = self._at_masked_steps(x, mask)
        if not self.return_sequences:
            return [Value(x), *last]
        # The mask is not reversed with the steps. Since Keras 3.16 it ends here.
        kept = None if self.since(3, 16) else sequence.mask
        return [Value(self._along_steps(x, False), kept), *last]

    def _along_steps(self, x: Tensor, backwards: bool) -> Tensor:
        x = K.swapaxes(x, 0, 1) if self.time_major else x
        return x[:, ::-1] if backwards else x

    def _check_states(self, states: list[Value]) -> None:
        count = sum(1 + (cell.mode == "lstm") for cell in self.cell_layers())
        if len(states) not in (0, count):
            raise IncompatibleWeightsError(f"it has {count} states, but is given {len(states)}")
        if states and self.stateful and not self.is_keras3:
            raise IncompatibleWeightsError("it is stateful, and is given an initial state too")

    def _run_cell(
        self, depth: int, cell: CellLayer, x: Tensor, mask: Tensor | None, first: dict[str, Tensor]
    ) -> list[Tensor]:
        is_top = depth == len(self.cell_layers()) - 1
        name = self.site.name if is_top and not depth else cell.site.name
        options = {"return_states": bool(self.return_state), "stateful": bool(self.stateful)}
        options["return_sequences"] = bool(self.return_sequences) or not is_top
        if cell.dropout:  # with one draw for all the steps
            noise = cell.dropout, (None, 1, None), None, f"{name}_dropout"
            x = self.run(self.once(("dropout", depth), lambda: ops.Dropout(*noise)), x)
        op = self.once(depth, lambda: cell.sequence_op(x.shape[-1], name, **options))
        outputs = leaves(self.run(op, x, mask, **first))
        if cell.site.place.frozen and op.trainable:
            op.trainable = False
        return outputs

    def _at_masked_steps(self, y: Tensor, mask: Tensor) -> Tensor:
        """nnops gives zero at a masked step. Keras repeats the step before, unless told not to."""
        if not self.return_sequences:
            has_output = mask[:, -1] if self.zero_output_for_mask else K.any(mask, axis=1)
            return K.where(has_output[:, None], y, 0.0)
        if self.zero_output_for_mask:
            return y

        def repeat(before: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            output = K.where(step[1][:, None], step[0], before)
            return output, output

        return K.scan(repeat, K.zeros((K.shape(y)[0], y.shape[2]), y.dtype), (y, mask))[1]


@converts("LSTM GRU SimpleRNN CuDNNLSTM CuDNNGRU")
class Recurrent(_Recurrent, CellLayer):
    def cell_layers(self) -> list[CellLayer]:
        return [self]

    def variables(self) -> list[str]:
        return [f"cell/{name}" for name in super().variables()]


@converts("RNN")
class RNN(_Recurrent):
    cell: Config
    ignored = "unroll"

    def read(self, reader: PartReader) -> None:
        self.parts = [reader.layer(self.cell, self.site.place.attribute("cell"))]

    def cell_layers(self) -> list[CellLayer]:
        (cell,) = self.parts
        found = cell.parts if isinstance(cell, StackedCells) else [cell]
        cells = [each for each in found if isinstance(each, CellLayer)]
        if not cells or len(cells) < len(found):
            raise IncompatibleWeightsError("its cell is not an LSTMCell, GRUCell or SimpleRNNCell")
        return cells


@converts("Bidirectional")
class Bidirectional(Layer):
    layer: Config
    backward_layer: Config | None = None
    merge_mode: Literal["concat", "sum", "mul", "ave"] | None = "concat"

    def read(self, reader: PartReader) -> None:
        config = {"layer": self.layer, "backward_layer": self.backward_layer}
        for side, (entry, place) in enumerate(both_directions(config, self.site.place)):
            way = reader.layer({k: entry[k] for k in entry if k != "shared_object_id"}, place)
            prefix = ("forward_", "backward_")[side]
            way.site.name = prefix + way.site.name.removeprefix(prefix)
            self.parts.append(way)
            if isinstance(way, _Recurrent):
                way.zero_output_for_mask = way.return_sequences

    def call(self, inputs: Any, initial_state: Any = None) -> list[Value]:
        sequence, states = _with_states(inputs, initial_state)
        return self.scoped(self._both_ways, sequence, states, _obeys_mask(self, states))

    def _both_ways(self, sequence: Value, states: list[Value], obeys_mask: bool) -> list[Value]:
        forward, backward = self.parts
        if not isinstance(forward, _Recurrent) or not isinstance(backward, _Recurrent):
            raise IncompatibleWeightsError("what it wraps is not a recurrent layer")
        half = len(states) // 2
        ahead, *ahead_states = forward.over_steps(sequence, states[:half], obeys_mask)
        behind, *behind_states = backward.over_steps(sequence, states[half:], obeys_mask)
        pair = [ahead.tensor, behind.tensor]
        if forward.return_sequences:
            pair[1] = K.flip(pair[1], 0 if forward.time_major else 1)
        merged = leaves(merge(pair, checked_merge(self.merge_mode, "merge_mode")))
        return [*(Value(y, ahead.mask) for y in merged), *ahead_states, *behind_states]


def _obeys_mask(layer: Layer, states: list[Value]) -> bool:
    """Keras 3 fills in `mask=` only for a call with one tensor, so not beside an initial state."""
    return not (layer.is_keras3 and states) or layer.is_mask_passed


def _with_states(inputs: Any, initial_state: Any) -> tuple[Value, list[Value]]:
    """The sequence and the first states. Keras 2 lists those among the inputs."""
    sequence, *states = inputs if isinstance(inputs, list) else [inputs]
    return as_value(sequence), _states(states if initial_state is None else initial_state)


def _states(given: Any) -> list[Value]:
    if isinstance(given, Value):
        return [given]
    if all(isinstance(row, list) and row and isinstance(row[0], int | float) for row in given):
        return [Value(as_tensor(given))] if given else []  # a constant matrix
    return [state for item in given for state in _states(item)]
