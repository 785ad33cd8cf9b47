"""`train`: the usual loop, built from a model's input and output tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.functions import Function
from nnops.backend.optimizers import Optimizer
from nnops.backend.updates import as_updates
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, Variable
from nnops.graph.traversal import leaves
from nnops.ops import Model
from nnops.training.callbacks import Callback, listed
from nnops.training.data import Arrays, as_batches
from nnops.training.feeding import Feeder
from nnops.training.loop import MainLoop
from nnops.training.objectives import build_metrics, build_objectives, confusion_matrix, for_classes
from nnops.training.options import Checkpoint, as_optimizer, checkpoint_options
from nnops.training.progress import Labels
from nnops.training.results import is_confusion_matrix
from nnops.training.scoring import EarlyStopGeneralizationLoss
from nnops.training.targets import base_of, checked_weights, class_weights, multiply_weights
from nnops.training.timers import Timer
from nnops.validate import number

Tensors = Tensor | Sequence[Tensor] | Mapping[str, Tensor] | None


class Predictor(Function):
    """The prediction function that `train` returns. `loop` is the loop that trained it."""

    loop: MainLoop

    @property
    def history(self) -> dict[str, dict[str, list[Any]]]:
        """The loop's `history`."""
        return self.loop.history


def train(
    X: Tensors,
    y_true: Tensors,
    y_pred: Tensors,
    train_data: Any,
    valid_data: Any = None,
    valid_freq: Timer | float = 1.0,
    patience: int = 3,
    threshold: float = 5,
    rollback: bool = True,
    objectives: Any = (K.losses.softmax_cross_entropy,),
    metrics: Any = (0,),
    training_metrics: Any = (),
    l1_regu: float = 0.0,
    l2_regu: float = 0.0,
    parameters: Any = (),
    prior_weights: Any = None,
    sample_weights: Any = None,
    batch_size: int = 256,
    epochs: int = 8,
    shuffle: bool = True,
    optimizer: str | Optimizer | type[Optimizer] | None = "rmsprop",
    optz_kwargs: Mapping[str, Any] | None = None,
    updates: Any = None,
    init_vars: bool = True,
    labels: Labels = None,
    seed: int | None = 5218,
    verbose: int = 2,
    *,
    callbacks: Sequence[Callback] = (),
    checkpoint: Checkpoint | None = None,
    resume: bool = False,
    distributed: bool = False,
    mode: str = "auto",
    shards: int | None = None,
) -> Predictor:
    """Train the graph from `X` to `y_pred`. Use `fit` if the model is one op.

    Args:
        X: The input placeholder, or a list or dict of them.
        y_true: The same for the targets. Labels may be fed as class numbers or one-hot, whichever
            their placeholder is. An autoencoder may pass `X` here too, and its array once.
        y_pred: The model's output tensors.
        train_data: An array for each of `X` and then each of `y_true`, or any data that `MainLoop`
            takes. So is `valid_data`.
        valid_freq: How often to validate: a share of an epoch, or a `Timer`.
        patience: As for `EarlyStopGeneralizationLoss`, and so is `threshold`.
        rollback: The loop's `allow_rollback`.
        objectives: Tensors, or functions of `(y_true, y_pred)`, whose sum is the loss. With several
            outputs, give one function for all or one for each. Add `*model.losses` to include the
            ops' own regularizers.
        metrics: What validation reports: tensors, functions, or indexes of `objectives`. The first
            drives early stopping.
        training_metrics: What training reports after `"loss"`: tensors, functions, or indexes of
            `metrics`.
        l1_regu: Adds `l1_regu * sum(abs(w))` for each trained `Weight`, in training only.
        l2_regu: Adds `l2_regu * sum(w**2)` likewise.
        parameters: The variables or ops to train. By default, every parameter behind the
            objectives.
        prior_weights: A list or dict with a weight for each class, which validation uses too.
        sample_weights: A weight for each training row, which multiplies `prior_weights`. For data
            that is not arrays, give a placeholder, and feed it last in every batch, validation's
            too. A label whose sample weight is 0 may be any integer, such as -100. Metrics are not
            weighted, but the built-in ones leave out such a label if it is no class.
        optimizer: A name as for `fit`, a class, or an optimizer. With `None`, `updates` alone do
            the training.
        optz_kwargs: The arguments for an optimizer's name or class.
        updates: More updates for each step. They win over the optimizer's.
        init_vars: Has no effect, since variables have their values from the start.
        labels: Class names. Validation then also reports a confusion matrix.
        checkpoint: A path, or a dict of arguments for `MainLoop.set_checkpoint`. Its `obj` is by
            default `N.Model(X, y_pred)`.
        resume: Carry on from the newest checkpoint, or start afresh if there is none.
        distributed: As for `MainLoop`, and so are `shards`, `seed` and `verbose`.
        mode: `"min"` or `"max"`: which way the first metric is better. Objectives and built-in
            metrics need none. For any other, `"auto"` guesses and warns.

    Returns:
        A `K.Function` from `X` to `y_pred` in inference mode, which also has the `history` and the
            `loop`.
    """
    loop = MainLoop(
        batch_size,
        seed,
        2 if shuffle else 0,
        rollback,
        verbose,
        labels,
        distributed=distributed,
        shards=shards,
    )
    inputs, targets, outputs = (
        _tensors(value, name) for name, value in (("X", X), ("y_true", y_true), ("y_pred", y_pred))
    )
    if not outputs:
        raise ArgumentError("y_pred must be the model's output tensor, got none")
    objectives, training_metrics = listed(objectives), listed(training_metrics)
    metrics = listed(metrics) or [0]
    if not objectives:
        raise ArgumentError("there is no objective; pass one such as K.losses.mean_squared_error")
    if all(base_of(f) is K.losses.softmax_cross_entropy for f in objectives):
        metrics = list(map(for_classes, metrics))
        training_metrics = list(map(for_classes, training_metrics))
    pairs = list(zip(targets, outputs, strict=True)) if len(targets) == len(outputs) else []
    fed = [*inputs, *(target for target in targets if K.is_placeholder(target))]

    if prior_weights is not None and len(pairs) != 1:
        raise ArgumentError("prior_weights need exactly one y_true and one y_pred")
    valid_weights = sample_weights if isinstance(sample_weights, Tensor) else None
    if valid_weights is not None:
        fed += [t for t in K.ComputationGraph(valid_weights).placeholders if t not in fed]
    train_data, valid_data = _as_columns(train_data, fed), _as_columns(valid_data, fed)
    train_fed, train_weights = fed, valid_weights
    if sample_weights is not None and valid_weights is None:
        column = checked_weights(sample_weights, "sample_weights", outputs[0].dtype)
        train_data = _with_column(train_data, fed, column)
        train_weights = K.placeholder((None, *column.shape[1:]), column.dtype, "sample_weights")
        train_fed = [*fed, train_weights]

    def build(samples: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        weights = samples
        if prior_weights is not None:
            weights = class_weights(prior_weights, *pairs[0], samples, "prior_weights")
            weights = multiply_weights(weights, samples)
        terms = build_objectives(objectives, pairs, weights)
        return terms, build_metrics(metrics, pairs, terms, "metrics", samples)

    terms, scores = build(train_weights)
    shown = build_metrics(training_metrics, pairs, scores, "training_metrics", train_weights)
    if mode == "auto" and (scores[0] in terms or any(metrics[0] is f for f in objectives)):
        mode = "min"
    stopper = EarlyStopGeneralizationLoss("valid", 0, threshold, patience, mode=mode)
    if train_weights is not valid_weights:
        scores = build(valid_weights)[1]
    if loop.labels and pairs and not any(is_confusion_matrix("", s) for s in scores):
        scores.append(confusion_matrix(*pairs[0], len(loop.labels), valid_weights))

    trained = _parameters(parameters, terms)
    loss = K.identity(sum([*terms[1:], *_penalties(trained, l1_regu, l2_regu)], terms[0]), "loss")
    if optimizer is not None or not as_updates(updates):
        optimizer = as_optimizer(optimizer, optz_kwargs)
    steps = dict(optimizer.get_updates(loss, trained) if optimizer else ())
    steps.update(as_updates(updates))
    loop.say(f"{optimizer!r} trains:" + "".join(f"\n  {v!r}" for v in trained), verbose=4)

    feeder = Feeder(train_fed, pairs, train_weights)
    step = K.function(feeder.inputs, [loss, *shown], steps, training=True)
    loop.set_train_task(step, train_data, epochs).train_task.prepare = feeder
    loop.train_task.model = outputs
    if valid_data is not None:
        feeder = Feeder(fed, pairs, valid_weights)
        score = K.function(feeder.inputs, scores, training=False)
        loop.set_valid_task(score, valid_data, valid_freq).task("valid").prepare = feeder
    loop.set_callbacks([*listed(callbacks), None if valid_data is None else stopper])

    predict = Predictor(list(dict.fromkeys(inputs)), y_pred, training=False)
    if checkpoint is not None:
        options = checkpoint_options(checkpoint)
        if "obj" not in options:
            options["obj"] = Model(X, y_pred)
        loop.set_checkpoint(**options)
    predict.loop = loop.run(resume)
    return predict


def _tensors(value: Tensors, name: str) -> list[Tensor]:
    found = [] if value is None else leaves(value)
    for item in found:
        if not isinstance(item, Tensor):
            raise DTypeError(
                f"{name} must be a tensor or a list of them, got {type(item).__name__}; "
                "arrays go in train_data"
            )
    return found


def _as_columns(data: Any, fed: list[Tensor]) -> Any:
    """An autoencoder's `[x, x]` is input and target. Other lists of arrays are its batches."""
    if not isinstance(data, list) or len(data) != len(fed) or len(set(fed)) != 1:
        return data
    if not all(getattr(item, "shape", ()) for item in data):
        return data
    first = data[0]  # one row tells, and an array on disk must not be read whole
    is_repeated = all(
        item is first or (item.shape == first.shape and np.array_equal(item[:1], first[:1]))
        for item in data
    )
    return tuple(data) if is_repeated else data


def _with_column(data: Any, fed: list[Tensor], column: np.ndarray) -> tuple[Any, ...]:
    source = as_batches(data, list(dict.fromkeys(fed)), 1, 0, "the data of 'train'")
    if not isinstance(source, Arrays):
        raise ArgumentError(
            "an array of sample_weights needs train_data to be arrays; otherwise pass a "
            "placeholder, and give each batch its weights last"
        )
    if column.shape[:1] != (source.rows,):
        raise ShapeError(
            f"sample_weights needs one for each of {source.rows} rows, got shape {column.shape}"
        )
    return (*source.columns, column)


def _parameters(given: Any, objectives: list[Tensor]) -> list[Variable]:
    found = [v for item in listed(given) for v in getattr(item, "parameters", [item])]
    return list(dict.fromkeys(found)) or K.ComputationGraph(objectives).parameters


def _penalties(parameters: list[Variable], l1: float, l2: float) -> list[Tensor]:
    penalty = K.regularizers.L1L2(number(l1 or 0, "l1_regu"), number(l2 or 0, "l2_regu"))
    return [penalty(w) for w in parameters if (l1 or l2) and K.role.has_roles(w, K.role.Weight)]
