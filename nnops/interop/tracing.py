"""An op as one program with named inputs and outputs, which is what a whole-model export needs."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnops.backend.functions import peek
from nnops.errors import ArgumentError, DTypeError, NNOpsError
from nnops.graph import Program, Spec, Tensor, is_placeholder, items, lower, make_placeholder
from nnops.graph.passes.rows import find_rows
from nnops.graph.program import reapplied, rewrite
from nnops.graph.spec import as_shape, is_integer
from nnops.graph.traversal import map_tensors, post_order, tensors_in, topological_order
from nnops.ops import Model, NNOps, calling, structure
from nnops.ops.traced import Traced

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
    if tensor.primitive == "item" and tensor.inputs[0].primitive == "rnn":
        return (None, "h", "c")[tensor.attrs["position"]]
    return None


def state_count(rnn: Tensor) -> int:
    return 2 if rnn.attrs["mode"] == "lstm" else 1


def trace(op: NNOps, input_shape: Any, lengths: bool, states: bool) -> Signature:
    if not isinstance(op, NNOps):
        raise DTypeError(f"expected an nnops op, got {type(op).__name__}. N.Model wraps a graph")
    if not op.is_built:
        raise ArgumentError(f"{op.name} has no weights to export yet; call it once first")
    args, kwargs = _first_call(op)
    if lengths and "lengths" not in kwargs:
        kwargs["lengths"] = make_placeholder(Spec((None,), np.dtype(np.int32)))
    if input_shape is None:
        (args, kwargs), results = _most_general(op, [args, kwargs])
    else:
        args[0] = _reshaped(args[0], input_shape)
        results = _evaluate(op, [args, kwargs])

    inputs: dict[str, Tensor] = {}
    for stem, value in [*(("x", arg) for arg in args), *kwargs.items()]:
        _name_each(inputs, stem, value)
    program = lower(list(inputs.values()), tensors_in(results), training=False)
    lowered = iter(program.outputs)
    outputs: dict[str, Tensor] = {}
    _name_each(outputs, "y", map_tensors(lambda _: next(lowered), results), inputs)
    inputs = dict(zip(inputs, program.inputs, strict=True))
    if states:
        program = _expose_states(program, inputs, outputs)
    batch_axes = find_rows(program).input_axes
    axes = {
        name: _axes(name, x, at) for (name, x), at in zip(inputs.items(), batch_axes, strict=True)
    }
    return Signature(program, list(inputs), list(outputs), axes, isinstance(results, dict))


def _first_call(op: NNOps) -> list[Any]:
    """`[args, kwargs]`, with fresh placeholders. Only a user's op can need more than its input."""
    calls = list(op._record.signatures.values())
    if isinstance(op, Traced):
        calls = [variant.signature() for variant in op._traced_code.variants]
    args, kwargs = calls[0] if calls else ([op._record.input], {})
    if isinstance(op, Traced):  # its traces are as general as can be, so start from real sizes
        args = [op._record.input, *args[1:]]
    return calling.stand_ins([list(args), dict(kwargs)])


def _reshaped(value: Any, shape: Any) -> Any:
    is_one_shape = isinstance(shape, Sequence) and all(n is None or is_integer(n) for n in shape)
    shapes = [shape] if is_one_shape else shape
    if isinstance(shape, dict) and isinstance(value, dict) and set(shape) == set(value):
        shapes = [shape[key] for key in value]
    if not isinstance(shapes, Sequence) or len(shapes) != len(tensors_in(value)):
        raise ArgumentError(f"input_shape needs a shape for each of {value!r}, got {shape!r}")
    remaining = iter(shapes)
    return map_tensors(lambda x: make_placeholder(Spec(as_shape(next(remaining)), x.dtype)), value)


def _evaluate(op: NNOps, arguments: list[Any]) -> Any:
    with calling.rehearsal():
        return calling.evaluate(op, arguments[0], arguments[1], training=False)[0]


