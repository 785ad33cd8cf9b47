"""`fit` and `evaluate`: the usual loop, built from an op and its data."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.measures import substituted
from nnops.backend.optimizers import EMA, Optimizer
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_array
from nnops.graph.traversal import leaves, tensors_in
from nnops.module import NNOps, place, structure, tables
from nnops.module.tables import Column, Sequences
from nnops.ops import Normalize, mask_of
from nnops.training import criteria, datasets
from nnops.training.callbacks import Callback, listed
from nnops.training.criteria import Criterion, Head
from nnops.training.datasets import Dataset, labelled_leaves
from nnops.training.forward import Forward
from nnops.training.isolation import Isolation
from nnops.training.loop import MainLoop
from nnops.training.notices import warn
from nnops.training.options import Checkpoint, as_optimizer, checkpoint_options
from nnops.training.progress import Labels
from nnops.training.results import Results
from nnops.training.scoring import EarlyStopPatience, KeepBest, Monitor
from nnops.training.state import State
from nnops.training.tasks import Loop, Task
from nnops.training.timers import Timer
from nnops.validate import one_of, positive

Criteria = Criterion | Sequence[Criterion] | Mapping[str, Criterion]


def fit(
    model: NNOps,
    x: Any,
    y: Any = None,
    *,
    loss: Criteria | None = None,
    optimizer: str | Optimizer = "adam",
    metrics: Criteria = (),
    epochs: int = 1,
    batch_size: int = 32,
    valid: Any = None,
    lengths: Any = None,
    valid_freq: Timer | float = 1.0,
    patience: int | None = None,
    mode: str = "auto",
    shuffle: bool = True,
    sample_weights: Any = None,
    class_weights: Any = None,
    labels: Labels = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: Checkpoint | None = None,
    resume: bool = False,
    seed: int | None = None,
    engine: str | None = None,
    distributed: bool = False,
    shards: int | None = None,
    verbose: int = 2,
) -> MainLoop:
    """Train `model` to give `y` for `x`.

    Mistakes are refused before the first step, with the remedy: an unknown loss or metric, targets
    that do not fit the output, a class out of range, a column of text, and NaN or an infinity
    outside the padding. Arrays are checked whole, and an iterable by its first batch.

    Args:
        x: An array `[rows, ...]`, a DataFrame, a list of sequences of unequal length, or a tuple or
            dict of those for several inputs. It may also be an iterable of batches `(x, y)` or
            `(x, y, lengths)`, to which `batch_size` and `shuffle` do not apply.
        y: The targets, in the same forms. `None` if `x` holds them.
        loss: Required: a name such as `"mse"` or `"cross_entropy"`, or a function of
            `(y_true, y_pred)`. With several outputs, give one for all, or a list or dict with one
            for each. The ops' regularizers are added to it.
        optimizer: `"sgd"`, `"rmsprop"`, `"adam"`, `"adamw"`, `"adagrad"`, `"adadelta"`, or an
            optimizer.
        metrics: Names such as `"accuracy"`, or functions. A dict gives them names of your own.
        valid: Data such as `(x, y)` or `(x, y, lengths)`, or the share of the rows to hold out. A
            share is the last rows, taken before shuffling, so a time series does not leak.
        lengths: Integers `[rows]`: the real steps in each row of a padded `x`.
        valid_freq: How often to validate: a share of an epoch, or a `Timer`.
        patience: Stop after this many validations with no new best score. The score is the first
            metric, or else the loss. With `patience`, `mode` or an early-stopping callback, the
            model ends on its best weights, and otherwise on its last.
        mode: `"min"` or `"max"`: which way the score is better. Built-in losses and metrics need
            none.
        sample_weights: `[rows]`, for the training loss only.
        class_weights: A list or dict with a weight for each class, for the training loss only. They
            multiply `sample_weights`.
        labels: The names of the classes in a confusion matrix.
        checkpoint: A path, or a dict of arguments for `MainLoop.set_checkpoint`. Its `obj` is by
            default the model.
        resume: Carry on from the newest checkpoint, or start afresh if there is none.
        seed: Orders the rows. `None` draws one from the process's generator. Initial weights and
            dropout follow `nnops.configure(seed=...)`.
        engine: `None` follows the process's setting.
        distributed: As for `MainLoop`, and so are `shards` and `verbose`.

    Returns:
        The loop that ran. Its `history` has the tasks `"train"` and `"valid"`.
    """
    scoring, optimizer = _Scoring(loss, metrics), as_optimizer(optimizer)
    data = datasets.read(model, x, y, lengths)
    data = data if sample_weights is None else data.with_weights(sample_weights)
    data, held_out = _with_validation(model, data, valid)
    watches = patience is not None or one_of(mode, ("auto", "min", "max"), "mode", True) != "auto"
    if watches and held_out is None:
        raise ArgumentError("patience and mode watch the validation score; pass valid=0.2, or data")
    if resume and checkpoint is None:
        raise ArgumentError("resume=True needs checkpoint=, the path that the run saves to")

    inputs, results = scoring.graph(model, data, class_weights)
    _warn_if_not_adapted(model)
    step = K.function(inputs, results, optimizer.minimize(results[0]), training=True, engine=engine)
    keeps_best = watches or any(isinstance(callback, KeepBest) for callback in listed(callbacks))
    loop = MainLoop(
        batch_size,
        seed,
        2 if shuffle else 0,
        keeps_best,
        verbose,
        labels,
        distributed=distributed,
        shards=shards,
    )
    loop.set_train_task(step, data.data, epochs).train_task.model = scoring.outputs
    average = optimizer if isinstance(optimizer, EMA) else None
    if held_out is not None:
        inputs, results = scoring.graph(model, held_out)
        if average is not None:
            results = substituted(results, dict(average.averages.items()))
        score = K.function(inputs, results, training=False, engine=engine)
        loop.set_valid_task(score, held_out.data, valid_freq)
    watcher = _watcher(1 if scoring.metrics else 0, patience, mode) if watches else None
    loop.set_callbacks([watcher, *listed(callbacks)])
    if checkpoint is not None:
        loop.set_checkpoint(**{"obj": model, **checkpoint_options(checkpoint)})
    loop._average = average
    data.remember_order(model)
    loop.run(resume)
    if average is not None:
        average.apply()
    return loop


def evaluate(
    model: NNOps,
    x: Any,
    y: Any = None,
    *,
    loss: Criteria | None = None,
    metrics: Criteria = (),
    batch_size: int = 256,
    lengths: Any = None,
    engine: str | None = None,
) -> Results:
    """Score `model` in inference mode, and change nothing. The arguments are those of `fit`.

    Returns:
        A dict with `"loss"`, which includes the ops' regularizers, and each metric by name. Each
            has its value for all the rows together.
    """
    scoring, data = _Scoring(loss, metrics), datasets.read(model, x, y, lengths)
    data.check_order(model)
    score = K.function(*scoring.graph(model, data), training=False, engine=engine)
    task = Task(Loop(), score, data.data, "evaluate", positive(batch_size, "batch_size"), 0)
    isolation = Isolation(score, State(model.variables, (), ()), model.variables)
    with isolation.entered(is_new_pass=True):
        task.begin_pass(0)
        while (batch := task.next_batch()) is not None:
            isolation.fit(batch)
            task.totals.add(*task.run_batch(batch), task.parts)
    return task.end_pass(0)


def _with_validation(model: NNOps, data: Dataset, valid: Any) -> tuple[Dataset, Dataset | None]:
    if isinstance(valid, numbers.Real):
        return data.split(float(valid))
    if valid is None:
        return data, None
    held_out = datasets.read(model, valid, None, None, "valid's ")
    data.check_alike(held_out)
    if data.lengths is not None and held_out.lengths is None and not data.is_ragged:
        raise ArgumentError("x has lengths, so valid needs its own: valid=(x, y, lengths)")
    is_table = all(len(c.shape) == 2 and c.dtype.kind == "f" for c in data.inputs)
    has_lengths = held_out.lengths is not None and not held_out.is_ragged
    if is_table and has_lengths and data.lengths is None:
        raise ArgumentError(
            "the third part of valid is lengths, and x has none; validation takes no weights, so "
            "pass valid=(x, y)"
        )
    return data, held_out


def _watcher(output: int, patience: int | None, mode: str) -> KeepBest:
    if patience is None:
        return KeepBest(Monitor("valid", output, None, mode))
    return EarlyStopPatience("valid", output, patience=patience, mode=mode)


def _warn_if_not_adapted(model: NNOps) -> None:
    for op in (op for op in structure.walk(model) if isinstance(op, Normalize)):
        if op.is_built and not op.mean.numpy().any() and (op.deviation.numpy() == 1).all():
            warn(f"{place(op)} still has mean 0 and deviation 1; call its adapt(data) first")


class _Scoring:
    """A loss and metrics, whose names are checked before anything is built."""

    def __init__(self, loss: Criteria | None, metrics: Criteria) -> None:
        def known(given: Any) -> Callable[..., Any]:
            return criteria.as_function(given, criteria.LOSSES, "loss")

        self._loss: Any
        if isinstance(loss, Mapping):
            self._loss = {key: known(item) for key, item in loss.items()}
        else:
            self._loss = list(map(known, loss)) if isinstance(loss, list | tuple) else known(loss)
        named = (
            metrics.items()
            if isinstance(metrics, Mapping)
            else ((criteria.name_of(item), item) for item in listed(metrics))
        )
        self.metrics = [(k, criteria.as_function(v, criteria.METRICS, "metric")) for k, v in named]
        self.outputs: list[Tensor] = []  # the model's, in the latest graph

    def graph(
        self, model: NNOps, data: Dataset, class_weights: Any = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A placeholder for each of `data`'s columns; and the loss, followed by the metrics."""
        data.check_inputs(model)
        forward = Forward(model, data)
        keys, outputs = _paired(model, forward.outputs, data)
        masks, penalties = list(map(mask_of, outputs)), model.losses
        self.outputs = outputs

        labelled = labelled_leaves(data.y, f"{data.prefix}y")
        columns, targets, heads = [], [], []
        for (what, column), output, mask, loss in zip(
            labelled, outputs, masks, self._losses(keys), strict=True
        ):
            head = Head(what, _placeholder(column, output, data), output, mask, loss)
            if head.has_step_targets and forward.has_steps_of_input(output):
                column = _lined_up(column, data, what)
                head = replace(head, y_true=_placeholder(column, output, data))
            columns.append(column)
            targets.append(head.y_true)
            heads.append(head.fitted())
            _check_targets(heads[-1], column, data, forward.has_steps_of_input(output))
        data.y = dict(zip(data.y, columns, strict=True)) if isinstance(data.y, dict) else columns

        if class_weights is not None and len(heads) > 1:
            raise ArgumentError(f"class_weights need a model with one output, got {len(heads)}")
        rows = None if data.weights is None else K.placeholder((None,), name="sample_weights")
        terms = [*(head.loss_term(rows, class_weights) for head in heads), *penalties]
        results = [K.identity(sum(terms[1:], terms[0]), "loss")]
        for name, function in self.metrics:
            for key, head in zip(keys, heads, strict=True):
                label = f"{key}_{name}" if len(heads) > 1 else name
                results.append(K.identity(head.metric(function), label))
        inputs = tensors_in([forward.X, targets, forward.lengths, rows])
        for tensor, name in zip(inputs, data.keys or (), strict=False):
            tensor.name = name
        return inputs, results

    def _losses(self, keys: list[Any]) -> list[Callable[..., Any]]:
        if callable(self._loss):
            return [self._loss] * len(keys)
        given = self._loss if isinstance(self._loss, dict) else dict(enumerate(self._loss))
        if isinstance(self._loss, list) and len(given) == len(keys):
            return self._loss
        if given.keys() != set(keys):
            raise ArgumentError(
                f"loss has {list(given)}, and the targets are {keys}; give one, or one for each"
            )
        return [given[key] for key in keys]


