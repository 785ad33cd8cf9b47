"""Validation leaves training alone, scores what it should, and knows which way is better."""

import signal

import numpy as np
import pytest
from support import assert_same_bits, randn
from training_support import AtBatch, Scripted, blobs

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEQUENCES = randn(19, 5, 2)


def stateful(valid=SEQUENCES[12:], callbacks=(), path=None, **options):
    """`total` adds up what the model gives in training, so any change of state shows in it."""
    nnops.configure(seed=1)
    model = N.Sequence([N.LSTM(3, stateful=True, **options), N.BatchNorm(), N.Dropout(0.5)])
    X, total = K.placeholder((None, 5, 2)), K.variable(0.0)
    loss = K.identity(K.mean(model(X) ** 2), "loss")
    loop = training.MainLoop(4, verbose=0, allow_rollback=False).set_checkpoint(path)
    loop.set_train_task(K.function([X], loss, [(total, total + loss)], True), SEQUENCES[:12], 2)
    if valid is not None:
        loop.set_valid_task(K.function([X], loss, training=True), valid, 0.5)
    loop.set_callbacks(callbacks).run(resume=True)
    return loop, K.get_value([total, *model.variables])


def test_validation_changes_no_state_of_training():
    for validated, alone in zip(stateful()[1], stateful(None)[1], strict=True):
        assert_same_bits(validated, alone)


def test_an_interrupted_validation_resumes_with_its_own_state(tmp_path):
    interrupt = AtBatch(3, lambda task: signal.raise_signal(signal.SIGINT))
    assert stateful(callbacks=interrupt, path=tmp_path / "m")[0].valid_task.batch == 1
    (resumed, values), (unbroken, expected) = stateful(path=tmp_path / "m"), stateful()
    assert resumed.history == unbroken.history
    for value, wanted in zip(values, expected, strict=True):
        assert_same_bits(value, wanted)


@pytest.mark.parametrize("h0_init", [None, 0.5])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_each_pass_starts_afresh_and_a_short_batch_continues_the_first_rows(h0_init, is_wrapped):
    rnn, X = N.GRU(3, stateful=True, h0_init=h0_init), K.placeholder((None, 5, 2))
    run, seen = K.function([X], rnn(X)), []
    batches = [SEQUENCES[:4], SEQUENCES[4:7], SEQUENCES[7:11]]
    loop = training.MainLoop(2, verbose=0, allow_rollback=False)
    loop.set_train_task(run, SEQUENCES[:4])
    loop.set_valid_task((lambda x: run(x)) if is_wrapped else run, lambda: batches, 0.5)
    note = training.LambdaCallback(
        task_name="valid", batch_end=lambda _, r: seen.extend(r.values())
    )
    loop.set_callbacks(note).run()

    rnn.reset_states()
    continued = rnn(np.concatenate([batch[:3] for batch in batches], axis=1))
    rnn.reset_states()
    for first in (0, 3):
        assert_same_bits(np.concatenate([y[:3] for y in seen[first : first + 3]], 1), continued)
    assert_same_bits(seen[2][3:], rnn(batches[2][3:]))


# Averages

VALUES, TARGETS = randn(7, 4), randn(7, 4, seed=1)
MASK = np.arange(4) < np.array([4, 1, 0, 3, 1, 4, 2])[:, None]


