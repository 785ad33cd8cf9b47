"""A whole program as calls: what is kept between runs, what is updated in place, and the order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import Buffer, Call, Check, View
from nnops.engines.exact.planner.fusion import Chain, emit
from nnops.engines.exact.planner.translation import prepared, translate
from nnops.engines.schedule import needed
from nnops.graph import Program, Tensor, Variable
from nnops.graph.sizes import Size
from nnops.graph.traversal import post_order

Step = Buffer | Call

_MOST_SLOTS = 32  # that fit on the stack, so that an update cannot run out of memory halfway
_MAY_FAIL = ("floor_divide", "mod")


@dataclass
class Plan:
    """The `steps` are run with all that they need, and then the `commits`, which cannot fail."""

    inputs: list[View]
    variables: dict[Variable, View]
    steps: list[Step]
    outputs: list[View]
    updates: dict[Variable, View]  # new values in memory of their own
    commits: list[Call]  # these write the other new values over the old
    caches: list["Plan"]  # whose outputs are given to this one, and change only with variables
    checks: list[Check]


@contextmanager
def planned(program: Program, has_threads: bool = False) -> Iterator[Plan]:
    """The plan, which lasts until the block ends."""
    with closing(Builder(has_threads)) as b:
        yield _plan(b, prepared(program))


def _plan(b: Builder, program: Program) -> Plan:
    b.values.update({x: View.new(x.sizes, x.dtype) for x in (*program.inputs, *program.variables)})
    translate(b, program)
    outputs = list(map(b.view, program.outputs))
    updates = {variable: b.view(new) for variable, new in program.updates}
    for variable, new in updates.items():
        _require_fit(b, variable, new)
    chains = [chain for chain in dict.fromkeys(b.fuser.chain_of.values()) if chain.call]
    small = [chain for chain in chains if _emit(b, chain) <= _MOST_SLOTS]
    variables = {variable: b.view(variable) for variable in program.variables}

    loads: list[Step] = [b.latest_load] if b.latest_load else []
    roots = [*loads, *(view.buffer for view in (*outputs, *updates.values()))]
    fixed = {
        view.buffer for v, view in variables.items() if v not in updates and None not in v.shape
    }
    # Caches are filled before the checks are made, and a check on two numbers is sure to fail.
    is_sound = not any(type(c.a) is type(c.b) is int for c in b.checks.values())
    caches = [_cache(buffers, variables) for buffers in _cacheable(roots, fixed) if is_sound]
    cached = {view.buffer for cache in caches for view in cache.outputs}
    commits = _in_place(b, small, roots, updates, cached)

    claimed = set(cached)

    def owned(view: View) -> View:
        """The caller gets a result's memory, so it can be shared with nothing."""
        if not (view.buffer.writer and view.is_whole_buffer) or view.buffer in claimed:
            view = b.call().copy_of(view)
        claimed.add(view.buffer)
        return view

    outputs = list(map(owned, outputs))
    updates = {variable: owned(new) for variable, new in updates.items()}
    results = [*outputs, *updates.values()]
    steps = [*loads, *(view.buffer for view in results)]
    steps = _shallowest_first([*steps, *(x for call in commits for x in call.arguments)])
    last = b.call()
    for view in results:
        if view.dtype == "float32":
            last.add("canonicalize", view, view.count)
    steps.append(last)
    read = set(needed([*steps, *commits], cached))
    assigned = {variable for variable, _ in program.updates}
    variables = {
        v: view
        for v, view in variables.items()
        if view.buffer in read or v in assigned or None in v.shape
    }
    inputs = list(map(b.view, program.inputs))
    return Plan(inputs, variables, steps, outputs, updates, commits, caches, [*b.checks.values()])


def _emit(b: Builder, chain: Chain, in_place: dict[Tensor, View] | None = None) -> int:
    """Its checks must come no later than its call."""
    assert chain.call
    latest, b.latest_load = b.latest_load, chain.call.after
    slots = emit(chain, b.broadcast, in_place)
    b.latest_load = latest
    return slots


def _require_fit(b: Builder, variable: Variable, new: View) -> None:
    name = repr(variable).replace("{", "{{").replace("}", "}}")
    for axis, (have, want) in enumerate(zip(new.sizes, variable.shape, strict=True)):
        shown = ", ".join("{}" if i == axis else str(n) for i, n in enumerate(new.sizes))
        message = f"the update of {name} has shape ({shown}{',' * (variable.ndim == 1)})"
        b.require_equal(have, have if want is None else want, message)


