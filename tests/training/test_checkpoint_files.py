import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DATA, ROOT, assert_same_bits
from training_support import AtBatch, Job, Scripted, blobs, write_as_release_1

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training
from nnops.archive import container, manifest, records
from nnops.training import checkpoints


def scripted(path, scores, epochs=None, callbacks=(), rollback=True, **options):
    run = Scripted(scores, callbacks, epochs=epochs, allow_rollback=rollback)
    run.loop.set_checkpoint(path, run.w, **options)
    return run


def on_disk(folder):
    """The `w` that each file gives."""
    return {f.name: float(K.get_value(N.deserialize(f))) for f in sorted(folder.iterdir())}


def patient():
    return [training.EarlyStopPatience("valid", "loss", patience=99)]


def test_files_are_numbered_on_from_those_there(tmp_path):
    scripted(tmp_path / "m[1]", [3, 2, 1]).run()
    assert on_disk(tmp_path) == {f"m[1].{i}": i for i in range(4)}
    scripted(tmp_path / "m[1]", [3] * 7).run()
    scripted(tmp_path / "m[1]", [3]).run()
    assert on_disk(tmp_path).items() >= {"m[1].4": 0, "m[1].12": 0, "m[1].13": 1}.items()


def test_resuming_from_a_numbered_files_own_name_warns(tmp_path):
    scripted(tmp_path / "m", [3, 2]).run()
    with pytest.warns(RuntimeWarning, match="m.2 is itself a checkpoint.*without its number"):
        scripted(tmp_path / "m.2", [3]).loop.run(resume=True)
    assert on_disk(tmp_path) == {"m.0": 0, "m.1": 1, "m.2": 2, "m.2.0": 0, "m.2.1": 1}


def test_loading_the_path_without_a_number_names_the_newest_checkpoint(tmp_path):
    scripted(tmp_path / "m[1]", [3] * 11).run()
    (tmp_path / "m[1].12.bak").touch()
    with pytest.raises(FileNotFoundError, match=r"no such file; .* up to .*m\[1\]\.11$"):
        N.deserialize(tmp_path / "m[1]")


def test_a_checkpoint_loads_as_its_obj_and_the_last_has_the_best_weights(tmp_path, quick_engine):
    job, extra = Job(), K.variable([1, 2], name="extra")
    obj = {"model": job.model, "optimizer": job.optimizer, "names": ["a", "b"]}
    job.loop.set_checkpoint(tmp_path / "new" / "job", obj, variables=[extra]).run()
    assert job.loop.best_step < job.loop.step
    saved, extras = N.deserialize(job.loop.checkpoint, return_variables=True)
    assert saved["names"] == ["a", "b"] and K.get_value(extras[0]).tolist() == [1, 2]
    assert K.get_value(saved["optimizer"].step) == K.get_value(job.optimizer.step)
    assert_same_bits(saved["model"](blobs(9)[0]), job.model(blobs(9)[0]))


def test_without_obj_a_checkpoint_loads_as_the_variables(tmp_path):
    run = Scripted([5, 1, 3])
    run.loop.set_checkpoint(tmp_path / "m").run()
    (w,) = N.deserialize(run.loop.checkpoint)
    assert w.name == "w" and K.get_value(w) == K.get_value(run.w) == 2


def test_a_model_from_a_checkpoint_saves_without_the_run(tmp_path, quick_engine):
    job = Job(tmp_path / "job", epochs=1)
    job.loop.run()
    assert N.serialize(N.deserialize(job.loop.checkpoint)) == N.serialize(job.model)


@pytest.mark.parametrize(
    ("limit", "kept"), [(1, [2, 6]), (2, [2, 6]), (3, [2, 5, 6]), (-1, list(range(7)))]
)
def test_rotation_keeps_the_best_and_the_latest(tmp_path, limit, kept):
    scores = [5, 1, 3, 4, 2, 6]
    for epochs in (3, 6):  # the restart must not forget which was best
        scripted(tmp_path / "m", scores, epochs, patient(), False, max_checkpoint=limit).run(True)
    assert on_disk(tmp_path) == {f"m.{i}": i for i in kept}


def test_a_failed_save_deletes_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise nnops.errors.ArchiveWriteError("no space left")

    fill = AtBatch(5, lambda _: monkeypatch.setattr(records, "write", full))
    with pytest.raises(OSError, match="no space"):
        scripted(tmp_path / "m", [4, 3, 2, 1], None, [fill], max_checkpoint=1).run()
    assert on_disk(tmp_path) == {"m.2": 2}


@pytest.mark.parametrize("rollback", [True, False])
def test_one_file_never_gets_a_worse_model(tmp_path, rollback):
    scores, seen = [5, 1, 3, 4, 0.5], []
    for epochs in range(1, 6):
        run = scripted(tmp_path / "m", scores, epochs, patient(), rollback, increasing=False)
        run.run(resume=True)
        seen.append(on_disk(tmp_path))
    assert seen == [{"m": w} for w in (1, 2, 2, 2, 5)]


