"""Choosing how an `rnn` node runs.

Each implementation is a module `rnn_<name>` with
`rnn(x, params, states, lengths, *, mode, units, layers, bidirectional) -> [y, h, c if LSTM]`.
"""

import importlib
from typing import Any

import tensorflow as tf

from nnops.engines.choosing import kernel_available
from nnops.engines.tensorflow import rnn_cudnn
from nnops.graph import Program, Tensor, topological_order
from nnops.graph.primitives.recurrent import states_and_lengths


def choose(program: Program, device: str | None) -> dict[Tensor, str]:
    """The implementation of each `rnn` node. With no device, the result is plain TensorFlow."""
    nodes = program.find("rnn")
    twice = differentiated_twice(program) if nodes else set()

    def implementation(node: Tensor) -> str:
        if device is None or node in twice or node.inputs[0].dtype != "float32":
            return "loop"
        if device == "gpu":
            return "cudnn" if rnn_cudnn.passes_self_check(node.attrs["mode"]) else "loop"
        return "kernel" if kernel_available() else "loop"

    return {node: implementation(node) for node in nodes}


def differentiated_twice(program: Program) -> set[Tensor]:
    """The nodes behind a gradient that is itself differentiated; only the loop can serve them."""
    losses = [node.inputs[0] for node in program.find("gradients")]
    inner = [node for node in topological_order(losses) if node.primitive == "gradients"]
    return set(topological_order(inner))


def run(
    implementation: str,
    program: Program,
    x: tf.Tensor,
    params: tf.Tensor,
    *rest: tf.Tensor,
    **attrs: Any,
) -> Any:
    if implementation == "cudnn":  # It must know beforehand whether to keep a tape.
        attrs["is_differentiated"] = bool(program.find("gradients"))
    module = importlib.import_module(f"nnops.engines.tensorflow.rnn_{implementation}")
    return module.rnn(x, params, *states_and_lengths(rest, attrs["mode"]), **attrs)
