"""A plan as the instructions that the C code runs. csrc/program.h describes them."""

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nnops import kernels
from nnops.engines.exact.failures import cannot_broadcast, division_by_zero
from nnops.engines.exact.planner.calls import Buffer, Repetition, View
from nnops.engines.exact.planner.plan import Plan
from nnops.engines.exact.script import Script, Stage
from nnops.graph.sizes import Dim, Size, Symbol, symbols_in_order

_NO_MEMORY, _BAD_SIZES = -2, -4


def _failure(code: int, a: int, b: int) -> Exception:
    if code == _NO_MEMORY:
        return MemoryError("there is not enough memory for this step; nothing was assigned")
    return cannot_broadcast(a, b) if code == _BAD_SIZES else division_by_zero()


def encode(plan: Plan) -> "kernels.native.Plan":
    """Its `run` takes the inputs, and then the variables and cached values, in the plan's order."""
    return _Encoder(plan).finish()


class _Encoder:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._script = plan, Script(plan)
        self._code: list[int] = []
        self._registers: list[int] = []
        self._constants: dict[int, int] = {}
        # What is computed within a loop is forgotten after it, since it may not have run.
        self._known: ChainMap[Hashable, int] = ChainMap()
        self._slots: dict[Buffer, int] = {}
        self._callbacks: list[Callable[..., Any]] = [_failure]
        self._arrays: list[np.ndarray] = []

    def finish(self) -> "kernels.native.Plan":
        plan, script = self._plan, self._script
        for view in script.given:
            self._known[view.buffer] = self._register()
            for size in view.sizes:
                register = self._register()
                if isinstance(size, Size):
                    self._known[size.symbol] = register
        self._stages(script.steps)
        places = {variable: place for place, variable in enumerate(plan.variables)}
        targets = [*[-1] * len(plan.outputs), *(places[variable] for variable in plan.updates)]
        results = []
        for view, target in zip(script.results, targets, strict=True):
            results += [self._slots[view.buffer], target, self._size(view.buffer.nbytes)]
            results += [len(view.sizes), *map(self._size, view.sizes)]
        # A size that cannot be computed must fail before anything is assigned.
        for call in plan.commits:
            list(map(self._operand, call.operands()))
        self._emit("commit")
        self._stages(script.commits)
        return kernels.native.Plan(
            np.array(self._code, np.int32).tobytes(),
            np.array(self._registers, np.int64).tobytes(),
            np.array([len(view.sizes) for view in script.given], np.int32).tobytes(),
            np.array(results, np.int32).tobytes(),
            len(self._slots),
            tuple(view.dtype for view in script.results),
            tuple(self._callbacks),
            self._arrays,
        )

    def _stages(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            for buffer, old in stage.writes.items():
                if old:
                    self._known[buffer], self._slots[buffer] = self._known[old], self._slots[old]
                    continue
                self._known[buffer], self._slots[buffer] = self._register(), len(self._slots)
                details = self._slots[buffer], buffer.nbytes, buffer in self._script.lasting
                self._emit("allocate", self._known[buffer], *map(self._size, details))
            for kernel, operands in stage.instructions:
                self._instruction(kernel, operands)
            for check in stage.checks:
                self._emit(check.instruction, *map(self._operand, (check.error, check.a, check.b)))
            for buffer in stage.released:
                self._emit("release", self._size(self._slots[buffer]))

    def _instruction(self, kernel: str, operands: Sequence[Any]) -> None:
        if kernel == "loop":
            self._loop(*operands)
        elif kernel == "load":
            self._known[operands[0]] = self._computed("load", *map(self._operand, operands[1:]))
        else:
            self._emit(kernel, *map(self._operand, operands))

    def _loop(self, loop: Repetition, body: Sequence[Stage]) -> None:
        counter, end = self._register(), self._register()
        if loop.most_threads is None:
            self._emit("loop", counter, self._size(loop.count), end)
        else:
            assert isinstance(loop.count, Size)
            count = self._known[loop.count.symbol] = self._register()
            self._emit("share", counter, count, end, self._size(loop.most_threads))
        start = self._register(len(self._code))
        self._known = self._known.new_child({loop.counter.symbol: counter})
        self._known.update({buffer: self._operand(view) for buffer, view in loop.aliases.items()})
        self._stages(body)
        count = self._size(loop.count)  # which the body may have loaded anew
        self._known = self._known.parents
        self._emit("next", counter, count, start)
        self._registers[end] = len(self._code)

    def _emit(self, name: str, *registers: int) -> None:
        self._code += [kernels.native.INSTRUCTIONS[name], len(registers), *registers]

    def _register(self, value: int = 0) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _computed(self, name: str, a: int, b: int) -> int:
        self._emit(name, target := self._register(), a, b)
        return target

    def _arithmetic(self, name: str, a: int, b: int) -> int:
        if (name, a, b) not in self._known:
            self._known[name, a, b] = self._computed(name, a, b)
        return self._known[name, a, b]

    def _operand(self, operand: Any) -> int:
        if callable(operand):
            self._callbacks.append(operand)
            return self._size(len(self._callbacks) - 1)
        if not isinstance(operand, View):
            return self._size(operand)
        offset = operand.offset * operand.dtype.itemsize
        if (array := operand.buffer.constant) is not None:
            self._arrays.append(array)
            return self._size(offset + array.ctypes.data)
        start = self._known[operand.buffer]
        return start if offset == 0 else self._arithmetic("add", start, self._size(offset))

    def _size(self, size: Dim) -> int:
        if not isinstance(size, Size):
            if not -(2**63) <= size < 2**63:
                raise _failure(_NO_MEMORY, 0, 0)
            if size not in self._constants:
                self._constants[size] = self._register(size)
            return self._constants[size]
        for symbol in symbols_in_order([size], self._known):
            assert symbol.operation, "a size is used before it is known"
            self._known[symbol] = self._computed(
                symbol.operation, *map(self._size, symbol.operands)
            )
        terms = [self._term(monomial, factor) for monomial, factor in size.terms.items()]
        return functools.reduce(
            functools.partial(self._arithmetic, "add"), terms or [self._size(0)]
        )

    def _term(self, monomial: Sequence[Symbol], factor: int) -> int:
        factors = [self._known[symbol] for symbol in monomial]
        factors += [self._size(factor)] if factor != 1 or not factors else []
        return functools.reduce(functools.partial(self._arithmetic, "multiply"), factors)
