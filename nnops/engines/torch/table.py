"""Each primitive in PyTorch. A row takes the inputs' values, then the attributes.

Sizes and lengths arrive as CPU tensors, so no row waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from nnops.engines.torch import random, rnn, windows
from nnops.engines.torch.storage import torch_dtype
from nnops.errors import OutOfRangeError, ShapeError
from nnops.graph import fill_shape
from nnops.graph.primitives.indexing import as_index
from nnops.graph.primitives.recurrent import carry

Row = Callable[..., Any]


def _shape(shape: Sequence[int | None], dims: Sequence[torch.Tensor], least: int = 0) -> list[int]:
    sizes = fill_shape(shape, [int(dim) for dim in dims])
    if min(sizes, default=0) < least:  # PyTorch would read -1 as "whatever fits"
        raise ShapeError(f"a size cannot be negative, got shape {tuple(sizes)}")
    return sizes


def _extremum(plain: Row, wins: Row) -> Row:
    """At a tie the first operand gets the whole gradient, as on TensorFlow."""

    def row(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            return torch.where(wins(a, b) | a.isnan(), a, b)
        return plain(a, b)

    return row


def _cumsum(x: torch.Tensor, *, axis: int, reverse: bool = False) -> torch.Tensor:
    if reverse:
        return _cumsum(x.flip(axis), axis=axis).flip(axis)
    if x.is_cuda and x.numel() == x.shape[axis]:
        # CUDA scans a lone vector in an order that varies from run to run, but not a pair.
        return x.expand(2, *x.shape).cumsum(axis + 1, dtype=x.dtype)[0]
    return x.cumsum(axis, dtype=x.dtype)


def _index(x: torch.Tensor, *, entries: Sequence[Any]) -> torch.Tensor:
    """PyTorch has no negative steps, so such a slice is taken forwards and then flipped."""
    sizes = iter(x.shape)
    index, backwards = [], []
    axis = 0
    for entry in as_index(entries):
        size = 1 if entry is None else next(sizes)
        if isinstance(entry, slice):
            chosen = range(size)[entry]
            if chosen.step < 0:
                chosen = chosen[::-1]
                backwards.append(axis)
            entry = slice(chosen[0], chosen[-1] + 1, min(chosen.step, size)) if chosen else slice(0)
        index.append(entry)
        axis += not isinstance(entry, int)
    return x[tuple(index)].flip(backwards) if backwards else x[tuple(index)]


def _take(x: torch.Tensor, indices: torch.Tensor, *, axis: int) -> torch.Tensor:
    """A bad index would kill the CUDA context, so it is clamped here and reported later."""
    if indices.numel() and not x.shape[axis]:
        reason = "every index is out of range for an axis of size 0"
        raise OutOfRangeError(reason, primitive="take", size=0)
    safe = indices.reshape(-1).long().clamp(0, x.shape[axis] - 1)
    # Each device gets the form whose gradient it sums in a fixed order.
    taken = x[(slice(None),) * axis + (safe,)] if x.is_cuda else x.index_select(axis, safe)
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _random(
    key: torch.Tensor, *dims: torch.Tensor, shape: Any, distribution: str, dtype: str
) -> torch.Tensor:
    draw = random.uniform if distribution == "uniform" else random.normal
    return draw(key, _shape(shape, dims), torch_dtype(dtype))


def _gradients(loss: torch.Tensor, *wrt: torch.Tensor, keep_tape: bool) -> Sequence[torch.Tensor]:
    nested = torch.is_grad_enabled()
    found = [None] * len(wrt)
    if wrt and loss.requires_grad:
        found = torch.autograd.grad(
            loss, wrt, retain_graph=keep_tape, create_graph=nested, allow_unused=True
        )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]


_FLOAT_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos")
_SAME_NAME = (*_FLOAT_FUNCTIONS, "floor", "round", "negative", "abs", "relu", "where")

ELEMENTWISE: dict[str, Row] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign()),
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "mod": torch.remainder,
    "maximum": _extremum(torch.maximum, torch.ge),
    "minimum": _extremum(torch.minimum, torch.le),
    "power": torch.pow,
    "less": torch.lt,
    "less_equal": torch.le,
    "equal": torch.eq,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "cast": lambda x, *, dtype: x.to(torch_dtype(dtype)),
}

TABLE: dict[str, Row] = {
    **ELEMENTWISE,
    "identity": lambda x: x,
    "stop_gradient": torch.detach,
    "sum": lambda x, *, axes, keepdims: x.sum(axes, keepdims, dtype=x.dtype),
    "max": lambda x, *, axes, keepdims: x.amax(axes, keepdims),
    "min": lambda x, *, axes, keepdims: x.amin(axes, keepdims),
    "argmax": lambda x, *, axis: x.argmax(axis),
    "cumsum": _cumsum,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "size": lambda x, *, axis: torch.tensor(x.shape[axis], device="cpu"),
    "arange": lambda count, *, device: torch.arange(max(int(count), 0), device=device),
    "reshape": lambda x, *dims, shape: x.reshape(_shape(shape, dims, least=-1)),
    "broadcast_to": lambda x, *dims, shape: x.expand(_shape(shape, dims)),
    "transpose": lambda x, *, axes: x.permute(axes),
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
    "index": _index,
    "take": _take,
    "pad": lambda x, *, widths: functional.pad(x, [n for pair in widths[::-1] for n in pair]),
    "matmul": torch.matmul,
    "conv": windows.conv,
    "conv_transpose": windows.conv_transpose,
    "pool": windows.pool,
    "rnn": rnn.rnn,
    "carry": carry,
    "random": _random,
    "gradients": _gradients,
    "item": lambda results, *, position: results[position],
}
