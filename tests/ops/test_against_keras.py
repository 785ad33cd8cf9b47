"""Convolution, pooling, normalisation and the RNN options, judged by Keras's outputs."""

import itertools

import numpy as np
import pytest
from support import randn

from nnops import backend as K
from nnops import nnet as N

pytest.importorskip("tensorflow")
layers = pytest.importorskip("keras").layers
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

INPUTS = {1: randn(2, 11, 3), 2: randn(2, 9, 8, 3)}
X = randn(4, 6, 3)
LENGTHS = np.array([6, 3, 1, 4])
MASK = np.arange(6) < LENGTHS[:, None]


def assert_close(ours, theirs):
    assert np.shape(ours) == tuple(theirs.shape)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def randomized(layer, x):
    """`layer`, built for `x`, with no weight left at zero or one."""
    layer.build(x.shape)
    rng = np.random.default_rng(1)
    layer.set_weights([rng.uniform(-0.6, 0.6, w.shape) for w in layer.get_weights()])
    return layer


WINDOWS = [
    (1, 3, 1, 1),
    (1, 4, 3, 1),
    (1, 2, 4, 1),
    (1, 3, 1, 2),
    (2, (3, 2), 1, 1),
    (2, (2, 3), (3, 2), 1),
    (2, 3, 1, (2, 3)),
]


@pytest.mark.parametrize("pad", ["valid", "same"])
@pytest.mark.parametrize(("rank", "size", "strides", "dilation"), WINDOWS)
def test_conv(rank, size, strides, dilation, pad):
    x, cls = INPUTS[rank], getattr(layers, f"Conv{rank}D")
    theirs = randomized(cls(4, size, strides, pad, dilation_rate=dilation, activation="tanh"), x)
    assert_close(
        N.Conv(4, size, strides, pad, dilation, "tanh", *theirs.get_weights())(x), theirs(x)
    )