def _shallowest_first(results: Sequence[Step]) -> list[Step]:
    """So a layer's weights get their gradient, and its activations go, before the next layer's."""
    depths: dict[Step, int] = {}
    for step in needed(results):
        depths[step] = 1 + max((depths[x] for x in step.arguments), default=0)
    return sorted(results, key=depths.__getitem__)


def _in_place(
    b: Builder,
    chains: Sequence[Chain],
    roots: Sequence[Step],
    updates: dict[Variable, View],
    cached: set[Buffer],
) -> list[Call]:
    """Take out of `updates` those that a chain can write over the old value, as a last step."""
    readers = Counter([*roots, *(x for step in needed(roots) for x in set(step.arguments))])
    targets = {new.buffer: v for v, new in updates.items() if new.is_whole_buffer}
    candidates = [
        chain
        for chain in chains
        if not chain.keeps_rows
        and not any(node.primitive in _MAY_FAIL for node in chain.per_row)
        and all(
            view.buffer in targets and readers[view.buffer] == 1 and view.buffer not in cached
            for view in chain.outputs.values()
        )
    ]
    late = Counter(x for chain in candidates for x in {v.buffer for v in chain.inputs.values()})
    commits = []
    for chain in candidates:
        places = {node: b.view(targets[new.buffer]) for node, new in chain.outputs.items()}
        reads = list(chain.inputs.values())

        def is_safe(old: View, chain: Chain = chain, reads: list[View] = reads) -> bool:
            """Each element must be read, if at all, only to compute its own new value."""
            own = [view for view in reads if view.buffer is old.buffer]
            is_known = not any(isinstance(size, Size) for size in old.sizes)
            is_alone = late[old.buffer] == bool(own) and all(view == old for view in own)
            return is_known and is_alone and old.sizes == chain.domain

        if chain.call and all(map(is_safe, places.values())):
            for new in chain.outputs.values():
                del updates[targets[new.buffer]]
            _emit(b, chain, places)
            chain.call.writes.clear()
            commits.append(chain.call)
    return commits


def _cacheable(roots: Sequence[Step], fixed: set[Buffer]) -> list[list[Buffer]]:
    """The buffers worth keeping between runs, in groups that share no variable.

    They are packed weights, and what calls that vary take from calls that do not. A result is never
    among them for its own sake, so a graph with no inputs is still computed at each run.
    """
    leaders: dict[Step, Step] = {buffer: buffer for buffer in fixed}  # a union-find
    order = needed(roots)

    def leader(step: Step) -> Step:
        while (above := leaders[step]) is not step:
            leaders[step], step = leaders[above], above
        return step

    for step in order:
        arguments = [x for x in step.arguments if getattr(x, "constant", None) is None]
        is_computed = isinstance(step, Call) or step.writer is not None
        if is_computed and all(x in leaders for x in arguments) and _has_known_sizes(step):
            leaders[step] = step
            for argument in arguments:
                leaders[leader(argument)] = step

    kept: set[Step] = set()

    def uncached(step: Step) -> Sequence[Step]:
        if isinstance(step, Call) and step in leaders and step.is_packing:
            kept.add(step)
            return ()
        if step in leaders:
            return step.arguments
        kept.update(x.writer for x in step.arguments if x in leaders and x not in fixed)
        return [x for x in step.arguments if x not in leaders]

    post_order(roots, uncached)
    wanted = [
        step for step in needed(roots, kept) if isinstance(step, Buffer) and step.writer in kept
    ]
    groups: dict[Step, list[Buffer]] = {}
    for buffer in wanted:
        groups.setdefault(leader(buffer), []).append(buffer)
    return list(groups.values())


def _has_known_sizes(step: Step) -> bool:
    if isinstance(step, Buffer):
        return True
    operands: list[Any] = [*step.operands(), *(buffer.nbytes for buffer in step.writes)]
    are_known = (
        x.is_surely_inside if isinstance(x, View) else not isinstance(x, Size) for x in operands
    )
    reads_size = any(kernel in ("load", "loop") for kernel, _ in step.instructions)
    return step.is_pure and not reads_size and all(are_known)


def _cache(buffers: list[Buffer], variables: dict[Variable, View]) -> Plan:
    owners = {view.buffer: variable for variable, view in variables.items()}
    read = [owners[step] for step in needed(buffers) if step in owners]
    outputs = [View(buffer, np.dtype("uint8"), (buffer.nbytes,), (1,)) for buffer in buffers]
    return Plan([], {v: variables[v] for v in read}, [*buffers], outputs, {}, [], [], [])