def test_a_fresh_run_rotates_only_its_own_files(tmp_path):
    scripted(tmp_path / "m", [3, 1], max_checkpoint=1).run()
    scripted(tmp_path / "m", [5, 4, 3], 2, max_checkpoint=1).run()
    assert on_disk(tmp_path) == {"m.2": 2, "m.5": 2}
    scripted(tmp_path / "m", [5, 4, 0], max_checkpoint=1).run(resume=True)
    assert on_disk(tmp_path) == {"m.2": 2, "m.6": 3}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.filterwarnings("ignore:.*resuming from")
def test_rotation_keeps_whatever_else_has_a_numbered_name(tmp_path):
    scripted(tmp_path / "m", [4, 3, 2, 1], 2).run()
    N.serialize([1], tmp_path / "m.1", override=True)  # over one of the run's own
    (tmp_path / "m.7").write_bytes((tmp_path / "m.2").read_bytes())  # a backup
    N.serialize([2], tmp_path / "m.8")
    (tmp_path / "m.20261225").write_text("notes")
    (tmp_path / "m.20261226").mkdir()
    theirs = {k: v for k, v in contents(tmp_path).items() if k not in ("m.0", "m.2")}
    assert scripted(tmp_path / "m", [4, 3, 2, 1], max_checkpoint=1).run(resume=True) == 4
    assert contents(tmp_path).items() >= theirs.items()
    assert contents(tmp_path).keys() - theirs.keys() == {"m.2", "m.20261228"}


def test_a_fresh_run_sets_an_earlier_runs_one_file_aside(tmp_path):
    scripted(tmp_path / "m", [3, 1], increasing=False).run()
    scripted(tmp_path / "m", [5], increasing=False, rollback=False).run()
    scripted(tmp_path / "m", [5, 4, 3], increasing=False).run()
    assert on_disk(tmp_path) == {"m": 3, "m.previous": 2, "m.previous1": 1}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("content", [b"notes", N.serialize([1])], ids=["text", "model"])
def test_one_file_or_the_history_never_replaces_something_else(tmp_path, content, resume):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(nnops.ArchiveError, match="use another path"):
        scripted(tmp_path / "m", [1], increasing=False).run(resume)
    with pytest.raises(nnops.ArchiveError, match="not a training history"):
        scripted(tmp_path / "run", [1], save_history=tmp_path / "m").run(resume)
    assert contents(tmp_path) == {"m": content}


def test_a_model_saved_over_the_one_file_during_a_run_is_kept(tmp_path):
    save = AtBatch(3, lambda _: N.serialize(K.variable(9.0), tmp_path / "m", override=True))
    scripted(tmp_path / "m", [3, 2, 1], None, [save], increasing=False).run()
    assert on_disk(tmp_path) == {"m": 3, "m.previous": 9}


@pytest.mark.parametrize("spelling", ["real/m", "link/m", "real/../real/m"])
def test_a_second_live_run_is_refused(tmp_path, monkeypatch, spelling):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path)

    def others(task):
        with ThreadPoolExecutor() as pool, pytest.raises(FileExistsError, match="another run"):
            pool.submit(scripted(spelling, [1]).run).result()
        scripted(f"{spelling}2", [1]).run()

    scripted(tmp_path / "real" / "m", [2, 1], None, [AtBatch(1, others)]).run()
    assert on_disk(tmp_path / "real").keys() == {"m.0", "m.1", "m.2", "m2.0", "m2.1"}


