"""Sums over the shards: marking them in a graph, then fusing them into few all-reduces."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from nnops.graph.build import apply
from nnops.graph.primitives.collectives import all_reduce
from nnops.graph.program import Program, rewrite
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order

_MARK = "sum_over_shards"  # not a primitive: `fuse` replaces every one


class Team(Protocol):
    """The workers as one of them sees them."""

    rank: int
    size: int

    def all_sum(self, *parts: Any) -> list[Any]:
        """Each of `parts`, which are TensorFlow's tensors, summed over the workers."""

    def sum_in_order(self, runs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """For each run of terms, all workers' terms added one by one, in order of rank."""

    def may_vary(self, call: Callable[..., Any], specs: Sequence[Spec]) -> bool:
        """Whether a foreign function may give different results for the same inputs."""


def sum_over_shards(part: Tensor) -> Tensor:
    return Tensor(_MARK, (part,), None, part.spec)


def behind_losses(nodes: Sequence[Tensor]) -> list[Tensor]:
    """The nodes that a gradient flows back through."""
    return topological_order(node.inputs[0] for node in nodes if node.primitive == "gradients")


def fuse(program: Program, team: Team, shards: int) -> Program:
    """Replace the marked sums by one all-reduce for each dtype and round of communication.

    A loss and its metrics make one round, each batch-norm statistic another, and all gradients
    the last.
    """
    differentiated = {node for node in behind_losses(program.nodes) if node.primitive == _MARK}
    # Behind a sum lies one shard's work, where gradients differ between shards.
    uneven = set(topological_order(mark.inputs[0] for mark in differentiated))

    rounds: dict[Tensor, int] = {}
    groups: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
    for node in program.nodes:
        rounds[node] = max((rounds[x] for x in node.inputs), default=0) + (node.primitive == _MARK)
        if node.primitive == _MARK:
            groups[rounds[node], node.dtype.name].append(node)

    new: dict[Tensor, Tensor] = {}
    totals: dict[Tensor, Tensor] = {}

    def summed(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if node.primitive != _MARK:
            return None
        if node not in totals:
            marks = groups[rounds[node], node.dtype.name]
            parts = [new[mark.inputs[0]] for mark in marks]
            totals.update(zip(marks, all_reduce(team.all_sum, *parts), strict=True))
        if node not in differentiated or node.dtype.kind != "f":
            return totals[node]
        attrs = {"call": team.all_sum, "shards": shards, "is_uniform": node not in uneven}
        return apply("all_reduced", totals[node], *inputs, **attrs)

    # A round's marks need all that came before them.
    for _, nodes in itertools.groupby(sorted(program.nodes, key=rounds.__getitem__), rounds.get):
        new = rewrite(nodes, summed, new)
    return program.mapped(new)
