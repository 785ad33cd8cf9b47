"""One live run for each checkpoint path.

The operating system holds the lock, so it ends with the process however that dies.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnops.errors import ArchiveExistsError
from nnops.training.notices import warn

_held: set[BinaryIO] = set()
_changing = threading.Lock()  # so that no fork sees a lock that is not in `_held`


def _release_in_child() -> None:
    """A forked process, such as a data loader's worker, may outlive the run."""
    while _held:
        _held.pop().close()
    _changing.release()


if sys.platform == "win32":

    def _acquire(name: Path) -> BinaryIO:
        with suppress(OSError):  # an open file cannot be deleted, so only a dead run's is
            name.unlink()
        return open(name, "xb", 0)

    def _release(name: Path, file: BinaryIO) -> None:
        file.close()
        with suppress(OSError):
            name.unlink()

else:
    import fcntl

    os.register_at_fork(
        before=_changing.acquire,
        after_in_parent=_changing.release,
        after_in_child=_release_in_child,
    )

    def _acquire(name: Path) -> BinaryIO:
        while True:
            file = open(name, "ab", 0)  # noqa: SIM115
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                file.close()
                raise
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), name.stat()):
                    return file
            file.close()  # the run before deleted it between the opening and the locking

    def _release(name: Path, file: BinaryIO) -> None:
        with suppress(OSError):
            name.unlink()
        file.close()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path`, which has no symbolic link in it, against other threads and processes."""
    name, file = path.with_name(f".{path.name}.lock"), None
    try:
        with suppress(FileExistsError):  # a file is in the way, as opening the lock will say
            path.parent.mkdir(parents=True, exist_ok=True)
        with _changing:
            _held.add(file := _acquire(name))
    except (BlockingIOError, FileExistsError):
        raise ArchiveExistsError(
            f"another run is saving its checkpoints to {path}; wait for it, or use another path"
        ) from None
    except OSError as error:
        if os.access(path.parent, os.W_OK | os.X_OK):  # or else the first save will explain
            warn(f"cannot lock {name} ({error.strerror}), so a second run on {path} is not refused")
    try:
        yield
    finally:
        with _changing:
            if file in _held:
                _held.remove(file)
                _release(name, file)
