"""Losses, each a scalar: the weighted sum, divided by the number of non-zero weights."""

import math
from typing import Any

from nnops.backend import elementwise as E
from nnops.backend import reductions as R
from nnops.backend.ctc import negative_log_likelihoods
from nnops.backend.measures import Measure, declare
from nnops.backend.misuse import check_logits
from nnops.backend.shapes import arange, broadcast_to, lookup, shape, take_along_axis
from nnops.errors import DTypeError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float, cast
from nnops.graph.spec import Dims, compatible

__all__ = [
    "softmax_cross_entropy",
    "sparse_softmax_cross_entropy",
    "sigmoid_cross_entropy",
    "mean_squared_error",
    "absolute_difference",
    "huber_loss",
    "log_loss",
    "ctc",
    "compute_weighted_loss",
]

_SLACK = 0.02  # in a target's range and sum, since soft labels are often stored rounded


def check_labels(name: str, labels: Tensor, expected: Dims, what: str = "labels") -> None:
    """Refuse labels that would broadcast."""
    if not compatible(labels.shape, expected):
        raise ShapeError(f"{name} expects {what} of shape {expected}, got {labels.shape}")


def _pair(loss: str, labels: Any, predictions: Any) -> tuple[Tensor, Tensor]:
    predictions = as_float(predictions)
    labels = cast(labels, predictions.dtype)
    check_labels(loss, labels, predictions.shape)
    return labels, predictions


def _is_uniform(weights: Any) -> bool:
    return weights is None or (isinstance(weights, int | float) and weights != 0)


def spread(weights: Any, losses: Tensor, name: str) -> Tensor:
    """A weight for each of `losses`."""
    weights = as_tensor(weights)
    if weights.ndim == losses.ndim + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.ndim > losses.ndim:
        raise ShapeError(f"{name} has losses of shape {losses.shape}, and weights {weights.shape}")
    return broadcast_to(weights[(..., *[None] * (losses.ndim - weights.ndim))], shape(losses))


def zero_unweighted(values: Tensor, weights: Any, name: str = "loss") -> Tensor:
    """`values`, with a zero wherever the weight is 0."""
    if _is_uniform(weights):
        return values
    is_ignored = E.equal(spread(weights, values, name), 0)
    return E.where(is_ignored, as_tensor(0, values.dtype), values)


def any_weighted(flags: Tensor, weights: Any, name: str = "loss") -> Tensor:
    """Whether any of `flags` is true where the weight is not 0."""
    return R.sum(zero_unweighted(flags, weights, name)) > 0


def _mean(losses: Tensor, weights: Any, name: str, measure: Measure) -> Tensor:
    if _is_uniform(weights):
        count = as_tensor(math.prod(shape(losses)))
        total = R.sum(losses if weights in (None, 1) else losses * weights)
    else:
        weights = spread(cast(weights, losses.dtype), losses, name)
        count, total = R.sum(E.not_equal(weights, 0)), R.sum(losses * weights)
    value = E.identity(total / E.maximum(count, 1), name)
    return declare(value, measure._replace(totals=(total, count)))


def _loss(
    name: str, losses: Tensor, weights: Any, predictions: Tensor, bad_targets: Tensor | None = None
) -> Tensor:
    is_bad = None if bad_targets is None else any_weighted(bad_targets, weights, name)
    return _mean(losses, weights, name, Measure("min", predictions=predictions, bad_targets=is_bad))


def _is_no_probability(labels: Tensor) -> Tensor:
    return (labels < -_SLACK) | (labels > 1 + _SLACK)


def compute_weighted_loss(losses: Any, weights: Any = 1.0, name: str = "loss") -> Tensor:
    """Reduce your own per-element `losses`, of any shape, to a scalar as the built-in ones do."""
    return _mean(as_float(losses), weights, name, Measure())  # masked metrics use it too


def softmax_cross_entropy(
    onehot_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: float = 0.0
) -> Tensor:
    """`-sum(labels * log_softmax(logits))` over the last axis.

    Args:
        onehot_labels: A probability distribution for each row, in the shape of `logits`. It gets no
            gradient.
        logits: `[..., classes]`.
        weights: For the losses `[...]`.
        label_smoothing: The share of each label that is spread evenly over all classes.
    """
    name = "softmax_cross_entropy"
    labels, logits = _pair(name, onehot_labels, logits)
    check_logits(name, logits)
    is_bad = (abs(R.sum(labels, axis=-1) - 1) > _SLACK) | (R.min(labels, axis=-1) < -_SLACK)
    if label_smoothing:
        classes = cast(shape(labels)[-1], labels.dtype)
        labels = labels * (1 - label_smoothing) + label_smoothing / classes
    # A class that is masked with a logit of -inf must add nothing, not NaN.
    terms = E.stop_gradient(labels) * E.where(E.equal(labels, 0), 0, R.log_softmax(logits))
    return _loss(name, -R.sum(terms, axis=-1), weights, logits, is_bad)


