"""The bookkeeping of the rewrite, and the ways to carry steps from one chunk to the next."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from nnops.graph.build import make_placeholder
from nnops.graph.compose import as_tensor, binary, size
from nnops.graph.passes.streaming.flows import (
    Clock,
    Count,
    Flow,
    NotCausal,
    State,
    joined,
    steps_of,
)
from nnops.graph.sizes import Dim, Size, Symbol, roots
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor


class Length:
    """Stands for a number computed from the sequence's length, which no chunk knows."""


class Summary(NamedTuple):
    """A value with no time axis, such as a final state: that of the sequence so far."""

    tensor: Tensor


Value = Tensor | Flow | Length | Summary


class Rewriter:
    """`values` has what stands for each node."""

    def __init__(self, inputs: Sequence[Tensor], axis: int) -> None:
        steps = Size.unknown()
        self.chunks = [
            make_placeholder(Spec([*x.sizes[:axis], steps, *x.sizes[axis + 1 :]], x.dtype))
            for x in inputs
        ]
        self.values: dict[Tensor, Value | list[Value]] = {}
        self.states: list[State] = []
        self._batch = inputs[0].sizes[int(axis == 0)]
        self._time: set[Symbol] = set()
        self._by_length: dict[Dim, Tensor] = {}
        self._scalars: dict[Symbol, Tensor] = {}
        self._led: dict[Tensor, Flow] = {}
        clock = Clock(size(self.chunks[0], axis), Fraction(1))
        for x, chunk in zip(inputs, self.chunks, strict=True):
            self.record(x, Flow(chunk, axis, clock))

    def record(self, node: Tensor, value: Value | list[Value]) -> None:
        self.values[node] = value
        if isinstance(value, list | Length):
            return
        time = value.axis if isinstance(value, Flow) else None
        for axis, n in enumerate(node.sizes):
            symbol = n.symbol if isinstance(n, Size) else None
            if axis == time:
                self._by_length.setdefault(n, node)
                self._time.update([symbol] if symbol and not symbol.operation else [])
            elif symbol and symbol not in self._scalars:
                tensor = value.chunk if isinstance(value, Flow) else self.tensor(node)
                self._scalars[symbol] = as_tensor(size(tensor, axis), INT64)

    # What stands for a node.

    def is_flow(self, x: Tensor) -> bool:
        return isinstance(self.values.get(x), Flow)

    def tensor(self, x: Tensor) -> Tensor:
        """For a node with no time axis."""
        value = self.values.get(x, x)
        if isinstance(value, Length):
            raise NotCausal("uses the length of the whole sequence")
        if isinstance(value, Flow):
            raise NotCausal("needs all the steps at once")
        assert not isinstance(value, list)
        return value.tensor if isinstance(value, Summary) else value

    def constant(self, x: Tensor) -> Tensor:
        """For a node that is used with each step, and so must be the same for every chunk."""
        if isinstance(self.values.get(x), Summary):
            raise NotCausal("uses a result of the whole sequence at earlier steps")
        return self.tensor(x)

    def waiting(self, x: Tensor) -> Flow:
        """The flow of `x`, perhaps with a `lead` that is still to be put in front."""
        flow = self.values[x]
        assert isinstance(flow, Flow)
        return flow

    def flow(self, x: Tensor) -> Flow:
        if (flow := self.waiting(x)).lead is None:
            return flow
        if x not in self._led:
            state = self.remember("padding", flow.lead, grows_along=flow.axis)
            state.new = flow.zeros(0)
            chunk = joined([state.old, flow.chunk], flow.axis)
            clock = flow.clock.derived(size(chunk, flow.axis), -size(flow.lead, flow.axis))
            self._led[x] = Flow(chunk, flow.axis, clock)
        return self._led[x]

    def unmerged(self, x: Tensor, lead: bool = False) -> Flow:
        if (flow := self.waiting(x) if lead else self.flow(x)).is_merged:
            raise NotCausal("works along an axis in which time is merged with another")
        return flow

    # Sizes.

    def is_length(self, n: Dim) -> bool:
        return not self._time.isdisjoint(roots([n]))

    def of_length(self, n: Dim) -> Flow:
        """A flow whose time axis has the size `n` in the whole sequence."""
        if n not in self._by_length:
            raise NotCausal("uses the length of the whole sequence")
        return self.flow(self._by_length[n])

    def scalar(self, n: Dim) -> Count:
        """A size that does not depend on time."""
        if not isinstance(n, Size):
            return n
        return sum(
            factor * math.prod(map(self._symbol, monomial)) for monomial, factor in n.terms.items()
        )

    def _symbol(self, symbol: Symbol) -> Tensor:
        if symbol in self._scalars:
            return self._scalars[symbol]
        if symbol.operation in (None, "broadcast", "reshaped"):
            raise NotCausal("has a size that depends on the data")
        assert symbol.operation
        return binary(symbol.operation, *map(self.scalar, symbol.operands))

    # Carrying values over.

    def remember(self, kind: str, first: Tensor, grows_along: int | None = None) -> State:
        """A new state that starts as `first`, which has an axis at least. Set its `new`."""
        unknown = [axis for axis, n in enumerate(first.shape) if n is None]
        is_per_row = grows_along is None and [first.sizes[i] for i in unknown] == [self._batch]
        axis = next(iter(unknown), 0) if grows_along is None else grows_along
        sizes: list[Any] = [None if i == grows_along else n for i, n in enumerate(first.sizes)]
        old = make_placeholder(Spec(sizes, first.dtype))
        self.states.append(State(kind, first, old, old, axis, is_per_row))
        return self.states[-1]

    def after(self, kind: str, flow: Flow, first: Tensor) -> tuple[Tensor, State]:
        """The chunk with the step before it in front, and the state that holds that step."""
        state = self.remember(kind, first)
        steps = joined([state.old, flow.chunk], flow.axis)
        state.new = steps_of(steps, flow.axis, flow.clock.count, 1)
        return steps, state

    def in_step(self, nodes: Sequence[Tensor]) -> dict[Tensor, Flow]:
        """The flows of `nodes` on one clock. Steps that come early wait for the others'."""
        flows = {x: self.flow(x) for x in nodes}
        if len({(flow.clock, flow.outer, flow.inner) for flow in flows.values()}) == 1:
            return flows
        flows = {x: self.unmerged(x) for x in flows}
        lengths = [x.sizes[flow.axis] for x, flow in flows.items()]
        rates = {flow.clock.rate for flow in flows.values()}
        if len(rates) > 1 or any(n != lengths[0] and not roots([n - lengths[0]]) for n in lengths):
            raise NotCausal("joins sequences of different lengths")
        states = [self.remember("queue", flow.zeros(0), flow.axis) for flow in flows.values()]
        queues = [
            joined([state.old, flow.chunk], flow.axis)
            for state, flow in zip(states, flows.values(), strict=True)
        ]
        held = [size(queue, state.axis) for queue, state in zip(queues, states, strict=True)]
        count = functools.reduce(functools.partial(binary, "minimum"), held)
        clock = Clock(count, rates.pop())
        for x, state, queue, steps in zip(flows, states, queues, held, strict=True):
            state.new = steps_of(queue, state.axis, count, steps - count)
            flows[x] = Flow(steps_of(queue, state.axis, 0, count), state.axis, clock)
        return flows

    def windows(
        self, x: Tensor, span: int, stride: int, compute: Callable[[Tensor], Tensor], axis: int
    ) -> Flow:
        """`compute` gives a step, on `axis`, for each window of `x` that the chunk completes."""
        if span == stride == 1:
            flow = self.unmerged(x).filled()
            return flow.result(compute(flow.chunk), axis)
        flow = self.unmerged(x, lead=True)
        # Steps between windows count as the start of the next, so one number says where we are.
        gap = max(stride - span, 0)
        width, first = span + gap, flow.zeros(gap)
        if flow.lead is not None:
            first = joined([first, flow.lead], flow.axis)
        delay = width - 1 - size(first, flow.axis)
        keeps_pace = stride == 1 and not delay
        state = self.remember("window", first, None if keeps_pace else flow.axis)
        held = size(state.old, flow.axis) + flow.clock.count
        count = binary("maximum", held - width + stride, 0) // stride
        clock = flow.clock.derived(count, delay, Fraction(1, stride))

        # No kernel takes less than one window, so a short chunk is filled up and its result cut.
        filler = flow.zeros(binary("maximum", width - held, 0))
        steps = joined([state.old, flow.chunk, filler], flow.axis)
        used = clock.count * stride
        state.new = steps_of(steps, flow.axis, used, width - 1 if keeps_pace else held - used)
        y = compute(steps[(*[slice(None)] * flow.axis, slice(gap, None))] if gap else steps)
        return Flow(steps_of(y, axis, 0, clock.count), axis, clock)
