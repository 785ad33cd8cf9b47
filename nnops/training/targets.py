"""How a loss or a metric meets its targets and their weights, for `fit` and `train` alike."""

from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.losses import any_weighted, zero_unweighted
from nnops.backend.measures import Measure, declare
from nnops.backend.shapes import lookup
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_array

_ONE_HOT_LOSSES = {*K.losses.__all__, "categorical_crossentropy"}


def holds_classes(y_true: Tensor, y_pred: Tensor) -> bool:
    """Whether the targets are class numbers, `[...]` or `[..., 1]`, for scores `[..., classes]`."""
    if y_pred.ndim < 2 or y_pred.shape[-1] == 1:
        return False
    is_column = y_true.ndim == y_pred.ndim and y_true.shape[-1] == 1
    return is_column or y_true.ndim == y_pred.ndim - 1


def class_count(y_pred: Tensor) -> int | None:
    """The classes that `y_pred` scores, if that is known. One score a row stands for two."""
    count = y_pred.shape[-1] if y_pred.ndim > 1 else 1
    return None if count is None else max(count, 2)


def class_numbers(y_true: Tensor, y_pred: Tensor) -> Tensor:
    if not holds_classes(y_true, y_pred):
        return K.argmax(y_true, axis=-1)
    return K.cast(y_true[..., 0] if y_true.ndim == y_pred.ndim else y_true, "int64")


def class_weights(
    prior_weights: Any, y_true: Tensor, y_pred: Tensor, samples: Tensor | None, what: str
) -> Tensor:
    """The weight of each row's class. Soft labels mix them. `samples` are the rows' own weights."""
    priors, classes = prior_weights, class_count(y_pred)
    if isinstance(priors, dict):
        priors = [priors.get(i, 1.0) for i in range(max(classes or 2, max(priors) + 1))]
    priors = checked_weights(priors, what, y_pred.dtype)
    if priors.ndim != 1 or classes not in (None, len(priors)):
        raise ShapeError(
            f"{what} needs a weight for each of {classes} classes, got shape {priors.shape}"
        )
    if holds_classes(y_true, y_pred):
        known = zero_unweighted(class_numbers(y_true, y_pred), samples, what)
        return lookup(K.constant(priors, priors.dtype), known)
    labels = K.cast(y_true, y_pred.dtype)
    if y_pred.ndim < 2 or y_pred.shape[-1] == 1:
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


def base_of(function: Any) -> Any:
    """The function behind a `functools.partial`."""
    return getattr(function, "func", function)


def name_of(function: Any) -> str:
    return getattr(base_of(function), "__name__", "").strip("<>")


def call(function: Any, y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
    """Call a loss or a metric, with the labels in the form that it expects."""
    name = name_of(function)
    if name.endswith("softmax_cross_entropy") and y_pred.shape[-1:] == (1,):
        raise ShapeError(
            f"{name} of one class is always 0, and y_pred has shape {y_pred.shape}; pass "
            "objectives=[K.losses.sigmoid_cross_entropy] or [K.losses.mean_squared_error]"
        )
    takes_one_hot = name in _ONE_HOT_LOSSES and (y_true.dtype.kind != "f" or "entropy" in name)
    if function is K.losses.softmax_cross_entropy and holds_classes(y_true, y_pred):
        # This form is cheaper, and refuses a class that is out of range.
        classes = class_numbers(y_true, y_pred)
        loss = K.losses.sparse_softmax_cross_entropy(classes, y_pred, **options)
        labels = K.reshape(y_true, K.shape(classes))
        is_fraction = any_weighted(labels > K.cast(labels, "int64"), options.get("weights"), name)
        measure = Measure(bad_targets=is_fraction if labels.dtype.kind == "f" else None)
        return declare(K.identity(loss, name), measure)
    if name.startswith("sparse_"):
        y_true = class_numbers(y_true, y_pred)
    elif takes_one_hot and holds_classes(y_true, y_pred):
        y_true = K.one_hot(class_numbers(y_true, y_pred), K.shape(y_pred)[-1], y_pred.dtype)
    elif y_true.ndim == y_pred.ndim - 1 and y_pred.shape[-1] == 1:
        y_true = y_true[..., None]
    result = function(y_true, y_pred, **options)
    if not isinstance(result, Tensor):
        raise DTypeError(f"{name or function!r} must return a tensor, got {type(result).__name__}")
    return result if result.name or name in ("", "lambda") else K.identity(result, name)


def as_scalar(term: Tensor, weights: Tensor | None) -> Tensor:
    if not term.ndim:
        return term
    return K.losses.compute_weighted_loss(term, 1.0 if weights is None else weights)
