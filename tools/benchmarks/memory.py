"""How far training raises the peak memory of a process, against PyTorch. It needs Linux."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import models, processes, steps
from benchmarks.harness import Options, Table, factor
from benchmarks.models import Net

NETS = [
    *steps.NETS[::2],
    Net("transformer", (4, 640, 128), (2, 128, 4, 512)),
    *(Net("lstm", (32, length, 64), (128,)) for length in (200, 2000)),
]
TINY = {
    "mlp": Net("mlp", (2, 4), (4,)),
    "conv": Net("conv", (2, 10, 10, 1), (2, 2)),
    "transformer": Net("transformer", (2, 2, 4), (1, 4, 2, 4)),
    "lstm": Net("lstm", (2, 2, 4), (4,)),
}
PEERS = ["nnops", "PyTorch"]


def run(options: Options) -> Iterator[Table]:
    table = Table("How much memory does training take?", "Peak, MB")
    for net in options.chosen(NETS):
        ours, theirs = rises(net, options)
        cells = {"`exact`": f"{ours / 1e6:,.1f}", "eager PyTorch": f"{theirs / 1e6:,.1f}"}
        table.add(net.label, cells | {"Memory": f"{factor(ours / theirs)} PyTorch's"})
    yield table


def rises(net: Net, options: Options) -> list[int]:
    found = []
    for peer in PEERS:
        with processes.process(options.threads) as ask:
            found.append(ask(rise, peer, net, options.threads))
    sizes, losses = zip(*found, strict=True)
    np.testing.assert_allclose(*losses, rtol=2e-3)
    return list(sizes)


def rise(peer: str, net: Net, threads: int) -> tuple[int, list[float]]:
    """The rise in bytes, and the losses."""
    make = functools.partial(models.adam_step, engine="exact")
    if peer == "PyTorch":
        from benchmarks import torch_models

        make = functools.partial(torch_models.adam_step, threads=threads)
        torch_models.weights(net)  # nnops draws them, which must not count against PyTorch
    make(TINY[net.kind])()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, step = processes.memory("VmRSS"), make(net)
    losses = [float(step()) for _ in range(3)]
    return processes.memory("VmHWM") - before, losses
