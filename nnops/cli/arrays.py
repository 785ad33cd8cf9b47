"""`.npy` files read and written a batch at a time, along any axis.

They are not mapped: a mapped input stays resident, and a mapped output on a full disk kills the
process.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from nnops.archive.container import raw
from nnops.errors import ArgumentError, DTypeError
from nnops.files import as_path


@dataclass
class ArrayFile:
    file: BinaryIO
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool
    offset: int

    @classmethod
    def opened(cls, file: BinaryIO) -> "ArrayFile":
        if not file.seekable():
            raise ArgumentError(f"{file.name} is a pipe; save it as a file first")
        try:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
        except Exception:  # NumPy parses the header as Python, with errors of many kinds
            raise ArgumentError(f"{file.name} is not a .npy file; write it with np.save") from None
        if dtype.kind not in "biuf":
            raise DTypeError(f"{file.name} must hold real numbers, but holds {dtype}")
        needed = file.tell() + math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or os.fstat(file.fileno()).st_size < needed:
            raise ArgumentError(f"{file.name} is cut short: its shape is {shape}")
        return cls(file, shape, dtype, is_fortran, file.tell())

    @classmethod
    def created(cls, file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> "ArrayFile":
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        return cls(file, shape, dtype, False, file.tell())

    def read(self, axis: int | None, start: int, stop: int) -> np.ndarray:
        """`start:stop` along `axis`, or everything for `None`."""
        shape = tuple(stop - start if i == axis else n for i, n in enumerate(self.shape))
        part = np.empty(shape[::-1] if self.is_fortran else shape, self.dtype)
        for run in self._runs(part, axis, start):
            if self.file.readinto(run) != len(run):  # type: ignore[attr-defined]
                raise ArgumentError(f"{self.file.name} was cut short while it was being read")
        part = part.T if self.is_fortran else part
        return part.astype(self.dtype.newbyteorder("="), copy=False)

    def write(self, axis: int | None, start: int, part: np.ndarray) -> None:
        for run in self._runs(np.asarray(part, order="C"), axis, start):
            self.file.write(run)

    def _runs(self, part: np.ndarray, axis: int | None, start: int) -> Iterator[memoryview]:
        """Each stretch of `part` that is contiguous in the file, with the file set to its place."""
        shape = self.shape[::-1] if self.is_fortran else self.shape
        if axis is None:
            count, stride, skipped = 1, 0, 0
        else:
            axis = len(shape) - 1 - axis if self.is_fortran else axis
            row = math.prod(shape[axis + 1 :]) * self.dtype.itemsize
            count, stride, skipped = math.prod(shape[:axis]), shape[axis] * row, start * row
        for i, run in enumerate(part.reshape(count, -1) if part.size else ()):
            self.file.seek(self.offset + i * stride + skipped)
            yield raw(run)


def read_array(path: Path) -> np.ndarray:
    with as_path(path).open("rb") as file:
        return ArrayFile.opened(file).read(None, 0, 0)
