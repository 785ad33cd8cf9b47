"""`nnops run`: a saved op over NumPy files, holding one batch in memory at a time."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from nnops.archive.source import FOLDER_FILE
from nnops.cli import terminal
from nnops.cli.arrays import ArrayFile
from nnops.cli.batches import REMEDY, Cut, arranged, find_cut
from nnops.cli.loading import load_op, silenced
from nnops.cli.outputs import Sink
from nnops.errors import ArgumentError, ShapeError
from nnops.files import as_path
from nnops.graph.traversal import leaves, tensors_in
from nnops.module import first_input
from nnops.module.batches import axis_of_rows
from nnops.ops import NNOps
from nnops.roles import CarriedState, has_roles


@dataclass
class Job:
    model: Path
    inputs: list[Path]
    outputs: list[Path]
    keywords: dict[str, Path]  # the call's arrays that have an entry for each row, on axis 0
    batch_size: int  # 0 for all at once
    batch_axis: int | None
    reset_states: bool


def run(job: Job, place: str | None, allow_pickle: bool, quiet: bool) -> terminal.Report:
    targets = _checked_targets(job)
    op = load_op(job.model, place, allow_pickle)
    _check_input_count(op, len(job.inputs))
    with ExitStack() as stack:
        stack.enter_context(_stopping_cleanly())

        def opened(path: Path) -> ArrayFile:
            return ArrayFile.opened(stack.enter_context(as_path(path).open("rb")))

        inputs = list(map(opened, job.inputs))
        keywords = {name: opened(path) for name, path in job.keywords.items()}
        sink = Sink(targets, stack)
        progress = stack.enter_context(_progress(quiet))
        with silenced():
            batches = _run_batches(op, inputs, keywords, job, sink, progress)
        return {"op": op.name, "batches": batches, "outputs": sink.publish()}


def show(report: terminal.Report) -> None:
    for output in report["outputs"]:
        member = "" if output["member"] is None else f" [{terminal.brief(output['member'])}]"
        terminal.say(f"Wrote {output['file']}{member}: {output['dtype']} {tuple(output['shape'])}")


def _run_batches(
    op: NNOps,
    inputs: list[ArrayFile],
    keywords: dict[str, ArrayFile],
    job: Job,
    sink: Sink,
    progress: Progress,
) -> int:
    def call(axis: int | None, start: int, stop: int) -> Any:
        batch = [file.read(axis, start, stop) for file in inputs]
        rows = None if axis is None else 0
        named = {name: file.read(rows, start, stop) for name, file in keywords.items()}
        results = op(arranged(op, batch), training=False, **named)
        if cut and cut.check:
            cut.check([*batch, *named.values()])
        return results

    if job.reset_states:
        op.reset_states()
    cut = _plan(op, inputs, keywords, job)
    if cut is None:
        results = call(None, 0, 0)
        sink.open(results, [y.shape for y in leaves(results)])
        sink.write([None] * len(leaves(results)), 0, 0, leaves(results))
        return 1

    total, axes = inputs[0].shape[cut.inputs], cut.outputs
    for name, file in keywords.items():
        if file.shape[:1] != (total,):
            raise ShapeError(f"{name} must have {total} rows, like the input, got {file.shape}")
    is_stateful = any(has_roles(variable, CarriedState) for variable in op.variables)
    task, starts = progress.add_task("", total=total), range(0, total, job.batch_size)
    for start in starts:
        stop = min(start + job.batch_size, total)
        results = call(cut.inputs, start, stop)
        if axes is None:
            axes = [axis_of_rows(y, stop - start, cut.inputs, REMEDY) for y in leaves(results)]
        if not start:
            pairs = zip(leaves(results), axes, strict=True)
            sink.open(
                results, [(*y.shape[:axis], total, *y.shape[axis + 1 :]) for y, axis in pairs]
            )
        sink.write(list(axes), start, stop, leaves(results))
        if is_stateful:  # the next rows are other sequences, and do not continue these
            op.reset_states()
        progress.update(task, completed=stop)
    return len(starts)


def _plan(
    op: NNOps, inputs: list[ArrayFile], keywords: dict[str, ArrayFile], job: Job
) -> Cut | None:
    """How to cut the inputs, or `None` to run them whole."""
    carried = [v.read() for v in op.variables if has_roles(v, CarriedState) and v.ndim == 3]
    if kept := max((state.shape[1] for state in carried), default=0):
        if not any(n and kept % n == 0 for n in inputs[0].shape[:2]):
            raise ShapeError(
                f"{op.name} was saved with the state of {kept} rows, and the input has shape "
                f"{inputs[0].shape}; pass --reset-states to start every row afresh"
            )
        return None  # these rows continue those that it was saved with
    candidates = [0, 1] if job.batch_axis is None else [job.batch_axis]
    sizes = [file.shape[axis] for file in inputs for axis in candidates if axis < len(file.shape)]
    if not job.batch_size or (job.batch_axis is None and max(sizes, default=0) <= job.batch_size):
        return None
    try:
        cut = find_cut(op, inputs, keywords, job.batch_axis)
    except ArgumentError:
        if job.batch_axis is None and all(f.shape[:1] <= (job.batch_size,) for f in inputs):
            return None  # one batch was all that was asked for
        raise
    return cut if cut and inputs[0].shape[cut.inputs] > job.batch_size else None


def _check_input_count(op: NNOps, count: int) -> None:
    built = first_input(op)
    if count != len(wanted := tensors_in(built)):
        shapes = [f"{x.dtype}{list(x.shape)}" for x in wanted]
        if isinstance(built, dict) and len(built) == len(wanted):
            shapes = [f"{key}: {shape}" for key, shape in zip(built, shapes, strict=True)]
        raise ArgumentError(
            f"{op.name} takes {terminal.counted(len(wanted), 'input')} ({', '.join(shapes)}), "
            f"got {count}"
        )


def _checked_targets(job: Job) -> list[Path]:
    """Outputs replace what is there, but never what the run reads."""
    model = as_path(job.model)
    read = [model, model / FOLDER_FILE, *job.inputs, *job.keywords.values()]
    taken = {os.path.realpath(as_path(path)) for path in read}
    for path in map(as_path, job.outputs):
        if os.path.realpath(path) in taken:
            raise ArgumentError(f"{path} is given twice; an output needs a path of its own")
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a regular file, so it cannot take an output")
        taken.add(os.path.realpath(path))
    return list(map(as_path, job.outputs))


def _progress(quiet: bool) -> Progress:
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        "rows",
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=quiet or not sys.stderr.isatty(),
    )


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Let `kill` unwind the stack as Ctrl-C does, so that the temporary files go."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
