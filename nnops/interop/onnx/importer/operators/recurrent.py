"""`LSTM`, `GRU` and `RNN`: the fused op where cuDNN's equations fit, and else a scan of a cell."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor
from nnops.graph.geometry import GATES
from nnops.graph.spec import compatible
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import rearranged_weights
from nnops.interop.onnx.importer.layout import permuted
from nnops.interop.onnx.importer.operators import elementwise
from nnops.interop.onnx.importer.operators.common import one_of
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.rnn import NODES
from nnops.interop.rnn import layout as layout_of
from nnops.ops import CudnnRNN

Activation = Callable[[Tensor], Tensor]
State = list[Tensor]

# Each activation, and how many of an alpha and a beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    **{name: (getattr(K, name), 0) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "elu": (K.elu, 1),
    "leakyrelu": (elementwise.leaky_relu, 1),
    "thresholdedrelu": (elementwise.thresholded_relu, 1),
    "hardsigmoid": (elementwise.hard_sigmoid, 2),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, 2),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: K.tanh(x * beta) * alpha, 2),
}


@operator("LSTM", "GRU", "RNN", widens=True)
def _recurrence(
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    P: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
    shared: dict[Any, Any],
) -> list[Tensor]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals = ways[one_of(direction, ways, "direction")]
    modes = {mode: names for mode, (kind, names) in NODES.items() if kind == node.op_type}
    usual, usual_names = next(iter(modes.items()))
    _check_shapes(x, [W, R, B, P], len(reversals), len(GATES[usual]), hidden_size)
    count = len(usual_names) * len(reversals)
    names = [name.capitalize() for name in activations or usual_names * len(reversals)][:count]
    if len(names) != count:
        raise IncompatibleWeightsError(f"it needs {count} activations, got {len(names)}")

    # Within this file, steps are [B, T, ...] and states are [directions, B, H].
    is_batch_major = bool(one_of(layout, (0, 1), "layout"))
    x = x if is_batch_major else permuted(x, [1, 0, 2])
    given = [h0, c0] if node.op_type == "LSTM" else [h0]
    states = [permuted(s, [1, 0, 2]) if s is not None and is_batch_major else s for s in given]
    mode = next((mode for mode, own in modes.items() if names == own * len(reversals)), None)
    peepholes = None if P is None else rearranged_weights(P)
    is_plain = clip is None and not input_forget and (node.op_type != "GRU" or linear_before_reset)
    if mode and is_plain and (P is None or (peepholes is not None and not peepholes.any())):
        rnn = _fused(mode, [W, R, B], node.name, shared)
        x = K.reverse_sequence(x, lengths) if direction == "reverse" else x
        y, *last = rnn(x, *states, lengths=lengths)
        y = K.reverse_sequence(y, lengths) if direction == "reverse" else y
        y = K.reshape(y, [*K.shape(y)[:2], len(reversals), R.shape[2]])
    else:
        functions = _activations(names, activation_alpha, activation_beta)
        runs = []
        for i, is_reversed in enumerate(reversals):
            own = functions[i * len(usual_names) :][: len(usual_names)]
            bias, peephole = (None if w is None else w[i] for w in (B, P))
            cell = _Cell(W[i], R[i], bias, peephole, own, clip)
            steps: dict[str, Callable[[State, Tensor], tuple[State, Tensor]]] = {
                "LSTM": functools.partial(cell.lstm, bool(input_forget)),
                "GRU": functools.partial(cell.gru, bool(linear_before_reset)),
                "RNN": cell.simple,
            }
            step = steps[node.op_type]
            zeros = K.zeros([K.shape(x)[0], R.shape[2]], x.dtype)
            first = [zeros if s is None else K.broadcast_to(s[i], K.shape(zeros)) for s in states]
            runs.append(K.scan(step, first, cell.inputs(x), lengths=lengths, reverse=is_reversed))
        y = K.stack([outputs for _, outputs in runs], axis=2)
        last = [K.stack(each) for each in zip(*(state for state, _ in runs), strict=True)]
    if is_batch_major:
        return [y, *(permuted(state, [1, 0, 2]) for state in last)]
    return [permuted(y, [1, 2, 0, 3]), *last]


def _check_shapes(
    x: Tensor, weights: Sequence[Tensor | None], directions: int, gates: int, units: int | None
) -> None:
    W, R = weights[:2]
    assert W is not None and R is not None
    if x.ndim != 3 or W.ndim != 3 or R.ndim != 3 or not all((*W.shape, *R.shape)):
        raise ShapeError(f"expects X, W and R of rank 3, got {x.shape}, {W.shape} and {R.shape}")
    units = units or R.shape[2]
    rows = gates * units
    shapes = [(rows, x.shape[2]), (rows, units), (2 * rows,), (3 * units,)]
    for name, weight, shape in zip("WRBP", weights, shapes, strict=True):
        if weight is not None and not compatible(weight.shape, (directions, *shape)):
            raise ShapeError(f"expects {name} of shape {(directions, *shape)}, got {weight.shape}")


def _fused(
    mode: str, weights: list[Any], name: str, shared: dict[Any, Any]
) -> Callable[..., Sequence[Tensor]]:
    """An op with a variable for each gate. Weights that the graph computes stay expressions."""
    shared["copied"] = shared.get("copied", 0) + sum(math.prod(w.shape) for w in weights[:2])
    limits.check(shared["copied"], limits.MAX_REARRANGED, "its RNN nodes have {} weights")
    arrays = [None if weight is None else rearranged_weights(weight) for weight in weights]
    W, R, B = (w if array is None else array for w, array in zip(weights, arrays, strict=True))
    directions, _, units = R.shape
    gates = layout_of("onnx", mode).gates
    cuts = [slice(i * units, (i + 1) * units) for i in map(gates.index, GATES[mode])]
    matrices = [w[i][cut] for i in range(directions) for w in (W, R) for cut in cuts]
    halves = [] if B is None else [B[:, : len(gates) * units], B[:, len(gates) * units :]]
    biases = [half[i][cut] for i in range(directions) for half in halves for cut in cuts]
    options: dict[str, Any] = {"rnn_mode": mode, "is_bidirectional": directions == 2}
    if any(isinstance(weight, Tensor) for weight in (W, R, B)):
        flat = K.params_to_cudnn(matrices, biases or [K.zeros(units, W.dtype)] * len(matrices))

        def run(x: Tensor, *states: Tensor, lengths: Tensor | None) -> Sequence[Tensor]:
            x = K.reshape(x, [*K.shape(x)[:2], W.shape[2]])
            given: dict[str, Any] = dict(zip(("h0", "c0"), states, strict=False))
            return K.cudnn_rnn(x, units, parameters=flat, lengths=lengths, **given, **options)

        return run
    # An RNN that is called twice is exported as two nodes, which cut up the same weights.
    key = mode, W.shape, *(xxhash.xxh3_128_digest(w.tobytes()) for w in (W, R, B) if w is not None)
    if key not in shared:
        label = name.strip("/").replace("/", ".") or None
        rnn = CudnnRNN(units, matrices, biases or None, return_states=True, name=label, **options)
        rnn(K.placeholder((None, None, W.shape[2]), W.dtype))
        shared[key] = rnn
    return shared[key]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has any use for them."""
    found: list[Activation] = []
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function, count = _ACTIVATIONS[one_of(name.lower(), _ACTIVATIONS, "its activation")]
        keys = [key for key in list(remaining)[:count] if remaining[key]]
        found.append(functools.partial(function, **{key: remaining[key].pop(0) for key in keys}))
    return found


