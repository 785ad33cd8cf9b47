"""Running a program inside the user's own TensorFlow code."""

from collections.abc import Sequence

import tensorflow as tf

from nnops import settings
from nnops.engines import forking
from nnops.engines.tensorflow.evaluation import step
from nnops.engines.tensorflow.executable import has_gpu
from nnops.engines.tensorflow.storage import storage_of
from nnops.graph import Program, Variable


def as_tf_variable(variable: Variable) -> tf.Variable:
    """The `tf.Variable` behind `variable`. From now on a change to either shows in both."""
    storage = storage_of(
        variable, "gpu" if settings.current().device == "gpu" and has_gpu() else "cpu"
    )
    variable.lend(storage)
    return storage.held


def call_program(program: Program, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """One step in plain TensorFlow ops, which a tape can watch and a trace can keep."""
    forking.check_tensorflow()
    held = {variable: as_tf_variable(variable) for variable in program.variables}
    inputs = [tf.cast(x, node.dtype) for x, node in zip(inputs, program.inputs, strict=True)]
    return step(program, inputs, held)
