"""What `fit` adds to the bare training step, and what `predict` holds in memory."""

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import harness
from nnops import nnet as N
from nnops import training

ENGINES = ("tensorflow", "exact")
# The label, the layers, a batch's shape and the steps in an epoch.
CASES = [
    ("LSTM", lambda: [N.LSTM(128, return_sequences=False)], (32, 50, 32), 20),
    ("MLP", lambda: [N.Dense(256, activation="relu")], (128, 784), 200),
    ("MLP", lambda: [N.Dense(16, activation="relu")], (32, 16), 1000),
]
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
    table = harness.Table("What does `fit` add to a step?", "Step, ms")
    random = np.random.default_rng(0)
    for label, body, (size, *shape), steps in CASES:
        x = random.standard_normal((size * steps, *shape), np.float32)
        y = random.integers(10, size=len(x))
        for engine in ENGINES:
            model, clock = N.Sequence([*body(), N.Dense(10)]), Clock(x, y, size)
            fit = functools.partial(training.fit, loss="cross_entropy", metrics=["accuracy"])
            run = {"epochs": 2 * options.rounds + 1, "batch_size": size, "engine": engine}
            fit(model, x, y, **run, callbacks=[clock], verbose=0)
            bare, fitted = (statistics.median(x[1:]) / steps for x in (clock.bare, clock.fitted))
            cells = {"In a `for` loop": harness.ms(bare), "In `fit`": harness.ms(fitted)}
            added = {"Added": f"{fitted / bare - 1:+z.0%}"}
            table.add(f"{label} {(size, *shape)} on `{engine}`", cells | added)
    return table


def _peak_megabytes(call: Callable[[], Any]) -> str:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f}"


def _memory() -> harness.Table:
    table = harness.Table("How much memory does `predict` take?", "Windows")
    model = N.Sequence([N.Conv(8, 3), N.GlobalPool(), N.Dense(1)])
    series = np.random.default_rng(0).standard_normal((WINDOWS + PAST, FEATURES), np.float32)
    x, _ = training.windows(series, PAST)
    training.predict(model, x[:300])
    for rows in (WINDOWS // 10, WINDOWS):
        peak = _peak_megabytes(functools.partial(training.predict, model, x[:rows]))
        copied = f"{x[:rows].nbytes / 1e6:.0f}"
        table.add(f"{rows:,}", {"Their size if copied, MB": copied, "Peak, MB": peak})
    return table


def run(options: harness.Options) -> Iterator[harness.Table]:
    harness.tensorflow(options.threads)
    yield _overhead(options)
    yield _memory()
