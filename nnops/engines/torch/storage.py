"""Variables' values, held by PyTorch at addresses that a captured step can rely on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nnops.engines.torch.flags import on_default_stream
from nnops.graph import Variable


def from_array(array: np.ndarray) -> torch.Tensor:
    """A CPU tensor that may share `array`'s memory."""
    # An axis of size 1 can have any stride in an array that counts as contiguous.
    usable = array.flags.carray and all(n >= 0 and n % array.itemsize == 0 for n in array.strides)
    return torch.from_numpy(array if usable else np.array(array, order="C"))


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous copy of `tensor` on the host."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, str(dtype))


class TorchStorage:
    """`tensor` is the value. `place` changes exactly when its address or its shape does."""

    def __init__(self, value: np.ndarray, device: torch.device) -> None:
        self.is_packed = False
        with torch.inference_mode(False):
            memory = torch.empty(value.size, dtype=torch_dtype(value.dtype), device=device)
            self._settle(memory, value.shape)
        self.write(value)

    def read(self) -> np.ndarray:
        with on_default_stream(self.tensor.device):
            return to_array(self.tensor)

    def write(self, value: np.ndarray) -> None:
        with on_default_stream(self.tensor.device):
            self.resize(value.shape)
            self.tensor.copy_(from_array(value))

    def resize(self, shape: Sequence[int]) -> None:
        """Make room for a value of `shape`, at the same address if it fits there."""
        if self.tensor.shape != shape:
            count, memory = math.prod(shape), self._memory
            with torch.inference_mode(False):
                self._settle(memory if count <= len(memory) else memory.new_empty(count), shape)

    def move_into(self, memory: torch.Tensor) -> None:
        self._settle(memory, self.tensor.shape)
        self.is_packed = True

    def _settle(self, memory: torch.Tensor, shape: Sequence[int]) -> None:
        self._memory = memory
        self.tensor = memory[: math.prod(shape)].view(shape)
        self.place = (self.tensor.data_ptr(), *shape)


def storage_of(variable: Variable, device: torch.device) -> TorchStorage:
    return variable.storage(("torch", device), lambda value: TorchStorage(value, device))


def pack(storages: Sequence[TorchStorage]) -> None:
    """Move the values into one buffer, so that `flat_buffer` joins them without a copy."""
    tensors = [storage.tensor for storage in storages]
    if not _fill_one_buffer(tensors):
        pieces = flattened(*tensors).split([tensor.numel() for tensor in tensors])
        for storage, piece in zip(storages, pieces, strict=True):
            storage.move_into(piece)


def flattened(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def unflattened(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def flat_buffer(*parts: torch.Tensor) -> torch.Tensor:
    """`flattened(*parts)`, which is their own memory if they were packed in this order."""
    if _fill_one_buffer(parts):
        return parts[0].new_empty(0).set_(parts[0].untyped_storage())
    return flattened(*parts)


def _fill_one_buffer(parts: Sequence[torch.Tensor]) -> bool:
    buffer = parts[0].untyped_storage()
    address = buffer.data_ptr()
    for part in parts:
        if part.data_ptr() != address:
            return False
        address += part.nbytes
    return address == buffer.data_ptr() + buffer.nbytes()
