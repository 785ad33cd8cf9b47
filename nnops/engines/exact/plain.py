"""The kernel's primitives in plain NumPy, for every dtype but float32. No bits are promised."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnops import kernels
from nnops.engines.exact.table import Row, either_way, transposed_sizes
from nnops.graph.primitives.recurrent import check_lengths, states_and_lengths
from nnops.kernels.images import windows


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _taps(size: Sequence[int], taps: Sequence[int], **attrs: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each tap's index, the windows in which it lies on a real pixel, and those pixels."""
    counts, axes = windows(size, taps, **attrs)
    for tap in np.ndindex(*taps):
        inside, covered = [slice(None)], [slice(None)]
        for k, pixels, count, (_, stride, spacing, pad) in zip(
            tap, size, counts, axes, strict=True
        ):
            offset = k * spacing - pad
            first = max(0, -(offset // stride))
            last = max(first, min(count, -((offset - pixels) // stride)))
            inside.append(slice(first, last))
            covered.append(slice(first * stride + offset, last * stride + offset, stride))
        yield tap, tuple(inside), tuple(covered)


def _conv(x: np.ndarray, kernel: np.ndarray, **attrs: Any) -> np.ndarray:
    counts, _ = windows(x.shape[1:3], kernel.shape[:2], **attrs)
    y = np.zeros((len(x), *counts, kernel.shape[3]), x.dtype)
    for tap, inside, covered in _taps(x.shape[1:3], kernel.shape[:2], **attrs):
        y[inside] += x[covered] @ kernel[tap]
    return y


def _conv_transpose(x: np.ndarray, kernel: np.ndarray, *, size: Any, **attrs: Any) -> np.ndarray:
    sizes = transposed_sizes(x, kernel, size=size, **attrs)
    y = np.zeros((len(x), *sizes, kernel.shape[2]), x.dtype)
    for tap, inside, covered in _taps(sizes, kernel.shape[:2], **attrs) if x.size else ():
        y[covered] += x[inside] @ kernel[tap].T
    return y


def _pool(x: np.ndarray, *, window: Sequence[int], mode: str, **attrs: Any) -> np.ndarray:
    counts, _ = windows(x.shape[1:3], window, **attrs)
    combine, start = (np.maximum, -np.inf) if mode == "max" else (np.add, 0)
    y = np.full((len(x), *counts, x.shape[3]), start, x.dtype)
    cells = np.zeros((1, *counts, 1), x.dtype)
    for _, inside, covered in _taps(x.shape[1:3], window, **attrs):
        y[inside] = combine(y[inside], x[covered])
        cells[inside] += 1
    return y if mode == "max" else y / cells


def _cell(mode: str, a: np.ndarray, q: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
    if mode == "lstm":
        i, f, g, o = np.split(a + q, 4, axis=1)
        c = _sigmoid(f) * states[1] + _sigmoid(i) * np.tanh(g)
        return [_sigmoid(o) * np.tanh(c), c]
    if mode == "gru":
        new = 2 * a.shape[1] // 3
        r, z = np.split(_sigmoid(a[:, :new] + q[:, :new]), 2, axis=1)
        return [(1 - z) * np.tanh(a[:, new:] + r * q[:, new:]) + z * states[0]]
    return [PLAIN[mode.removeprefix("rnn_")](a + q)]


def _rnn(x: np.ndarray, params: np.ndarray, *rest: np.ndarray, **attrs: Any) -> list[np.ndarray]:
    batch, time, width = x.shape
    stack = kernels.Stack(inputs=width, **attrs)
    first, given = states_and_lengths(rest, stack.mode)
    states = [state.copy() for state in first]
    lengths = np.full(batch, time) if given is None else given
    stack.check_states(states, batch)
    check_lengths(lengths, batch, time)
    halves = []
    for slot, (w, r, w_bias, r_bias) in enumerate(stack.split(params)):
        halves.append(np.zeros((batch, time, stack.units), x.dtype))
        for t in reversed(range(time)) if len(halves) == 2 else range(time):
            rows = np.flatnonzero(lengths > np.int64(t))
            old = [state[slot, rows] for state in states]
            new = _cell(stack.mode, x[rows, t] @ w.T + w_bias, old[0] @ r.T + r_bias, *old)
            halves[-1][rows, t] = new[0]
            for state, value in zip(states, new, strict=True):
                state[slot, rows] = value
        if len(halves) == stack.directions:
            x, halves = np.concatenate(halves, axis=2), []
    return [x, *states]


PLAIN: dict[str, Row] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    "sigmoid": _sigmoid,
    "erf": lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype),
    "relu": functools.partial(np.maximum, 0),
    "power": np.power,
    "sum": lambda x, *, axes, keepdims: x.sum(axes, x.dtype, keepdims=keepdims),
    "cumsum": either_way(lambda x, axis: x.cumsum(axis, x.dtype)),
    "softmax": lambda x: np.exp(_log_softmax(x)),
    "log_softmax": _log_softmax,
    "matmul": np.matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "pool": _pool,
    "rnn": _rnn,
}