@pytest.mark.parametrize(("strides", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_causal_conv(strides, dilation):
    x = INPUTS[1]
    theirs = randomized(layers.Conv1D(4, 3, strides, "causal", dilation_rate=dilation), x)
    assert_close(
        N.Conv(4, 3, strides, "causal", dilation, None, *theirs.get_weights())(x), theirs(x)
    )


@pytest.mark.parametrize("pad", ["valid", "same"])
@pytest.mark.parametrize(("rank", "size", "strides", "dilation"), [w for w in WINDOWS if w[3] == 1])
def test_transposed_conv(rank, size, strides, dilation, pad):
    x, cls = INPUTS[rank], getattr(layers, f"Conv{rank}DTranspose")
    theirs = randomized(cls(4, size, strides, pad, dilation_rate=dilation), x)
    ours = N.TransposeConv(4, size, strides, pad, dilation, None, *theirs.get_weights())
    assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(("pad", "extra"), list(itertools.product(["valid", "same"], [0, 1])))
def test_output_padding(pad, extra):
    x = INPUTS[2]
    theirs = randomized(layers.Conv2DTranspose(4, 3, 2, pad, output_padding=extra), x)
    W, b = theirs.get_weights()
    assert_close(
        N.TransposeConv(4, 3, 2, pad, W_init=W, b_init=b, output_padding=extra)(x), theirs(x)
    )


@pytest.mark.parametrize("pad", ["valid", "same"])
@pytest.mark.parametrize(("mode", "kind"), [("max", "Max"), ("avg", "Average")])
@pytest.mark.parametrize(
    ("rank", "size", "strides"), [(1, 2, None), (1, 4, 3), (2, 2, None), (2, (3, 2), (1, 2))]
)
def test_pool(rank, size, strides, mode, kind, pad):
    x = INPUTS[rank] - 3  # so that padding with zeros would show
    theirs = getattr(layers, f"{kind}Pooling{rank}D")(size, strides, pad)
    assert_close(N.Pool(size, strides, pad, mode)(x), theirs(x))


def test_upsample():
    assert_close(N.Upsample(3)(INPUTS[1]), layers.UpSampling1D(3)(INPUTS[1]))
    for ours, theirs in ("nearest", "nearest"), ("linear", "bilinear"):
        layer = layers.UpSampling2D((2, 3), interpolation=theirs)
        assert_close(N.Upsample((2, 3), ours)(INPUTS[2]), layer(INPUTS[2]))


@pytest.mark.parametrize(("axes", "axis"), [("auto", -1), ((0, 2, 3), 1)])
def test_batch_norm_through_training_inference_and_freezing(axes, axis):
    theirs = layers.BatchNormalization(axis, gamma_initializer="normal", beta_initializer="normal")
    theirs.build(INPUTS[2].shape)
    gamma, beta, _, _ = theirs.get_weights()
    ours = N.BatchNorm(axes, gamma_init=gamma, beta_init=beta)
    steps = [(True, True), (True, True), (True, False), (False, True), (True, True)]
    for seed, (trainable, training) in enumerate(steps):
        x = randn(*INPUTS[2].shape, seed=seed) * 3 + 5
        ours.trainable = theirs.trainable = trainable
        assert_close(ours(x, training=training), theirs(x, training=training))
        assert_close(K.get_value(ours.moving_mean), theirs.moving_mean.numpy())
        assert_close(K.get_value(ours.moving_variance), theirs.moving_variance.numpy())


@pytest.mark.parametrize("axes", [-1, [2, 3], [1, 2, 3]])
def test_layer_norm(axes):
    x = INPUTS[2] * 3 + 1
    theirs = randomized(layers.LayerNormalization(axes), x)
    gamma, beta = theirs.get_weights()
    assert_close(N.LayerNorm(axes, gamma_init=gamma, beta_init=beta)(x), theirs(x))


@pytest.mark.parametrize("shared", [(), (1,), (1, 2)])
def test_prelu(shared):
    theirs = randomized(layers.PReLU(shared_axes=list(shared) or None), INPUTS[2])
    assert_close(N.PReLU(*theirs.get_weights(), shared)(INPUTS[2]), theirs(INPUTS[2]))


KERAS_RNNS = {
    "lstm": layers.LSTM,
    "gru": layers.GRU,
    "rnn_tanh": layers.SimpleRNN,
    "rnn_relu": lambda *args, **options: layers.SimpleRNN(*args, "relu", **options),
}
every_mode = pytest.mark.parametrize("mode", KERAS_RNNS)


def keras_rnn(mode, **options):
    return KERAS_RNNS[mode](5, **{"return_sequences": True, **options})


def like(layer, mode, **options):
    """Our op with the weights of Keras's, whose GRU orders its gates z, r, n."""
    kernel, recurrent, bias = layer.get_weights()
    order = {"lstm": [0, 1, 2, 3], "gru": [1, 0, 2]}.get(mode, [0])

    def gates(*arrays):
        return [np.split(array.T, len(order))[gate] for array in arrays for gate in order]

    biases = bias if mode == "gru" else (bias, np.zeros_like(bias))
    return N.CudnnRNN(5, gates(kernel, recurrent), gates(*biases), mode, **options)


def first_states(mode, rows=1):
    return {
        name: randn(rows, 4, 5, seed=i)
        for i, name in enumerate(["h0", "c0"][: 1 + (mode == "lstm")])
    }


@every_mode
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_rnn_options_with_given_and_returned_states(mode, go_backwards, return_sequences):
    options = {"go_backwards": go_backwards, "return_sequences": return_sequences}
    theirs, given = randomized(keras_rnn(mode, return_state=True, **options), X), first_states(mode)
    y, *states = theirs(X, initial_state=[state[0] for state in given.values()])
    for time_major in (False, True):
        ours = like(theirs, mode, return_states=True, time_major=time_major, **options)
        found, *last = ours(X.swapaxes(0, 1) if time_major else X, **given)
        assert_close(found.swapaxes(0, 1) if time_major and return_sequences else found, y)
        for a, b in zip(last, states, strict=True):
            assert_close(a[0], b)


@every_mode
def test_a_mask_with_holes_in_values_and_gradients(mode):
    import tensorflow as tf

    mask = np.array([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 0, 0]], bool)
    rnn = randomized(layers.Bidirectional(keras_rnn(mode)), X)
    with tf.GradientTape() as tape:
        tape.watch(fed := tf.constant(X))
        y = layers.BatchNormalization()(rnn(fed, mask=mask), mask=tf.constant(mask), training=True)
        pooled = layers.GlobalAveragePooling1D()(tf.tanh(y), mask=tf.constant(mask))
    ways = [like(way, mode) for way in (rnn.forward_layer, rnn.backward_layer)]
    both = N.Bidirectional(ways[0], backward=ways[1])
    x = K.variable(np.where(mask[..., None], X, np.nan))
    ours = N.Sequence([both, N.BatchNorm(), K.tanh, N.GlobalPool()])(x, step_mask=mask)
    found = K.eval([ours, K.gradients(ours, x)], training=True, engine="exact")
    assert_close(found[0], pooled)
    assert_close(found[1], tape.gradient(pooled, fed))


@every_mode
def test_lengths_are_a_mask(mode):
    theirs = randomized(keras_rnn(mode, zero_output_for_mask=True, return_state=True), X)
    y, h, *_ = theirs(X, mask=MASK)
    found, last, *_ = like(theirs, mode, return_states=True)(X, lengths=LENGTHS)
    assert_close(found, y)
    assert_close(last[0], h)


@every_mode
def test_a_stateful_rnn(mode):
    theirs = randomized(keras_rnn(mode, stateful=True), X)
    ours = like(theirs, mode, stateful=True)
    for seed in range(4):
        if seed == 2:
            ours.reset_states()
            theirs.reset_states()
        x = randn(*X.shape, seed=seed)
        assert_close(ours(x, training=seed == 1), theirs(x, training=seed == 1))


def both_ways(layer, mode, merge_mode="concat", **options):
    ways = (like(way, mode, **options) for way in (layer.forward_layer, layer.backward_layer))
    return N.Bidirectional(next(ways), merge_mode, next(ways))


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("concat", "concat"), ("sum", "sum"), ("mean", "ave"), ("product", "mul"), (None, None)],
)
def test_merge_modes_with_lengths(ours, theirs, return_sequences):
    layer = layers.Bidirectional(keras_rnn("gru", return_sequences=return_sequences), theirs)
    expected = np.array(randomized(layer, X)(X, mask=MASK))
    op = both_ways(layer, "gru", ours, return_sequences=return_sequences)
    assert_close(np.array(op(X, lengths=LENGTHS)), expected)


