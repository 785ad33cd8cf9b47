"""Early stopping, rollback, NaN and the learning rate."""

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same_bits
from training_support import AtBatch, Job, Scripted, blobs

import nnops
from nnops import backend as K
from nnops import training
from nnops.training import EarlyStopGeneralizationLoss as Generalization
from nnops.training import EarlyStopPatience as Patience

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("callback", "scores", "steps", "best"),
    [
        (Generalization("valid", "loss", 25, 1), [4, 5, 5.01, 1], 3, 1),
        (Generalization("valid", "loss", 25, 1), [-4, -3, -2.99, -9], 3, 1),
        (Generalization("valid", "loss", 5, 1), [0, 0, 1e-9, -1], 3, 1),
        (Generalization("valid", "loss", 5, 2), [4, 9, 3, 9, 3.1, 9, 1], 6, 3),
        (Generalization("valid", "loss", 5, 3), [NAN, -INF, 7, NAN, 6], 5, 5),
        (Generalization("valid", "loss", 5, 1, lambda x: -np.mean(x)), [1, 2, 1, 3], 3, 2),
        (Generalization("valid", "loss", patience=1, mode="max"), [1, 2, 1, 3], 3, 2),
        (Patience("valid", "loss", patience=2), [3, 2, 2, 1, 1, 5, 0], 6, 4),
        (Patience("valid", "loss", threshold=2, patience=2), [1, 2, 2, 2, 2, 0], 5, 1),
        (Patience("valid", "loss", patience=2, min_delta=0.5), [3, 2.9, 2.8, 0], 3, 3),
    ],
)
def test_strikes(callback, scores, steps, best):
    run = Scripted(scores, [callback])
    for _ in range(2):  # a second run starts with no strikes
        run.run()
        assert (run.loop.step, run.loop.best_step) == (steps, best)


def test_a_strike_rolls_back_unless_that_is_off():
    for rollback, seen, last in ((True, [0, 1, 1, 1], 1), (False, [0, 1, 2, 3], 4)):
        run = Scripted([1, 9, 9, 9], [Generalization(patience=9)], allow_rollback=rollback)
        assert run.run() == last
        assert run.loop.history["train"]["w"] == seen


