"""Adam steps on each engine, against PyTorch with its fused Adam."""

from collections.abc import Iterator

from benchmarks import harness, models, processes
from benchmarks.harness import Options, Table
from benchmarks.models import Net

NETS = [
    Net("mlp", (128, 784), (256,)),
    Net("mlp", (101, 601), (311,)),
    Net("conv", (64, 28, 28, 1), (32, 64)),
    Net("conv", (37, 31, 29, 3), (23, 45)),
    Net("transformer", (16, 64, 128), (2, 128, 4, 512)),
    Net("transformer", (13, 51, 105), (2, 105, 3, 401)),
]


def run(options: Options) -> Iterator[Table]:
    from benchmarks import torch_models

    engines = () if options.quick else ("tensorflow", "torch")
    if engines:
        harness.tensorflow(options.threads)
    table = Table("How fast do other models train?", "Step, ms")
    with processes.baseline(options) as baseline:
        for net in options.chosen(NETS):
            own = {f"`{name}`": models.adam_step(net, name) for name in ("exact", *engines)}
            peers = {**own, "eager PyTorch": torch_models.adam_step(net, options.threads)}
            if not options.quick:
                peers["compiled PyTorch"] = torch_models.adam_step(net, options.threads, True)
            peers |= baseline(models.adam_step, net, "exact")
            harness.check_agreement(peers, calls=3, rtol=2e-3)
            table.compare(net.label, harness.take_turns(peers, 2 * options.rounds), own)
    yield table
