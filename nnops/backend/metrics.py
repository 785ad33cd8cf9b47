"""Metrics of one batch. Each also declares how a training loop combines its batches."""

import functools
import math
from collections.abc import Callable, Sized
from typing import Any, TypeVar

import numpy as np

from nnops.backend import elementwise as E
from nnops.backend import portable
from nnops.backend import reductions as R
from nnops.backend.losses import check_labels, spread, zero_unweighted
from nnops.backend.measures import Measure, declare
from nnops.backend.shapes import (
    arange,
    broadcast_to,
    concatenate,
    flatten,
    lookup,
    one_hot,
    shape,
    take_along_axis,
)
from nnops.backend.sorting import argsort
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float, cast, matmul
from nnops.graph.spec import INT64, compatible
from nnops.validate import one_of, positive

__all__ = [
    "binary_accuracy",
    "categorical_accuracy",
    "confusion_matrix",
    "precision",
    "recall",
    "f1",
    "auc",
    "mean_absolute_error",
]

_AVERAGES = ("binary", "macro", "micro", "weighted")

# The formulas below take a batch's tensors, and the arrays that a whole pass adds up to.
Values = TypeVar("Values", Tensor, np.ndarray)


def _classes(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    labels, predicted = as_tensor(y_true), as_tensor(y_pred)
    is_float = predicted.dtype.kind == "f"
    if predicted.ndim > 1 and predicted.shape[-1] == 1:
        if is_float:
            raise ShapeError(
                f"predictions need a score for each class, got shape {predicted.shape}; for one "
                "score a row, use binary_accuracy or give `scores > threshold`"
            )
        predicted = predicted[..., 0]
    elif predicted.ndim > 1 and (is_float or predicted.ndim > labels.ndim):
        predicted = R.argmax(predicted, axis=-1)
    elif is_float:  # class numbers, or probabilities of class 1
        predicted = E.round(predicted)
    if labels.ndim == predicted.ndim + 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else R.argmax(labels, axis=-1)
    if not compatible(labels.shape, predicted.shape):
        shapes = f"{as_tensor(y_true).shape} and {as_tensor(y_pred).shape}"
        raise ShapeError(f"labels and predictions must cover the same rows, got shapes {shapes}")
    return cast(labels, INT64), cast(predicted, INT64)


def _share(part: Values, whole: Values) -> Values:
    """The share of nothing is 0."""
    return part / (whole + (whole == 0))


def _accuracy(is_right: Tensor, weights: Any, name: str) -> Tensor:
    if weights is None:
        totals = R.sum(is_right), as_tensor(math.prod(shape(is_right)))
        return declare(E.identity(R.mean(is_right), name), Measure("max", totals))
    weights = spread(as_float(weights), is_right, name)
    part, whole = R.sum(E.where(is_right, weights, 0)), R.sum(weights)
    value = E.identity(_share(part, whole), name)
    return declare(value, Measure("max", (part, whole), _share))


def categorical_accuracy(
    y_true: Any, y_pred: Any, name: str | None = None, *, weights: Any = None
) -> Tensor:
    """The share of rows whose highest score is on the true class.

    Args:
        y_true: Class numbers `[...]`, or one-hot rows `[..., classes]`.
        y_pred: Float scores `[..., classes]`, or class numbers `[...]`.
    """
    return _accuracy(E.equal(*_classes(y_true, y_pred)), weights, name or "categorical_accuracy")


def binary_accuracy(
    y_true: Any,
    y_pred: Any,
    threshold: float = 0.5,
    name: str | None = None,
    *,
    weights: Any = None,
) -> Tensor:
    """The share of elements where `y_pred > threshold` is the label, 0 or 1. Shapes are equal."""
    labels, scores = as_tensor(y_true), as_tensor(y_pred)
    check_labels("binary_accuracy", labels, scores.shape)
    return _accuracy(E.equal(labels > 0.5, scores > threshold), weights, name or "binary_accuracy")


def _checked_classes(classes: Tensor, count: int, weights: Any, name: str) -> Tensor:
    """A number that is no class is an error, unless its weight is 0."""
    return lookup(arange(count), zero_unweighted(classes, weights, name))


def confusion_matrix(
    y_true: Any, y_pred: Any, labels: Any, name: str | None = None, *, weights: Any = None
) -> Tensor:
    """int64 counts `[true class, predicted class]`, from inputs as for `categorical_accuracy`.

    Args:
        labels: The number of classes, or their names. A class outside them is an error, unless its
            weight is 0.
        weights: With these the matrix holds their sums, which are floats if they are.
    """
    count = positive(len(labels) if isinstance(labels, Sized) else labels, "the number of labels")
    name, pair, dtype = name or "confusion_matrix", _classes(y_true, y_pred), INT64
    truth, predicted = (
        one_hot(flatten(_checked_classes(classes, count, weights, name)), count) for classes in pair
    )
    if weights is not None:
        weights = flatten(spread(weights, pair[0], name))
        truth = truth * weights[:, None]
        dtype = weights.dtype if weights.dtype.kind == "f" else INT64
    return E.identity(cast(matmul(truth.T, predicted), dtype), name)


def mean_absolute_error(
    y_true: Any, y_pred: Any, name: str | None = None, *, weights: Any = None
) -> Tensor:
    """The mean of `abs(y_pred - y_true)`, for two tensors of one shape."""
    name, targets, predicted = name or "mean_absolute_error", as_float(y_true), as_float(y_pred)
    check_labels(name, targets, predicted.shape, "targets")
    errors = zero_unweighted(abs(predicted - targets), weights, name)
    if weights is None:
        totals = R.sum(errors), as_tensor(math.prod(shape(errors)))
    else:
        weights = spread(as_float(weights), errors, name)
        totals = R.sum(errors * weights), R.sum(weights)
    return declare(E.identity(_share(*totals), name), Measure("min", totals, _share))


# Metrics of each class against the rest. They work on tables `[rows, classes]`.


def _table(x: Tensor, columns: int | None) -> Tensor:
    return x.reshape(-1, columns or 1)


def _weight_table(weights: Any, labels: Tensor, columns: int | None, name: str) -> Tensor:
    """Without `weights`, rows are counted in integers."""
    return _table(spread(1 if weights is None else weights, labels, name), columns)


def _scores_each_class(labels: Tensor, scores: Tensor) -> bool:
    """Whether `labels` are class numbers `[...]` or `[..., 1]`, for scores `[..., classes]`."""
    is_column = labels.ndim == scores.ndim and labels.shape[-1:] == (1,)
    return scores.ndim > 1 and scores.shape[-1] != 1 and (is_column or labels.ndim < scores.ndim)


def _class_count(scores: Tensor, name: str) -> int:
    if scores.shape[-1] is None:
        raise ShapeError(f"{name} needs the number of classes, got scores of shape {scores.shape}")
    return scores.shape[-1]


def _decisions(labels: Tensor, scores: Tensor, weights: Any, name: str) -> Tensor:
    """`labels` as booleans in the shape of `scores`, each of which is a decision of its own."""
    if labels.ndim == scores.ndim - 1 and scores.shape[-1] == 1:
        labels = labels[..., None]
    check_labels(name, labels, scores.shape)
    return _checked_classes(cast(E.round(as_float(labels)), INT64), 2, weights, name) > 0


def _average(given: str | None, classes: int | None, choices: tuple[str, ...], name: str) -> str:
    """`classes` is `None` where each score is a decision of its own."""
    if given is None:
        return "macro" if classes and classes > 2 else "binary"
    if one_of(given, choices, "average", match_case=True) == "binary" and (classes or 2) > 2:
        raise ArgumentError(f'{name} of {classes} classes needs an average such as "macro"')
    return given


# From the rows that were rightly predicted, those that were predicted, and those that are there.
_FORMULAS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "precision": lambda right, predicted, actual: _share(right, predicted),
    "recall": lambda right, predicted, actual: _share(right, actual),
    "f1": lambda right, predicted, actual: _share(2 * right, predicted + actual),
}


