"""Resuming with a script that is not quite the one that wrote the checkpoint."""

import warnings

import pytest
from training_support import AtBatch, Scripted, blobs, write_as_release_1

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training
from nnops.archive import records

pytestmark = [
    pytest.mark.usefixtures("quick_engine"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

x, y = blobs(8)


def run(path, epochs, style="train", **changes):
    script = {"activation": "relu", "level": 0.1, "lr": 0.01, "l2": 0, "last": K.identity}
    script |= {"rows": None, "clipnorm": None, "decay": 1} | changes
    nnops.configure(seed=0)
    X, Y = K.placeholder((script["rows"], 4)), K.placeholder((script["rows"],), "int64")
    hidden = N.Dense(5, activation=script["activation"])
    model = N.Sequence([hidden, N.Dropout(script["level"]), N.Dense(3)])
    logits = script["last"](model(X, training=True) if style == "own loss" else model(X))
    lr = script["lr"]() if callable(script["lr"]) else script["lr"]
    optimizer = K.optimizers.Adam(lr, clipnorm=script["clipnorm"])
    callbacks = [training.LRdecay(decay=script["decay"])] if script["decay"] != 1 else []
    if style == "train":
        options = {"optimizer": optimizer, "l2_regu": script["l2"], "callbacks": callbacks}
        options |= {"epochs": epochs, "checkpoint": path / "m", "resume": True, "verbose": 0}
        return training.train(X, Y, logits, (x, y), **options).loop, optimizer
    if style == "own loss":
        loss = K.mean((logits - K.one_hot(Y, 3)) ** 2)
    else:
        loss = K.losses.sparse_softmax_cross_entropy(Y, logits)
    loss += script["l2"] * K.sum(hidden.W**2) if script["l2"] else 0
    step = K.function([X, Y], loss, optimizer.minimize(loss), training=True)
    loop = training.MainLoop(verbose=0).set_checkpoint(path / "m").set_callbacks(callbacks)
    loop.set_train_task((lambda *b: step(*b)) if style == "wrapped" else step, (x, y), epochs)
    return loop.run(resume=True), optimizer


STYLES = ["train", "built-in loss", "own loss", "wrapped"]


@pytest.mark.parametrize("style", STYLES)
def test_another_activation_is_refused(tmp_path, style):
    run(tmp_path, 1, style)
    with pytest.raises(nnops.ArgumentError, match="it has relu where this run has tanh"):
        run(tmp_path, 2, style, activation="tanh")
    with pytest.raises(nnops.ArgumentError, match="another structure"):
        run(tmp_path, 2, style, last=K.tanh)
    assert run(tmp_path, 2, style)[0].step == 2


def test_another_number_of_heads_is_refused(tmp_path):
    def heads(count):
        def attend(logits):
            grouped = K.reshape(N.Dense(6)(logits), (-1, count, 6 // count))
            return K.reshape(K.softmax(grouped) * grouped, (-1, 6))[:, :3]

        return attend

    run(tmp_path, 1, last=heads(2))
    with pytest.raises(nnops.ArgumentError, match="another structure"):
        run(tmp_path, 2, last=heads(3))
    assert run(tmp_path, 2, last=heads(2))[0].step == 2


def test_a_checkpoint_without_an_outline_is_compared_by_its_op(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "write", write_as_release_1)
    run(tmp_path, 1)
    with pytest.raises(nnops.ArgumentError, match="it has relu where this run has tanh"):
        run(tmp_path, 2, activation="tanh")
    assert run(tmp_path, 2)[0].step == 2
    with pytest.warns(RuntimeWarning, match="new value, 0.5"):
        assert K.get_value(run(tmp_path, 3, lr=0.5, level=0)[1].lr) == 0.5


def schedule():
    count = K.variable(0.0)
    return K.with_updates(0.01 / (1 + count), [(count, count + 1)])


@pytest.mark.parametrize("style", STYLES)
def test_a_changed_rate_is_reported_and_is_no_other_structure(tmp_path, style):
    script = {}
    run(tmp_path, 1, style)
    changes = [
        ({"level": 0.9}, "dropout level is 0.1; the run goes on with the new, 0.9"),
        ({"level": 0}, "dropout level is 0.9; the run goes on with the new, none"),
        ({"level": 0.5}, "dropout level is none; the run goes on with the new, 0.5"),
        ({"l2": 0.25}, "where this run has 0.25; the run goes on with the new"),
        ({"l2": 0.9}, "has 0.25 where this run has 0.9; the run"),  # as is Adam's beta1
        ({"clipnorm": 7}, "where this run has 7; the run goes on with the new"),
        ({"lr": 0.5}, "learning rate Adam/lr started at 0.01 .* the new value, 0.5"),
        ({"lr": schedule}, "goes on with the new"),
        ({"lr": 0.5}, "goes on with the new"),
    ]
    for epochs, (change, message) in enumerate(changes, 2):
        with pytest.warns(RuntimeWarning, match=message) as caught:
            loop, optimizer = run(tmp_path, epochs, style, **(script := script | change))
        assert len(caught) == 1 and loop.step == K.get_value(optimizer.step) == epochs


def test_a_fixed_batch_size_is_no_other_structure(tmp_path):
    run(tmp_path, 1)
    with warnings.catch_warnings(action="ignore"):
        assert run(tmp_path, 2, rows=8)[0].step == 2


def test_a_decayed_rate_is_kept_unless_the_script_asks_for_another(tmp_path):
    run(tmp_path, 1, lr=8, decay=0.5)
    loop, optimizer = run(tmp_path, 2, lr=8, decay=0.5)
    assert K.get_value(optimizer.lr) == 2
    loop.epochs = 4
    with pytest.raises(ZeroDivisionError):  # after the rate has decayed, and before that is saved
        loop.set_callbacks(*loop.callbacks, training.LambdaCallback(lambda: 1 / 0)).run(True)
    loop.set_callbacks(loop.callbacks[0]).run(resume=True)
    assert K.get_value(optimizer.lr) == 0.5
    with pytest.warns(RuntimeWarning, match="is 0.5 in the checkpoint.*new value, 4"):
        assert K.get_value(run(tmp_path, 5, lr=4, decay=0.5)[1].lr) == 2
    assert K.get_value(run(tmp_path, 6, lr=4, decay=0.5)[1].lr) == 1


def test_the_other_mode_is_refused(tmp_path):
    def scripted(mode, *callbacks):
        run = Scripted([1, 2, 3], [training.EarlyStopPatience(mode=mode), *callbacks])
        return run.loop.set_checkpoint(tmp_path / "m").run(resume=True)

    scripted("max", AtBatch(4, lambda task: task.loop.stop()))
    with pytest.raises(nnops.ArgumentError, match='mode="max", and this run has mode="min"'):
        scripted("min")


def test_the_scores_of_another_metric_are_not_compared_with_the_checkpoints(tmp_path):
    def watching(metric, epochs):
        X, Y = K.placeholder((None, 4)), K.placeholder((None,), "int64")
        options = {"checkpoint": tmp_path / "m", "resume": True, "verbose": 0, "patience": 1}
        logits = N.Dense(3)(X)
        return training.train(
            X, Y, logits, (x, y), (x, y), metrics=metric, epochs=epochs, **options
        )

    watching(K.metrics.categorical_accuracy, 2)
    with pytest.warns(RuntimeWarning, match="is of valid/categorical_accuracy, and this run"):
        loop = watching(0, 5).loop
    assert (loop.stop_reason, loop.best_step) == ("finished", 5)
