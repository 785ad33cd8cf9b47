"""Whole small training runs on `exact`, from the seed. Run as a script, it prints their digests.

A new `kernels.TRAINING_VERSION` is pinned by sending that output to `training_digests.json`.
"""

import functools
import hashlib
import json

import numpy as np

import nnops
from nnops import backend as K
from nnops import kernels, training
from nnops import nnet as N

CLASSES = 5
INITIALIZERS = ("uniform", "normal", "glorot_uniform", "glorot_normal", "he_uniform", "he_normal")


def numbers(*shape):
    return (2 * K.get_rng().random_sample(shape) - 1).astype(np.float32)


def classes(*shape):
    return K.get_rng().randint(CLASSES, size=shape, dtype=np.int64)


def steps(layers, x, optimizer=K.optimizers.Adam, count=2, **keywords):
    """The losses of a few steps of a classifier, and all its variables and the optimizer's."""
    model, optimizer = N.Sequence([*layers, N.Dense(CLASSES)]), optimizer()
    X, Y = K.placeholder((None, *x.shape[1:]), x.dtype), K.placeholder((None,), "int64")
    loss = K.losses.sparse_softmax_cross_entropy(Y, model(X, **keywords)) + sum(model.losses)
    step = K.function([X, Y], loss, optimizer.minimize(loss), training=True)
    losses = [step(x, classes(len(x))) for _ in range(count)]
    return [*losses, *K.get_value([*model.variables, *optimizer.variables])]


# The first cases are large enough for seven threads, and for sums of several blocks of terms.


def mlp():
    return steps([N.Dense(270, "he_normal", activation="relu"), N.Dropout(0.2)], numbers(261, 259))


def conv():
    first = [N.Conv(18, 3, pad="same"), N.BatchNorm(activation="relu"), N.Pool(2)]
    second = [N.Conv(33, 4, strides=2, activation="elu"), N.Pool(2, 1, "same", "avg")]
    return steps([*first, *second, N.Flatten()], numbers(19, 21, 18, 3))


def attention():
    def attend(x):
        q, k, v = (K.swapaxes(part, 1, 2) for part in K.split(x, 3, axis=-1))
        return K.swapaxes(K.matmul(K.softmax(K.matmul(q, K.swapaxes(k, 2, 3)) / 3), v), 1, 2)

    heads = [N.Dense(3 * 36), N.Reshape((None, None, 3, 36)), attend, N.Flatten(3)]
    feed_forward = [N.Dense(70, activation="gelu"), N.Dense(36)]
    block = [N.Residual(heads), N.LayerNorm(), N.Residual(feed_forward), N.LayerNorm()]
    return steps([*block, lambda x: K.mean(x, axis=1)], numbers(9, 67, 36))


def transformer():
    blocks = [
        N.PositionalEncoding(),
        N.TransformerBlock(2, 9, causal=True),
        N.Attention("additive", 3),
    ]
    mask = numbers(2, 260) < 0.5
    return steps(
        [*blocks, lambda x: K.top_k(x, 3, axis=1)[0], N.Flatten()],
        numbers(2, 260, 8),
        step_mask=mask,
    )


def grouped():
    layers = [N.Conv(42, 3, 2, "same", groups=21, activation="relu"), N.Conv(6, 2, groups=3)]
    return steps([*layers, N.Flatten()], numbers(9, 15, 14, 21))


def ctc_and_crf():
    dense, crf = N.Dense(CLASSES), N.CRF(CLASSES)
    scores, lengths = dense(K.constant(numbers(3, 12, 4))), [12, 9, 7]
    loss = K.losses.ctc(classes(3, 4) % 4, scores, [4, 0, 3], lengths, blank=4)
    loss += crf.loss(scores, classes(3, 12), K.sequence_mask(lengths, 12))
    step = K.function([], loss, K.optimizers.SGD().minimize(loss))
    return [step(), step(), *K.get_value([*dense.variables, *crf.variables])]


def wide_lstm():
    return steps([N.LSTM(70, "orthogonal", return_sequences=False)], numbers(29, 11, 33))


def embedding():
    ids = K.get_rng().randint(11, size=(40, 300), dtype=np.int64)  # each occurs many times
    return steps([N.Embedding(12, 37), lambda x: K.sum(K.tanh(x), axis=1)], ids)


def ragged(mode):
    options = {"rnn_mode": mode, "num_layers": 2, "is_bidirectional": True, "dropout": 0.25}
    rnn = N.CudnnRNN(19, h0_init="normal", **options)
    lengths = np.resize([9, 4, 0, 1, 8], 31)
    return steps([rnn, N.Flatten()], numbers(31, 9, 5), lengths=lengths)


def stateful():
    layers = [N.Conv(4, 2, pad="causal", dilation=2), N.Bidirectional(N.GRU(3))]
    layers += [N.TimeDistributed(N.Dense(4)), N.GRU(6, stateful=True, return_sequences=False)]
    return steps(layers, numbers(3, 5, 2), count=3)