HOLDER = """
import os, sys, numpy as np
from nnops import training

def step(x):
    if not os.fork():  # as a data loader's worker is
        print("running", flush=True)
    sys.stdin.read()
    os._exit(0)

training.MainLoop(verbose=0).set_train_task(step, np.zeros(1)).set_checkpoint(sys.argv[1]).run()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
def test_a_killed_run_holds_no_lock_even_if_its_child_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "m"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **pipes) as holder:
        assert holder.stdout.readline() == b"running\n"
        with pytest.raises(FileExistsError, match="another run"):
            scripted(tmp_path / "m", [1]).run()
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        scripted(tmp_path / "m", [1]).run()
    assert contents(tmp_path).keys() == {"m.0", "m.1", "m.2"}


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
@pytest.mark.parametrize("folder", ["runs", "pickled_data upgrade nnops"])
def test_a_damaged_newest_is_reported_and_the_one_before_used(tmp_path, damage, folder):
    tmp_path /= folder
    scripted(tmp_path / "m", [4, 3, 2, 1], 2).run()
    (tmp_path / "m.2").write_bytes(damage((tmp_path / "m.2").read_bytes()))
    run = scripted(tmp_path / "m", [4, 3, 2, 1], max_checkpoint=4)
    with pytest.warns(RuntimeWarning, match=r"m\.2.*resuming from .*m\.1"):
        assert run.run(resume=True) == 4
    (tmp_path / "m.2").unlink()  # it was kept, since nothing shows whose it is
    assert on_disk(tmp_path) == {"m.1": 1, "m.3": 2, "m.4": 3, "m.5": 4}


@pytest.mark.parametrize("change", [{"format": 99}, {"requires": ["warp"]}])
def test_a_whole_checkpoint_that_cannot_be_read_is_not_passed_over(tmp_path, change):
    scripted(tmp_path / "m", [2, 1]).run()
    with (tmp_path / "m.2").open("rb") as file:
        fields = json.loads(container.read_header(file.read).manifest)
    text = manifest.dumps(fields | change | {"tensors": {}})
    (tmp_path / "m.2").write_bytes(b"".join(container.chunks(text, {})))
    with pytest.raises(nnops.ArchiveError, match="m.2.*upgrade nnops"):
        scripted(tmp_path / "m", [2, 1]).run(resume=True)


def test_what_cannot_be_resumed_is_an_error_not_a_fresh_start(tmp_path, monkeypatch):
    (tmp_path / "bad.0").write_bytes(b"junk")
    N.serialize([1], tmp_path / "plain.0")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 2)
        scripted(tmp_path / "newer", [1]).run()
    for name, message in {
        "bad": "is whole",
        "plain": "not a checkpoint",
        "newer": "upgrade",
    }.items():
        with pytest.raises(nnops.ArchiveError, match=message):
            scripted(tmp_path / name, [1]).run(resume=True)


def test_what_a_killed_save_left_is_cleared(tmp_path):
    (tmp_path / ".m.3.0123456789abcdef.tmp").touch()
    (tmp_path / ".model.3.0123456789abcdef.tmp").touch()
    scripted(tmp_path / "m", [1]).run()
    assert [f.name for f in tmp_path.glob(".*")] == [".model.3.0123456789abcdef.tmp"]


def test_an_unsavable_obj_fails_before_the_first_step(tmp_path):
    pytest.importorskip("dill")
    run = Scripted([2, 1])
    run.loop.set_checkpoint(tmp_path / "m", {"kept": range(3)})
    with pytest.raises(nnops.ArchiveError, match="allow_pickle"):
        run.run()
    assert run.loop.step == 0
    run.loop.set_checkpoint(tmp_path / "m", {"kept": range(3)}, allow_pickle=True).run()
    assert run.loop.run(resume=True).step == 2
    assert N.deserialize(tmp_path / "m.2", allow_pickle=True) == {"kept": range(3)}


def test_checkpoints_within_an_epoch(tmp_path):
    w, X = K.variable(0.0), K.placeholder((None,))
    loop = training.MainLoop(1, verbose=0).set_checkpoint(tmp_path / "m", w)
    loop.set_train_task(K.function([X], [], [(w, w + 1)]), np.zeros(4), epoch=2)
    loop.set_callbacks(training.CheckpointEpoch("train", training.Timer(batch=3))).run()
    assert list(on_disk(tmp_path).values()) == [0, 3, 6, 8]


def test_the_history_as_json(tmp_path):
    scripted(tmp_path / "m", [2, np.nan], save_history=True).run()
    history = json.loads((tmp_path / "m.history.json").read_text())
    assert history == {"train": {"w": [0, 1]}, "valid": {"loss": [2, None]}}


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    """The file was written after four of these epochs, and is never written again."""
    (tmp_path / "m.4").write_bytes((DATA / "checkpoint_v1.nnops").read_bytes())
    callbacks = [training.EarlyStopPatience("valid", "loss", patience=3)]
    run = scripted(tmp_path / "m", [5, 1, 3, 4, 2, 0], callbacks=callbacks)
    assert run.run(resume=True) == 2
    assert run.loop.stop_reason == "early"
    assert run.loop.history == {"train": {"w": [0, 1, 2, 3, 4]}, "valid": {"loss": [5, 1, 3, 4, 2]}}


def test_checkpoints_that_list_no_files_are_rotated_by_the_run_that_they_lead_to(
    tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(records, "write", write_as_release_1)
        scripted(tmp_path / "m", [9]).run()
        scripted(tmp_path / "m", [4, 3, 2, 1], 3).run()
    (tmp_path / "m.2").unlink()
    (tmp_path / "m.0").unlink()
    scripted(tmp_path / "m", [4, 3, 2, 1], max_checkpoint=2).run(resume=True)
    assert on_disk(tmp_path) == {"m.1": 1, "m.5": 3, "m.6": 4}


def test_a_callback_added_on_resuming_must_beat_the_best_so_far(tmp_path):
    scripted(tmp_path / "m", [5, 1, 3, 2], 2).run()
    assert scripted(tmp_path / "m", [5, 1, 3, 2], callbacks=patient()).run(resume=True) == 2


def test_a_run_that_ends_as_it_resumes_still_leaves_the_best_weights_last(tmp_path):
    with pytest.raises(ZeroDivisionError):
        scripted(tmp_path / "m", [5, 1, 3, 2], None, [AtBatch(7, lambda task: 1 / 0)]).run()
    scripted(tmp_path / "m", [5, 1, 3]).run(resume=True)
    assert on_disk(tmp_path).items() >= {"m.3": 3, "m.4": 2}.items()
