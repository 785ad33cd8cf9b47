"""The `onnx` package, and the facts of the standard that several readers and the writer need."""

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from nnops.errors import import_optional

if TYPE_CHECKING:
    from onnx import ModelProto

RECURRENT = ("LSTM", "GRU", "RNN")
# Each mode's node, and its activations for one direction. The first row of a node is its default.
NODES = {
    "lstm": ("LSTM", ["Sigmoid", "Tanh", "Tanh"]),
    "gru": ("GRU", ["Sigmoid", "Tanh"]),
    "rnn_tanh": ("RNN", ["Tanh"]),
    "rnn_relu": ("RNN", ["Relu"]),
}
# These rearrange their first input (`Concat`, all of them) and compute nothing.
REARRANGING = {
    *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Slice", "Split", "Concat", "Expand", "Tile"),
}


def onnx_module(name: str = "onnx") -> ModuleType:
    return import_optional(name, "An ONNX model", "onnx")


def load(path: Path) -> "ModelProto":
    return onnx_module().load(path, format="protobuf", load_external_data=False)


def modes_of(op_type: str) -> dict[str, list[str]]:
    """The modes of cuDNN that a node can have, the default first, with their activations."""
    return {mode: names for mode, (kind, names) in NODES.items() if kind == op_type}


def mode_with(op_type: str, activations: list[str], directions: int) -> str | None:
    """The mode that has these activations in every direction, if one does."""
    modes = modes_of(op_type)
    return next((mode for mode in modes if activations == modes[mode] * directions), None)
