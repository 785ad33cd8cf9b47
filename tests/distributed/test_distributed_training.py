"""Real workers on loopback, judged by one process that runs the same global batches."""

import pickle
import shutil
import signal
from contextlib import chdir

import loop_scenarios
import numpy as np
import pytest
import shard_scenarios
import step_scenarios
import worker_script
from support import QUICK_START, ROOT, assert_same_bits, require_engine, script_arguments
from worker_processes import Worker, free_addresses, tf_config, workers

from nnops import backend as K
from nnops import nnet as N
from nnops.graph.traversal import leaves
from nnops.training import join_cluster

pytest.importorskip("tensorflow")
pytestmark = [pytest.mark.distributed, pytest.mark.slow]

SCRIPT = script_arguments(worker_script.__file__)


def results_of(worker):
    assert (worker.folder / "results").exists(), worker.stderr[-4000:]
    return pickle.loads((worker.folder / "results").read_bytes())


def last_line(worker):
    return [line for line in worker.stderr.splitlines() if line.startswith("nnops.errors.")][-1]


def assert_equal_bits(a, b):
    for one, other in zip(leaves(a), leaves(b), strict=True):
        assert_same_bits(one, other)


def assert_close(a, b):
    for one, other in zip(leaves(a), leaves(b), strict=True):
        if np.asarray(other).dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(one, other, strict=True)


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Three workers with fixed shards, of which the last is killed in the end."""
    require_engine("exact")
    folder = tmp_path_factory.mktemp("trio")
    (folder / "worker0").mkdir()
    with chdir(folder / "worker0"):
        for name, shards in (("two", 2), ("whole", None)):
            shard_scenarios.plain(0, name, epochs=0, shards=shards)
    with workers([*SCRIPT, "three_then_two"], folder, 3) as started:
        for worker in started:
            worker.wait()
    return started


def with_killed_run(trio, folder):
    (folder / "saved").mkdir(parents=True)
    for file in (trio[0].folder / "saved").glob("killed.[0-9]*"):
        shutil.copy(file, folder / "saved")
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory, trio):
    folder = tmp_path_factory.mktemp("pair")
    with_killed_run(trio, folder / "worker0")
    with workers([*SCRIPT, "everything"], folder) as started:
        for worker in started:
            worker.wait()
    return started


@pytest.fixture(scope="module")
def results(pair):
    return [results_of(worker) for worker in pair]


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)


@pytest.mark.parametrize("name", step_scenarios.SCENARIOS)
def test_a_split_step_equals_the_whole_one(results, name):
    def numbers(run):
        return [run["outputs"], run["values"]]

    chief, other = (numbers(result["steps"][name]) for result in results)
    assert_equal_bits(chief, other)
    if name != "tensorflow_functions":
        require_engine("exact")
    assert_close(chief, numbers(step_scenarios.run(step_scenarios.SCENARIOS[name])))


def test_only_mixing_rows_makes_workers_repeat_work(results):
    warned = {name: run["warnings"] for name, run in results[0]["steps"].items() if run["warnings"]}
    mixing = "rows_that_mix", "gathered_then_contracted", "tensorflow_functions", "time_major_input"
    assert warned.keys() == set(mixing)
    (message,) = warned["tensorflow_functions"]
    assert "tf.sort" in message and "asinh" not in message


def test_all_gradients_share_one_all_reduce(results):
    foreign, recurrent = results[0]["all_reduces"]
    *sums, gradients = foreign
    assert gradients == [(4, 3), (3,)] and not any((4, 3) in shapes for shapes in sums)
    *others, gradients = recurrent
    assert len(gradients) == 64 + 1 + 12 + 2  # the LSTM's, its learned state, the GRU's, Dense's
    assert sorted(others, key=len) == [[()], [(), (None, 3)]]  # the count; the loss and logits


def test_every_worker_runs_the_rnn_kernel(results):
    for result in results:
        assert result["steps"]["ragged_lstm"]["implementation"]["rnn"] == "kernel"


def test_dropout_differs_between_workers_and_steps(results):
    (per_row, shared, steps), (later, *_) = results[0]["steps"]["dropout"]["outputs"]
    assert len(np.unique([*per_row, *later], axis=0)) == 8
    assert len(np.unique(steps.reshape(8, -1), axis=0)) == 8
    assert len(np.unique(shared, axis=0)) == 1 and 0 < np.mean(shared == 0) < 1


@pytest.mark.parametrize("name", loop_scenarios.SCENARIOS)
def test_a_shared_run_equals_a_lone_one(results, name, tmp_path):
    chief, other = (result["loops"][name] for result in results)
    assert_equal_bits(chief, other)
    require_engine("exact")
    with chdir(tmp_path):
        assert_close(chief, loop_scenarios.SCENARIOS[name](0))
    assert all(np.isfinite(value).all() for value in chief["values"])


def test_what_one_worker_sees_decides_for_all(results):
    loops = results[0]["loops"]
    asked, signalled = loops["one_worker_asks"], loops["one_worker_is_signalled"]
    assert (asked["why"], asked["step"]) == ("out of budget", 9)
    assert signalled["stopped"] == ("interrupted", 7)
    assert_equal_bits(signalled["values"], loops["arrays"]["values"])


def test_confusion_matrices_count_every_row_once(results):
    for matrix in results[1]["loops"]["arrays"]["history"]["valid"]["confusion_matrix"]:
        assert matrix.sum(axis=1).tolist() == [4, 4, 3]


def test_only_the_chief_prints_and_saves(pair, results):
    chief, other = pair
    assert "train epoch 3/3" in chief.stdout and other.stdout == ""
    assert {file.name for file in other.folder.iterdir()} == {"results", "stdout", "stderr"}
    assert (chief.folder / "saved" / "arrays.history.json").exists()


def test_the_chiefs_checkpoint_serves_one_machine(pair, results):
    newest = max((pair[0].folder / "saved").glob("arrays.[0-9]"))
    values = [K.get_value(variable) for variable in N.deserialize(newest).variables]
    assert_equal_bits(values, results[1]["loops"]["arrays"]["values"])
    assert b"all-reduce" not in newest.read_bytes()


def test_one_machine_resumes_the_workers_run(pair, results, tmp_path):
    (tmp_path / "run.0").write_bytes((pair[0].folder / "saved" / "arrays.1").read_bytes())
    loop, model = loop_scenarios.build(rank=5)
    loop.set_checkpoint(tmp_path / "run", model).run(resume=True)
    assert_close(loop_scenarios.outcome(loop, model), results[0]["loops"]["arrays"])


def test_variables_that_drift_apart_are_made_equal(results):
    assert_equal_bits(*(result["drift"]["values"] for result in results))
    assert any("drifted apart" in message for message in results[0]["drift"]["warnings"])


def test_a_plain_function_must_split_its_own_step(results):
    (warning,), none = results[0]["plain"]
    assert "every worker runs all of each batch" in warning and not none


def test_workers_that_disagree_get_an_error_and_no_hang(results):
    for errors in (result["disagreements"] for result in results):
        assert "the same whole batches in the same order" in errors["order"]
        assert "data of the same length" in errors["length"]
        assert "the same model" in errors["model"]
        assert "the same model" in errors["axis"]
        assert "the same numbers" in errors["constant"] and "rounding" not in errors


def test_an_error_on_one_worker_stops_the_other(pair):
    chief, other = pair
    assert chief.wait() == other.wait() == 1
    assert "OutOfRangeError" in last_line(other)
    assert "ClusterError: worker 0 stops" in last_line(chief)


def test_a_killed_job_restarts_to_the_same_bits_and_notices_a_frozen_chief(results, tmp_path):
    with workers([*SCRIPT, "killed"], tmp_path) as (chief, other):
        assert (chief.wait(), other.wait()) == (1, -signal.SIGKILL)
        assert "ClusterError: worker 0 stops" in last_line(chief)
        assert "silent for 10 s" in last_line(chief)

    with workers([*SCRIPT, "restarted"], tmp_path, with_chief=True) as (chief, other):
        assert other.wait() == 1 and chief.process.poll() is None
        assert "ClusterError: worker 1 stops" in last_line(other)
    unbroken = results[0]["noisy"]
    for worker in (chief, other):
        resumed = results_of(worker)["noisy"]
        assert (unbroken["started"], resumed["started"]) == (0, 8)
        assert_equal_bits({**resumed, "started": 0}, unbroken)


@pytest.fixture(scope="module")
def sharded(trio, results):
    """What each of two workers and each of three has found."""
    return [result["shards"] for result in (*results, *map(results_of, trio))]


@pytest.mark.parametrize("name", shard_scenarios.STEPS)
def test_a_sharded_step_has_the_same_bits_on_one_two_and_three_workers(sharded, name):
    alone = shard_scenarios.step(join_cluster(), name)
    for found in sharded:
        assert_equal_bits(found["steps"][name], alone)


def test_one_two_and_three_workers_write_the_same_file(sharded, tmp_path):
    with chdir(tmp_path):
        alone = shard_scenarios.noisy(0, "unbroken", shards=shard_scenarios.RUN_SHARDS)
    assert sharded[0]["run"]["file"] == sharded[2]["run"]["file"] == alone["file"]
    for found in sharded:
        assert_equal_bits({**found["run"], "file": 0}, {**alone, "file": 0})


def test_fit_has_the_same_bits_on_one_two_and_three_workers(sharded):
    alone = shard_scenarios.fit(0)
    assert (alone["why"], alone["step"]) == ("early", 6)
    for found in sharded:
        assert_equal_bits(found["fit"], alone)


def test_a_run_that_loses_a_worker_goes_on_with_fewer(trio, results, sharded, tmp_path):
    assert [worker.wait() for worker in trio] == [1, 1, -signal.SIGKILL]
    for rank in (0, 1):
        assert f"ClusterError: worker {rank} stops" in last_line(trio[rank])
    with chdir(with_killed_run(trio, tmp_path)):
        alone = shard_scenarios.noisy(0, "killed")
    unbroken = sharded[0]["run"]
    for resumed in (results[0]["resumed"], alone):
        assert resumed["started"] == 8 and resumed["file"] == unbroken["file"]
        assert_equal_bits(resumed["history"], unbroken["history"])


def test_more_workers_than_shards_are_refused(trio):
    for worker in trio:
        asked, saved, whole = results_of(worker)["refusals"]
        assert "got shards=2 for 3 workers" in asked
        assert "has shards=2, so it cannot go on with 3 workers" in saved
        assert "has shards=1, so it cannot go on with 3 workers" in whole


def test_the_traffic_does_not_depend_on_the_shards(sharded):
    for found in sharded:
        one_each, three_each = found["traffic"]
        assert one_each and three_each == one_each


def test_shards_fix_the_draws_on_tensorflow_too(results):
    alone = shard_scenarios.step(join_cluster(), "dropout", "tensorflow")
    assert_equal_bits(results[1]["on_tensorflow"], alone)


def test_a_worker_that_never_comes_is_an_error(tmp_path):
    code = "from nnops.training import join_cluster; join_cluster(start_timeout=2)"
    chief = Worker(["-c", QUICK_START + code], tmp_path, tf_config(free_addresses(2), 0))
    try:
        assert chief.wait() == 1
    finally:
        chief.process.kill()
    assert "all workers must start within 2 s" in last_line(chief)


def test_the_example(tmp_path):
    example = script_arguments(ROOT / "examples" / "distributed_lstm.py")
    with workers([*example, "--quick"], tmp_path) as started:
        for worker in started:
            worker.finish()
    chief, other = started
    assert "2 workers" in chief.stdout and other.stdout == ""
    assert float(chief.stdout.split()[-1]) > 0.9