def sparse_softmax_cross_entropy(labels: Any, logits: Any, weights: Any = 1.0) -> Tensor:
    """`-log_softmax(logits)[label]`, for integer labels `[...]` and logits `[..., classes]`.

    A label whose weight is 0 may be any integer, such as -100.
    """
    name, labels, logits = "sparse_softmax_cross_entropy", as_tensor(labels), as_float(logits)
    if labels.ndim == logits.ndim and labels.shape[-1] == 1:
        labels = labels[..., 0]
    if labels.dtype.kind not in "iu":
        raise DTypeError(f"{name} expects integer labels, got {labels.dtype}")
    check_labels(name, labels, logits.shape[:-1])
    check_logits(name, logits)
    classes = lookup(arange(shape(logits)[-1]), zero_unweighted(labels, weights, name))
    losses = -take_along_axis(R.log_softmax(logits), classes[..., None])[..., 0]
    # Class 0 stands in for the ignored labels, and its logit may be -inf.
    return _loss(name, zero_unweighted(losses, weights, name), weights, logits)


def sigmoid_cross_entropy(
    multi_class_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of each label, from 0 to 1, with `sigmoid(logit)`. Shapes are equal.

    `label_smoothing` is the share of each label that is replaced by 0.5.
    """
    name = "sigmoid_cross_entropy"
    labels, logits = _pair(name, multi_class_labels, logits)
    check_logits(name, logits)
    is_bad = _is_no_probability(labels)
    if label_smoothing:
        labels = labels * (1 - label_smoothing) + label_smoothing / 2
    positive = logits > 0
    linear = E.where(positive, logits, 0) - logits * labels
    losses = linear + E.log1p(E.exp(E.where(positive, -logits, logits)))
    return _loss(name, losses, weights, logits, is_bad)


def mean_squared_error(labels: Any, predictions: Any, weights: Any = 1.0) -> Tensor:
    """`(predictions - labels) ** 2`, for two tensors of one shape."""
    labels, predictions = _pair("mean_squared_error", labels, predictions)
    return _loss("mean_squared_error", E.square(predictions - labels), weights, predictions)


def absolute_difference(labels: Any, predictions: Any, weights: Any = 1.0) -> Tensor:
    """`abs(predictions - labels)`, for two tensors of one shape."""
    labels, predictions = _pair("absolute_difference", labels, predictions)
    return _loss("absolute_difference", abs(predictions - labels), weights, predictions)


def huber_loss(labels: Any, predictions: Any, weights: Any = 1.0, delta: float = 1.0) -> Tensor:
    """`e**2 / 2` for an error `e` up to `delta`, and linear beyond it. Shapes are equal."""
    labels, predictions = _pair("huber_loss", labels, predictions)
    error = predictions - labels
    size = abs(error)
    inner = E.minimum(size, delta)
    # In one formula, a small error's gradient would be `(e - delta) + delta`, and lose its digits.
    linear = 0.5 * inner * inner + delta * (size - inner)
    losses = E.where(size <= delta, 0.5 * error * error, linear)
    return _loss("huber_loss", losses, weights, predictions)


def log_loss(labels: Any, predictions: Any, weights: Any = 1.0, epsilon: float = 1e-7) -> Tensor:
    """The cross-entropy of each label with a predicted probability. Shapes are equal.

    `epsilon` is added inside each logarithm.
    """
    labels, p = _pair("log_loss", labels, predictions)
    losses = -labels * E.log(p + epsilon) - (1 - labels) * E.log(1 - p + epsilon)
    return _loss("log_loss", losses, weights, p, _is_no_probability(labels))


def ctc(
    labels: Any,
    logits: Any,
    label_lengths: Any,
    logit_lengths: Any,
    blank: int = 0,
    weights: Any = 1.0,
) -> Tensor:
    """The mean over rows of `-log p(label)`, under connectionist temporal classification.

    That is PyTorch's `ctc_loss` with `reduction="none"` and then a mean. PyTorch's own `"mean"`
    also divides by each label's length.

    Anything may lie past the lengths. A step mask on the logits is not read: for padded rows, pass
    `K.sum(N.mask_of(logits), axis=1)` as their lengths.

    A label needs a step for each symbol, and one more between equal neighbours. A row with fewer
    steps is an error, and so is a label that holds the blank.

    Args:
        labels: Integers `[B, L]`.
        logits: `[B, T, classes]`, before any softmax.
        label_lengths: Integers `[B]`, or `None` for whole rows.
        logit_lengths: Integers `[B]`, or `None` for whole rows.
        blank: The blank's class. -1 is the last.
        weights: A number, or `[B]`.
    """
    check_logits("ctc", logits := as_float(logits))
    losses = negative_log_likelihoods(labels, logits, label_lengths, logit_lengths, blank)
    return _loss("ctc", zero_unweighted(losses, weights, "ctc"), weights, logits)
