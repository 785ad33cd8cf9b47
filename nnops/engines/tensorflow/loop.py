"""Loops and branches as TensorFlow's: they export, compile with XLA, and work under a tape."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nnops.engines.tensorflow.checks import checked
from nnops.graph import Program
from nnops.graph.primitives.loops import Source, split_inputs

Run = Callable[[Program, Sequence[tf.Tensor]], list[tf.Tensor]]  # evaluates a body


def _scan(
    run: Run,
    *inputs: tf.Tensor,
    body: Program,
    carries: int,
    sequences: int,
    reverse: bool,
    sizes: list[list[Source]],
) -> list[tf.Tensor]:
    first, stepped, captures = split_inputs(inputs, carries, sequences)
    time = steps = tf.shape(stepped[0])[0]
    if unknown := [tf.shape(x)[0] for x in stepped if x.shape[0] is None and sequences > 1]:
        is_even = tf.stack(unknown) == next((x.shape[0] for x in stepped if x.shape[0]), time)
        time = steps = checked(time, is_even, message="a loop has sequences of different lengths")
    # A TensorArray cannot stack nothing, so it gets one entry that is dropped. That is zeros, or
    # where only the body knows its shape, the result of a step on zeros.
    may_be_empty = not stepped[0].shape[0] and bool(sizes)
    tries_a_step = may_be_empty and any(None in result for result in sizes)
    room = tf.maximum(time, 1) if may_be_empty else time
    if tries_a_step:
        steps = room
        stepped = [tf.pad(x, [[0, steps - time], *[[0, 0]] * (x.shape.rank - 1)]) for x in stepped]
    sources = [tf.TensorArray(x.dtype, steps).unstack(x) for x in stepped]

    def advance(i: tf.Tensor, state: list[tf.Tensor], stacks: list[tf.TensorArray]) -> Any:
        t = steps - 1 - i if reverse else i
        found = run(body, [*state, *(source.read(t) for source in sources), *captures])
        written = [stack.write(t, y) for stack, y in zip(stacks, found[carries:], strict=True)]
        return i + 1, _carried(body, state, found), written

    stacks = [tf.TensorArray(tf.as_dtype(y.dtype), room) for y in body.outputs[carries:]]
    for i, (_, *step) in enumerate(sizes if may_be_empty and not tries_a_step else ()):
        shape = [tf.shape(inputs[n[0]])[n[1]] if isinstance(n, tuple) else n for n in step]
        stacks[i] = stacks[i].write(0, tf.zeros(shape, stacks[i].dtype))
    _, last, stacks = tf.while_loop(
        lambda i, *_: i < steps,
        advance,
        (tf.constant(0), list(first), stacks),
        maximum_iterations=steps,
    )
    if tries_a_step:
        last = [tf.where(time > 0, new, old) for new, old in zip(last, first, strict=True)]
    return [*last, *(stack.stack()[:time] if may_be_empty else stack.stack() for stack in stacks)]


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
