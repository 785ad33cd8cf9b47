"""Runs with a fixed number of shards, whose bits must not depend on the number of workers."""

from pathlib import Path
from unittest import mock

import loop_scenarios
import step_scenarios
from support import randn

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
        loop, model = loop_scenarios.build(rank, **{"noisy": True, **options})
        started = []
        start = T.LambdaCallback(task_start=lambda t: started.append(t.step), task_name="train")
        loop.set_callbacks([start, *callbacks])
        loop.set_checkpoint(f"saved/{name}", model).run(resume=True)
    finally:
        nnops.configure(engine="auto")
    file = None
    if loop.cluster.is_chief:
        N.serialize(model, f"saved/{name}.nnops", override=True)
        file = Path(f"saved/{name}.nnops").read_bytes()
    return {**loop_scenarios.outcome(loop, model), "started": started[0], "file": file}


def plain(rank, name, **options):
    """One dense layer, which compiles quickly."""
    return noisy(rank, name, noisy=False, **options)


def fit(rank):
    """On rows of unequal length. The AUC cannot improve, since all validation rows are alike."""
    nnops.configure(seed=1 + rank)
    x, y = [randn(1 + i % 4, 2, seed=i) for i in range(11)], [i % 2 for i in range(11)]
    model = N.Sequence([N.Dropout(0.3), N.GlobalPool(), N.Dense(1)])
    scoring = {"loss": "cross_entropy", "metrics": "auc", "valid": (x[3:4] * 4, y[:4])}
    workers = {"engine": "exact", "distributed": True, "shards": RUN_SHARDS}
    loop = T.fit(model, x, y, **scoring, **workers, batch_size=5, epochs=9, patience=1, verbose=0)
    return loop_scenarios.outcome(loop, model)


def refusal(rank, name, **options):
    try:
        return plain(rank, name, **options)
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
        "fit": fit(cluster.rank),
        "traffic": [traffic(cluster, cluster.size * n) for n in (1, 3)],
    }
