"""The arrays that a model stores, in itself or in files beside it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.spec import DTYPES
from nnops.interop.arrays import Budget
from nnops.interop.onnx.standard import onnx_module
from nnops.validate import MAX_RANK

if TYPE_CHECKING:
    from onnx import TensorProto

_DTYPE_NAMES = {
    **{1: "float32", 2: "uint8", 3: "int8", 5: "int16", 6: "int32", 7: "int64"},
    **{9: "bool", 10: "float16", 11: "float64"},
}


def dtype_of(code: int) -> np.dtype:
    """The dtype for one of ONNX's element types."""
    if code not in _DTYPE_NAMES:
        names = onnx_module().TensorProto.DataType
        name = names.Name(code).lower() if code in names.values() else f"number {code}"
        raise IncompatibleWeightsError(f"nnops has no element type {name}")
    return DTYPES[_DTYPE_NAMES[code]]


class Store:
    """Reads tensors, and no more of them than the files' sizes can account for.

    `path` is the model's file, if it has one.
    """

    def __init__(self, path: Path | None, size: int) -> None:
        self._path, self._budget = path, Budget(size)
        self._files: set[Path] = set()
        self._tensors: list[TensorProto] = []

    def loader(self, tensor: "TensorProto") -> Callable[[], np.ndarray]:
        """A function that reads `tensor`, until the store is closed."""
        self._tensors.append(tensor)
        return partial(self._read, len(self._tensors) - 1)

    def close(self) -> None:
        """Let go of the protobuf, which is as large as the weights."""
        self._tensors.clear()

    def _read(self, number: int) -> np.ndarray:
        tensor = self._tensors[number]
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise IncompatibleWeightsError(f"it declares the shape {shape[:MAX_RANK]}")
        if tensor.data_location == tensor.EXTERNAL:
            array = self._external(tensor, dtype, math.prod(shape)).reshape(shape)
        else:
            self._budget.spend(tensor.name, math.prod(shape) * dtype.itemsize)
            try:
                array = onnx_module().numpy_helper.to_array(tensor)
            except ValueError:
                raise IncompatibleWeightsError(f"its data do not fill the shape {shape}") from None
        # Any byte but zero is true, and the engines expect a one.
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array

    def _external(self, tensor: "TensorProto", dtype: np.dtype, count: int) -> np.ndarray:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file = self._beside_model(fields.get("location", ""))
        size, offset = count * dtype.itemsize, int(fields.get("offset") or 0)
        if (length := int(fields.get("length") or 0) or size) != size:
            raise IncompatibleWeightsError(f"its shape needs {size:,} bytes, but it has {length:,}")
        available = file.stat().st_size
        if not 0 <= offset <= available - size:
            raise IncompatibleWeightsError(
                f"its data lie outside {fields['location']!r}, which may have been cut short"
            )
        if file not in self._files:
            self._files.add(file)
            self._budget.extend(available)
        self._budget.spend(tensor.name, size)
        return np.fromfile(file, dtype, count, offset=offset)

    def _beside_model(self, location: str) -> Path:
        if self._path is None:
            raise IncompatibleWeightsError("its values are external data; pass the file's path")
        named = Path(location)
        file = (self._path.parent / named).resolve()
        # A model hub's cache links the model and its data alike to one folder of blobs.
        is_inside = (
            file.is_relative_to(self._path.parent.resolve())
            or file.parent == self._path.resolve().parent
        )
        if named.is_absolute() or ".." in named.parts or not is_inside:
            raise IncompatibleWeightsError(
                f"its external data {location!r} lie outside the model's folder"
            )
        if not file.is_file():
            raise IncompatibleWeightsError(
                f"its external data file {location!r} is missing; keep it beside the model"
            )
        return file
