"""Runs with a fixed number of shards, whose bits must not depend on the number of workers."""

from pathlib import Path
from unittest import mock

import loop_scenarios
import step_scenarios

import nnops
from nnops import nnet as N
from nnops import training as T

# Four shards fall unevenly on three workers. Three are what three workers have by default.
STEP_SHARDS, RUN_SHARDS = 4, 3
STEPS = (
    "weighted_loss_with_penalty_and_metrics",
    "stateful_rnn",
    "gradient_penalty",
    "float64",
    "masks",
    "scan",
)


def step(cluster, name, engine="exact"):
    nnops.configure(engine=engine)
    build = getattr(step_scenarios, name)
    run = step_scenarios.run(build, lambda f: cluster.function(f, STEP_SHARDS), 1 + cluster.rank)
    nnops.configure(engine="auto")
    return [run["outputs"], run["values"]]


def noisy(rank, name, *callbacks, **options):
    """An LSTM with dropout and batch norm. Its last batch has one row, so two shards are empty."""
    nnops.configure(engine="exact")
    try:
        loop, model = loop_scenarios.build(rank, noisy=True, **options)
        started = []
        start = T.LambdaCallback(task_start=lambda t: started.append(t.step), task_name="train")
        loop.set_callbacks([T.CheckpointEpoch(freq=T.Timer(batch=2)), start, *callbacks])
        loop.set_checkpoint(f"saved/{name}", model).run(resume=True)
    finally:
        nnops.configure(engine="auto")
    file = None
    if loop.cluster.is_chief:
        N.serialize(model, f"saved/{name}.nnops", override=True)
        file = Path(f"saved/{name}.nnops").read_bytes()
    return {**loop_scenarios.outcome(loop, model), "started": started[0], "file": file}


def refusal(rank, name, **options):
    try:
        return noisy(rank, name, **options)
    except nnops.ArgumentError as error:
        return str(error)


def traffic(cluster, shards):
    """The length of each message that this worker sends in a step."""
    from nnops.engines.tensorflow.collectives import _Broadcast

    nnops.configure(engine="exact")
    whole, batches = step_scenarios.gradient_penalty()
    with mock.patch.object(_Broadcast, "send", autospec=True, side_effect=_Broadcast.send) as send:
        cluster.function(whole, shards)(*batches[0])
    nnops.configure(engine="auto")
    return [len(call.args[1]) for call in send.call_args_list]


def run_all(cluster):
    return {
        "steps": {name: step(cluster, name) for name in STEPS},
        "run": noisy(cluster.rank, "unbroken", shards=RUN_SHARDS),
        "traffic": [traffic(cluster, cluster.size * n) for n in (1, 3)],
    }
