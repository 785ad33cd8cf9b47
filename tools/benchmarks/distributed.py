"""Two one-thread workers on loopback against one, training an LSTM on the same global batch.

Run as a script, this file is one worker. The chief also times the lone step while the other waits.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import nnops
from benchmarks import harness
from benchmarks.harness import Table, seconds
from nnops import backend as K
from nnops import nnet as N
from nnops.training import Cluster, join_cluster

FEATURES, UNITS, LAYERS, STEPS, CLASSES = 128, 256, 2, 100, 10
BATCHES = (128, 32, 8)
SHARDS, SHARD_ROWS = 8, 32
MESSAGES = (1, 1_000_000)  # float32 values in an all-reduce


def run(options: harness.Options) -> Iterator[Table]:
    found = _launch(options.rounds)
    table = Table("What does a second worker gain?", "Step, ms")
    shards = found["shards"]
    rows = {f"{batch} rows on `tensorflow`": (one, two) for batch, one, two in found["steps"]}
    label = f"{SHARDS} shards of {SHARD_ROWS} rows on `exact`"
    for name, (one, two) in {**rows, label: (shards["alone"], shards["together"])}.items():
        table.compare(name, {"two workers": two, "one worker": one})
    yield table

    table = Table("What do shards and messages cost?", "Work")
    added = shards["alone"] / shards["whole"] - 1
    table.add(f"{label}, in one process", {"Time": f"{added:+z.0%} over the same step unsharded"})
    for count, duration in found["messages"]:
        label = f"A step that only all-reduces {4 * count:,} bytes"
        table.add(label, {"Time": f"{harness.ms(duration)} ms"})
    yield table


def _launch(rounds: int) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).resolve().parents[1:3]))
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            worker = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.distributed", str(rounds)],
                env={**env, "TF_CONFIG": json.dumps(config)},
                stdout=subprocess.PIPE,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        reports = [worker.communicate()[0] for worker in workers]
        if any(worker.returncode for worker in workers):
            raise SystemExit("a worker failed; its error is above")
    return json.loads(reports[0])


def _training_step(engine: str) -> K.Function:
    nnops.configure(seed=1)
    x, y = K.placeholder((None, STEPS, FEATURES)), K.placeholder((None,), "int64")
    model = N.Sequence([N.LSTM(UNITS, num_layers=LAYERS, return_sequences=False), N.Dense(CLASSES)])
    loss = K.losses.sparse_softmax_cross_entropy(y, model(x))
    updates = K.optimizers.Adam(clipnorm=1.0).minimize(loss)
    return K.function([x, y], loss, updates, training=True, engine=engine)


def _time_message(cluster: Cluster, count: int) -> float:
    x, spread = K.placeholder((None, 1)), K.variable(np.ones(count))
    step = cluster.function(K.function([x], K.max(K.sum(x * spread, axis=0))))
    return statistics.median(seconds(step, np.ones((cluster.size, 1))) for _ in range(30))


def _batch(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, STEPS, FEATURES), np.float32), np.arange(rows) % CLASSES


def _time_shards(cluster: Cluster, rounds: int) -> dict[str, float]:
    data = _batch(SHARDS * SHARD_ROWS)
    steps = {
        "whole": _training_step("exact"),
        "alone": Cluster().function(_training_step("exact"), SHARDS),
        "together": cluster.function(_training_step("exact"), SHARDS),
    }
    own = steps if cluster.is_chief else {"together": steps["together"]}
    times: dict[str, list[float]] = {name: [] for name in own}
    for _ in range(rounds + 1):
        for name, step in own.items():
            times[name].append(seconds(step, *data))
    if cluster.is_chief:
        variables = (steps[name].program().variables for name in ("alone", "together"))
        for one, two in zip(*variables, strict=True):
            np.testing.assert_array_equal(K.get_value(one), K.get_value(two))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _work(rounds: int) -> dict[str, Any]:
    nnops.configure(threads=1)
    cluster = join_cluster()
    alone, together = _training_step("tensorflow"), cluster.function(_training_step("tensorflow"))
    steps = []
    for batch in BATCHES:
        data = _batch(batch)
        ones, twos = [], []
        for _ in range(rounds + 1):
            ones.append(seconds(alone, *data) if cluster.is_chief else 0.0)
            twos += [seconds(together, *data), seconds(together, *data)]
        steps.append((batch, statistics.median(ones[1:]), statistics.median(twos[2:])))
    messages = [(count, _time_message(cluster, count)) for count in MESSAGES]
    return {"steps": steps, "messages": messages, "shards": _time_shards(cluster, rounds)}


if __name__ == "__main__":
    print(json.dumps(_work(int(sys.argv[1]))))
