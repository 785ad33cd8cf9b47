"""Cutting an op's inputs into batches, where that provably leaves its outputs as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops import engines, settings
from nnops.errors import ArgumentError, NNOpsError, ShapeError
from nnops.graph import Program, Spec, Tensor, lower, make_placeholder
from nnops.graph.passes.rows import Rows
from nnops.graph.registry import label
from nnops.graph.spec import as_array
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.module import calling
from nnops.module.op import Op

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


class Hidden(NamedTuple):
    """A TensorFlow function hides the answer: only one whole batch is surely right."""

    reason: str


class SampleCall(NamedTuple):
    """A call with a placeholder for each array."""

    op: Op
    X: Any
    keywords: Mapping[str, Any]
    keyword_axes: Mapping[str, int]  # the batch axis of those that have one
    remedy: str  # what a refusal advises

    def refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(f"cannot run {self.op.name} in batches: {reason}; {self.remedy}")

    def resized_keywords(self, rows: int | None) -> dict[str, Any]:
        return {k: _resized(v, self.keyword_axes.get(k), rows) for k, v in self.keywords.items()}

    def program(self, axis: int, rows: int | None) -> Program:
        arguments = [[_resized(self.X, axis, rows)], self.resized_keywords(rows)]
        inputs, outputs = calling.try_out(self.op, arguments, False)
        program = lower(inputs, tensors_in(outputs), training=False)
        # Each batch starts with no carried state.
        return program.rewritten(lambda node, new: new[1] if node.primitive == "carry" else None)


def _resized(value: Any, axis: int | None, rows: int | None) -> Any:
    def one(x: Tensor) -> Tensor:
        shape = [rows if i == axis else size for i, size in enumerate(x.shape)]
        return make_placeholder(Spec(shape, x.dtype))

    return map_tensors(one, value)


def find_cut(call: SampleCall, axes: Sequence[int], is_trusted: bool = False) -> Cut | Hidden:
    """The first of `axes` whose rows are independent, or are said to be by one who `is_trusted`."""
    reasons: list[str] = []
    unproven = hiding = None
    shapes = [x.shape for x in tensors_in(call.X)]
    for axis in axes:
        sizes = {shape[axis] if axis < len(shape) else None for shape in shapes}
        if len(sizes) > 1 or None in sizes:
            listed = " and ".join(map(str, shapes))
            reasons.append(f"inputs of shape {listed} do not share an axis {axis}")
            continue
        try:
            call.program(axis, *sizes)
        except NNOpsError:  # It takes one batch size only, or a real batch will say what is wrong.
            unproven = unproven or (None if reasons else Cut(axis))
            continue
        unproven = Cut(axis) if is_trusted else unproven
        try:
            rows = _rows_of(call.program(axis, None))
        except NNOpsError:
            reasons.append(f"it needs to know the size of axis {axis}")
            continue
        if (obstacle := rows.obstacle) is None:
            outputs = [rows.axis[y] for y in rows.program.outputs]
            return Cut(axis, outputs, _index_check(call, rows) if rows.own_rows else None)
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
        return Hidden(reasons[0])
    raise call.refusal(reasons[0])


def _rows_of(program: Program) -> Rows:
    """Only the batch axis of each input is open."""
    return Rows(program, [x.shape.index(None) if None in x.shape else None for x in program.inputs])


def _index_check(call: SampleCall, rows: Rows) -> Callable[[Sequence[np.ndarray]], None]:
    program, current = Program.of(rows.program.inputs, rows.strays()), settings.current()
    _, count_strays = engines.compile_program(program, current.engine, current.device)

    def check(batch: Sequence[np.ndarray]) -> None:
        if any(count_strays(list(map(as_array, batch, (x.dtype for x in program.inputs))))):
            raise call.refusal("its take reads from other rows")

    return check


def axis_of_rows(output: np.ndarray, rows: int, input_axis: int, remedy: str) -> int:
    """For a cut whose graph does not show it."""
    axes = [axis for axis, size in enumerate(output.shape) if size == rows]
    if input_axis not in axes and len(axes) != 1:
        raise ShapeError(
            f"cannot tell which axis of an output of shape {output.shape} holds its {rows} rows; "
            f"{remedy}"
        )
    return input_axis if input_axis in axes else axes[0]
