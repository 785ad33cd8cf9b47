"""Cutting an op's inputs into batches, where that provably leaves its outputs as they are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops import engines, settings
from nnops.cli import terminal
from nnops.errors import ArgumentError, NNOpsError
from nnops.graph import Program, Spec, lower, make_placeholder
from nnops.graph.passes.rows import Rows, find_rows
from nnops.graph.registry import label
from nnops.graph.spec import INT64, as_array, floatx
from nnops.graph.traversal import tensors_in, with_tensors
from nnops.module import calling, first_input
from nnops.ops import NNOps

_FAULTS = {
    "size": "uses the number of rows on",
    "arange": "numbers the rows of",
    "variable": "changes with each batch of",
    "opaque": "may combine the rows of",
}


class Cut(NamedTuple):
    inputs: int  # the batch axis of every input
    outputs: list[int] | None = None  # that of each output, if the graph shows it
    check: Callable[[Sequence[np.ndarray]], None] | None = None  # what only the data can show


def arranged(op: NNOps, values: Sequence[Any]) -> Any:
    """`values` in the list or dict that `op` was built for."""
    return with_tensors(first_input(op), values)


def find_cut(op: NNOps, specs: list[Spec], has_lengths: bool, given: int | None) -> Cut | None:
    """The first of axes 0 and 1 whose rows are independent. A `given` axis is taken on trust.

    `None` if a TensorFlow function hides the answer: only one whole batch is then surely right.
    """
    reasons: list[str] = []
    unproven = hiding = None
    for axis in (0, 1) if given is None else (given,):
        sizes = {spec.shape[axis] if axis < len(spec.shape) else None for spec in specs}
        if len(sizes) > 1 or None in sizes:
            shapes = " and ".join(str(spec.shape) for spec in specs)
            reasons.append(f"inputs of shape {shapes} do not share an axis {axis}")
            continue
        try:
            _program(op, specs, axis, has_lengths, *sizes)
        except NNOpsError:  # It takes one batch size only, or a real batch will say what is wrong.
            unproven = unproven or (None if reasons else Cut(axis))
            continue
        unproven = unproven if given is None else Cut(axis)
        try:
            rows = find_rows(_program(op, specs, axis, has_lengths, None), axis)
        except NNOpsError:
            reasons.append(f"it needs to know the size of axis {axis}")
            continue
        if (obstacle := rows.obstacle) is None:
            outputs = [rows.axis[y] for y in rows.program.outputs]
            return Cut(axis, outputs, _index_check(op, rows) if rows.own_rows else None)
        if obstacle in rows.mixers:
            hiding = obstacle if obstacle.primitive == "opaque" and not reasons else hiding
            fault = _FAULTS.get(obstacle.primitive, "combines the rows of")
            reasons.append(f"its {label(obstacle)} {fault} axis {axis}")
        else:
            position = rows.program.outputs.index(obstacle)
            reasons.append(f"its output {position} does not have one entry for each row")
    if unproven:
        return unproven
    if hiding is not None:
        terminal.note(f"running all rows at once: {reasons[0]}; if not, pass --batch-axis")
        return None
    raise _refusal(op, reasons[0])


def _index_check(op: NNOps, rows: Rows) -> Callable[[Sequence[np.ndarray]], None]:
    program, current = Program.of(rows.program.inputs, rows.strays()), settings.current()
    _, count_strays = engines.compile_program(program, current.engine, current.device)

    def check(batch: Sequence[np.ndarray]) -> None:
        if any(count_strays(list(map(as_array, batch, (x.dtype for x in program.inputs))))):
            raise _refusal(op, "its take reads from other rows")

    return check


def _refusal(op: NNOps, reason: str) -> ArgumentError:
    return ArgumentError(
        f"cannot run {op.name} in batches: {reason}; pass --batch-size 0 to run it all at once"
    )


def _program(
    op: NNOps, specs: list[Spec], axis: int, has_lengths: bool, rows: int | None
) -> Program:
    inputs = []
    for spec, built in zip(specs, tensors_in(first_input(op)), strict=True):
        shape = [rows if i == axis else n for i, n in enumerate(spec.shape)]
        keeps_dtype = built.dtype.kind == "f" or spec.dtype.kind != "f"
        inputs.append(make_placeholder(Spec(shape, built.dtype if keeps_dtype else floatx())))
    keywords = {"lengths": make_placeholder(Spec((rows,), INT64))} if has_lengths else {}
    _, outputs = calling.try_out(op, [[arranged(op, inputs)], keywords], False)
    program = lower([*inputs, *keywords.values()], tensors_in(outputs), training=False)
    # Each batch starts with no carried state.
    return program.rewritten(lambda node, new: new[1] if node.primitive == "carry" else None)
