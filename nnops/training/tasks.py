"""A task is a step function, its data, and how far it has got. A timer says when one is due."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from nnops.backend import misuse
from nnops.backend.functions import Function
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import is_integer
from nnops.training.checks import amount
from nnops.training.data import Batch, as_batches
from nnops.training.results import Results, Totals, checked_result, output_names, output_values
from nnops.training.scalars import Formula, Formulas

if TYPE_CHECKING:
    from nnops.training.loop import MainLoop


class Task:
    """What a hook is given first. `MainLoop` makes these.

    `epoch` counts the passes that have ended, `batch` the batches of this pass, and `step` and
    `samples` the batches and rows of all passes. `history` maps each output to its value in every
    pass, and `history_steps` holds the training step at which each ended.
    """

    def __init__(
        self, loop: "MainLoop", func: Any, data: Any, name: str, size: int, shuffle_level: int
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a task's name must be a non-empty string, got {name!r}")
        if not callable(func):
            raise DTypeError(f"the task {name!r} needs a function, got {type(func).__name__}")
        self.loop, self.func, self.name = loop, func, name
        self._inputs = func.inputs if isinstance(func, Function) else None
        self.output_names = output_names(func._structure) if isinstance(func, Function) else []
        self.outputs: dict[str, Tensor] = (
            dict(zip(self.output_names, func.outputs, strict=True)) if self.output_names else {}
        )
        self._formulas = _formulas(func) if isinstance(func, Function) else {}
        self._parts = list({x: x for f in self._formulas.values() for x, _ in f.parts})
        self._step = _with_outputs(func, self._parts) if self._parts else func
        self._returns_flat_list = _is_flat_list(self._step._structure if self.outputs else None)
        self.model: list[Tensor] = []  # its outputs, where the step does not show them
        self.data = data
        self.source = as_batches(data, self._inputs, size, shuffle_level, f"the data of {name!r}")
        self.prepare: Callable[[Batch], Batch] | None = None  # turns a batch into the step's inputs
        self.reset()

    def reset(self) -> None:
        self.epoch = self.batch = self.step = self.samples = 0
        self.history: dict[str, list[Any]] = {}
        self.history_steps: list[int] = []
        self.totals = Totals(self.outputs, self._formulas)
        self.source.reset()
        self._rest: Iterator[Batch] | None = None
        self._check_targets: misuse.TargetCheck | None = None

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
        return self._rest is not None

    def has_output(self, output: Any) -> bool:
        return self._find_output(output) is not None

    def output_name(self, output: Any) -> str:
        """The key in this task's results for a name, a tensor or a position."""
        if (name := self._find_output(output)) is None:
            raise ArgumentError(
                f"the task {self.name!r} has no output {output!r}; it has {self.output_names}"
            )
        return name

    def _find_output(self, output: Any) -> str | None:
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
        self._rest, self._check_targets = self.source.open(self.epoch, seed), None
        if not self.epoch and isinstance(func := self.func, Function):
            roots = [*func.outputs, *(new for _, new in func.updates)]
            misuse.check_mode(func.inputs, func.updates, func._mode())
            self._check_targets = misuse.TargetCheck(func.inputs, roots, func._mode()) or None

    def next_batch(self) -> Batch | None:
        assert self._rest is not None
        batch = next(self._rest, None)
        return batch if batch is None or self.prepare is None else self.prepare(batch)

    def run_batch(self, batch: Batch) -> tuple[Results, int]:
        """One step: its outputs by name, and the rows that they stand for."""
        if self._check_targets is not None:
            self._check_targets(self._step._arrays(batch, {}))
        returned = self._step(*batch)
        if self._returns_flat_list:
            values = returned
        else:
            values = output_values(returned)
            if values and not self.outputs:
                self.output_names = output_names(returned)
                for name, value in zip(self.output_names, values, strict=True):
                    if not hasattr(value, "__float__"):
                        checked_result(name, value)
        rows = len(batch[0]) if batch[0].ndim else 1
        self.batch, self.step, self.samples = self.batch + 1, self.step + 1, self.samples + rows
        self.parts = dict(zip(self._parts, values[len(self.outputs) :], strict=False))
        return dict(zip(self.output_names, values, strict=False)), rows

    def end_pass(self, training_step: int) -> Results:
        results = self.totals.results(self.output_names)
        for name, value in results.items():
            self.history.setdefault(name, []).append(value)
        self.history_steps.append(training_step)
        self.epoch, self.batch, self._rest = self.epoch + 1, 0, None
        self.totals = Totals(self.outputs, self._formulas)
        return results

    def get_state(self) -> dict[str, Any]:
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
        saved, now = state["layout"], self.source.layout()
        if saved != now and (state["batch"] is not None or saved.keys() != now.keys()):
            raise ArgumentError(
                f"the checkpoint's place in the data of {self.name!r} is for "
                f"{saved or 'an iterable'}, not {now or 'an iterable'}; resume with the same data"
            )

    def set_state(self, state: dict[str, Any], seed: int) -> None:
        self.epoch, self.batch = state["epoch"], state["batch"] or 0
        self.step, self.samples = state["step"], state["samples"]
        self.output_names = self.output_names or list(state["outputs"])
        self.history = {name: list(values) for name, values in state["history"].items()}
        self.history_steps = list(state["history_steps"])
        self.totals.set_state(state["totals"])
        self._rest = self.source.seek(state["data"], self.epoch, seed, state["batch"])

    def __repr__(self) -> str:
        return f"<task {self.name!r}, epoch {self.epoch}, batch {self.batch}>"


