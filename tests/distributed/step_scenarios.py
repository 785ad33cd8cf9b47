"""Training steps to run both split among workers and whole."""

import warnings

import numpy as np
from support import randn

import nnops
from nnops import backend as K
from nnops import nnet as N

# Even, uneven, one row (so the chief's shard is empty), and even again.
SIZES = (8, 5, 1, 6)
SCENARIOS = {}


def scenario(build):
    SCENARIOS[build.__name__] = build
    return build


def classes(rows, *shape, count=3):
    return np.random.default_rng(rows).integers(0, count, (rows, *shape))


def trainer(inputs, loss, *outputs):
    optimizer = K.optimizers.SGD(0.1, momentum=0.9, clipnorm=0.5)
    updates = optimizer.minimize(loss)
    return K.function(inputs, [loss, optimizer.norm, *outputs], updates, training=True)


@scenario
def weighted_loss_with_penalty_and_metrics():
    x, y, weights = (
        K.placeholder((None, 4)),
        K.placeholder((None,), "int64"),
        K.placeholder((None,)),
    )
    model = N.Sequence([N.Dense(6, activation=K.tanh), N.Dense(3)])
    logits = model(x)
    loss = K.losses.sparse_softmax_cross_entropy(y, logits, weights)
    loss += 0.1 * sum(K.sum(w * w) for w in model.parameters)
    metrics = K.metrics.categorical_accuracy(y, logits), K.metrics.confusion_matrix(y, logits, 3)
    step = trainer(
        [x, y, weights], loss, *metrics, logits, logits > 0, K.shape(x)[0], K.max(logits)
    )
    # The first worker's weights are mostly zero, so the mean of the workers' means would be wrong.
    return step, [(randn(n, 4), classes(n), np.maximum(np.arange(n) - 2.0, n == 1)) for n in SIZES]


@scenario
def ragged_lstm():
    x, y = K.placeholder((None, None, 3)), K.placeholder((None, None), "int64")
    lengths = K.placeholder((None,), "int64")
    hidden = N.LSTM(5, num_layers=2, is_bidirectional=True, h0_init=0.1)(x, lengths=lengths)
    hidden = N.GRU(4, go_backwards=True)(hidden, lengths=lengths)
    logits = N.Dense(3)(K.reshape(hidden, (-1, 4)))
    real = K.flatten(K.arange(K.shape(x)[1]) < lengths[:, None])
    loss = K.losses.sparse_softmax_cross_entropy(K.flatten(y), logits, real)
    batches = [(randn(n, n + 1, 3), classes(n, n + 1), np.arange(n) + 1) for n in SIZES]
    return trainer([x, y, lengths], loss, logits), batches


@scenario
def stateful_rnn():
    tokens = K.placeholder((None, 4), "int64")
    hidden = N.LSTM(5, stateful=True, h0_init=0.1)(N.Embedding(3, 4)(tokens))
    loss = K.losses.softmax_cross_entropy(K.one_hot(tokens, 3), N.Dense(3)(hidden))
    return trainer([tokens], loss), [((classes(5, 4) + i) % 3,) for i in range(3)]


@scenario
def batch_norm():
    x, y = K.placeholder((None, 6, 6, 2)), K.placeholder((None, 2))
    ops = [N.Conv(3, 3, pad="same"), N.BatchNorm(momentum=0.5), N.Pool(), N.TransposeConv(2, 2)]
    model = N.Sequence([*ops, N.BatchNorm(activation=K.tanh), N.Flatten(), N.Dense(2)])
    # Each row has its own offset, so the variance of all is far from the mean of the variances.
    batches = [(randn(n, 6, 6, 2) + np.arange(n).reshape(n, 1, 1, 1), randn(n, 2)) for n in SIZES]
    return trainer([x, y], K.losses.mean_squared_error(y, model(x))), batches


@scenario
def gradient_penalty():
    x = K.placeholder((None, 4))
    hidden = N.Dense(5, activation=K.tanh)(x)
    score = K.mean(N.Dense(1)(K.tanh(hidden - K.mean(hidden, axis=0) / 2))) ** 2
    by_input, by_hidden = K.gradients(score, [x, hidden])
    loss = score + K.sum(by_input**2) + K.sum(by_hidden**2)
    return trainer([x], loss, by_input, by_hidden), [(randn(n, 4),) for n in SIZES]


@scenario
def rows_that_mix():
    x = K.placeholder((None, 4))
    z = N.Dense(3)(x)
    contrastive = K.losses.sparse_softmax_cross_entropy(K.arange(K.shape(x)[0]), K.dot(z, z.T))
    others = K.cumsum(z, axis=0) + K.softmax(z, axis=0) + z[::-1] * z[0]
    others += K.take_along_axis(z, K.cast(x[:, :3] > 0, "int64") * (K.shape(x)[0] - 1), axis=0)
    time_major = K.flatten(z.T) * K.cast(K.arange(K.shape(x)[0] * 3), "float32")
    loss = contrastive + K.mean(others * z) + K.mean(time_major) + K.sum(K.max(z, axis=0))
    return trainer([x], loss, K.argmax(z, axis=0)), [(randn(n, 4),) for n in SIZES]


@scenario
def gathered_then_contracted():
    x = K.placeholder((None, 4))
    z = N.Dense(3)(x)
    return trainer([x], K.mean(K.dot(K.cumsum(z, axis=0).T, x))), [(randn(n, 4),) for n in SIZES]