def _class_metric(
    kind: str,
    y_true: Any,
    y_pred: Any,
    threshold: float,
    name: str | None,
    average: str | None,
    classes: int | None,
    weights: Any,
) -> Tensor:
    name, formula = name or kind, _FORMULAS[kind]
    labels, scores = as_tensor(y_true), as_tensor(y_pred)
    if classes is None and _scores_each_class(labels, scores):
        classes = _class_count(scores, name)
    how = _average(average, classes and positive(classes, "classes"), _AVERAGES, name)
    if classes is None:
        columns = None if how == "binary" or scores.ndim < 2 else _class_count(scores, name)
        if scores.dtype.kind == "i":
            scores = _checked_classes(scores, 2, weights, name)
        pair = [_decisions(labels, scores, weights, name), scores > threshold]
        truth, predicted = (_table(x, columns) for x in pair)
        weighted = _weight_table(weights, pair[0], columns, name)
        if how != "binary" and truth.shape[1] == 1:  # The average is over both classes.
            truth, predicted = (concatenate([~x, x], 1) for x in (truth, predicted))
    else:
        pair = [_checked_classes(x, classes, weights, name) for x in _classes(labels, scores)]
        truth, predicted = (E.equal(_table(x, 1), arange(classes)) for x in pair)
        weighted = _weight_table(weights, pair[0], 1, name)
    totals = tuple(R.sum(weighted * x, 0) for x in (truth & predicted, predicted, truth))

    def combined(right: Values, predicted: Values, actual: Values) -> Values:
        if how == "micro":
            return formula(right.sum(), predicted.sum(), actual.sum())
        each = formula(right, predicted, actual)
        if how == "binary":
            return each[-1]
        # A class that is neither there nor predicted does not count; a label's column does.
        is_counted = predicted + actual > (0 if classes or not columns or columns == 1 else -1)
        counts = actual if how == "weighted" else is_counted
        return _share((each * counts).sum(), counts.sum())

    return declare(E.identity(combined(*totals), name), Measure("max", totals, combined))


