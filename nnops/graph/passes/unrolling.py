"""From the program of any one shard to that of a worker, which may hold several.

Gradients are expanded first, so a shard's arithmetic is the same whoever computes it. What differs
between shards is then copied for each, and the rest, such as the optimizer, is computed once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.graph.build import apply, items, make_constant
from nnops.graph.compose import binary
from nnops.graph.passes.collectives import Team
from nnops.graph.passes.gradients import expand
from nnops.graph.primitives.collectives import all_reduce, among_zeros
from nnops.graph.program import Program, reapplied
from nnops.graph.sizes import roots
from nnops.graph.spec import INT64
from nnops.graph.tensor import Tensor


def unroll(
    program: Program, index: Tensor, batch: Tensor, shards: int, team: Team, in_order: bool
) -> Program:
    """`program` for each shard of this worker, where the leaf `index` is the shard's number.

    With `in_order`, a sum over the shards is `((s0 + s1) + s2) + ...` on any number of workers.
    """
    return _Unroller(index, batch, shards, team, in_order).run(expand(program))


class _Unroller:
    def __init__(
        self, index: Tensor, batch: Tensor, shards: int, team: Team, in_order: bool
    ) -> None:
        own = range(shards * team.rank // team.size, shards * (team.rank + 1) // team.size)
        self._team, self._in_order = team, in_order
        self._turn = batch  # It comes from an input, so no engine keeps an exchange's result.
        # For each node, one new value for each shard, or one for them all.
        self._new: dict[Tensor, list[Any]] = {
            index: [make_constant(np.array(number, INT64)) for number in own]
        }
        self._count = len(own)

    def run(self, program: Program) -> Program:
        common = set(roots(n for x in (*program.inputs, *program.variables) for n in x.sizes))
        for node in program.nodes:
            if not node.inputs:
                self._new.setdefault(node, [node])
            elif node.primitive == "all_reduce":
                self._new[node] = [self._totals(node.inputs)]
            elif node.primitive == "all_reduced":
                self._new[node] = self._new[node.inputs[0]]
            else:
                is_common_size = node.primitive == "size" and common.issuperset(
                    roots([node.inputs[0].sizes[node.attrs["axis"]]])
                )
                copies = 1 if is_common_size else max(len(self._new[x]) for x in node.inputs)
                self._new[node] = [self._copy(node, shard) for shard in range(copies)]
        # A result is whole, so every shard has the same.
        return program.mapped({y: self._new[y][0] for y in program.results})

    def _of(self, node: Tensor, shard: int) -> Any:
        return self._new[node][shard % len(self._new[node])]

    def _copy(self, node: Tensor, shard: int) -> Tensor:
        inputs = [self._of(x, shard) for x in node.inputs]
        if isinstance(inputs[0], list):
            return inputs[0][node.attrs["position"]]
        return reapplied(node, inputs)

    def _terms(self, part: Tensor) -> list[Tensor]:
        """What this worker adds to the sum of `part`."""
        if part.primitive != "placed":
            return [self._of(part, shard) for shard in range(self._count)]
        rows, start, length = part.inputs
        joined = apply("concatenate", *self._terms(rows), **part.attrs)
        if self._team.size == 1:
            return [joined]
        return [among_zeros(joined, self._of(start, 0), self._of(length, 0), **part.attrs)]

    def _totals(self, parts: Sequence[Tensor]) -> list[Tensor]:
        team, runs = self._team, list(map(self._terms, parts))
        if team.size == 1:
            return list(map(_added, runs))
        if not self._in_order:
            return all_reduce(team.all_sum, *map(_added, runs))
        if team.rank == 0:  # which alone need not wait for the sum of the shards before its own
            runs = [[_added(run)] for run in runs]
        counts = tuple(map(len, runs))
        node = apply(
            "ordered_all_reduce",
            self._turn,
            *(term for run in runs for term in run),
            counts=counts,
            call=functools.partial(_exchange, team, counts),
        )
        self._turn, *totals = items(node)
        return totals


def _added(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(
        functools.partial(binary, "or" if terms[0].dtype.kind == "b" else "add"), terms
    )


def _exchange(
    team: Team, counts: Sequence[int], turn: np.ndarray, *terms: np.ndarray
) -> list[np.ndarray]:
    remaining = iter(terms)
    return [turn, *team.sum_in_order([[next(remaining) for _ in range(n)] for n in counts])]
