"""Labels of weight 0, and the warnings for losses and steps that are used wrongly."""

import numpy as np
import pytest
from support import randn

from nnops import backend as K
from nnops import nnet as N
from nnops import training

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOGITS = randn(2, 3, 4)


def warned_once(match, action):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        action()
    assert len(caught) == 1


@pytest.mark.parametrize("ignored", [-100, -1, 4, 2**40])
def test_a_label_of_weight_0_is_ignored_as_in_torch(training_engine, ignored):
    torch = pytest.importorskip("torch")
    labels = np.array([[1, ignored, 3], [ignored, 2, 1]])
    scores = torch.tensor(LOGITS, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        scores.reshape(6, 4), torch.tensor(labels).ravel(), ignore_index=ignored
    )
    expected.backward()
    logits = K.variable(LOGITS)
    loss = K.losses.sparse_softmax_cross_entropy(labels, logits, labels != ignored)
    value, gradient = K.eval([loss, K.gradients(loss, logits)])
    np.testing.assert_allclose(value, expected.item(), rtol=1e-6)
    np.testing.assert_allclose(gradient, scores.grad, atol=1e-7)


def test_only_a_weight_of_0_excuses_a_label():
    loss, logits = K.losses.sparse_softmax_cross_entropy, [[-np.inf, 0.0], [-np.inf, 0.0]]
    assert K.eval(loss([1, -100], logits, [1, 0])) == K.eval(loss([7, -100], logits, 0)) == 0
    with pytest.raises(IndexError, match="-100"):
        K.eval(loss([1, -100], logits, [0, 1]))


@pytest.mark.parametrize(
    ("loss", "labels", "activation"),
    [
        (K.losses.softmax_cross_entropy, np.eye(4)[:2], "softmax"),
        (K.losses.sparse_softmax_cross_entropy, [0, 1], "softmax"),
        (K.losses.sparse_softmax_cross_entropy, [0, 1], "sigmoid"),
        (K.losses.softmax_cross_entropy, np.eye(4)[:2], lambda x: K.clip(K.softmax(x), 1e-7, 1)),
        (K.losses.sigmoid_cross_entropy, np.eye(4)[:2], "sigmoid"),
    ],
)
def test_probabilities_given_as_logits(loss, labels, activation):
    X = K.placeholder((2, 3, 5))
    probabilities = N.Sequence([N.Dense(4, activation=activation)])(X)[:, -1]
    warned_once("takes logits", lambda: [loss(labels, probabilities) for _ in range(2)])
    loss(labels, K.log(probabilities))


def run_loss(loss, targets, weights=(1, 1, 1, 1)):
    X, Y, W = K.placeholder((None, 2)), K.placeholder((None, 2)), K.placeholder((None,))
    step = K.function([X, Y, W], loss(Y, X, W))
    data = (np.full((4, 2), 0.5), np.array(targets), np.array(weights))
    training.MainLoop(1, verbose=0).set_train_task(step, data, 2).set_valid_task(step, data).run()


@pytest.mark.parametrize(
    ("loss", "row"),
    [
        (K.losses.softmax_cross_entropy, [1, 1]),
        (K.losses.softmax_cross_entropy, [2, -1]),
        (K.losses.sigmoid_cross_entropy, [1, -1]),
        (K.losses.log_loss, [0, 255]),
    ],
)
def test_targets_that_are_no_distribution(loss, row):
    targets = [[0, 1], [0.33, 0.66], row, row]
    warned_once("not a probability distribution", lambda: run_loss(loss, targets))
    run_loss(loss, targets, [1, 1, 0, 0])


def test_a_hand_written_loop_is_warned_too():
    Y = K.placeholder((None, 4))
    loss = K.losses.softmax_cross_entropy(Y / 255, LOGITS[0])
    K.function([Y], loss)(np.eye(4)[:3] * 255)
    warned_once("distribution", lambda: [K.eval(loss, {Y: np.eye(4)[:3]}) for _ in range(2)])


def test_train_reports_fractions_given_as_classes():
    X, Y, data = K.placeholder((None, 4)), K.placeholder((None,)), (randn(2, 4), [0.25, 0.5])
    options = {"optimizer": None, "updates": {K.variable(0.0): 1.0}, "verbose": 0}
    warned_once("distribution", lambda: training.train(X, Y, N.Dense(2)(X), data, **options))


@pytest.mark.parametrize("make", [N.Dropout, N.BatchNorm])
def test_an_optimizers_step_in_inference_mode(training_engine, make):
    def train(op, pinned=None, mode=None):
        X = K.placeholder((None, 4))
        loss = K.mean(op(N.Dense(3)(X), training=pinned) ** 2)
        step = K.function([X], loss, K.optimizers.SGD().minimize(loss), training=mode)
        for seed in range(2):
            step(randn(2, 4, seed=seed))

    warned_once("inference mode.*training=True", lambda: train(make()))
    train(make(), mode=True)
    train(make(), pinned=False)
    frozen = N.BatchNorm()
    frozen.trainable = False
    train(frozen)


def test_hubers_gradient_keeps_a_small_errors_digits(engine):
    errors = K.variable([1e-4, -1e-3, 0, 2e4])
    slope = K.gradients(K.losses.huber_loss(np.zeros(4), errors, delta=1e4) * 4, errors)
    first, second = K.eval([slope, K.gradients(slope, errors)])
    np.testing.assert_allclose(first, [1e-4, -1e-3, 0, 1e4], rtol=1e-6)
    assert second.tolist() == [1, 1, 1, 0]
