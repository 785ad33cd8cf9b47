"""From `train`'s objectives, metrics and weights to tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.losses import any_weighted, zero_unweighted
from nnops.backend.measures import Measure, declare
from nnops.backend.shapes import lookup
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_array
from nnops.validate import is_integer

Pair = tuple[Tensor, Tensor]  # the targets and the predictions for them

_ONE_HOT_LOSSES = {*K.losses.__all__, "categorical_crossentropy"}
_OF_CLASSES = (
    K.metrics.categorical_accuracy,
    K.losses.softmax_cross_entropy,
    K.losses.sparse_softmax_cross_entropy,
)
_OF_EACH_CLASS = (K.metrics.precision, K.metrics.recall, K.metrics.f1, K.metrics.auc)
_OF_ELEMENTS = (K.metrics.binary_accuracy, K.losses.sigmoid_cross_entropy, K.losses.log_loss)


def holds_classes(y_true: Tensor, y_pred: Tensor) -> bool:
    """Whether the targets are class numbers, `[...]` or `[..., 1]`, for scores `[..., classes]`."""
    if y_pred.ndim < 2 or y_pred.shape[-1] == 1:
        return False
    is_column = y_true.ndim == y_pred.ndim and y_true.shape[-1] == 1
    return is_column or y_true.ndim == y_pred.ndim - 1


def class_numbers(y_true: Tensor, y_pred: Tensor) -> Tensor:
    if not holds_classes(y_true, y_pred):
        return K.argmax(y_true, axis=-1)
    return K.cast(y_true[..., 0] if y_true.ndim == y_pred.ndim else y_true, "int64")


def class_weights(
    prior_weights: Any, y_true: Tensor, y_pred: Tensor, samples: Tensor | None, what: str
) -> Tensor:
    """The weight of each row's class. Soft labels mix them. `samples` are the rows' own weights."""
    priors, classes = prior_weights, y_pred.shape[-1] if y_pred.ndim > 1 else 1
    if isinstance(priors, dict):
        priors = [priors.get(i, 1.0) for i in range(max(classes or 0, max(priors) + 1, 2))]
    priors = checked_weights(priors, what, y_pred.dtype)
    if priors.ndim != 1 or (classes is not None and len(priors) != max(classes, 2)):
        raise ShapeError(
            f"{what} needs a weight for each of {classes and max(classes, 2)} classes, "
            f"got shape {priors.shape}"
        )
    if holds_classes(y_true, y_pred):
        known = zero_unweighted(class_numbers(y_true, y_pred), samples, what)
        return lookup(K.constant(priors, priors.dtype), known)
    labels = K.cast(y_true, y_pred.dtype)
    if classes == 1:
        labels = labels[..., 0] if labels.ndim > 1 else labels
        return labels * priors[1] + (1 - labels) * priors[0]
    return K.sum(labels * priors, axis=-1)


def checked_weights(weights: Any, what: str, dtype: np.dtype) -> np.ndarray:
    array = as_array(weights, dtype, what)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ArgumentError(f"{what} must be finite and at least 0")
    return array


def multiply_weights(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Weights line up on their leading axes."""
    if a is None or b is None:
        return b if a is None else a
    a, b = sorted((a, b), key=lambda weights: weights.ndim)
    return a[(..., *[None] * (b.ndim - a.ndim))] * b


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", "").strip("<>")


def _takes_weights(function: Callable[..., Any]) -> bool:
    try:
        return "weights" in inspect.signature(function).parameters
    except ValueError:
        return False


