"""Inference of a six-layer Transformer encoder, against ONNX Runtime."""

from collections.abc import Iterator

from benchmarks import harness, models, processes
from benchmarks.harness import Options, Table
from benchmarks.models import Net

NETS = [
    Net("encoder", (1, 16, 384), (6, 384, 12, 1536)),
    Net("encoder", (8, 128, 384), (6, 384, 12, 1536)),
    Net("encoder", (3, 45, 300), (6, 300, 10, 1111)),
]


def run(options: Options) -> Iterator[Table]:
    from benchmarks import torch_models

    table = Table("Inference of an encoder", [])
    table.note = (
        "A row gives (batch, tokens, width), then the layers, width, heads and hidden units. "
        "ONNX Runtime runs PyTorch's export of the same model for that shape."
    )
    with processes.baseline(options) as baseline:
        for net in options.chosen(NETS):
            peers = {
                "nnops": models.inference(net),
                "ONNX Runtime": torch_models.onnx_inference(net, options.threads),
                **baseline(models.inference, net),
            }
            harness.check_agreement(peers, atol=1e-4)
            table.compare(net.label, harness.take_turns(peers, 2 * options.rounds))
    yield table
