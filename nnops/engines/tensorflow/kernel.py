"""The rows that call the C kernel from a graph, for float32 on a CPU, as plans of one node."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nnops import kernels, settings
from nnops.engines.exact.encoding import encode
from nnops.engines.exact.planner.plan import planned
from nnops.engines.tensorflow import windows
from nnops.engines.tensorflow.checks import checked_lengths
from nnops.engines.tensorflow.table import Row
from nnops.engines.tensorflow.tapes import Taped
from nnops.graph import Program, Spec, apply, items, make_placeholder
from nnops.graph.primitives.recurrent import gradients_and_inputs, states_and_lengths
from nnops.graph.spec import as_dtype


def rnn(x: tf.Tensor, params: tf.Tensor, *rest: tf.Tensor, is_taped: bool, **attrs: Any) -> Taped:
    states, lengths = states_and_lengths(rest, attrs["mode"])
    inputs = [x, params, *states, *([] if lengths is None else [checked_lengths(lengths, x)])]
    results = _call("taped_rnn" if is_taped else "rnn", inputs, attrs)
    return Taped(results[: 1 + len(states)], (results[1 + len(states) :], inputs))


def rnn_gradient(forward: Taped, *rest: tf.Tensor, **attrs: Any) -> list[tf.Tensor]:
    (tape, inputs), (given, _) = forward.tape, gradients_and_inputs(rest, attrs["mode"])
    operands = [*tape, forward[0], *given, *inputs]
    return _call("taped_rnn_gradient", operands, attrs | {"length": len(tape)})


def pool_gradient(x: tf.Tensor, y: tf.Tensor, dy: tf.Tensor, **attrs: Any) -> Any:
    """For a maximum, TensorFlow's own is ten times slower."""
    if attrs["mode"] != "max" or x.dtype != tf.float32:
        return windows.pool_gradient(x, y, dy, **attrs)
    return _call("pool_gradient", [x, y, dy], attrs)[0]


def _call(primitive: str, inputs: Sequence[tf.Tensor], attrs: dict[str, Any]) -> list[tf.Tensor]:
    given = [make_placeholder(Spec(x.shape.as_list(), as_dtype(x.dtype))) for x in inputs]
    node = apply(primitive, *given, **attrs)
    outputs = items(node) or [node]
    with planned(Program.of(given, outputs)) as plan:
        run = encode(plan).run
    # TensorFlow 2.20 keeps a callback as long as the process, so none may refer to its graph.
    callback = kernels.stoppable(lambda *arrays: run(list(arrays), [], settings.current().threads))
    results = tf.numpy_function(callback, inputs, [tf.float32] * len(outputs), stateful=False)
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape.as_list())
    return results


ROWS: dict[str, Row] = {"rnn": rnn, "rnn_gradient": rnn_gradient, "pool_gradient": pool_gradient}
