"""A whole model as a SavedModel."""

import inspect
import os
from pathlib import Path
from typing import Any

import numpy as np

from nnops import files
from nnops.errors import ArchiveExistsError, import_optional
from nnops.interop.signature import trace
from nnops.ops import NNOps
from nnops.roles import CarriedState, has_roles

_MEMBERS = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def export_saved_model(
    op: NNOps,
    path: str | os.PathLike[str],
    *,
    input_shape: Any = None,
    lengths: bool = False,
    states: bool = False,
    step_mask: bool = False,
) -> None:
    """Write what a built op computes outside training as a SavedModel, which loads without nnops.

    The loaded object is callable, and a stateful op stays stateful, with `reset_states()`.
    `input_shape`, `lengths`, `states` and `step_mask` are as for `export_onnx`, and the
    `serving_default` signature has the same names of inputs and outputs.

    Args:
        path: The folder to write. It may replace a SavedModel, but no folder that holds more.
    """
    tf = import_optional("tensorflow", "Exporting a SavedModel")
    from nnops.engines.tensorflow.evaluation import step

    signature = trace(op, input_shape, lengths, states, step_mask)
    program = signature.program
    # Copies, so that the export shares nothing with the live op.
    held = {
        variable: tf.Variable(
            variable.read(),
            shape=tf.TensorShape(variable.shape.as_list()),
            trainable=variable.is_learned,
        )
        for variable in program.variables
    }
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.Signature([inspect.Parameter(name, kind) for name in signature.inputs])
    specs = [
        tf.TensorSpec(x.shape.as_list(), x.dtype, name)
        for name, x in zip(signature.inputs, program.inputs, strict=True)
    ]

    def serve(*args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs = step(program, parameters.bind(*args, **kwargs).args, held)
        return dict(zip(signature.outputs, outputs, strict=True))

    def call(*args: Any, **kwargs: Any) -> Any:
        named = serve(*args, **kwargs)
        outputs = tuple(named.values())
        return named if signature.returns_dict else outputs if len(outputs) > 1 else outputs[0]

    def reset_states() -> None:
        for variable, copy in held.items():
            if has_roles(variable, CarriedState):
                copy.assign(np.zeros([size or 0 for size in variable.shape], variable.dtype))

    def traced(function: Any) -> Any:
        function.__signature__ = parameters
        return tf.function(function, input_signature=specs, autograph=False)

    module = tf.train.Checkpoint()  # a plain trackable; `tf.Module` reserves the names below
    module.variables = list(held.values())
    module.trainable_variables = [copy for copy in held.values() if copy.trainable]
    module.__call__ = traced(call)
    module.reset_states = tf.function(reset_states, input_signature=[], autograph=False)
    with files.replacing(path, _check_replaceable) as folder:
        tf.saved_model.save(module, str(folder), signatures=traced(serve))


def _check_replaceable(new: Path, old: Path) -> None:
    if not (new.is_dir() and old.is_dir()):
        files.check_file(new, old)
    elif not {item.name for item in old.iterdir()} <= _MEMBERS:
        raise ArchiveExistsError(f"{old} holds more than a SavedModel; choose another path")
