"""Writing files so that, whatever happens, a path holds what it held or all of what is new.

New contents are written and synced beside their target, and then renamed. Of several files, none
is renamed until all are whole.
"""

import errno
import glob
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnops.errors import ArchiveExistsError, ArchiveWriteError, DTypeError, NNOpsError

Chunks = Iterable[bytes | memoryview]
Check = Callable[[Path, Path], None]  # given what is new and what is there, raises to keep that

# A folder that cannot be opened, or a file system that has no such thing as syncing one.
_UNSYNCABLE = (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)
_READER_SECONDS = 5


def as_path(path: object) -> Path:
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise DTypeError(f"expected a path or an open binary file, got {path!r:.60}")
    return Path(os.path.expanduser(text))


def numbers_after(path: Path) -> list[int]:
    """Each `n` for which `path.n` exists, in order. Checkpoints are named so."""
    names = path.parent.glob(f"{glob.escape(path.name)}.*")
    endings = (file.name[len(path.name) + 1 :] for file in names)
    return sorted(int(e) for e in endings if re.fullmatch("0|[1-9][0-9]*", e))


@contextmanager
def refusals(action: str) -> Iterator[None]:
    """Turn the operating system's errors into "cannot `action`: why"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, NNOpsError):
            raise
        refusal = ArchiveWriteError(f"cannot {action}: {error.strerror or error}")
        refusal.errno = error.errno
        raise refusal from error


def check_absent(new: Path, old: Path) -> None:
    """The `Check` that replaces nothing, even if another writer gets there at the last moment."""
    raise ArchiveExistsError(f"{old} exists; pass override=True to replace it")


def check_file(new: Path, old: Path) -> None:
    """The `Check` that lets a file replace a regular file, and nothing else."""
    if new.is_dir() or not old.is_file():
        kind = "folder" if old.is_dir() else "file" if old.is_file() else "special file"
        raise ArchiveExistsError(f"{old} is a {kind}, which this export cannot replace")


def write(path: Path, chunks: Chunks, check: Check = check_file, verb: str = "write") -> None:
    """Write one file."""
    with refusals(f"{verb} {path}"), _Draft(_resolved(path)) as draft:
        _publish({draft.finish(chunks): draft.target}, check)


@contextmanager
def writing(*paths: Path, check: Check = check_file) -> Iterator[list[BinaryIO]]:
    """An open, seekable file for each path. They take their names if the block ends well."""
    action = f"write {' and '.join(map(str, paths))}"
    with ExitStack() as stack:
        with refusals(action):
            drafts = [stack.enter_context(_Draft(_resolved(path))) for path in paths]
        yield [draft.file for draft in drafts]
        with refusals(action):
            _publish({draft.finish(): draft.target for draft in drafts}, check)


@contextmanager
def replacing(path: str | os.PathLike[str], check: Check = check_file) -> Iterator[Path]:
    """For code that writes by name: a path of the same name in an empty folder.

    If the block ends well, every file and folder written there moves to `path`'s folder.
    """
    target = as_path(path)
    if target.name in ("", ".."):
        raise ArchiveExistsError(f"{target} is a folder; give the export a name of its own")
    with refusals(f"write {target}"), _beside(target) as scratch:
        scratch.mkdir(parents=True)
        yield scratch / target.name
        for item in scratch.rglob("*"):
            _sync_path(item)
        # Longest name first, so that a model's data is in place before the model.
        written = sorted(scratch.iterdir(), key=lambda item: -len(item.name))
        _publish({item: target.with_name(item.name) for item in written}, check)


def write_folder(
    path: Path, contents: Mapping[str, Chunks], check: Check, verb: str = "write"
) -> None:
    """Make a folder appear whole, or replace these files in the one that is there."""
    with refusals(f"{verb} {path}"), ExitStack() as stack:
        target = _resolved(path)
        is_there = target.is_dir()
        staged = {
            name: stack.enter_context(_Draft(target / name if is_there else target)).finish(chunks)
            for name, chunks in contents.items()
        }
        if not is_there:
            folder = stack.enter_context(_beside(target))
            folder.mkdir()
            staged = {name: file.rename(folder / name) for name, file in staged.items()}
            _sync_path(folder)
            if _rename_if_free(folder, target):
                return _sync_renamed(target)
            if not target.is_dir():
                return _publish({folder: target}, check)
        check(next(iter(staged.values())).parent, target)
        _publish({file: target / name for name, file in staged.items()}, check_file)


class _Draft(ExitStack):
    """An open file that is meant for `target`. Nothing is left of it unless it is published."""

    def __init__(self, target: Path) -> None:
        super().__init__()
        self.target = target
        self._name = self.enter_context(_beside(target))
        unnamed = _open_unnamed(target.parent)
        self._is_named = unnamed is None
        self.file = self._adopt(unnamed or self._name.open("xb"))

    def finish(self, chunks: Chunks = ()) -> Path:
        """Add `chunks`, and give the name of the whole, synced file."""
        for chunk in chunks:
            self.file.write(chunk)
        self.file.flush()
        _sync(self.file.fileno())
        if not self._is_named and not _link_unnamed(self.file, self._name):
            self.file.seek(0)
            unnamed, self._is_named = self.file, True
            self.file = self._adopt(self._name.open("xb"))
            shutil.copyfileobj(unnamed, self.file)
            return self.finish()
        self.file.close()
        return self._name

    def _adopt(self, file: BinaryIO) -> BinaryIO:
        self.callback(_discard, file)
        if hasattr(os, "fchmod"):
            with suppress(OSError):  # not every file system has modes
                if self.target.is_file():
                    os.fchmod(file.fileno(), stat.S_IMODE(self.target.stat().st_mode))
        return file


def _discard(file: BinaryIO) -> None:
    with suppress(OSError):  # closing flushes, which fails again on a full disk
        file.close()


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """On Linux a file can get its name once it is whole, so that a kill leaves no part of it."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _link_unnamed(file: BinaryIO, name: Path) -> bool:
    try:
        # Any `src_dir_fd` makes Python call `linkat`, which follows the link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
    except OSError:
        return False
    return True


