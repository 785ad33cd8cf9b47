"""The recurrence in the C kernel, as one TensorFlow node whose gradient is a second one."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nnops import kernels
from nnops.engines.tensorflow.custom_gradient import with_gradient
from nnops.engines.tensorflow.rnn_loop import checked_lengths


def rnn(
    x: tf.Tensor,
    params: tf.Tensor,
    states: Sequence[tf.Tensor],
    lengths: tf.Tensor | None,
    **attrs: Any,
) -> list[tf.Tensor]:
    stack = kernels.Stack(inputs=x.shape[2], **attrs)
    extra = [] if lengths is None else [checked_lengths(x, lengths)]
    inputs = [x, params, *states]
    return with_gradient(inputs, *_Node(stack, extra).forward(*inputs))


class _Node:
    """One use of the kernel in a trace.

    Its callbacks run only once the trace is complete. So they can see whether anything takes a
    gradient, and whether that of `x` is used, and skip the work if not.
    """

    def __init__(self, stack: kernels.Stack, lengths: list[tf.Tensor]) -> None:
        self._stack, self._lengths = stack, lengths
        self._state_count = 1 + (stack.mode == "lstm")
        self._is_differentiated = False

    def forward(self, *inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        stack, count = self._stack, self._state_count
        x, _, *states = inputs
        top = stack.tape_length - 1 - stack.directions  # where the tape has the last layer's output

        def run(x: np.ndarray, params: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
            tape: list[np.ndarray] | None = [] if self._is_differentiated else None
            lengths = rest[count] if self._lengths else None
            y, *final = stack.forward(x, stack.pack(params), rest[:count], lengths, tape)
            unused = range(stack.tape_length)
            return [*(tape or (y if i == top else np.empty(0, y.dtype) for i in unused)), *final]

        results = _call(run, [*inputs, *self._lengths], stack.tape_length + count)
        tape, outputs = results[:-count], [results[top], *results[-count:]]
        outputs[0].set_shape([*x.shape[:2], stack.directions * stack.units])
        for final, initial in zip(outputs[1:], states, strict=True):
            final.set_shape(initial.shape)
        return outputs, lambda *upstream: self._backward(inputs, tape, upstream)

    def _backward(
        self, inputs: Sequence[tf.Tensor], tape: Sequence[tf.Tensor], upstream: Sequence[Any]
    ) -> list[tf.Tensor]:
        self._is_differentiated = True
        stack, taped = self._stack, len(tape)

        def run(x: np.ndarray, params: np.ndarray, h0: np.ndarray, *rest: np.ndarray) -> Any:
            lengths, rest = (rest[-1], rest[:-1]) if self._lengths else (None, rest)
            needs_dx = bool(gradients[0].consumers())
            found = stack.backward(x, params, h0, lengths, rest[:taped], rest[taped:], needs_dx)
            return found if needs_dx else [np.empty(0, x.dtype), *found]

        dense = map(tf.convert_to_tensor, upstream)
        gradients = _call(run, [*inputs[:3], *tape, *dense, *self._lengths], len(inputs))
        for gradient, source in zip(gradients, inputs, strict=True):
            gradient.set_shape(source.shape)
        return gradients


def _call(function: Callable[..., Any], inputs: list[tf.Tensor], count: int) -> list[tf.Tensor]:
    # TensorFlow 2.20 keeps a callback as long as the process, and this one refers to its graph.
    tf.compat.v1.get_default_graph().add_to_collection("nnops/callbacks", function)
    weak = weakref.proxy(function)
    callback = kernels.stoppable(lambda *arrays: weak(*arrays))
    return tf.numpy_function(callback, inputs, [tf.float32] * count, stateful=False, name="rnn")
