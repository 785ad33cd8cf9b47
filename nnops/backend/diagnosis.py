"""After a failed step, finding what caused it, so that every engine gives one error."""

from collections.abc import Sequence

import numpy as np

from nnops.errors import EngineError, ShapeError
from nnops.graph import Spec, Tensor, Variable, make_placeholder, rewrite
from nnops.graph.passes.lowering import handed_on
from nnops.graph.primitives.regions import split_region
from nnops.graph.program import reapplied
from nnops.graph.traversal import post_order

_REPORTED_AS = {"checked_lengths": "rnn"}


def explain(
    error: Exception, order: list[Tensor], fed: dict[Tensor, np.ndarray], training: bool
) -> None:
    """Redo the shape rules with the real sizes, and raise the error of the first that fails.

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
            place = _place(order[order.index(node) :])
            named = type(found)(f"{place}: {found}" if place else str(found))
            if node in sure:
                raise named from None
            suspects.append(named)
            return node

    sure, suspects = _sure_to_run(order), list[ShapeError]()
    rewrite(order, sized, {x: make_placeholder(Spec(a.shape, a.dtype)) for x, a in fed.items()})
    if isinstance(error, ShapeError) and error.primitive:
        places = [
            _place(order[position:])
            for position, node in enumerate(order)
            if _REPORTED_AS.get(node.primitive, node.primitive) == error.primitive
            and (
                error.size is None or node.inputs[0].shape[node.attrs["axis"]] in (None, error.size)
            )
        ]
        if places and all(places):
            error.blame(" or ".join(dict.fromkeys(places)))
    elif suspects and isinstance(error, ShapeError | EngineError):
        raise suspects[0] from None


def _sure_to_run(order: Sequence[Tensor]) -> set[Tensor]:
    """The other nodes lie in branches, which may be there to keep just such sizes from them."""

    def needs(node: Tensor) -> Sequence[Tensor]:
        if node.primitive != "branch":
            return [x for x in node.inputs if x in live]
        region = split_region("branch", node.inputs, **node.attrs)
        return [x for x in (*region.operands, *region.outside) if x in live]

    live, read = set(order), {x for node in order for x in node.inputs}
    return set(post_order([node for node in order if node not in read], needs))


def _place(nodes: Sequence[Tensor]) -> str:
    """The op that made `nodes[0]`: the first whose result depends on it and whose inputs do not."""
    affected = {nodes[0]}
    for node in nodes[1:]:
        if not affected.isdisjoint(node.inputs):
            if node.origin is not None and affected.isdisjoint(node.origin.inputs):
                return node.origin.place
            affected.add(node)
    return ""
