"""Run a model in ONNX Runtime, to compare with."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from nnops.errors import ArgumentError, import_optional
from nnops.interop.onnx.rnn import is_rnn

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession, NodeArg


def run_onnx(path: Path, inputs: Mapping[str, ArrayLike]) -> list[np.ndarray] | None:
    """The outputs for `inputs`, or `None` if ONNX Runtime is not installed."""
    if find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    ports = [*session.get_inputs(), *session.get_overridable_initializers()]
    feeds = {p.name: np.asarray(inputs[p.name], _dtype(p)) for p in ports if p.name in inputs}
    return session.run(None, feeds)


def run_batch_major(model: "ModelProto", source: str | bytes, x: np.ndarray) -> np.ndarray:
    """The first output of `model`, whose path or bytes are `source`, laid out as an op's is."""
    runtime = import_optional("onnxruntime", "Running an ONNX model", "onnx")
    session = runtime.InferenceSession(source, providers=["CPUExecutionProvider"])
    if not _is_time_major(model):
        return run_session(session, x)
    y = run_session(session, x.swapaxes(0, 1) if x.ndim == 3 else x)
    if _returns_raw_sequence(model):
        return y.transpose(2, 0, 1, 3).reshape(*x.shape[:2], -1)
    return y.swapaxes(0, 1) if y.ndim == 3 else y


def run_session(session: "InferenceSession", x: np.ndarray) -> np.ndarray:
    ports = session.get_inputs()
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise ArgumentError(f"compare feeds one input, but the ONNX model needs {names}")
    return session.run(None, {ports[0].name: np.ascontiguousarray(x, _dtype(ports[0]))})[0]


def _dtype(port: "NodeArg") -> np.dtype:
    element = port.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(np.float32 if element == "float" else element)


def _is_time_major(model: "ModelProto") -> bool:
    """Whether the model's input goes straight to an RNN that reads it as `[T, B, I]`."""
    inputs = {value.name for value in model.graph.input}
    return any(
        is_rnn(node)
        and node.input[0] in inputs
        and not any(item.name == "layout" and item.i for item in node.attribute)
        for node in model.graph.node
    )


def _returns_raw_sequence(model: "ModelProto") -> bool:
    """Whether the model's first output is an RNN node's own `Y`, `[T, dirs, B, H]`."""
    first = [value.name for value in model.graph.output[:1]]
    return any(is_rnn(node) and node.output[:1] == first for node in model.graph.node)
