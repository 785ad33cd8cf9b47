"""`nnops import`: a whole ONNX or Keras model as an nnops file, checked against its own runtime."""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from nnops import interop
from nnops.archive import serialize
from nnops.cli import samples, terminal
from nnops.cli.arrays import ArrayFile
from nnops.cli.terminal import Report, brief, counted, say
from nnops.errors import ArgumentError, NNOpsError
from nnops.files import as_path
from nnops.graph.traversal import leaves
from nnops.interop.comparison import port_dtype
from nnops.interop.keras.reference import run_keras
from nnops.interop.models import framework_of
from nnops.interop.rnn import HintError
from nnops.ops import Model

_TOLERANCES = {"float16": 2e-2}  # of the largest output; the others have _TOLERANCE
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Job:
    source: Path
    weights: Path | None
    constants: dict[str, Any]
    input_shapes: dict[str, list[int | None]]

    @classmethod
    def of(
        cls, source: Path, weights: Path | None, constants: list[str], shapes: list[str]
    ) -> "Job":
        fixed = _by_name(constants, "--constant", _constant)
        return cls(
            as_path(source),
            weights and as_path(weights),
            fixed,
            _by_name(shapes, "--input-shape", _shape),
        )


def run(job: Job, destination: Path, override: bool, sample_files: list[Path]) -> Report:
    given = list(map(_array, sample_files))
    try:
        model = interop.import_model(
            job.source,
            weights=job.weights,
            constants=job.constants or None,
            input_shapes=job.input_shapes or None,
        )
    except (HintError, ArgumentError) as error:
        error.add_note(
            "Here, write --constant NAME=VALUE for constants, --input-shape NAME=SIZES for "
            "input_shapes, and --weights FILE for weights."
        )
        raise
    sample = given or _made_up(model)
    comparison = _compared(job, model, sample) if sample else None
    is_right = not comparison or comparison["close"]
    if is_right:
        witness = sample if sample[1:] else next(iter(sample), None)
        serialize(model, destination, override=override, witness=witness)
    return {
        "source": str(job.source),
        "destination": str(destination),
        "inputs": [
            {"name": x.name, "shape": list(x.shape), "dtype": x.dtype.name}
            for x in leaves(model.inputs)
        ],
        "outputs": len(leaves(model.outputs)),
        "parameters": sum(math.prod(p.shape) for p in model.parameters),
        "witness": [list(x.shape) for x in sample] if sample else None,
        "comparison": comparison,
        "ok": is_right,
    }


def show(report: Report) -> None:
    if not report["ok"]:
        say(f"{_difference(report['comparison'])} That is more than rounding explains.")
        say("Nothing was written. If the input was made up, try a real one with --sample.")
        return
    say(f"Wrote {report['destination']}: {counted(report['parameters'], 'parameter')}.")
    for port in report["inputs"]:
        say(f"  input {brief(port['name'])}: {port['dtype']} {tuple(port['shape'])}")
    if report["witness"]:
        shapes = ", ".join(str(tuple(shape)) for shape in report["witness"])
        say(f"Its witness is an input of shape {shapes}.")
    if report["comparison"]:
        say(_difference(report["comparison"]))


def _difference(comparison: Report) -> str:
    largest = comparison["largest_difference"]
    amount = "in shape, or not finite" if largest is None else f"{largest:.2e}"
    return f"The largest difference from {comparison['runtime']} is {amount}."


def _made_up(model: Model) -> list[np.ndarray]:
    try:
        return samples.made_up(model)
    except NNOpsError as error:
        warnings.warn(
            f"the model runs on no input that could be made up ({error}), so the file has no "
            "witness and was not compared; give an input with --sample",
            stacklevel=1,
        )
        return []


def _compared(job: Job, model: Model, sample: list[np.ndarray]) -> Report | None:
    outputs = leaves(model(*sample, training=False))
    sample = [x.astype(port.dtype) for x, port in zip(sample, leaves(model.inputs), strict=True)]
    is_onnx = framework_of(job.source) == "onnx"
    runtime = "ONNX Runtime" if is_onnx else "Keras"
    try:
        expected = (
            _run_onnx(job, model, sample) if is_onnx else run_keras(job.source, job.weights, sample)
        )
    except Exception as error:  # each runtime has exception types of its own
        terminal.note(f"not compared with {runtime}, which fails on it: {brief(error)}")
        return None
    if expected is None:
        terminal.note(f"not compared: no {runtime} that safely reads this file is installed")
        return None
    gaps = [_gap(*pair) for pair in zip(outputs, expected, strict=True)]
    largest = max(gap for gap, _ in gaps)
    return {
        "runtime": runtime,
        "largest_difference": largest if math.isfinite(largest) else None,
        "close": all(gap <= allowed for gap, allowed in gaps),
    }


def _gap(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """The largest difference, and how large it may be. NaN matches NaN here."""
    if found.shape != expected.shape:
        return math.inf, 0
    a, b = found.astype(np.float64), expected.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    gap = float(
        np.nan_to_num(np.abs(a[differs] - b[differs]), False, np.inf, np.inf).max(initial=0)
    )
    scale = float(np.abs(b[np.isfinite(b)]).max(initial=1e-2))
    return gap, scale * _TOLERANCES.get(found.dtype.name, _TOLERANCE)


def _run_onnx(job: Job, model: Model, sample: list[np.ndarray]) -> list[np.ndarray] | None:
    if find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    session = onnxruntime.InferenceSession(job.source, options, ["CPUExecutionProvider"])
    feeds = {x.name: array for x, array in zip(leaves(model.inputs), sample, strict=True)}
    for port in (*session.get_inputs(), *session.get_overridable_initializers()):
        if port.name in job.constants:
            feeds[port.name] = np.asarray(job.constants[port.name], port_dtype(port))
    return session.run(None, feeds)


def _by_name(texts: list[str], option: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    given = {}
    for text in texts:
        name, equals, value = text.rpartition("=")
        if not equals or name in given:
            raise ArgumentError(f"{option} is written NAME=VALUE, once for each name; got {text!r}")
        given[name] = parse(value)
    return given


def _constant(text: str) -> Any:
    if text.endswith(".npy"):
        return _array(Path(text))
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ArgumentError(
            f"a constant is a number, a list in brackets or a .npy file, got {text!r}"
        ) from None


def _shape(text: str) -> list[int | None]:
    sizes = [size.strip() for size in text.split(",") if text]
    if not all(size.isdecimal() or size.lower() in ("?", "none") for size in sizes):
        raise ArgumentError(f"a shape is written like 1,?,80, with ? for any size; got {text!r}")
    return [int(size) if size.isdecimal() else None for size in sizes]


def _array(path: Path) -> np.ndarray:
    with as_path(path).open("rb") as file:
        return ArrayFile.opened(file).read(None, 0, 0)
