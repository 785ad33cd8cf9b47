"""A run that is stopped in any way and resumed ends as one that never was."""

import os
import random
import signal
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import training_support
from support import ROOT, assert_same_bits, script_arguments
from training_support import AtBatch, Job, Scripted, blobs

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

pytestmark = pytest.mark.usefixtures("quick_engine")


class Crash(Exception):
    pass


def crash(task):
    raise Crash


def interrupt(task):
    signal.raise_signal(signal.SIGINT)


def unbroken(**options):
    job = Job(**options)
    job.loop.run()
    return job.outcome()


def resumed(path, **options):
    job = Job(path, **options)
    job.loop.run(resume=True)
    return job.outcome()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_process_is_resumed_by_another(tmp_path, training_engine):
    command = [sys.executable, *script_arguments(training_support.__file__), tmp_path / "job", "19"]
    env = {**os.environ, "NNOPS": f"engine={training_engine}", "PYTHONPATH": str(ROOT)}
    killed = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(list(tmp_path.iterdir())) > 2
    assert resumed(tmp_path / "job") == unbroken()


@pytest.mark.parametrize(("increasing", "batches"), [(True, 1), (False, 7)])
def test_interrupted_every_few_batches(tmp_path, increasing, batches):
    expected, runs = unbroken(), 0
    assert expected["best"] < expected["steps"], "the job must roll back to be a real test"
    while True:
        job = Job(tmp_path / "job", callbacks=[AtBatch(batches, interrupt)], increasing=increasing)
        job.loop.run(resume=True)
        runs += 1
        if job.loop.stop_reason != "interrupted":
            break
    assert runs * batches > expected["steps"]  # validation batches were interrupted too
    assert job.outcome() == expected


@pytest.mark.parametrize("batch", [1, 5, 9, 17, 30])
def test_crash_and_resume(tmp_path, batch):
    with pytest.raises(Crash):
        Job(tmp_path / "job", callbacks=[AtBatch(batch, crash)], max_checkpoint=1).loop.run()
    assert resumed(tmp_path / "job") == unbroken()


def test_a_callback_stops_and_the_same_loop_resumes_from_memory():
    job = Job(callbacks=[AtBatch(14, lambda task: task.loop.stop())])
    assert job.loop.run().stop_reason == "stopped"
    job.loop.run(resume=True)
    assert job.outcome() == unbroken()


def test_more_epochs_carry_on_from_the_latest_weights_not_the_best(tmp_path):
    Job(tmp_path / "job", epochs=3).loop.run()
    assert resumed(tmp_path / "job", epochs=5) == unbroken(epochs=5)


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    first = resumed(tmp_path / "job", epochs=30)
    files = sorted(tmp_path.iterdir())
    assert first["reason"] == "early"
    assert resumed(tmp_path / "job", epochs=30) == first
    assert sorted(tmp_path.iterdir()) == files


def test_a_nan_after_resuming_goes_back_to_the_same_state(tmp_path):
    x, y = blobs(70)
    x[33, 0] = np.nan
    expected = unbroken(data=(x, y), epochs=3)
    for _ in range(40):
        job = Job(tmp_path / "job", 3, [AtBatch(2, interrupt)], (x, y))
        if job.loop.run(resume=True).stop_reason != "interrupted":
            break
    assert job.outcome() == expected


class Reshuffling:
    def __init__(self, seed):
        self.random, self.reads = np.random.RandomState(seed), 0

    def __iter__(self):
        x, y = blobs(70)
        self.reads += 1
        for rows in np.array_split(self.random.permutation(70), 5):
            yield x[rows], y[rows]


class WithEpochs(Reshuffling):
    def set_epoch(self, epoch):
        self.random.seed(epoch)


def shuffled_dataset():
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices(blobs(70)).shuffle(70, seed=2).batch(16)


@pytest.mark.parametrize("make", [lambda: Reshuffling(0), lambda: WithEpochs(0), shuffled_dataset])
@pytest.mark.parametrize("action", [crash, interrupt])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_data_that_reshuffles_itself(tmp_path, make, action):
    try:
        Job(tmp_path / "job", callbacks=[AtBatch(21, action)], data=make()).loop.run()
    except Crash:
        assert action is crash
    assert resumed(tmp_path / "job", data=make()) == unbroken(data=make())


