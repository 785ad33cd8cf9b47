"""An op as one program with named inputs and outputs, which is what a whole-model export needs."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnops.errors import ArgumentError, DTypeError
from nnops.graph import Program, Spec, Tensor, is_placeholder, items, lower, make_placeholder
from nnops.graph.passes.rows import find_rows
from nnops.graph.primitives.recurrent import states_and_lengths
from nnops.graph.program import reapplied, rewrite
from nnops.graph.spec import BOOL, as_shape
from nnops.graph.traversal import (
    map_tensors,
    post_order,
    tensors_in,
    topological_order,
    with_tensors,
)
from nnops.module import calling, structure
from nnops.module.capture import first_call
from nnops.module.generalizing import keeps_meaning, loosenings, most_general
from nnops.module.op import first_output
from nnops.ops import Model, NNOps
from nnops.ops.rnn import cell_states
from nnops.validate import is_integer

Axes = list[int | str]


@dataclass(frozen=True)
class Signature:
    """A program outside training, a name for each input and output, and the inputs' axes."""

    program: Program
    inputs: list[str]
    outputs: list[str]
    axes: dict[str, Axes]
    returns_dict: bool


def unique_name(stem: str, taken: Collection[str]) -> str:
    candidates = (f"{stem}_{number}" if number else stem for number in range(len(taken) + 1))
    return next(name for name in candidates if name not in taken)


def final_state_name(tensor: Tensor) -> str | None:
    """`"h"` or `"c"` if `tensor` is an RNN's final state."""
    if tensor.primitive == "item" and tensor.inputs[0].primitive in ("rnn", "masked_rnn"):
        return (None, "h", "c")[tensor.attrs["position"]]
    return None


def trace(
    op: NNOps, input_shape: Any, lengths: bool, states: bool, step_mask: bool = False
) -> Signature:
    if not isinstance(op, NNOps):
        raise DTypeError(f"expected an nnops op, got {type(op).__name__}. N.Model wraps a graph")
    if not op.is_built:
        raise ArgumentError(f"{op.name} has no weights to export yet; call it once first")
    args, kwargs = first_call(op)
    if lengths and "lengths" not in kwargs:
        kwargs["lengths"] = make_placeholder(Spec((None,), np.dtype(np.int32)))
    if step_mask and "step_mask" not in kwargs:
        kwargs["step_mask"] = make_placeholder(Spec((None, None), BOOL))
    if input_shape is None:
        (args, kwargs), results = _most_general(op, [args, kwargs])
    else:
        args[0] = _reshaped(args[0], input_shape)
        results = calling.try_out(op, [args, kwargs], False)[1]

    inputs: dict[str, Tensor] = {}
    for stem, value in [*(("x", arg) for arg in args), *kwargs.items()]:
        _name_each(inputs, stem, value)
    cells = cell_states(tensors_in(results)) if states else []
    for name, first, _ in cells:
        if not _is_fed(first):
            inputs[unique_name(f"{name}0", inputs)] = first
    wanted = [*tensors_in(results), *(ends.last for ends in cells)]
    program = lower(list(inputs.values()), wanted, training=False)
    outputs: dict[str, Tensor] = {}
    _name_each(outputs, "y", with_tensors(results, program.outputs), inputs)
    inputs = dict(zip(inputs, program.inputs, strict=True))
    if states:
        if not (cells or program.find("rnn") or program.find("masked_rnn")):
            raise ArgumentError("states=True needs an op that holds an RNN")
        for ends, last in zip(cells, program.outputs[len(outputs) :], strict=True):
            if last not in outputs.values():
                outputs[unique_name(ends.name, outputs)] = last
        program = _expose_states(program, inputs, outputs)
    batch_axes = find_rows(program).input_axes
    axes = {
        name: _axes(name, x, at) for (name, x), at in zip(inputs.items(), batch_axes, strict=True)
    }
    return Signature(program, list(inputs), list(outputs), axes, isinstance(results, dict))


def _reshaped(value: Any, shape: Any) -> Any:
    is_one_shape = isinstance(shape, Sequence) and all(n is None or is_integer(n) for n in shape)
    shapes = [shape] if is_one_shape else shape
    if isinstance(shape, dict) and isinstance(value, dict) and set(shape) == set(value):
        shapes = [shape[key] for key in value]
    if not isinstance(shapes, Sequence) or len(shapes) != len(tensors_in(value)):
        raise ArgumentError(f"input_shape needs a shape for each of {value!r}, got {shape!r}")
    remaining = iter(shapes)
    return map_tensors(lambda x: make_placeholder(Spec(as_shape(next(remaining)), x.dtype)), value)


