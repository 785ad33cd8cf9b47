"""Loops and branches, on the host. A scan's length is a shape, so it can be captured."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from nnops.engines.torch.storage import torch_dtype
from nnops.errors import ShapeError
from nnops.graph.primitives import control
from nnops.graph.primitives.loops import Source, split_inputs, step_count

Body = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def scan(
    *inputs: torch.Tensor,
    body: Body,
    carries: int,
    sequences: int,
    reverse: bool,
    sizes: list[list[Source]],
    dtypes: list[np.dtype],
) -> list[torch.Tensor]:
    state, stepped, captures = split_inputs(inputs, carries, sequences)
    if not step_count([len(x) for x in stepped]):
        if any(None in result for result in sizes):  # Only a step on zeros shows their shapes.
            found = body([*state, *(x.new_zeros(x.shape[1:]) for x in stepped), *captures])
            return [*state, *(y.new_empty((0, *y.shape)) for y in found[carries:])]
        empty = list(state)
        for result, dtype in zip(sizes, dtypes, strict=True):
            shape = [inputs[n[0]].shape[n[1]] if isinstance(n, tuple) else n or 0 for n in result]
            empty.append(stepped[0].new_empty(shape, dtype=torch_dtype(dtype)))
        return empty
    way = -1 if reverse else 1
    results: list[list[torch.Tensor]] = []
    for step in list(zip(*map(torch.unbind, stepped), strict=True))[::way]:
        found = body([*state, *step, *captures])
        state = _like("carry", found[:carries], state)
        results.append(_like("result", found[carries:], results[0] if results else found[carries:]))
    return [*state, *map(torch.stack, zip(*results[::way], strict=True))]


def while_loop(*inputs: torch.Tensor, body: Body, carries: int) -> list[torch.Tensor]:
    state, captures = list(inputs[:carries]), inputs[carries:]
    while state[0]:
        state = _like("carry", body([*state, *captures]), state)
    return state


def cond(condition: torch.Tensor, *captures: torch.Tensor, **sides: Body) -> list[torch.Tensor]:
    return sides["if_true" if condition else "if_false"](list(captures))


def _like(what: str, new: list[torch.Tensor], old: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    for a, b in zip(new, old, strict=True):
        if a.shape != b.shape:
            raise ShapeError(
                f"a loop's {what} has shape {tuple(a.shape)}, and needs {tuple(b.shape)}"
            )
    return new


def debug_print(x: torch.Tensor, *, text: str) -> torch.Tensor:
    control.debug_print(x.cpu().numpy(), text=text)
    return x


CONTROL: dict[str, Callable[..., list[torch.Tensor]]] = {
    "scan": scan,
    "while": while_loop,
    "cond": cond,
}
