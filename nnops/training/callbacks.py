"""The callback protocol, and the callbacks that need no score."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nnops.errors import ArgumentError, DTypeError
from nnops.training.data import Batch
from nnops.training.notices import warn
from nnops.training.results import Results
from nnops.training.tasks import Loop, Task
from nnops.training.timers import Timer, as_timer
from nnops.validate import integer

HOOKS = ("task_start", "epoch_start", "batch_start", "batch_end", "epoch_end", "task_end")

Hook = Callable[..., Any]


def listed(value: Any) -> list[Any]:
    """A list from nothing, one thing, or a list or tuple of them."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Callback:
    """The base class. Override the hooks that you need.

    Each hook fires for every task, so look at `task.name`. It may leave out its last arguments. It
    steers the run with `task.loop.stop()`, `save()` and `rollback()`, which take effect once the
    batch, or the validation pass, has ended.

    Args:
        log: `False` silences the callback's messages.

    Attributes:
        chief_only (bool): Set it to `True` to run on the chief alone, and not on every worker.
    """

    log = True
    chief_only = False
    _state_fields: tuple[str, ...] = ()  # the attributes that a built-in callback's state holds

    def __init__(self, log: bool = True) -> None:
        self.log = log

    def task_start(self, task: Task) -> None:
        """Once in each `run`, resumed or not."""

    def epoch_start(self, task: Task, data: Any) -> None:
        """Before a pass over `data`."""

    def batch_start(self, task: Task, batch: Batch) -> None:
        """Before the step, with the arrays that it will be given."""

    def batch_end(self, task: Task, results: Results) -> None:
        """After the step, with its outputs by name."""

    def epoch_end(self, task: Task, results: Results) -> None:
        """After a whole pass, with each output's value for it."""

    def task_end(self, task: Task, history: dict[str, list[Any]]) -> None:
        """Once in each `run`, with each output's value in every pass."""

    def get_state(self) -> Any:
        """What to keep in checkpoints: plain data and arrays, for `set_state` to carry on from."""
        return {name: getattr(self, name) for name in self._state_fields} or None

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` returned."""
        vars(self).update({name: state[name] for name in self._state_fields if name in state})

    def say(self, task: Task, message: str) -> None:
        """Print a line, unless the loop or this callback is silent."""
        if self.log:
            task.loop.say(message)

    def _attach(self, loop: Loop) -> None:
        """Check the callback against the loop's tasks, before anything runs or is saved."""

    def _close(self) -> None:
        """Let go of files and the terminal, however the run ended."""


class Hooks:
    """For each hook, the callbacks that override it, so that the rest cost nothing per batch."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = list(callbacks)
        kinds = [type(callback).__name__ for callback in callbacks]
        keys = (f"{kind}/{kinds[:position].count(kind)}" for position, kind in enumerate(kinds))
        self._by_key = dict(zip(keys, callbacks, strict=True))
        self._calls: dict[str, list[tuple[Hook, int]]] = {hook: [] for hook in HOOKS}
        for callback in callbacks:
            for hook, calls in self._calls.items():
                method = getattr(callback, hook)
                if getattr(method, "__func__", None) is not getattr(Callback, hook):
                    calls.append((method, _argument_count(method, hook)))

    def fire(self, hook: str, *arguments: Any) -> None:
        for method, taken in self._calls[hook]:
            method(*arguments[:taken])

    def reset(self) -> None:
        """Put each callback back as it was before its first run."""
        for callback in self.callbacks:
            if "_first_state" not in vars(callback):
                vars(callback)["_first_state"] = copy.deepcopy(callback.get_state())
            elif (first := vars(callback)["_first_state"]) is not None:
                callback.set_state(copy.deepcopy(first))

    def get_state(self) -> dict[str, Any]:
        states = {key: callback.get_state() for key, callback in self._by_key.items()}
        return copy.deepcopy({key: state for key, state in states.items() if state is not None})

    def set_state(self, states: dict[str, Any]) -> None:
        for key, callback in self._by_key.items():
            if key in states:
                callback.set_state(copy.deepcopy(states[key]))


def _argument_count(function: Hook, hook: str) -> int:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in function
        return 2
    for taken in range(1 if hook == "task_start" else 2, -1, -1):
        try:
            signature.bind(*[None] * taken)
        except TypeError:
            continue
        return taken
    expected = inspect.signature(getattr(Callback(), hook)).parameters
    raise DTypeError(f"the hook {hook} is given ({', '.join(expected)}), but takes {signature}")


class LambdaCallback(Callback):
    """Functions as hooks, as in `LambdaCallback(epoch_end=lambda task, results: ...)`.

    Args:
        func: Short for `epoch_end`.
        task_name: Fire for this task only. `None` is every task.
        **hooks: A function for any of `Callback`'s hooks, by its name.
    """

    def __init__(
        self,
        func: Hook | None = None,
        task_name: str | None = None,
        log: bool = True,
        **hooks: Hook | None,
    ) -> None:
        super().__init__(log)
        self.task_name = task_name
        if unknown := hooks.keys() - set(HOOKS):
            raise ArgumentError(f"there is no hook {min(unknown)!r}; the hooks are {HOOKS}")
        if func is not None and hooks.setdefault("epoch_end", func) is not func:
            raise ArgumentError("func is short for epoch_end, so give only one of them")
        for hook, function in hooks.items():
            if function is not None:
                setattr(self, hook, self._for_task(function, hook))

    def _for_task(self, function: Hook, hook: str) -> Hook:
        if not callable(function):
            raise DTypeError(f"the hook {hook} must be a function, got {function!r}")
        taken = _argument_count(function, hook)

        def call(*arguments: Any) -> None:
            if self.task_name in (None, arguments[0].name):
                function(*arguments[:taken])

        return call

    def _attach(self, loop: Loop) -> None:
        if self.task_name is not None:
            loop.task(self.task_name)


class NaNDetector(Callback):
    """Limits how many NaN or infinite steps a run survives.

    After such a step the loop goes back to its last finite state, and on to the next batch.

    Args:
        patience: Allow this many in the whole run, and stop with a warning at the next. Without
            `allow_rollback`, none is allowed.
    """

    _state_fields = ("failures",)

    def __init__(self, patience: int = 3, log: bool = True) -> None:
        super().__init__(log)
        self.patience, self.failures = integer(patience, "patience"), 0

    def task_start(self, task: Task) -> None:
        if task is task.loop.train_task:
            self._stop_if_spent(task)

    def _count_failure(self, task: Task, back_to: int) -> None:
        self.failures += 1
        self.say(task, f"NaN or infinity by step {task.step}: back to the state of step {back_to}")
        self._stop_if_spent(task)

    def _stop_if_spent(self, task: Task) -> None:
        if self.failures > (self.patience if task.loop.allow_rollback else 0):
            task.loop.stop("nan")
            warn(
                f"training stopped at step {task.step} after {self.failures} NaN or infinite "
                "step(s), with finite weights; check the data, lower lr or set clipnorm"
            )


class CheckpointEpoch(Callback):
    """Saves a checkpoint at regular intervals.

    Args:
        task_name: The task whose progress counts. `None` is the training task.
        freq: A share of an epoch, or a `Timer`.
    """

    _state_fields = ("since",)

    def __init__(
        self, task_name: str | None = None, freq: Timer | float = 1.0, log: bool = True
    ) -> None:
        super().__init__(log)
        self.task_name, self.freq = task_name, as_timer(freq)
        self.since = Timer.reading(None)

    def _attach(self, loop: Loop) -> None:
        self._task = loop.train_task if self.task_name is None else loop.task(self.task_name)

    def batch_end(self, task: Task, results: Results) -> None:
        if task.batch != task.batches:  # the last batch waits for the epoch's results
            self.epoch_end(task, results)

    def epoch_end(self, task: Task, results: Results) -> None:
        if task is self._task and self.freq.is_due(task, self.since):
            self.since = Timer.reading(task)
            task.loop.save()