def precision(
    y_true: Any,
    y_pred: Any,
    threshold: float = 0.5,
    name: str | None = None,
    *,
    average: str | None = None,
    classes: int | None = None,
    weights: Any = None,
) -> Tensor:
    """The share of a class's predictions that are right.

    Args:
        y_true: Labels of 0 or 1 in the shape of `y_pred`, each a decision of its own. Or else class
            numbers `[...]`.
        y_pred: A score for each label. For class numbers, scores `[..., classes]` or, given
            `classes`, predicted class numbers.
        threshold: For labels of 0 or 1, a score above it predicts 1.
        average: `"binary"`, `"macro"`, `"micro"` or `"weighted"`, as in scikit-learn. `None` is
            `"macro"` for class numbers of more than two classes, and else `"binary"`.
        classes: The number of classes, where `y_pred` does not show it.
    """
    return _class_metric("precision", y_true, y_pred, threshold, name, average, classes, weights)


def recall(
    y_true: Any,
    y_pred: Any,
    threshold: float = 0.5,
    name: str | None = None,
    *,
    average: str | None = None,
    classes: int | None = None,
    weights: Any = None,
) -> Tensor:
    """The share of a class's rows that are found. The arguments are those of `precision`."""
    return _class_metric("recall", y_true, y_pred, threshold, name, average, classes, weights)


def f1(
    y_true: Any,
    y_pred: Any,
    threshold: float = 0.5,
    name: str | None = None,
    *,
    average: str | None = None,
    classes: int | None = None,
    weights: Any = None,
) -> Tensor:
    """The harmonic mean of precision and recall. The arguments are those of `precision`."""
    return _class_metric("f1", y_true, y_pred, threshold, name, average, classes, weights)


def auc(
    y_true: Any,
    y_pred: Any,
    name: str | None = None,
    *,
    average: str | None = None,
    weights: Any = None,
) -> Tensor:
    """The exact area under the ROC curve, or NaN if one class is absent.

    Over a pass it ranks all the rows together, so the loop keeps all their scores.

    Args:
        y_true: Labels of 0 or 1 in the shape of `y_pred`, or class numbers `[...]`.
        y_pred: A score for each label, or scores `[..., classes]`.
        average: `"binary"`, or `"macro"` for the mean of each column's own area against the rest.
            `None` is `"macro"` for class numbers of more than two classes, and else `"binary"`.
    """
    name, labels, scores = name or "auc", as_tensor(y_true), as_float(y_pred)
    classes = _class_count(scores, name) if _scores_each_class(labels, scores) else None
    how = _average(average, classes, ("binary", "macro"), name)
    columns = _class_count(scores, name) if how == "macro" and scores.ndim > 1 else None
    if classes is None:
        labels = _decisions(labels, scores, weights, name)
        truth, weighted = _table(labels, columns), _weight_table(weights, labels, columns, name)
    else:
        labels = _checked_classes(_classes(labels, scores)[0], classes, weights, name)
        truth = E.equal(_table(labels, 1), arange(classes) if columns else 1)
        weighted = _weight_table(weights, labels, 1, name)
        scores = scores if columns else scores[..., 1] - scores[..., 0]
    totals = _table(scores, columns), as_float(weighted * truth), as_float(weighted * ~truth)
    area = _area(_in_graph, *totals)
    over_rows = functools.partial(_area, _in_numpy)
    return declare(E.identity(area, name), Measure("max", totals, over_rows, joins_rows=True))


def _area(pairs_in_order: Callable[..., Any], scores: Any, ones: Any, zeros: Any) -> Any:
    """A tie counts for half: it is in neither order."""
    lead = pairs_in_order(scores, zeros, ones) - pairs_in_order(scores, ones, zeros)
    return (0.5 + 0.5 * lead / (ones.sum(0) * zeros.sum(0))).mean()


def _in_graph(scores: Tensor, lower: Tensor, higher: Tensor) -> Tensor:
    """For each column, the weight of the pairs in which the `lower` row does score lower."""
    # Each row comes twice, and among equal scores the sort keeps the `higher` copies first.
    order, none = argsort(concatenate([scores, scores]), 0), broadcast_to(0.0, shape(scores))
    below = R.cumsum(take_along_axis(concatenate([none, lower]), order, 0), 0)
    return R.sum(take_along_axis(concatenate([higher, none]), order, 0) * below, 0)


def _in_numpy(scores: np.ndarray, lower: np.ndarray, higher: np.ndarray) -> np.ndarray:
    found = []
    for column, low, high in zip(scores.T, lower.T, higher.T, strict=True):
        order = column.argsort(kind="stable")
        below = np.concatenate([[0], low[order].cumsum(dtype=np.float64)])
        found.append(portable.total(below[column[order].searchsorted(column)] * high))
    return np.array(found)
