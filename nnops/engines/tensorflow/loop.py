"""Loops and branches as TensorFlow's: they export, compile with XLA, and work under a tape."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow.checks import checked
from nnops.graph import Program
from nnops.graph.primitives.loops import split_inputs

Run = Callable[[Program, Sequence[tf.Tensor]], list[tf.Tensor]]  # evaluates a body


def _scan(
    run: Run, *inputs: tf.Tensor, body: Program, carries: int, sequences: int, reverse: bool
) -> list[tf.Tensor]:
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    time = steps = tf.shape(stepped[0])[0]
    if unknown := [tf.shape(x)[0] for x in stepped if x.shape[0] is None and sequences > 1]:
        is_even = tf.stack(unknown) == next((x.shape[0] for x in stepped if x.shape[0]), time)
        time = steps = checked(time, is_even, message="a loop has sequences of different lengths")
    may_be_empty = not stepped[0].shape[0] and len(body.outputs) > carries
    if may_be_empty:  # A TensorArray cannot stack nothing, so one step is taken and dropped.
        steps = tf.maximum(time, 1)
        stepped = [tf.pad(x, [[0, steps - time], *[[0, 0]] * (x.shape.rank - 1)]) for x in stepped]
    sources = [tf.TensorArray(x.dtype, steps).unstack(x) for x in stepped]

    def advance(i: tf.Tensor, state: list[tf.Tensor], stacks: list[tf.TensorArray]) -> Any:
        t = steps - 1 - i if reverse else i
        found = run(body, [*state, *(source.read(t) for source in sources), *captures])
        written = [stack.write(t, y) for stack, y in zip(stacks, found[carries:], strict=True)]
        return i + 1, _carried(body, state, found), written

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


def _while(run: Run, *inputs: tf.Tensor, body: Program) -> list[tf.Tensor]:
    count = len(body.outputs)

    def advance(*state: tf.Tensor) -> list[tf.Tensor]:
        return _carried(body, state, run(body, [*state, *inputs[count:]]))

    return list(tf.while_loop(lambda goes_on, *_: goes_on, advance, list(inputs[:count])))


def _cond(
    run: Run, condition: tf.Tensor, *captures: tf.Tensor, if_true: Program, if_false: Program
) -> list[tf.Tensor]:
    sides = (lambda body=body: run(body, captures) for body in (if_true, if_false))
    return tf.nest.flatten(tf.cond(condition, *sides))


def _carried(body: Program, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The new carries, which TensorFlow would let change a size that is unknown."""
    found = []
    for before, after, x, y in zip(old, new, body.inputs, body.outputs, strict=False):
        is_same = None if x.sizes == y.sizes else tf.shape(before) == tf.shape(after)
        message = "a loop's carry changes its shape"
        sure = after if is_same is None else checked(after, is_same, message=message)
        found.append(tf.ensure_shape(sure, before.shape))
    return found


def debug_print(x: tf.Tensor, *, text: str) -> tf.Tensor:
    shown = tf.print(*[f"{text}:"][: bool(text)], x, output_stream=sys.stdout)
    with tf.control_dependencies([shown] if shown is not None else []):
        return tf.identity(x)


CONTROL: dict[str, Callable[..., list[tf.Tensor]]] = {"scan": _scan, "while": _while, "cond": _cond}
