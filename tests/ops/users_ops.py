"""Ops as users write them, and the arguments to call each with."""

import numpy as np
from support import randn

from nnops import backend as K
from nnops import nnet as N
from nnops.roles import CarriedState, Weight


class Attention(N.NNOps):
    """Children made in `__init__`, held in a dict; a keyword that is data."""

    def __init__(self, width, name=None):
        super().__init__(name)
        self.width, self.maps = width, {key: N.Dense(width) for key in "qkv"}

    def _apply(self, X, lengths=None):
        q, k, v = (dense(X) for dense in self.maps.values())
        scores = q @ K.swapaxes(k, 1, 2) / self.width**0.5
        if lengths is not None:
            scores = K.where(K.arange(K.shape(X)[1]) < lengths[:, None, None], scores, -1e9)
        return K.softmax(scores) @ v


class Highway(N.NNOps):
    """Children made in `_initialize`, and no call of `super().__init__`."""

    def __init__(self, depth=2, activation=K.tanh):
        self.depth, self.activation = depth, activation

    def _initialize(self):
        width = self.input_shape[-1]
        self.steps = [
            (N.Dense(width, activation=self.activation), N.Dense(width)) for _ in range(self.depth)
        ]

    def _apply(self, X):
        for change, gate in self.steps:
            X = X + K.sigmoid(gate(X)) * (change(X) - X)
        return X


class Bilinear(N.NNOps):
    """Several inputs and outputs, a variable in a plain attribute, a keyword that is a setting."""

    def __init__(self):
        self.mix = K.variable(randn(3, 3), roles=Weight)

    def _apply(self, X, other, squash=False):
        y = (X[0] @ self.mix) * X[1] + other
        return {"y": K.tanh(y) if squash else y, "parts": (K.sum(y, axis=1), K.max(y, axis=2))}


class Jitter(N.NNOps):
    """Randomness, in training only."""

    def _initialize(self):
        self.config.create_params(0.5, (), "spread")
        self.dropout = N.Dropout(0.2)

    def _apply(self, X, training):
        if not training:
            return X * self.spread
        return self.dropout(K.dropout(X, 0.1) + K.random_normal(K.shape(X)) * self.spread)


class Running(N.NNOps):
    """State that every call moves."""

    def _initialize(self):
        self.config.create_params(1.0, self.input_shape[-1], "gain", roles=Weight)
        self.config.create_params(0.25, self.input_shape[-1], "total", roles=CarriedState)

    def _apply(self, X):
        return K.with_updates(
            X * self.gain - self.total, {self.total: self.total + K.mean(X, (0, 1))}
        )


class Masked(N.Dense):
    def __init__(self, units):
        super().__init__(units, activation="tanh")

    def _apply(self, X):
        return super()._apply(X) * (np.arange(self.num_units) % 2)


class Encoder(N.LSTM):
    def __init__(self, units):
        super().__init__(units, num_layers=2, stateful=True, dropout=0.3)


class Normed(N.BatchNorm):
    pass


class Block(N.Sequence):
    def __init__(self, width):
        super().__init__([N.Conv(width, 3, pad="same"), N.BatchNorm(), lambda x: x * K.tanh(x)])


class BothWays(N.Bidirectional):
    def __init__(self, units):
        super().__init__(N.GRU(units), "sum")


class Network(N.Model):
    def __init__(self, width):
        x, self.head = K.placeholder((None, None, 3)), N.Dense(width)
        super().__init__(x, K.tanh(self.head(x)))

    def _apply(self, X):
        return super()._apply(X) + self.head.b


class Nested(N.NNOps):
    def __init__(self, inner):
        self.inner, self.outer = inner, Highway(1)

    def _apply(self, X, **keywords):
        return self.outer(self.inner(X, **keywords))


def closure():
    gain, dense = K.variable(randn(3), roles=Weight), N.Dense(2)
    return N.Sequence(
        [lambda x: dense(x * gain)[:, ::-1], N.Dense(2, activation=lambda x: x / (1 + x * x))]
    )


def plain(x):
    return [[x], {}]


def ragged(x):
    return [[x], {"lengths": np.arange(1, len(x) + 1)}]


CLASSES = [Attention, Highway, Bilinear, Jitter, Running, Masked, Encoder, Normed, Block, BothWays]
CLASSES += [Network, Nested]
USES = {
    "children_in_init": (lambda: Attention(4), ragged),
    "children_in_initialize": (Highway, plain),
    "function_as_argument": (lambda: Highway(1, lambda x: K.sin(x)), plain),
    "several_in_and_out": (Bilinear, lambda x: [[[x, x * 2], x[:, ::-1]], {"squash": True}]),
    "random": (Jitter, plain),
    "state": (Running, plain),
    "dense_subclass": (lambda: Masked(4), plain),
    "rnn_subclass": (lambda: Encoder(4), ragged),
    "batch_norm_subclass": (Normed, plain),
    "sequence_subclass": (lambda: Block(2), plain),
    "bidirectional_subclass": (lambda: BothWays(2), ragged),
    "model_subclass": (lambda: Network(2), plain),
    "nested": (lambda: Nested(Attention(2)), ragged),
    "in_wrappers": (
        lambda: N.Sequence([N.Bidirectional(Encoder(2)), N.TimeDistributed(Highway())]),
        ragged,
    ),
    "lambdas": (closure, plain),
}
