"""Printing: bars and tables on a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnops.backend.functions import Function
from nnops.errors import ArgumentError
from nnops.training.callbacks import Callback
from nnops.training.results import Results, Totals, checked_result, is_confusion_matrix, scalars
from nnops.training.tasks import Loop, Task
from nnops.validate import integer, number

if TYPE_CHECKING:
    from rich.console import Console

_REDRAW_SECONDS = 0.1
_MAX_PRINTED_CLASSES = 30

Labels = int | Iterable[object] | None
Values = Mapping[str, Any] | Iterable[tuple[str, Any]]


def class_names(labels: Labels) -> list[str] | None:
    """Names from `labels`, which is their count or the names themselves."""
    if isinstance(labels, Iterable):
        return list(map(str, labels))
    return None if labels is None else class_names(range(integer(labels, "labels", 1)))


def describe(results: Results) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in scalars(results).items())


def _terminal() -> "Console | None":
    """Where bars and tables are drawn. The small install has no rich, and prints plain lines."""
    if not find_spec("rich"):
        return None
    from rich.console import Console

    return console if (console := Console()).is_terminal else None


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    if console := _terminal():
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(title=Text(title), box=box.SIMPLE_HEAD, title_justify="left")
        for position, name in enumerate(header):
            table.add_column(Text(name), justify="right" if position else "left")
        for row in cells[1:]:
            table.add_row(*map(Text, row))
        console.print(table)
        return
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(title)
    for first, *rest in cells:
        print(f"  {first:{widths[0]}}", *map(str.rjust, rest, widths[1:]), sep="  ", flush=True)


def print_confusion(title: str, results: Results, labels: Sequence[str] | None) -> None:
    for name, matrix in results.items():
        if is_confusion_matrix(name, matrix) and len(matrix) <= _MAX_PRINTED_CLASSES:
            numbers = [str(i) for i in range(len(matrix))]
            names = labels if labels and len(labels) == len(matrix) else numbers
            rows = zip(numbers, names, matrix.tolist(), strict=True)
            print_table(
                f"{title} {name} (a row for each true class)",
                ["", *numbers],
                ([i if i == label else f"{i} {label}", *row] for i, label, row in rows),
            )


class _Bar:
    """A bar that vanishes when closed. It has no thread, and is drawn only on a terminal."""

    def __init__(self, label: str, total: float | None, is_shown: bool = True) -> None:
        self._drawn_at, self._bar = 0.0, None
        if is_shown and (console := _terminal()):
            from rich import progress
            from rich.table import Column

            rest = Column(ratio=1, no_wrap=True)  # on a narrow terminal, cut the values short
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=24),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[values]}", markup=False, table_column=rest),
                console=console,
                auto_refresh=False,
                transient=True,
                expand=True,
            )
            self._id = self._bar.add_task(label, total=total, values="")

    def draw(self, done: float, results: Callable[[], Results]) -> None:
        if self._bar is not None and time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
            self._bar.start()
            self._bar.update(self._id, completed=done, values=describe(results()), refresh=True)
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._bar is not None and self._drawn_at:
            self._bar.stop()
        self._bar = None


class Progbar:
    """A progress bar for a hand-written loop. It prints one line when it reaches `target`.

    As a context manager, it closes however the block ends.

    ```python
    with Progbar(len(x), name="epoch 1") as bar:
        for start, end in batching(64, len(x)):
            bar["loss"] = step(x[start:end])
            bar.add(end - start)
    ```

    Args:
        target: The amount of work, `None` if that is unknown, or an iterable to loop over through
            the bar.
        name: The label. `None` is `"Progress"`.
        verbose: 0 prints nothing.
    """

    def __init__(self, target: Any, name: str | None = None, verbose: int = 1) -> None:
        self._items = target if isinstance(target, Iterable) else None
        if self._items is not None:
            target = len(target) if isinstance(target, Sized) else None
        if target is not None:
            number(target, "target")
        self.target, self.name, self.verbose = target, name or "Progress", verbose
        self.reset()

    def reset(self) -> None:
        """Start again from nothing."""
        self.seen: float = 0
        self._totals: dict[str, Totals] = {}
        self._pending: Results = {}
        self._bar = _Bar(self.name, self.target, bool(self.verbose))
        self._started, self._is_open = time.monotonic(), True

    @property
    def means(self) -> Results:
        """Each reported value's mean, weighted by the amounts added."""
        return {name: totals.results([name])[name] for name, totals in self._totals.items()}

    def __setitem__(self, name: str, value: Any) -> None:
        """Report a value for the rows of the next `add` or `update`."""
        self._pending[name] = checked_result(name, value)

    def __getitem__(self, name: str) -> Any:
        return (self._pending | self.means)[name]

    def add(self, n: float = 1, values: Values = (), **named: Any) -> Self:
        """Move on by `n`, and report any values by name. A finished bar starts again."""
        number(n, "the amount added")
        for name, value in dict(values, **named).items():
            self[name] = value
        pending = self._pending
        if not self._is_open:
            self.reset()
        self._pending, self.seen = {}, self.seen + n
        for name, value in pending.items() if n else ():
            self._totals.setdefault(name, Totals({}, {})).add({name: value}, n, {})
        if self.target is not None and self.seen >= self.target:
            self.close()
        self._bar.draw(self.seen, lambda: self.means)
        return self

    def update(self, current: float, values: Values = (), **named: Any) -> Self:
        """Move to `current`, and report any values by name."""
        return self.add(current - (self.seen if self._is_open else 0), values, **named)

    def close(self) -> None:
        """Remove the bar and print its line, unless that has been done."""
        if self._is_open and self.verbose:
            self._bar.close()
            done = self.seen if self.target is None else f"{self.seen}/{self.target}"
            _print_line(f"{self.name} {done}", self.means, self._started)
        self._is_open = False

    def __iter__(self) -> Iterator[Any]:
        if self._items is None:
            raise ArgumentError("only a Progbar whose target is an iterable can be looped over")
        with self:
            for item in self._items:
                yield item
                self.add()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _print_line(label: str, results: Results, started: float) -> None:
    parts = [label, describe(results), f"({time.monotonic() - started:.1f} s)"]
    print("  ".join(filter(None, parts)), flush=True)


