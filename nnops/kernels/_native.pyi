# Every array is C-contiguous float32 (lengths: int64), and results are written into the given ones.
from collections.abc import Callable, Sequence
from typing import TypeVar

from numpy import ndarray

_Result = TypeVar("_Result")
_Axis = tuple[int, int, int, int]  # taps, stride, dilation, pad
_Weights = tuple[ndarray, ...]  # W, R, bW, bR
# mode, direction, x, lengths, h0, y, record
_Layer = tuple[str, int, ndarray, ndarray | None, ndarray, ndarray, ndarray | None]

# The number that the C code gives each name.
INSTRUCTIONS: dict[str, int]
OPERATIONS: dict[str, int]
REDUCTIONS: dict[str, int]
TYPES: dict[str, int]
MODES: dict[str, int]

class Plan:
    def __init__(
        self,
        code: bytes,
        registers: bytes,
        ranks: bytes,
        results: bytes,
        buffers: int,
        dtypes: tuple[object, ...],
        callbacks: tuple[Callable[..., object], ...],
        constants: object,
        /,
    ) -> None: ...
    def run(
        self, inputs: list[ndarray], held: Sequence[object], threads: int, /
    ) -> list[ndarray]: ...

def select_isa(cap: str, /) -> bool: ...
def isa() -> str: ...
def address(buffer: ndarray, /) -> int: ...
def call_until(
    flag: bytearray, function: Callable[..., _Result], arguments: tuple[object, ...], /
) -> _Result: ...
def max_pool_gradient(
    image: ndarray, peaks: ndarray, dy: ndarray, dx: ndarray, y: _Axis, x: _Axis, threads: int, /
) -> None: ...
def pack_rnn(mode: str, weights: _Weights, packed: ndarray, threads: int, /) -> None: ...
def rnn_forward(
    layer: _Layer, packed: ndarray, h: ndarray, c: ndarray | None, threads: int, /
) -> None: ...
def rnn_backward(
    layer: _Layer,
    weights: _Weights,
    dy: ndarray,
    dh: ndarray,
    dc: ndarray | None,
    dx: ndarray | None,
    gradients: _Weights,
    threads: int,
    /,
) -> None: ...
