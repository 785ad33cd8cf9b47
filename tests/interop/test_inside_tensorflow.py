"""Ops inside TensorFlow and Keras code, and as a SavedModel."""

import traceback

import numpy as np
import pytest
from foreign import X, assert_close, noise
from support import run_python

from nnops import backend as K
from nnops import interop
from nnops import nnet as N

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
LENGTHS = np.int32([5, 0, 2])


def network(**options):
    return N.Sequence([N.LSTM(3, return_sequences=False, **options), N.Dense(2)])


def test_attention_and_ctc_export_to_a_saved_model(tmp_path):
    x = K.placeholder((None, None, 4))
    scores = N.Attention("additive")(N.MultiHeadAttention(2, causal=True)(x))
    loss = K.losses.ctc(K.ones((K.shape(x)[0], 1), "int64"), scores, None, None)
    model = N.Model(x, [scores, loss, K.ctc_greedy_decode(scores)[0]])
    interop.export_saved_model(model, tmp_path / "model")
    x = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
    for found, wanted in zip(tf.saved_model.load(tmp_path / "model")(x), model(x), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.slow
def test_saved_models_run_in_a_process_without_nnops(tmp_path):
    model = N.Sequence([network(is_bidirectional=True), lambda x: tf.math.lgamma(x + 3)])
    stream = N.GRU(3, stateful=True)
    model(noise(1, 2, 4)), stream(K.placeholder(X.shape))
    interop.export_saved_model(model, tmp_path / "model")
    interop.export_saved_model(model, tmp_path / "model", lengths=True)  # replaces the first
    interop.export_saved_model(stream, tmp_path / "stream")
    interop.export_saved_model(stream, tmp_path / "explicit", states=True)
    np.savez(tmp_path / "in.npz", x=X, lengths=LENGTHS)
    script = """
        import sys
        sys.modules["nnops"] = None
        import numpy as np, tensorflow as tf
        x, lengths = np.load("in.npz").values()
        model, stream, explicit = map(tf.saved_model.load, ["model", "stream", "explicit"])
        served = model.signatures["serving_default"](x=x, lengths=lengths)["y"]
        first, second, _, again = stream(x), stream(x), stream.reset_states(), stream(x)
        resumed, _ = explicit(x, h0=first[None, :, -1])
        np.savez("out.npz", model(x, lengths=lengths), served, first, second, again, resumed)
    """
    run_python(script, cwd=tmp_path, quick_start=True)
    y, first, second = model(X, lengths=LENGTHS), stream(X), stream(X)
    expected = [y, y, first, second, first, second]
    for found, wanted in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True):
        assert_close(found, wanted)


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    dense = N.Dense(2)
    dense(X)
    with pytest.raises(FileExistsError, match="more than a SavedModel"):
        interop.export_saved_model(dense, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_fit_trains_the_op_itself_and_the_model_saves(tmp_path):
    keras.utils.set_random_seed(0)
    op, x = network(), noise(32, 5, 4)
    y = x.sum(axis=1)[:, :2]
    model = keras.Sequential([interop.as_keras_layer(op), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, y, epochs=40, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert len(model.trainable_weights) == len(op.parameters) + 2
    assert_close(model.layers[1](op(x)), model(x))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))
    K.set_value(op[1].parameters, [np.zeros(p.shape) for p in op[1].parameters])
    assert not np.any(model.layers[0](x))


def test_a_layer_follows_keras_in_mode_losses_and_freezing():
    frozen, dense = N.Dense(4), N.Dense(50, W_regularizer=K.regularizers.l2(0.1))
    op = N.Sequence([frozen, dense, K.dropout])
    op(X)
    frozen.trainable = False
    x = keras.Input((None, 4))
    model = keras.Model(x, interop.as_keras_layer(op)(x))
    assert model.output_shape == (None, None, 50)
    assert (len(model.trainable_weights), len(model.weights)) == (2, 4)
    assert_close(model(X), op(X))
    assert_close(model.losses, K.eval(op.losses))
    first, second = (np.asarray(model(X, training=True)) == 0 for _ in range(2))
    assert 0.4 < first.mean() < 0.6 and (first != second).any()


def test_a_layer_takes_lengths_and_integers():
    op = N.Sequence([lambda ids: K.one_hot(ids, 4), network()])
    ids = X.argmax(axis=2)
    assert_close(interop.as_keras_layer(op)(ids, lengths=LENGTHS), op(ids, lengths=LENGTHS))


def test_autograph_does_not_rewrite_an_op():
    callers = []

    class Probe(N.NNOps):
        def _apply(self, X):
            callers.extend(frame.name for frame in traceback.extract_stack())
            return X

    probe = Probe()
    tf.function(lambda x: probe(x))(X)
    assert "_apply" in callers and not any(name.startswith("tf__") for name in callers)


def test_tf_function_and_the_tape_agree_with_keras_own_layer():
    theirs = keras.layers.GRU(3, return_sequences=True, bias_initializer="uniform")
    theirs.build(X.shape)
    ours = interop.import_rnn(theirs)
    weights = [K.as_tf_variable(weight) for weight in ours.weights]

    def differentiate(layer, x, variables):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
            loss = tf.reduce_sum(y * y)
        return y, *tape.gradient(loss, [x, variables])

    y, dx, d_kernel = differentiate(theirs, tf.constant(X), theirs.cell.kernel)
    traced = tf.function(
        lambda x: differentiate(ours, x, weights), input_signature=[tf.TensorSpec((None, None, 4))]
    )
    for found in (traced(X), differentiate(ours, tf.constant(X), weights)):
        assert_close(found[0], y)
        assert_close(found[1], dx)
        r, z, n = found[2][:3]
        assert_close(np.vstack([z, r, n]).T, d_kernel)
    weights[0].assign_add(tf.ones_like(weights[0]))
    assert_close(traced(X)[0], ours(X))
    assert np.abs(ours(X) - y).max() > 0.01


def test_a_stateful_op_has_gradients_on_its_first_traced_call():
    rnn = N.GRU(3, stateful=True, h0_init=0.5)
    rnn(K.placeholder(X.shape))
    h0 = K.as_tf_variable(rnn.h0)

    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(rnn(x))
        return tape.gradient(loss, h0)

    traced = tf.function(gradient)(X)  # the state grows from no rows to three on the way
    rnn.reset_states()
    assert_close(traced, K.eval(K.gradients(rnn(K.constant(X)), rnn.h0)))
