"""Calls that each bring a sequence length that the model has not seen."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import harness, models, processes
from benchmarks.harness import Options, SelfTimed, Table
from benchmarks.models import Net

# The first few let an op learn that the length varies. The rest are timed.
LENGTHS, UNTIMED = np.random.default_rng(0).permutation(np.arange(4, 108)), 4
NETS = [
    Net("lstm", (1, 108, 32), (64,)),
    Net("lstm", (7, 108, 23), (75,)),
    Net("transformer", (1, 108, 64), (2, 64, 4, 256)),
]


def run(options: Options) -> Iterator[Table]:
    table = Table("What does a new sequence length cost?", "Work, ms")
    with processes.baseline(options) as baseline:
        for net in options.chosen(NETS):
            for work, engine in ("call", None), ("step", "exact"):
                peers = {
                    "A new length": sweep(net, engine, 1),
                    "The same length again": sweep(net, engine, 2),
                    **baseline(sweep, net, engine, 1),
                }
                harness.check_agreement(peers, atol=1e-4)
                times = harness.take_turns(peers, options.rounds, warm_ups=0)
                label = net.with_length(-1).label.replace("-1,", "any,")
                table.add(f"{label}, {work}", {k: harness.ms(each) for k, each in times.items()})
    yield table


def sweep(net: Net, engine: str | None, repeats: int) -> SelfTimed:
    """Inference, or steps on `engine`. Only the last of each length's `repeats` is timed."""
    inputs = [np.ascontiguousarray(net.input()[:, :length]) for length in LENGTHS]

    def fresh() -> Callable[[np.ndarray], Any]:
        if engine is None:
            return net.build()
        step, labels = models.adam_function(net, engine), net.labels()
        return lambda x: step(x, next(labels))

    def turn() -> list[float]:
        model, seconds = fresh(), []
        for x in inputs:
            for _ in range(repeats):
                start = time.perf_counter()
                model(x)
            seconds.append(time.perf_counter() - start)
        return [float(np.mean(seconds[UNTIMED:]))]

    return SelfTimed(lambda: fresh()(inputs[0]), turn)