@dataclass
class _Cell:
    """One direction. A step takes the state and the input's share of the gates."""

    W: Tensor
    R: Tensor
    B: Tensor | None
    P: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def inputs(self, x: Tensor) -> Tensor:
        return x @ self.W.T if self.B is None else x @ self.W.T + K.split(self.B, 2)[0]

    def _recurrent(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        product = h @ self.R[rows].T
        return product if self.B is None else product + K.split(self.B, 2)[1][rows]

    def _gate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else K.clip(x, -self.clip, self.clip))

    def simple(self, state: State, x: Tensor) -> tuple[State, Tensor]:
        h = self._gate(0, x + self._recurrent(state[0]))
        return [h], h

    def gru(self, resets_after: bool, state: State, x: Tensor) -> tuple[State, Tensor]:
        h, split = state[0], 2 * self.R.shape[1]
        gates, last = slice(split), slice(split, None)
        z, r = K.split(self._gate(0, x[:, gates] + self._recurrent(h, gates)), 2, axis=1)
        past = r * self._recurrent(h, last) if resets_after else self._recurrent(r * h, last)
        h = (1 - z) * self._gate(1, x[:, last] + past) + z * h
        return [h], h

    def lstm(self, is_coupled: bool, state: State, x: Tensor) -> tuple[State, Tensor]:
        h, c = state
        i, o, f, g = K.split(x + self._recurrent(h), 4, axis=1)
        peepholes = None if self.P is None else K.split(self.P, 3)
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[2] * c
        i = self._gate(0, i)
        c = (1 - i if is_coupled else self._gate(0, f)) * c + i * self._gate(1, g)
        h = self._gate(0, o + peepholes[1] * c if peepholes else o) * self.activations[2](c)
        return [h, c], h
