"""The two instructions that the host carries out, while the card waits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops.engines.exact.cuda.arrays import copy
from nnops.engines.exact.cuda.launches import Place, Recorder

HostWork = Callable[[], int]  # gives the size that it has read, or else 0


def loading(r: Recorder, place: Place, dtype: np.dtype) -> HostWork:
    copy(r, mailbox := r.mailbox, place, dtype.itemsize, 0)
    return mailbox.memory.array((), dtype, mailbox.start).item


def calling_back(
    callback: Callable[..., list[np.ndarray]], size_count: int, input_count: int, *rest: Any
) -> HostWork:
    sizes, arrays = rest[:size_count], rest[size_count:]
    spans = list(zip(arrays[::2], arrays[1::2], strict=True))
    return functools.partial(_call_back, callback, sizes, spans[:input_count], spans[input_count:])


def _call_back(
    callback: Callable[..., list[np.ndarray]],
    sizes: Sequence[int],
    inputs: Sequence[tuple[Place, int]],
    outputs: Sequence[tuple[Place, int]],
) -> int:
    contents = [np.empty(nbytes, np.uint8) for _, nbytes in inputs]
    for content, (place, nbytes) in zip(contents, inputs, strict=True):
        place.memory.device.copy(content.ctypes.data, int(place), nbytes)
    for result, (place, nbytes) in zip(callback(*sizes, *contents), outputs, strict=True):
        whole = np.frombuffer(result.tobytes(), np.uint8, nbytes)
        place.memory.device.copy(int(place), whole.ctypes.data, nbytes)
    return 0
