"""What a run asks of the operating system. These tests are also run on Windows."""

import os
import signal
import subprocess
import sys

import pytest

from nnops.training.locking import locked
from nnops.training.signals import deferred

HOLD = """
import pathlib, sys
from nnops.training.locking import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    input()
"""


def test_a_lock_is_held_by_one_at_a_time_and_leaves_no_file(tmp_path):
    for _ in range(2):
        with locked(tmp_path / "run"):
            for _ in range(2):
                with pytest.raises(FileExistsError, match="another run"), locked(tmp_path / "run"):
                    pass
        assert not os.listdir(tmp_path)


def test_a_lock_ends_with_its_process(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        with pytest.raises(FileExistsError, match="another run"), locked(tmp_path / "run"):
            pass
        holder.kill()
    with locked(tmp_path / "run"):
        assert os.listdir(tmp_path) == [".run.lock"]


def test_the_file_that_a_power_cut_leaves_is_no_lock(tmp_path):
    (tmp_path / ".run.lock").touch()
    with locked(tmp_path / "run"):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", *["SIGBREAK"] * (sys.platform == "win32")])
def test_a_signal_becomes_a_request_and_its_handler_is_put_back(name):
    number, requests = getattr(signal, name), []
    before = signal.getsignal(number)
    with deferred(lambda: requests.append(name)):
        signal.raise_signal(number)
    assert requests == [name] and signal.getsignal(number) == before
