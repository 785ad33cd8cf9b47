"""A stack of recurrent layers with cuDNN's equations, forwards and backwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.primitives.recurrent import check_lengths
from nnops.kernels.runtime import PANEL, dense, empty, native, padded, threads

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Stack:
    """The structure of an RNN. Its `states` are `[h]` or `[h, c]`, each `[layers*dirs, B, H]`."""

    mode: str
    inputs: int
    units: int
    layers: int = 1
    bidirectional: bool = False

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def tape_length(self) -> int:
        """The number of arrays in a tape: each layer's output, then a record per direction."""
        return self.layers * (1 + self.directions)

    def split(self, params: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Views `(W, R, bW, bR)` of cuDNN's flat buffer, for each layer and direction."""
        gates = len(geometry.GATES[self.mode])
        shapes = geometry.rnn_blocks(gates, self.inputs, self.units, self.layers, self.directions)
        if params.shape != (count := sum(map(math.prod, shapes)),):
            raise ShapeError(f"rnn: expects {count} flat parameters, got shape {params.shape}")
        blocks, start = [], 0
        for shape in shapes:
            blocks.append(params[start : (start := start + math.prod(shape))].reshape(shape))
        half = len(blocks) // 2
        return [(*blocks[i : i + 2], *blocks[half + i : half + i + 2]) for i in range(0, half, 2)]

    def pack(self, params: np.ndarray) -> list[np.ndarray]:
        """Prepare the flat buffer for `forward`."""
        packed = []
        for weights in self.split(dense(params)):
            columns, inputs = weights[0].shape
            packed.append(empty((inputs + self.units + 2, padded(columns) // PANEL, PANEL)))
            native.pack_rnn(self.mode, weights, packed[-1], threads())
        return packed

    def forward(
        self,
        x: np.ndarray,
        packed: Arrays,
        states: Arrays,
        lengths: np.ndarray | None = None,
        tape: list[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """`[y, *final states]` for `x [B, T, I]`. A `tape` receives what `backward` needs."""
        batch, time, _ = x.shape
        lengths = _checked_lengths(lengths, batch, time)
        self.check_states(states, batch)
        x, h0 = dense(x), dense(states[0])
        h, *c = [state.copy() for state in states]
        slots = 5 if self.mode in ("lstm", "gru") else 1
        record_shape = (time, batch, slots * padded(self.units))
        for first in range(0, len(packed), self.directions):
            y = empty((batch, time, self.directions * self.units))
            records = [] if tape is None else [empty(record_shape) for _ in range(self.directions)]
            for direction, i in enumerate(range(first, first + self.directions)):
                record = records[direction] if records else None
                layer = (self.mode, direction, x, lengths, h0[i], y, record)
                native.rnn_forward(layer, packed[i], h[i], c[0][i] if c else None, threads())
            if tape is not None:
                tape += [y, *records]
            x = y
        return [x, h, *c]

    def backward(
        self,
        x: np.ndarray,
        params: np.ndarray,
        h0: np.ndarray,
        lengths: np.ndarray | None,
        tape: Arrays,
        gradients: Arrays,
        needs_dx: bool = True,
    ) -> list[np.ndarray]:
        """From the gradients of `[y, *final states]` to those of `[x, params, *states]`.

        The gradient of `x` is left out unless `needs_dx`.
        """
        batch, time, _ = x.shape
        lengths = _checked_lengths(lengths, batch, time)
        self.check_states(gradients[1:], batch)
        dy, h0, dparams = dense(gradients[0]), dense(h0), empty(params.shape)
        dh, *dc = [gradient.copy() for gradient in gradients[1:]]
        weights, dweights = self.split(dense(params)), self.split(dparams)
        stride = 1 + self.directions
        inputs = [dense(x), *tape[::stride]]
        for level in reversed(range(self.layers)):
            y, *records = tape[level * stride : (level + 1) * stride]
            dx = None
            if level or needs_dx:
                dx = empty(inputs[level].shape)
                dx.fill(0)
            for direction, record in enumerate(records):
                i = level * self.directions + direction
                layer = (self.mode, direction, inputs[level], lengths, h0[i], y, record)
                cell = dc[0][i] if dc else None
                native.rnn_backward(layer, weights[i], dy, dh[i], cell, dx, dweights[i], threads())
            if dx is None:
                return [dparams, dh, *dc]
            dy = dx
        return [dy, dparams, dh, *dc]

    def check_states(self, states: Arrays, batch: int) -> None:
        shape = (self.layers * self.directions, batch, self.units)
        for state in states:
            if state.shape != shape:
                raise ShapeError(f"rnn: expects states of shape {shape}, got {state.shape}")


def _checked_lengths(lengths: np.ndarray | None, batch: int, time: int) -> np.ndarray | None:
    if lengths is None:
        return None
    check_lengths(lengths, batch, time)
    return lengths.astype(np.int64)
