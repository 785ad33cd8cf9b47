"""Callbacks that watch one output: keeping the best, stopping early, decaying the rate."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops.backend.functions import Function
from nnops.backend.optimizers import Optimizer
from nnops.backend.state import set_value
from nnops.errors import ArgumentError, DTypeError
from nnops.graph import Tensor, Variable
from nnops.roles import LearningRate, has_roles
from nnops.training.callbacks import Callback
from nnops.training.notices import warn
from nnops.training.results import Results, is_confusion_matrix, scalars
from nnops.training.scalars import Formulas
from nnops.training.state import find_holders, variables_of
from nnops.training.tasks import Loop, Output, Task
from nnops.validate import integer, number, one_of

GetValue = Callable[[Any], float]


def is_accuracy(name: str, tensor: Tensor | None) -> bool:
    """A guess: whether an output is called an accuracy, or is the mean of an equality."""
    while tensor is not None and tensor.primitive in ("identity", "divide", "sum", "cast"):
        tensor = tensor.inputs[0]
    is_named = re.search("accuracy|(?<![a-z])acc(?![a-z])", name.lower())
    return bool(is_named) or (tensor is not None and tensor.primitive == "equal")


class Monitor:
    """One output of one task, as a score for which lower is better."""

    def __init__(
        self,
        task_name: str | None,
        output: Output | None,
        get_value: GetValue | None = None,
        mode: str = "auto",
    ) -> None:
        one_of(mode, ("auto", "min", "max"), "mode", match_case=True)
        if get_value is not None and not callable(get_value):
            raise DTypeError(f"get_value must be a function, got {get_value!r}")
        self._task_name, self._get_value, self._mode = task_name, get_value, mode
        self._output = output

    def attach(self, loop: Loop) -> None:
        default = loop.valid_task or loop.train_task
        self.mode = "min" if self._mode == "auto" and self._get_value else self._mode
        self.task = default if self._task_name is None else loop.task(self._task_name)
        if self.task.outputs and self._output is not None:
            name = self.task.output_name(self._output)
            if self._get_value is None and is_confusion_matrix(name, self.task.outputs[name]):
                raise self._not_a_number(self.task.outputs[name].shape)
            self._find_mode(name)

    def check_mode(self, name: str, mode: str | None) -> None:
        """Refuse a checkpoint that chose its best model by this output, the other way round."""
        if {mode, self.mode} == {"min", "max"} and (self._output is None or name == self.name):
            raise ArgumentError(
                f'the checkpoint chose its best model with mode="{mode}", and this run has '
                f'mode="{self.mode}"; use another path, or pass resume=False to start afresh'
            )

    def _find_mode(self, name: str) -> str:
        self.mode = self._declared_or_guessed(name) if self.mode == "auto" else self.mode
        return self.mode

    def _declared_or_guessed(self, name: str) -> str:
        tensor, train = self.task.outputs.get(name), self.task.loop.train_task
        is_loss = name == "loss" or (
            self.task.func is train.func and name in train.output_names[:1]
        )
        if tensor is not None and isinstance(self.task.func, Function):
            formulas = Formulas(self.task.func)
            if declared := formulas.mode(tensor):
                return declared
            is_loss |= formulas.is_loss(tensor, next(iter(train.outputs.values()), None))
        guess = "max" if is_accuracy(name, tensor) else "min"
        if guess == "max" or not is_loss:
            warn(
                f"nothing says which way {self.name} is better, so it is guessed that "
                f'{"higher" if guess == "max" else "lower"} is; pass mode="min" or mode="max" to '
                "fit or train, or to the callback that watches it"
            )
        return guess

    def _key(self) -> str:
        """By default, the first output that is one number."""
        if self._output is not None:
            return self.task.output_name(self._output)
        first_pass = {name: values[0] for name, values in self.task.history.items()}
        return self.task.output_name(next(iter(scalars(first_pass)), 0))

    def _not_a_number(self, shape: Sequence[int | None]) -> ArgumentError:
        return ArgumentError(
            f"{self.name} has shape {shape}, and a score is one number; "
            "watch another output, or pass get_value="
        )

    @property
    def name(self) -> str:
        return f"{self.task.name}/{self._key()}"

    def replaces(self, watched: str | None) -> bool:
        """Whether the scores so far are of another output, which a resumed script can cause."""
        if is_other := watched not in (None, self.name):
            warn(
                f"the checkpoint's best score is of {watched}, and this run watches {self.name}; "
                "it looks for the best afresh"
            )
        return is_other

    def score(self, results: Results) -> float:
        name = self._key()
        value: Any = np.asarray(results[name])[()]
        if self._get_value is not None:
            value = self._get_value(value)
        if np.size(value) != 1:
            raise self._not_a_number(np.shape(value))
        return float(np.asarray(value).item()) * (-1 if self._find_mode(name) == "max" else 1)


class KeepBest(Callback):
    """Reports each new best score. Where several do, the first decides the best model."""

    _state_fields = ("best", "strikes", "watched")
    watched: str | None = None

    def __init__(self, monitor: Monitor, log: bool = True) -> None:
        super().__init__(log)
        self.monitor = monitor
        self.best: float | None = None
        self.strikes = 0
        self.min_delta = 0.0

    def _attach(self, loop: Loop) -> None:
        self.monitor.attach(loop)
        self.on_best: Callable[[str, float], None] = lambda monitor, score: None

    def epoch_end(self, task: Task, results: Results) -> None:
        is_unasked = type(self) is KeepBest  # the loop added it, so it must not insist on a score
        if task is not self.monitor.task or (is_unasked and not scalars(results)):
            return
        if self.monitor.replaces(self.watched):
            self.best, self.strikes = None, 0
        self.watched = self.monitor.name
        score, best = self.monitor.score(results), math.inf if self.best is None else self.best
        is_better = math.isfinite(score) and score < best
        if is_better:
            self.best = score
            self.on_best(self.monitor.name, score)
        if is_better and score < best - self.min_delta:
            self.strikes = 0
        else:
            self._on_no_gain(task, score)

    def _on_no_gain(self, task: Task, score: float) -> None:
        """React to a score that is no improvement."""


class _EarlyStop(KeepBest):
    patience: int
    _passes_per_strike = 1

    def task_start(self, task: Task) -> None:
        if task is self.monitor.task:
            self._stop_if_spent(task)

    def _stop_if_spent(self, task: Task) -> None:
        if self.strikes >= max(self.patience, 1) * self._passes_per_strike:
            self.say(task, f"Stopping early: {self.monitor.name} has stopped improving")
            task.loop.stop("early")


class EarlyStopGeneralizationLoss(_EarlyStop):
    """Rolls back to the best model when the score gets much worse, and in the end stops.

    Args:
        task_name: The task to watch. `None` is the validation task, or else the training task.
        output_name: The output to watch: a name, a tensor or a position. `None` is the first that
            is one number.
        threshold: It is a strike when `100 * (value - best) / abs(best)` passes this, or the value
            is not finite. Each strike rolls back.
        patience: Stop at this many strikes since the best score.
        get_value: Turns the output's value for a pass into the score, for which lower is better.
        mode: `"min"` or `"max"`: which way is better. Built-in losses and metrics need none.
    """

    def __init__(
        self,
        task_name: str | None = None,
        output_name: Output | None = None,
        threshold: float = 5,
        patience: int = 3,
        get_value: GetValue | None = None,
        log: bool = True,
        mode: str = "auto",
    ) -> None:
        super().__init__(Monitor(task_name, output_name, get_value, mode), log)
        self.threshold = number(threshold, "threshold")
        self.patience = integer(patience, "patience")

    def _on_no_gain(self, task: Task, score: float) -> None:
        best = self.best or 0.0
        if math.isfinite(score) and 100 * (score - best) <= self.threshold * abs(best):
            return
        self.strikes += 1
        self.say(task, f"Strike {self.strikes} of {self.patience} for {self.monitor.name}")
        task.loop.rollback()
        self._stop_if_spent(task)


class EarlyStopPatience(_EarlyStop):
    """Stops after `threshold * patience` passes in a row without a new best score.

    It does not roll back on the way. The other arguments are those of
    `EarlyStopGeneralizationLoss`.

    Args:
        min_delta: A gain of this much or less does not restart the count.
    """

    def __init__(
        self,
        task_name: str | None = None,
        output_name: Output | None = None,
        threshold: int = 1,
        patience: int = 3,
        get_value: GetValue | None = None,
        log: bool = True,
        mode: str = "auto",
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(Monitor(task_name, output_name, get_value, mode), log)
        self.threshold = integer(threshold, "threshold")
        self.patience = integer(patience, "patience")
        self.min_delta = number(min_delta, "min_delta")
        self._passes_per_strike = max(self.threshold, 1)

    def _on_no_gain(self, task: Task, score: float) -> None:
        self.strikes += 1
        self._stop_if_spent(task)


class LRdecay(Callback):
    """Multiplies the learning rate by `decay` at intervals, down to `min_lr`.

    It cannot change a schedule, unless that is multiplied by a variable, which is then the `lr` to
    pass.

    Args:
        lr: An optimizer or its `.lr`. `None` is every rate in the training step.
        every: The number of passes between two decays.
        task_name: The task whose passes count. `None` is the training task or, with `output_name`,
            the validation task if there is one.
        output_name: Watch this output: only passes without a new best count, and a best starts the
            count again.
        mode: `"min"` or `"max"`: which way that output is better.
    """

    _state_fields = ("best", "waited", "watched")
    watched: str | None = None

    def __init__(
        self,
        lr: Optimizer | Variable | None = None,
        decay: float = 0.5,
        every: int = 1,
        min_lr: float = 0.0,
        task_name: str | None = None,
        output_name: Output | None = None,
        log: bool = True,
        mode: str = "auto",
    ) -> None:
        super().__init__(log)
        self.lr: Any = lr.lr if isinstance(lr, Optimizer) else lr
        if self.lr is not None and not isinstance(self.lr, Variable):
            raise DTypeError(
                f"LRdecay takes an optimizer or a learning-rate variable first, got {lr!r}; "
                "pass the factor as decay= and the task as task_name="
            )
        self.decay, self.min_lr = number(decay, "decay"), number(min_lr, "min_lr")
        self.every, self.task_name = integer(every, "every", 1), task_name
        self.monitor = None if output_name is None else Monitor(task_name, output_name, None, mode)
        self.best: float | None = None
        self.waited = 0

    def _attach(self, loop: Loop) -> None:
        self._task = loop.train_task if self.task_name is None else loop.task(self.task_name)
        if self.monitor is not None:
            self.monitor.attach(loop)
            self._task = self.monitor.task
        used = variables_of(find_holders(loop.train_task.func))
        found = (v for v in used if has_roles(v, LearningRate))
        self._rates: list[Variable] = list(found) if self.lr is None else [self.lr]
        if not self._rates:
            raise ArgumentError(
                "LRdecay finds no learning rate in the training step; pass lr=. It cannot change a "
                "schedule, unless that is multiplied by a variable, which is then the lr to pass"
            )

    def epoch_end(self, task: Task, results: Results) -> None:
        if task is not self._task:
            return
        score = math.nan
        if self.monitor is not None:
            self.best = None if self.monitor.replaces(self.watched) else self.best
            score, self.watched = self.monitor.score(results), self.monitor.name
        if math.isfinite(score) and (self.best is None or score < self.best):
            self.best, self.waited = score, 0
            return
        self.waited = (self.waited + 1) % self.every
        for rate in () if self.waited else self._rates:
            if (old := float(rate.read())) > self.min_lr:
                set_value(rate, max(old * self.decay, self.min_lr))
                self.say(task, f"The learning rate is now {float(rate.read()):.3g}")