def _resolved(path: Path) -> Path:
    target = Path(os.path.realpath(path))  # a symbolic link keeps pointing at the new file
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    """A fresh name in `target`'s folder, of which nothing is left afterwards."""
    temporary = target.parent / f".{target.name[:40]}.{secrets.token_hex(8)}.tmp"
    try:
        yield temporary
    finally:
        with suppress(OSError):
            shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink()


def _publish(moves: Mapping[Path, Path], check: Check) -> None:
    for new, target in moves.items():
        if target.exists():
            check(new, target)
    for new, target in moves.items():
        if check is check_absent:
            if not _rename_if_free(new, target):
                check_absent(new, target)
        elif target.is_dir() or (new.is_dir() and target.exists()):
            _exchange(new, target)
        else:
            _replace(new, target)
    for target in {target.parent: target for target in moves.values()}.values():
        _sync_renamed(target)


def _replace(new: Path, target: Path) -> None:
    """Windows cannot replace a file while a reader or a virus scanner has it open, so wait."""
    deadline = time.monotonic() + _READER_SECONDS
    while os.name == "nt" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(new, target)
        time.sleep(0.01)
    os.replace(new, target)


def _rename_if_free(new: Path, target: Path) -> bool:
    """False if another writer got there first: that fails a file's link and a folder's rename."""
    try:
        os.rename(new, target) if new.is_dir() else os.link(new, target)
    except OSError:
        if target.exists():
            return False
        os.replace(new, target)  # this file system has no links
    return True


def _exchange(new: Path, old: Path) -> None:
    """Replace a folder, or a file by a folder, which one rename cannot do."""
    import ctypes

    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap is not None and swap(here, bytes(new), here, bytes(old), exchange) == 0:
        return
    if new.is_dir() != old.is_dir():
        raise ArchiveExistsError(
            f"{old} is a {'folder' if old.is_dir() else 'file'}, which this system cannot replace "
            "atomically by the other kind; remove it first"
        )
    aside = old.rename(new.with_name(f"{new.name}.old"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise


def _sync_renamed(target: Path) -> None:
    try:
        _sync_path(target.parent)
    except OSError as error:
        raise ArchiveWriteError(
            f"{target} is saved and whole, but syncing its folder failed ({error.strerror}), "
            "so a power cut could still bring back what was there before"
        ) from error


def _sync_path(path: Path) -> None:
    try:
        # Windows syncs only what is open for writing, and opens no folder.
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSYNCABLE:
            raise


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where `fsync` leaves the data in the drive's own cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*_UNSYNCABLE, errno.ENOTTY):  # as on a network share
                raise
    os.fsync(descriptor)