def other_ops():
    grow = [
        N.Noise(),
        N.TransposeConv(3, 3, strides=2, W_regularizer="l2"),
        N.Upsample(2, "linear"),
    ]
    branches = N.Parallel([K.softplus, K.silu, K.selu, K.softsign, K.sigmoid], mode="max")
    shrink = [N.Dimshuffle((0, 2, 1, 3)), N.Pool(3, 2), N.Upsample(), N.Flatten()]
    return steps([*grow, branches, *shrink], numbers(4, 3, 2, 2))


def denormals():
    """One branch's gradients lie about the size that an RNN flushes, and the other's underflow."""

    def branch(scale):
        layers = [N.Conv(3, 2), N.Pool(), N.LSTM(4, return_sequences=False)]
        return N.Sequence([*layers, lambda x: x * scale])

    optimizer = functools.partial(K.optimizers.SGD, momentum=0.5)
    return steps([N.Parallel([branch(1e-25), branch(1e-37)])], numbers(3, 9, 2), optimizer)


def optimized(name, **options):
    optimizer = functools.partial(getattr(K.optimizers, name), **options)
    return steps([N.Dense(21, activation="tanh")], numbers(7, 19), optimizer, count=4)


def schedule():
    def optimizer():
        clock = K.variable(0.0)
        time = K.with_updates(clock, {clock: clock + 1})
        return K.optimizers.SGD(0.1 * (1 + K.cos(time / 3)) * 0.9**time)

    return steps([], numbers(7, 19), optimizer, count=6)


def losses():
    x, targets, model = numbers(6, 3), np.eye(CLASSES)[classes(6)], N.Dense(CLASSES)
    logits = model(K.constant(x))
    loss = K.losses.log_loss(targets, K.sigmoid(logits))
    for name in ("softmax_cross_entropy", "sigmoid_cross_entropy", "mean_squared_error"):
        loss += getattr(K.losses, name)(targets, logits)
    loss += K.losses.huber_loss(targets, logits) + K.losses.absolute_difference(targets, logits)
    step = K.function([], loss, K.optimizers.SGD().minimize(loss))
    return [step(), step(), *K.get_value(model.variables)]


def initial_values():
    """In float64, where a different last bit of the mathematics cannot be rounded away."""
    shapes = dict.fromkeys(INITIALIZERS, (301, 33)) | {"orthogonal": (150, 131)}
    return [getattr(K.initializers, name)(shape, dtype="float64") for name, shape in shapes.items()]


def loop(**options):
    """`train`, with shuffling, validation, rollback and a decaying rate."""
    x, y = numbers(330, 12, 9), classes(330)
    front = [N.Conv(24, 3), N.BatchNorm(), N.Dropout(0.1)]
    model = N.Sequence([*front, N.GRU(24, return_sequences=False), N.Dense(CLASSES)])
    X, Y = K.placeholder((None, 12, 9)), K.placeholder((None,), "int64")
    logits = model(X)
    loss = K.losses.sparse_softmax_cross_entropy(Y, logits, K.cast(Y + 1, "float32"))
    history = training.train(
        *(X, Y, logits, (x[:270], y[:270]), (x[270:], y[270:])),
        objectives=loss,
        metrics=[K.exp(loss), K.metrics.categorical_accuracy, K.max(logits, axis=1)],
        optimizer=K.optimizers.Adam(0.05, clipnorm=1.0),
        callbacks=[training.LRdecay(decay=0.7), *options.pop("callbacks", [])],
        **{"valid_freq": 0.5, "batch_size": 50, "epochs": 3, "patience": 9, "verbose": 0},
        **options,
    ).history
    scores = [np.array(values) for task in history.values() for values in task.values()]
    return [*scores, *K.get_value(model.variables)]


RUNS = [mlp, conv, attention, wide_lstm, embedding, stateful, other_ops, denormals, schedule]
RUNS += [transformer, grouped, ctc_and_crf]
CASES = {run.__name__: run for run in [*RUNS, losses, initial_values, loop]}
for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    CASES[f"ragged_{mode}"] = functools.partial(ragged, mode)
for name in ("SGD", "RMSProp", "Adam", "AdamW", "Adagrad", "Adadelta"):
    CASES[name] = functools.partial(optimized, name)
CASES["nesterov"] = functools.partial(optimized, "SGD", momentum=0.9, nesterov=True)
CASES["clipped"] = functools.partial(optimized, "Adam", clipnorm=0.3, clipvalue=0.02)


def digest(name, **options):
    nnops.configure(engine="exact", floatX="float32", seed=1)
    arrays = CASES[name](**options)
    assert all(np.isfinite(array).all() for array in arrays), name
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


def digests():
    return {"version": kernels.TRAINING_VERSION, **{name: digest(name) for name in CASES}}


if __name__ == "__main__":
    print(json.dumps(digests(), indent=1))
