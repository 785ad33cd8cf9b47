"""Following a script with actual sizes, to record its launches."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nnops.engines.exact.cuda.arrays import ARRAYS, Row
from nnops.engines.exact.cuda.chains import fused
from nnops.engines.exact.cuda.host import HostWork, calling_back, loading
from nnops.engines.exact.cuda.launches import Place, Recorder
from nnops.engines.exact.cuda.products import PRODUCTS
from nnops.engines.exact.cuda.recurrent import RECURRENT
from nnops.engines.exact.failures import cannot_broadcast, division_by_zero
from nnops.engines.exact.planner.calls import Buffer, Check, Repetition, View
from nnops.engines.exact.script import Stage
from nnops.graph.sizes import Dim, Size, Symbol, symbols_in_order
from nnops.kernels.cuda.device import Memory

ROWS: dict[str, Row] = {**ARRAYS, **PRODUCTS, **RECURRENT, "fused": fused}


def _floor_divide(a: int, b: int) -> int:
    if not b:
        raise division_by_zero()
    return a // b


def _broadcast(a: int, b: int) -> int:
    if a != b and 1 not in (a, b):
        raise cannot_broadcast(a, b)
    return b if a == 1 else a


_ON_SIZES: dict[str | None, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "floor_divide": _floor_divide,
    "maximum": max,
    "minimum": min,
    "reshaped": lambda a, b: b if a == -1 else a,
    "broadcast": _broadcast,
}


class Reader:
    """Follows a script. `pause` runs what has been recorded, and then the host's work."""

    def __init__(
        self, r: Recorder, constants: dict[Buffer, Memory], pause: Callable[[HostWork], int]
    ) -> None:
        self._r, self._constants, self._pause = r, constants, pause
        self._sizes: dict[Symbol, int] = {}
        self._places: dict[Buffer, Place] = {}
        self.finished: dict[Buffer, int] = {}  # the launches that there were once each was filled

    def give(self, view: View, shape: Sequence[int], place: Place) -> None:
        self._places[view.buffer] = place
        for size, value in zip(view.sizes, shape, strict=True):
            if isinstance(size, Size) and size.symbol:
                self._sizes[size.symbol] = value

    def size(self, size: Dim) -> int:
        if not isinstance(size, Size):
            return int(size)
        known = self._sizes
        for symbol in symbols_in_order([size], known):
            known[symbol] = _ON_SIZES[symbol.operation](*map(self.size, symbol.operands))
        return sum(n * math.prod(map(known.__getitem__, xs)) for xs, n in size.terms.items())

    def place(self, view: View) -> Place:
        buffer = view.buffer
        if buffer.constant is not None and buffer not in self._places:
            if buffer not in self._constants:
                (memory := Memory(self._r.device)).write(buffer.constant)
                self._constants[buffer] = memory
            self._places[buffer] = Place(self._constants[buffer], 0, 0)
        return self._places[buffer] + self.size(view.offset) * view.dtype.itemsize

    def follow(self, stages: Iterable[Stage]) -> None:
        places, arena = self._places, self._r.arena
        for stage in stages:
            for buffer, old in stage.writes.items():
                places[buffer] = places[old] if old else arena.take(self.size(buffer.nbytes))
            for kernel, operands in stage.instructions:
                self._instruction(kernel, *operands)
            for check in stage.checks:
                self._check(check)
            self.finished.update(dict.fromkeys(stage.writes, len(self._r.launches)))
            for buffer in stage.released:
                arena.give_back(places.pop(buffer))

    def _instruction(self, kernel: str, *operands: Any) -> None:
        if kernel == "loop":
            self._loop(*operands)
        elif kernel == "load":
            symbol, view, _ = operands
            self._sizes[symbol] = self._pause(loading(self._r, self.place(view), view.dtype))
        elif kernel == "host":
            self._pause(calling_back(*map(self._operand, operands)))
        else:
            if kernel == "fused":  # whose table is read here, and not on the card
                operands = operands[0].buffer.constant, *operands[1:]
            with self._r.scratch():
                ROWS[kernel](self._r, *map(self._operand, operands))

    def _operand(self, x: Any) -> Any:
        return self.place(x) if isinstance(x, View) else self.size(x) if isinstance(x, Size) else x

    def _check(self, check: Check) -> None:
        a, b = self.size(check.a), self.size(check.b)
        if a != b if check.instruction == "require_equal" else a < b:
            raise check.error(a, b, 0)

    def _loop(self, loop: Repetition, body: Sequence[Stage]) -> None:
        outer, counter, step = self._sizes, loop.counter.symbol, 0
        assert counter
        while step < self.size(loop.count):  # which the body of a while loop loads again
            self._sizes = {**outer, counter: step}
            self._places.update({buffer: self.place(view) for buffer, view in loop.aliases.items()})
            self.follow(body)
            step += 1
        self._sizes = outer