def _formulas(function: Function) -> dict[str, Formula]:
    """For each output whose mean over rows would depend on the batch size, its formula."""
    reader, names = Formulas(function), output_names(function._structure)
    found = zip(names, map(reader.over_batches, function.outputs), strict=True)
    return {name: formula for name, formula in found if formula}


def needs_parts(function: Function) -> bool:
    return bool(_formulas(function))


def _with_outputs(function: Function, more: list[Tensor]) -> Function:
    """A twin of `function` that returns one flat list, with `more` at its end."""
    twin = copy.copy(function)
    twin._structure = twin.outputs = [*function.outputs, *more]
    return twin


def _is_flat_list(outputs: Any) -> bool:
    return isinstance(outputs, list | tuple) and all(isinstance(x, Tensor) for x in outputs)


class Timer:
    """Every so many `batch`es, `epoch`s or `samples`, or every `percentage` of an epoch.

    `percentage=0.5` is half an epoch. Give one of them; with none it is once an epoch.
    """

    def __init__(
        self, batch: int = 0, epoch: float = 0, samples: int = 0, percentage: float = 0.0
    ) -> None:
        periods = {"batch": batch, "epoch": epoch, "samples": samples, "percentage": percentage}
        given = {unit: period for unit, period in periods.items() if amount(period, unit)}
        if len(given) > 1:
            raise ArgumentError(f"a Timer takes one period, got {given}")
        self.unit = next(iter(given), "epoch")
        self.period: float = given.get(self.unit, 1)

    def is_due(self, task: Task, since: dict[str, float]) -> bool:
        """Whether a period has ended since `task` stood at the `reading` called `since`."""
        key = _READINGS[self.unit]
        return self._periods(getattr(task, key)) > self._periods(since[key])

    @staticmethod
    def reading(task: Task | None) -> dict[str, float]:
        """Where `task` stands, in every unit. `None` stands at the start."""
        return {key: getattr(task, key, 0) for key in _READINGS.values()}

    def _periods(self, elapsed: float) -> int:
        return math.floor(elapsed / self.period + 1e-9)  # 0.3 / 0.1 is just under 3

    def __repr__(self) -> str:
        return f"Timer({self.unit}={self.period})"


_READINGS = {"batch": "step", "samples": "samples", "epoch": "progress", "percentage": "progress"}


def as_timer(freq: Any) -> Timer:
    """A number is a share of an epoch."""
    if isinstance(freq, Timer):
        return freq
    if not amount(freq, "a frequency that is not a Timer"):
        raise ArgumentError("a frequency must be above 0")
    return Timer(percentage=freq)
