"""The rows for the fused recurrence and its gradient: a kernel for each layer and direction."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nnops import kernels
from nnops.engines.exact.planner.arrays import Row
from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import View
from nnops.graph import Tensor, geometry
from nnops.graph.primitives.recurrent import gradients_and_inputs, lengths_error, states_and_lengths
from nnops.graph.primitives.tapes import tape_sizes


class _Recurrence:
    """The operands of one `rnn` node, and its two passes."""

    def __init__(self, b: Builder, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
        x, params, *rest = inputs
        self._b, self._mode = b, kernels.native.MODES[attrs["mode"]]
        self._units, self._directions = attrs["units"], 1 + attrs["bidirectional"]
        self._gates, self._layers = len(geometry.GATES[attrs["mode"]]), attrs["layers"]
        structure = self._units, self._layers, self._directions
        self._blocks = geometry.rnn_blocks(self._gates, x.shape[2], *structure)
        self._states, lengths = states_and_lengths(rest, attrs["mode"])
        self._y_sizes = *x.sizes[:2], self._directions * self._units
        self._state_sizes = self._layers * self._directions, x.sizes[0], self._units
        self._tape_sizes = tape_sizes(x, attrs)
        for state in self._states:
            b.require_shape("an RNN's state", state.sizes, self._state_sizes)
        self._params, self._h0 = b.contiguous(params), b.contiguous(self._states[0])
        self._activations = [b.contiguous(x)]
        self._lengths = 0 if lengths is None else _checked_lengths(b, lengths, lengths, x)
        self._records: list[Any] = []

    def forward(self, taped: bool) -> list[View]:
        first, finals, directions = list(map(self._b.view, self._states)), [], self._directions
        for start in range(0, self._layers * directions, directions):
            call = self._b.call()
            self._activations.append(call.new(self._y_sizes))
            finals.append([call.copy_of(state.part(0, start, directions)) for state in first])
            for way in range(directions):
                self._records.append(call.new(self._tape_sizes[-1]) if taped else 0)
                h, c, *_ = [*(state.at(way) for state in finals[-1]), 0]
                call.add("rnn_forward", *self._layer(start + way), self._packed(start + way), h, c)
        return [self._activations[-1], *map(self._joined, zip(*finals, strict=True))]

    def tape(self) -> list[View]:
        return [*self._activations[1:-1], *self._records]

    def resume(self, tape: Sequence[Tensor]) -> None:
        """Take a tape, followed by `y`, in place of running `forward`."""
        for array, sizes in zip(tape, [*self._tape_sizes, self._y_sizes], strict=True):
            self._b.require_shape("a tape", array.sizes, sizes)
        *views, y = map(self._b.contiguous, tape)
        self._activations += [*views[: self._layers - 1], y]
        self._records = views[self._layers - 1 :]

    def backward(self, dy: Tensor, dfinals: Sequence[Tensor], needs_dx: bool) -> list[View]:
        b, directions = self._b, self._directions
        b.require_shape("a gradient", dy.sizes, self._y_sizes)
        for gradient in dfinals:
            b.require_shape("a gradient", gradient.sizes, self._state_sizes)
        upstream, given, call = b.contiguous(dy), list(map(b.view, dfinals)), b.call()
        dparams, dstates = call.new(self._params.sizes), list(map(call.copy_of, given))
        for layer in reversed(range(len(self._activations) - 1)):
            dx: Any = call.zeros(self._activations[layer].sizes) if layer or needs_dx else 0
            for way, slot in enumerate(range(layer * directions, (layer + 1) * directions)):
                dh, dc, *_ = [*(state.at(slot) for state in dstates), 0]
                call.add(
                    "rnn_backward",
                    *(*self._layer(slot), *self._weights(self._params, slot)),
                    *(upstream.part(2, way * self._units, self._units), dh, dc, dx),
                    *self._weights(dparams, slot),
                )
            upstream = dx
        return [*[upstream] * needs_dx, dparams, *dstates]

    def _layer(self, slot: int) -> list[Any]:
        layer, way = divmod(slot, self._directions)
        x, y = self._activations[layer : layer + 2]
        arrays = self._lengths, x, self._h0.at(slot), y.part(2, way * self._units, self._units)
        return [self._mode, *x.sizes, self._units, way, y.sizes[2], *arrays, self._records[slot]]

    def _weights(self, flat: View, slot: int) -> list[View]:
        """Where `W`, `R`, `bW` and `bR` start in cuDNN's buffer."""
        starts = [0, *itertools.accumulate(map(math.prod, self._blocks))]
        half = len(self._blocks) // 2
        return [flat.at(starts[2 * slot + i]) for i in (0, 1, half, half + 1)]

    def _packed(self, slot: int) -> View:
        width = self._blocks[2 * slot][1]

        def pack() -> View:
            call = self._b.call()
            packed = call.new([width + self._units + 2, geometry.padded(self._gates * self._units)])
            call.add("pack_rnn", packed, self._mode, width, self._units, *weights)
            return packed

        weights = self._weights(self._params, slot)
        return self._b.once((self._mode, width, self._units, *weights), pack)

    def _joined(self, layers: Sequence[View]) -> View:
        if len(layers) == 1:
            return layers[0]
        call = self._b.call()
        whole = call.new(self._state_sizes)
        for layer, state in enumerate(layers):
            call.copy(whole.part(0, layer * self._directions, self._directions), state)
        return whole


def _bad_lengths(low: int, high: int, limit: int) -> Exception:
    return lengths_error(low, high, limit - 1)


def _checked_lengths(b: Builder, node: Tensor, lengths: Tensor, x: Tensor) -> View:
    b.require_shape("an RNN's lengths", lengths.sizes, x.sizes[:1])
    given, call = b.integers(lengths), b.call()
    checked = call.copy_of(given)
    call.add("check_range", checked, x.sizes[0], x.sizes[1] + 1, _bad_lengths)
    return checked


def _rnn(b: Builder, node: Tensor, *inputs: Tensor) -> list[View]:
    b.shared["recurrence", node] = recurrence = _Recurrence(b, inputs, node.attrs)
    return recurrence.forward(taped=("taped", node) in b.shared)


def _taped_rnn(b: Builder, node: Tensor, *inputs: Tensor) -> list[View]:
    recurrence = _Recurrence(b, inputs, node.attrs)
    return recurrence.forward(taped=True) + recurrence.tape()


def _rnn_gradient(b: Builder, node: Tensor, *operands: Tensor) -> list[View]:
    length = node.attrs.get("length", 0)
    (dy, *dfinals), inputs = gradients_and_inputs(operands[length + 1 :], node.attrs["mode"])
    if not (recurrence := b.shared.get(("recurrence", *operands[length].inputs[:1]))):
        recurrence = _Recurrence(b, inputs, node.attrs)
        if length:
            recurrence.resume(operands[: length + 1])
        else:
            recurrence.forward(taped=True)
    return recurrence.backward(dy, dfinals, node.attrs["needs_dx"])


RECURRENT: dict[str, Row] = {
    "rnn": _rnn,
    "rnn_gradient": _rnn_gradient,
    "taped_rnn": _taped_rnn,
    "taped_rnn_gradient": _rnn_gradient,
    "checked_lengths": _checked_lengths,
}
