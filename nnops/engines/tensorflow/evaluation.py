"""Applying a program to TensorFlow tensors, eagerly or inside a trace."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow import pool_kernel, rnn
from nnops.engines.tensorflow.checks import with_shape
from nnops.engines.tensorflow.table import TABLE
from nnops.graph import Program, Tensor, Variable, constant_value
from nnops.graph.spec import covers


def evaluate(
    program: Program,
    inputs: Sequence[tf.Tensor],
    read: Callable[[Variable], tf.Tensor],
    rnn_choice: Mapping[Tensor, str] | None = None,
    kernel_pools: Container[Tensor] = (),
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The program's outputs, and the new value for each of its updates. Nothing is assigned.

    `read` gives a variable's value. RNNs run as loops unless `rnn_choice` says otherwise.
    """
    values: dict[Tensor, Any] = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        if node in values:
            continue
        arguments = [values[tensor] for tensor in node.inputs]
        if isinstance(node, Variable):
            value = read(node)
        elif (array := constant_value(node)) is not None:
            value = tf.constant(array)
        elif node.primitive == "rnn":
            implementation = rnn_choice[node] if rnn_choice else "loop"
            value = rnn.run(implementation, program, *arguments, **node.attrs)
        elif node in kernel_pools:
            value = pool_kernel.max_pool(*arguments, **node.attrs)
        else:
            value = TABLE[node.primitive](*arguments, **node.attrs)
        if node.parts is None:
            value.set_shape(node.shape.as_list())
        values[node] = value
    return [values[node] for node in program.outputs], [values[new] for _, new in program.updates]


def step(
    program: Program,
    inputs: Sequence[tf.Tensor],
    held: Mapping[Variable, tf.Variable],
    rnn_choice: Mapping[Tensor, str] | None = None,
    kernel_pools: Container[Tensor] = (),
) -> list[tf.Tensor]:
    """`evaluate`, then assign the updates once everything has been computed."""
    outputs, assigned = evaluate(
        program, inputs, lambda v: held[v].read_value(), rnn_choice, kernel_pools
    )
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
