"""Max pooling with its gradient in the C kernel. TensorFlow's own is ten times slower on a CPU."""

import functools
from typing import Any

import tensorflow as tf

from nnops import kernels
from nnops.engines.tensorflow import windows
from nnops.engines.tensorflow.custom_gradient import with_gradient
from nnops.engines.tensorflow.rnn import differentiated_twice
from nnops.graph import Program, Tensor


def choose(program: Program, device: str) -> set[Tensor]:
    """The `pool` nodes that can use it."""
    if device != "cpu" or not kernels.available() or not program.find("gradients"):
        return set()
    pools = program.find("pool")
    maxima = {node for node in pools if node.attrs["mode"] == "max" and node.dtype == "float32"}
    return maxima - differentiated_twice(program) if maxima else maxima


def max_pool(x: tf.Tensor, *, mode: str, **attrs: Any) -> tf.Tensor:
    y = windows.pool(x, mode=mode, **attrs)

    def backward(dy: tf.Tensor) -> list[tf.Tensor]:
        gradient = kernels.stoppable(functools.partial(kernels.max_pool_gradient, **attrs))
        dx = tf.numpy_function(gradient, [x, y, tf.convert_to_tensor(dy)], x.dtype, False)
        dx.set_shape(x.shape)
        return [dx]

    return with_gradient([x], [y], backward)[0]
