"""`nnops import`: a whole ONNX or Keras model as an nnops file, checked against its own runtime."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnops import interop
from nnops.archive import serialize
from nnops.cli import samples, terminal
from nnops.cli.arrays import read_array
from nnops.cli.terminal import Report, brief, counted, say
from nnops.errors import ArgumentError, NNOpsError
from nnops.graph.traversal import leaves
from nnops.interop.comparison import largest_gap
from nnops.interop.keras.reference import run_keras
from nnops.interop.models import framework_of
from nnops.interop.onnx.reference import run_onnx
from nnops.interop.refusals import HintError
from nnops.ops import Model


@dataclass(frozen=True)
class Job:
    source: Path
    weights: Path | None
    constants: dict[str, Any]
    input_shapes: dict[str, list[int | None]]


def run(job: Job, destination: Path, override: bool, sample_files: list[Path]) -> Report:
    given = list(map(read_array, sample_files))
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
        if is_onnx:
            named = {x.name: array for x, array in zip(leaves(model.inputs), sample, strict=True)}
            expected = run_onnx(job.source, named | job.constants)
        else:
            expected = run_keras(job.source, job.weights, sample)
    except Exception as error:  # each runtime has exception types of its own
        terminal.note(f"not compared with {runtime}, which fails on it: {brief(error)}")
        return None
    if expected is None:
        terminal.note(f"not compared: no {runtime} that safely reads this file is installed")
        return None
    gaps = [largest_gap(*pair, floor=1e-2) for pair in zip(outputs, expected, strict=True)]
    largest = max(gap for gap, _ in gaps)
    return {
        "runtime": runtime,
        "largest_difference": largest if math.isfinite(largest) else None,
        "close": all(gap <= allowed for gap, allowed in gaps),
    }