@scenario
def tensorflow_functions():
    import tensorflow as tf

    x = K.placeholder((None, 4))
    z = tf.math.asinh(N.Dense(3)(x))
    mixed = tf.sort(z, axis=0) * z + tf.math.cumulative_logsumexp(z)
    # In one order on every worker, and in whichever order, the rows have the same sum.
    shuffled = tf.random.shuffle(K.stop_gradient(z))
    loss = K.mean(mixed) + K.mean(shuffled) + tf.math.reduce_euclidean_norm(z)
    return trainer([x], loss), [(randn(n, 4),) for n in SIZES]


@scenario
def free_sizes():
    x = K.placeholder((None, 5, 4))
    steps = N.Dense(3)(K.reshape(x, (-1, 4)))
    rows = K.reshape(steps, (K.shape(x)[0], 5, -1)) * K.reshape(steps, (-1, 5, 3))
    rows += K.mean(K.reshape(x, (K.shape(x)[0] * 5, -1)))
    rows = N.Dense(2)(N.Reshape((-1, 15))(rows))
    return trainer([x], K.mean(rows), rows), [(randn(n, 5, 4),) for n in SIZES]


@scenario
def time_major_input():
    x = K.placeholder((None, None, 4))
    return trainer([x], K.mean(N.GRU(2, time_major=True)(x))), [(randn(n, 2, 4),) for n in SIZES]


@scenario
def float64():
    x = K.placeholder((None, 2), "float64")
    w = K.variable(np.ones(2), "float64", roles=K.role.Weight)
    return trainer([x], K.std(x * w + 1) + K.mean(K.dot(x, w))), [(randn(n, 2),) for n in SIZES]


@scenario
def masks():
    tokens, y = K.placeholder((None, None), "int64"), K.placeholder((None,), "int64")
    ops = [N.Embedding(3, 4, mask_zero=True), N.BatchNorm(), N.MultiHeadAttention(2)]
    logits = N.Sequence([*ops, N.GRU(3, return_sequences=False)])(tokens)
    loss = K.losses.sparse_softmax_cross_entropy(y, logits)
    return trainer([tokens, y], loss, logits), [(classes(n, 4), classes(n)) for n in SIZES]


def ragged_batches():
    return [(randn(n, 4, 3), (np.arange(n) + 2) % 5) for n in SIZES]


@scenario
def scan():
    x, lengths = K.placeholder((None, None, 3)), K.placeholder((None,), "int64")
    dense = N.Dense(3, activation=K.tanh)

    def step(state, frame):
        best = K.top_k(state + frame, 1)[0]
        state = dense(K.concatenate([state, frame], axis=1)) * best
        return state, state

    last, states = K.scan(step, K.zeros((K.shape(x)[0], 3)), x, lengths=lengths)
    return trainer([x, lengths], K.mean(last) + K.mean(states**2), states), ragged_batches()


def scan_with_a_counter():
    x, dense = K.placeholder((None, None, 3)), N.Dense(3)

    def step(carry, frame):
        state, count = carry
        inner, _ = K.scan(lambda s, cell: (K.tanh(s + cell[:, None]), None), state, dense(frame))
        return (inner / count, count + K.sum(dense.parameters[0] ** 2)), inner

    (_, count), states = K.scan(step, (x[:, 0], 1.0), x, reverse=True)
    return trainer([x], K.mean(states) / count, count), [batch[:1] for batch in ragged_batches()]


def branches_in_a_while_loop():
    x, dense = K.placeholder((None, 4, 3)), N.Dense(3, activation=K.tanh)

    def step(carry):
        count, state = carry
        return count + 1, K.cond(count == 1, lambda: K.sort(state), lambda: dense(state))

    count, state = K.while_loop(lambda carry: carry[0] < 3, step, (0, N.BatchNorm()(x)), 5)
    return trainer([x], K.mean(state * x), state, count), [batch[:1] for batch in ragged_batches()]


def scan_that_mixes_rows():
    x, cell = K.placeholder((None, None, 3)), N.Dense(3)

    def step(state, frame):
        state = K.tanh(cell(state + frame))
        return state - K.mean(state, axis=0) / 2, state

    _, states = K.scan(step, x[:, 0], x)
    return trainer([x], K.mean(states**2), states), [batch[:1] for batch in ragged_batches()]


def dropout():
    x = K.placeholder((None, 64))
    per_row, shared = K.dropout(x), K.dropout(x, noise_shape=(1, None))
    _, steps = K.scan(lambda _, frame: (None, K.dropout(frame)), None, K.stack([x, x], axis=1))
    return K.function([x], [per_row, shared, steps], training=True), [(np.ones((4, 64)),)] * 2


def run(build, split=lambda function: function, seed=1):
    nnops.configure(seed=seed)
    whole, batches = build()
    step = split(whole)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nnops.FallbackWarning)
        if seed == 1:  # Compiling early, on the chief alone, must not put it out of step.
            assert step.implementation
        outputs = [step(*batch) for batch in batches]
    return {
        "outputs": outputs,
        "values": [K.get_value(variable) for variable in whole.program().variables],
        "warnings": {str(w.message) for w in caught if w.category is nnops.FallbackWarning},
        "implementation": step.implementation,
    }


def all_reduces(cluster, build):
    """The shapes that each all-reduce of a step carries."""
    with warnings.catch_warnings(action="ignore", category=nnops.FallbackWarning):
        program = cluster.function(build()[0])._program_to_run()
    nodes = [node for node in program.nodes if node.primitive == "all_reduce"]
    return [[tuple(part.shape) for part in node.inputs] for node in nodes]


def run_all(cluster):
    # Each worker has its own seed, so they agree only if the chief's values reach them all.
    builders = {**SCENARIOS, "dropout": dropout}
    return {
        name: run(build, cluster.function, 1 + cluster.rank) for name, build in builders.items()
    }
