"""From the user's graph to the pure program that an engine runs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnops.errors import ArgumentError
from nnops.graph.build import apply, is_placeholder, make_constant, make_placeholder
from nnops.graph.program import Program, Update, reapplied, rewrite
from nnops.graph.spec import INT64
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import post_order
from nnops.graph.variable import Variable
from nnops.roles import BatchNormStatistic, has_roles


def live_nodes(roots: Sequence[Tensor], fed: Sequence[Tensor], training: bool) -> list[Tensor]:
    """The nodes that one mode needs, stopping at the tensors that are fed."""
    cut = set(fed)

    def needs(node: Tensor) -> Sequence[Tensor]:
        if node in cut:
            return ()
        if is_placeholder(node):
            raise ArgumentError(
                f"{node!r} is needed but not fed; add it to the inputs or to feed_dict"
            )
        is_choice = node.primitive == "by_mode"
        return [node.inputs[handed_on(node, training) or 0]] if is_choice else node.inputs

    return post_order(roots, needs)


def handed_on(node: Tensor, training: bool) -> int | None:
    """Which input is the value of a node that computes nothing."""
    if node.primitive == "by_mode":
        return 0 if training and not _moves_frozen_statistic(node.inputs[0]) else 1
    return 0 if node.primitive in ("identity", "update") else None


def _moves_frozen_statistic(branch: Tensor) -> bool:
    """So that freezing a batch normalisation also holds for graphs that were built before."""
    target = branch.inputs[1] if branch.primitive == "update" else None
    is_frozen = isinstance(target, Variable) and not target.trainable
    return is_frozen and has_roles(target, BatchNormStatistic)


def lower(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    updates: Sequence[Update] = (),
    *,
    training: bool,
) -> Program:
    """Resolve the mode, and turn state changes and random draws into explicit updates.

    Where several nodes update one variable the last wins, and `updates` wins over them all.
    """
    order = live_nodes([*outputs, *(new for _, new in updates)], inputs, training)
    # A gradient is taken for one particular node, so such a node must stay distinct.
    targets = {wrt for node in order if node.primitive == "gradients" for wrt in node.inputs[1:]}
    assigned: dict[Tensor, Tensor] = {}
    draws: Counter[Tensor] = Counter()

    def lowered(node: Tensor, operands: list[Tensor]) -> Tensor:
        if node.primitive == "update":
            assigned[node.inputs[1]] = operands[2]
        elif node.primitive == "random" and isinstance(stream := operands[0], Variable):
            operands[0] = _advanced(stream, draws[stream])
            draws[stream] += 1
        source = handed_on(node, training)
        value = reapplied(node, operands) if source is None else operands[source]
        return apply("identity", value) if operands and node in targets else value

    new = rewrite(order, lowered, {x: make_placeholder(x.spec, x.name) for x in inputs})
    assigned.update({stream: _advanced(stream, count) for stream, count in draws.items()})
    assigned.update({variable: new[value] for variable, value in updates})
    return Program.of(
        [new[tensor] for tensor in inputs],
        [new[tensor] for tensor in outputs],
        [(key, value) for key, value in assigned.items() if isinstance(key, Variable)],
    )


def _advanced(stream: Tensor, steps: int) -> Tensor:
    return apply("add", stream, make_constant(np.array([0, steps], INT64))) if steps else stream
