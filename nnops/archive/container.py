"""The safetensors layout: a length, a JSON header, then each tensor's bytes.

The `safetensors` package opens these files, but is not what reads and writes them here. It takes
only a path or whole bytes, and a save must stream into an open file without copying a tensor.
"""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnops.archive import limits
from nnops.errors import ArchiveError
from nnops.validate import MAX_RANK

METADATA_KEY = "nnops"
RESERVED_KEY = "__metadata__"

DTYPES = {
    "BOOL": np.dtype("bool"),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
CODES = {same: code for code, dtype in DTYPES.items() for same in (dtype, dtype.newbyteorder())}


class Extent(NamedTuple):
    """Where a tensor lies. Offsets count from the start of the file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    end: int


class Header(NamedTuple):
    manifest: bytes
    layout: dict[str, Extent]  # in the order of the file
    file_size: int


def as_stored(array: np.ndarray) -> np.ndarray:
    """`array` in row-major order and little-endian, copied only if it is not so already."""
    return np.asarray(array, DTYPES[CODES[array.dtype]], order="C")


def raw(array: np.ndarray) -> memoryview:
    """The memory of a stored array."""
    return array.reshape(-1).view(np.uint8).data


def chunks(manifest: bytes, tensors: dict[str, np.ndarray]) -> list[memoryview]:
    """A file's bytes, as views. Wide elements come first, so that every tensor is aligned."""
    header: dict[str, Any] = {RESERVED_KEY: {METADATA_KEY: manifest.decode()}}
    data, offset = [], 0
    for key, array in sorted(tensors.items(), key=lambda pair: (-pair[1].itemsize, pair[0])):
        span = [offset, offset := offset + array.nbytes]
        header[key] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        data.append(raw(array))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    limits.check_json(text, "header", limits.MAX_HEADER_BYTES)
    return [memoryview(len(text).to_bytes(8, "little") + text), *data]


def read_header(read: Callable[[int], bytes]) -> Header:
    """The checked header. `read(n)` gives the file's next `n` bytes, or fewer at its end."""
    start = read(9)
    if start[8:] != b"{":
        raise ArchiveError("it is not an nnops file, or is cut short" if start else "it is empty")
    length = int.from_bytes(start[:8], "little")
    limits.check(length, limits.MAX_HEADER_BYTES, "its header takes {} bytes")
    text = b"{" + read(max(length - 1, 0))
    if len(text) < length:
        raise ArchiveError("it is cut short, or is not an nnops file")
    limits.check_json(text, "header", limits.MAX_HEADER_BYTES)
    try:
        entries = json.loads(text.decode())
        metadata = entries.pop(RESERVED_KEY, None) or {}
        manifest = metadata[METADATA_KEY].encode() if METADATA_KEY in metadata else None
    except (ValueError, TypeError, AttributeError):
        raise ArchiveError("it is damaged: its header cannot be read") from None
    if manifest is None:
        raise ArchiveError(
            "it is a safetensors file, but not one of nnops's; "
            "nnops.interop.import_rnn reads other frameworks' RNN weights"
        )
    extents = [(key, _extent(key, entry, 8 + length)) for key, entry in entries.items()]
    layout, offset = dict(sorted(extents, key=lambda pair: pair[1][2:])), 8 + length
    for key, extent in layout.items():
        if extent.start != offset:
            raise ArchiveError(f"it is damaged: the tensor {key!r} does not follow the one before")
        offset = extent.end
    return Header(manifest, layout, offset)


def _extent(key: str, entry: Any, base: int) -> Extent:
    try:
        shape, dtype, (start, end) = entry["shape"], DTYPES[entry["dtype"]], entry["data_offsets"]
        is_valid = (
            type(shape) is list
            and len(shape) <= 2 * MAX_RANK  # as many axes as NumPy allows
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end))
            and end - start == math.prod(shape) * dtype.itemsize
        )
    except (ValueError, TypeError, KeyError):
        is_valid = False
    if not is_valid:
        raise ArchiveError(f"it is damaged: its header describes the tensor {key!r} wrongly")
    return Extent(tuple(shape), dtype, base + start, base + end)
