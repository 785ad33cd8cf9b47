"""Adam steps on the `exact` engine, against PyTorch with its fused Adam."""

from collections.abc import Iterator

from benchmarks import harness, models, processes
from benchmarks.harness import Options, Table
from benchmarks.models import Net

MAIN = [
    Net("mlp", (128, 784), (256,)),
    Net("conv", (64, 28, 28, 1), (32, 64)),
    Net("transformer", (16, 64, 128), (2, 128, 4, 512)),
]
ODD = [
    Net("mlp", (101, 601), (311,)),
    Net("conv", (37, 31, 29, 3), (23, 45)),
    Net("transformer", (13, 51, 105), (2, 105, 3, 401)),
]
NOTE = (
    "A row gives the input's shape, then the hidden units, the filters of two 3x3 convolutions "
    "(each with batch norm, relu and pooling), or the blocks, width, heads and hidden units."
)


def run(options: Options) -> Iterator[Table]:
    table = compare("A step with Adam on `exact`", MAIN + ODD, "exact", "auto", options)
    table.note = f"{NOTE} A baseline trains on its default engine." if options.baseline else NOTE
    yield table


def compare(
    title: str, nets: list[Net], engine: str, baseline_engine: str, options: Options
) -> Table:
    from benchmarks import torch_models

    table = Table(title, [])
    with processes.baseline(options) as baseline:
        for net in options.chosen(nets):
            for channels_last in (False, True) if net.kind == "conv" else (False,):
                peers = {
                    "nnops": models.adam_step(net, engine),
                    "PyTorch": torch_models.adam_step(net, options.threads, channels_last),
                    **baseline(models.adam_step, net, baseline_engine),
                }
                harness.check_agreement(peers, calls=3, rtol=2e-3)
                times = harness.take_turns(peers, 2 * options.rounds)
                table.compare(net.label + "; PyTorch channels-last" * channels_last, times)
                if net in MAIN and engine == "exact" and not channels_last:
                    table.bars[net.kind] = times
    return table
