"""Tell from its content what a file or object is, and list the RNNs in it."""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nnops.archive.source import as_path
from nnops.errors import (
    ArchiveNotFoundError,
    ArgumentError,
    DTypeError,
    IncompatibleWeightsError,
    NNOpsError,
)
from nnops.interop import arrays as files
from nnops.interop.arrays import Allowance, Arrays
from nnops.interop.formats import cntk, cudnn, keras, onnx, tf1, torch
from nnops.interop.hdf5 import open_hdf5
from nnops.interop.hints import Hints
from nnops.interop.returned import WeightList
from nnops.interop.torch_file import from_torch_file
from nnops.interop.weights import Found

FRAMEWORKS = ("torch", "keras", "keras_cudnn", "tf1", "cntk", "onnx", "cudnn")

_NAMING_SCHEMES = {
    "torch": torch.find,
    "tf1": tf1.find,
    "keras": keras.find_in_arrays,
    "cntk": cntk.find,
}
_SIGNATURES = {
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "zip",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "torch",  # before PyTorch 1.6
}
_CHECKPOINT_FOOTER = bytes.fromhex("57fb808b247547db")  # that of a LevelDB table


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def package_of(value: Any) -> str | None:
    """Which framework's class `value` is an instance of, found without importing any."""
    packages = {cls.__module__.partition(".")[0].removeprefix("tf_") for cls in type(value).__mro__}
    known = ("keras", "torch", "onnx", "onnxruntime")
    return next((package for package in known if package in packages), None)


@contextmanager
def open_rnns(source: Any, framework: str | None, hints: Hints) -> Iterator[list[Found]]:
    """The RNNs in `source`, which can be read until the block ends."""
    if framework is not None:
        if framework not in (*FRAMEWORKS, "keras2", "keras3", "keras2_cudnn"):
            raise ArgumentError(f"source must be one of {', '.join(FRAMEWORKS)}, got {framework!r}")
        framework = "keras" if framework.startswith("keras") else framework
    label = str(source) if is_path(source) else f"the {type(source).__name__}"
    with ExitStack() as resources, blaming(label):
        if is_path(source):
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


def checkpoint_prefix(path: Path) -> Path | None:
    """The prefix of the TensorFlow checkpoint that `path` names, is part of, or holds."""
    if path.name == "checkpoint" and path.is_file() and sniff(path) is None:
        return tf1.latest_checkpoint(path.parent)
    if path.is_dir():
        if (path / "checkpoint").is_file():
            return tf1.latest_checkpoint(path)
        indexes = sorted([*path.glob("*.index"), *path.glob("variables/variables.index")])
        if len(indexes) > 1:
            names = ", ".join(index.stem for index in indexes)
            raise IncompatibleWeightsError(f"it holds several checkpoints; name one of {names}")
        return indexes[0].with_suffix("") if indexes else None
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if Path(f"{prefix}.index").is_file() and (prefix != str(path) or not path.exists()):
        return Path(prefix)
    return None


def sniff(path: Path) -> str | None:
    """The container format of a file, by its first and last bytes."""
    with path.open("rb") as file:
        head = file.read(16)
        file.seek(max(path.stat().st_size - 8, 0))
        tail = file.read()
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < 1 << 32:
        return "safetensors"
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    if tail == _CHECKPOINT_FOOTER:
        return "checkpoint"
    if head.lstrip().startswith(b"{") and tail.rstrip().endswith(b"}"):
        return "json"
    # A protobuf has no signature, but a model starts with its small IR version, in field 1.
    return "onnx" if len(head) > 2 and head[0] == 0x08 and head[1] < 0x40 else None


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Name the source in each refusal, and make any parser's failure one."""
    try:
        yield
    except IncompatibleWeightsError as error:
        raise IncompatibleWeightsError(f"Cannot import {label}: {error}") from error.__cause__
    except (NNOpsError, PermissionError, Warning):
        raise
    except Exception as error:  # each parser has exception types of its own for a damaged file
        raise IncompatibleWeightsError(
            f"Cannot import {label}: it is damaged or not laid out as expected "
            f"({type(error).__name__}: {error})"
        ) from error


def _find_in_object(value: Any, framework: str | None, hints: Hints) -> list[Found]:
    package = package_of(value)
    value = value.by_name if isinstance(value, WeightList) else value
    if isinstance(value, Mapping):
        return _find_by_name(files.from_mapping(value), framework, hints)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return _find_by_name(files.from_mapping({"params": value}), framework, hints)
    if package not in ("keras", "torch", "onnx"):
        raise DTypeError(
            "expected a path, a Keras layer, a PyTorch module, an ONNX model, a dict of arrays "
            f"or a flat array, got {type(value).__name__}"
        )
    _expect(framework, package)
    if package == "onnx":
        return onnx.find(value, None, hints)
    return (keras.find_in_layer if package == "keras" else torch.find_in_module)(value, hints)


