"""Cells in a loop on the `exact` engine: a user's own, the built-in one, and the time to build."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Call, Options, Table
from benchmarks.rnn_training import KERAS
from nnops import backend as K
from nnops import nnet as N

BATCH, STEPS, FEATURES, UNITS = 32, 100, 64, 128
EPSILON = 1e-5
KINDS = {"Call": False, "Gradients": True}

_rng = np.random.default_rng(0)
X = _rng.standard_normal((BATCH, STEPS, FEATURES), np.float32)
W, R = (_rng.uniform(-0.1, 0.1, (n, 4 * UNITS)).astype(np.float32) for n in (FEATURES, UNITS))


class NormLSTMCell(N.NNOps):
    """The LSTM of Ba, Kiros and Hinton, as a user would write it."""

    state_size = (UNITS, UNITS)

    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = N.Dense(4 * UNITS, W, None), N.Dense(4 * UNITS, R, None)
        self.norms = [N.LayerNorm(epsilon=EPSILON) for _ in range(3)]

    def _apply(self, X: K.Tensor, state: Any) -> Any:
        h, c = state
        total = self.norms[0](self.from_input(X)) + self.norms[1](self.from_state(h))
        i, f, g, o = K.split(total, 4, axis=1)
        c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
        h = K.sigmoid(o) * K.tanh(self.norms[2](c))
        return h, (h, c)


def nnops_peer(op: N.NNOps, backward: bool, x: np.ndarray = X) -> Call:
    """Every peer gives its first step's outputs, or the loss: the mean of the squared outputs."""
    fed = K.placeholder((None, None, FEATURES))
    y = op(fed)
    loss = K.mean(y * y)
    outputs = [loss, *K.gradients(loss, op.parameters)] if backward else [y]
    run = K.function([fed], outputs, engine="exact")
    return lambda: run(x)[0] if backward else run(x)[0][:, 0]


def torch_peer(backward: bool, compiles: bool, threads: int) -> Call:
    """A Python loop over the cell, which may be compiled."""
    import torch

    from benchmarks import torch_models

    torch.set_num_threads(threads)
    w, r = (torch.tensor(a, requires_grad=True) for a in (W, R))
    norms = torch.nn.ModuleList(torch.nn.LayerNorm(n * UNITS, EPSILON) for n in (4, 4, 1))

    def cell(from_input: Any, h: Any, c: Any) -> Any:
        i, f, g, o = (from_input + norms[1](h @ r)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * norms[2](c).tanh(), c

    step = torch_models.compiled(cell) if compiles else cell

    def run() -> Any:
        h, c = (torch.zeros(BATCH, UNITS, requires_grad=backward) for _ in range(2))
        ys = []
        with torch.set_grad_enabled(backward):
            for from_input in norms[0](torch.from_numpy(X) @ w).unbind(1):
                h, c = step(from_input, h, c)
                ys.append(h)
            y = torch.stack(ys, 1)
            if not backward:
                return y[:, 0].numpy()
            torch.autograd.grad(loss := y.square().mean(), [w, r, *norms.parameters()])
            return loss.item()

    return run


def keras_peer(backward: bool, xla: bool, threads: int) -> Call:
    tf = harness.tensorflow(threads)
    import keras

    class Cell(keras.layers.Layer):
        state_size, output_size = (UNITS, UNITS), UNITS

        def build(self, shape: Any) -> None:
            self.w, self.r = (self.add_weight(a.shape, lambda *_, a=a, **__: a) for a in (W, R))
            self.norms = [keras.layers.LayerNormalization(epsilon=EPSILON) for _ in range(3)]
            for norm, n in zip(self.norms, (4, 4, 1), strict=True):
                norm.build((None, n * UNITS))

        def call(self, x: Any, state: Any) -> Any:
            h, c = state
            i, f, g, o = tf.split(self.norms[0](x @ self.w) + self.norms[1](h @ self.r), 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(self.norms[2](c))
            return h, [h, c]

    layer = keras.layers.RNN(Cell(), return_sequences=True)
    layer.build(X.shape)

    @tf.function(jit_compile=xla, autograph=False)
    def run(x: Any) -> Any:
        if not backward:
            return [layer(x)]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x)))
        return [loss, *tape.gradient(loss, layer.trainable_weights)]

    return lambda: run(X)[0].numpy() if backward else run(X)[0].numpy()[:, 0]


def own_cell(options: Options) -> Table:
    table = Table("How fast is a cell that you write?", "Work, ms")
    for label, backward in KINDS.items():
        peers = {
            "`exact`": nnops_peer(N.RNN(NormLSTMCell()), backward),
            "eager PyTorch": torch_peer(backward, False, options.threads),
        }
        if not options.quick:
            peers["compiled PyTorch"] = torch_peer(backward, True, options.threads)
            peers |= {
                name: keras_peer(backward, xla, options.threads) for name, xla in KERAS.items()
            }
        harness.check_agreement(peers, atol=1e-3)
        table.compare(label, harness.take_turns(peers, 2 * options.rounds))
    return table


def built_in_cell(options: Options) -> Table:
    table = Table("How much slower is a cell than a fused RNN?", "Work")
    for label, backward in KINDS.items():
        ops = {"cell": N.RNN(N.LSTMCell(UNITS)), "fused": N.LSTM(UNITS)}
        peers = {name: nnops_peer(op, backward) for name, op in ops.items()}
        cell, fused = harness.take_turns(peers, 2 * options.rounds).values()
        table.add(label, {"Time of `N.RNN(N.LSTMCell(128))`": f"{cell / fused:.2f}x `N.LSTM`'s"})
    return table


def building(options: Options) -> Table:
    table = Table("How long does a cell take to compile?", "Time steps")
    for steps in 50, 5000:
        x, samples = np.resize(X, (1, steps, FEATURES)), []
        for _ in range(options.rounds):
            start = time.perf_counter()
            (step := nnops_peer(N.RNN(NormLSTMCell()), True, x))()
            samples.append((time.perf_counter() - start, harness.seconds(step)))
        first, later = map(harness.ms, np.median(samples, axis=0))
        table.add(
            f"{steps:,}", {"Building and the first run, ms": first, "The next run, ms": later}
        )
    return table


def run(options: Options) -> Iterator[Table]:
    yield from (table(options) for table in (own_cell, built_in_cell, building))
