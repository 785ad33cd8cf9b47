"""What a hook is given: a task, which is a step function and its data, and through it the loop."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnops.backend import misuse
from nnops.backend.functions import Function
from nnops.backend.optimizers import EMA
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_array
from nnops.training.data import Batch, as_batches
from nnops.training.results import (
    Results,
    Totals,
    checked_result,
    formulas,
    named_outputs,
    output_names,
    output_values,
)
from nnops.training.timers import Timer
from nnops.validate import is_integer

Output = str | int | Tensor  # by its name, its position or itself


class Task:
    """A step function and its data, as every hook is given them first. `MainLoop` makes these.

    Attributes:
        name (str): By default `"train"`, `"valid"` or `"eval"`.
        loop (MainLoop): The loop that runs it.
        epoch (int): The passes that have ended.
        batch (int): The batches run in this pass.
        step (int): The batches run in all passes.
        samples (int): The rows run in all passes.
        history (dict[str, list]): Each output's value in every pass.
        history_steps (list[int]): The training step at which each pass ended.
    """

    def __init__(
        self,
        loop: "Loop",
        func: Callable[..., Any],
        data: Any,
        name: str,
        size: int,
        shuffle_level: int,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a task's name must be a non-empty string, got {name!r}")
        if not callable(func):
            raise DTypeError(f"the task {name!r} needs a function, got {type(func).__name__}")
        self.loop, self.func, self.name = loop, func, name
        self.outputs = named_outputs(func) if isinstance(func, Function) else {}
        self.output_names = list(self.outputs)
        self._formulas = formulas(func) if isinstance(func, Function) else {}
        self.parts = {x: 0.0 for f in self._formulas.values() for x, _ in f.parts}
        self._prepare_call()
        self.model: list[Tensor] = []  # its outputs, where the step does not show them
        self.data = data
        inputs = func.inputs if isinstance(func, Function) else None
        self.source = as_batches(data, inputs, size, shuffle_level, f"the data of {name!r}")
        self.prepare: Callable[[Batch], Batch] | None = None  # turns a batch into the step's inputs
        self.reset()

    def _prepare_call(self) -> None:
        func = self.func
        self._twin: Function | None = None  # returns the parts too, at the end of one list
        if isinstance(func, Function) and self.parts:
            self._twin = func = copy.copy(func)
            func._structure = func.outputs = [*func.outputs, *self.parts]
        self._returns_flat_list = isinstance(func, Function) and func._structure == func.outputs
        self._run_unchecked: Callable[[Batch], list[Any]] | None = None

    def _set_function(self, func: Function) -> None:
        """Run the same graph by another function, such as one with other shards."""
        if func is not self.func:
            self.func = func
            self._prepare_call()

    def reset(self) -> None:
        """Go back to before the first pass."""
        self.epoch = self.batch = self.step = self.samples = 0
        self.history: dict[str, list[Any]] = {}
        self.history_steps: list[int] = []
        self.totals = Totals(self.outputs, self._formulas)
        self.source.reset()
        self._rest: Iterator[Batch] | None = None
        self._check_targets: Callable[[Batch], None] | None = None

    @property
    def batches(self) -> int | None:
        """The batches in a pass. For some iterables it is unknown until one has ended."""
        return self.source.batches

    @property
    def progress(self) -> float:
        """The epochs done, with the share of this one where its length is known."""
        return self.epoch + (min(self.batch / self.batches, 1) if self.batches else 0)

    @property
    def is_in_pass(self) -> bool:
        """Whether a pass has begun and not ended."""
        return self._rest is not None

    def has_output(self, output: Output) -> bool:
        """Whether the step has this output, given as a name, a tensor or a position."""
        return self._find_output(output) is not None

    def output_name(self, output: Output) -> str:
        """The key in this task's results for a name, a tensor or a position."""
        if (name := self._find_output(output)) is None:
            raise ArgumentError(
                f"the task {self.name!r} has no output {output!r}; it has {self.output_names}"
            )
        return name

    def _find_output(self, output: Output) -> str | None:
        for name, tensor in self.outputs.items():
            if tensor is output:
                return name
        if is_integer(output) and 0 <= output < len(self.output_names):
            return self.output_names[output]
        key = output.name if isinstance(output, Tensor) else output
        return key if key in self.output_names else None

    def check_data(self, seed: int) -> None:
        """Read the next batch ahead, so that bad data is refused before any step."""
        batch = self.source.peek(self.epoch, seed)
        if isinstance(self.func, Function):
            batch = batch if self.prepare is None else self.prepare(batch)
            try:
                self.func._arrays(batch, {})
            except (ArgumentError, DTypeError, ShapeError) as error:
                raise type(error)(f"the data of {self.name!r} does not fit: {error}") from None

    def begin_pass(self, seed: int) -> None:
        """Open the data for the next pass."""
        self._rest, self._check_targets = self.source.open(self.epoch, seed), None
        if not self.epoch and isinstance(func := self.func, Function):
            roots = [*func.outputs, *(new for _, new in func.updates)]
            if check := misuse.TargetCheck(func.inputs, roots, func._mode()):
                self._check_targets = lambda batch: check(func._arrays(batch, {}))
        # Checking each batch and arranging its outputs is a good part of a small model's step.
        step = self._twin or self.func
        self._run_unchecked = None
        if type(step) is Function and self.prepare is None and self.source.fits(step.inputs):
            dtypes = [tensor.dtype for tensor in step.inputs]
            self._run_unchecked = lambda batch: step._run(list(map(as_array, batch, dtypes)))

    def next_batch(self) -> Batch | None:
        """The step's next inputs, or `None` at the end of the pass."""
        assert self._rest is not None
        batch = next(self._rest, None)
        return batch if batch is None or self.prepare is None else self.prepare(batch)

    def run_batch(self, batch: Batch) -> tuple[Results, int]:
        """One step: its outputs by name, and the rows that they stand for."""
        if self._check_targets is not None:
            self._check_targets(batch)
        if self._run_unchecked is not None:
            values = returned = self._run_unchecked(batch)
        else:
            returned = (self._twin or self.func)(*batch)
            values = returned if self._returns_flat_list else output_values(returned)
        if values and not self.outputs:
            self.output_names = output_names(returned)
            for name, value in zip(self.output_names, values, strict=True):
                if not hasattr(value, "__float__"):
                    checked_result(name, value)
        rows = len(batch[0]) if batch[0].ndim else 1
        self.batch, self.step, self.samples = self.batch + 1, self.step + 1, self.samples + rows
        if self.parts:
            self.parts = dict(zip(self.parts, values[len(self.outputs) :], strict=True))
        return dict(zip(self.output_names, values, strict=False)), rows

    def end_pass(self, training_step: int) -> Results:
        """Add the pass's results to the history, and return them."""
        results = self.totals.results(self.output_names)
        for name, value in results.items():
            self.history.setdefault(name, []).append(value)
        self.history_steps.append(training_step)
        self.epoch, self.batch, self._rest = self.epoch + 1, 0, None
        self.totals = Totals(self.outputs, self._formulas)
        return results

    def get_state(self) -> dict[str, Any]:
        """The counters, the history and the place in the data, for a checkpoint."""
        return {
            "epoch": self.epoch,
            "batch": self.batch if self.is_in_pass else None,
            "step": self.step,
            "samples": self.samples,
            "outputs": list(self.output_names),
            "history": {name: list(values) for name, values in self.history.items()},
            "history_steps": list(self.history_steps),
            "totals": self.totals.get_state(),
            "layout": self.source.layout(),
            "data": self.source.get_state(),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        """Refuse a saved place that belongs to other data."""
        saved, now = state["layout"], self.source.layout()
        if saved != now and (state["batch"] is not None or saved.keys() != now.keys()):
            raise ArgumentError(
                f"the checkpoint's place in the data of {self.name!r} is for "
                f"{saved or 'an iterable'}, not {now or 'an iterable'}; resume with the same data"
            )

    def set_state(self, state: dict[str, Any], seed: int) -> None:
        """Take back what `get_state` returned."""
        self.epoch, self.batch = state["epoch"], state["batch"] or 0
        self.step, self.samples = state["step"], state["samples"]
        self.output_names = self.output_names or list(state["outputs"])
        self.history = {name: list(values) for name, values in state["history"].items()}
        self.history_steps = list(state["history_steps"])
        self.totals.set_state(state["totals"])
        self._rest = self.source.seek(state["data"], self.epoch, seed, state["batch"])

    def __repr__(self) -> str:
        return f"<task {self.name!r}, epoch {self.epoch}, batch {self.batch}>"


@dataclass
class Requests:
    stop: str | None = None
    save: bool = False
    rollback: bool = False
    interrupt: bool = False


class Loop:
    """A `MainLoop` as its callbacks see it: its tasks, its progress, and what they may ask."""

    seed: int
    verbose: int
    allow_rollback: bool
    labels: list[str] | None
    valid_freq: Timer
    epochs = 1
    valid_task: Task | None = None
    eval_task: Task | None = None
    best_step: int | None = None
    checkpoint: Path | None = None
    stop_reason: str | None = None
    _train_task: Task | None = None
    _requests: Requests | None = None
    _average: EMA | None = None  # whose averages a run's last checkpoint shows

    @property
    def train_task(self) -> Task:
        """The task that `set_train_task` made."""
        if self._train_task is None:
            raise ArgumentError("the loop has no training task; call set_train_task first")
        return self._train_task

    @property
    def tasks(self) -> list[Task]:
        """The training, validation and evaluation tasks, as far as they are set."""
        return [task for task in (self._train_task, self.valid_task, self.eval_task) if task]

    def task(self, name: str) -> Task:
        """The task of that name."""
        for task in self.tasks:
            if task.name == name:
                return task
        names = [task.name for task in self.tasks]
        raise ArgumentError(f"the loop has no task {name!r}; its tasks are {names}")

    @property
    def history(self) -> dict[str, dict[str, list[Any]]]:
        """`history[task name][output name]` lists that output's value in each pass."""
        return {task.name: task.history for task in self.tasks}

    @property
    def step(self) -> int:
        """The training batches run so far, those before a resumption included."""
        return self.train_task.step

    # A request takes effect once the batch, or the validation pass, has ended.

    def stop(self, reason: str = "stopped") -> None:
        """From a hook: end the run. A checkpoint is saved, from which it can be resumed."""
        self._pending().stop = self._pending().stop or reason

    def save(self) -> None:
        """From a hook: save a checkpoint."""
        self._pending().save = True

    def rollback(self) -> None:
        """From a hook: go back to the best model, if there is one and `allow_rollback` is on."""
        self._pending().rollback = self.allow_rollback

    def say(self, message: str, verbose: int = 1) -> None:
        """Print a line if the loop is at least that verbose."""
        raise NotImplementedError

    def _pending(self) -> Requests:
        if self._requests is None:
            raise ArgumentError("the loop is not running; ask this from a callback's hook")
        return self._requests
