"""The rows that call the C kernel from a graph, for float32 on a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nnops import kernels
from nnops.engines.tensorflow import windows
from nnops.engines.tensorflow.checks import checked_lengths
from nnops.engines.tensorflow.table import Row
from nnops.engines.tensorflow.tapes import Taped
from nnops.graph.primitives.recurrent import gradients_and_inputs, states_and_lengths


def rnn(x: tf.Tensor, params: tf.Tensor, *rest: tf.Tensor, is_taped: bool, **attrs: Any) -> Taped:
    stack = kernels.Stack(inputs=x.shape[2], **attrs)
    states, lengths = states_and_lengths(rest, stack.mode)
    ends, count = [] if lengths is None else [checked_lengths(lengths, x)], len(states)

    def run(x: np.ndarray, params: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
        tape: list[np.ndarray] | None = [] if is_taped else None
        y, *finals = stack.forward(
            x, stack.pack(params), *states_and_lengths(rest, stack.mode), tape
        )
        return [*(tape or [y]), *finals]

    results = _call(
        run, [x, params, *states, *ends], count + (stack.tape_length if is_taped else 1)
    )
    tape = results[:-count]
    y = tape[-1 - stack.directions] if is_taped else tape[0]
    return Taped([y, *results[-count:]], (tape, ends))


def rnn_gradient(forward: Taped, *rest: tf.Tensor, needs_dx: bool, **attrs: Any) -> list[tf.Tensor]:
    given, (x, params, h0, *_) = gradients_and_inputs(rest, attrs["mode"])
    stack, (tape, ends), count = kernels.Stack(inputs=x.shape[2], **attrs), forward.tape, len(given)

    def run(x: np.ndarray, params: np.ndarray, h0: np.ndarray, *rest: np.ndarray) -> Any:
        tape, lengths = rest[count : count + stack.tape_length], rest[count + stack.tape_length :]
        return stack.backward(
            x, params, h0, next(iter(lengths), None), tape, rest[:count], needs_dx
        )

    return _call(run, [x, params, h0, *given, *tape, *ends], count + needs_dx)


def pool_gradient(x: tf.Tensor, y: tf.Tensor, dy: tf.Tensor, *, mode: str, **attrs: Any) -> Any:
    """For a maximum, TensorFlow's own is ten times slower."""
    if mode != "max" or x.dtype != tf.float32:
        return windows.pool_gradient(x, y, dy, mode=mode, **attrs)
    return _call(functools.partial(kernels.max_pool_gradient, **attrs), [x, y, dy], 1)[0]


def _call(function: Callable[..., Any], inputs: Sequence[tf.Tensor], count: int) -> list[tf.Tensor]:
    # TensorFlow 2.20 keeps a callback as long as the process, so none may refer to its graph.
    callback = kernels.stoppable(function)
    return tf.numpy_function(callback, inputs, [tf.float32] * count, stateful=False)


ROWS: dict[str, Row] = {"rnn": rnn, "rnn_gradient": rnn_gradient, "pool_gradient": pool_gradient}