def _most_general(op: NNOps, arguments: list[Any]) -> tuple[list[Any], Any]:
    """The call with as many axes left open as the op's code allows, and its results."""
    runs_user_code = any(member._runs_user_code() for member in structure.walk(op))
    for candidate in _loosenings(op, arguments):
        try:
            results = _evaluate(op, candidate)
        except Exception:  # The code needs one of these sizes. A real fault is raised again below.
            continue
        if _is_sound(op, results) and (
            not runs_user_code or _agrees(op, arguments, candidate, results)
        ):
            return candidate, results
    return arguments, _evaluate(op, arguments)


def _loosenings(op: NNOps, arguments: list[Any]) -> Iterator[list[Any]]:
    # A `Model` may have folded the sizes that its placeholders declare into its graph.
    models = [member for member in structure.walk(op) if isinstance(member, Model)]
    shapes = [spec.shape for model in models for spec in model.graph.inputs]
    pinned = {axis for shape in shapes for axis, size in enumerate(shape) if size is not None}

    def loosened(x: Tensor, axes: Collection[int]) -> Tensor:
        # The last axis holds features, except in a batch of indices.
        count = max(x.ndim - (x.dtype.kind == "f"), 1)
        free = set(range(count)).intersection(axes) - pinned
        return make_placeholder(
            Spec([None if a in free else n for a, n in enumerate(x.shape)], x.dtype)
        )

    for axes in (range(32), (0, 1), (0,), (1,)):
        yield map_tensors(lambda x: loosened(x, axes), arguments)  # noqa: B023


def _is_sound(op: NNOps, results: Any) -> bool:
    """Whether the results keep their ranks, and no weight matrix fixes a size that was hidden."""
    outputs = tensors_in(results)
    products = [node.inputs for node in topological_order(outputs) if node.primitive == "matmul"]
    return [y.ndim for y in outputs] == [y.ndim for y in tensors_in(op._record.output)] and all(
        (a.shape[-1] is None) == (b.shape[-2] is None) for a, b in products
    )


def _agrees(op: NNOps, arguments: list[Any], candidate: list[Any], results: Any) -> bool:
    """Whether hiding sizes left the code's meaning alone; `X.shape[1] or 1` would change it."""
    inputs, generator = tensors_in(arguments), np.random.default_rng(0)
    batch = next((x.shape[0] for x in inputs if x.ndim), None) or 2
    shapes = [
        [n if n is not None else 2 if a else batch for a, n in enumerate(x.shape)] for x in inputs
    ]
    samples = [
        np.asarray(generator.uniform(1, 2, s) - (x.dtype.kind != "f"), x.dtype)
        for x, s in zip(inputs, shapes, strict=True)
    ]
    try:
        expected = peek(inputs, tensors_in(_evaluate(op, arguments)), samples, training=False)[1]
    except NNOpsError:  # These samples do not suit it, so there is nothing to compare.
        return True
    found = peek(tensors_in(candidate), tensors_in(results), samples, training=False)[1]
    return len(found) == len(expected) and all(
        a.shape == b.shape and np.allclose(a, b, equal_nan=True)
        for a, b in zip(found, expected, strict=True)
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
    if name == "x" and x.ndim < 4:
        symbols[0 if batch_axis == 1 else 1] = "time"
    return [symbols.get(i, f"{name}_axis{i}") if n is None else n for i, n in enumerate(x.shape)]


def _expose_states(
    program: Program, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> Program:
    """Feed each RNN its first states and return its last, adding them to `inputs` and `outputs`."""
    if not program.find("rnn"):
        raise ArgumentError("states=True needs an op that holds an RNN")
    finals: list[list[Tensor]] = []

    def fed(node: Tensor, operands: list[Tensor]) -> list[Tensor] | None:
        if node.primitive != "rnn":
            return None
        for slot, stem in enumerate(("h0", "c0")[: state_count(node)], start=2):
            if not _is_fed(operands[slot]):
                rows, _, units = operands[slot].shape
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
