"""A program as a pure function of PyTorch tensors.

Sizes are worked out on the host and all else on the device, so that a step never has to wait for
the device and can be captured.
"""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nnops.engines.schedule import Schedule, Step
from nnops.engines.torch.batching import Batcher, like_groups
from nnops.engines.torch.loop import CONTROL
from nnops.engines.torch.rnn import taped_rnn
from nnops.engines.torch.storage import flat_buffer, from_array
from nnops.engines.torch.table import FRESH, IN_PLACE, TABLE, Row
from nnops.engines.torch.windows import taped_pool
from nnops.errors import ShapeError
from nnops.graph import PRIMITIVES, Program, Tensor, Variable, constant_value, topological_order
from nnops.graph.primitives.indexing import check_indices
from nnops.graph.primitives.loops import size_sources
from nnops.graph.primitives.recurrent import gradients_and_inputs, with_forward_nodes
from nnops.graph.program import bodies_of
from nnops.graph.registry import size_inputs

_HOST = torch.device("cpu")
_INDEXING = ("take", "scatter_add")
_NEVER_ON_HOST = (
    "placeholder",
    "variable",
    "rnn",
    "debug_print",
    *CONTROL,
    "checked_lengths",
    *_INDEXING,
)


class Results(NamedTuple):
    """The first phase of a step: all that the caller must wait for."""

    outputs: list[torch.Tensor]
    extremes: list[torch.Tensor]  # the least and greatest index that each `take` was given
    sizes: list[int]  # of the axes that those were for
    is_ragged: bool  # whether any RNN had a row shorter than its input
    new_values: Callable[[], list[torch.Tensor]]  # the second phase, to be called once

    def check(self, extremes: Sequence[np.ndarray]) -> None:
        """Raise unless `extremes`, which is a host copy of `self.extremes`, is all in range."""
        for pair, size in zip(extremes, self.sizes, strict=True):
            check_indices(pair.tolist(), size)


