"""Gathering elementwise nodes, and reductions along the last axis, into chains.

A chain is one kernel call. A node joins the chains of its inputs while those are open, which they
are until something outside them reads one of their values. So no chain can depend on itself.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnops import kernels
from nnops.engines.exact.planner.calls import Buffer, Call, View
from nnops.graph import Tensor
from nnops.graph.sizes import Dim
from nnops.graph.traversal import post_order

Sizes = tuple[Dim, ...]

_MOST_NODES, _MOST_INPUTS = 48, 30  # within the C code's limits, whatever the mix of links
_MOST_RECOMPUTED = 8
ROW_SUMS, SOFTMAXES = ("sum", "blocked_sum"), ("softmax", "log_softmax")
# The multiply-adds that take as long as one element. Any other operation is cheap.
_COSTS = {
    **dict.fromkeys(("exp", "tanh", "sigmoid", "sqrt", *ROW_SUMS), 16),
    **dict.fromkeys(("log", "log1p", "expm1", "erf", *SOFTMAXES), 64),
    **dict.fromkeys(("sin", "cos", "power", "floor_divide", "mod"), 256),
}
_LANEWISE = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "maximum"),
    *("minimum", "negative", "abs", "sign", "relu", "sqrt", "floor", "round", "exp", "expm1"),
    *("log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "less", "less_equal", "equal"),
    *("and", "or", "not", "where", "cast"),
}
_KINDS = {"f": "float", "b": "bool", "i": "int", "u": "int"}


def is_fusible(node: Tensor) -> bool:
    if node.primitive in ROW_SUMS:
        x = node.inputs[0]
        return x.dtype.kind == "f" and x.ndim > 1 and node.attrs["axes"] == (x.ndim - 1,)
    return node.primitive in _LANEWISE or node.primitive in SOFTMAXES


@dataclass(eq=False)
class Chain:
    domain: Sizes
    per_row: dict[Tensor, bool] = field(default_factory=dict)  # its nodes
    call: Call | None = None  # once it is closed
    outputs: dict[Tensor, View] = field(default_factory=dict)
    inputs: MutableMapping[Tensor, View] = field(default_factory=dict)

    @property
    def keeps_rows(self) -> bool:
        return any(per_row or x.primitive in SOFTMAXES for x, per_row in self.per_row.items())


class Fuser:
    """`view` gives any node's value in memory, and `new_call` starts a call."""

    def __init__(self, view: Callable[[Tensor], View], new_call: Callable[[], Call]) -> None:
        self._view, self._new_call = view, new_call
        self.chain_of: dict[Tensor, Chain] = {}

    def add(self, node: Tensor) -> None:
        domain, per_row = self._domain(node)
        own = Chain(domain)
        apart = [x for x in node.inputs if not self._joins(x, domain)]
        for x in apart:
            again = self._recomputed(x) if x.sizes == domain else []
            own.per_row.update(dict.fromkeys(again, False))
        own.per_row[node] = per_row
        joined = [x for x in node.inputs if x not in apart]
        self._read_inputs(own, skipped=joined)  # which may close what was to be joined
        chains = list(dict.fromkeys(self.chain_of[x] for x in joined if self._joins(x, domain)))
        if (
            sum(len(chain.per_row) for chain in [own, *chains]) > _MOST_NODES
            or sum(len(chain.inputs) for chain in [own, *chains]) + len(joined) > _MOST_INPUTS
        ):
            chains = []
        for chain in chains:
            own.per_row.update(chain.per_row)
            own.inputs.update(chain.inputs)
            self.chain_of.update({x: own for x in chain.per_row if self.chain_of[x] is chain})
        self._read_inputs(own, skipped=())
        self.chain_of[node] = own

    def spreads_a_row_value(self, node: Tensor) -> bool:
        """Whether a `broadcast_to` only hands a chain's value for each row back to it."""
        return self._joins(node.inputs[0], node.sizes)

    def stored(self, node: Tensor) -> View:
        chain = self.chain_of[node]
        chain.call = chain.call or self._new_call()
        if node not in chain.outputs:
            chain.outputs[node] = chain.call.new(node.sizes, node.dtype)
        return chain.outputs[node]

    def _read_inputs(self, chain: Chain, skipped: Sequence[Tensor]) -> None:
        for x in dict.fromkeys(x for node in chain.per_row for x in node.inputs):
            if x not in chain.per_row and x not in chain.inputs and x not in skipped:
                chain.inputs[x] = self._view(x)

    def _domain(self, node: Tensor) -> tuple[Sizes, bool]:
        if node.primitive in ROW_SUMS:
            return node.inputs[0].sizes, True
        for x in node.inputs if node.primitive not in SOFTMAXES else ():
            chain = self.chain_of.get(x)
            is_per_row = chain and chain.per_row[x] and x.sizes == node.sizes
            if chain and is_per_row and self._joins(x, chain.domain) and chain.domain[-1] != 1:
                return chain.domain, True
        return node.sizes, False

    def _joins(self, x: Tensor, domain: Sizes) -> bool:
        chain = self.chain_of.get(x)
        if chain is None or chain.call:
            return False
        return chain.domain == domain and x.ndim == len(domain)

    def _recomputed(self, x: Tensor) -> list[Tensor]:
        """The nodes that give `x` again from one full tensor, if that beats keeping it."""
        nodes: list[Tensor] = []
        sources: set[Tensor] = set()

        def inputs(node: Tensor) -> Sequence[Tensor]:
            chain = self.chain_of.get(node)
            if node.sizes != x.sizes or len(nodes) > _MOST_RECOMPUTED:
                return ()
            is_free = chain and chain.call and not chain.per_row[node] and node not in chain.outputs
            if not is_free or node.primitive in _COSTS:
                sources.add(node)
                return ()
            nodes.append(node)
            return node.inputs

        post_order([x], inputs)
        return nodes if len(nodes) <= _MOST_RECOMPUTED and len(sources) <= 1 else []


