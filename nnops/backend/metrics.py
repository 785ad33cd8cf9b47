"""Metrics of one batch. Labels may be class numbers or one-hot; predictions scores or classes."""

import math
from collections.abc import Sized
from typing import Any

from nnops.backend import elementwise as E
from nnops.backend import reductions as R
from nnops.backend.losses import spread
from nnops.backend.measures import Measure, declare
from nnops.backend.shapes import arange, flatten, lookup, one_hot, shape
from nnops.errors import ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float, cast, matmul
from nnops.graph.spec import INT64, compatible
from nnops.validate import positive

__all__ = ["binary_accuracy", "categorical_accuracy", "confusion_matrix"]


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


def _share(part: float, whole: float) -> float:
    return part / (whole or 1)


def _accuracy(is_right: Tensor, weights: Any, name: str) -> Tensor:
    if weights is None:
        totals = R.sum(is_right), as_tensor(math.prod(shape(is_right)))
        return declare(E.identity(R.mean(is_right), name), Measure("max", totals))
    weights = spread(as_float(weights), is_right, name)
    part, whole = R.sum(E.where(is_right, weights, 0)), R.sum(weights)
    value = E.identity(part / E.where(E.equal(whole, 0), 1, whole), name)
    return declare(value, Measure("max", (part, whole), _share))


def categorical_accuracy(
    y_true: Any, y_pred: Any, name: str | None = None, *, weights: Any = None
) -> Tensor:
    """The share of rows, or of their `weights`, whose highest score is on the true class."""
    return _accuracy(E.equal(*_classes(y_true, y_pred)), weights, name or "categorical_accuracy")


def binary_accuracy(
    y_true: Any,
    y_pred: Any,
    threshold: float = 0.5,
    name: str | None = None,
    *,
    weights: Any = None,
) -> Tensor:
    """The share of elements, or of their `weights`, where `y_pred > threshold` is the label."""
    labels, scores = as_tensor(y_true), as_tensor(y_pred)
    if not compatible(labels.shape, scores.shape):
        raise ShapeError(
            f"binary_accuracy expects labels of shape {scores.shape}, got {labels.shape}"
        )
    return _accuracy(E.equal(labels > 0.5, scores > threshold), weights, name or "binary_accuracy")


def confusion_matrix(y_true: Any, y_pred: Any, labels: Any, name: str | None = None) -> Tensor:
    """int64 counts `[true class, predicted class]`. `labels` is the class count, or their names."""
    count = positive(len(labels) if isinstance(labels, Sized) else labels, "the number of labels")
    known = (lookup(arange(count), flatten(classes)) for classes in _classes(y_true, y_pred))
    truth, predicted = (one_hot(classes, count) for classes in known)
    return E.identity(cast(matmul(truth.T, predicted), INT64), name or "confusion_matrix")