def outputs(x, y, mask):
    penalty, errors = K.sum(K.variable([1.0, 2.0]) ** 2), (x - y) ** 2
    loss = K.losses.mean_squared_error(y, x, mask * 2)
    hits = K.cast((x > 0) & (y > 0), "float32")
    recalls = K.sum(hits, axis=0) / (K.sum(K.cast(y > 0, "float32"), axis=0) + 1e-7)
    return {
        "loss": loss,
        "sum": 3 * loss - K.losses.absolute_difference(y, x, 1 - mask) + K.mean(x) + penalty / 10,
        "root": K.sqrt(loss),
        "by hand": K.sum(errors * mask) / K.sum(mask),
        "guarded": K.sum(errors * mask) / K.maximum(K.sum(mask), 1),
        "means": K.mean(errors * mask) / (K.mean(mask) + 1e-9),
        "dice": (2 * K.sum(hits) + 1) / (K.sum(K.cast(x > 0, "float32") + (y > 0)) + 1),
        "accuracy": K.metrics.binary_accuracy(y > 0, x, 0, weights=mask * abs(y) / 100),
        "inverse": K.sum(errors * mask) * (1 / K.sum(mask)),
        "inside": K.sum(errors * mask / K.sum(mask)),
        "rescaled mask": K.mean(errors * (mask / K.mean(mask))),
        "for each column": recalls,
        "macro": K.mean(recalls * np.float32([1, 2, 3, 4])),
        "in an op": N.Lambda(lambda e: K.losses.compute_weighted_loss(e, e > 1))(errors),
    }


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_a_weighted_mean_is_that_of_all_rows_at_any_batch_size(engine, batch_size):
    inputs, data = [K.placeholder((None, 4)) for _ in range(3)], (VALUES, TARGETS, MASK)
    step = K.function(inputs, outputs(*inputs))
    loop = training.MainLoop(batch_size, verbose=0).set_train_task(step, data)
    history = loop.set_valid_task(step, data).run().history
    errors = (VALUES - TARGETS) ** 2
    assert history["valid"]["loss"] == pytest.approx([2 * errors[MASK].mean()])
    is_right = (VALUES > 0) == (TARGETS > 0)
    expected = np.average(is_right, weights=MASK * abs(TARGETS))
    assert history["valid"]["accuracy"] == pytest.approx([expected], 1e-5)
    for name, whole in step(*data).items():
        assert np.array_equal(history["train"][name], history["valid"][name])
        assert history["valid"][name][0] == pytest.approx(whole, 1e-5), name


def test_batches_of_different_lengths_count_by_their_steps():
    X, Y = K.placeholder((None, None)), K.placeholder((None, None))
    scores = [K.losses.absolute_difference(Y, X), K.metrics.binary_accuracy(Y, X), K.mean(X)]
    data = [(np.ones((1, 9)), np.zeros((1, 9))), (np.zeros((1, 1)), np.zeros((1, 1)))]
    loop = training.MainLoop(verbose=0).set_train_task(K.function([X, Y], scores), data).run()
    assert np.ravel(list(loop.history["train"].values())) == pytest.approx([0.9, 0.1, 0.9])


def test_a_mean_that_python_hides_is_reported():
    L, M = K.placeholder((None, 4)), K.placeholder((None, 4))
    step = K.function([L, M], K.losses.compute_weighted_loss(L, M))
    with pytest.warns(RuntimeWarning, match="depends on the batch size"):
        training.MainLoop(verbose=0).set_train_task(lambda *b: step(*b), (VALUES, MASK)).run()


@pytest.mark.usefixtures("quick_engine")
@pytest.mark.parametrize("target", [((None,), "int64"), ((None, 3), "float32")])
def test_train_averages_by_the_weights_and_ignores_labels_of_weight_0(target):
    x, y = blobs(20)
    kept = np.arange(20) % 7 < 3
    X, Y, W, dense = (
        K.placeholder((None, 4)),
        K.placeholder(*target),
        K.placeholder((None,)),
        N.Dense(3),
    )
    data, priors = (x, np.where(kept, y, -100), kept), np.array([1.0, 2.0, 3.0])
    options = {"sample_weights": W, "prior_weights": priors, "l2_regu": 0.5, "labels": 3}
    options |= {"optz_kwargs": {"lr": 0}, "batch_size": 3, "epochs": 1, "verbose": 0}
    metrics = [0, K.metrics.categorical_accuracy, K.losses.sparse_softmax_cross_entropy]
    history = training.train(X, Y, dense(X), data, data, metrics=metrics, **options).history
    logits = dense(x)[kept].astype(float)
    losses = np.log(np.exp(logits).sum(1)) - logits[range(kept.sum()), y[kept]]
    expected = np.mean(losses * priors[y[kept]])
    assert history["valid"]["softmax_cross_entropy"] == pytest.approx([expected], 1e-5)
    penalty = 0.5 * np.sum(K.get_value(dense.W) ** 2)
    assert history["train"]["loss"] == pytest.approx([expected + penalty], 1e-5)
    counts = np.bincount(3 * y[kept] + logits.argmax(1), minlength=9).reshape(3, 3)
    assert np.array_equal(history["valid"]["confusion_matrix"], [counts])
    assert history["valid"]["categorical_accuracy"] == pytest.approx([counts.trace() / kept.sum()])
    assert history["valid"]["sparse_softmax_cross_entropy"] == pytest.approx([losses.mean()], 1e-5)
    with pytest.raises(IndexError, match="-100"):
        training.train(X, Y, dense(X), (x, data[1], np.ones(20)), **options)


