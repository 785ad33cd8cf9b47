"""Classifiers and an encoder in nnops. `torch_models.py` has the same ones in PyTorch.

They use only what every release has, so that a baseline can run them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import nnops
from benchmarks.harness import Call
from nnops import backend as K
from nnops import nnet as N

CLASSES = 10
NAMES = {
    "mlp": "MLP",
    "conv": "ConvNet",
    "encoder": "Encoder",
    "transformer": "Transformer",
    "lstm": "LSTM",
    "stream": "GRU",
}


class Net(NamedTuple):
    """A kind of model, the shape of its input, and its layers' sizes."""

    kind: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"{NAMES[self.kind]} {self.shape}"

    def build(self) -> N.NNOps:
        """The op, with the same weights each time."""
        nnops.configure(seed=0)
        op = BUILDERS[self.kind](*self.sizes)
        op(self.placeholder())
        return op

    def placeholder(self) -> K.Tensor:
        free = 1 if len(self.shape) != 3 else 2  # the batch, and a sequence's length
        return K.placeholder((None,) * free + self.shape[free:])

    def input(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)

    def labels(self) -> Iterator[np.ndarray]:
        """They change at each step, or the loss would fall to zero and the gradients underflow."""
        return itertools.cycle(np.random.default_rng(1).integers(CLASSES, size=(64, self.shape[0])))

    def with_length(self, length: int) -> "Net":
        return self._replace(shape=(self.shape[0], length, self.shape[2]))


class Block(N.NNOps):
    """Self-attention, then a layer of gelu units, each added to its input and normalized."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.project, self.merge, self.first_norm = (
            N.Dense(3 * width),
            N.Dense(width),
            N.LayerNorm(),
        )
        self.expand, self.contract = N.Dense(hidden, activation="gelu"), N.Dense(width)
        self.second_norm = N.LayerNorm()

    def _apply(self, X: K.Tensor) -> K.Tensor:
        (batch, steps, _), size = K.shape(X), self.width // self.heads
        q, k, v = (
            K.swapaxes(K.reshape(part, (batch, steps, self.heads, size)), 1, 2)
            for part in K.split(self.project(X), 3, axis=-1)
        )
        weights = K.softmax(K.matmul(q, K.swapaxes(k, 2, 3)) * size**-0.5)
        attended = K.reshape(K.swapaxes(K.matmul(weights, v), 1, 2), (batch, steps, self.width))
        X = self.first_norm(X + self.merge(attended))
        return self.second_norm(X + self.contract(self.expand(X)))


def mlp(hidden: int) -> N.NNOps:
    return N.Sequence([N.Dense(hidden, activation="relu"), N.Dense(CLASSES)])


def conv(*filters: int) -> N.NNOps:
    stages = [(N.Conv(count, 3), N.BatchNorm(activation="relu"), N.Pool(2)) for count in filters]
    return N.Sequence([*itertools.chain(*stages), N.Flatten(), N.Dense(CLASSES)])


def encoder(layers: int, width: int, heads: int, hidden: int) -> N.NNOps:
    return N.Sequence([Block(width, heads, hidden) for _ in range(layers)])


def transformer(*sizes: int) -> N.NNOps:
    return N.Sequence([encoder(*sizes), lambda x: K.mean(x, axis=1), N.Dense(CLASSES)])


def lstm(units: int) -> N.NNOps:
    return N.Sequence([N.LSTM(units, return_sequences=False), N.Dense(CLASSES)])


def stream(units: int) -> N.NNOps:
    return N.Sequence([N.GRU(units, stateful=True), N.Dense(CLASSES)])


BUILDERS = {f.__name__: f for f in (mlp, conv, encoder, transformer, lstm, stream)}


def adam_function(net: Net, engine: str) -> K.Function:
    x, y = net.placeholder(), K.placeholder((None,), "int64")
    loss = K.losses.sparse_softmax_cross_entropy(y, net.build()(x))
    updates = K.optimizers.Adam().minimize(loss)
    return K.function([x, y], loss, updates, training=True, engine=engine)


def adam_step(net: Net, engine: str) -> Call:
    step, x, labels = adam_function(net, engine), net.input(), net.labels()
    return lambda: step(x, next(labels))


def inference(net: Net) -> Call:
    op, x = net.build(), net.input()
    return lambda: op(x)
