"""From a program over a whole batch to one worker's share of it, with the same results.

The batch is cut into shards, and the program is rewritten for any one of them. Every node is then
either whole, with the same value in all shards, or one shard's run of rows along one axis. Sums
over that axis become all-reduces, and its size stays that of the whole batch. So means, weighted
losses, penalties and batch statistics need no rules of their own. What mixes rows in any other way
gets them gathered first, which is slower but still right.

Each shard differentiates the whole loss, so gradients add up to `shards` times the true one.
The pass runs on lowered programs, so nothing about shards can reach an op or a saved file.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnops.errors import FallbackWarning, ShapeError
from nnops.graph.build import (
    apply,
    apply_sized,
    fill_shape,
    items,
    make_constant,
    make_placeholder,
    recording,
)
from nnops.graph.compose import binary, cast, size
from nnops.graph.passes.collectives import Team, behind_losses, fuse, sum_over_shards
from nnops.graph.passes.rows import Body, Cut, Rows
from nnops.graph.passes.unrolling import unroll
from nnops.graph.primitives.bodies import closed
from nnops.graph.program import Program, bodies_of, reapplied
from nnops.graph.registry import PRIMITIVES, label, size_inputs
from nnops.graph.sizes import Dim, Size, counts_rows
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor

_INDEX = Spec((), INT64)


class _Shard(NamedTuple):
    local: Tensor
    axis: int
    length: Tensor  # of the whole axis


def is_batched(tensor: Tensor) -> bool:
    """Whether the first axis of this input is cut into shards."""
    return tensor.shape[:1] == (None,)


def partition(
    program: Program, team: Team, shards: int | None = None, in_order: bool = False
) -> Program:
    """This worker's program. It takes the whole batch, and gives the whole batch's results.

    There is one shard for each worker, unless `shards` says more. With `in_order`, they are summed
    in an order that does not depend on the number of workers.
    """
    if not any(map(is_batched, program.inputs)):
        raise ShapeError(
            "to be cut into shards or split among workers, a function needs an input whose first "
            f"axis is None; got the shapes {[tuple(tensor.shape) for tensor in program.inputs]}"
        )
    rows = Rows(program, [0 if is_batched(x) else None for x in program.inputs])
    shards = shards or team.size
    is_one_each = shards == team.size and not in_order
    # A loop's body would keep a constant for itself, where unrolling cannot replace it.
    index = make_constant(np.array(team.rank, INT64)) if is_one_each else make_placeholder(_INDEX)
    index.symbolic = np.array(Size.unknown(), object)  # so that all shards get one backward graph
    partitioner = _Partitioner(rows, team, shards, index)
    own = partitioner.run()
    return own if is_one_each else unroll(own, index, partitioner.batch, shards, team, in_order)


class _Partitioner:
    def __init__(self, rows: Rows, team: Team, shards: int, index: Tensor) -> None:
        self._rows, self._team, program = rows, team, rows.program
        self._count, self._index = shards, index
        self._wholes = {x: x for x in (*program.inputs, *rows.nodes) if not x.inputs}
        self._shards: dict[Tensor, _Shard] = {}
        self._results: dict[Tensor, Sequence[Tensor | _Shard]] = {}  # of nodes that have several
        self._differentiated = set(behind_losses(program.nodes))
        self._targets = {x for node in program.find("gradients") for x in node.inputs[1:]}
        self._sums = 0  # how many have been made
        self._gathering: set[str] = set()
        self._unsplit: dict[Tensor, str] = {}  # whole nodes that hold rows, and what made them so
        # Shards whose whole is cheaper to make than to gather.
        self._from_sizes: set[Tensor] = set()

        batched = list(filter(is_batched, program.inputs))
        self.batch = size(batched[0], 0)
        self._first, self._last = (self.batch * i // shards for i in (index, index + 1))
        for tensor in batched:
            self._shards[tensor] = _Shard(self._cut(tensor, 0, self.batch), 0, self.batch)

    def run(self) -> Program:
        program = self._rows.program
        for node in program.nodes:
            if node.inputs:
                self._translate(node)
        if self._gathering:
            warnings.warn(
                f"{', '.join(sorted(self._gathering))} may mix the rows of a batch, so every "
                "worker receives all rows there. The result is right, but the step is slower",
                FallbackWarning,
                stacklevel=2,
            )
        marked = program.mapped({y: self._whole(y) for y in program.results})
        return fuse(marked, self._team, self._count)

    def _translate(self, node: Tensor) -> None:
        source, results = node.inputs[0], self._results
        if node.primitive == "item":
            if source in self._unsplit:
                self._unsplit[node] = self._unsplit[source]
            found = [results[source][node.attrs["position"]]]
        elif node.primitive == "size" and (shard := self._shards.get(source)):
            axis = node.attrs["axis"]
            found = [shard.length if axis == shard.axis else apply("size", shard.local, axis=axis)]
        elif node.primitive == "gradients":
            found = self._gradients(*node.inputs)
        elif body := self._rows.bodies.get(node):
            found = self._through_body(node, body) or [*self._on_all_rows(node)]
        elif node in self._rows.cuts:
            found = self._on_own_rows(node, self._rows.cuts[node])
        else:
            found = [*self._on_all_rows(node)]
        if node.parts is not None:
            results[node] = found
        elif isinstance(found[0], _Shard):
            self._shards[node] = found[0]
        else:
            whole = self._wholes[node] = found[0]
            if (axis := self._rows.axis.get(node)) is not None:
                length = cast(size(whole, axis), INT64)
                self._shards[node] = _Shard(self._cut(whole, axis, length), axis, length)

    def _on_all_rows(self, node: Tensor) -> list[Tensor]:
        """`node` as one process computes it, noting costly work that every worker repeats."""
        causes = [label(node) for x in node.inputs if x in self._shards]
        causes += [self._unsplit[x] for x in node.inputs if x in self._unsplit and None in x.shape]
        if causes:
            self._unsplit[node] = causes[0]
            if PRIMITIVES[node.primitive].is_costly and node in self._differentiated:
                self._gathering.add(causes[0])
        whole = reapplied(node, [self._operand(node, x) for x in node.inputs])
        results = items(whole) or [whole]
        call = node.attrs.get("call")
        if call and self._team.may_vary(call, [x.spec for x in node.inputs]):
            return list(map(self._from_first_shard, results))
        return results

    def _on_own_rows(self, node: Tensor, cut: Cut) -> list[Tensor | _Shard]:
        is_free = all(x in self._from_sizes or x not in self._shards for x in node.inputs)
        if (
            is_free
            and node.parts is None
            and node.primitive != "random"
            and node not in self._targets
        ):
            whole = self._wholes[node] = reapplied(node, [self._wholes[x] for x in node.inputs])
            self._from_sizes.add(node)
            if node.primitive == "arange" or None in cut.results:
                return [whole]
        if "shape" in node.attrs:
            return [self._resized(node, cut)]
        pairs = list(zip(node.inputs, cut.inputs, strict=True))
        cut_here = [(x, at) for x, at in pairs if at is not None and self._rows.axis.get(x) == at]
        # An input that has the batch's own size knows best how long the axis is.
        leader, axis = min(cut_here, key=lambda pair: pair[0] in self._unsplit)
        length = self._shards[leader].length
        if self._rows.own_rows.get(node) is node.inputs[-1]:
            source, chosen = self._shards[node.inputs[0]], cast(self._shards[leader].local, INT64)
            # An index in another shard's rows lands out of range, so it is an error, never wrong.
            shifted = apply("where", chosen < 0, chosen, chosen - self._span(source.length)[0])
            inputs = [source.local, shifted]
        else:
            inputs = [self._part(node, x, at, length, leader.sizes[axis]) for x, at in pairs]
        if leader in self._unsplit:
            self._unsplit[node] = self._unsplit[leader]
        local = reapplied(node, inputs)
        return [
            self._sum(result) if at is None else _Shard(result, at, length)
            for result, at in zip(items(local) or [local], cut.results, strict=True)
        ]

    def _through_body(self, node: Tensor, body: Body) -> list[Tensor | _Shard] | None:
        """A loop or a branch on this shard's rows, unless its body needs those of others."""
        cut, fed = self._rows.cuts[node], []
        operands = [
            self._whole(x)
            if at is None
            else self._part(node, x, at, self._size(x, at), x.sizes[at])
            for x, at in zip(body.operands, cut.inputs, strict=False)
        ]
        for inner, x, own, at in zip(body.fed, body.operands, operands, cut.inputs, strict=False):
            dropped = x.ndim - inner.ndim
            fed.append(make_placeholder(Spec(own.sizes[dropped:], own.dtype)))
            if at is None:
                self._wholes[inner] = fed[-1]
            else:
                self._shards[inner] = _Shard(fed[-1], at - dropped, self._size(x, at))

        def own_part(y: Tensor) -> Tensor:
            return self._shards[y].local if y in self._rows.axis else self._whole(y)

        sums_before = self._sums
        with recording() as made:
            for inner in body.nodes:
                if inner.inputs:
                    self._translate(inner)
            sides = [list(map(own_part, side)) for side in body.sides]
        if self._sums > sums_before:
            return None
        programs, captures = closed(fed, sides, made)
        attrs = {**node.attrs, **dict(zip(bodies_of(node), programs, strict=True))}
        results = items(apply(node.primitive, *operands, *captures, **attrs))
        return [
            local if at is None else _Shard(local, at, self._length(y))
            for local, at, y in zip(results, cut.results, body.sides[0], strict=True)
        ]

    def _length(self, y: Tensor) -> Tensor:
        """Of the axis that has the rows of a body's output, for use outside the body."""
        each = self._rows.entries_per_row(y)
        return self.batch if each == 1 else self.batch * each

    def _resized(self, node: Tensor, cut: Cut) -> _Shard:
        """A node with a `shape` attribute, for this shard's rows."""
        source, at, axis = node.inputs[0], cut.inputs[0], cut.results[0]
        assert axis is not None
        sizes = fill_shape(node.attrs["shape"], [self._wholes[x] for x in size_inputs(node)])
        if -1 in node.attrs["shape"]:  # An empty part cannot tell what it stands for.
            have = math.prod(self._size(source, i) for i in range(source.ndim))
            free = have // binary("maximum", -math.prod(sizes), 1)
            sizes[node.attrs["shape"].index(-1)] = free
        length, sizes[axis] = sizes[axis], self._span(sizes[axis])[1]
        if node.primitive == "reshape" and at is not None:
            local = self._part(node, source, at, self._size(source, at), source.sizes[at])
        else:
            local = self._part(node, source, at, length, node.sizes[axis])
        if node.primitive == "random":
            local += self._index * make_constant(np.array([1 << 32, 0], INT64))
        return _Shard(apply_sized(node.primitive, local, sizes, **node.attrs), axis, length)

    def _gradients(self, loss: Tensor, *targets: Tensor) -> list[Tensor | _Shard]:
        # The part of an input is cut from its whole; any other whole is gathered from its parts.
        shards = [self._shards.get(x) if x.inputs else None for x in targets]
        wrt = [s.local if s else self._wholes[x] for s, x in zip(shards, targets, strict=True)]
        found, count = items(apply("gradients", self._whole(loss), *wrt)), self._count
        return [
            shard._replace(local=gradient / count) if shard else self._sum(gradient) / count
            for shard, gradient in zip(shards, found, strict=True)
        ]

    # Going between the whole and this shard's part.

    def _sum(self, part: Tensor) -> Tensor:
        self._sums += 1
        return sum_over_shards(part)

    def _size(self, x: Tensor, axis: int) -> Tensor:
        shard = self._shards.get(x)
        if shard is not None and shard.axis == axis:
            return shard.length
        return apply("size", self._wholes[x] if shard is None else shard.local, axis=axis)

    def _span(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """Where this shard's part of an axis starts, and its size."""
        batch = binary("maximum", self.batch, 1)
        start = length * self._first // batch
        # The maximum changes no size, but gives each the identity that `arange` would.
        return start, binary("maximum", length * self._last // batch - start, 0)

    def _part(self, node: Tensor, x: Tensor, axis: int | None, length: Tensor, like: Dim) -> Tensor:
        """What `node` takes of `x`, if the axis that it cuts has the size `like`."""
        if axis is None:
            return self._operand(node, x)
        shard = self._shards.get(x)
        is_alike = x.sizes[axis] == like or (counts_rows(x.sizes[axis]) and counts_rows(like))
        if shard is not None and shard.axis == axis and is_alike:
            return shard.local
        return self._cut(self._whole(x), axis, length)

    def _cut(self, whole: Tensor, axis: int, length: Tensor) -> Tensor:
        start, count = self._span(length)
        positions, have = apply("arange", count) + start, size(whole, axis)
        if whole.shape[axis] is None:  # It may yet turn out to be 1, and broadcast.
            positions = positions * cast(have > 1, INT64)
        # An axis that is too long must fail, as it does in one process.
        excess = cast(binary("maximum", length, 1) < have, INT64) * have
        return apply("take", whole, positions + excess, axis=axis)

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor not in self._wholes:
            local, axis, length = self._shards[tensor]
            placed = apply("placed", local, self._span(length)[0], length, axis=axis)
            self._wholes[tensor] = self._sum(placed)
        return self._wholes[tensor]

    def _operand(self, node: Tensor, tensor: Tensor) -> Tensor:
        """The whole of `tensor` for `node`, noting a gather that slows training down."""
        if tensor not in self._wholes and node in self._differentiated:
            self._gathering.add(label(node))
        return self._whole(tensor)

    def _from_first_shard(self, value: Tensor) -> Tensor:
        # A constant condition would let the others prune an all-reduce that the first waits in.
        is_first = binary("minimum", self.batch, 0) >= self._index
        zero = make_constant(np.zeros((), value.dtype))
        return self._sum(apply("where", is_first, value, zero))
