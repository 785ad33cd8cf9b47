"""Another framework's whole model, as an ordinary op."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from nnops.errors import ArchiveNotFoundError, ArgumentError, DTypeError, IncompatibleWeightsError
from nnops.files import as_path
from nnops.interop.formats import package_of, sniff
from nnops.interop.keras.model import import_keras
from nnops.interop.onnx.importer.model import import_onnx
from nnops.interop.refusals import naming_source
from nnops.interop.torch.model import import_torch
from nnops.ops import Model

# The optional arguments that each kind of source takes.
_ARGUMENTS = {
    "onnx": ("constants", "input_shapes"),
    "keras": ("weights", "input_shapes"),
    "torch": ("example", "constants", "input_shapes"),
}
_KERAS_FILES = ("keras", "keras zip", "sharded", "json")
_WEIGHTS_ALONE = (
    "weights without a description of their model. Load them into the model, and pass that"
)
_NOT_MODELS = {
    "checkpoint": _WEIGHTS_ALONE,
    "npy": _WEIGHTS_ALONE,
    "npz": _WEIGHTS_ALONE,
    "safetensors": f"{_WEIGHTS_ALONE}. (Open an nnops file with N.deserialize.)",
    "torch": "a PyTorch file, which needs its code. Load the module, and pass it with example=",
    "zip": "a zip archive of other files. Unpack it first",
    None: "not an ONNX or Keras model",
}


def import_model(
    source: object,
    *,
    weights: str | os.PathLike[str] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    example: object = None,
) -> Model:
    """Turn a whole ONNX, Keras or PyTorch model into an `N.Model`.

    The result is an ordinary op: it saves without pickle, runs on the `exact` engine with no
    framework, trains, and exports again. It takes the source's inputs in their order and layout,
    so ONNX's images stay channels-first. It gives one array, or a list in the source's order.

    Args:
        source: An ONNX file or `ModelProto`; a Keras `.keras`, `.h5` or `.json` file, or a live
            Keras model or built layer; or a live PyTorch module.
        weights: For a Keras file, an `.h5`, a `.weights.h5`, or the `.weights.json` that lists
            shards. A `.json` model needs it. Any other uses its own weights by default.
        constants: For ONNX and PyTorch, values for inputs that should be fixed, such as a sample
            rate, by name. They are then no longer inputs.
        input_shapes: Shapes by input name, with `None` for any size. Give them where the source
            leaves open a rank, or a size that the import needs.
        example: For PyTorch, where it is required: a sample input, a tuple of them, or a dict by
            argument name.

    Raises:
        IncompatibleWeightsError: Parts of the model cannot be imported. One error lists them all.
    """
    with naming_source(source):
        source = as_path(source) if isinstance(source, str | os.PathLike) else source
        framework = framework_of(source)
        given = {
            "weights": weights,
            "constants": constants,
            "input_shapes": input_shapes,
            "example": example,
        }
        for name, value in given.items():
            if value is not None and name not in _ARGUMENTS[framework]:
                raise ArgumentError(
                    f"{name}= is not for {framework} models, which take "
                    f"{' and '.join(_ARGUMENTS[framework])}"
                )
        if framework == "onnx":
            return import_onnx(source, constants, input_shapes)
        if framework == "torch":
            return import_torch(source, example, constants, input_shapes)
        return import_keras(source, None if weights is None else as_path(weights), input_shapes)


def framework_of(source: object) -> str:
    """`"onnx"`, `"keras"` or `"torch"`, for a path or a live model."""
    if not isinstance(source, Path):
        if (package := package_of(source)) not in _ARGUMENTS:
            raise DTypeError(
                "expected a path, an ONNX model, a Keras model or a PyTorch module, "
                f"got {type(source).__name__}"
            )
        return str(package)
    if not source.exists():
        raise ArchiveNotFoundError(f"there is no file at {source}")
    if (kind := sniff(source)) is None and not source.is_file():
        raise IncompatibleWeightsError("it is a folder. Pass the ONNX or Keras file in it")
    if kind in _NOT_MODELS:
        raise IncompatibleWeightsError(f"it is {_NOT_MODELS[kind]}")
    return "keras" if kind in _KERAS_FILES else "onnx"
