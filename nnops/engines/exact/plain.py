"""The primitives in NumPy, for float64 and float16, whose bits are not promised.

A row takes the inputs' values, then the attributes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnops.graph import fill_shape, geometry
from nnops.graph.primitives.indexing import check_indices
from nnops.graph.primitives.sorting import check_count

Row = Callable[..., Any]


def _with_plus_zero(function: Row) -> Row:
    """Which of -0 and +0 is larger depends on the CPU, so a zero result is always +0."""
    return lambda *operands, **attrs: function(*operands, **attrs) + 0


def _cast(x: np.ndarray, *, dtype: str) -> np.ndarray:
    if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return x.astype(dtype)
    # CPUs differ on floats that do not fit, so these saturate and NaN gives 0.
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    above = wide >= float(limits.max)
    fitting = np.where(above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(above, limits.max, fitting)


def _random(
    key: np.ndarray, *dims: np.ndarray, shape: Any, distribution: str, dtype: str
) -> np.ndarray:
    # NumPy keeps the raw stream of a generator stable between versions, but not its distributions.
    sizes = [int(size) for size in fill_shape(shape, dims)]
    draws = 1 if distribution == "uniform" else 2
    words = np.random.Philox(key=key.astype(np.uint64)).random_raw(draws * math.prod(sizes))
    precision = np.finfo(dtype).nmant + 1
    drawn = (words >> (64 - precision)) * 2.0**-precision
    if distribution == "normal":
        drawn = np.sqrt(-2 * np.log(1 - drawn[::2])) * np.cos(2 * math.pi * drawn[1::2])
    return drawn.reshape(sizes)


def _cumsum(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _taps(size: Sequence[int], taps: Sequence[int], **attrs: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each tap's index, the windows in which it lies on a real pixel, and those pixels."""
    counts, axes = geometry.windows(size, taps, **attrs)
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
    counts, _ = geometry.windows(x.shape[1:3], kernel.shape[:2], **attrs)
    y = np.zeros((len(x), *counts, kernel.shape[3]), x.dtype)
    for tap, inside, covered in _taps(x.shape[1:3], kernel.shape[:2], **attrs):
        y[inside] += x[covered] @ kernel[tap]
    return y


def _conv_transpose(x: np.ndarray, kernel: np.ndarray, *, size: Any, **attrs: Any) -> np.ndarray:
    sizes = geometry.transposed_sizes(
        x.shape[1:3],
        geometry.spans(kernel.shape, attrs["dilation"]),
        size=size,
        strides=attrs["strides"],
        padding=attrs["padding"],
    )
    return _conv_input_gradient(x, kernel, shape=(len(x), *sizes, kernel.shape[2]), **attrs)


def _pool(x: np.ndarray, *, window: Sequence[int], mode: str, **attrs: Any) -> np.ndarray:
    counts, _ = geometry.windows(x.shape[1:3], window, **attrs)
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
        dkernel[tap] = np.tensordot(x[covered], dy[inside], ((0, 1, 2), (0, 1, 2)))
    return dkernel


def _scatter_add(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int) -> Any:
    check_indices([int(indices.min()), int(indices.max())] if indices.size else [], x.shape[axis])
    total = x.copy()
    place: Any = *[slice(None)] * axis, indices
    np.add.at(total, place, updates)
    return total


def _argsort(x: np.ndarray, *, descending: bool, count: int | None) -> np.ndarray:
    check_count(count, x.shape[-1])
    order = np.argsort(x[..., ::-1] if descending else x, kind="stable")
    return (x.shape[-1] - 1 - order[..., ::-1] if descending else order)[..., :count]


_SAME_NAME = (
    *("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "floor", "negative", "abs"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "matmul", "where"),
    *("less", "less_equal", "equal"),
)

PLAIN: dict[str, Row] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{name: _with_plus_zero(getattr(np, name)) for name in ("sign", "maximum", "minimum")},
    "round": np.rint,
    "sigmoid": _sigmoid,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "cast": _cast,
    "sum": lambda x, *, axes, keepdims: x.sum(axes),
    "max": _with_plus_zero(lambda x, *, axes, keepdims: x.max(axes)),
    "min": _with_plus_zero(lambda x, *, axes, keepdims: x.min(axes)),
    "argmax": lambda x, *, axis: x.argmax(axis),
    "argsort": _argsort,
    "cumsum": _cumsum,
    "softmax": lambda x: np.exp(_log_softmax(x)),
    "log_softmax": _log_softmax,
    "scatter_add": _scatter_add,
    "random": _random,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_input_gradient": _conv_input_gradient,
    "conv_kernel_gradient": _conv_kernel_gradient,
    "pool": _pool,
}
