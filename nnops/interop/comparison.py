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
from nnops.errors import ArgumentError, DTypeError
from nnops.files import as_path
from nnops.graph.traversal import leaves
from nnops.interop.formats import package_of, sniff
from nnops.interop.importing import import_rnn
from nnops.interop.onnx.reference import run_batch_major, run_session
from nnops.interop.onnx.standard import load
from nnops.interop.refusals import naming_source
from nnops.interop.torch.live import evaluating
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


def largest_gap(found: np.ndarray, expected: np.ndarray, floor: float) -> tuple[float, float]:
    """The largest difference of an import from its source, and how much rounding explains.

    That is a share of the largest output, or of `floor` if it is larger. NaN matches NaN here.
    """
    if found.shape != expected.shape:
        return math.inf, 0
    a, b = found.astype(np.float64), expected.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    gaps = np.nan_to_num(np.abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf)
    scale = float(np.abs(b[np.isfinite(b)]).max(initial=floor))
    return float(gaps.max(initial=0)), scale * (2e-2 if found.dtype == np.float16 else 1e-3)


def _run(model: Any, x: np.ndarray) -> ArrayLike:
    if isinstance(model, str | os.PathLike):
        path = as_path(model)
        with naming_source(path):
            graph = load(path) if sniff(path) == "onnx" else None
        if graph is not None:
            return run_batch_major(graph, str(path), x)
        model = deserialize(path) if is_archive(path) else import_rnn(path)
    package = package_of(model)
    if isinstance(model, NNOps):
        return _run_op(model, x)
    if package == "torch":
        return _run_torch(model, x)
    if package == "keras":
        return leaves(model(x, training=False))[0]
    if package == "onnx":
        return run_batch_major(model, model.SerializeToString(), x)
    if package == "onnxruntime":
        return run_session(model, x)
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


def _swapped(array: np.ndarray, time_major: bool) -> np.ndarray:
    return array.swapaxes(0, 1) if time_major and array.ndim == 3 else array
