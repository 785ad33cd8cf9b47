"""A program compiled to one TensorFlow graph function."""

import os
import warnings
from collections import ChainMap
from collections.abc import Sequence
from contextlib import nullcontext, suppress

import numpy as np
import tensorflow as tf

from nnops import cpus, kernels, settings
from nnops.engines import forking
from nnops.engines.tensorflow import kernel, rnn_cudnn
from nnops.engines.tensorflow.checks import translated
from nnops.engines.tensorflow.evaluation import has_row, step
from nnops.engines.tensorflow.storage import DEVICES, storage_of
from nnops.engines.tensorflow.table import TABLE
from nnops.errors import FallbackWarning
from nnops.graph import Program, Tensor
from nnops.graph.passes.decomposition import decompose

_FUSED = ("rnn", "rnn_gradient")
_ROWS = ChainMap({"all_reduce": lambda *parts, call: call(*parts)}, TABLE)


def supports(node: Tensor) -> bool:
    if node.primitive in _FUSED:
        return node.inputs[0].dtype == "float32" and (kernels.available() or has_gpu())
    return has_row(node, _ROWS)


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def compile_program(program: Program, device: str) -> "GraphFunction":
    limit_threads()
    return GraphFunction(program, device)


def limit_threads() -> None:
    """Pass a chosen thread count on. TensorFlow takes one only before it first runs."""
    threads, config = settings.current().threads, tf.config.threading
    quota = cpus.quota()  # which TensorFlow's own default ignores
    if quota and quota < (os.cpu_count() or 1) and not config.get_intra_op_parallelism_threads():
        with suppress(RuntimeError):  # It has started, and the user has asked for nothing.
            config.set_intra_op_parallelism_threads(threads)
            config.set_inter_op_parallelism_threads(threads)
    in_force = config.get_intra_op_parallelism_threads() or settings.Settings().threads
    if threads == in_force:
        return
    try:
        config.set_intra_op_parallelism_threads(threads)
        config.set_inter_op_parallelism_threads(threads)
    except RuntimeError:
        warnings.warn(
            f"TensorFlow has already started with {in_force} threads, so threads={threads} "
            "applies to the C kernel alone",
            FallbackWarning,
            stacklevel=2,
        )


def _rnn_kind(node: Tensor, device: str) -> str:
    if device == "gpu":
        return "cudnn" if rnn_cudnn.passes_self_check(node.attrs["mode"]) else "loop"
    return "kernel" if kernels.available() else "loop"


class GraphFunction:
    def __init__(self, program: Program, device: str) -> None:
        self._storages = {v: storage_of(v, device) for v in program.variables}
        self._assigned = [variable for variable, _ in program.updates]
        held = {variable: storage.held for variable, storage in self._storages.items()}
        self._tf32 = settings.current().tf32 if device == "gpu" else None
        self.implementation = {"device": device}
        kinds = {x: _rnn_kind(x, device) for x in program.all_nodes() if x.primitive in _FUSED}
        if kinds:
            self.implementation["rnn"] = ", ".join(sorted(set(kinds.values())))
        program = decompose(program, lambda node: kinds.get(node) != "loop")
        fast = rnn_cudnn.ROWS if device == "gpu" else kernel.ROWS if kernels.available() else {}

        def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(DEVICES[device]):
                return step(program, inputs, held, {**_ROWS, **fast})

        signature = [tf.TensorSpec(node.shape.as_list(), node.dtype) for node in program.inputs]
        self._supervisor = kernels.Supervisor()
        with tf.init_scope(), self._supervisor.tracing():
            self._function = tf.function(run, autograph=False).get_concrete_function(*signature)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        forking.check_tensorflow()
        for variable, storage in self._storages.items():
            variable.refresh(storage)
        try:
            with nullcontext() if self._tf32 is None else rnn_cudnn.precision(self._tf32):
                results = self._supervisor.run(
                    lambda: self._function(*map(tf.constant, arrays)),
                    sum(array.size for array in arrays),
                )
        except tf.errors.OpError as error:
            raise translated(error) from error
        finally:
            # Ctrl-C can arrive just after the step has assigned, and reading back is always right.
            for variable in self._assigned:
                variable.changed_in(self._storages[variable])
        return [np.asarray(result.numpy()) for result in results]
