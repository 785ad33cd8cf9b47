"""A plan as a list of actions, and following that list with actual sizes to record its launches."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from nnops.engines.exact.cuda.arrays import ARRAYS, Row
from nnops.engines.exact.cuda.chains import fused, read_links
from nnops.engines.exact.cuda.launches import Place, Recorder
from nnops.engines.exact.cuda.products import PRODUCTS
from nnops.engines.exact.cuda.recurrent import RECURRENT
from nnops.engines.exact.planner.calls import Buffer, Call, Check, Instruction, Repetition, View
from nnops.engines.exact.planner.plan import Plan, Step
from nnops.engines.schedule import ordered
from nnops.errors import EngineError, ShapeError
from nnops.graph.sizes import Dim, Size, Symbol, symbols_in_order
from nnops.kernels.cuda.device import Memory

ROWS: dict[str, Row] = {**ARRAYS, **PRODUCTS, **RECURRENT, "fused": fused}


class Script:
    """Beside the plan's instructions, the actions are allocate, release, check and repeat."""

    def __init__(self, plan: Plan) -> None:
        self.inputs, self.variables = plan.inputs, plan.variables
        self.outputs, self.updates = plan.outputs, plan.updates
        self.cached = [view for cache in plan.caches for view in cache.outputs]
        self.constants: dict[Buffer, Memory] = {}
        given = [*plan.inputs, *plan.variables.values(), *self.cached]
        self._checks: defaultdict[Call | None, list[Instruction]] = defaultdict(list)
        for check in plan.checks:
            self._checks[check.after].append(Instruction("check", [check]))
        self._allocated: set[Buffer] = set()
        steps, commits = ordered({view.buffer for view in given}, plan.steps, plan.commits)
        results = {view.buffer for view in (*plan.outputs, *plan.updates.values())}
        self.steps = [*self._checks[None], *self._actions(steps, kept=results)]
        self.commits = self._actions(commits, kept=self._allocated)

    def _actions(
        self, order: Sequence[tuple[Step, list[Step]]], kept: Collection[Step]
    ) -> list[Instruction]:
        wanted, actions = {step for step, _ in order}, []
        for call, last_reads in order:
            if not isinstance(call, Call):
                continue
            self._allocated.update(call.writes)
            actions.append(Instruction("allocate", list(call.writes)))
            actions += [self._translated(*instruction) for instruction in call.instructions]
            actions += self._checks.get(call, ())
            done = [*last_reads, *(x for x in call.writes if x not in wanted)]
            actions.append(self._release(x for x in done if x not in kept))
        return actions

    def _translated(self, kernel: str, operands: list[Any]) -> Instruction:
        if kernel == "loop":
            return self._repeat(*operands)
        if kernel == "fused":
            operands = [read_links(operands[0].buffer.constant), *operands[1:]]
        return Instruction(kernel, operands)

    def _repeat(self, loop: Repetition) -> Instruction:
        invariants = set(loop.invariants)
        (order,) = ordered({*loop.aliases, *invariants}, loop.body)
        body = self._actions(order, kept={*invariants, *loop.body})
        body.append(self._release(x for x in dict.fromkeys(loop.body) if x not in invariants))
        return Instruction("repeat", [loop.counter.symbol, loop.count, loop.aliases, body])

    def _release(self, steps: Iterable[Step]) -> Instruction:
        return Instruction("release", [x for x in steps if x in self._allocated])


def _floor_divide(a: int, b: int) -> int:
    if not b:
        raise EngineError("integer division by zero")
    return a // b


def _broadcast(a: int, b: int) -> int:
    if a != b and 1 not in (a, b):
        raise ShapeError(f"cannot broadcast axes of sizes {a} and {b}")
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
    """Follows a script. `fetch` runs what has been recorded, and gives an integer from the card."""

    def __init__(self, script: Script, r: Recorder, fetch: Callable[[Place, Any], int]) -> None:
        self._constants, self._r, self._fetch = script.constants, r, fetch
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

    def follow(self, actions: Iterable[Instruction]) -> None:
        filling: Sequence[Buffer] = ()
        for kernel, operands in actions:
            if kernel == "allocate":
                for buffer in (filling := operands):
                    self._places[buffer] = self._r.arena.take(self.size(buffer.nbytes))
            elif kernel == "release":
                self.finished.update(dict.fromkeys(filling, len(self._r.launches)))
                for buffer in operands:
                    self._r.arena.give_back(self._places.pop(buffer))
            elif kernel == "check":
                self._check(*operands)
            elif kernel == "repeat":
                self._repeat(*operands)
            elif kernel == "load":
                symbol, view, _ = operands
                self._sizes[symbol] = self._fetch(self.place(view), view.dtype)
            else:
                with self._r.scratch():
                    ROWS[kernel](self._r, *map(self._operand, operands))

    def _operand(self, x: Any) -> Any:
        return self.place(x) if isinstance(x, View) else self.size(x) if isinstance(x, Size) else x

    def _check(self, check: Check) -> None:
        a, b = self.size(check.a), self.size(check.b)
        if a != b if check.instruction == "require_equal" else a < b:
            raise check.error(a, b, 0)

    def _repeat(
        self, counter: Symbol, count: Dim, aliases: dict[Buffer, View], body: list[Instruction]
    ) -> None:
        outer = self._sizes
        for step in range(self.size(count)):
            self._sizes = {**outer, counter: step}
            self._places.update({buffer: self.place(view) for buffer, view in aliases.items()})
            self.follow(body)
        self._sizes = outer