def test_set_epoch_spares_the_earlier_passes(tmp_path):
    # No early stopping: whether it fires depends on the engine's dropout masks.
    Job(tmp_path / "job", epochs=3, data=WithEpochs(0)).loop.set_callbacks([]).run()
    job = Job(tmp_path / "job", epochs=4, data=(data := WithEpochs(0)))
    assert job.loop.set_callbacks([]).run(resume=True).step == 20
    assert data.reads == 1


def test_data_that_does_not_repeat_is_reported(tmp_path):
    Job(tmp_path / "job", epochs=1, data=Reshuffling(0)).loop.run()
    with pytest.warns(RuntimeWarning, match="does not repeat"):
        assert resumed(tmp_path / "job", epochs=2, data=Reshuffling(1))["steps"] == 10


def test_a_wrapped_step_and_the_process_generators(tmp_path):
    def run(path, epochs, resume):
        nnops.configure(seed=1)
        np.random.seed(1)
        random.seed(1)
        X, dense = K.placeholder((None, 4)), N.Dense(1)
        loss = K.mean(dense(X) ** 2)
        step = K.function([X], loss, K.optimizers.Adam(0.1).minimize(loss))
        loop = training.MainLoop(16, verbose=0).set_checkpoint(path)
        holder = types.SimpleNamespace(step=step)

        def noisy(x):
            return holder.step(x + np.random.rand() + random.random() + K.get_rng().rand())

        loop.set_train_task(noisy, blobs(40)[0], epochs).run(resume)
        return K.get_value(dense.W)

    run(tmp_path / "job", 2, False)
    assert_same_bits(run(tmp_path / "job", 4, True), run(None, 4, False))


def test_a_users_callback_keeps_its_state(tmp_path):
    class Counter(training.Callback):
        seen = 0

        def epoch_end(self, task, results):
            self.seen += task.name == "train"

        def get_state(self):
            return self.seen

        def set_state(self, state):
            self.seen = state

    for epochs in (2, 5):
        run = Scripted([5, 4, 3, 2, 1], [counter := Counter()], epochs=epochs)
        run.loop.set_checkpoint(tmp_path / "job")
        run.run(resume=True)
        assert counter.seen == epochs


def test_another_model_or_other_data_is_refused_and_nothing_changes(tmp_path):
    Job(tmp_path / "job", callbacks=[AtBatch(2, interrupt)]).loop.run()
    other = Scripted([1])
    other.loop.set_checkpoint(tmp_path / "job")
    with pytest.raises(nnops.ArgumentError, match="the checkpoint has .* where this run has"):
        other.run(resume=True)
    job = Job(tmp_path / "job", data=blobs(90))
    before = job.values
    with pytest.raises(nnops.ArgumentError, match="resume with the same data"):
        job.loop.run(resume=True)
    for old, new in zip(before, job.values, strict=True):
        assert_same_bits(old, new)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_batch_saves_and_restores_the_handler(tmp_path, number):
    def theirs(*_):
        raise AssertionError("the loop must take the signal")

    def send(task):
        if task.step == 1:
            signal.raise_signal(number)

    job = Job(tmp_path / "job", callbacks=[training.LambdaCallback(batch_start=send)])
    job.loop.set_eval_task(crash, blobs(5)[0])
    old = signal.signal(number, theirs)
    try:
        job.loop.run()
        assert signal.getsignal(number) is theirs
    finally:
        signal.signal(number, old)
    assert (job.loop.stop_reason, job.loop.step) == ("interrupted", 2)
    assert K.get_value(job.optimizer.step) == 2
    assert_same_bits(N.deserialize(tmp_path / "job.1")(blobs(5)[0]), job.model(blobs(5)[0]))


def test_a_second_ctrl_c_does_not_wait():
    handler = signal.getsignal(signal.SIGINT)
    twice = [AtBatch(5, interrupt), AtBatch(5, interrupt)]
    run = Scripted([1, 2, 3, 4], twice)
    with pytest.raises(KeyboardInterrupt):
        run.run()
    assert signal.getsignal(signal.SIGINT) is handler
    assert K.get_value(run.w) == 1


def test_a_loop_runs_in_any_thread():
    run = Scripted([3, 2, 1])
    thread = threading.Thread(target=run.run)
    thread.start()
    thread.join()
    assert run.loop.stop_reason == "finished"
