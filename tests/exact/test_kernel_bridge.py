"""The tensorflow engine's use of the C kernel."""

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import kernels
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


def spy(monkeypatch, method):
    """The last argument of each call of a `Stack`'s method."""
    seen, original = [], getattr(kernels.Stack, method)
    monkeypatch.setattr(
        kernels.Stack, method, lambda *args: seen.append(args[-1]) or original(*args)
    )
    return seen


def test_inference_has_the_exact_engines_bits_and_keeps_no_tape(model, monkeypatch):
    x, y, c, _ = model
    given = randn(2, 4, 3) * np.array([1, 1e-40], "f4")[:, None, None]  # TensorFlow flushes these
    expected = K.function(x, [y, c], engine="exact")(given)
    tapes = spy(monkeypatch, "forward")
    for actual, wanted in zip(K.function(x, [y, c])(given), expected, strict=True):
        assert_same_bits(actual, wanted)
    assert tapes == [None]


def test_the_gradient_of_x_is_computed_only_if_it_is_used(model, monkeypatch):
    x, y, _, w = model
    needs_dx = spy(monkeypatch, "backward")
    alone = K.function(x, K.gradients(y, w))(randn(2, 4, 3))
    dx, beside = K.function(x, K.gradients(y, [x, w]))(randn(2, 4, 3))
    assert needs_dx == [False, True]
    assert_same_bits(alone, beside)
    assert dx.shape == (2, 4, 3) and dx.any()


def test_two_gradients_share_one_forward_pass(model, monkeypatch):
    x, y, c, w = model
    tapes = spy(monkeypatch, "forward")
    picked = K.take(y, [1], axis=0)  # its gradient is sparse in TensorFlow
    losses = [K.sum(picked), K.sum(c), K.sum(picked) + K.sum(c)]
    first, second, both = K.function(x, [K.gradients(loss, w) for loss in losses])(randn(2, 4, 3))
    np.testing.assert_allclose(first + second, both, rtol=0, atol=1e-6)
    assert len(tapes) == 1 and first.any() and second.any()


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("window", "strides"), [((2, 2), (2, 2)), ((3, 2), (1, 3))])
def test_max_pooling_has_tensorflows_gradient_ties_included(window, strides, padding, monkeypatch):
    tf = pytest.importorskip("tensorflow")
    calls, kernel = [], kernels.max_pool_gradient
    monkeypatch.setattr(
        kernels, "max_pool_gradient", lambda *a, **k: calls.append(1) or kernel(*a, **k)
    )
    given, x = np.round(randn(3, 9, 8, 11)), K.placeholder((None, None, None, 11))
    y = apply("pool", x, window=window, strides=strides, padding=padding, mode="max")
    dx = K.gradients(K.exp(y), x)
    first, second = K.eval(dx, {x: given}), K.eval(K.gradients(dx * dx, x), {x: given})
    assert len(calls) == 3  # the second derivative passes back through the pool twice

    held = tf.Variable(given)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = tf.exp(tf.nn.max_pool2d(held, window, strides, padding.upper()))
        expected = inner.gradient(loss, held)
        squared = expected * expected
    np.testing.assert_allclose(first, expected, rtol=1e-6)
    np.testing.assert_allclose(second, outer.gradient(squared, held), rtol=1e-5)
