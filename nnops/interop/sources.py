"""List the RNNs in a file or an object, with the reader that its format calls for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nnops import errors, validate
from nnops.errors import IncompatibleWeightsError
from nnops.files import as_path
from nnops.interop import arrays as readers
from nnops.interop.arrays import Arrays, from_mapping
from nnops.interop.formats import package_of, sniff
from nnops.interop.keras import rnn as keras
from nnops.interop.keras.files import open_file
from nnops.interop.keras.rnn_writer import WeightList
from nnops.interop.onnx import rnn as onnx
from nnops.interop.onnx.standard import load
from nnops.interop.refusals import HintError, naming_source
from nnops.interop.rnn import Candidate, Hints, cntk, cudnn
from nnops.interop.tensorflow import checkpoint
from nnops.interop.tensorflow import rnn as tf1
from nnops.interop.torch import rnn as torch
from nnops.interop.torch.files import from_torch_file

FRAMEWORKS = ("torch", "keras", "keras_cudnn", "tf1", "cntk", "onnx", "cudnn")

_NAMING_SCHEMES = {
    "torch": torch.find,
    "tf1": tf1.find,
    "keras": keras.find_in_arrays,
    "cntk": cntk.find,
}
_READERS = {
    "safetensors": readers.from_safetensors,
    "torch": from_torch_file,
    "checkpoint": checkpoint.read,
    "npy": readers.from_npy,
    "npz": readers.from_npz,
}
_UNREADABLE = {
    "sharded": "a Keras model whose weights are sharded, or not in HDF5. Load it in Keras, and "
    "pass the model",
    "zip": "a zip archive of other files. Unpack it first",
    "json": "JSON, such as a model's config or an index of shards, and has no weights. Pass the "
    "file of weights, or load the model in its framework and pass that",
    None: "not a safetensors, PyTorch, Keras, TensorFlow checkpoint, ONNX or NumPy file. (Save a "
    "CNTK model's parameters with NumPy. For a cuDNN buffer of raw float32 values, pass "
    'source="cudnn".)',
}


@contextmanager
def open_rnns(source: object, framework: str | None, hints: Hints) -> Iterator[list[Candidate]]:
    """The RNNs in `source`, which can be read until the block ends."""
    if framework in ("keras_cudnn", "keras2", "keras3", "keras2_cudnn"):
        framework = "keras"
    elif framework is not None:
        framework = validate.one_of(framework, FRAMEWORKS, "source", match_case=True)
    with ExitStack() as resources, naming_source(source):
        if isinstance(source, str | os.PathLike):
            found = _find_in_path(as_path(source), framework, hints, resources)
        else:
            found = _find_in_object(source, framework, hints)
        if not found:
            kind = f"{framework} " if framework else ""
            raise IncompatibleWeightsError(
                f"it holds no {kind}LSTM, GRU or plain RNN in the form that a framework gives its "
                "own. One that is quantized, or written out of other operations, is not recognized"
            )
        yield found


def _find_in_object(value: object, framework: str | None, hints: Hints) -> list[Candidate]:
    package = package_of(value)
    value = value.by_name if isinstance(value, WeightList) else value
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        value = {"params": value}
    if isinstance(value, Mapping):
        return _find_by_name(from_mapping(value), framework, hints)
    if package not in ("keras", "torch", "onnx"):
        raise errors.DTypeError(
            "expected a path, a Keras layer, a PyTorch module, an ONNX model, a dict of arrays "
            f"or a flat array, got {type(value).__name__}"
        )
    _expect(framework, package)
    if package == "onnx":
        return onnx.find(value, None, hints)
    return (keras.find_in_layer if package == "keras" else torch.find_in_module)(value, hints)


def _find_in_path(
    path: Path, framework: str | None, hints: Hints, resources: ExitStack
) -> list[Candidate]:
    kind = sniff(path)
    is_record = path.name == "checkpoint" and path.is_file() and kind is None
    if kind != "keras" and (prefix := checkpoint.find_prefix(path.parent if is_record else path)):
        kind, path = "checkpoint", prefix
    elif not path.exists():
        raise errors.ArchiveNotFoundError(f"there is no file or TensorFlow checkpoint at {path}")
    elif framework == "cudnn" and path.is_file() and kind in (None, "onnx", "json"):  # mere guesses
        return cudnn.find(readers.from_raw_floats(path), hints)
    if kind in _READERS:
        return _find_by_name(_READERS[kind](path), framework, hints)
    if kind in _UNREADABLE:
        error = HintError if kind is None else IncompatibleWeightsError
        raise error(f"it is {_UNREADABLE[kind]}")
    _expect(framework, "onnx" if kind == "onnx" else "keras")
    if kind == "onnx":
        return onnx.find(load(path), path.parent, hints)
    return keras.find_in_file(resources.enter_context(open_file(path, kind == "keras zip")), hints)


def _find_by_name(arrays: Arrays, framework: str | None, hints: Hints) -> list[Candidate]:
    by_scheme = {name: find(arrays, hints) for name, find in _NAMING_SCHEMES.items()}
    found = [rnn for name, own in by_scheme.items() if framework in (None, name) for rnn in own]
    if found:
        return found
    if framework != "cudnn" and (other := next(filter(by_scheme.get, by_scheme), None)):
        raise HintError(
            f"it holds no {framework} LSTM, GRU or plain RNN, but one from {other}. "
            f"Pass source={other!r}, or none"
        )
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in arrays:
        raise IncompatibleWeightsError(
            "it is a TensorFlow 2 checkpoint, which does not describe its layers. Restore the "
            "Keras model from it, and pass that"
        )
    flat = [array for name, array in arrays.items() if name == hints.prefix or len(arrays) == 1]
    return cudnn.find(flat[0], hints) if flat and framework in (None, "cntk", "cudnn") else []


def _expect(framework: str | None, detected: str) -> None:
    if framework not in (None, detected):
        raise HintError(f"it comes from {detected}, not from source={framework!r}")