def call(
    function: Any, y_true: Tensor, y_pred: Tensor, samples: Tensor | None = None, **options: Any
) -> Tensor:
    """Call a loss or a metric, with the labels in the form that it expects."""
    name = name_of(function)
    if function is K.metrics.confusion_matrix:
        classes = y_pred.shape[-1] if y_pred.ndim > 1 else 1
        if classes is None:
            raise ShapeError(f"{name} needs the number of classes, but y_pred is {y_pred!r}")
        return confusion_matrix(y_true, y_pred, max(classes, 2), samples)
    if name.endswith("softmax_cross_entropy") and y_pred.shape[-1:] == (1,):
        raise ShapeError(
            f"{name} of one class is always 0, and y_pred has shape {y_pred.shape}; pass "
            "objectives=[K.losses.sigmoid_cross_entropy] or [K.losses.mean_squared_error]"
        )
    takes_one_hot = name in _ONE_HOT_LOSSES and (y_true.dtype.kind != "f" or "entropy" in name)
    if function is K.losses.softmax_cross_entropy and holds_classes(y_true, y_pred):
        # This form is cheaper, and refuses a class that is out of range.
        loss = K.losses.sparse_softmax_cross_entropy(
            class_numbers(y_true, y_pred), y_pred, **options
        )
        labels = K.reshape(y_true, K.shape(class_numbers(y_true, y_pred)))
        is_fraction = any_weighted(labels > K.cast(labels, "int64"), options.get("weights"), name)
        measure = Measure(bad_targets=is_fraction if labels.dtype.kind == "f" else None)
        return declare(K.identity(loss, name), measure)
    if name.startswith("sparse_"):
        y_true = class_numbers(y_true, y_pred)
    elif takes_one_hot and holds_classes(y_true, y_pred):
        y_true = _one_hot(y_true, y_pred)
    elif y_true.ndim == y_pred.ndim - 1 and y_pred.shape[-1] == 1:
        y_true = y_true[..., None]
    result = function(y_true, y_pred, **options)
    if not isinstance(result, Tensor):
        raise DTypeError(f"{name or function!r} must return a tensor, got {type(result).__name__}")
    return result if result.name or name in ("", "lambda") else K.identity(result, name)