def _paired(model: NNOps, outputs: Any, data: Dataset) -> tuple[list[Any], list[Tensor]]:
    """A key and an output for each target. An RNN's final states need none."""
    found, count = tensors_in(outputs), len(leaves(data.y))
    if isinstance(outputs, dict) and isinstance(data.y, dict):
        if data.y.keys() != outputs.keys():
            raise ArgumentError(
                f"the model gives {list(outputs)}, and {data.prefix}y has {list(data.y)}; give "
                "targets for each"
            )
        return list(data.y), [outputs[key] for key in data.y]
    if count not in (len(found), len(found) - model._output_layout().states):
        raise ArgumentError(
            f"the model gives {len(found)} output(s), and {data.prefix}y has targets for {count}; "
            "give a tuple with one array for each"
        )
    named = next((x for x in (outputs, data.y) if isinstance(x, dict)), range(count))
    return list(named), found[:count]


def _placeholder(column: Column, output: Tensor, data: Dataset) -> Tensor:
    """For targets. In a stream they may change in size wherever the output may."""
    shape = [None, *column.shape[1:]]
    for axis in range(1, min(len(shape), output.ndim)) if data.stream is not None else ():
        shape[axis] = None if output.shape[axis] is None else shape[axis]
    dtype = as_array(np.zeros(0, column.dtype)).dtype
    is_float = dtype.kind == output.dtype.kind == "f"
    return K.placeholder(shape, output.dtype if is_float else dtype, "y")


