"""Run two models, of any supported frameworks, on one input."""

import copy
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnops.archive import deserialize
from nnops.archive.source import is_archive
from nnops.errors import ArgumentError, DTypeError, import_optional
from nnops.files import as_path
from nnops.graph.traversal import leaves
from nnops.interop.importing import import_rnn
from nnops.interop.onnx import rnn as onnx
from nnops.interop.onnx.graph import load
from nnops.interop.rnn.torch import evaluating
from nnops.interop.sources import naming_source, package_of, sniff
from nnops.ops import NNOps


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if the outputs match, and prints as a sentence.

    Attributes:
        close: Whether the outputs have one shape, and `|a - b| <= atol + rtol * |b|` throughout.
        max_abs_error: The largest `|a - b|`, or infinity if the shapes differ.
        max_rel_error: The largest `|a - b| / |b|`, or infinity if the shapes differ.
        shapes: The shapes of the two outputs.
    """

    close: bool
    max_abs_error: float
    max_rel_error: float
    shapes: tuple[tuple[int, ...], tuple[int, ...]]

    def __bool__(self) -> bool:
        return self.close

    def __str__(self) -> str:
        if self.shapes[0] != self.shapes[1]:
            return f"the outputs differ in shape: {self.shapes[0]} and {self.shapes[1]}"
        return (
            f"the outputs {'match' if self.close else 'differ'}: the largest error is "
            f"{self.max_abs_error:.1e} absolute, {self.max_rel_error:.1e} relative"
        )


def compare(
    a: object, b: object, x: ArrayLike, rtol: float = 1e-4, atol: float = 1e-6
) -> Comparison:
    """Run two models on one input, outside training, and compare their first outputs.

    An ONNX or nnops file is run as it is. Any other path stands for its `import_rnn`, so to check
    an import, load the original in its own framework and pass that. NaN never matches.

    Args:
        a: An op, a Keras layer, a PyTorch module, an ONNX model or session, a function of an array,
            or a path.
        b: Another, which is the reference for `rtol`.
        x: A batch-major input, such as `[B, T, features]`. A bare time-major RNN has its input and
            output transposed.
    """
    first, second = (np.asarray(_run(model, np.asarray(x)), np.float64) for model in (a, b))
    shapes = first.shape, second.shape
    if first.shape != second.shape:
        return Comparison(False, math.inf, math.inf, shapes)
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.where(first == second, 0, np.abs(first - second))
        relative = np.where(error == 0, 0, error / np.abs(second))
    close = bool(np.allclose(first, second, rtol=rtol, atol=atol))
    return Comparison(close, float(error.max(initial=0)), float(relative.max(initial=0)), shapes)


def _run(model: Any, x: np.ndarray) -> ArrayLike:
    if isinstance(model, str | os.PathLike):
        path = as_path(model)
        with naming_source(str(path)):
            graph = load(path) if path.is_file() and sniff(path) == "onnx" else None
        if graph is not None:
            return _run_onnx(graph, str(path), x)
        model = deserialize(path) if is_archive(path) else import_rnn(path)
    package = package_of(model)
    if isinstance(model, NNOps):
        return _run_op(model, x)
    if package == "torch":
        return _run_torch(model, x)
    if package == "keras":
        return leaves(model(x, training=False))[0]
    if package == "onnx":
        return _run_onnx(model, model.SerializeToString(), x)
    if package == "onnxruntime":
        return _run_session(model, x)
    if not callable(model):
        raise DTypeError(f"compare takes two models or their paths, got a {type(model).__name__}")
    return leaves(model(x))[0]


def _run_op(op: NNOps, x: np.ndarray) -> np.ndarray:
    time_major = getattr(op, "time_major", False)
    twin = copy.deepcopy(op)  # so that a stateful op does not advance
    y = leaves(twin(_swapped(x, time_major), training=False))[0]
    if len(twin.parameters) > len(op.parameters):
        raise ArgumentError(f"{op.name} has no weights to compare yet; call it once first")
    return _swapped(y, time_major)


def _run_torch(module: Any, x: np.ndarray) -> np.ndarray:
    import torch

    time_major = isinstance(module, torch.nn.RNNBase) and not module.batch_first
    tensor = torch.tensor(_swapped(x, time_major).copy())
    if (like := next(module.parameters(), None)) is not None:
        tensor = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
    with evaluating(module), torch.no_grad():
        y = leaves(module(tensor))[0]
    return _swapped(y.double().cpu().numpy(), time_major)


def _run_onnx(model: Any, source: str | bytes, x: np.ndarray) -> np.ndarray:
    runtime = import_optional("onnxruntime", "Running an ONNX model", "onnx")
    session = runtime.InferenceSession(source, providers=["CPUExecutionProvider"])
    time_major = onnx.is_time_major(model)
    y = _run_session(session, _swapped(x, time_major))
    if time_major and onnx.returns_raw_sequence(model):
        return y.transpose(2, 0, 1, 3).reshape(*x.shape[:2], -1)
    return _swapped(y, time_major)


def _run_session(session: Any, x: np.ndarray) -> np.ndarray:
    ports = session.get_inputs()
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise ArgumentError(f"compare feeds one input, but the ONNX model needs {names}")
    return session.run(None, {ports[0].name: np.ascontiguousarray(x, port_dtype(ports[0]))})[0]


def port_dtype(port: Any) -> np.dtype:
    """The dtype of an ONNX Runtime session's input."""
    element = port.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(np.float32 if element == "float" else element)


def _swapped(array: np.ndarray, time_major: bool) -> np.ndarray:
    return array.swapaxes(0, 1) if time_major and array.ndim == 3 else array
