"""`scan`, as a loop on the host. Its length is a shape, so it can be captured."""

from collections.abc import Callable

import torch

from nnops.graph.primitives.loops import split_inputs, step_count

Body = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def scan(
    *inputs: torch.Tensor, body: Body, carries: int, sequences: int, reverse: bool
) -> list[torch.Tensor]:
    state, stepped, captures = split_inputs(inputs, carries, sequences)
    if not step_count([len(x) for x in stepped]):  # A step on zeros shows the results' shapes.
        found = body([*state, *(x.new_zeros(x.shape[1:]) for x in stepped), *captures])
        return [*state, *(y.new_empty((0, *y.shape)) for y in found[carries:])]
    way, results = -1 if reverse else 1, []
    for step in list(zip(*map(torch.unbind, stepped), strict=True))[::way]:
        found = body([*state, *step, *captures])
        state = found[:carries]
        results.append(found[carries:])
    return [*state, *map(torch.stack, zip(*results[::way], strict=True))]
