"""`scan` as a TensorFlow loop: it exports, compiles with XLA, and differentiates under a tape."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nnops.graph import Program
from nnops.graph.primitives.loops import split_inputs


def scan(
    run: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]],
    *inputs: tf.Tensor,
    body: Program,
    carries: int,
    sequences: int,
    reverse: bool,
) -> list[tf.Tensor]:
    """`run` evaluates the body."""
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    time = steps = tf.shape(stepped[0])[0]
    may_be_empty = not stepped[0].shape[0]
    if may_be_empty:  # A TensorArray cannot stack nothing, so one step is taken and dropped.
        steps = tf.maximum(time, 1)
        stepped = [tf.pad(x, [[0, steps - time], *[[0, 0]] * (x.shape.rank - 1)]) for x in stepped]
    sources = [tf.TensorArray(x.dtype, steps).unstack(x) for x in stepped]

    def advance(i: tf.Tensor, state: list[tf.Tensor], stacks: list[tf.TensorArray]) -> Any:
        t = steps - 1 - i if reverse else i
        found = run([*state, *(source.read(t) for source in sources), *captures])
        return (
            i + 1,
            [tf.ensure_shape(new, old.shape) for new, old in zip(found, state, strict=False)],
            [stack.write(t, y) for stack, y in zip(stacks, found[carries:], strict=True)],
        )

    stacks = [tf.TensorArray(tf.as_dtype(y.dtype), steps) for y in body.outputs[carries:]]
    _, last, stacks = tf.while_loop(
        lambda i, *_: i < steps,
        advance,
        (tf.constant(0), list(first), stacks),
        maximum_iterations=steps,
    )
    results = [stack.stack() for stack in stacks]
    if not may_be_empty:
        return [*last, *results]
    finals = [tf.where(time > 0, new, old) for new, old in zip(last, first, strict=True)]
    return [*finals, *(y[:time] for y in results)]
