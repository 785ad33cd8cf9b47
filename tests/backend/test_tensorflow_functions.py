"""TensorFlow's own functions on our tensors, against the same functions on its tensors."""

import numpy as np
import pytest
from support import randn, run_python

import nnops
from nnops import backend as K
from nnops import nnet as N

tf = pytest.importorskip("tensorflow")

X = randn(4, 5)
LABELS = np.array([0, 3, 1, 4])
ONE_HOT = np.eye(5, dtype="float32")[LABELS]
v1 = tf.compat.v1.losses

ACTIVATIONS = (
    "relu relu6 elu selu silu gelu softplus softsign leaky_relu softmax log_softmax l2_loss"
)
MAPPED = {
    **{name: getattr(tf.nn, name) for name in ACTIVATIONS.split()},
    "norm": tf.norm,
    "norm_1": lambda x: tf.norm(x, ord=1, axis=1, keepdims=True),
    "math": lambda x: (
        tf.tanh(x) * tf.sigmoid(x) + tf.exp(x) / tf.sqrt(tf.square(x) + 1) + tf.abs(x)
    ),
    "reductions": lambda x: tf.reduce_sum(x, 1) + tf.reduce_mean(x) * tf.reduce_max(x, axis=-1),
    "matmul": lambda x: tf.matmul(x, x, transpose_b=True),
    "one_hot": lambda x: x * tf.one_hot(tf.argmax(x, axis=1), 5),
    "joins": lambda x: tf.stack([tf.concat([x, x], axis=1), tf.concat([X, x], 1)]),
    "shapes": lambda x: tf.reshape(tf.transpose(tf.expand_dims(x, 0)), [tf.shape(x)[0], -1]),
    "constant_first": lambda x: tf.constant(2.0) * x + tf.maximum(tf.ones(5), x),
    "clip": lambda x: tf.clip_by_value(x, -0.5, 0.5) + tf.where(x > 0, x, 0.0),
    "l2_normalize": lambda x: tf.math.l2_normalize(x, axis=1),
    "v1_softmax": lambda x: v1.softmax_cross_entropy(ONE_HOT, x, weights=[1.0, 0, 2, 1]),
    "v1_smoothed": lambda x: v1.softmax_cross_entropy(ONE_HOT, x, label_smoothing=0.1),
    "v1_sparse": lambda x: v1.sparse_softmax_cross_entropy(LABELS, x, weights=[1.0, 0, 2, 1]),
    "v1_sigmoid": lambda x: v1.sigmoid_cross_entropy(ONE_HOT, x * 30, weights=ONE_HOT[:, :1]),
    "v1_sigmoid_at_zero": lambda x: v1.sigmoid_cross_entropy(ONE_HOT, x - X),
    "v1_squared": lambda x: v1.mean_squared_error(labels=ONE_HOT, predictions=x, weights=3.0),
    "v1_no_weight": lambda x: v1.mean_squared_error(ONE_HOT, x, weights=0.0),
    "v1_absolute": lambda x: v1.absolute_difference(ONE_HOT, x, weights=ONE_HOT),
    "v1_huber": lambda x: v1.huber_loss(ONE_HOT, x, delta=0.7),
    "v1_log": lambda x: v1.log_loss(ONE_HOT, tf.sigmoid(x)),
    "moments": lambda x: tf.nn.moments(x, [0])[1],
    "v1_hinge": lambda x: v1.hinge_loss(ONE_HOT, x),
    "logits": lambda x: tf.nn.softmax_cross_entropy_with_logits(ONE_HOT, x),
    "sigmoid_logits": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(labels=ONE_HOT, logits=x),
    "spread": lambda x: tf.math.reduce_std(x, 1) + tf.math.reduce_variance(x),
    "copies": lambda x: tf.tile(tf.gather(x, [2, 0], axis=1), [2, 1]),
    "constant_sizes": lambda x: tf.expand_dims(tf.tile(x, tf.constant([1, 2])), tf.constant(0)),
    "keras_softmax": lambda x: tf.keras.activations.softmax(x),
    "log_sigmoid": lambda x: tf.math.log_sigmoid(x * 30) + tf.round(x),
    "unstack": lambda x: tf.add_n(tf.unstack(x, axis=1)[1:]),
    "mask": lambda x: x * tf.sequence_mask(tf.argmax(x, 1), tf.shape(x)[1], tf.float32),
    "keras_gelu": lambda x: tf.keras.activations.gelu(x),
    "approximate_gelu": lambda x: tf.nn.gelu(x, approximate=True),
    "pad": lambda x: tf.pad(tf.pad(x, [[1, 0], [0, 2]]), [[0, 1], [1, 1]], constant_values=0.5),
    "einsum": lambda x: tf.einsum("ij,kj->ik", x, x),
    "einsum_of_three": lambda x: tf.einsum(
        "...j,kj,k", x, tf.constant(X), x[:, 0], optimize="auto"
    ),
    "tensordot": lambda x: tf.tensordot(x, X, [[0], [0]]) + tf.tensordot(x, x, 2),
    "cumsum": lambda x: tf.cumsum(x) + tf.math.cumsum(x, -1, reverse=True),
    "cumsum_exclusive": lambda x: tf.cumsum(x, 1, True) + tf.cumsum(x, 0, True, True),
}
OPAQUE = {
    "atan": tf.atan,
    "v1_pairwise": lambda x: v1.mean_pairwise_squared_error(ONE_HOT, x),
    "top_k": lambda x: tf.math.top_k(x, 2).values,
    "reflected_pad": lambda x: tf.pad(x, [[0, 0], [1, 2]], "REFLECT"),
    "v1_summed": lambda x: v1.mean_squared_error(ONE_HOT, x, reduction=v1.Reduction.SUM),
}


