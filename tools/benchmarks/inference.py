"""Inference of a Transformer encoder and a convolutional net, against ONNX Runtime and PyTorch."""

from collections.abc import Iterator

from benchmarks import harness, models, processes
from benchmarks.harness import Options, Table
from benchmarks.models import Net

NETS = [
    Net("encoder", (1, 16, 384), (6, 384, 12, 1536)),
    Net("encoder", (8, 128, 384), (6, 384, 12, 1536)),
    Net("encoder", (3, 45, 300), (6, 300, 10, 1111)),
    Net("conv", (1, 28, 28, 1), (32, 64)),
    Net("conv", (128, 28, 28, 1), (32, 64)),
]


def run(options: Options) -> Iterator[Table]:
    from benchmarks import torch_models

    table = Table("How fast do other models predict?", "Call, ms")
    with processes.baseline(options) as baseline:
        for net in options.chosen(NETS):
            peers = {
                "nnops": models.inference(net),
                "ONNX Runtime": torch_models.onnx_inference(net, options.threads),
                "eager PyTorch": torch_models.inference(net, options.threads),
            }
            if not options.quick:
                peers["compiled PyTorch"] = torch_models.inference(net, options.threads, True)
            peers |= baseline(models.inference, net)
            harness.check_agreement(peers, atol=1e-4)
            table.compare(net.label, harness.take_turns(peers, 2 * options.rounds))
    yield table
