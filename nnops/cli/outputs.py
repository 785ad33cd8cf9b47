"""Where `nnops run` puts its results."""

import shutil
import tempfile
import zipfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nnops import files
from nnops.cli import suffixes, terminal
from nnops.cli.arrays import ArrayFile
from nnops.errors import ArgumentError, ShapeError
from nnops.graph.traversal import leaves


class Sink:
    """The outputs. They gather in temporary files, and take their names only once all are whole."""

    def __init__(self, targets: list[Path], stack: ExitStack) -> None:
        self._targets, self._stack = targets, stack.enter_context(ExitStack())
        self._is_zip = suffixes.is_npz(targets)
        self._names: list[str] = []
        self._arrays: list[ArrayFile] = []
        self._files = self._stack.enter_context(files.writing(*targets))

    def _refusals(self) -> AbstractContextManager[None]:
        return files.refusals(f"write {' and '.join(map(str, self._targets))}")

    def open(self, results: object, shapes: list[tuple[int, ...]]) -> None:
        self._names = _output_names(results)
        if not self._is_zip and len(self._targets) != len(shapes):
            raise ArgumentError(
                f"the op gives {terminal.counted(len(shapes), 'output')} "
                f"({', '.join(self._names)}), and -o was given {len(self._targets)}; "
                "give one .npy for each, or one .npz for them all"
            )
        with self._refusals():
            opened = [self._scratch() for _ in shapes] if self._is_zip else self._files
            dtypes = [y.dtype for y in leaves(results)]
            self._arrays = list(map(ArrayFile.created, opened, shapes, dtypes))

    def _scratch(self) -> BinaryIO:
        folder = self._targets[0].resolve().parent
        return self._stack.enter_context(tempfile.TemporaryFile(dir=folder))

    def write(self, axes: list[int | None], start: int, stop: int, parts: list[np.ndarray]) -> None:
        for array, axis, part in zip(self._arrays, axes, parts, strict=True):
            wanted = tuple(stop - start if i == axis else n for i, n in enumerate(array.shape))
            if part.shape != wanted:
                raise ShapeError(
                    f"a batch gave an output of shape {part.shape} where {wanted} would join the "
                    "others; pass --batch-size 0 to run all at once"
                )
            with self._refusals():
                array.write(axis, start, part)

    def publish(self) -> list[terminal.Report]:
        if self._is_zip:
            with self._refusals():
                self._zip()
        self._stack.close()
        return [
            {
                "file": str(self._targets[0 if self._is_zip else i]),
                "member": name if self._is_zip else None,
                "shape": list(array.shape),
                "dtype": array.dtype.name,
            }
            for i, (name, array) in enumerate(zip(self._names, self._arrays, strict=True))
        ]

    def _zip(self) -> None:
        with zipfile.ZipFile(self._files[0], "w") as archive:
            for name, array in zip(self._names, self._arrays, strict=True):
                array.file.seek(0)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    shutil.copyfileobj(array.file, member)


def _output_names(results: object) -> list[str]:
    """A dict's keys if they are plain words, since they become paths when a .npz is unpacked."""
    count = len(leaves(results))
    keys = list(results) if isinstance(results, dict) else []
    if len(keys) == count and all(isinstance(key, str) and key.isidentifier() for key in keys):
        return keys
    return [f"y_{i}" if i else "y" for i in range(count)]
