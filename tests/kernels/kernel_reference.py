"""Plain NumPy versions of the kernels, which judge them: in their frozen order, or in float64."""

from typing import NamedTuple

import numpy as np

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
BLOCK = 256


def fused_multiply_add(a, b, c):
    """`a * b + c`, rounded once. The float64 sum is rounded to odd, which makes that so."""
    exact = a.astype("f8") * b
    total = exact + c
    part = total - exact
    lost = (exact - (total - part)) + (c - part)
    nudged = (lost != 0) & (total.view("i8") % 2 == 0)
    return np.where(nudged, np.nextafter(total, np.copysign(np.inf, lost)), total).astype("f4")


def product(a, b):
    """Chains of `BLOCK` fused steps, added in order."""
    total = np.zeros((len(a), b.shape[1]), "f4")
    for first in range(0, len(b), BLOCK):
        chain = np.zeros_like(total)
        for k in range(first, min(first + BLOCK, len(b))):
            chain = fused_multiply_add(a[:, k, None], b[k], chain)
        total += chain
    return total


def wide_sum(x):
    """Over the first axis, as eight strands in float64."""
    return sum(sum(x[first::8].astype("f8")) for first in range(8))


def blocked_sum(x):
    return sum(wide_sum(x[first : first + BLOCK]) for first in range(0, len(x), BLOCK)).astype("f4")


class Stack(NamedTuple):
    mode: str
    inputs: int
    units: int
    layers: int = 1
    bidirectional: bool = False

    directions = property(lambda self: 1 + self.bidirectional)
    cells = property(lambda self: self.layers * self.directions)
    states = property(lambda self: 1 + (self.mode == "lstm"))

    @property
    def widths(self):
        """Of each cell's input."""
        deeper = [self.directions * self.units] * (self.cells - self.directions)
        return [self.inputs] * self.directions + deeper

    @property
    def size(self):
        return GATES[self.mode] * self.units * sum(n + self.units + 2 for n in self.widths)

    def split(self, params):
        """`(W, R, bW, bR)` for each cell. cuDNN's buffer has all matrices, then all biases."""
        rows = GATES[self.mode] * self.units
        ends = rows * np.cumsum([n for width in self.widths for n in (width, self.units)])
        *flat, biases = np.split(params, ends)
        matrices, biases = [x.reshape(rows, -1) for x in flat], biases.reshape(-1, rows)
        return [(*matrices[i : i + 2], *biases[i : i + 2]) for i in range(0, len(matrices), 2)]


def random_rnn(rng, stack, batch, time, ragged=True):
    """Arguments `(x, params, states, lengths)` for a `Stack`."""
    scale = 1 / np.sqrt(stack.units + stack.inputs)
    params = rng.uniform(-scale, scale, stack.size)
    states = rng.uniform(-1, 1, (stack.states, stack.cells, batch, stack.units))
    x = rng.uniform(-2, 2, (batch, time, stack.inputs))
    lengths = rng.integers(0, time + 1, batch) if ragged else None
    return x.astype("f4"), params.astype("f4"), list(states.astype("f4")), lengths


def rnn(stack, x, params, states, lengths):
    """`[y, *final states]`. It works on complex numbers too, for complex-step derivatives."""
    x, params = x + np.float64(0), params + np.float64(0)
    dtype = np.result_type(x, params, *states)
    states = [state.astype(dtype) for state in states]
    batch, time, _ = x.shape
    lengths = np.full(batch, time) if lengths is None else lengths
    for i, (w, r, w_bias, r_bias) in enumerate(stack.split(params)):
        backwards = i % stack.directions == 1
        if not backwards:
            y = np.zeros((batch, time, stack.directions, stack.units), dtype)
        for t in range(time)[:: -1 if backwards else 1]:
            live = t < lengths
            before = [state[i, live] for state in states]
            after = _step(stack.mode, x[live, t] @ w.T + w_bias, before[0] @ r.T + r_bias, *before)
            for state, value in zip(states, after, strict=True):
                state[i, live] = value
            y[live, t, int(backwards)] = after[0]
        if backwards or not stack.bidirectional:
            x = y.reshape(batch, time, stack.directions * stack.units)
    return [x, *states]


def _step(mode, a, q, h, c=None):
    a, q = np.split(a, GATES[mode], axis=1), np.split(q, GATES[mode], axis=1)
    total = [left + right for left, right in zip(a, q, strict=True)]
    gates = [1 / (1 + np.exp(-value)) for value in total]
    if mode == "lstm":
        c = gates[1] * c + gates[0] * np.tanh(total[2])
        return gates[3] * np.tanh(c), c
    if mode == "gru":
        return [(1 - gates[1]) * np.tanh(a[2] + gates[0] * q[2]) + gates[1] * h]
    return [np.tanh(total[0]) if mode == "rnn_tanh" else np.where(total[0].real > 0, total[0], 0)]
