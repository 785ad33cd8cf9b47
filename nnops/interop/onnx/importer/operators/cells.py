"""The RNN nodes that cuDNN's equations do not fit: a built-in cell, or else the node's own step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnops import backend as K
from nnops.graph import Tensor
from nnops.interop.onnx.importer.operators import elementwise
from nnops.interop.onnx.importer.operators.common import one_of
from nnops.interop.onnx.standard import modes_of
from nnops.interop.rnn import layout
from nnops.interop.rnn.cells import cell_op
from nnops.ops import RNN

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


class Activation(NamedTuple):
    name: str
    settings: tuple[tuple[str, float], ...]

    @property
    def function(self) -> Callable[[Tensor], Tensor]:
        function, settings = _ACTIVATIONS[self.name][0], dict(self.settings)
        return (lambda x: function(x, **settings)) if _ACTIVATIONS[self.name][1] else function


def read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has any use for them."""
    found = []
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        name = one_of(name.lower(), _ACTIVATIONS, "its activation")
        keys = [key for key in list(remaining)[: _ACTIVATIONS[name][1]] if remaining[key]]
        found.append(Activation(name, tuple((key, remaining[key].pop(0)) for key in keys)))
    return found


@dataclass(frozen=True)
class Equations:
    """Those of one direction of a node."""

    op_type: str
    activations: tuple[Activation, ...]
    clip: float | None
    is_coupled: bool
    resets_after: bool

    @property
    def fit_a_cell(self) -> bool:
        """`LSTMCell` has one activation for the candidate and the output."""
        return self.clip is None and not self.is_coupled and len(set(self.activations[1:])) <= 1


def over_cell(equations: Equations, weights: Sequence[np.ndarray | None], name: str | None) -> RNN:
    """A built `RNN` with one direction's `W`, `R`, `B` and `P`."""
    W, R, B, P = weights
    assert W is not None and R is not None
    gate, *others = (activation.function for activation in equations.activations)
    options: dict[str, Any] = {"activation": gate}
    if others:
        options = {"activation": others[0], "recurrent_activation": gate}
    options |= {"reset_after": equations.resets_after} if equations.op_type == "GRU" else {}
    options |= {} if P is None else {"peepholes": True}
    mode, *_ = modes_of(equations.op_type)
    cell = cell_op(layout("onnx", mode).decode(W, R, B), B is not None, W.dtype, **options)
    rnn = RNN(cell, return_states=True, name=name)
    rnn(K.placeholder((None, None, W.shape[1]), W.dtype))
    if P is not None:
        K.set_value([cell.config[f"peephole_{gate}"] for gate in "iof"], np.split(P, 3))
    return rnn


@dataclass
class Step:
    """One direction. A call takes the state and the input's share of the gates."""

    equations: Equations
    W: Tensor
    R: Tensor
    B: Tensor | None
    P: Tensor | None

    def inputs(self, x: Tensor) -> Tensor:
        return x @ self.W.T if self.B is None else x @ self.W.T + K.split(self.B, 2)[0]

    def __call__(self, state: State, x: Tensor) -> tuple[State, Tensor]:
        steps: dict[str, Callable[..., State]] = {
            "LSTM": self._lstm,
            "GRU": self._gru,
            "RNN": self._simple,
        }
        state = steps[self.equations.op_type](x, *state)
        return state, state[0]

    def _recurrent(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        product = h @ self.R[rows].T
        return product if self.B is None else product + K.split(self.B, 2)[1][rows]

    def _gate(self, which: int, x: Tensor) -> Tensor:
        function, clip = self.equations.activations[which].function, self.equations.clip
        return function(x if clip is None else K.clip(x, -clip, clip))

    def _simple(self, x: Tensor, h: Tensor) -> State:
        return [self._gate(0, x + self._recurrent(h))]

    def _gru(self, x: Tensor, h: Tensor) -> State:
        split = 2 * self.R.shape[1]
        gates, last = slice(split), slice(split, None)
        z, r = K.split(self._gate(0, x[:, gates] + self._recurrent(h, gates)), 2, axis=1)
        resets_after = self.equations.resets_after
        past = r * self._recurrent(h, last) if resets_after else self._recurrent(r * h, last)
        return [(1 - z) * self._gate(1, x[:, last] + past) + z * h]

    def _lstm(self, x: Tensor, h: Tensor, c: Tensor) -> State:
        i, o, f, g = K.split(x + self._recurrent(h), 4, axis=1)
        peepholes = None if self.P is None else K.split(self.P, 3)
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[2] * c
        i = self._gate(0, i)
        c = (1 - i if self.equations.is_coupled else self._gate(0, f)) * c + i * self._gate(1, g)
        o = self._gate(0, o + peepholes[1] * c if peepholes else o)
        return [o * self.equations.activations[2].function(c), c]
