"""The recurrence through TensorFlow's `CudnnRNNV3`, which only a GPU can run."""

import functools
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from nnops.engines.tensorflow.checks import checked_lengths
from nnops.engines.tensorflow.evaluation import step
from nnops.engines.tensorflow.storage import DEVICES
from nnops.engines.tensorflow.table import TABLE, Row
from nnops.engines.tensorflow.tapes import Taped
from nnops.errors import FallbackWarning
from nnops.graph import Program, apply, as_tensor, geometry, items
from nnops.graph.backward import or_zeros, pull_back
from nnops.graph.primitives.recurrent import gradients_and_inputs, states_and_lengths

_SELF_CHECK_TOLERANCE = 1e-3  # above cuDNN's rounding, and far below any mistake in a layout

_switching = threading.RLock()


@contextmanager
def precision(tf32: bool) -> Iterator[None]:
    """Allow TF32 or not. TensorFlow has one switch for the process, read as each kernel starts."""
    config = tf.config.experimental
    with _switching:
        old = config.tensor_float_32_execution_enabled()
        config.enable_tensor_float_32_execution(tf32)
        try:
            yield
        finally:
            config.enable_tensor_float_32_execution(old)


def rnn(*inputs: tf.Tensor, is_taped: bool, **attrs: Any) -> Taped:
    if not is_taped:
        return Taped(_forward(*inputs, is_training=False, **attrs), None)
    sources = list(map(tf.identity, inputs))
    results = _forward(*sources, is_training=True, **attrs)
    return Taped(results, (sources, [results]))


def rnn_gradient(forward: Taped, *rest: tf.Tensor, needs_dx: bool, **attrs: Any) -> list[tf.Tensor]:
    """cuDNN's backward pass overwrites its tape, so each one after the first makes its own."""
    (sources, unspent), (given, _) = forward.tape, gradients_and_inputs(rest, attrs["mode"])
    results = unspent.pop() if unspent else _forward(*sources, is_training=True, **attrs)
    wanted = sources[not needs_dx : 1 + len(given)]
    return list(
        map(
            tf.convert_to_tensor, tf.gradients(results, wanted, list(given), stop_gradients=sources)
        )
    )


ROWS: dict[str, Row] = {"rnn": rnn, "rnn_gradient": rnn_gradient}


def _forward(
    x: tf.Tensor,
    params: tf.Tensor,
    *rest: tf.Tensor,
    mode: str,
    units: int,
    layers: int,
    bidirectional: bool,
    is_training: bool,
) -> list[tf.Tensor]:
    """The op checks the size of neither `params` nor `lengths`, so both are checked before it."""
    directions, width = 1 + bidirectional, x.shape[2]
    count = geometry.rnn_params_size(len(geometry.GATES[mode]), width, units, layers, directions)
    batch, time = tf.shape(x)[0], tf.shape(x)[1]
    states, lengths = states_and_lengths(rest, mode)
    ends = (
        tf.fill([batch], time)
        if lengths is None
        else tf.cast(checked_lengths(lengths, x), tf.int32)
    )
    real = tf.range(time)[:, None] < ends[:, None, None]

    def masked(sequences: tf.Tensor) -> tf.Tensor:
        return sequences if lengths is None else tf.where(real, sequences, 0.0)

    # cuDNN takes nothing empty. An empty batch or row gets one step, whose results are dropped.
    rows, steps = tf.maximum(batch, 1), tf.maximum(time, 1)
    spare = [0, rows - batch]
    # Batch-major calls always get the descriptor that allows ragged rows. The op then wants states
    # of shape [B, layers*dirs, H], but hands cuDNN their memory as [layers*dirs, B, H].
    first = [
        tf.reshape(tf.pad(state, [[0, 0], spare, [0, 0]]), [rows, layers * directions, units])
        for state in states
    ]
    padded = tf.pad(masked(x), [spare, [0, steps - time], [0, 0]])
    y, *last = tf.raw_ops.CudnnRNNV3(
        input=padded,
        input_h=first[0],
        input_c=first[1] if mode == "lstm" else 0.0,
        params=tf.ensure_shape(params, [count]),
        sequence_lengths=tf.maximum(tf.pad(ends, [spare]), 1),
        rnn_mode=mode,
        input_mode="linear_input",
        direction="bidirectional" if bidirectional else "unidirectional",
        is_training=is_training,
        time_major=False,
    )[: 1 + len(first)]
    y = tf.reshape(y, [rows, steps, directions * units])[:batch, :time]
    finals = [tf.reshape(state, [layers * directions, rows, units])[:, :batch] for state in last]
    ran = ends[:, None] > 0
    return [masked(y), *(tf.where(ran, new, old) for new, old in zip(finals, states, strict=True))]


@functools.cache
def passes_self_check(mode: str) -> bool:
    """Whether cuDNN agrees with the loop on a tiny awkward case. If not, a warning says so."""
    try:
        with precision(tf32=False), tf.init_scope():
            found, expected = _samples(mode)
    except tf.errors.OpError as error:
        problem = f"failed: {error.message.strip()}"
    else:
        if (difference := np.abs(found - expected).max()) <= _SELF_CHECK_TOLERANCE:
            return True
        problem = f"differs from the reference by {difference:.2g}"
    warnings.warn(
        f"TensorFlow's cuDNN {mode} {problem}. Using a slower TensorFlow loop instead; "
        'engine="torch" has its own way to cuDNN',
        FallbackWarning,
        stacklevel=2,
    )
    return False


def _samples(mode: str) -> list[np.ndarray]:
    """Every output and gradient of a stacked, bidirectional RNN on ragged rows, both ways."""
    batch, time, width, units, layers = 3, 4, 2, 5, 2
    count = geometry.rnn_params_size(len(geometry.GATES[mode]), width, units, layers, 2)
    shapes = [
        (batch, time, width),
        (count,),
        *[(2 * layers, batch, units)] * (1 + (mode == "lstm")),
    ]
    rng = np.random.default_rng(0)
    inputs = [as_tensor(rng.uniform(-0.5, 0.5, shape), "float32") for shape in shapes]
    attrs = {"mode": mode, "units": units, "layers": layers, "bidirectional": True}
    outputs = items(apply("rnn", *inputs, as_tensor([2, 0, time]), **attrs))
    slopes = pull_back([(y, apply("cos", y + 1)) for y in outputs], inputs)
    program = Program.of([], [*outputs, *map(or_zeros, slopes, inputs)])

    def sample(device: str, rows: Mapping[str, Row]) -> tf.Tensor:
        with tf.device(DEVICES[device]):
            return tf.concat([tf.reshape(y, [-1]) for y in step(program, [], {}, rows)], 0)

    found = tf.function(lambda: sample("gpu", {**TABLE, **ROWS}), autograph=False)()
    return [found.numpy(), sample("cpu", TABLE).numpy()]
