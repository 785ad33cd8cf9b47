"""`fit`'s losses and metrics: their names, and how each meets an output and its targets."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.losses import zero_unweighted
from nnops.backend.measures import Measure, declare, quotient, totals_of
from nnops.backend.misuse import zeroes_padding
from nnops.errors import ArgumentError, OutOfRangeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import compatible
from nnops.ops import CRF
from nnops.training import targets
from nnops.training.targets import base_of, holds_classes

Criterion = str | Callable[..., Any]


def _cross_entropy(y_true: Tensor, y_pred: Tensor, weights: Any = 1.0) -> Tensor:
    """Over the classes on the last axis. One score a row is the logit of the second of two."""
    if not _has_classes(y_pred):
        return _binary_cross_entropy(y_true, y_pred, weights)
    logits = _before("softmax", y_pred)
    return targets.call(K.losses.softmax_cross_entropy, y_true, logits, weights=weights)


def _binary_cross_entropy(y_true: Tensor, y_pred: Tensor, weights: Any = 1.0) -> Tensor:
    return K.losses.sigmoid_cross_entropy(y_true, _before("sigmoid", y_pred), weights)


def _ctc(y_true: Tensor, y_pred: Tensor, step_mask: Tensor | None = None) -> Tensor:
    """Class 0 is the blank, and so also pads the labels."""
    is_real = K.ones(K.shape(y_pred)[:2], "bool") if step_mask is None else step_mask
    logits = _before("softmax", y_pred)
    return K.losses.ctc(y_true, logits, K.sum(y_true > 0, axis=1), K.sum(is_real, axis=1))


def _crf_and_scores(y_pred: Tensor, given: CRF | None) -> tuple[CRF, Tensor]:
    """The CRF that the model ends in, and its input; or else the `given` one, and the output."""
    for node in _aliases(y_pred):
        if node.origin and isinstance(crf := node.origin.call.op, CRF):
            return crf, node.origin.call.arguments[0][0]
    if given is None:
        raise ArgumentError(
            'loss="crf" needs a model that ends in N.CRF; add one, or pass loss=crf.loss'
        )
    return given, y_pred


def _crf(
    y_true: Tensor, y_pred: Tensor, step_mask: Tensor | None = None, crf: CRF | None = None
) -> Tensor:
    crf, scores = _crf_and_scores(y_pred, crf)
    loss = crf.loss(scores, y_true, step_mask)
    return sum(crf.losses, loss) if scores is y_pred else loss  # The model lacks its penalty then.


def _rmse(y_true: Tensor, y_pred: Tensor, weights: Any = 1.0) -> Tensor:
    mean = K.losses.mean_squared_error(y_true, y_pred, weights)
    return declare(K.sqrt(mean), Measure("min", totals_of(mean), _root_of_mean))


def _root_of_mean(total: float, count: float) -> float:
    return math.sqrt(quotient(total, count))


def _accuracy(y_true: Tensor, y_pred: Tensor, weights: Any = None) -> Tensor:
    is_binary = y_pred.dtype.kind == "f" and not holds_classes(y_true, y_pred)
    metric = K.metrics.binary_accuracy if is_binary else K.metrics.categorical_accuracy
    return metric(y_true, y_pred, weights=weights)


def _confusion_matrix(y_true: Tensor, y_pred: Tensor, weights: Any = None) -> Tensor:
    if holds_classes(y_true, y_pred):
        return K.metrics.confusion_matrix(y_true, y_pred, y_pred.shape[-1], weights=weights)
    truth, predicted = (K.cast(x > 0.5, "int64") for x in (y_true, y_pred))
    return K.metrics.confusion_matrix(truth, predicted, 2, weights=weights)


_TAKE_OTHER_ARGUMENTS = ("compute_weighted_loss", "ctc")
LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": K.losses.mean_squared_error,
    "mae": K.losses.absolute_difference,
    "huber": K.losses.huber_loss,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "ctc": _ctc,
    "crf": _crf,
    **{k: getattr(K.losses, k) for k in K.losses.__all__ if k not in _TAKE_OTHER_ARGUMENTS},
}
METRICS = {
    "accuracy": _accuracy,
    **{name: getattr(K.metrics, name) for name in K.metrics.__all__},
    "confusion_matrix": _confusion_matrix,
    "rmse": _rmse,
    **LOSSES,
    "mae": K.metrics.mean_absolute_error,
}

# These take the place of library functions whose other arguments follow from the output.
_STAND_INS = ((K.metrics.confusion_matrix, _confusion_matrix), (K.losses.ctc, _ctc))
_OVER_CLASSES = (K.losses.softmax_cross_entropy, K.losses.sparse_softmax_cross_entropy)
_OVER_LABELS = (_binary_cross_entropy, K.losses.sigmoid_cross_entropy)
_OF_DECISIONS = (
    *(_accuracy, _confusion_matrix, K.metrics.binary_accuracy, K.metrics.categorical_accuracy),
    *(K.metrics.precision, K.metrics.recall, K.metrics.f1, K.metrics.auc),
)
_ELEMENTWISE = [f for f in LOSSES.values() if f not in (_ctc, _crf)]
_ELEMENTWISE += [_rmse, K.metrics.mean_absolute_error]


def as_function(given: object, known: Mapping[str, Any], what: str) -> Callable[..., Any]:
    if isinstance(owner := getattr(given, "__self__", given), CRF):  # also its `loss`
        return functools.partial(_crf, crf=owner)
    if callable(given):
        return next((ours for theirs, ours in _STAND_INS if given is theirs), given)
    if isinstance(given, str) and given.lower() in known:
        return known[given.lower()]
    problem = f"pass {what}=" if given is None else f"there is no {what} {given!r}; pass"
    raise ArgumentError(
        f"{problem} a function of (y_true, y_pred), or one of the names {', '.join(known)}"
    )


def _has_classes(y_pred: Tensor) -> bool:
    return y_pred.ndim > 1 and y_pred.shape[-1] not in (1, None)


def _before(activation: str, y_pred: Tensor) -> Tensor:
    """The logits of a model that ends in `activation`. Any other gives logits itself."""
    *_, node = _aliases(y_pred)
    return node.inputs[0] if node.primitive == activation else y_pred


def _aliases(node: Tensor) -> Iterator[Tensor]:
    """`node`, and each tensor that it only hands on."""
    yield node
    while node.primitive == "identity" or zeroes_padding(node):
        yield (node := node.inputs[node.primitive == "where"])


def _reshaped(y_true: Tensor, y_pred: Tensor, rank: int) -> Tensor | None:
    """`y_true` like the first `rank` axes of `y_pred`, if only axes of size 1 set them apart."""
    wanted = y_pred.shape[:rank]
    if compatible(y_true.shape, wanted):
        return y_true
    ones, needed = ([i for i, n in enumerate(s) if i and n == 1] for s in (y_true.shape, wanted))
    bare = K.squeeze(y_true, ones) if ones else y_true
    fits = compatible(bare.shape, [n for i, n in enumerate(wanted) if i not in needed])
    return (K.expand_dims(bare, needed) if needed else bare) if fits else None


@dataclass(frozen=True)
class Head:
    """One output of the model, with its mask `[B, T]`, its targets and its loss."""

    what: str  # how a message names the targets
    y_true: Tensor
    y_pred: Tensor
    mask: Tensor | None
    loss: Callable[..., Any]

    @property
    def is_over_classes(self) -> bool:
        loss = base_of(self.loss)
        return loss in _OVER_CLASSES or (loss is _cross_entropy and _has_classes(self.y_pred))

    @property
    def is_ctc(self) -> bool:
        return self.loss is _ctc

    @property
    def has_step_targets(self) -> bool:
        return self.mask is not None and not self.is_ctc and self.y_true.ndim > 1

    def fitted(self) -> "Head":
        """With the targets in the shape that the loss takes, and zero in the padding."""
        y_true, y_pred = self.y_true, self.y_pred
        if self.is_ctc and (y_true.ndim, y_pred.ndim, y_true.dtype.kind) != (2, 3, "i"):
            raise ShapeError(
                f"ctc takes a list of integer labels for each row of an output [batch, time, "
                f"classes]; {self.what} has shape {y_true.shape}, and the output {y_pred.shape}"
            )
        if base_of(self.loss) in _ELEMENTWISE:
            y_true = self._like_output(self.is_over_classes)
        elif (
            y_true.ndim > y_pred.ndim
            and (found := _reshaped(y_true, y_pred, y_pred.ndim)) is not None
        ):
            y_true = found  # or a user's loss would broadcast `[B, 1]` against `[B]`
        head = replace(self, y_true=y_true)
        if head.has_step_targets and compatible(y_true.shape[:2], y_pred.shape[:2]):
            return replace(self, y_true=zero_unweighted(y_true, self.mask))
        return head

    def _like_output(self, may_be_classes: bool) -> Tensor:
        y_true, y_pred = self.y_true, self.y_pred
        for rank in [y_pred.ndim, *([y_pred.ndim - 1] if may_be_classes else [])]:
            if (found := _reshaped(y_true, y_pred, rank)) is not None:
                return found
        expected = f"targets of shape {y_pred.shape}"
        if may_be_classes:
            expected = f"class numbers of shape {y_pred.shape[:-1]}, or one-hot {expected}"
        if y_true.ndim < y_pred.ndim > 2 and y_true.shape[1:2] != y_pred.shape[1:2]:
            remedy = "for one answer a sequence, use return_sequences=False or N.GlobalPool"
        elif not may_be_classes and holds_classes(y_true, y_pred) and y_true.dtype.kind != "f":
            remedy = (
                'for class numbers use loss="cross_entropy", or else change the last op\'s size'
            )
        else:
            remedy = "change the size of the model's last op, or reshape the targets"
        raise ShapeError(
            f"{self.what} has shape {y_true.shape}, and the model's output {y_pred.shape} needs "
            f"{expected}; {remedy}"
        )

    def check_labels(self, labels: np.ndarray) -> None:
        """`labels` are some of the real targets."""
        is_binary = (
            self.loss in (_cross_entropy, _binary_cross_entropy) and not self.is_over_classes
        )
        if is_binary and (wrong := labels[(labels < 0) | (labels > 1)]).size:
            raise OutOfRangeError(
                f"{self.what} must be from 0 to 1 for one score a label, got {wrong[0]}; for more "
                'classes, give the last op a unit for each, with loss="cross_entropy"'
            )
        if not self.is_ctc and not (self.is_over_classes and self.y_true.ndim < self.y_pred.ndim):
            return
        low, count = int(self.is_ctc), self.y_pred.shape[-1] or np.inf
        if (wrong := labels[(labels < low) | (labels >= count) | (labels % 1 != 0)]).size:
            raise OutOfRangeError(
                f"{self.what} must hold classes from {low} to {count - 1}, got {wrong[0]}; number "
                f"them from {low}, and give the model's last op a unit for each"
            )

    def loss_term(self, rows: Tensor | None, class_weights: Any) -> Tensor:
        """`rows` are the weights of the rows."""
        weights = rows
        if class_weights is not None:
            of_class = targets.class_weights(
                class_weights, self.y_true, self.y_pred, self.mask, "class_weights"
            )
            weights = targets.multiply_weights(of_class, rows)
        return self._value(self.loss, self.y_true, self.y_pred, weights)

    def metric(self, function: Callable[..., Any]) -> Tensor:
        base, pair = base_of(function), (self.y_true, self.y_pred)
        if base in _OF_DECISIONS:
            pair = self._decisions(is_ranked=base is K.metrics.auc)
        elif base in _ELEMENTWISE:
            pair = self._like_output(replace(self, loss=base).is_over_classes), self.y_pred
        return self._value(function, *pair, None)

    def _decisions(self, is_ranked: bool) -> tuple[Tensor, Tensor]:
        """Class numbers and a score for each class, or else labels and their probabilities."""
        y_pred, loss = self.y_pred, base_of(self.loss)
        if self.is_ctc:
            raise ArgumentError(
                "ctc's labels are not lined up with the steps, as this metric needs"
            )
        if loss is _crf:
            crf, scores = _crf_and_scores(y_pred, getattr(self.loss, "keywords", {}).get("crf"))
            return self.y_true, K.one_hot(crf(scores) if scores is y_pred else y_pred, crf.num_tags)
        if y_pred.dtype.kind != "f":
            return self._like_output(False), y_pred
        if _has_classes(y_pred) and loss not in (*_OVER_LABELS, K.losses.log_loss):
            classes = targets.class_numbers(self._like_output(True), y_pred)
            # Logits of different rows cannot be ranked against each other.
            is_raw = is_ranked and self.is_over_classes and y_pred.shape[-1] != 2
            return classes, K.softmax(_before("softmax", y_pred)) if is_raw else y_pred
        is_logit = loss in (*_OVER_LABELS, _cross_entropy) or loss not in _ELEMENTWISE
        if is_logit and not is_ranked:
            y_pred = K.sigmoid(_before("sigmoid", y_pred))
        return self._like_output(False), y_pred

    def _value(
        self, function: Callable[..., Any], y_true: Tensor, y_pred: Tensor, weights: Tensor | None
    ) -> Tensor:
        """`function`'s scalar. It applies the weights and the mask, or leaves that to be done."""
        taken = inspect.signature(function).parameters
        options: dict[str, Any] = {"step_mask": self.mask} if "step_mask" in taken else {}
        mask = None if options or self.mask is None else K.cast(self.mask, "int64")
        weights = targets.multiply_weights(weights, mask)
        if weights is not None and "weights" in taken:
            options["weights"], weights = weights, None
        value = targets.call(function, y_true, y_pred, **options)
        if base_of(function) in (_confusion_matrix, K.metrics.confusion_matrix):
            return value
        if weights is not None and value.ndim < weights.ndim:
            ignored, each = ("weights", "row") if mask is None else ("padding", "step")
            raise ArgumentError(
                f"{name_of(function)} would ignore the {ignored}; let it take the keyword weights, "
                f"or return a value for each {each}"
            )
        return targets.as_scalar(value, weights)


def name_of(criterion: Criterion) -> str:
    if isinstance(criterion, str):
        return criterion
    return targets.name_of(criterion).lstrip("_") or type(criterion).__name__