class Plan:
    """`obstacle` says why no call can be captured, if that is so.

    `length_inputs` lists the inputs that are an RNN's lengths, whose values the host reads.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        positions = {variable: i for i, variable in enumerate(program.variables)}
        self._updated = {variable: positions[variable] for variable, _ in program.updates}
        program = with_forward_nodes(program)
        builder = _Builder(program, device)
        outputs = [builder.on_device[node] for node in program.outputs]
        first = [Step(_listed, outputs), builder.index_ranges(), builder.raggedness()]
        new_values = [new for _, new in program.updates]
        second = [Step(_listed, [builder.on_device[new] for new in new_values])]
        self._schedule = Schedule(
            builder.given,
            [*builder.backward_order(program.outputs), *first],
            [*builder.backward_order(new_values), *second],
        )
        self.packs, self.rnn_kinds = builder.packs, builder.rnn_kinds
        self.obstacle, self.length_inputs = builder.obstacle, sorted(builder.length_inputs)

    def __call__(
        self,
        fed: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        held: Sequence[torch.Tensor],
    ) -> Results:
        """`fed` is the inputs on the host, and `held` is the values of the program's variables."""
        values = [*fed, *inputs, *held]
        with torch.no_grad():
            *_, outputs, ranges, is_ragged = self._schedule.run(values)
        return Results(
            outputs,
            [extremes for extremes, _ in ranges],
            [size for _, size in ranges],
            is_ragged,
            functools.partial(self._new_values, values, held),
        )

    def _new_values(self, values: list[Any], held: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # A new value must not change while the others are assigned, as in a swap.
        overwritten = {held[i].untyped_storage().data_ptr() for i in self._updated.values()}
        with torch.no_grad():
            computed, found = self._schedule.run(values, phase=1)[-1], []
        for variable, new in zip(self._updated, computed, strict=True):
            if not variable.shape.is_compatible_with(new.shape):
                raise ShapeError(f"the update of {variable!r} has shape {tuple(new.shape)}")
            found.append(new.clone() if new.untyped_storage().data_ptr() in overwritten else new)
        values.clear()
        return found


class _Builder:
    """Gives each node a step on the device, and one on the host where that needs no transfer.

    `given` is the inputs on the host, then those on the device, and the variables. For the body of
    a loop, only the inputs that are `on_host` come in both ways.
    """

    def __init__(
        self, program: Program, device: torch.device, on_host: Collection[Tensor] | None = None
    ) -> None:
        self._device, self._inputs = device, program.inputs
        self.packs: list[list[Variable]] = []
        self.rnn_kinds: set[str] = set()
        self.length_inputs: set[int] = set()
        self.obstacle: str | None = None
        self._fed = {node: Step() for node in program.inputs} if on_host is None else {}
        self._on_host = {node: Step() for node in on_host or ()}
        self.on_device = {node: Step() for node in (*program.inputs, *program.variables)}
        self.given = [*self._fed.values(), *self._on_host.values(), *self.on_device.values()]
        self._ragged: list[Step] = []
        self._ranges: dict[Hashable, Step] = {}
        self._tapes: dict[Tensor, Step] = {}
        self._backward: dict[Tensor, list[Tensor]] = defaultdict(list)  # of each `rnn`
        for node in program.find("rnn_gradient"):
            self._backward[node.inputs[0].inputs[0]].append(node)

        read = (x for node in program.nodes if node.primitive != "size" for x in node.inputs)
        self._readers = Counter([*read, *program.results])
        self._spare: set[Tensor] = set()  # whose one reader may overwrite them

        batcher = Batcher(self.on_device)
        for group in like_groups(program.nodes, device.type):
            if len(group) > 1:
                self.on_device.update(batcher.steps_for(group))
            else:
                self._add(group[0])

    def backward_order(self, results: Sequence[Tensor]) -> list[Step]:
        """Steps that only ask for a backward pass's products and sums, in the order of its layers.

        Going for one variable's gradient at a time would keep every layer's tensors to the end.
        """
        depths: dict[Tensor, int] = {}
        for node in topological_order(results):
            if node.inputs and PRIMITIVES[node.primitive].is_internal:
                depths[node] = 0
            if behind := [depths[x] + 1 for x in node.inputs if x in depths]:
                depths[node] = max(behind)
        heavy = [
            x for x in depths if PRIMITIVES[x.primitive].is_costly or x.primitive == "blocked_sum"
        ]
        return [
            Step(lambda _: None, [self.on_device[x]]) for x in sorted(heavy, key=depths.__getitem__)
        ]

    def index_ranges(self) -> Step:
        return Step(lambda *lists: list(itertools.chain(*lists)), list(self._ranges.values()))

    def raggedness(self) -> Step:
        return Step(lambda *ragged: any(ragged), self._ragged)

    def _add(self, node: Tensor) -> None:
        if (host := self._host_step(node)) is not None:
            self._on_host[node] = host
        self.on_device[node] = self.on_device.get(node) or self._device_step(node)
        if node.primitive in FRESH and self._readers[node] == 1:
            self._spare.add(node)

    def _host_step(self, node: Tensor) -> Step | None:
        if node.primitive == "size":
            return Step(self._row(node, _HOST), [self.on_device[node.inputs[0]]])
        if (value := constant_value(node)) is not None:
            return Step(functools.cache(lambda: from_array(value)))
        if node.primitive in _NEVER_ON_HOST or not all(x in self._on_host for x in node.inputs):
            return None
        return Step(self._row(node, _HOST), [self._on_host[source] for source in node.inputs])

    def _device_step(self, node: Tensor) -> Step:
        device = self._device
        if (array := constant_value(node)) is not None:
            value = from_array(array).to(device)
            return Step(lambda: value)
        if node.primitive == "size" or self._is_size_arithmetic(node):
            return Step(functools.partial(_filled, device=device), [self._on_host[node]])
        arguments = [self.on_device[source] for source in node.inputs]
        if sizes := size_inputs(node):
            arguments[-len(sizes) :] = map(self._size, sizes)
        elif node.primitive in _INDEXING:
            x, indices, axis = *node.inputs[:2], node.attrs["axis"]
            check = Step(functools.partial(_index_range, axis=axis), arguments[:2])
            self._ranges.setdefault((id(indices), x.sizes[axis]), check)
        elif node.primitive == "checked":
            holds = node.inputs[1]
            arguments[1] = self._on_host.get(holds) or self._fetched(holds, "a check reads data")
        elif node.primitive == "checked_lengths":
            arguments[0] = self._lengths(*node.inputs)
        elif special := _SPECIAL.get(node.primitive):
            return special(self, node, arguments)
        elif node.primitive in IN_PLACE:
            for i, x in enumerate(node.inputs):
                if x in self._spare and x.sizes == node.sizes:
                    row = functools.partial(_in_place, IN_PLACE[node.primitive], i)
                    return Step(row, arguments)
        return Step(self._row(node, device), arguments)

    def _rnn(self, node: Tensor, arguments: list[Step]) -> Step:
        self.rnn_kinds.add("cudnn" if self._device.type == "cuda" else "native")
        arguments[1] = self._flat_parameters(node.inputs[1])
        if node.inputs[-1].ndim == 1:
            arguments[-1] = self._lengths(node.inputs[-1], node.inputs[0])
        if node not in self._backward:
            return Step(self._row(node, self._device), arguments)
        needs_dx = any(backward.attrs["needs_dx"] for backward in self._backward[node])
        taped = Step(functools.partial(taped_rnn, needs_dx=needs_dx, **node.attrs), arguments)
        self._tapes[node] = taped
        return Step(lambda taped: [y.detach() for y in taped[:-1]], [taped])

    def _rnn_gradient(self, node: Tensor, arguments: list[Step]) -> Step:
        forward = node.inputs[0].inputs[0]
        given, _ = gradients_and_inputs(arguments[1:], node.attrs["mode"])
        row = functools.partial(
            TABLE["rnn_gradient"],
            needs_dx=node.attrs["needs_dx"],
            keeps_tape=len(self._backward[forward]) > 1,
        )
        return Step(row, [self._tapes[forward], *given])

    def _pool(self, node: Tensor, arguments: list[Step]) -> Step:
        self._tapes[node] = Step(functools.partial(taped_pool, **node.attrs), arguments)
        return Step(operator.itemgetter(0), [self._tapes[node]])

    def _pool_gradient(self, node: Tensor, arguments: list[Step]) -> Step:
        again = Step(functools.partial(taped_pool, **node.attrs), arguments[:1])
        arguments[1] = Step(operator.itemgetter(1), [self._tapes.get(node.inputs[1], again)])
        return Step(self._row(node, self._device), arguments)

    def _control(self, node: Tensor, arguments: list[Step]) -> Step:
        """A loop or a branch. The last result lists the ranges of the indices that a body met."""
        attrs = dict(node.attrs)
        if node.primitive == "while":
            attrs["carries"] = len(node.parts or ())
        if node.primitive == "scan":
            attrs["sizes"] = size_sources(node)
            attrs["dtypes"] = [dtype for _, dtype in (node.parts or ())[attrs["carries"] :]]
        else:
            self.obstacle = "data decides what runs"
        changing = attrs.get("carries", 0) + attrs.get("sequences", 0)
        captures = node.inputs[changing + (node.primitive == "cond") :]
        sizes = [i for i, x in enumerate(captures) if x in self._on_host and x.dtype.kind == "i"]
        schedules, has_ranges = {}, False
        for key, program in bodies_of(node).items():
            body = with_forward_nodes(program)
            builder = _Builder(body, self._device, [body.inputs[changing + i] for i in sizes])
            self.obstacle = builder.obstacle or self.obstacle
            self.rnn_kinds |= builder.rnn_kinds
            outputs = [builder.on_device[y] for y in body.outputs]
            schedules[key] = Schedule(builder.given, [*outputs, builder.index_ranges()])
            has_ranges |= bool(builder._ranges)

        def run(*values: torch.Tensor) -> list[Any]:
            ranges = []

            def step(schedule: Schedule, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
                *results, met = schedule.run([*values[: len(sizes)], *inputs])
                ranges.extend(met)
                return results

            bodies = {key: functools.partial(step, each) for key, each in schedules.items()}
            return [*CONTROL[node.primitive](*values[len(sizes) :], **attrs | bodies), ranges]

        whole = Step(run, [*(self._on_host[captures[i]] for i in sizes), *arguments])
        if has_ranges:
            self._ranges[id(node)] = Step(operator.itemgetter(-1), [whole])
        return whole

    def _debug_print(self, node: Tensor, arguments: list[Step]) -> Step:
        self.obstacle = "it prints"
        return Step(self._row(node, self._device), arguments)

    def _is_size_arithmetic(self, node: Tensor) -> bool:
        return node in self._on_host and not node.shape and node.dtype.kind != "f"

    def _row(self, node: Tensor, device: torch.device) -> Any:
        row, attrs = TABLE[node.primitive], dict(node.attrs)
        if node.primitive == "arange":
            attrs["device"] = device
        return functools.partial(row, **attrs) if attrs else row

    def _size(self, node: Tensor) -> Step:
        return self._on_host.get(node) or self._fetched(node, "a shape depends on data")

    def _lengths(self, lengths: Tensor, x: Tensor) -> Step:
        if lengths in self._fed:
            self.length_inputs.add(self._inputs.index(lengths))
        step = self._fed.get(lengths) or self._on_host.get(lengths)
        step = step or self._fetched(lengths, "lengths are computed from data")
        self._ragged.append(Step(_is_ragged, [step, self.on_device[x]]))
        return step

    def _fetched(self, node: Tensor, obstacle: str) -> Step:
        self.obstacle = obstacle
        return self._fed.get(node) or Step(torch.Tensor.cpu, [self.on_device[node]])

    def _flat_parameters(self, params: Tensor) -> Step:
        """Where the buffer is variables laid end to end, ask for them to be stored that way."""
        parts = [x.inputs[0] if x.primitive == "reshape" else x for x in params.inputs]
        variables = {x: None for x in parts if isinstance(x, Variable) and None not in x.shape}
        if params.primitive != "concatenate" or len(variables) != len(parts):
            return self.on_device[params]
        self.packs.append(list(variables))
        return Step(flat_buffer, [self.on_device[x] for x in parts])


# The primitives that keep or read a tape, or have a body.
_SPECIAL = {
    "rnn": _Builder._rnn,
    "rnn_gradient": _Builder._rnn_gradient,
    "pool": _Builder._pool,
    "pool_gradient": _Builder._pool_gradient,
    "debug_print": _Builder._debug_print,
    **dict.fromkeys(CONTROL, _Builder._control),
}


def _in_place(row: Row, position: int, *operands: torch.Tensor) -> torch.Tensor:
    # On a CPU, new memory often costs more than the arithmetic does.
    return row(*operands, out=operands[position])


def _filled(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Unlike a copy from the host, a fill can be captured.
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def _listed(*values: Any) -> list[Any]:
    return list(values)


def _index_range(
    x: torch.Tensor, indices: torch.Tensor, axis: int
) -> list[tuple[torch.Tensor, int]]:
    return [(torch.stack(indices.aminmax()), x.shape[axis])] if indices.numel() else []


def _is_ragged(lengths: torch.Tensor, x: torch.Tensor) -> bool:
    return bool((lengths.numpy() != x.shape[1]).any())
