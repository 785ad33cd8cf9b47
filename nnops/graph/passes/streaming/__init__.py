"""Rewriting the graph of a whole sequence into one that takes it a chunk at a time.

A graph can be streamed if what it gives for the start of a sequence is the start of what it gives
for all of it. Each tensor with a time axis then becomes the steps that one more chunk decides.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnops.graph.passes.lowering import lower
from nnops.graph.passes.streaming.flows import NotCausal, State
from nnops.graph.passes.streaming.rewriter import Rewriter
from nnops.graph.passes.streaming.rules import rewrite_node
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order
from nnops.roles import CarriedState, RandomState, has_roles

__all__ = ["NotCausal", "State", "Step", "as_step"]


class Step(NamedTuple):
    """`outputs` and each state's new value, from the placeholders `chunks` and the old values."""

    chunks: list[Tensor]
    outputs: list[Tensor]
    states: list[State]


def as_step(inputs: Sequence[Tensor], outputs: Sequence[Tensor], axis: int) -> Step:
    """The step for `outputs` outside training. The `inputs` share an unknown length on `axis`."""
    program = lower(inputs, outputs, training=False)
    for variable, _ in program.updates:
        if has_roles(variable, RandomState):
            raise NotCausal("draws random numbers, which would differ with the chunks")
        if not has_roles(variable, CarriedState):
            raise NotCausal(f"assigns to {variable!r} at each call")
    r = Rewriter(program.inputs, axis)
    for node in topological_order(program.outputs):
        if node.inputs:
            r.record(node, rewrite_node(r, node))
    if any(r.is_flow(y) and r.flow(y).outer != 1 for y in program.outputs):
        raise NotCausal("gives an axis that runs through time more than once")
    results = [r.flow(y).chunk if r.is_flow(y) else r.tensor(y) for y in program.outputs]
    return Step(r.chunks, results, r.states)
