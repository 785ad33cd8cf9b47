"""The `rnn` primitive. On a GPU, PyTorch hands cuDNN the flat buffer as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nnops.engines.torch.storage import unflattened
from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.primitives.recurrent import check_lengths, states_and_lengths

# (x, states, batch sizes if x is packed) -> (y, *final states)
Recurrence = Callable[..., Sequence[torch.Tensor]]


def rnn(
    x: torch.Tensor,
    params: torch.Tensor,
    *rest: torch.Tensor,
    mode: str,
    units: int,
    layers: int,
    bidirectional: bool,
) -> Sequence[torch.Tensor]:
    """`rest` is the states, then any lengths, which are on the host."""
    (batch, time, width), directions = x.shape, 1 + bidirectional
    states, given = states_and_lengths(rest, mode)
    for state in states:
        if state.shape != (expected := (layers * directions, batch, units)):
            raise ShapeError(f"rnn: expects states of shape {expected}, got {tuple(state.shape)}")
    lengths = np.full(batch, time) if given is None else given.numpy().astype(np.int64)
    check_lengths(lengths, batch, time)
    if not lengths.any():
        return [x.new_zeros(batch, time, directions * units), *states]

    blocks = geometry.rnn_blocks(len(geometry.GATES[mode]), width, units, layers, directions)
    weights = _weights(params, blocks)
    keeps_tape = torch.is_grad_enabled() and any(t.requires_grad for t in (x, params, *states))
    options = (weights, True, layers, 0.0, keeps_tape, bidirectional)

    def recurrence(x: torch.Tensor, states: Any, batch_sizes: Any = None) -> Any:
        first = [state.contiguous() for state in states]
        hidden = first if mode == "lstm" else first[0]
        if batch_sizes is None:
            return getattr(torch, mode)(x, hidden, *options, True)
        return getattr(torch, mode)(x, batch_sizes, hidden, *options)

    if lengths.min() == time:
        return recurrence(x, states)
    return _ragged(recurrence, x, states, lengths)


def taped_rnn(*inputs: torch.Tensor, needs_dx: bool, **attrs: Any) -> list[Any]:
    """`rnn`'s results, and then the inputs that autograd has followed to them."""
    sources = [x.detach() for x in inputs]
    for x in sources[not needs_dx :]:
        x.requires_grad_(x.is_floating_point())
    with torch.enable_grad():
        return [*rnn(*sources, **attrs), sources]


def rnn_gradient(
    taped: Sequence[Any], *given: torch.Tensor, needs_dx: bool, keeps_tape: bool
) -> list[torch.Tensor]:
    *results, sources = taped
    wanted = sources[not needs_dx : 1 + len(given)]
    # With no step to take, `y` is a constant and the states are the inputs themselves.
    ys, dys = zip(*(p for p in zip(results, given, strict=True) if p[0].requires_grad), strict=True)
    found = torch.autograd.grad(ys, wanted, dys, retain_graph=keeps_tape, allow_unused=True)
    return [torch.zeros_like(x) if dx is None else dx for x, dx in zip(wanted, found, strict=True)]


def checked_lengths(lengths: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`lengths` are on the host. Full ones need no copy from there, so they can be captured."""
    batch, time = x.shape[:2]
    check_lengths(array := lengths.numpy(), batch, time)
    if (array.astype(np.int64) == time).all():
        return x.new_full((batch,), time, dtype=torch.int64)
    return lengths.to(x.device, torch.int64)


def _weights(params: torch.Tensor, blocks: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """`W, R, bW, bR` for each layer and direction, as views of a buffer that starts with them."""
    if params.storage_offset() or not params.is_contiguous():
        params = params.clone(memory_format=torch.contiguous_format)
    views, half = unflattened(params, blocks), len(blocks) // 2
    return [views[slot + i] for slot in range(0, half, 2) for i in (0, 1, half, half + 1)]


def _ragged(
    recurrence: Recurrence, x: torch.Tensor, states: Sequence[torch.Tensor], lengths: np.ndarray
) -> list[torch.Tensor]:
    """Run the real steps alone, longest row first. Padding and empty rows are never read."""
    batch, time, _ = x.shape
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    steps, ranks = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order])
    indices = torch.from_numpy(np.concatenate([order, order[ranks] * time + steps]))
    rows, cells = indices.to(x.device).tensor_split([len(order)])
    packed, *finals = recurrence(
        x.flatten(0, 1).index_select(0, cells),
        [state.index_select(1, rows) for state in states],
        torch.from_numpy(np.bincount(steps)),
    )
    y = packed.new_zeros(batch * time, packed.shape[1]).index_copy_(0, cells, packed)
    kept = [state.index_copy(1, rows, final) for state, final in zip(states, finals, strict=True)]
    return [y.unflatten(0, (batch, time)), *kept]
