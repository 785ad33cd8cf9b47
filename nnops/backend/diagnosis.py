"""After a failed step, finding what caused it, so that every engine gives one error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.errors import EngineError, ShapeError
from nnops.graph import Spec, Tensor, Variable, make_placeholder, rewrite
from nnops.graph.passes.lowering import handed_on
from nnops.graph.primitives.regions import split_region
from nnops.graph.program import reapplied
from nnops.graph.traversal import post_order, topological_order

_REPORTED_AS = {"checked_lengths": "rnn"}


def explain(
    error: Exception, order: list[Tensor], fed: dict[Tensor, np.ndarray], training: bool
) -> None:
    """Redo the shape rules with the real sizes, and raise the error of the first that fails.

    The op that made that node is called again with those sizes, so that its own check can speak.
    If none does and `error` is about indices or lengths, it names the ops that can have met them.
    """

    def sized(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if isinstance(node, Variable) and None in node.shape:
            return make_placeholder(Spec(node.read().shape, node.dtype))
        if (source := handed_on(node, training)) is not None:
            return inputs[source]
        try:
            return node if node.primitive == "opaque" else reapplied(node, inputs)
        except ShapeError as found:
            failures[node] = found
            return node

    def named(node: Tensor) -> ShapeError:
        found = failures[node]
        if (origin := _origin(order[order.index(node) :])) is None:
            return found
        # An op's inputs need not all be in `order`, which lacks what the step does not compute.
        inputs = rewrite(topological_order(origin.inputs, new), sized, new)
        objection = origin.objection([inputs[x] for x in origin.inputs], training)
        return objection or type(found)(f"{origin.place}: {found}")

    failures: dict[Tensor, ShapeError] = {}
    given = {x: make_placeholder(Spec(a.shape, a.dtype)) for x, a in fed.items()}
    new, sure = rewrite(order, sized, given), _sure_to_run(order)
    if certain := [node for node in failures if node in sure]:
        raise named(certain[0]) from None
    if isinstance(error, ShapeError) and error.primitive:
        origins = [
            _origin(order[position:])
            for position, node in enumerate(order)
            if _REPORTED_AS.get(node.primitive, node.primitive) == error.primitive
            and (
                error.size is None or node.inputs[0].shape[node.attrs["axis"]] in (None, error.size)
            )
        ]
        if origins and all(origins):
            error.blame(" or ".join(dict.fromkeys(origin.place for origin in origins)))
    elif failures and isinstance(error, ShapeError | EngineError):
        raise named(next(iter(failures))) from None


def _sure_to_run(order: Sequence[Tensor]) -> set[Tensor]:
    """The other nodes lie in branches, which may be there to keep just such sizes from them."""

    def needs(node: Tensor) -> Sequence[Tensor]:
        if node.primitive != "branch":
            return [x for x in node.inputs if x in live]
        region = split_region("branch", node.inputs, **node.attrs)
        return [x for x in (*region.operands, *region.outside) if x in live]

    live, read = set(order), {x for node in order for x in node.inputs}
    return set(post_order([node for node in order if node not in read], needs))


def _origin(nodes: Sequence[Tensor]) -> Any:
    """The call that made `nodes[0]`: the first whose result, but no input, depends on it."""
    affected = {nodes[0]}
    for node in nodes[1:]:
        if not affected.isdisjoint(node.inputs):
            if node.origin is not None and affected.isdisjoint(node.origin.inputs):
                return node.origin
            affected.add(node)
    return None
