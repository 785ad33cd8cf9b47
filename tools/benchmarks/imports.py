"""Imported ONNX models against ONNX Runtime. MiniLM and ResNet-50 come from Hugging Face."""

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness, processes
from benchmarks.harness import Options, Table
from nnops import interop


class Row(NamedTuple):
    model: str
    shape: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"{self.model} {self.shape}"


ROWS = [
    Row("MiniLM", (1, 16)),
    Row("MiniLM", (8, 128)),
    Row("ResNet-50", (1, 3, 224, 224)),
    Row("ResNet-50", (8, 3, 224, 224)),
    Row("Denoiser", (1, 1, 257)),
]


def minilm_path() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def exported(module: Any, shapes: list[tuple[int, ...]], **options: Any) -> bytes:
    import torch

    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.zeros, shapes))
        torch.onnx.export(module.eval(), example, file := io.BytesIO(), dynamo=False, **options)
    return file.getvalue()


def resnet() -> Any:
    """`microsoft/resnet-50`, written out here so that no model library is needed."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    weights = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))

    def part(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}

    def conv(name: str, stride: int = 1) -> nn.Module:
        outputs, inputs, size, _ = weights[f"{name}.convolution.weight"].shape
        layers = (
            nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
            nn.BatchNorm2d(outputs),
        )
        for layer, kind in zip(layers, ("convolution", "normalization"), strict=True):
            layer.load_state_dict(part(f"{name}.{kind}."))
        return nn.Sequential(*layers)

    class Block(nn.Module):
        def __init__(self, name: str) -> None:
            super().__init__()
            stride = 2 if re.search(r"[123]\.layers\.0$", name) else 1
            self.convs = nn.ModuleList(
                conv(f"{name}.layer.{i}", [1, stride, 1][i]) for i in range(3)
            )
            self.shortcut = (
                conv(f"{name}.shortcut", stride) if name.endswith("0") else nn.Identity()
            )

        def forward(self, x: Any) -> Any:
            a, b, c = self.convs
            return (c(b(a(x).relu()).relu()) + self.shortcut(x)).relu()

    blocks = [
        Block(f"resnet.encoder.stages.{stage}.layers.{i}")
        for stage, depth in enumerate((3, 4, 6, 3))
        for i in range(depth)
    ]
    (head := nn.Linear(2048, 1000)).load_state_dict(part("classifier.1."))
    stem = conv("resnet.embedder.embedder", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def denoiser() -> Any:
    """A speech denoiser's shape, with random weights. The caller carries its states."""
    from torch import nn

    class Denoiser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm, self.mask = nn.LSTM(257, 128, 2, batch_first=True), nn.Linear(128, 257)

        def forward(self, x: Any, h: Any, c: Any) -> Any:
            y, (h, c) = self.lstm(x, (h, c))
            return self.mask(y).sigmoid(), h, c

    return Denoiser()


def source(row: Row) -> bytes:
    if row.model == "MiniLM":
        return minilm_path().read_bytes()
    if row.model == "ResNet-50":
        return exported(resnet(), [row.shape], input_names=["x"], dynamic_axes={"x": [0]})
    return exported(denoiser(), [row.shape, (2, 1, 128), (2, 1, 128)])


def peers(row: Row, model: Any, session: Any) -> harness.Peers:
    rng, ports = np.random.default_rng(0), session.get_inputs()
    if row.model == "MiniLM":
        ids = rng.integers(1000, 30000, row.shape)
        arrays = [ids, np.ones_like(ids), np.zeros_like(ids)]
    else:
        shapes = [row.shape, *(port.shape for port in ports[1:])]
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    feeds = {port.name: x for port, x in zip(ports, arrays, strict=True)}
    is_one = len(session.get_outputs()) == 1
    return {
        "nnops": (lambda: model(*arrays)) if is_one else lambda: model(*arrays)[0],
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
    }


def cost_of_import(path: Path) -> tuple[float, int]:
    return harness.seconds(interop.import_model, path), processes.memory("VmHWM")


def run(options: Options) -> Iterator[Table]:
    import onnx

    table, built = Table("How fast does an imported model run?", "Call, ms"), {}
    for row in options.chosen(ROWS):
        if row.model not in built:
            data = source(row)
            model = interop.import_model(onnx.load_from_string(data))
            built = {row.model: (model, harness.onnx_session(data, options.threads))}
        calls = peers(row, *built[row.model])
        harness.check_agreement(calls, rtol=1e-4, atol=1e-4)
        table.compare(row.label, harness.take_turns(calls, 4 * options.rounds))
    yield table

    table = Table("What does importing cost?", "Model")
    for row in options.chosen(ROWS[:1]):
        with processes.process(options.threads) as ask:
            seconds, peak = ask(cost_of_import, path := minilm_path())
        memory = f"{peak / path.stat().st_size:.1f}x the file's size"
        table.add(row.model, {"Seconds": f"{seconds:.1f}", "Peak memory of the process": memory})
    yield table
