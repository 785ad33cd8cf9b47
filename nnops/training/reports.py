"""Callbacks that report a run: tables and plots, and TensorBoard logs."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.errors import import_optional
from nnops.files import as_path, replacing
from nnops.training.callbacks import Callback, listed
from nnops.training.checkpoints import PathLike
from nnops.training.progress import Labels, class_names, print_confusion, print_table
from nnops.training.results import Results, is_confusion_matrix, scalars
from nnops.training.tasks import Loop, Output, Task
from nnops.validate import integer

_MAX_ANNOTATED_CLASSES = 20
_REDRAW_SECONDS = 10  # a picture takes about half a second, and a pass may take far less


class EpochSummary(Callback):
    """Prints a table of the outputs at the end of a run, and can draw their curves.

    Args:
        task_name: One task or several. `None` is all.
        output_name: One output or several. `None` is all.
        save_path: Draw a picture here, and redraw it as the run goes. It needs matplotlib, the
            `plot` extra.
        labels: Class names, or `None` for the loop's. With them it also shows the newest confusion
            matrix.
    """

    chief_only = True

    def __init__(
        self,
        task_name: str | Sequence[str] | None = None,
        output_name: Output | Sequence[Output] | None = None,
        save_path: PathLike | None = None,
        labels: Labels = None,
        log: bool = True,
    ) -> None:
        super().__init__(log)
        self._task_names, self._outputs = listed(task_name), listed(output_name)
        self.save_path = None if save_path is None else as_path(save_path)
        self.labels = class_names(labels)
        self._tasks: list[Task] = []
        self._is_stale, self._drawn_at = False, -math.inf

    def _attach(self, loop: Loop) -> None:
        self._tasks = [loop.task(name) for name in self._task_names] or loop.tasks
        self.labels = self.labels or loop.labels
        if all(task.outputs for task in self._tasks):
            for output in self._outputs:
                having = [task for task in self._tasks if task.has_output(output)]
                (having or self._tasks)[0].output_name(output)
        if self.save_path is not None:
            import_optional("matplotlib", "EpochSummary's picture", "plot")

    def _curves(self, task: Task) -> dict[str, list[float]]:
        names = [task.output_name(output) for output in self._outputs if task.has_output(output)]
        chosen = {k: v for k, v in task.history.items() if k in names or not self._outputs}
        return {name: values for name, values in chosen.items() if not any(map(np.ndim, values))}

    def epoch_end(self, task: Task, results: Results) -> None:
        self._is_stale |= task in self._tasks
        if time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
            self._redraw()

    def _redraw(self) -> None:
        if self.save_path is not None and self._is_stale:
            with replacing(self.save_path) as draft:
                self.figure().savefig(draft, dpi=120)
            self._is_stale, self._drawn_at = False, time.monotonic()

    def task_end(self, task: Task, history: dict[str, list[Any]]) -> None:
        self._redraw()
        if not (self.log and task.loop.verbose and task in self._tasks and history):
            return
        curves = self._curves(task)
        rows = zip(task.history_steps, *curves.values(), strict=False)
        lines = ([step, *(f"{value:.4g}" for value in values)] for step, *values in rows)
        print_table(task.name, ["step", *curves], lines)
        if self.labels:
            print_confusion(task.name, {k: v[-1] for k, v in history.items()}, self.labels)

    def figure(self) -> Any:
        """The picture, as a matplotlib `Figure`."""
        figures = import_optional("matplotlib.figure", "EpochSummary's picture", "plot")
        names = list(dict.fromkeys(name for task in self._tasks for name in self._curves(task)))
        matrices = [
            (task.name, values[-1])
            for task in self._tasks
            for name, values in task.history.items()
            if self.labels and is_confusion_matrix(name, values[-1])
        ][-1:]
        panels = max(len(names) + len(matrices), 1)
        columns = min(panels, 2 if panels == 4 else 3)
        rows = -(-panels // columns)
        figure = figures.Figure(figsize=(5 * columns, 4.2 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
        for panel, name in zip(axes, names, strict=False):
            self._draw_curves(panel, name)
        for title, matrix in matrices:
            self._draw_matrix(axes[-1], title, matrix)
        return figure

    def _draw_curves(self, panel: Any, name: str) -> None:
        for position, task in enumerate(self._tasks):
            if values := self._curves(task).get(name):
                steps = task.history_steps[-len(values) :]
                panel.plot(steps, values, marker="o", ms=3, color=f"C{position}", label=task.name)
        panel.set(title=name, xlabel="step")
        panel.grid(alpha=0.3)
        panel.legend()

    def _draw_matrix(self, panel: Any, title: str, matrix: np.ndarray) -> None:
        shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        panel.set(title=f"{title} confusion matrix", xlabel="predicted", ylabel="true")
        if len(matrix) > _MAX_ANNOTATED_CLASSES:
            return
        ticks = range(len(matrix))
        names = self.labels if len(self.labels or ()) == len(matrix) else list(map(str, ticks))
        panel.set_xticks(ticks, names, rotation=45, ha="right", fontsize=8)
        panel.set_yticks(ticks, names, fontsize=8)
        for (row, column), value in np.ndenumerate(matrix):
            color = "white" if shares[row, column] > 0.5 else "black"
            panel.text(column, row, f"{value:g}", ha="center", va="center", color=color, size=7)


class TensorBoard(Callback):
    """Logs each pass's numbers under `log_dir/<task name>`, against the training step.

    It needs the `tensorboard` package. A resumed run tells TensorBoard to drop what was logged
    after its checkpoint.

    Args:
        every: Also log one training batch in this many, as `batch/<output>`.
    """

    chief_only = True

    def __init__(
        self, log_dir: PathLike = "logs", every: int | None = None, log: bool = True
    ) -> None:
        super().__init__(log)
        self.log_dir = as_path(log_dir)
        self.every = None if every is None else integer(every, "every", 1)
        self._writers: dict[str, Any] = {}

    def _attach(self, loop: Loop) -> None:
        self._events, self._files = (
            import_optional(f"tensorboard.{module}", "the TensorBoard callback")
            for module in ("compat.proto.event_pb2", "summary.writer.event_file_writer")
        )

    def task_start(self, task: Task) -> None:
        self._writers[task.name] = self._files.EventFileWriter(str(self.log_dir / task.name))
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        self._write(task, task.loop.step + 1, session_log=restart)

    def batch_end(self, task: Task, results: Results) -> None:
        if self.every and task is task.loop.train_task and task.step % self.every == 0:
            self._write_scalars(task, results, "batch/")

    def epoch_end(self, task: Task, results: Results) -> None:
        self._write_scalars(task, results, "")
        self._writers[task.name].flush()

    def _write_scalars(self, task: Task, results: Results, prefix: str) -> None:
        values = [{"tag": prefix + k, "simple_value": v} for k, v in scalars(results).items()]
        self._write(task, task.loop.step, summary={"value": values})

    def _write(self, task: Task, step: int, **content: Any) -> None:
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._writers[task.name].add_event(event)

    def _close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
