"""Named arrays in safetensors, NumPy and PyTorch files. Each is measured before it is read."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from nnops.errors import IncompatibleWeightsError, import_optional
from nnops.interop.refusals import holds_code, oversized

_SAFETENSORS_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "V2"}
_MAX_NESTING = 32


@dataclass(frozen=True)
class LazyArray:
    """An array whose shape is known, and whose values are still in the file."""

    name: str
    shape: tuple[int, ...]
    fetch: Callable[[], object]
    is_tensor: bool = False  # PyTorch's

    def read(self) -> np.ndarray:
        return as_floats(self.name, self.fetch())


Arrays = dict[str, LazyArray]


class Budget:
    """How much memory a file may ask for. Real weights barely compress, unlike a crafted file."""

    def __init__(self, file_size: int) -> None:
        self._left = (64 << 20) + 50 * file_size

    def extend(self, size: int) -> None:
        self._left += 50 * size

    def spend(self, name: str, size: int) -> None:
        if not 0 <= size <= self._left:
            raise oversized(name, size)
        self._left -= size


def as_floats(name: str, value: Any) -> np.ndarray:
    """`value` as float64 if it is that already, and otherwise, without loss, as float32."""
    if _is_torch_tensor(value):
        if value.is_meta or value.is_sparse or not value.is_floating_point():
            raise IncompatibleWeightsError(f"{name!r} is not a dense floating-point tensor")
        size = value.numel() * value.element_size()
        if size > value.untyped_storage().nbytes():  # zero strides can make any size of one value
            raise oversized(name, size)
        value = value.detach().cpu()
        value = (value if value.element_size() == 8 else value.float()).numpy()
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind == "V" and array.dtype.itemsize == 2:
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if array.dtype.kind != "f":
        raise IncompatibleWeightsError(
            f"{name!r} holds {array.dtype}, not floats. Quantized weights cannot be converted"
        )
    return array.astype(np.float64 if array.dtype.itemsize >= 8 else np.float32)


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts `lstm` before `lstm_2`, and that before `lstm_10`."""
    words = [re.findall(r"(\D*)(\d{0,9})", part) for part in re.split(r"[./]", name)]
    return [(text, int(number or -1)) for word in words for text, number in word]


def from_mapping(values: Mapping[Any, object]) -> Arrays:
    """The arrays in nested dicts and lists, such as a training checkpoint, by dotted path."""
    seen: set[int] = set()

    def walk(path: tuple[str, ...], value: object) -> Iterator[LazyArray]:
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            yield LazyArray(
                ".".join(path), tuple(value.shape), lambda: value, _is_torch_tensor(value)
            )
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if len(path) < _MAX_NESTING:
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                for key, item in items:
                    yield from walk((*path, str(key)), item)

    return {stored.name: stored for stored in walk((), values)}


def from_safetensors(path: Path) -> Arrays:
    safe_open = import_optional("safetensors", "Reading a safetensors file").safe_open
    with safe_open(path, "numpy", backend="pread") as checked:  # for every size and offset
        if "nnops" in (checked.metadata() or {}):
            raise IncompatibleWeightsError("it is an nnops file; open it with N.deserialize")
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)

    def fetch(name: str) -> np.ndarray:
        # The library's own NumPy reader has no bfloat16.
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_FLOATS:
            raise IncompatibleWeightsError(
                f"{name!r} holds {entry['dtype']}, not 16 to 64-bit floats"
            )
        dtype, shape = _SAFETENSORS_FLOATS[entry["dtype"]], entry["shape"]
        offset = start + entry["data_offsets"][0]
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)

    return {
        name: LazyArray(name, tuple(header[name]["shape"]), partial(fetch, name)) for name in header
    }


def from_npy(path: Path) -> Arrays:
    size = path.stat().st_size
    return {"params": _npy_member("params", lambda: path.open("rb"), size, Budget(size))}


def from_raw_floats(path: Path) -> LazyArray:
    count, excess = divmod(path.stat().st_size, 4)
    if excess:
        raise IncompatibleWeightsError("its size is not a whole number of float32 values")
    return LazyArray("params", (count,), lambda: np.fromfile(path, "<f4"))


def from_npz(path: Path) -> Arrays:
    archive, budget = zipfile.ZipFile(path), Budget(path.stat().st_size)  # closed with its arrays
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    return {
        name: _npy_member(name, partial(archive.open, member), member.file_size, budget)
        for name, member in members.items()
    }


def _npy_member(name: str, open_: Callable[[], IO[bytes]], size: int, budget: Budget) -> LazyArray:
    npy = np.lib.format
    with open_() as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)

    def fetch() -> np.ndarray:
        if dtype.hasobject:
            raise holds_code("pickled Python objects")
        declared = math.prod(shape) * dtype.itemsize
        if declared > size:
            raise oversized(name, declared)
        budget.spend(name, declared)
        with open_() as file:
            return npy.read_array(file, allow_pickle=False)

    return LazyArray(name, shape, fetch)


def _is_torch_tensor(value: object) -> bool:
    return any(cls.__module__ == "torch" for cls in type(value).__mro__)
