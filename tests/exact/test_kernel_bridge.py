"""The tensorflow engine's use of the C kernel."""

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops.graph import apply


@pytest.fixture(autouse=True)
def on_tensorflow():
    require_engine("exact")
    require_engine("tensorflow")


@pytest.fixture
def model():
    x = K.placeholder((None, None, 3))
    weights, biases = K.init_rnn(3, 5, 2, "lstm", is_bidirectional=True)
    flat = K.params_to_cudnn(weights, biases)
    y, _, c = K.cudnn_rnn(x, 5, "lstm", 2, flat, lengths=[4, 2], is_bidirectional=True)
    return x, y, c, weights[0]


@pytest.fixture
def planned(monkeypatch):
    """The primitive and attributes of each plan that a graph is given."""
    from nnops.engines.tensorflow import kernel

    seen, call = [], kernel._call
    monkeypatch.setattr(
        kernel, "_call", lambda name, x, attrs: seen.append((name, attrs)) or call(name, x, attrs)
    )
    return seen


def test_inference_has_the_exact_engines_bits_and_keeps_no_tape(model, planned):
    x, y, c, _ = model
    given = randn(2, 4, 3) * np.array([1, 1e-40], "f4")[:, None, None]  # TensorFlow flushes these
    expected = K.function(x, [y, c], engine="exact")(given)
    for actual, wanted in zip(K.function(x, [y, c])(given), expected, strict=True):
        assert_same_bits(actual, wanted)
    assert [name for name, _ in planned] == ["rnn"]


def test_the_gradient_of_x_is_computed_only_if_it_is_used(model, planned):
    x, y, _, w = model
    alone = K.function(x, K.gradients(y, w))(randn(2, 4, 3))
    dx, beside = K.function(x, K.gradients(y, [x, w]))(randn(2, 4, 3))
    assert [attrs["needs_dx"] for _, attrs in planned[1::2]] == [False, True]
    assert_same_bits(alone, beside)
    assert dx.shape == (2, 4, 3) and dx.any()


def test_two_gradients_share_one_forward_pass(model, planned):
    x, y, c, w = model
    picked = K.take(y, [1], axis=0)  # its gradient is sparse in TensorFlow
    losses = [K.sum(picked), K.sum(c), K.sum(picked) + K.sum(c)]
    first, second, both = K.function(x, [K.gradients(loss, w) for loss in losses])(randn(2, 4, 3))
    np.testing.assert_allclose(first + second, both, rtol=0, atol=1e-6)
    assert [name for name, _ in planned] == ["taped_rnn", *["taped_rnn_gradient"] * 3]
    assert first.any() and second.any()


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("window", "strides"), [((2, 2), (2, 2)), ((3, 2), (1, 3))])
def test_max_pooling_has_tensorflows_gradient_ties_included(window, strides, padding, planned):
    tf = pytest.importorskip("tensorflow")
    given, x = np.round(randn(3, 9, 8, 11)), K.placeholder((None, None, None, 11))
    y = apply("pool", x, window=window, strides=strides, padding=padding, mode="max")
    dx = K.gradients(K.exp(y), x)
    first, second = K.eval(dx, {x: given}), K.eval(K.gradients(dx * dx, x), {x: given})
    assert len(planned) == 3  # the second derivative passes back through the pool twice

    held = tf.Variable(given)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = tf.exp(tf.nn.max_pool2d(held, window, strides, padding.upper()))
        expected = inner.gradient(loss, held)
        squared = expected * expected
    np.testing.assert_allclose(first, expected, rtol=1e-6)
    np.testing.assert_allclose(second, outer.gradient(squared, held), rtol=1e-5)