def _most_general(op: NNOps, arguments: list[Any]) -> tuple[list[Any], Any]:
    """The call with as many axes left open as the op's code allows, and its results."""
    # A `Model` may have folded the sizes that its placeholders declare into its graph.
    models = [member for member in structure.walk(op) if isinstance(member, Model)]
    shapes = [spec.shape for model in models for spec in model.graph.inputs]
    pinned = {axis for shape in shapes for axis, size in enumerate(shape) if size is not None}

    def free(axes: Collection[int], x: Tensor) -> set[int]:
        # The last axis holds features, except in a batch of indices.
        return set(range(max(x.ndim - (x.dtype.kind == "f"), 1))).intersection(axes) - pinned

    def attempt(looser: list[Any]) -> tuple[list[Any], Any] | None:
        results = calling.try_out(op, looser, False)[1]
        is_right = _is_sound(op, results) and keeps_meaning(op, looser, arguments, modes=[False])
        return (looser, results) if is_right else None

    choices = [functools.partial(free, axes) for axes in (range(32), (0, 1), (0,), (1,))]
    found = most_general(attempt, loosenings(arguments, choices))
    return found or (arguments, calling.try_out(op, arguments, False)[1])


def _is_sound(op: NNOps, results: Any) -> bool:
    """Whether the results keep their ranks, and no weight matrix fixes a size that was hidden."""
    outputs = tensors_in(results)
    products = [node.inputs for node in topological_order(outputs) if node.primitive == "matmul"]
    return [y.ndim for y in outputs] == [y.ndim for y in tensors_in(first_output(op))] and all(
        (a.shape[-1] is None) == (b.shape[-2] is None) for a, b in products
    )


def _name_each(
    named: dict[str, Tensor], stem: str, value: Any, taken: Collection[str] = ()
) -> None:
    for key, part in value.items() if isinstance(value, dict) else [(None, value)]:
        for tensor in tensors_in(part):
            label = (
                re.sub(r"\W|^(?=\d)", "_", str(key)) if key else final_state_name(tensor) or stem
            )
            named[unique_name(label, [*named, *taken])] = tensor


def _axes(name: str, x: Tensor, batch_axis: int | None) -> Axes:
    # Equal symbols promise equal sizes, so only the batch axis shares one.
    symbols = {batch_axis: "batch"}
    if name in ("x", "step_mask") and x.ndim < 4:
        symbols[0 if batch_axis == 1 else 1] = "time"
    return [symbols.get(i, f"{name}_axis{i}") if n is None else n for i, n in enumerate(x.shape)]


def _expose_states(
    program: Program, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> Program:
    """Feed each RNN its first states and return its last, adding them to `inputs` and `outputs`."""
    finals: list[list[Tensor]] = []

    def fed(node: Tensor, operands: list[Tensor]) -> list[Tensor] | None:
        if node.primitive not in ("rnn", "masked_rnn"):
            return None
        states, _ = states_and_lengths(operands[2:], node.attrs["mode"])
        for slot, stem, state in zip((2, 3), ("h0", "c0"), states, strict=False):
            if not _is_fed(state):
                rows, _, units = state.shape
                operands[slot] = make_placeholder(Spec((rows, None, units), operands[0].dtype))
                inputs[unique_name(stem, inputs)] = operands[slot]
        finals.append(items(reapplied(node, operands)))
        return finals[-1]

    rebuilt = rewrite(program.nodes, fed)
    outputs.update({name: rebuilt[tensor] for name, tensor in outputs.items()})
    for _, *last in finals:
        for stem, state in zip("hc", last, strict=False):
            if state not in outputs.values():
                outputs[unique_name(stem, outputs)] = state
    read = Program.of(list(inputs.values()), list(outputs.values())).nodes
    updates = [(variable, rebuilt[new]) for variable, new in program.updates if variable in read]
    return Program.of(list(inputs.values()), list(outputs.values()), updates)


def _is_fed(state: Tensor) -> bool:
    """Whether the model itself computes `state` from its inputs, as a decoder's is."""
    values = post_order([state], lambda node: () if node.primitive == "size" else node.inputs)
    return any(map(is_placeholder, values))
