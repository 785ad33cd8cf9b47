"""Running like elementwise nodes as one.

An optimizer applies the same dozen operations to each of many small variables. Joined end to end,
they cost a dozen kernel launches in all.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from nnops.engines.schedule import Step
from nnops.engines.torch.storage import flattened, unflattened
from nnops.engines.torch.table import ELEMENTWISE
from nnops.graph import Tensor, constant_value

_FEWEST = 4  # joining and splitting are launches too
_LARGEST_ON_CPU, _LARGEST_ON_GPU = 2**14, 2**20  # in elements; beyond it a copy outweighs a launch


def like_groups(nodes: Sequence[Tensor], device_type: str) -> list[list[Tensor]]:
    """`nodes` in an order that can run, with those that can run as one in a group.

    Gradients are ready at different times, so nodes are matched by what comes after them.
    """
    largest = _LARGEST_ON_CPU if device_type == "cpu" else _LARGEST_ON_GPU
    heights: dict[Tensor, int] = defaultdict(int)  # nodes of one height cannot depend on each other
    uses: dict[Tensor, set[tuple[int, int]]] = defaultdict(set)
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for node in reversed(nodes):
        key: Hashable = node
        if is_small := _is_small_elementwise(node, largest):
            kinds = map(_kind, node.inputs)
            key = heights[node], frozenset(uses[node]), node.primitive, node.dtype, *kinds
        groups[key].insert(0, node)
        for position, source in enumerate(node.inputs):
            heights[source] = max(heights[source], heights[node] + 1)
            if is_small:
                uses[source].add((id(groups[key]), position))
    ordered: list[list[Tensor]] = []
    for group in sorted(groups.values(), key=lambda group: -heights[group[0]]):
        ordered += [group] if len(group) >= _FEWEST else [[node] for node in group]
    return ordered


def _is_small_elementwise(node: Tensor, largest: int) -> bool:
    return (
        node.primitive in ELEMENTWISE
        and node.ndim > 0
        and None not in node.shape
        and math.prod(node.shape) <= largest
        and all(source.shape in ((), node.shape) for source in node.inputs)
    )


def _kind(operand: Tensor) -> Hashable:
    """What a group's operands have in common. A scalar is shared by all of its nodes."""
    if operand.shape:
        return operand.dtype.name, operand.primitive == "variable"
    value = constant_value(operand)
    return operand if value is None else (operand.dtype.name, value.tobytes())


class Batcher:
    """Makes the steps for groups. A chain of groups stays joined from its start to its end."""

    def __init__(self, steps: Mapping[Tensor, Step]) -> None:
        self._steps = steps
        self._joined: dict[tuple[Step, ...], Step] = {}

    def steps_for(self, group: Sequence[Tensor]) -> dict[Tensor, Step]:
        first = group[0]
        lanes = {_lane(node): node for node in group}  # twins are computed once
        operands = [
            self._join([node.inputs[i] for node in lanes.values()]) if x.shape else self._steps[x]
            for i, x in enumerate(first.inputs)
        ]
        whole = Step(functools.partial(ELEMENTWISE[first.primitive], **first.attrs), operands)
        shapes = [tuple(node.shape) for node in lanes.values()]
        split = Step(functools.partial(unflattened, shapes=shapes), [whole])
        parts = {lane: Step(operator.itemgetter(i), [split]) for i, lane in enumerate(lanes)}
        self._joined[tuple(parts.values())] = whole
        return {node: parts[_lane(node)] for node in group}

    def _join(self, nodes: Sequence[Tensor]) -> Step:
        parts = tuple(self._steps[node] for node in nodes)
        return self._joined.setdefault(parts, Step(flattened, parts))


def _lane(node: Tensor) -> tuple[Tensor, ...]:
    return tuple(source for source in node.inputs if source.shape)
