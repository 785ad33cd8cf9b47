"""A program compiled to one TensorFlow graph function."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import tensorflow as tf

from nnops import settings
from nnops.engines.tensorflow import pool_kernel, rnn, rnn_cudnn
from nnops.engines.tensorflow.checks import translated
from nnops.engines.tensorflow.evaluation import step
from nnops.engines.tensorflow.storage import DEVICES, storage_of
from nnops.engines.tensorflow.table import TABLE
from nnops.errors import FallbackWarning
from nnops.graph import Program, Tensor


def supports(node: Tensor) -> bool:
    return node.primitive in TABLE or node.primitive == "rnn"


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def compile_program(program: Program, device: str) -> "GraphFunction":
    limit_threads()
    return GraphFunction(program, device)


def limit_threads() -> None:
    """Pass a chosen thread count on. TensorFlow takes one only before it first runs."""
    threads = settings.current().threads
    in_force = tf.config.threading.get_intra_op_parallelism_threads() or settings.Settings().threads
    if threads == in_force:
        return
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(threads)
    except RuntimeError:
        warnings.warn(
            f"TensorFlow has already started with {in_force} threads, so threads={threads} "
            "applies to the C kernel alone",
            FallbackWarning,
            stacklevel=2,
        )


class GraphFunction:
    def __init__(self, program: Program, device: str) -> None:
        self._storages = {v: storage_of(v, device) for v in program.variables}
        self._assigned = [variable for variable, _ in program.updates]
        held = {variable: storage.held for variable, storage in self._storages.items()}
        rnn_choice = rnn.choose(program, device)
        self._tf32 = settings.current().tf32 if device == "gpu" else None
        self.implementation = {"device": device}
        if rnn_choice:
            self.implementation["rnn"] = ", ".join(sorted(set(rnn_choice.values())))

        def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(DEVICES[device]):
                return step(program, inputs, held, rnn_choice, pool_kernel.choose(program, device))

        signature = [tf.TensorSpec(node.shape.as_list(), node.dtype) for node in program.inputs]
        with tf.init_scope():
            self._function = tf.function(run, autograph=False).get_concrete_function(*signature)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        for variable, storage in self._storages.items():
            variable.refresh(storage)
        try:
            with nullcontext() if self._tf32 is None else rnn_cudnn.precision(self._tf32):
                results = self._function(*map(tf.constant, arrays))
        except tf.errors.OpError as error:
            raise translated(error) from error
        finally:
            # Ctrl-C can arrive just after the step has assigned, and reading back is always right.
            for variable in self._assigned:
                variable.changed_in(self._storages[variable])
        return [np.asarray(result.numpy()) for result in results]
