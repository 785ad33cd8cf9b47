"""From the user's graph to the pure program that an engine runs."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops.errors import ArgumentError
from nnops.graph.build import apply, is_placeholder, make_constant, make_placeholder, recording
from nnops.graph.primitives.branches import choice, close_while
from nnops.graph.primitives.loops import Loop
from nnops.graph.primitives.regions import MARKERS, REGIONS, Region, split_region
from nnops.graph.program import Program, Update, reapplied
from nnops.graph.registry import Attrs
from nnops.graph.spec import INT64
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import post_order
from nnops.graph.variable import Variable
from nnops.roles import BatchNormStatistic, has_roles

MAX_NESTING = 12  # A loop counts twice. The work of compiling can double with each level.
_NOT_PURE = ("debug_print", "opaque")  # A foreign function may be random.
_ESCAPED = (
    "a tensor that is computed inside a loop or a branch is used outside it; return it from there. "
    "An activity regularizer belongs on the op that holds the loop"
)


def live_nodes(roots: Sequence[Tensor], fed: Sequence[Tensor], training: bool) -> list[Tensor]:
    """The nodes that one mode needs, stopping at the tensors that are fed."""
    cut = set(fed)

    def needs(node: Tensor) -> Sequence[Tensor]:
        if node in cut:
            return ()
        if is_placeholder(node):
            raise ArgumentError(
                f"{node!r} is needed but not fed; add it to the inputs or to feed_dict"
            )
        return _needed_by(node, training)

    return post_order(roots, needs)


def _needed_by(node: Tensor, training: bool) -> Sequence[Tensor]:
    if node.primitive in REGIONS:  # What is outside it is needed only if the body reads it.
        return node.inputs[: len(node.inputs) - len(_region(node).outside)]
    is_choice = node.primitive == "by_mode"
    return [node.inputs[handed_on(node, training) or 0]] if is_choice else node.inputs


def _region(node: Tensor) -> Region:
    return split_region(node.primitive, node.inputs, **node.attrs)


def handed_on(node: Tensor, training: bool) -> int | None:
    """Which input is the value of a node that computes nothing."""
    if node.primitive == "by_mode":
        return 0 if training and not _moves_frozen_statistic(node.inputs[0]) else 1
    return 0 if node.primitive in ("identity", "update") else None


def _moves_frozen_statistic(branch: Tensor) -> bool:
    """So that freezing a batch normalisation also holds for graphs that were built before."""
    target = branch.inputs[1] if branch.primitive == "update" else None
    is_frozen = isinstance(target, Variable) and not target.trainable
    return is_frozen and has_roles(target, BatchNormStatistic)


def lower(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    updates: Sequence[Update] = (),
    *,
    training: bool,
) -> Program:
    """Resolve the mode, and turn state changes and random draws into explicit updates.

    Where several nodes update one variable the last wins, and `updates` wins over them all.
    """
    roots = [*outputs, *(new for _, new in updates)]
    scope = _Scope(_Whole(live_nodes(roots, inputs, training), training))
    scope.new.update({x: make_placeholder(x.spec, x.name) for x in inputs})
    results = scope.lower(roots)
    assigned = scope.assigned | {stream: scope.key(stream) for stream in scope.draws}
    assigned.update(
        zip((variable for variable, _ in updates), results[len(outputs) :], strict=True)
    )
    return Program.of(
        [scope.new[tensor] for tensor in inputs],
        results[: len(outputs)],
        [(key, value) for key, value in assigned.items() if isinstance(key, Variable)],
    )


class _Whole:
    """What the scopes of one graph share."""

    def __init__(self, live: Sequence[Tensor], training: bool) -> None:
        self.live, self.training = set(live), training
        # A gradient is taken for one particular node, so such a node must stay distinct.
        self.targets = {x for y in live if y.primitive == "gradients" for x in y.inputs[1:]}
        self.unseen = set(self.targets)
        # Bodies that share nodes are each lowered in full, which a file could multiply.
        self.allowance = 20_000 + 4 * len(live)


class _Scope:
    """Lowers the graph, or the body of one loop or branch in it."""

    def __init__(self, whole: _Whole, outer: "_Scope | None" = None, levels: int = 0) -> None:
        self._whole = whole
        self._depth: int = outer._depth + levels if outer else 0
        self.new: ChainMap[Tensor, Any] = outer.new.new_child() if outer else ChainMap()
        self.assigned: dict[Tensor, Tensor] = {}
        self.draws: dict[Tensor, tuple[Tensor, int]] = {}  # for a stream: a key, and draws since
        if self._depth > MAX_NESTING:
            raise ArgumentError(
                f"branches can be nested at most {MAX_NESTING} deep, and loops {MAX_NESTING // 2}"
            )

    def lower(self, roots: Sequence[Tensor]) -> list[Tensor]:
        new, whole = self.new, self._whole
        order = [node for node in post_order(roots, self._needs) if node not in new]
        whole.allowance -= len(order)
        if whole.allowance < 0:
            raise ArgumentError("too many loops or branches share the nodes of their bodies")
        for node in order:
            new[node] = self._lowered(node) if node.inputs else node
        return [new[root] for root in roots]

    def key(self, stream: Tensor) -> Tensor:
        """What the next draw from `stream` starts from."""
        start, count = self.draws.get(stream, (stream, 0))
        return apply("add", start, make_constant(np.array([0, count], INT64))) if count else start

    def _needs(self, node: Tensor) -> Sequence[Tensor]:
        if node in self.new:
            return ()
        if node.primitive not in REGIONS:
            return _needed_by(node, self._whole.training)
        region = _region(node)
        sources = [marker.inputs[0] for marker in (*region.carries, *region.steps)]
        return [*region.operands, *sources, *(x for x in region.outside if x in self._whole.live)]

    def _lowered(self, node: Tensor) -> Tensor | list[Tensor]:
        whole = self._whole
        if node.primitive in REGIONS:
            return getattr(self, f"_{node.primitive}")(_region(node), node.attrs)
        if node.primitive in MARKERS or (node in whole.targets and node not in whole.unseen):
            raise ArgumentError(_ESCAPED)
        whole.unseen.discard(node)
        operands = [self.new.get(x, x) for x in node.inputs]
        if node.primitive == "update":
            self.assigned[node.inputs[1]] = operands[2]
        elif node.primitive == "random" and isinstance(stream := operands[0], Variable):
            start, count = self.draws.get(stream, (stream, 0))
            operands[0], self.draws[stream] = self.key(stream), (start, count + 1)
        if isinstance(operands[0], list):
            value = operands[0][node.attrs["position"]]
        elif (source := handed_on(node, whole.training)) is not None:
            value = operands[source]
        else:
            value = reapplied(node, operands)
        return apply("identity", value) if node in whole.targets else value

    def _loop(self, region: Region, attrs: Attrs) -> list[Tensor]:
        loop = Loop(attrs["reverse"])
        state, new, results = self._repeated(loop, region)
        finals, stacks = loop.close(new, results)
        return [*self._keep(state, finals), *stacks]

    def _while_loop(self, region: Region, attrs: Attrs) -> list[Tensor]:
        loop = Loop()
        state, new, _ = self._repeated(loop, region)
        return self._keep(state, close_while(loop, new, self.new[region.operands[0]]))

    def _repeated(self, loop: Loop, region: Region) -> tuple["_State", list[Tensor], list[Tensor]]:
        """The state that the body changes, the new carries and state, and the results."""
        inner, state, count = _Scope(self._whole, self, 2), self._state(region), len(region.carries)
        inner.new.update({x: loop.carry(self.new[x.inputs[0]]) for x in region.carries})
        inner.new.update({x: loop.step(self.new[x.inputs[0]]) for x in region.steps})
        for variable in state.variables:
            if None in variable.shape:
                raise ArgumentError(
                    f"a loop cannot assign to {variable!r}, whose size may change; put that state "
                    "in the loop's carry, and call a stateful op outside the loop"
                )
            inner.new[variable] = loop.carry(self.new.get(variable, variable))
        inner.draws = {stream: (loop.carry(self.key(stream)), 0) for stream in state.streams}
        with recording() as made:
            outputs = inner.lower(region.outputs)
        loop.inside = {node for node in made if node.primitive in _NOT_PURE}
        return state, [*outputs[:count], *inner._values(state)], outputs[count:]

    def _branch(self, region: Region, attrs: Attrs) -> list[Tensor]:
        state, count, sides = self._state(region), attrs["results"], []
        keys = {stream: (self.key(stream), 0) for stream in state.streams}
        with recording() as made:
            for outputs in region.outputs[:count], region.outputs[count:]:
                inner = _Scope(self._whole, self, 1)
                inner.draws = dict(keys)
                sides.append([*inner.lower(outputs), *inner._values(state)])
        return self._keep(state, choice(self.new[region.operands[0]], sides, made))

    def _state(self, region: Region) -> "_State":
        markers, training = {*region.carries, *region.steps}, self._whole.training

        def needs(node: Tensor) -> Sequence[Tensor]:
            return () if node in self.new or node in markers else _needed_by(node, training)

        body = [node for node in post_order(region.outputs, needs) if node not in self.new]
        assigned = (node.inputs[1] for node in body if node.primitive == "update")
        keys = (self.new.get(x := y.inputs[0], x) for y in body if y.primitive == "random")
        streams = (key for key in keys if isinstance(key, Variable))
        return _State(list(dict.fromkeys(assigned)), list(dict.fromkeys(streams)))

    def _values(self, state: "_State") -> list[Tensor]:
        values = [self.assigned.get(v, self.new.get(v, v)) for v in state.variables]
        return [*values, *map(self.key, state.streams)]

    def _keep(self, state: "_State", values: list[Tensor]) -> list[Tensor]:
        """Take the new state off the end of a region's results."""
        for stream in reversed(state.streams):
            self.draws[stream] = values.pop(), 0
        for variable in reversed(state.variables):
            self.assigned[variable] = values.pop()
        return values


class _State(NamedTuple):
    """What a body assigns to, and draws from. It passes through the region like a result."""

    variables: list[Tensor]
    streams: list[Tensor]