class Printer(Callback):
    """All that a loop prints."""

    def __init__(self, verbose: int, callbacks: Sequence[Callback]) -> None:
        self.verbose, self._callbacks = verbose, callbacks
        self._bar: _Bar | None = None
        self._shown: Task | None = None
        self._started: dict[str, float] = {}
        self._has_bars = verbose >= 2 and _terminal() is not None

    def line(self, message: str, verbose: int) -> None:
        if self.verbose >= verbose:
            self._close()
            print(message, flush=True)

    def task_start(self, task: Task) -> None:
        self._started[task.name] = time.monotonic()
        if self.verbose < 4:
            return
        self.line(f"Task {task.name}: {task.batches or 'unknown'} batches a pass", 4)
        if isinstance(task.func, Function):
            self.line(f"  inputs {task.func.inputs}, outputs {task.output_names}", 4)
            self.line(f"  runs on {task.func.implementation}", 4)
        if task is task.loop.train_task:
            names = [type(callback).__name__ for callback in self._callbacks]
            self.line(f"  {task.loop.epochs} epochs, seed {task.loop.seed}, callbacks {names}", 4)

    def epoch_start(self, task: Task, data: Any) -> None:
        self._started[task.name] = time.monotonic()

    def batch_end(self, task: Task, results: Results) -> None:
        if not self._has_bars:
            return
        if self._bar is None or task is not self._shown:
            self._close()
            self._bar, self._shown = _Bar(_label(task, task.epoch + 1), task.batches), task
        self._bar.draw(task.batch, lambda: task.totals.so_far(task.output_names))

    def epoch_end(self, task: Task, results: Results) -> None:
        self._close()
        if self.verbose >= 1:
            _print_line(_label(task, task.epoch), results, self._started[task.name])
        if self.verbose >= (2 if task is task.loop.eval_task else 3):
            print_confusion(task.name, results, task.loop.labels)

    def summarize(self, loop: Loop) -> None:
        ending = {"finished": "Finished", "interrupted": "Interrupted"}.get(loop.stop_reason or "")
        parts = [f"{ending or f'Stopped ({loop.stop_reason})'} at step {loop.step}"]
        if loop.best_step is not None and loop.allow_rollback:
            parts.append(f"the weights are the best ones, of step {loop.best_step}")
        if loop.checkpoint is not None:
            parts.append(f"the newest checkpoint is {loop.checkpoint}")
        self.line("; ".join(parts), 1)
        rows = [
            [f"{task.name} {name}", *(f"{v:.4g}" for v in (values[0], values[-1]))]
            for task in loop.tasks
            for name, values in task.history.items()
            if np.ndim(values[0]) == np.ndim(values[-1]) == 0
        ]
        if self.verbose >= 2 and rows:
            print_table("Summary", ["", "first pass", "last pass"], rows)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _label(task: Task, epoch: int) -> str:
    loop = task.loop
    if task is loop.train_task:
        return f"{task.name} epoch {epoch}/{loop.epochs}"
    return f"{task.name} at step {loop.step}" if task is loop.valid_task else task.name