def test_bidirectional_states():
    inner = keras_rnn("lstm", return_state=True)
    layer, given = randomized(layers.Bidirectional(inner), X), first_states("lstm", rows=2)
    y, *states = layer(X, initial_state=[given[name][way] for way in (0, 1) for name in given])
    found, h, c = both_ways(layer, "lstm", return_states=True)(X, **given)
    assert_close(found, y)
    assert_close(np.array([h[0], c[0], h[1], c[1]]), np.array(states))


def test_bidirectional_stacked_and_stateful():
    first = randomized(layers.Bidirectional(keras_rnn("lstm", stateful=True)), X)
    second = randomized(layers.Bidirectional(keras_rnn("gru", stateful=True)), randn(4, 6, 10))
    ours = N.Sequence(
        [both_ways(first, "lstm", stateful=True), both_ways(second, "gru", stateful=True)]
    )
    for seed in range(2):
        x = randn(*X.shape, seed=seed)
        assert_close(ours(x), second(first(x)))


def test_time_distributed_over_an_rnn():
    x = randn(2, 3, 4, 3)
    theirs = randomized(layers.TimeDistributed(keras_rnn("lstm")), x)
    assert_close(N.TimeDistributed(like(theirs.layer, "lstm"))(x), theirs(x))


def test_regularizers():
    l1, l2 = K.regularizers.l1(0.1), K.regularizers.l2(0.2)
    regularizers = pytest.importorskip("keras").regularizers
    theirs = layers.Dense(
        2,
        kernel_regularizer=regularizers.L1(0.1),
        bias_regularizer=regularizers.L2(0.2),
        activity_regularizer=regularizers.L2(0.2),
    )
    randomized(theirs, X)(X)
    ours = N.Dense(
        2, *theirs.get_weights(), W_regularizer=l1, b_regularizer=l2, activity_regularizer=l2
    )
    ours(K.constant(X))
    assert_close(np.sort(K.eval(ours.losses)), np.sort(theirs.losses))
