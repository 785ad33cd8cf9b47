"""Opening a file, a folder, bytes or a stream, and reading checked tensors from it."""

import io
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nnops.archive import container
from nnops.archive import manifest as manifests
from nnops.errors import ArchiveError, ArchiveNotFoundError, DTypeError, MissingPackageError
from nnops.files import as_path, numbers_after

FOLDER_FILE = "model.nnops"
FOLDER_MANIFEST = "manifest.json"

_BLOCK = 2**24  # the most that is asked of a stream at once, since some copy what they return

ReadAt = Callable[[memoryview, int], int]  # fills what it can of a buffer, from an offset


def is_archive(path: Path) -> bool:
    """Whether nnops wrote this file or folder, by its first bytes. It may still be damaged."""
    path = path / FOLDER_FILE if path.is_dir() else path
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{container.METADATA_KEY}":'.encode() in file.read(64)


def is_text(stream: object) -> bool:
    return isinstance(stream, io.TextIOBase) or bool(getattr(stream, "encoding", None))


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Whatever a bad file makes go wrong becomes one `ArchiveError`, "cannot `action`: why"."""
    try:
        with _as_archive_errors():
            yield
    except ArchiveError as error:
        if getattr(error, "action", None) != action:
            vars(error).update(action=action)
            error.args = (f"cannot {action}: {error}",)
        raise


@contextmanager
def _as_archive_errors() -> Iterator[None]:
    try:
        yield
    except (MissingPackageError, ArchiveError):
        raise
    except MemoryError:
        raise ArchiveError("there is not enough memory for it") from None
    except OSError as error:
        raise ArchiveError(error.strerror or str(error)) from error
    except Exception as error:
        raise ArchiveError(f"it is not valid ({type(error).__name__}: {error!s:.300})") from error


class Source(AbstractContextManager["Source"]):
    """An open archive with a checked manifest. Tensors are read, and checked, on request.

    A file stays open until `close`, or until the source is freed, so replacing it changes nothing.
    """

    def __init__(self, path_or_data: Any) -> None:
        self._held: dict[str, np.ndarray] = {}
        self.close: Callable[[], Any] = self._held.clear
        is_stream = hasattr(path_or_data, "read")
        is_data = isinstance(path_or_data, bytes | bytearray | memoryview)
        if is_stream and is_text(path_or_data):
            raise DTypeError("a file to load must be opened in binary mode, 'rb'")
        self.label = "the data" if is_stream or is_data else str(as_path(path_or_data))
        try:
            with self.blamed():
                if is_stream:
                    self._drain(path_or_data)
                else:
                    self._open(*(_in_memory(bytes(path_or_data)) if is_data else self._on_disk()))
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def blamed(self) -> AbstractContextManager[None]:
        """Any failure inside becomes one `ArchiveError` that names the file."""
        return explained(f"load {self.label}")

    def tensor(self, key: str) -> np.ndarray:
        """The checked value, in memory of its own."""
        with self.blamed():
            array = self._held[key] if key in self._held else self._read(key)
            if manifests.tensor_checksum(key, array) != self.manifest["tensors"][key]:
                raise ArchiveError(f"it is damaged: the tensor {key!r} does not match its checksum")
            return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _read(self, key: str) -> np.ndarray:
        extent = self.layout[key]
        array = np.empty(extent.shape, extent.dtype)
        if _fill(self._read_at, container.raw(array), extent.start) < array.nbytes:
            raise ArchiveError(f"it is cut short, in the tensor {key!r}")
        return array

    def _open(self, read_at: ReadAt, size: int | None) -> None:
        offset = 0

        def read(count: int) -> bytes:
            nonlocal offset
            buffer = np.empty(count, np.uint8).data
            offset += (filled := _fill(read_at, buffer, offset))
            return bytes(buffer[:filled])

        text, self.layout, self.size = container.read_header(read)
        if size is not None and size != self.size:
            fault = "cut short" if size < self.size else "damaged"
            raise ArchiveError(f"it is {fault}: it has {size:,} bytes, not {self.size:,}")
        self.manifest, self._read_at = manifests.loads(text), read_at
        if self.manifest["tensors"].keys() != self.layout.keys():
            raise ArchiveError("it is damaged: its tensors are not those that its manifest lists")

    def _drain(self, stream: Any) -> None:
        """Read all of a stream now: it may not seek, and its owner may close it."""

        def read_next(buffer: memoryview, _: int) -> int:
            if (data := stream.read(min(len(buffer), _BLOCK))) is None:
                raise ArchiveError("the stream is non-blocking, and has no data ready")
            buffer[: len(data)] = data
            return len(data)

        self._open(read_next, None)
        self._held.update({key: self._read(key) for key in self.layout})
        if stream.read(1):
            raise ArchiveError(f"it is damaged: it goes on past its {self.size:,} bytes")

    def _on_disk(self) -> tuple[ReadAt, int]:
        path = Path(self.label)
        path = path / FOLDER_FILE if path.is_dir() else path
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe could wait for ever
                raise ArchiveError("it is not a regular file; open it, and pass the open file")
            file = io.FileIO(path)
        except (FileNotFoundError, NotADirectoryError):
            raise ArchiveNotFoundError(_why_missing(Path(self.label))) from None
        self.close = weakref.finalize(self, file.close)
        self.close.atexit = False  # another exit handler may still need a value
        return _positional(file), os.fstat(file.fileno()).st_size


def _why_missing(path: Path) -> str:
    if path.is_dir():
        return f"the folder holds no {FOLDER_FILE}"
    if numbers := numbers_after(path):
        return f"there is no such file; checkpoints are numbered, up to {path}.{numbers[-1]}"
    return "there is no such file"


def _in_memory(data: bytes) -> tuple[ReadAt, int]:
    def read_at(buffer: memoryview, offset: int) -> int:
        part = memoryview(data)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    return read_at, len(data)


def _positional(file: io.FileIO) -> ReadAt:
    """Reads that share no position between threads or forked processes.

    The file is not mapped, since a mapped file that is truncated kills the process.
    """
    if hasattr(os, "preadv"):
        return lambda buffer, offset: os.preadv(file.fileno(), [buffer], offset)
    turn = threading.Lock()

    def seek_and_read(buffer: memoryview, offset: int) -> int:
        with turn:
            file.seek(offset)
            return file.readinto(buffer)

    return seek_and_read


def _fill(read_at: ReadAt, buffer: memoryview, offset: int) -> int:
    """Read until `buffer` is full or the data ends, and return the count."""
    filled = 0
    while filled < len(buffer):
        if not (count := read_at(buffer[filled : filled + _BLOCK], offset + filled)):
            break
        filled += count
    return filled