def test_the_run_ends_on_the_best_weights_however_it_ends():
    assert Scripted([3, 1, 2, 2]).run() == 2
    assert Scripted([3, 1, 2, 0], [AtBatch(6, lambda task: task.loop.stop())]).run() == 2
    failing = Scripted([3, 1, 2, 0], [AtBatch(7, lambda task: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        failing.run()
    assert K.get_value(failing.w) == 2


def test_evaluation_sees_the_best_weights():
    run = Scripted([3, 1, 2])
    run.loop.set_eval_task(lambda x: {"w": K.get_value(run.w)}, np.zeros(1)).run()
    assert run.loop.history["eval"] == {"w": [2]}


def test_rollback_restores_statistics_and_optimizer_state_but_not_the_rate(training_engine):
    seen = {}
    note = training.LambdaCallback(lambda task: seen.update({task.loop.step: job.values}), "valid")
    job = Job(callbacks=[note])
    job.loop.run()
    assert job.loop.best_step < job.loop.step
    variables = [*job.model.variables, *job.optimizer.variables]
    for variable, best in zip(variables, seen[job.loop.best_step], strict=True):
        if variable is not job.optimizer.lr:
            assert_same_bits(K.get_value(variable), best)
    epochs = job.loop.train_task.epoch
    assert K.get_value(job.optimizer.lr) == pytest.approx(0.4 * 0.9**epochs)


@pytest.mark.parametrize("poison", [NAN, INF, 1e30])
def test_a_bad_step_survives_nowhere(tmp_path, quick_engine, poison):
    """1e30 overflows only the batch-norm variance: the loss stays finite."""
    x, y = blobs(70)
    x[11, 2] = poison
    every_batch = training.CheckpointEpoch(freq=training.Timer(batch=1))
    job = Job(tmp_path / "job", 2, [every_batch], (x, y))
    job.loop.run()
    assert job.loop.step == 10
    assert 0 < K.get_value(job.optimizer.step) < 10
    assert all(np.isfinite(value).all() for value in job.values)
    assert np.isfinite(job.loop.history["train"]["loss"]).all()
    for file in tmp_path.iterdir():
        assert all(np.isfinite(a).all() for a in safetensors.numpy.load_file(file).values())


def summing(values, callbacks=(), epoch=1, **options):
    """`w` adds up the data, and the step reports the `w` from before."""
    w, X = K.variable(0.0, roles=K.role.Weight), K.placeholder((None,))
    loop = training.MainLoop(1, verbose=0, **options).set_callbacks(callbacks)
    loop.set_train_task(K.function([X], w + 0, [(w, w + K.sum(X))]), np.array(values), epoch).run()
    return loop, K.get_value(w)


def test_a_nan_that_only_the_last_update_holds():
    assert summing([1, 1, NAN])[1] == 0


def test_a_long_epoch_loses_only_the_steps_since_the_last_snapshot():
    assert summing([1] * 450 + [NAN, 1, 1, 1])[1] == 402


@pytest.mark.parametrize(("rollback", "steps"), [(True, 6), (False, 2)])
def test_retries_are_bounded(rollback, steps):
    with pytest.warns(RuntimeWarning, match="NaN"):
        loop, w = summing([NAN] * 50, training.NaNDetector(patience=2), allow_rollback=rollback)
    assert (loop.stop_reason, loop.step, w) == ("nan", steps, 0)


def test_a_nan_metric_or_an_infinite_mask_is_no_bad_step():
    w, mask, X = K.variable(0.0), K.variable([0, -INF]), K.placeholder((None,))
    step = K.function([X], [w + 0, K.sum(mask * 0)], [(w, w + 1)])
    training.MainLoop(1, verbose=0).set_train_task(step, np.zeros(9)).run()
    assert K.get_value(w) == 9


def test_weights_that_start_as_nan_are_refused():
    run = Scripted([1])
    K.set_value(run.w, NAN)
    with pytest.raises(nnops.ArgumentError, match="'w'.* holds NaN before the first step"):
        run.run()


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [8, 4, 2, 1, 0.5, 0.25]),
        ({"every": 2, "min_lr": 3}, [8, 8, 4, 4, 3, 3]),
        ({"every": 2, "output_name": "loss"}, [8, 8, 8, 8, 8, 4]),
    ],
)
def test_the_rate_decays(options, rates):
    optimizer, seen = K.optimizers.SGD(8.0), []
    note = training.LambdaCallback(
        task_name="train", batch_start=lambda: seen.append(K.get_value(optimizer.lr))
    )
    Scripted([3, 4, 2, 5, 5, 5], [training.LRdecay(optimizer, **options), note]).run()
    assert seen == rates


@pytest.mark.filterwarnings("ignore:nothing says")
def test_the_default_score_is_the_first_output_that_is_a_number():
    run, matrix = Scripted([3, 1, 2]), np.eye(2, dtype=int)
    run.loop.set_valid_task(lambda x: [matrix, abs(K.get_value(run.w) - 2)], np.zeros(1))
    assert run.run() == 2
    run.loop.set_valid_task(lambda x: matrix, np.zeros(1))
    assert run.run() == 5 and run.loop.best_step is None


@pytest.mark.parametrize("source", ["counter", "own step", "assigned", "callback"])
def test_a_rollback_rewinds_nothing_that_the_rate_is_computed_from(quick_engine, source):
    w, count, X = K.variable(0.0, roles=K.role.Weight), K.variable(0.0), K.placeholder((None,))
    optimizer, updates, callbacks = K.optimizers.SGD(1.0), {count: count + 1}, []
    if source == "assigned":
        updates[optimizer.lr] = 0.5 ** (count + 1)
    elif source == "callback":
        optimizer.lr = K.variable(1.0)
        callbacks = [training.LRdecay(optimizer.lr)]
    else:
        optimizer.lr = 0.5 ** (count if source == "counter" else optimizer.step)
    step = K.function([X], {"rate": optimizer.lr * 1}, [optimizer.minimize(-w), updates])
    loop = training.MainLoop(verbose=0).set_train_task(step, np.zeros(1), 4)
    loop.set_valid_task(lambda x: {"loss": K.get_value(w)}, np.zeros(1))
    loop.set_callbacks(Generalization(threshold=0, patience=9), *callbacks).run()
    assert loop.history["train"]["rate"] == [1, 0.5, 0.25, 0.125]
    assert loop.history["valid"]["loss"] == [1, 1.5, 1.25, 1.125] and K.get_value(w) == 1
    assert K.get_value(count) == (4 if source in ("counter", "assigned") else 1)
