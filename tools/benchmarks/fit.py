"""What `fit` adds to the bare training step, and what `predict` holds in memory."""

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.loop import CASES
from nnops import nnet as N
from nnops import training

ENGINES = ("tensorflow", "exact")
STEPS = (20, 200, 1000)  # in an epoch of each case
WINDOWS, PAST, FEATURES = 100_000, 48, 7


class Clock(training.Callback):
    """Times each epoch of one `fit`, and after it a bare loop over the same compiled step."""

    def __init__(self, x: np.ndarray, y: np.ndarray, size: int) -> None:
        self.x, self.y, self.size = x, y, size
        self.fitted: list[float] = []
        self.bare: list[float] = []

    def task_start(self, task: training.Task) -> None:
        self.start = time.perf_counter()

    def epoch_end(self, task: training.Task) -> None:
        self.fitted.append((middle := time.perf_counter()) - self.start)
        for rows in np.random.default_rng(0).permutation(len(self.x)).reshape(-1, self.size):
            task.func(self.x[rows], self.y[rows])
        self.start = time.perf_counter()
        self.bare.append(self.start - middle)


def _overhead(options: harness.Options) -> harness.Table:
    table = harness.Table(
        "`fit` against its bare step",
        ["Model", "Batch", "Engine", "Bare step, ms", "In `fit`, ms", "Added"],
        note="Epochs of `fit`, with shuffling, an accuracy and no validation, take turns with a "
        "`for` loop that calls the same step on shuffled batches. The first epoch compiles, "
        "and is left out.",
    )
    random = np.random.default_rng(0)
    for (label, body, shape, size, _), steps in zip(CASES, STEPS, strict=True):
        x = random.standard_normal((size * steps, *shape), np.float32)
        y = random.integers(10, size=len(x))
        for engine in ENGINES:
            model, clock = N.Sequence([*body(), N.Dense(10)]), Clock(x, y, size)
            fit = functools.partial(training.fit, loss="cross_entropy", metrics=["accuracy"])
            run = {"epochs": options.rounds + 1, "batch_size": size, "engine": engine}
            fit(model, x, y, **run, callbacks=[clock], verbose=0)
            pairs = list(zip(clock.bare, clock.fitted, strict=True))[1:]
            times = (
                harness.ms(statistics.median(side) / steps) for side in zip(*pairs, strict=True)
            )
            added = statistics.median(fitted / bare - 1 for bare, fitted in pairs)
            table.add(label, str(size), engine, *times, f"{added:.1%}")
    return table


def _peak_megabytes(call: Callable[[], Any]) -> str:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f}"


def _memory() -> harness.Table:
    table = harness.Table(
        "`predict`'s memory",
        ["Windows", "Their size if copied, MB", "Peak, MB"],
        note=f"A convolution and a pool over windows of {PAST} steps and {FEATURES} features. The "
        "peak is that of Python's and NumPy's allocations, the result included.",
    )
    model = N.Sequence([N.Conv(8, 3), N.GlobalPool(), N.Dense(1)])
    series = np.random.default_rng(0).standard_normal((WINDOWS + PAST, FEATURES), np.float32)
    x, _ = training.windows(series, PAST)
    training.predict(model, x[:300])
    for rows in (WINDOWS // 10, WINDOWS):
        peak = _peak_megabytes(functools.partial(training.predict, model, x[:rows]))
        table.add(f"{rows:,}", f"{x[:rows].nbytes / 1e6:.0f}", peak)
    return table


def run(options: harness.Options) -> Iterator[harness.Table]:
    harness.tensorflow(options.threads)
    yield _overhead(options)
    yield _memory()
