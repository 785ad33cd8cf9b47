"""One frame through a stateful GRU and a Dense, called as an op, against ONNX Runtime."""

from collections.abc import Iterator

from benchmarks import harness, models, processes
from benchmarks.harness import Options, Table
from benchmarks.models import Net

NETS = [
    Net("stream", (1, 1, 40), (32,)),
    Net("stream", (1, 1, 40), (128,)),
    Net("stream", (1, 1, 23), (75,)),
]


def run(options: Options) -> Iterator[Table]:
    from benchmarks import torch_models

    table = Table("One frame of a stream", [])
    table.note = "A row gives the frame's shape and the GRU's units."
    with processes.baseline(options) as baseline:
        for net in options.chosen(NETS):
            peers = {
                "nnops": models.inference(net),
                "ONNX Runtime": torch_models.onnx_stream(net, options.threads),
                **baseline(models.inference, net),
            }
            harness.check_agreement(peers, calls=5, atol=1e-5)
            table.compare(net.label, harness.take_turns(peers, 2 * options.rounds))
    yield table
