import re

import numpy as np
import pytest
from support import run_python
from training_support import AtBatch, Scripted, blobs

from nnops import backend as K
from nnops import training
from nnops.errors import DTypeError


def classifying(callbacks=(), verbose=0):
    X, Y = K.placeholder((None, 4)), K.placeholder((None,), "int64")
    accuracy = K.metrics.categorical_accuracy(Y, X[:, :3], name="[bold]acc")
    score = K.function([X, Y], [accuracy, K.metrics.confusion_matrix(Y, X[:, :3], 3)])
    loop = training.MainLoop(8, verbose=verbose, labels=["cat", "dog", "[eel]"])
    loop.set_train_task(K.function([X, Y], accuracy), blobs(30), 2).set_valid_task(score, blobs(9))
    return loop.set_eval_task(score, blobs(20, 1)).set_callbacks(callbacks).run()


def test_nothing_is_printed_at_verbose_0(capfd):
    classifying()  # A framework may print when it is first imported.
    capfd.readouterr()
    classifying([training.EpochSummary(), training.EarlyStopPatience(patience=1)])
    assert capfd.readouterr() == ("", "")


def test_plain_lines_off_a_terminal_and_more_at_each_level(capsys):
    printed = []
    for verbose in range(1, 5):
        loop = classifying(verbose=verbose)
        printed.append(capsys.readouterr().out)
    assert all(text.isascii() and not {"\r", "\x1b"} & set(text) for text in printed)
    assert list(map(len, printed)) == sorted(set(map(len, printed)))
    assert f"train epoch 2/2  [bold]acc {loop.history['train']['[bold]acc'][1]:.4g}" in printed[0]
    row = " +".join(map(str, loop.history["eval"]["confusion_matrix"][0][2]))
    assert re.search(rf"2 \[eel\] +{row}\n", printed[1])


def test_bars_and_tables_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    classifying(verbose=2)
    text = capsys.readouterr().out
    assert all(part in text for part in ("━", "1/4", "[eel]", "[bold]acc"))
    with pytest.raises(ZeroDivisionError):
        classifying([AtBatch(2, lambda task: 1 / 0)], verbose=2)
    text = capsys.readouterr().out
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor must come back"


def test_log_false_silences_one_callback(capsys):
    for log in (True, False):
        Scripted([1, 2], [training.EarlyStopPatience(patience=1, log=log)], verbose=1).run()
        assert ("Stopping early" in capsys.readouterr().out) == log


def test_progbar_weighs_its_values_and_can_be_used_again(capsys):
    bar = training.Progbar(10, name="pass")
    bar["loss"] = 1.0
    bar.add(8)
    assert not capsys.readouterr().out
    bar.update(10, [("loss", np.float32(6))])
    assert bar["loss"] == 2 and capsys.readouterr().out.startswith("pass 10/10  loss 2  (")
    bar["loss"] = 7.0
    assert bar.add(4).means == {"loss": 7} and bar.seen == 4
    assert list(training.Progbar(iter("abc"), "letters")) == ["a", "b", "c"]
    assert capsys.readouterr().out.startswith("letters 3  (")


def test_a_value_that_is_not_a_number_is_refused_by_name():
    with pytest.raises(DTypeError, match=r"'phase' .* numbers, got 'warm-up'"):
        training.Progbar(2).add(phase="warm-up")
    loop = training.MainLoop(verbose=0)
    loop.set_train_task(lambda x: {"loss": 1.0, "phase": "warm-up"}, np.zeros(1))
    with pytest.raises(DTypeError, match=r"'phase' .* numbers"):
        loop.run()


def test_the_summary_draws_the_curves_and_the_confusion_matrix(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    summary = training.EpochSummary(["train", "valid"], save_path=tmp_path / "new" / "curves.png")
    history = classifying([summary]).history
    curves, matrix = summary.figure().axes
    for line, task in zip(curves.lines, ["train", "valid"], strict=True):
        assert line.get_xydata().T.tolist() == [[4, 8], history[task]["[bold]acc"]]
    assert [label.get_text() for label in matrix.get_yticklabels()] == ["cat", "dog", "[eel]"]
    counts = history["valid"]["confusion_matrix"][-1].ravel().tolist()
    assert [int(text.get_text()) for text in matrix.texts] == counts
    summary.figure().savefig(tmp_path / "final.png", dpi=120)
    assert np.array_equal(*(image.imread(tmp_path / f) for f in ("new/curves.png", "final.png")))


def test_tensorboard_reads_the_logs_of_a_resumed_run(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def run(*callbacks):
        board = training.TensorBoard(tmp_path / "logs", every=2)
        every_third = training.CheckpointEpoch("train", 3)
        job = Scripted([5, 1, 3, 4, 2, 6], [board, every_third, *callbacks])
        job.loop.set_checkpoint(tmp_path / "m").run(resume=True)

    with pytest.raises(ZeroDivisionError):
        run(AtBatch(10, lambda task: 1 / 0))  # two epochs past its last checkpoint
    run()

    def read(task, tag):
        scalars = events.EventAccumulator(str(tmp_path / "logs" / task)).Reload().Scalars(tag)
        return [(event.step, event.value) for event in scalars]

    assert read("valid", "loss") == list(enumerate([5, 1, 3, 4, 2, 6], 1))
    assert read("train", "batch/w") == [(2, 1), (4, 3), (6, 5)]


def test_importing_starts_no_framework():
    heavy = "{'tensorflow', 'torch', 'matplotlib', 'tensorboard'}"
    assert run_python(f"import sys, nnops.training; print({heavy} & set(sys.modules))") == "set()\n"
