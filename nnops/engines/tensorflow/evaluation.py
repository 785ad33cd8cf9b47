"""Applying a program to TensorFlow tensors, eagerly or inside a trace."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow import loop
from nnops.engines.tensorflow.checks import with_shape
from nnops.engines.tensorflow.table import TABLE, Row
from nnops.graph import Program, Tensor, Variable, constant_value
from nnops.graph.passes.gradients import translate
from nnops.graph.primitives.loops import size_sources
from nnops.graph.primitives.recurrent import with_forward_nodes
from nnops.graph.spec import covers

_TAPED = {"rnn_gradient": "rnn", "opaque_gradient": "opaque"}


def has_row(node: Tensor, rows: Mapping[str, Row] = TABLE) -> bool:
    return node.primitive in rows or node.primitive in (*loop.CONTROL, "debug_print")


def evaluate(
    program: Program,
    inputs: Sequence[tf.Tensor],
    read: Callable[[Variable], tf.Tensor],
    rows: Mapping[str, Row] = TABLE,
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The program's outputs, and the new value for each of its updates. Nothing is assigned.

    `read` gives a variable's value. The default rows are plain TensorFlow ops, and RNNs are loops.
    """
    program = translate(program, functools.partial(has_row, rows=rows))
    run = functools.partial(_results, program, read, rows)
    needs_graph = any(node.primitive == "opaque_gradient" for node in program.all_nodes())
    if tf.executing_eagerly() and needs_graph:
        run = tf.function(run, autograph=False)
    results = run(list(inputs))
    return results[: len(program.outputs)], results[len(program.outputs) :]


def _results(
    program: Program,
    read: Callable[[Variable], tf.Tensor],
    rows: Mapping[str, Row],
    inputs: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    program = with_forward_nodes(program)
    values: dict[Tensor, Any] = dict(zip(program.inputs, inputs, strict=True))
    forward = {node: node.inputs[0].inputs[0] for node in program.nodes if node.primitive in _TAPED}
    taped = set(forward.values())
    for node in program.nodes:
        if node in values:
            continue
        arguments, attrs = [values[tensor] for tensor in node.inputs], dict(node.attrs)
        if node in forward:
            arguments[0] = values[forward[node]]
        elif node.primitive in _TAPED.values():
            attrs["is_taped"] = node in taped
        elif node.primitive == "scatter_add":
            attrs["onto_zeros"] = _is_zeros(node.inputs[0])
        elif node.primitive == "scan":
            attrs["sizes"] = size_sources(node)

        if isinstance(node, Variable):
            value = read(node)
        elif (array := constant_value(node)) is not None:
            value = tf.constant(array)
        elif control := loop.CONTROL.get(node.primitive):
            value = control(
                lambda body, given: _results(body, read, rows, given), *arguments, **attrs
            )
        elif node.primitive == "debug_print":
            value = loop.debug_print(*arguments, **attrs)
        else:
            value = rows[node.primitive](*arguments, **attrs)
        if node.parts is None:
            value.set_shape(node.shape.as_list())
        values[node] = value
    return [values[node] for node in program.results]


def _is_zeros(node: Tensor) -> bool:
    value = constant_value(node.inputs[0]) if node.primitive == "broadcast_to" else None
    return value is not None and not value.any()


def step(
    program: Program,
    inputs: Sequence[tf.Tensor],
    held: Mapping[Variable, tf.Variable],
    rows: Mapping[str, Row] = TABLE,
) -> list[tf.Tensor]:
    """`evaluate`, then assign the updates once everything has been computed."""
    outputs, assigned = evaluate(program, inputs, lambda v: held[v].read_value(), rows)
    for position, (variable, new) in enumerate(program.updates):
        if not covers(variable.shape, new.shape):  # or the step would fail half assigned
            message = f"the update of {variable!r} has shape"
            assigned[position] = with_shape(assigned[position], variable.shape, message)
        if None in variable.shape:
            assigned[position] = _with_sizes_hidden(assigned[position], variable)
    if assigned:
        with tf.control_dependencies([tf.group(*outputs, *assigned)]):
            for (variable, _), new in zip(program.updates, assigned, strict=True):
                held[variable].assign(new, read_value=False)
    return outputs


def _with_sizes_hidden(value: tf.Tensor, variable: Variable) -> tf.Tensor:
    """Grappler would take a size that is assigned to be the variable's size before, too."""
    boxed = tf.raw_ops.OptionalFromValue(components=[value])
    (unboxed,) = tf.raw_ops.OptionalGetValue(
        optional=boxed, output_types=[value.dtype], output_shapes=[variable.shape.as_list()]
    )
    return unboxed
