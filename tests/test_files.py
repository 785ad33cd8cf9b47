"""The atomic writer. Saving a model through it is tested in archive/test_durability.py."""

import errno
import os
import stat
import sys
import threading

import pytest

from nnops import ArchiveError, files


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_open_files_take_their_names_together_or_not_at_all(tmp_path):
    a, b = tmp_path / "a", tmp_path / "deep" / "b"
    a.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.writing(a, b) as opened:
        opened[0].write(b"new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": b"old"}
    with files.writing(a, b) as opened:
        for file in opened:
            file.write(b"now")
            file.seek(1)
            file.write(b"e")
        assert a.read_bytes() == b"old" and not b.exists()
    assert contents(tmp_path) == {"a": b"new", "deep/b": b"new"}


def test_one_refusal_keeps_the_whole_group(tmp_path):
    (tmp_path / "m.data").write_bytes(b"old")
    (tmp_path / "m").mkdir()
    with (
        pytest.raises(FileExistsError, match="m is a folder"),
        files.replacing(tmp_path / "m") as m,
    ):
        m.write_bytes(b"new")
        m.with_suffix(".data").write_bytes(b"new")
    assert contents(tmp_path) == {"m.data": b"old"} and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("platform", [sys.platform, "one that cannot exchange"])
def test_a_folder_replaces_a_folder_if_the_check_allows(tmp_path, monkeypatch, platform):
    def export(name, check):
        with files.replacing(tmp_path / "m", check) as folder:
            folder.mkdir()
            (folder / name).write_bytes(b"1")

    monkeypatch.setattr(sys, "platform", platform)
    export("first", files.check_absent)
    for check in (files.check_absent, files.check_file):
        with pytest.raises(FileExistsError):
            export("second", check)
    export("third", lambda new, old: None)
    assert contents(tmp_path) == {"m/third": b"1"} and os.listdir(tmp_path) == ["m"]


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path):
    (path := tmp_path / "m").write_bytes(b"old")
    (closing := threading.Timer(0.2, path.open("rb").close)).start()
    files.write(path, [b"new"])
    closing.join()
    assert contents(tmp_path) == {"m": b"new"}


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses")
def test_a_file_that_stays_open_is_kept_and_the_write_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_READER_SECONDS", 0.1)
    (path := tmp_path / "m").write_bytes(b"old")
    with path.open("rb"), pytest.raises(ArchiveError, match="cannot write"):
        files.write(path, [b"new"])
    assert contents(tmp_path) == {"m": b"old"}


def test_the_systems_refusal_names_the_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ArchiveError, match="cannot write .*below: ") as caught:
        files.write(tmp_path / "file" / "below", [b""])
    assert isinstance(caught.value, OSError) and caught.value.errno


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drives_cache(tmp_path, monkeypatch, failure):
    fcntl, calls = pytest.importorskip("fcntl"), []

    def control(descriptor, command):
        if failure:
            raise OSError(failure, os.strerror(failure))
        calls.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode)))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    if failure == errno.EIO:
        with pytest.raises(ArchiveError, match="Input/output"):
            files.write(tmp_path / "m", [b"new"])
        assert not calls and not os.listdir(tmp_path)
    else:
        files.write(tmp_path / "m", [b"new"])
        assert calls == (["fsync"] * 2 if failure else [(51, False), (51, True)])
