from collections.abc import Callable, Sequence
from typing import TypeVar

from numpy import ndarray

_Result = TypeVar("_Result")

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
