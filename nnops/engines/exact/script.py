"""A plan in the order in which it runs, with the life of each buffer. A CPU and a GPU follow it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnops.engines.exact.planner.calls import Buffer, Call, Check, Instruction, Repetition
from nnops.engines.exact.planner.plan import Plan, Step
from nnops.engines.schedule import ordered


class Stage(NamedTuple):
    """What is done for one call, in the order of these fields."""

    # The buffers that it fills. Each gets new memory, or takes over that of the one given here.
    writes: dict[Buffer, Buffer | None]
    instructions: Sequence[Instruction]  # a loop's operands are its `Repetition` and its stages
    checks: Sequence[Check]
    released: Sequence[Buffer]


class Script:
    """The `steps` may fail, and the `commits`, which assign variables, cannot."""

    def __init__(self, plan: Plan) -> None:
        self.inputs, self.variables = plan.inputs, plan.variables
        self.outputs, self.updates = plan.outputs, plan.updates
        self.cached = [view for cache in plan.caches for view in cache.outputs]
        self.given = [*plan.inputs, *plan.variables.values(), *self.cached]
        self.results = [*plan.outputs, *plan.updates.values()]
        self.lasting = {view.buffer for view in self.results}
        self._checks: defaultdict[Call | None, list[Check]] = defaultdict(list)
        for check in plan.checks:
            self._checks[check.after].append(check)
        self._allocated: set[Buffer] = set()
        steps, commits = ordered({view.buffer for view in self.given}, plan.steps, plan.commits)
        self.steps = [Stage({}, [], self._checks[None], []), *self._stages(steps, self.lasting)]
        self.commits = self._stages(commits, kept=self._allocated)

    def _stages(
        self, order: Sequence[tuple[Step, list[Step]]], kept: Collection[Step]
    ) -> list[Stage]:
        wanted, stages = {step for step, _ in order}, []
        for call, last_reads in order:
            if not isinstance(call, Call):
                continue
            done, writes = self._owned(last_reads, kept), {}
            for buffer in call.writes:
                spare = (x for x in call.overwrites.get(buffer, ()) if x in done)
                writes[buffer] = old = None if buffer in self.lasting else next(spare, None)
                if old:
                    done.remove(old)
            self._allocated.update(call.writes)
            instructions = [
                self._loop(*each.operands) if each.kernel == "loop" else each
                for each in call.instructions
            ]
            unread = [x for x in call.writes if x not in wanted and x not in kept]
            stages.append(Stage(writes, instructions, self._checks[call], [*done, *unread]))
        return stages

    def _loop(self, loop: Repetition) -> Instruction:
        invariants = set(loop.invariants)
        (order,) = ordered({*loop.aliases, *invariants}, loop.body)
        stages = self._stages(order, kept={*invariants, *loop.body})
        last = Stage({}, [], [], self._owned(loop.body, invariants))
        return Instruction("loop", [loop, [*stages, last]])

    def _owned(self, steps: Sequence[Step], kept: Collection[Step]) -> list[Buffer]:
        buffers = (x for x in dict.fromkeys(steps) if isinstance(x, Buffer))
        return [x for x in buffers if x in self._allocated and x not in kept]
