"""Loading the extension, and preparing the arrays that it takes."""

import math
import os
from collections.abc import Sequence

import numpy as np

from nnops import settings
from nnops.errors import ArgumentError, DTypeError
from nnops.graph.geometry import Length

try:
    import nnops.kernels._native as native
except ImportError:
    native = None  # type: ignore[assignment]

FLOAT32 = np.dtype(np.float32)
PANEL = 16  # columns in one panel of a packed matrix, and floats in a cache line

_cap = os.environ.get("NNOPS_ISA", "").strip().lower() or "avx512"
if native is not None and not native.select_isa(_cap):
    raise ArgumentError(f"NNOPS_ISA must be generic, avx2 or avx512, got {_cap!r}")


def available() -> bool:
    """Whether the C extension was built."""
    return native is not None


def instruction_set() -> str:
    """The one in use: `generic`, `avx2` or `avx512`."""
    return native.isa()


def threads() -> int:
    return settings.current().threads


def padded(columns: Length) -> Length:
    """To a whole number of panels."""
    return (columns + (PANEL - 1)) // PANEL * PANEL


def aligned_copy(x: np.ndarray) -> np.ndarray:
    """A writable copy that starts on a cache line."""
    memory = np.empty(x.nbytes + 64, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, memory, -native.address(memory) % 64)
    copy[...] = x
    return copy


def dense(x: np.ndarray) -> np.ndarray:
    """`x` as the C code needs it, copied only if it is strided or misaligned."""
    if x.dtype != FLOAT32:
        raise DTypeError(f"the kernel computes in float32, got {x.dtype}")
    flags = x.flags
    return x if flags.c_contiguous and flags.aligned else x.copy()


def empty(shape: Sequence[int]) -> np.ndarray:
    """A float32 array that starts on a cache line, which TensorFlow can adopt without a copy."""
    memory = np.empty(math.prod(shape) + PANEL, FLOAT32)
    return np.ndarray(shape, FLOAT32, memory, -native.address(memory) % 64)