@pytest.mark.parametrize("name", [*MAPPED, *OPAQUE])
def test_values_and_gradients(name):
    function = {**MAPPED, **OPAQUE}[name]
    theirs, ours = tf.Variable(X), K.variable(X)
    with tf.GradientTape() as tape:
        expected = function(tf.convert_to_tensor(theirs))
        loss = tf.reduce_sum(tf.sin(expected))
    y = function(ours)
    value, slope = K.eval([y, K.gradients(K.sum(K.sin(y)), ours)])
    np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6, strict=True)
    np.testing.assert_allclose(
        slope, tf.convert_to_tensor(tape.gradient(loss, theirs)), rtol=1e-4, atol=1e-5
    )
    assert K.function([], y).engine == ("exact" if name in MAPPED else "tensorflow")


def test_tensorflows_meanings_are_kept():
    x = K.variable(X)
    values, indices = K.eval(tf.math.top_k(x, 2))
    assert (values.dtype, indices.dtype) == ("float32", "int32")
    with pytest.raises(IndexError):
        K.eval(tf.nn.embedding_lookup(x, [-1]))
    assert K.function([], tf.random.uniform(tf.shape(x))).engine == "exact"
    assert nnops.configure(floatX=tf.float64).floatX.endswith("64")


def test_other_engines_refuse_an_opaque_node_by_name():
    with pytest.raises(nnops.EngineError, match=r"run tf.math.atan, in mine \(Lambda\);"):
        K.eval(N.Lambda(tf.math.atan, name="mine")(K.ones((2, 3))), engine="exact")
    with pytest.raises(nnops.EngineError, match="exact engine cannot run tf.math.atan"):
        K.eval(tf.atan(K.variable(X)), engine="exact")


def test_tensorflow_may_be_imported_second():
    code = """
        from nnops import backend as K
        w = K.variable([3.0, 4.0])
        import tensorflow as tf
        print(K.eval(K.gradients(tf.norm(w), w)), tf.executing_eagerly())
    """
    assert run_python(code, quick_start=True).strip() == "[0.6 0.8] True"


def test_a_lent_variable_changes_on_both_sides():
    w = K.variable([1.0, 2.0])
    double, theirs = K.function([], w * 2), K.as_tf_variable(w)
    assert double().tolist() == [2, 4]
    theirs.assign([5.0, 6.0])
    assert double().tolist() == [10, 12]
    K.set_value(w, [0, 1])
    assert theirs.numpy().tolist() == [0, 1]
