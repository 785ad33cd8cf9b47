"""Loading the extension."""

import os

import numpy as np

from nnops.errors import ArgumentError

try:
    import nnops.kernels._native as native
except ImportError:
    native = None  # type: ignore[assignment]

_cap = os.environ.get("NNOPS_ISA", "").strip().lower() or "avx512"
if native is not None and not native.select_isa(_cap):
    raise ArgumentError(f"NNOPS_ISA must be generic, avx2 or avx512, got {_cap!r}")


def available() -> bool:
    """Whether the C extension was built."""
    return native is not None


def instruction_set() -> str:
    """The one in use: `generic`, `avx2` or `avx512`."""
    return native.isa()


def aligned_copy(x: np.ndarray) -> np.ndarray:
    """A writable copy that starts on a cache line."""
    memory = np.empty(x.nbytes + 64, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, memory, -native.address(memory) % 64)
    copy[...] = x
    return copy
