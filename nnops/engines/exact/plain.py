"""The kernel's primitives in plain NumPy, for every dtype but float32. No bits are promised."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnops.engines.exact.table import Row, either_way, transposed_sizes
from nnops.graph import fill_shape
from nnops.graph.primitives.indexing import as_index, check_indices
from nnops.graph.primitives.loops import split_inputs, step_count
from nnops.graph.primitives.recurrent import check_lengths
from nnops.kernels.images import windows


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _taps(size: Sequence[int], taps: Sequence[int], **attrs: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each tap's index, the windows in which it lies on a real pixel, and those pixels."""
    counts, axes = windows(size, taps, **attrs)
    for tap in np.ndindex(*taps):
        inside, covered = [slice(None)], [slice(None)]
        for k, pixels, count, (_, stride, spacing, pad) in zip(
            tap, size, counts, axes, strict=True
        ):
            offset = k * spacing - pad
            first = max(0, -(offset // stride))
            last = max(first, min(count, -((offset - pixels) // stride)))
            inside.append(slice(first, last))
            covered.append(slice(first * stride + offset, last * stride + offset, stride))
        yield tap, tuple(inside), tuple(covered)


def _conv(x: np.ndarray, kernel: np.ndarray, **attrs: Any) -> np.ndarray:
    counts, _ = windows(x.shape[1:3], kernel.shape[:2], **attrs)
    y = np.zeros((len(x), *counts, kernel.shape[3]), x.dtype)
    for tap, inside, covered in _taps(x.shape[1:3], kernel.shape[:2], **attrs):
        y[inside] += x[covered] @ kernel[tap]
    return y


def _conv_transpose(x: np.ndarray, kernel: np.ndarray, *, size: Any, **attrs: Any) -> np.ndarray:
    sizes = transposed_sizes(x, kernel, size=size, **attrs)
    return _conv_input_gradient(x, kernel, shape=(len(x), *sizes, kernel.shape[2]), **attrs)


def _pool(x: np.ndarray, *, window: Sequence[int], mode: str, **attrs: Any) -> np.ndarray:
    counts, _ = windows(x.shape[1:3], window, **attrs)
    combine, start = (np.maximum, -np.inf) if mode == "max" else (np.add, 0)
    y = np.full((len(x), *counts, x.shape[3]), start, x.dtype)
    cells = np.zeros((1, *counts, 1), x.dtype)
    for _, inside, covered in _taps(x.shape[1:3], window, **attrs):
        y[inside] = combine(y[inside], x[covered])
        cells[inside] += 1
    return y if mode == "max" else y / cells


def _conv_input_gradient(
    dy: np.ndarray, kernel: np.ndarray, *dims: np.ndarray, shape: Any, **attrs: Any
) -> np.ndarray:
    dx = np.zeros(fill_shape(shape, dims), dy.dtype)
    for tap, inside, covered in _taps(dx.shape[1:3], kernel.shape[:2], **attrs) if dy.size else ():
        dx[covered] += dy[inside] @ kernel[tap].T
    return dx


def _conv_kernel_gradient(
    x: np.ndarray, dy: np.ndarray, *, window: Sequence[int], **attrs: Any
) -> np.ndarray:
    dkernel = np.zeros((*window, x.shape[3], dy.shape[3]), x.dtype)
    for tap, inside, covered in _taps(x.shape[1:3], window, **attrs) if dy.size else ():
        dkernel[tap] = np.tensordot(x[covered], dy[inside], [(0, 1, 2)] * 2)
    return dkernel


def _index_gradient(dy: np.ndarray, *dims: np.ndarray, shape: Any, entries: Any) -> np.ndarray:
    dx = np.zeros(fill_shape(shape, dims), dy.dtype)
    dx[as_index(entries)] = dy
    return dx


def _scatter_add(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int) -> Any:
    check_indices([int(indices.min()), int(indices.max())] if indices.size else [], x.shape[axis])
    total = x.copy()
    np.add.at(total, (*[slice(None)] * axis, indices), updates)
    return total


def _checked_lengths(lengths: np.ndarray, x: np.ndarray) -> np.ndarray:
    check_lengths(lengths, *x.shape[:2])
    return lengths.astype(np.int64)


def scan(
    *inputs: np.ndarray, body: Row, carries: int, sequences: int, reverse: bool
) -> list[np.ndarray]:
    """`body` is a function from a list of arrays to another."""
    state, stepped, captures = split_inputs(inputs, carries, sequences)
    steps = step_count([x.shape[0] for x in stepped])
    if not steps:  # A step on zeros shows the results' shapes.
        found = body([*state, *(np.zeros(x.shape[1:], x.dtype) for x in stepped), *captures])
        return [*map(np.array, state), *(np.empty((0, *y.shape), y.dtype) for y in found[carries:])]
    results = []
    for t in reversed(range(steps)) if reverse else range(steps):
        found = body([*state, *(x[t] for x in stepped), *captures])
        state = found[:carries]
        results.append(found[carries:])
    ordered = results[::-1] if reverse else results
    return [*map(np.array, state), *map(np.stack, zip(*ordered, strict=True))]


# These round once or not at all, so they are exact in float32 too.
PORTABLE: dict[str, Row] = {
    "index_gradient": _index_gradient,
    "scatter_add": _scatter_add,
    "checked_lengths": _checked_lengths,
}

PLAIN: dict[str, Row] = {
    **PORTABLE,
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    "sigmoid": _sigmoid,
    "erf": lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype),
    "relu": functools.partial(np.maximum, 0),
    "power": np.power,
    "sum": lambda x, *, axes, keepdims: x.sum(axes, x.dtype, keepdims=keepdims),
    "cumsum": either_way(lambda x, axis: x.cumsum(axis, x.dtype)),
    "softmax": lambda x: np.exp(_log_softmax(x)),
    "log_softmax": _log_softmax,
    "matmul": np.matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "pool": _pool,
    "conv_input_gradient": _conv_input_gradient,
    "conv_kernel_gradient": _conv_kernel_gradient,
}