class _Link(NamedTuple):
    operation: str
    dtype: np.dtype
    per_row: bool
    operands: Sequence[int]
    output: int = -1


def emit(
    chain: Chain,
    broadcast: Callable[[View, Sizes], View],
    in_place: Mapping[Tensor, View] | None = None,
) -> int:
    """Write the chain's instruction into its call, and return the scratch slots that it needs.

    Outputs that go `in_place` are written last, since the chain may still read what was there.
    """
    assert chain.call
    links: list[_Link] = []
    inputs: list[View] = []
    found: dict[tuple[Tensor, bool], int] = {}

    def link(operation: str, node: Tensor, per_row: bool, *operands: int, output: int = -1) -> int:
        links.append(_Link(operation, node.dtype, per_row, operands, output))
        return len(links) - 1

    def value(x: Tensor, per_row: bool) -> int:
        if (x, per_row) not in found and x in chain.per_row:
            found[x, per_row] = link("expand", x, False, found[x, True])
        elif (x, per_row) not in found:
            inputs.append(
                broadcast(chain.inputs[x], (*chain.domain[:-1], 1) if per_row else chain.domain)
            )
            found[x, per_row] = link("load", x, per_row, len(inputs) - 1)
        return found[x, per_row]

    for node in post_order(chain.outputs, lambda x: x.inputs if x in chain.per_row else ()):
        if (per_row := chain.per_row.get(node)) is None:
            continue
        if node.primitive == "broadcast_to":
            found[node, False] = value(node.inputs[0], False)
        else:
            operands = [value(x, per_row and node.primitive not in ROW_SUMS) for x in node.inputs]
            found[node, per_row] = link(_operation(node), node, per_row, *operands)
    for output, node in enumerate(chain.outputs):
        at = found[node, per_row := chain.per_row[node]]
        is_direct = node.dtype in ("float32", "int64") and node.primitive != "broadcast_to"
        if is_direct and not in_place:
            links[at] = links[at]._replace(output=output)
        else:
            last = "canonical" if in_place and node.dtype.kind == "f" else "store"
            link(last, node, per_row, at, output=output)

    table, slots = _with_slots(links)
    cost = sum(_COSTS.get(x.operation.removeprefix("int_"), 4) for x in links if not x.per_row)
    outputs = [ChainMap(dict(in_place or {}), chain.outputs)[node] for node in chain.outputs]
    chain.call.overwrites = _overwritable(links, inputs, outputs)
    chain.call.instructions.clear()
    chain.call.add(
        "fused",
        *(View.of(table), len(links), slots, cost, chain.keeps_rows, len(inputs), len(outputs)),
        *(*inputs, *outputs, len(chain.domain), *chain.domain),
        *(stride for view in inputs for stride in view.strides),
    )
    return slots


def _overwritable(
    links: Sequence[_Link], inputs: Sequence[View], outputs: Sequence[View]
) -> dict[Buffer, list[Buffer]]:
    """For each output, the inputs of its layout whose elements have all been read by then."""
    sources = {at: inputs[x.operands[0]] for at, x in enumerate(links) if x.operation == "load"}
    read_until: dict[Buffer, int] = {}
    for at, link in enumerate(links):
        for x in link.operands if at not in sources else ():
            if x in sources:  # log_softmax reads its input again after it has started to write
                read_until[sources[x].buffer] = at + (link.operation == "log_softmax")
    found = {}
    for at, link in enumerate(links):
        if link.output >= 0 and not link.per_row:
            y = outputs[link.output]
            found[y.buffer] = [
                buffer
                for buffer, last in read_until.items()
                if last <= at
                and buffer.nbytes == y.buffer.nbytes
                and all(x == replace(y, buffer=buffer) for x in inputs if x.buffer is buffer)
            ]
    return found


def _operation(node: Tensor) -> str:
    kind = _KINDS[node.inputs[-1].dtype.kind]
    if node.primitive == "cast":
        return f"{kind}_to_{_KINDS[node.dtype.kind]}"
    own = f"{kind}_{node.primitive}"
    return own if own in kernels.native.OPERATIONS else node.primitive


def _with_slots(links: Sequence[_Link]) -> tuple[np.ndarray, int]:
    """The links as the C code reads them. A slot is reused once its value has been read."""
    computed = [(at, link) for at, link in enumerate(links) if link.operation != "load"]
    last_read = {x: at for at, link in computed for x in link.operands}
    rows, slots, count = [], {}, 0
    free: list[int] = []
    for at, link in enumerate(links):
        is_load = link.operation == "load"
        if link.output < 0:
            slots[at] = count if is_load or not free else free.pop()
            count = max(count, slots[at] + 1)
        for x in () if is_load else set(link.operands):
            if last_read[x] == at and x in slots and links[x].operation != "load":
                free.append(slots[x])
        dtype = kernels.native.TYPES["boolean" if link.dtype.kind == "b" else link.dtype.name]
        head = [kernels.native.OPERATIONS[link.operation], dtype, link.per_row, slots.get(at, 0)]
        rows.append([*head, link.output, *link.operands, -1, -1][:8])
    return np.array(rows, np.int32), count