def _one_hot(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return K.one_hot(class_numbers(y_true, y_pred), K.shape(y_pred)[-1], y_pred.dtype)


def _targets(items: Sequence[Any], position: int, pairs: Sequence[Pair], what: str) -> list[Pair]:
    """With as many functions as outputs each gets its own; otherwise each gets them all."""
    item = items[position]
    if not callable(item):
        raise DTypeError(f"{what} are tensors or functions of (y_true, y_pred), got {item!r}")
    if not pairs:
        raise ArgumentError(f"{what} that are functions need y_true, with one for each y_pred")
    if sum(map(callable, items)) == len(pairs):
        return [pairs[sum(map(callable, items[:position]))]]
    return list(pairs)


def build_objectives(
    items: Sequence[Any], pairs: Sequence[Pair], weights: Tensor | None
) -> list[Tensor]:
    """A scalar for each objective."""
    objectives, is_weighted = [], False
    for position, item in enumerate(items):
        if isinstance(item, Tensor):
            terms = [item]
        else:
            takes = weights is not None and callable(item) and _takes_weights(item)
            options: dict[str, Any] = {"weights": weights} if takes else {}
            is_weighted |= takes
            targets = _targets(items, position, pairs, "objectives")
            terms = [call(item, *pair, **options) for pair in targets]
        is_weighted |= any(term.ndim for term in terms)
        name = terms[0].name or ("loss" if len(items) == 1 else f"objective_{position}")
        scalars = [as_scalar(term, weights) for term in terms]
        total = sum(scalars[1:], scalars[0])
        objectives.append(total if total.name == name else K.identity(total, name))
    if weights is not None and not is_weighted:
        raise ArgumentError(
            "the weights cannot be applied: no objective takes weights=, or has a value per row"
        )
    return objectives


def as_scalar(term: Tensor, weights: Tensor | None) -> Tensor:
    if not term.ndim:
        return term
    return K.losses.compute_weighted_loss(term, 1.0 if weights is None else weights)


def for_classes(metric: Any) -> Any:
    """`metric`, for a model with a softmax. Some would read one-hot labels as separate ones."""
    if not any(getattr(metric, "func", metric) is other for other in _OF_EACH_CLASS):
        return metric

    def of_class_numbers(y_true: Tensor, y_pred: Tensor) -> Tensor:
        return metric(class_numbers(y_true, y_pred), K.softmax(y_pred))

    return of_class_numbers


def build_metrics(
    items: Sequence[Any],
    pairs: Sequence[Pair],
    indexed: Sequence[Tensor],
    what: str,
    samples: Tensor | None,
) -> list[Tensor]:
    """The tensors for `items`, of which an integer stands for one of `indexed`."""
    metrics = []
    for position, item in enumerate(items):
        if is_integer(item):
            if not -len(indexed) <= item < len(indexed):
                raise ArgumentError(f"{what} has the index {item}, but there are {len(indexed)}")
            metrics.append(indexed[item])
        elif isinstance(item, Tensor):
            metrics.append(item)
        else:
            targets = _targets(items, position, pairs, what)
            metrics += [_metric(item, *pair, samples) for pair in targets]
    return metrics


def _metric(function: Any, y_true: Tensor, y_pred: Tensor, samples: Tensor | None) -> Tensor:
    """A metric is not weighted, but a built-in one passes over labels such as -100."""
    base, given = getattr(function, "func", function), getattr(function, "keywords", {})
    if samples is None or base not in (*_OF_CLASSES, *_OF_ELEMENTS) or "weights" in given:
        return call(function, y_true, y_pred, samples)
    if holds_classes(y_true, y_pred) or base in _OF_CLASSES:
        is_other = _is_no_class(y_true, y_pred)
    else:
        is_other = (y_true < 0) | (y_true > 1)
    return call(function, y_true, y_pred, weights=_is_counted(is_other, samples))


def _is_no_class(y_true: Tensor, y_pred: Tensor) -> Tensor:
    if holds_classes(y_true, y_pred):
        classes = class_numbers(y_true, y_pred)
        return (classes < 0) | (classes >= K.shape(y_pred)[-1])
    # Such a label is fed to a one-hot placeholder as a row of zeros.
    return y_true < 0 if y_true.ndim < 2 else K.sum(K.not_equal(y_true, 0), axis=-1) < 1


def _is_counted(is_other: Tensor, samples: Tensor) -> Tensor:
    """False for a label that is no class and has the weight 0."""
    if samples.ndim > is_other.ndim:  # a weight for each class
        samples = K.sum(samples, axis=tuple(range(is_other.ndim, samples.ndim)))
    return ~is_other | zero_unweighted(is_other, samples, "a metric")


def confusion_matrix(y_true: Tensor, y_pred: Tensor, labels: int, samples: Tensor | None) -> Tensor:
    """One score a row stands for two classes: it is a logit, or the sigmoid of one.

    A row whose weight in `samples` is 0 is left out if its label is no class.
    """
    classes = y_pred.shape[-1] if y_pred.ndim > 1 else 1
    if classes is not None and labels != max(classes, 2):
        raise ShapeError(f"there are {labels} labels, but y_pred scores {max(classes, 2)} classes")
    if classes == 1:
        while y_pred.primitive == "identity":
            y_pred = y_pred.inputs[0]
        is_second = y_pred > (0.5 if y_pred.primitive == "sigmoid" else 0.0)
        y_true, y_pred = (K.cast(K.flatten(t), "int64") for t in (y_true, is_second))
        if samples is not None:
            samples = K.flatten(zero_unweighted(K.ones(K.shape(is_second)), samples))
    elif samples is not None:
        samples = _is_counted(_is_no_class(y_true, y_pred), samples)
        y_true, y_pred = (
            K.where(samples, class_numbers(y_true, y_pred), -1),
            K.argmax(y_pred, axis=-1),
        )
    if samples is None:
        return K.metrics.confusion_matrix(y_true, y_pred, labels)
    is_class = (y_true >= 0) & (y_true < labels)
    known = K.where(is_class, y_true, zero_unweighted(y_true, samples, "confusion_matrix"))
    # Those rows stand at [0, 0], and are taken out there.
    matrix = K.metrics.confusion_matrix(known, K.where(is_class, y_pred, 0), labels)
    corner = np.eye(1, labels**2, dtype=np.int64).reshape(labels, labels)
    return K.identity(matrix - K.sum(~is_class) * corner, "confusion_matrix")
