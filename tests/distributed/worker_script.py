"""One worker. Starting TensorFlow is most of the cost, so each job does all it can, then fails."""

import os
import pickle
import signal
import sys
from pathlib import Path

import loop_scenarios
import numpy as np
import shard_scenarios
import step_scenarios

from nnops.training import MainLoop, join_cluster

TIMEOUT = 10


def report(**results):
    Path("results").write_bytes(pickle.dumps(results))


def everything():
    cluster = join_cluster()
    rank = cluster.rank
    report(
        steps=step_scenarios.run_all(cluster),
        all_reduces=[
            step_scenarios.all_reduces(cluster, build)
            for build in (step_scenarios.tensorflow_functions, step_scenarios.ragged_lstm)
        ],
        loops={name: run(rank) for name, run in loop_scenarios.SCENARIOS.items()},
        noisy=loop_scenarios.noisy(rank),
        drift=loop_scenarios.drift(rank),
        plain=[loop_scenarios.plain_function(rank, is_wrapped) for is_wrapped in (False, True)],
        disagreements=loop_scenarios.disagreements(rank),
        shards=shard_scenarios.run_all(cluster),
        resumed=shard_scenarios.noisy(rank, "killed"),
        on_tensorflow=shard_scenarios.step(cluster, "dropout", "tensorflow"),
    )
    labels = np.array([0, 1, 2, 0, 1, 2, 0, 99])  # Only the last worker meets the bad one.
    loop_scenarios.build(rank, data=[(loop_scenarios.X[:8], labels)] * 2)[0].run()


def three_then_two():
    cluster = join_cluster(TIMEOUT)
    rank = cluster.rank
    refusals = [shard_scenarios.refusal(rank, "none", shards=2)]
    refusals += [shard_scenarios.refusal(rank, name) for name in ("two", "whole")]
    report(shards=shard_scenarios.run_all(cluster), refusals=refusals)

    def die_in_the_next_sum(_):
        cluster._channel.team.sum_in_order = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    save = loop_scenarios.at_step(8, MainLoop.save)
    die = loop_scenarios.at_step(8, die_in_the_next_sum, rank == 2)
    shard_scenarios.noisy(rank, "killed", save, die)


def killed():
    rank = join_cluster(TIMEOUT).rank
    kill = loop_scenarios.at_step(9, lambda _: os.kill(os.getpid(), signal.SIGKILL), rank == 1)
    loop_scenarios.noisy(rank, kill)


def restarted():
    rank = join_cluster(TIMEOUT).rank
    report(noisy=loop_scenarios.noisy(rank))
    freeze = loop_scenarios.at_step(2, lambda _: os.kill(os.getpid(), signal.SIGSTOP), rank == 0)
    loop_scenarios.build(rank)[0].set_callbacks(freeze).run()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
