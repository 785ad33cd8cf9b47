"""A program as a pure function of PyTorch tensors.

Sizes are worked out on the host and all else on the device, so that a step never has to wait for
the device and can be captured.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nnops.engines.schedule import Schedule, Step
from nnops.engines.torch.batching import Batcher, like_groups
from nnops.engines.torch.rnn import stepwise_rnn
from nnops.engines.torch.storage import flat_buffer, from_array
from nnops.engines.torch.table import TABLE, Row
from nnops.errors import ShapeError
from nnops.graph import Program, Tensor, Variable, constant_value, topological_order
from nnops.graph.primitives.indexing import check_indices
from nnops.graph.registry import size_inputs

_HOST = torch.device("cpu")
_NEVER_ON_HOST = ("placeholder", "variable", "gradients", "rnn", "take")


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
        builder = _Builder(program, device)
        outputs = [builder.on_device[node] for node in program.outputs]
        ranges = [builder.index_range(node) for node in program.find("take")]
        first = [*(Step(_listed, steps) for steps in (outputs, ranges)), builder.raggedness()]
        second = [builder.on_device[new] for _, new in program.updates]
        self._schedule = Schedule(builder.given, first, second)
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
            outputs, ranges, is_ragged = self._schedule.run(values)
        return Results(
            [output.detach() for output in outputs],
            [extremes for extremes, _ in ranges],
            [size for _, size in ranges],
            is_ragged,
            functools.partial(self._new_values, values, held),
        )

    def _new_values(self, values: list[Any], held: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # A new value must not change while the others are assigned, as in a swap.
        overwritten = {held[i].untyped_storage().data_ptr() for i in self._updated.values()}
        with torch.no_grad():
            computed, found = self._schedule.run(values, phase=1), []
        for variable, new in zip(self._updated, computed, strict=True):
            if not variable.shape.is_compatible_with(new.shape):
                raise ShapeError(f"the update of {variable!r} has shape {tuple(new.shape)}")
            new = new.detach() if new.requires_grad else new
            found.append(new.clone() if new.untyped_storage().data_ptr() in overwritten else new)
        values.clear()
        return found


class _Builder:
    """Gives each node a step on the device, and one on the host where that needs no transfer."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._device, self._inputs = device, program.inputs
        gradients = program.find("gradients")
        self._targets = {wrt for node in gradients for wrt in node.inputs[1:]}
        self._taped = set(topological_order(x for node in gradients for x in node.inputs))
        self._twice = set(topological_order(node for node in gradients if node in self._taped))
        self._keeps_tape = len(gradients) > 1

        self.packs: list[list[Variable]] = []
        self.rnn_kinds: set[str] = set()
        self.length_inputs: set[int] = set()
        self.obstacle: str | None = None
        self._fed = {node: Step() for node in program.inputs}
        self._ragged: list[Step] = []
        self._on_host: dict[Tensor, Step] = {}
        self.on_device = {node: Step() for node in (*program.inputs, *program.variables)}
        self.given = [*self._fed.values(), *self.on_device.values()]

        batcher = Batcher(self.on_device)
        for group in like_groups(program.nodes, self._taped, device.type):
            if len(group) > 1:
                self.on_device.update(batcher.steps_for(group))
            else:
                self._add(group[0])

    def index_range(self, take: Tensor) -> Step:
        x, indices = (self.on_device[source] for source in take.inputs)
        size = Step(lambda x: x.shape[take.attrs["axis"]], [x])
        return Step(_index_range, [indices, size])

    def raggedness(self) -> Step:
        return Step(lambda *ragged: any(ragged), self._ragged)

    def _add(self, node: Tensor) -> None:
        if (host := self._host_step(node)) is not None:
            self._on_host[node] = host
        step = self.on_device.get(node) or self._device_step(node)
        if node in self._targets:
            step = Step(_recorded(_watched), [step])
        self.on_device[node] = step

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
        elif node.primitive == "rnn":
            arguments[1] = self._flat_parameters(node.inputs[1])
            if node.inputs[-1].ndim == 1:
                arguments[-1] = self._lengths(node.inputs[-1])
                time = Step(lambda x: x.shape[1], arguments[:1])
                self._ragged.append(Step(_is_ragged, [arguments[-1], time]))
        return self._step(node, self._row(node, device), arguments)

    def _step(self, node: Tensor, row: Row, arguments: Sequence[Step]) -> Step:
        return Step(_recorded(row) if node in self._taped else row, arguments)

    def _is_size_arithmetic(self, node: Tensor) -> bool:
        return node in self._on_host and not node.shape and node.dtype.kind != "f"

    def _row(self, node: Tensor, device: torch.device) -> Any:
        row, attrs = TABLE[node.primitive], dict(node.attrs)
        if node.primitive == "arange":
            attrs["device"] = device
        elif node.primitive == "gradients":
            attrs["keep_tape"] = self._keeps_tape
        elif node.primitive == "rnn":
            row = stepwise_rnn if node in self._twice else row
            fused = "cudnn" if device.type == "cuda" else "native"
            self.rnn_kinds.add("loop" if node in self._twice else fused)
        return functools.partial(row, **attrs) if attrs else row

    def _size(self, node: Tensor) -> Step:
        return self._on_host.get(node) or self._fetched(node, "a shape depends on data")

    def _lengths(self, lengths: Tensor) -> Step:
        if lengths in self._fed:
            self.length_inputs.add(self._inputs.index(lengths))
            return self._fed[lengths]
        return self._on_host.get(lengths) or self._fetched(
            lengths, "lengths are computed from data"
        )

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
        return self._step(params, flat_buffer, [self.on_device[x] for x in parts])


def _recorded(row: Row) -> Row:
    """`row`, on autograd's tape."""

    def recorded(*arguments: Any) -> Any:
        torch.set_grad_enabled(True)  # a context manager would cost more than most rows
        result = row(*arguments)
        torch.set_grad_enabled(False)
        return result

    return recorded


def _watched(x: torch.Tensor) -> torch.Tensor:
    """`x` as a tensor of its own, for which a gradient can be asked."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _filled(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Unlike a copy from the host, a fill can be captured.
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def _listed(*values: Any) -> list[Any]:
    return [value for value in values if value is not None]


def _index_range(indices: torch.Tensor, size: int) -> tuple[torch.Tensor, int] | None:
    return (torch.stack(indices.aminmax()), size) if indices.numel() else None


def _is_ragged(lengths: torch.Tensor, time: int) -> bool:
    return bool((lengths.numpy() != time).any())
