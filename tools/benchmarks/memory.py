"""How far training raises the peak memory of a process, against PyTorch. It needs Linux."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import models, processes, steps
from benchmarks.harness import Options, Table, factor
from benchmarks.models import Net

SEQUENCES = [Net("lstm", (32, 200, 64), (128,)), Net("transformer", (4, 64, 128), (2, 128, 4, 512))]
TINY = {
    "mlp": Net("mlp", (2, 4), (4,)),
    "conv": Net("conv", (2, 10, 10, 1), (2, 2)),
    "transformer": Net("transformer", (2, 2, 4), (1, 4, 2, 4)),
    "lstm": Net("lstm", (2, 2, 4), (4,)),
}
PEERS = ["nnops", "PyTorch"]


def run(options: Options) -> Iterator[Table]:
    table = Table("Peak memory of training", ["MB", *PEERS, "nnops / PyTorch"])
    table.note = (
        "The rise in a new process's peak over making the model and three Adam steps on `exact`, "
        "after a tiny model of the same kind has loaded the libraries' code."
    )
    for net in options.chosen(steps.MAIN if options.quick else steps.MAIN + steps.ODD):
        ours, theirs = rises(net, options)
        table.add(net.label, f"{ours / 1e6:,.1f}", f"{theirs / 1e6:,.1f}", factor(ours / theirs))
    yield table

    columns = ["MB", "nnops", "growth", "PyTorch", "growth", "nnops / PyTorch"]
    table = Table("Peak memory at ten times the length", columns)
    for net in options.chosen(SEQUENCES):
        short, long = rises(net, options), rises(net.with_length(10 * net.shape[1]), options)
        cells = [
            cell
            for small, large in zip(short, long, strict=True)
            for cell in (f"{small / 1e6:,.0f} to {large / 1e6:,.0f}", factor(large / small))
        ]
        table.add(net.label, *cells, factor(long[0] / long[1]))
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
