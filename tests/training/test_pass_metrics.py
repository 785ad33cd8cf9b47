"""Metrics of one batch, and of a pass at any batch size, against scikit-learn."""

import functools

import numpy as np
import pytest
from support import randn

import nnops
from nnops import backend as K
from nnops import training

sklearn = pytest.importorskip("sklearn.metrics")

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.integers(0, 8, (45, 4)).astype(np.float32) / 8  # with ties
LABELS, CLASSES = RANDOM.integers(0, 2, (45, 4)), RANDOM.integers(0, 4, 45)
WEIGHTS = RANDOM.integers(0, 4, 45).astype(np.float32) / 2
PROBABILITIES = (SCORES + 1) / (SCORES + 1).sum(1, keepdims=True)


def class_cases():
    for name in ("precision", "recall", "f1"):
        ours = getattr(K.metrics, name)
        theirs = functools.partial(getattr(sklearn, f"{name}_score"), zero_division=0)
        yield ours, LABELS[:, 0], SCORES[:, :1], theirs, SCORES[:, 0] > 0.5
        yield ours, LABELS[:, 0], SCORES[:, :2], theirs, SCORES[:, :2].argmax(1)
    for average in ("macro", "micro", "weighted"):
        ours = functools.partial(K.metrics.f1, average=average)
        theirs = functools.partial(sklearn.f1_score, average=average, zero_division=0)
        some = CLASSES % 3, SCORES - [0, 0, 0, 9]  # The last class never occurs.
        yield ours, *some, theirs, some[1].argmax(1)
        yield ours, LABELS, SCORES, theirs, SCORES > 0.5
        yield ours, LABELS[:, 0], SCORES[:, 0], theirs, SCORES[:, 0] > 0.5
        yield functools.partial(ours, classes=4), CLASSES, CLASSES[::-1], theirs, CLASSES[::-1]


CASES = [
    *class_cases(),
    (K.metrics.auc, LABELS[:, 0], SCORES[:, 0], sklearn.roc_auc_score, SCORES[:, 0]),
    (K.metrics.auc, LABELS[:, 0], SCORES[:, :2], sklearn.roc_auc_score, np.diff(SCORES)[:, 0]),
    (
        functools.partial(K.metrics.auc, average="macro"),
        LABELS,
        SCORES,
        sklearn.roc_auc_score,
        SCORES,
    ),
    (
        *(K.metrics.auc, CLASSES, PROBABILITIES),
        *(functools.partial(sklearn.roc_auc_score, multi_class="ovr"), PROBABILITIES),
    ),
    (K.metrics.mean_absolute_error, randn(45, 4), SCORES, sklearn.mean_absolute_error, SCORES),
    (K.metrics.categorical_accuracy, CLASSES, SCORES, sklearn.accuracy_score, SCORES.argmax(1)),
    (
        *(functools.partial(K.metrics.confusion_matrix, labels=4), CLASSES, SCORES),
        *(sklearn.confusion_matrix, SCORES.argmax(1)),
    ),
]


def expected_and_graph(case, is_weighted):
    ours, labels, scores, theirs, predicted = case
    data = (labels, scores.astype("f" if scores.dtype.kind == "f" else int), WEIGHTS)
    y, p, w = inputs = [K.placeholder((None, *a.shape[1:]), a.dtype) for a in data]
    expected = theirs(labels, predicted, sample_weight=WEIGHTS if is_weighted else None)
    return expected, data, inputs, ours(y, p, weights=w if is_weighted else None)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_pass_has_the_value_of_all_its_rows(case, is_weighted, quick_engine):
    expected, data, inputs, metric = expected_and_graph(case, is_weighted)
    score = K.function(inputs, [K.constant(0.0), metric])
    np.testing.assert_allclose(score(*data)[1], expected, rtol=1e-6)
    for size in (1, 7):
        loop = training.MainLoop(size, verbose=0).set_train_task(score, data).run()
        np.testing.assert_allclose(loop.history["train"][metric.name][0], expected, rtol=1e-6)


@pytest.mark.parametrize("case", [CASES[4], CASES[6], *CASES[-4:]])
def test_engines_agree(case, engine):
    expected, data, inputs, metric = expected_and_graph(case, True)
    np.testing.assert_allclose(K.function(inputs, metric)(*data), expected, rtol=1e-6)


def test_metrics_do_not_guess():
    with pytest.raises(IndexError):
        K.metrics.f1(CLASSES, CLASSES).item()
    with pytest.raises(nnops.ArgumentError, match="macro"):
        K.metrics.recall(CLASSES, SCORES, average="binary")
    with pytest.raises(nnops.ShapeError, match="expects targets"):
        K.metrics.mean_absolute_error(SCORES[:, 0], SCORES[:, :1])
    assert np.isnan(K.metrics.auc([1, 1], [0.2, 0.3]).item())


def test_train_reads_one_hot_labels_as_classes(quick_engine):
    x, y = K.placeholder((None, 4)), K.placeholder((None, 4))
    logits, data = x * K.variable(3.0, roles=K.role.Weight), (SCORES, CLASSES)
    found = training.train(x, y, logits, data, data, metrics=[K.metrics.f1], epochs=1, verbose=0)
    expected = sklearn.f1_score(CLASSES, SCORES.argmax(1), average="macro")
    assert found.history["valid"]["f1"] == [pytest.approx(expected)]
