"""From `train`'s objectives, metrics and weights to tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nnops import backend as K
from nnops.backend.losses import zero_unweighted
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.training.targets import (
    as_scalar,
    base_of,
    call,
    class_count,
    class_numbers,
    holds_classes,
)
from nnops.validate import is_integer

Pair = tuple[Tensor, Tensor]  # the targets and the predictions for them

_OF_CLASSES = (
    K.metrics.categorical_accuracy,
    K.losses.softmax_cross_entropy,
    K.losses.sparse_softmax_cross_entropy,
)
_OF_EACH_CLASS = (K.metrics.precision, K.metrics.recall, K.metrics.f1, K.metrics.auc)
_OF_ELEMENTS = (K.metrics.binary_accuracy, K.losses.sigmoid_cross_entropy, K.losses.log_loss)


def _takes_weights(function: Callable[..., Any]) -> bool:
    try:
        return "weights" in inspect.signature(function).parameters
    except ValueError:
        return False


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


def for_classes(metric: Any) -> Any:
    """`metric`, for a model with a softmax. Some would read one-hot labels as separate ones."""
    if not any(base_of(metric) is other for other in _OF_EACH_CLASS):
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
    if function is K.metrics.confusion_matrix:
        if (classes := class_count(y_pred)) is None:
            raise ShapeError(
                f"confusion_matrix needs the number of classes, but y_pred is {y_pred!r}"
            )
        return confusion_matrix(y_true, y_pred, classes, samples)
    base, given = base_of(function), getattr(function, "keywords", {})
    if samples is None or base not in (*_OF_CLASSES, *_OF_ELEMENTS) or "weights" in given:
        return call(function, y_true, y_pred)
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
    if (classes := class_count(y_pred)) not in (None, labels):
        raise ShapeError(f"there are {labels} labels, but y_pred scores {classes} classes")
    counted = None
    if y_pred.ndim < 2 or y_pred.shape[-1] == 1:
        while y_pred.primitive == "identity":
            y_pred = y_pred.inputs[0]
        is_second = y_pred > (0.5 if y_pred.primitive == "sigmoid" else 0.0)
        y_true, y_pred = (K.cast(K.flatten(t), "int64") for t in (y_true, is_second))
        if samples is not None:
            samples = K.flatten(zero_unweighted(K.ones(K.shape(is_second)), samples))
            counted = _is_counted((y_true < 0) | (y_true > 1), samples)
    elif samples is not None:
        counted = _is_counted(_is_no_class(y_true, y_pred), samples)
        y_true, y_pred = class_numbers(y_true, y_pred), K.argmax(y_pred, axis=-1)
    return K.metrics.confusion_matrix(y_true, y_pred, labels, weights=counted)
