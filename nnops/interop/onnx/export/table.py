"""Each primitive as ONNX nodes. A row takes the builder, the node and its inputs' names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnops.graph import Tensor, fill_shape
from nnops.interop.onnx.export import recurrent, windows
from nnops.interop.onnx.export.builder import Builder

Row = Callable[..., Any]

_INT64 = np.iinfo(np.int64)
_SAME_MEANING = {
    **{name: name.capitalize() for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "erf")},
    **{name: name.capitalize() for name in ("sin", "cos", "floor", "round", "and", "or", "not")},
    **dict.fromkeys(("identity", "stop_gradient"), "Identity"),
    "divide": "Div",
    "power": "Pow",
    "matmul": "MatMul",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}
_SAME_MEANING_FOR_INTEGERS = {
    **{name: name.capitalize() for name in ("abs", "sign", "less", "equal")},
    "negative": "Neg",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
}


def _plain(op_type: str) -> Row:
    return lambda b, node, *inputs: b.op(op_type, *inputs)


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.kind != "f" and dtype.itemsize < 4


def _widened(row: Row, first: int = 0) -> Row:
    """Compute on int32 where the operands are narrower, since runtimes lack those kernels."""

    def wide_row(b: Builder, node: Tensor, *inputs: str) -> str:
        if not _is_narrow(node.inputs[first].dtype):
            return row(b, node, *inputs)
        wide = [b.cast(value, np.int32) for value in inputs[first:]]
        return b.cast(row(b, node, *inputs[:first], *wide), node.dtype)

    return wide_row


def _scalar(node: Tensor, value: float) -> np.ndarray:
    return np.array(value, np.int32 if _is_narrow(node.dtype) else node.dtype)


def _relu(b: Builder, node: Tensor, x: str) -> str:
    return b.op("Relu", x) if node.dtype.kind == "f" else b.op("Max", x, _scalar(node, 0))


def _safe_divisor(b: Builder, node: Tensor, y: str) -> str:
    """With 1 for -1, since dividing the lowest integer by that would stop the process."""
    return b.op("Where", b.op("Equal", y, _scalar(node, -1)), _scalar(node, 1), y)


def _mod(b: Builder, node: Tensor, x: str, y: str) -> str:
    if node.dtype.kind != "f":
        return b.op("Mod", x, _safe_divisor(b, node, y))
    # For floats ONNX has only C's fmod, which takes the dividend's sign.
    rest = b.op("Mod", x, y, fmod=1)
    opposed = b.op("Less", b.op("Mul", b.op("Sign", rest), b.op("Sign", y)), _scalar(node, 0))
    return b.op("Where", opposed, b.op("Add", rest, y), rest)


def _floor_divide(b: Builder, node: Tensor, x: str, y: str) -> str:
    zero, rest = _scalar(node, 0), _mod(b, node, x, y)
    if node.dtype.kind == "f":
        quotient = b.op("Round", b.op("Div", b.op("Sub", x, rest), y))
        return b.op("Where", b.op("Equal", y, zero), b.op("Div", x, y), quotient)
    # `Div` rounds toward zero, and `x - rest` can overflow.
    is_negative = b.op("Xor", b.op("Less", x, zero), b.op("Less", y, zero))
    rounded_up = b.op("And", is_negative, b.op("Not", b.op("Equal", rest, zero)))
    quotient = b.op("Div", x, _safe_divisor(b, node, y))
    floored = b.op("Sub", quotient, b.cast(rounded_up, zero.dtype))
    return b.op("Where", b.op("Equal", y, _scalar(node, -1)), b.op("Neg", x), floored)


def _reduction(op_type: str) -> Row:
    def row(b: Builder, node: Tensor, x: str) -> str:
        return b.op(op_type, x, node.attrs["axes"], keepdims=int(node.attrs["keepdims"]))

    return _widened(row)


def _cumsum(b: Builder, node: Tensor, x: str) -> str:
    return b.op("CumSum", x, np.int64(node.attrs["axis"]), reverse=int(node.attrs["reverse"]))


def _argsort(b: Builder, node: Tensor, x: str) -> str:
    if node.inputs[0].dtype.kind == "f":  # ONNX gives NaN no place, so it takes that of infinity.
        wide = b.cast(x, np.float64)
        finite = b.op("Min", wide, np.array(np.finfo(np.float64).max))
        keys = b.op("Where", b.op("IsNaN", wide), np.array(np.inf), finite)
    else:
        keys = b.cast(x, np.int64)
    count = node.attrs["count"]
    k = b.size(x, node.ndim - 1) if count is None else [count]
    return b.ops("TopK", 2, keys, k, largest=int(node.attrs["descending"]))[1]


def _scatter_add(b: Builder, node: Tensor, x: str, indices: str, updates: str) -> str:
    # Not ScatterND, whose threads in ONNX Runtime race for an index that is repeated.
    axis = node.attrs["axis"]
    before, after = b.op("Shape", x, end=axis), b.op("Shape", x, start=axis + 1)
    flat = b.op("Reshape", b.cast(indices, np.int64), [-1])
    shape = b.op("Concat", before, b.op("Shape", flat), after, axis=0)
    lined_up = b.op("Reshape", flat, [-1 if i == axis else 1 for i in range(node.ndim)])
    operands = b.op("Expand", lined_up, shape), b.op("Reshape", updates, shape, allowzero=1)
    return b.op("ScatterElements", x, *operands, axis=axis, reduction="add")


def _shape(b: Builder, node: Tensor, dims: tuple[str, ...]) -> Any:
    if not dims:
        return list(node.attrs["shape"])
    sizes = fill_shape(node.attrs["shape"], [b.op("Unsqueeze", dim, [0]) for dim in dims])
    return b.op("Concat", *(size if isinstance(size, str) else [size] for size in sizes), axis=0)


def _index(b: Builder, node: Tensor, x: str) -> str:
    entries = [entry for entry in node.attrs["entries"] if entry is not None]
    for axis, entry in reversed(list(enumerate(entries))):
        if not isinstance(entry, tuple):
            x = b.op("Gather", x, np.int64(entry), axis=axis)
        elif entry not in ((None, None, None), (None, None, 1)):
            x = _slice(b, x, axis, *entry)
    kept = [entry for entry in node.attrs["entries"] if not isinstance(entry, int)]
    new_axes = [axis for axis, entry in enumerate(kept) if entry is None]
    return b.op("Unsqueeze", x, new_axes) if new_axes else x


def _slice(
    b: Builder, x: str, axis: int, start: int | None, stop: int | None, step: int | None
) -> str:
    step = step or 1
    if step < 0 and (start, stop) != (None, None):
        # ONNX clamps a backward slice's bounds unlike Python, so flip the axis and go forwards.
        x = _slice(b, x, axis, None, None, -1)
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        step = -step
    first, end = (0, _INT64.max) if step > 0 else (-1, _INT64.min)
    bounds = [first if start is None else start], [end if stop is None else stop]
    return b.op("Slice", x, *bounds, [axis], [step])


def _pad(b: Builder, node: Tensor, x: str) -> str:
    widths = [pair[side] for side in (0, 1) for pair in node.attrs["widths"]]
    return b.op("Pad", x, widths) if widths else x


def _carry(b: Builder, node: Tensor, kept: str, fresh: str) -> str:
    axis = node.attrs["axis"]
    end = b.op("Where", b.op("Equal", b.size(kept, axis), [0]), [_INT64.max], [0])
    return b.op("Concat", kept, b.op("Slice", fresh, [0], end, [axis]), axis=axis)


def _random(b: Builder, node: Tensor, key: str, *dims: str) -> str:
    op_type = f"Random{node.attrs['distribution'].capitalize()}Like"
    template = b.op("ConstantOfShape", _shape(b, node, dims))
    return b.op(op_type, template, dtype=b.element_type(node.dtype))


TABLE: dict[str, Row] = {
    **{name: _plain(op_type) for name, op_type in _SAME_MEANING.items()},
    **{name: _widened(_plain(op_type)) for name, op_type in _SAME_MEANING_FOR_INTEGERS.items()},
    "relu": _widened(_relu),
    "mod": _widened(_mod),
    "floor_divide": _widened(_floor_divide),
    "where": _widened(_plain("Where"), first=1),
    "cast": lambda b, node, x: b.cast(x, node.dtype),
    "sum": _reduction("ReduceSum"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "argmax": _widened(lambda b, node, x: b.op("ArgMax", x, axis=node.attrs["axis"], keepdims=0)),
    "argsort": _argsort,
    "cumsum": _widened(_cumsum),
    "size": lambda b, node, x: b.op("Squeeze", b.size(x, node.attrs["axis"]), [0]),
    "arange": lambda b, node, count: b.op("Range", np.int64(0), count, np.int64(1)),
    "reshape": lambda b, node, x, *dims: b.op("Reshape", x, _shape(b, node, dims), allowzero=1),
    "broadcast_to": lambda b, node, x, *dims: b.op("Expand", x, _shape(b, node, dims)),
    "transpose": lambda b, node, x: b.op("Transpose", x, perm=node.attrs["axes"]),
    "concatenate": lambda b, node, *parts: b.op("Concat", *parts, axis=node.attrs["axis"]),
    "index": _index,
    "take": lambda b, node, x, at: b.op("Gather", x, b.cast(at, np.int64), axis=node.attrs["axis"]),
    "scatter_add": _scatter_add,
    "pad": _widened(_pad),
    "conv": windows.conv,
    "grouped_conv": windows.conv,
    "conv_transpose": windows.conv_transpose,
    "pool": windows.pool,
    "rnn": recurrent.rnn,
    "carry": _carry,
    "random": _random,
    "item": lambda b, node, results: results[node.attrs["position"]],
}
