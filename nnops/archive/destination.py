"""Where an archive goes: a file, a folder or an open stream, and what it may replace."""

import errno
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from nnops import files
from nnops.archive.source import FOLDER_FILE, FOLDER_MANIFEST, is_archive, is_text
from nnops.errors import ArchiveExistsError, ArchiveWriteError, DTypeError

Chunks = Sequence[memoryview]

_BLOCK = 2**24  # the most that a stream is given at once, since some copy what they get


def check_target(path: Path, as_folder: bool, override: bool) -> None:
    with files.refusals(f"save {path}"):
        if not path.exists():
            return
        is_folder = path.is_dir()
        is_foreign = is_folder and not is_archive(path) and (not as_folder or any(path.iterdir()))
    if not override:
        raise ArchiveExistsError(f"{path} exists; pass override=True to replace it")
    if is_foreign:
        raise ArchiveExistsError(f"{path} is a folder that nnops did not write, so it is kept")
    if not is_folder and not path.is_file():
        raise ArchiveExistsError(f"{path} is not a regular file; open it, and pass the open file")
    if is_folder and not as_folder and set(os.listdir(path)) - {FOLDER_FILE, FOLDER_MANIFEST}:
        raise ArchiveExistsError(
            f"{path} is a folder with files that nnops did not write, so it is kept; "
            "pass binary_output=False to replace only the model in it"
        )


def write_stream(stream: BinaryIO, chunks: Chunks) -> None:
    if is_text(stream):
        raise DTypeError("a file to save to must be opened in binary mode, 'wb'")
    if getattr(stream, "closed", False):
        raise ArchiveWriteError("cannot save to the open file: it has been closed")
    with files.refusals("save to the open file"):
        for chunk in chunks:
            while chunk:
                count = stream.write(block := chunk[:_BLOCK])
                if count is None and not isinstance(stream, io.RawIOBase):
                    count = len(block)  # only a raw stream must report how much it took
                if not count:
                    raise BlockingIOError(errno.EAGAIN, "it takes no more data")
                chunk = chunk[count:]
        if hasattr(stream, "flush"):
            stream.flush()


def write_file(path: Path, chunks: Chunks, override: bool) -> None:
    files.write(path, chunks, _check(as_folder=False, override=override), "save")


def write_folder(path: Path, chunks: Chunks, manifest: bytes, override: bool) -> None:
    readable = json.dumps(json.loads(manifest), indent=1).encode() + b"\n"
    contents: dict[str, files.Chunks] = {FOLDER_FILE: chunks, FOLDER_MANIFEST: [readable]}
    files.write_folder(path, contents, _check(as_folder=True, override=override), "save")


def _check(as_folder: bool, override: bool) -> files.Check:
    return (lambda _, old: check_target(old, as_folder, True)) if override else files.check_absent