def _lined_up(column: Column, data: Dataset, what: str) -> Column:
    """Targets for each step, padded as the inputs are."""
    if data.lengths is None or data.stream is not None:
        return column
    steps = next(c.shape[1] for c in data.inputs if data.is_sequence(c))
    if isinstance(column, Sequences):
        is_wrong, found = column.lengths != data.lengths, column.lengths
    elif steps is None:
        is_wrong, found = column.shape[1] < data.lengths, np.full(data.rows, column.shape[1])
    else:
        return column
    if is_wrong.any():
        row = is_wrong.argmax()
        raise ShapeError(
            f"row {data.first_row + row} has {data.lengths[row]} steps, and {found[row]} targets "
            f"in {what}; give one for each step, or for one answer a sequence use "
            "return_sequences=False or N.GlobalPool"
        )
    if isinstance(column, Sequences):
        return Sequences(column.items, what, steps)
    return Sequences([row[:n] for row, n in zip(column[:], data.lengths, strict=True)], what)


def _check_targets(head: Head, column: Column, data: Dataset, has_steps_of_input: bool) -> None:
    names = data.names[head.what.removeprefix(data.prefix)]
    lengths = column.lengths if isinstance(column, Sequences) else None
    if lengths is not None and head.mask is None and not head.is_ctc:
        raise ShapeError(
            f"{head.what} has sequences of unequal length, and the model's output "
            f"{head.y_pred.shape} has no mask for them; give x as a list too, and keep its steps"
        )
    if lengths is None and head.has_step_targets:
        if data.lengths is None or not has_steps_of_input:
            return  # Only running the model tells where the padding is.
        lengths = data.lengths
    for rows, array in tables.chunks(column):
        is_real = None if lengths is None else tables.real_steps(array, lengths[rows])
        if head.is_ctc and is_real is None:
            is_real = np.cumsum(array[:, ::-1] != 0, axis=1)[:, ::-1] > 0
        tables.check_finite(array, head.what, names, data.first_row + rows.start, is_real)
        head.check_labels(array if is_real is None else array[is_real])
