"""What `MainLoop` adds to the bare training step."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import harness
from nnops import backend as K
from nnops import nnet as N
from nnops import training

# The label, the model, a row's shape, the batch size and the steps in a timed run.
CASES: list[tuple[str, Callable[[], list[Any]], tuple[int, ...], int, int]] = [
    ("LSTM 128, 50 steps", lambda: [N.LSTM(128, return_sequences=False)], (50, 32), 32, 100),
    ("MLP 784-256-10", lambda: [N.Dense(256, activation="relu")], (784,), 128, 200),
    ("MLP 16-16-10", lambda: [N.Dense(16, activation="relu")], (16,), 32, 1000),
]


class TimedStep(K.Function):
    seconds = 0.0

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        start = time.perf_counter()
        results = super().__call__(*values, **named)
        self.seconds += time.perf_counter() - start
        return results


def _step(body: list[Any], shape: tuple[int, ...]) -> TimedStep:
    X, y = K.placeholder((None, *shape)), K.placeholder((None,), "int64")
    logits = N.Sequence([*body, N.Dense(10)])(X)
    loss = K.losses.sparse_softmax_cross_entropy(y, logits)
    outputs = [loss, K.metrics.categorical_accuracy(y, logits)]
    return TimedStep([X, y], outputs, K.optimizers.Adam().minimize(loss), training=True)


def _bare(step: K.Function, x: np.ndarray, y: np.ndarray, size: int) -> None:
    for start in range(0, len(x), size):
        step(x[start : start + size], y[start : start + size])


def _split(step: TimedStep, call: Callable[[], Any]) -> tuple[float, float]:
    """The seconds that `call` spends inside its steps, and outside them."""
    step.seconds, start = 0.0, time.perf_counter()
    call()
    return step.seconds, time.perf_counter() - start - step.seconds


def run(options: harness.Options) -> Iterator[harness.Table]:
    harness.tensorflow(options.threads)
    table = harness.Table(
        "The training loop",
        ["Model", "Batch", "Step, ms", "Added, ms", "Share"],
        note="The time that a whole `MainLoop.run` spends outside its Adam steps, less that of a "
        "bare `for` loop over the same batches. It includes the set-up, averages, NaN checks and "
        "snapshots, but no validation or file.",
    )
    random = np.random.default_rng(0)
    for label, body, shape, size, steps in CASES:
        step = _step(body(), shape)
        x = random.standard_normal((size * steps, *shape), np.float32)
        y = random.integers(10, size=len(x))
        loop = training.MainLoop(size, verbose=0).set_train_task(step, (x, y))
        calls = [functools.partial(_bare, step, x, y, size), loop.run]
        rounds = [[_split(step, call) for call in calls] for _ in range(options.rounds + 1)][1:]
        inside = statistics.median(bare[0] for bare, _ in rounds)
        added = statistics.median(looped[1] - bare[1] for bare, looped in rounds)
        share = f"{added / inside:.1%}"
        table.add(label, str(size), harness.ms(inside / steps), harness.ms(added / steps), share)
    yield table
