"""Whatever happens to a save, its path holds a whole file. A lazy load never gives other values."""

import errno
import io
import json
import os
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, randn, run_python

from nnops import ArchiveError
from nnops import nnet as N

posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork, rlimits or modes")
forms = pytest.mark.parametrize("binary", [True, False], ids=["file", "folder"])
X = randn(2, 3)


@pytest.fixture(params=["unnamed", "named"])
def staging(request, monkeypatch):
    """Both ways of writing the temporary file."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def built():
    model = N.Sequence([N.Dense(64), N.Dense(2)])
    model(X)
    return model


@posix
@forms
@pytest.mark.parametrize("exists", [True, False], ids=["replacing", "new"])
def test_a_kill_before_each_step_of_a_save(tmp_path, binary, exists):
    code = f"""
        import io, itertools, json, os, signal, sys
        import numpy as np
        from nnops import nnet as N

        HARMLESS = "fspath fileno flush stat lstat getcwd urandom close".split()

        def kill_at(count):
            def hook(frame, event, function):
                nonlocal count
                module = getattr(function, "__module__", None)
                is_write = isinstance(getattr(function, "__self__", None), io.BufferedIOBase)
                if event == "c_call" and (is_write or module == "posix"):
                    if function.__name__ not in HARMLESS and (count := count - 1) < 0:
                        print(json.dumps(function.__name__), flush=True)
                        os.kill(os.getpid(), signal.SIGKILL)
            sys.setprofile(hook)

        for step in itertools.count():
            os.mkdir(str(step))
            save = dict(path=f"{{step}}/m", binary_output={binary}, override={exists})
            if {exists}:
                N.serialize(["old"], **save)
            if not os.fork():
                kill_at(step)
                N.serialize(["new", np.arange(9), np.ones(9)], **save)
                sys.setprofile(None)
                os._exit(0)
            if os.waitstatus_to_exitcode(os.wait()[1]) != -{int(signal.SIGKILL)}:
                break
    """
    calls = [*map(json.loads, run_python(code, cwd=tmp_path).split()), "none"]
    assert {"write", "fsync"} <= set(calls)
    found = []
    for step in range(len(calls)):
        path = tmp_path / str(step) / "m"
        found.append(N.deserialize(path)[0] if path.exists() else "absent")
    before = "old" if exists else "absent"
    assert found == sorted(found, key="new".__eq__) and set(found) == {before, "new"}
    if sys.platform == "linux":  # where the tensors are written to a file that has no name yet
        writing = range(calls.index("write"), calls.index("fsync") + 1)
        assert not [path for step in writing for path in (tmp_path / str(step)).rglob("*.tmp")]


@posix
def test_a_full_disk(tmp_path):
    code = """
        import errno, resource
        import numpy as np
        from nnops import ArchiveError, nnet as N
        for name in ("file", "folder"):
            N.serialize("old", name, binary_output=name == "file")
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for name in ("file", "folder", "new file", "new folder"):
            try:
                N.serialize(np.ones(9999), name, binary_output="file" in name, override=True)
            except ArchiveError as error:
                print(isinstance(error, OSError) and error.errno == errno.EFBIG)
    """
    assert run_python(code, cwd=tmp_path).split() == ["True"] * 4
    assert N.deserialize(tmp_path / "file") == N.deserialize(tmp_path / "folder") == "old"
    names = sorted(path.name for path in tmp_path.rglob("*"))
    assert names == ["file", "folder", "manifest.json", "model.nnops"]


def failing_sync(monkeypatch, on_folders, number):
    real = os.fsync

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == on_folders:
            raise OSError(number, os.strerror(number))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


@forms
def test_a_failed_sync_of_the_file_keeps_the_old_one(tmp_path, monkeypatch, staging, binary):
    path = N.serialize("old", tmp_path / "m", binary_output=binary)
    failing_sync(monkeypatch, False, errno.EIO)
    with pytest.raises(ArchiveError, match="cannot save.*Input/output"):
        N.serialize("new", path, binary_output=binary, override=True)
    assert N.deserialize(path) == "old" and not list(tmp_path.rglob("*.tmp"))


@posix
def test_a_failed_sync_of_the_folder_says_that_the_new_file_is_there(tmp_path, monkeypatch):
    path = N.serialize("old", tmp_path / "m")
    failing_sync(monkeypatch, True, errno.EIO)
    with pytest.raises(ArchiveError, match="is saved and whole, but syncing its folder failed"):
        N.serialize("new", path, override=True)
    assert N.deserialize(path) == "new"
    failing_sync(monkeypatch, True, errno.EINVAL)  # a file system that cannot sync folders
    assert N.deserialize(N.serialize("newer", path, override=True)) == "newer"


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def link(*_, **__):
        raise PermissionError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", link)
    assert N.deserialize(N.serialize("new", tmp_path / "m")) == "new"
    assert os.listdir(tmp_path) == ["m"]


@forms
def test_two_writers_and_a_reader_share_a_path(tmp_path, staging, binary):
    path = tmp_path / "m"

    def take_turns(number):
        for _ in range(8):
            N.serialize(np.full(50_000, number), path, binary_output=binary, override=True)
            assert len(set(N.deserialize(path))) == 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_turns, range(3)))
    assert not list(tmp_path.rglob("*.tmp"))


@forms
def test_without_override_only_the_first_of_two_writers_wins(tmp_path, monkeypatch, binary):
    path, real = tmp_path / "m", os.fsync

    def let_the_other_in(descriptor):
        monkeypatch.setattr(os, "fsync", real)
        N.serialize("first", path, binary_output=binary)

    monkeypatch.setattr(os, "fsync", let_the_other_in)
    with pytest.raises(FileExistsError):
        N.serialize("second", path, binary_output=binary)
    assert N.deserialize(path) == "first" and os.listdir(tmp_path) == ["m"]


@posix
def test_a_file_follows_the_umask_and_keeps_its_mode(tmp_path, staging):
    before = os.umask(0o027)
    try:
        path = N.serialize(1, tmp_path / "m")
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    assert stat.S_IMODE(N.serialize(2, path, override=True).stat().st_mode) == 0o600


class Trickle(io.RawIOBase):
    """A raw stream that moves seven bytes at a time, and then no more."""

    def __init__(self, data=b"", room=10**9):
        self.data, self.room = bytearray(data), room

    def write(self, data):
        if len(self.data) >= self.room:
            return None
        self.data += data[:7]
        return len(data[:7])

    def readinto(self, buffer):
        count = min(7, len(buffer), len(self.data))
        buffer[:count], self.data[:count] = self.data[:count], b""
        return count


def test_raw_streams_may_move_less_than_they_are_asked_to():
    model = built()
    stream = N.serialize(model, Trickle())
    assert stream.data == N.serialize(model)
    assert_same_bits(N.deserialize(stream)(X), model(X))
    with pytest.raises(ArchiveError, match="takes no more data"):
        N.serialize(model, Trickle(room=100))


@posix
def test_a_lazy_file_that_is_replaced_or_deleted_gives_the_original_values(tmp_path):
    model, path = built(), tmp_path / "m"
    first, second = (
        N.deserialize(N.serialize(model, path, override=True), force_restore_vars=False)
        for _ in range(2)
    )
    N.serialize(built(), path, override=True)
    path.unlink()
    assert_same_bits(first(X), model(X))
    assert N.serialize(second) == N.serialize(model)


@pytest.mark.parametrize("how", ["cut short", "checksum"])
def test_a_lazy_file_that_is_cut_or_overwritten_in_place_is_an_error(tmp_path, how):
    model = built()
    path = N.serialize(model, tmp_path / "m")
    loaded, original = N.deserialize(path, force_restore_vars=False), path.read_bytes()
    path.write_bytes(original[:100] if how == "cut short" else N.serialize(built()))
    with pytest.raises(ArchiveError, match=f"cannot load .*m: .*{how}"):
        loaded(X)
    path.write_bytes(original)
    assert_same_bits(loaded(X), model(X))