def test_a_binary_label_of_weight_0_is_left_out_of_the_accuracy():
    x, labels = blobs(6)[0], np.array([1, -100, 0, 1, -100, 0])
    X, Y, dense, kept = K.placeholder((None, 4)), K.placeholder((None,)), N.Dense(1), labels >= 0
    options = {"objectives": K.losses.sigmoid_cross_entropy, "sample_weights": kept, "verbose": 0}
    options |= {"training_metrics": K.metrics.binary_accuracy, "optz_kwargs": {"lr": 0}}
    history = training.train(X, Y, dense(X), (x, labels), epochs=1, **options).history
    is_right = (dense(x)[:, 0] > 0.5) == labels
    assert history["train"]["binary_accuracy"] == [is_right[kept].mean()]


# Which way is better


def best_step(score):
    """`w` is 1, 2 and 3 at the validations; the error then rises, and the accuracy falls."""
    w, X = K.variable(0.0), K.placeholder((None,))
    error = K.losses.mean_squared_error(X * 0, X * w)
    accuracy = K.metrics.binary_accuracy(X * 0, X * w, threshold=3.5)
    loop = training.MainLoop(verbose=0)
    loop.set_train_task(K.function([X], [], [(w, w + 1)]), np.zeros(1), 3)
    loop.set_valid_task(K.function([X], score(error, accuracy, w)), np.array([1, 1.5, 2]))
    return loop.run().best_step


@pytest.mark.parametrize(
    "score",
    [
        lambda error, accuracy, w: {"acc": error},
        lambda error, accuracy, w: {"loss": accuracy},
        lambda error, accuracy, w: 100 * accuracy,
        lambda error, accuracy, w: {"accuracy": 1 - accuracy},
        lambda error, accuracy, w: -error / 2,
        lambda error, accuracy, w: K.sqrt(error) - accuracy + 0.1 * w * w,
        lambda error, accuracy, w: 1 / (1 + error),
    ],
)
def test_built_in_scores_declare_their_direction_under_any_name(score):
    assert best_step(score) == 1


def test_a_guess_is_reported_once():
    with pytest.warns(RuntimeWarning, match="lower is; pass mode=") as caught:
        assert best_step(lambda error, accuracy, w: error + accuracy) == 1
    assert len(caught) == 1
    with pytest.warns(RuntimeWarning, match="valid/val_acc .* higher is"):
        assert Scripted([0.5, 0.9, 0.7], name="val_acc").run() == 2
    with pytest.warns(RuntimeWarning, match="lower is"):
        assert Scripted([0.5, 0.9, 0.7], name="accumulated").run() == 1


@pytest.mark.usefixtures("quick_engine")
def test_train_takes_a_mode():
    def margin(y_true, y_pred):
        return K.mean(y_pred * (K.one_hot(y_true, 3) - 0.5))

    def own_loss(y_true, y_pred):
        return -margin(y_true, y_pred)

    def best(**options):
        X, Y, data = K.placeholder((None, 4)), K.placeholder((None,), "int64"), blobs(20)
        options |= {"objectives": own_loss, "epochs": 3, "patience": 9, "verbose": 0}
        return training.train(X, Y, N.Dense(3)(X), data, data, **options).loop.best_step

    assert best(metrics=margin, mode="max") == best() == best(metrics=own_loss) == 3
    assert best(metrics=margin, mode="min") == 1
    with pytest.warns(RuntimeWarning, match="valid/margin.*mode="):
        best(metrics=margin)
    with pytest.raises(nnops.ArgumentError, match="mode must be"):
        best(mode="up")