def _find_in_path(
    path: Path, framework: str | None, hints: Hints, resources: ExitStack
) -> list[Found]:
    model = None
    if (path / "model.weights.h5").is_file() and (path / "config.json").is_file():
        model = json.loads((path / "config.json").read_bytes())  # a `.keras` saved unzipped
        path /= "model.weights.h5"
    elif prefix := checkpoint_prefix(path):
        return _find_by_name(tf1.open_checkpoint(prefix), framework, hints)
    if not path.exists():
        raise ArchiveNotFoundError(f"there is no file or TensorFlow checkpoint at {path}")
    kind = sniff(path) if path.is_file() else None
    if framework == "cudnn" and path.is_file() and kind in (None, "onnx", "json"):  # mere guesses
        return cudnn.find(files.from_raw_floats(path), hints)
    allowance = Allowance(path.stat().st_size)
    weights: Path | io.BytesIO = path
    if kind == "zip":
        archive = resources.enter_context(zipfile.ZipFile(path))
        names = archive.namelist()
        if "config.json" in names and "model.weights.h5" in names:
            model = json.loads(_unzip(archive, "config.json", allowance))
            kind, weights = "hdf5", io.BytesIO(_unzip(archive, "model.weights.h5", allowance))
        elif any(name.endswith("/data.pkl") for name in names):
            kind = "torch"
        elif "config.json" in names:
            raise IncompatibleWeightsError(
                "it is a Keras model whose weights are sharded, or not in HDF5. Load it in Keras, "
                "and pass the model"
            )
        elif not any(name.endswith(".npy") for name in names):
            raise IncompatibleWeightsError("it is a zip archive of other files. Unpack it first")
        else:
            return _find_by_name(files.from_npz(archive, allowance), framework, hints)
    if kind == "hdf5":
        _expect(framework, "keras")
        file = resources.enter_context(open_hdf5(weights, allowance))
        return keras.find_in_hdf5(file, model, hints)
    if kind == "onnx":
        _expect(framework, "onnx")
        return onnx.find(onnx.load(path), path.parent, hints)
    if kind == "json":
        raise IncompatibleWeightsError(
            "it is JSON, such as a model's config or an index of shards, and has no weights. Pass "
            "the file of weights, or load the model in its framework and pass that"
        )
    if kind is None:
        raise IncompatibleWeightsError(
            "it is not a safetensors, PyTorch, Keras, TensorFlow checkpoint, ONNX or NumPy file. "
            "(Save a CNTK model's parameters with NumPy. For a cuDNN buffer of raw float32 values, "
            'pass source="cudnn".)'
        )
    opener = {
        "safetensors": files.from_safetensors,
        "torch": from_torch_file,
        "checkpoint": tf1.open_checkpoint,
        "npy": lambda path: {"params": files.from_npy(path)},
    }[kind]
    return _find_by_name(opener(path), framework, hints)


def _find_by_name(arrays: Arrays, framework: str | None, hints: Hints) -> list[Found]:
    schemes = [find for name, find in _NAMING_SCHEMES.items() if framework in (None, name)]
    found = [rnn for find in schemes for rnn in find(arrays, hints)]
    for name, find in _NAMING_SCHEMES.items():
        if not found and framework not in (None, "cudnn", name) and find(arrays, hints):
            raise IncompatibleWeightsError(
                f"it holds no {framework} LSTM, GRU or plain RNN, but one from {name}. "
                f"Pass source={name!r}, or none"
            )
    if not found and "_CHECKPOINTABLE_OBJECT_GRAPH" in arrays:
        raise IncompatibleWeightsError(
            "it is a TensorFlow 2 checkpoint, which does not describe its layers. Restore the "
            "Keras model from it, and pass that"
        )
    if not found and framework in (None, "cntk", "cudnn"):
        if isinstance(hints.prefix, str) and hints.prefix in arrays:
            return cudnn.find(arrays[hints.prefix], hints)
        if len(arrays) == 1:
            return cudnn.find(next(iter(arrays.values())), hints)
    return found


def _unzip(archive: zipfile.ZipFile, name: str, allowance: Allowance) -> bytes:
    size = archive.getinfo(name).file_size
    allowance.spend(name, size)
    with archive.open(name) as member:
        return member.read(size)


def _expect(framework: str | None, detected: str) -> None:
    if framework not in (None, detected):
        raise IncompatibleWeightsError(f"it comes from {detected}, not from source={framework!r}")
