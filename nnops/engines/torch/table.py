"""Each primitive in PyTorch. A row takes the inputs' values, then the attributes.

Sizes and lengths arrive as CPU tensors, so no row waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from nnops.engines.torch import random, rnn, windows
from nnops.engines.torch.loop import CONTROL, debug_print
from nnops.engines.torch.storage import torch_dtype
from nnops.errors import OutOfRangeError, ShapeError
from nnops.graph import fill_shape
from nnops.graph.primitives.indexing import Entries, as_index
from nnops.graph.primitives.recurrent import carry
from nnops.graph.primitives.sorting import check_count

Row = Callable[..., Any]
aten = torch.ops.aten


def _shape(shape: Sequence[int | None], dims: Sequence[torch.Tensor], least: int = 0) -> list[int]:
    sizes = fill_shape(shape, [int(dim) for dim in dims])
    if min(sizes, default=0) < least:  # PyTorch would read -1 as "whatever fits"
        raise ShapeError(f"a size cannot be negative, got shape {tuple(sizes)}")
    return sizes


def _cumsum(x: torch.Tensor, *, axis: int, reverse: bool = False) -> torch.Tensor:
    if reverse:
        return _cumsum(x.flip(axis), axis=axis).flip(axis)
    if x.is_cuda and x.numel() == x.shape[axis]:
        # CUDA scans a lone vector in an order that varies from run to run, but not a pair.
        return x.expand(2, *x.shape).cumsum(axis + 1, dtype=x.dtype)[0]
    return x.cumsum(axis, dtype=x.dtype)


def _argsort(x: torch.Tensor, *, descending: bool, count: int | None) -> torch.Tensor:
    check_count(count, x.shape[-1])
    return x.argsort(dim=-1, descending=descending, stable=True)[..., :count]


def _checked(x: torch.Tensor, holds: torch.Tensor, *, message: str) -> torch.Tensor:
    if not holds.all():
        raise ShapeError(message)
    return x


def _forwards(shape: Sequence[int], entries: Entries) -> tuple[tuple[Any, ...], list[int]]:
    """PyTorch has no negative steps, so this gives an index without, and the axes to flip."""
    sizes = iter(shape)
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
    return tuple(index), backwards


def _index(x: torch.Tensor, *, entries: Entries) -> torch.Tensor:
    index, backwards = _forwards(x.shape, entries)
    return x[index].flip(backwards) if backwards else x[index]


def _index_gradient(
    dy: torch.Tensor, *dims: torch.Tensor, shape: Any, entries: Entries
) -> torch.Tensor:
    dx = dy.new_zeros(_shape(shape, dims))
    index, backwards = _forwards(dx.shape, entries)
    dx[index].copy_(dy.flip(backwards) if backwards else dy)
    return dx


def _clamped(indices: torch.Tensor, size: int) -> torch.Tensor:
    """A bad index would kill the CUDA context, so it is clamped here and reported later."""
    if indices.numel() and not size:
        reason = "every index is out of range for an axis of size 0"
        raise OutOfRangeError(reason, primitive="take", size=0)
    return indices.reshape(-1).long().clamp(0, size - 1)


def _take(x: torch.Tensor, indices: torch.Tensor, *, axis: int) -> torch.Tensor:
    taken = x.index_select(axis, _clamped(indices, x.shape[axis]))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _scatter_add(
    x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, *, axis: int
) -> torch.Tensor:
    """Each device gets the form that it sums in a fixed order."""
    total, at = x.clone(memory_format=torch.contiguous_format), _clamped(indices, x.shape[axis])
    updates = updates.reshape((*x.shape[:axis], len(at), *x.shape[axis + 1 :]))
    if x.is_cpu:
        return total.index_add_(axis, at, updates)
    # With `unsafe` it does not check the indices, for which it would wait for the device.
    return aten._index_put_impl_(total, [*[None] * axis, at], updates, accumulate=True, unsafe=True)


def _blocked_sum(x: torch.Tensor, *, axes: tuple[int, ...], keepdims: bool) -> torch.Tensor:
    if all(x.shape[axis] == 1 for axis in axes):  # a broadcast that did not come about
        return x if keepdims else x.squeeze(axes)
    return x.sum(axes, keepdims)


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Where `a` is strided, PyTorch would make a batch of products, which is slower than a copy.
    return torch.matmul(a.contiguous() if a.ndim > 2 and b.ndim == 2 else a, b)


def _conv_input_gradient(
    dy: torch.Tensor, kernel: torch.Tensor, *dims: torch.Tensor, shape: Any, **attrs: Any
) -> torch.Tensor:
    return windows.conv_input_gradient(dy, kernel, _shape(shape, dims), **attrs)


def _random(
    key: torch.Tensor, *dims: torch.Tensor, shape: Any, distribution: str, dtype: str
) -> torch.Tensor:
    draw = random.uniform if distribution == "uniform" else random.normal
    return draw(key, _shape(shape, dims), torch_dtype(dtype))


_FLOAT_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos")
_SAME_NAME = (*_FLOAT_FUNCTIONS, "floor", "round", "negative", "abs", "relu", "where")

ELEMENTWISE: dict[str, Row] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "mod": torch.remainder,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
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
    "stop_gradient": lambda x: x,
    "sum": lambda x, *, axes, keepdims: x.sum(axes, keepdims, dtype=x.dtype),
    "max": lambda x, *, axes, keepdims: x.amax(axes, keepdims),
    "min": lambda x, *, axes, keepdims: x.amin(axes, keepdims),
    "argmax": lambda x, *, axis: x.argmax(axis),
    "argsort": _argsort,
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
    "matmul": _matmul,
    "conv": windows.conv,
    "grouped_conv": windows.conv,
    "conv_transpose": windows.conv_transpose,
    "pool": lambda x, **attrs: windows.taped_pool(x, **attrs)[0],
    "rnn": rnn.rnn,
    "carry": carry,
    "random": _random,
    "item": lambda results, *, position: results[position],
    "relu_gradient": lambda y, dy: aten.threshold_backward.default(dy, y, 0),
    "tanh_gradient": lambda y, dy: aten.tanh_backward.default(dy, y),
    "sigmoid_gradient": lambda y, dy: aten.sigmoid_backward.default(dy, y),
    "softmax_gradient": lambda y, dy: torch._softmax_backward_data(dy, y, -1, y.dtype),
    "log_softmax_gradient": lambda y, dy: torch._log_softmax_backward_data(dy, y, -1, y.dtype),
    "blocked_sum": _blocked_sum,
    "scatter_add": _scatter_add,
    "index_gradient": _index_gradient,
    "conv_input_gradient": _conv_input_gradient,
    "depthwise_input_gradient": _conv_input_gradient,
    "depthwise_kernel_gradient": lambda x, dy, **attrs: windows.conv_kernel_gradient(
        x, dy, groups=x.shape[3], **attrs
    ),
    "conv_kernel_gradient": windows.conv_kernel_gradient,
    "pool_gradient": windows.pool_gradient,
    "rnn_gradient": rnn.rnn_gradient,
    "checked": _checked,
    "checked_lengths": rnn.checked_lengths,
    **CONTROL,
    "debug_print": debug_print,
}

# These can write into an operand, which they take as `out`.
IN_PLACE: dict[str, Row] = {
    **{
        name: ELEMENTWISE[name]
        for name in ("add", "subtract", "multiply", "divide", "negative", "exp", "sqrt")
    },
    "relu": lambda x, *, out: x.relu_(),
    "relu_gradient": lambda y, dy, *, out: aten.threshold_backward.grad_input(
        dy, y, 0, grad_input=out
    ),
}
# The results of these share their memory with nothing.
FRESH = {*IN_PLACE, "where", "matmul", "conv", "conv_input_gradient", "pool_gradient"}
