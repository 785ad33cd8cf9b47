"""Rewriting the graph of a whole sequence into one that takes it a chunk at a time.

A graph can be streamed if what it gives for the start of a sequence is the start of what it gives
for all of it. Each tensor with a time axis then becomes the steps that one more chunk decides.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnops.graph.passes.lowering import live_nodes
from nnops.graph.passes.streaming.flows import Flow, NotCausal, State
from nnops.graph.passes.streaming.rewriter import Rewriter
from nnops.graph.passes.streaming.rules import rewrite_node
from nnops.graph.tensor import Tensor

__all__ = ["NotCausal", "State", "Step", "as_step"]


class Step(NamedTuple):
    """`outputs` and each state's new value, from the placeholders `chunks` and the old values."""

    chunks: list[Tensor]
    outputs: list[Tensor]
    states: list[State]


def as_step(inputs: Sequence[Tensor], outputs: Sequence[Tensor], axis: int) -> Step:
    """The step for `outputs` outside training. The `inputs` share an unknown length on `axis`."""
    rewriter = Rewriter(inputs, axis)
    for node in live_nodes(outputs, inputs, training=False):
        if node.inputs:
            rewriter.node = node
            rewriter.record(node, rewrite_node(rewriter, node))
    results = []
    for y in outputs:
        rewriter.node = y
        is_flow = isinstance(rewriter.values.get(y), Flow)
        results.append(rewriter.unmerged(y).chunk if is_flow else rewriter.tensor(y))
    return Step(rewriter.chunks, results, rewriter.states)
