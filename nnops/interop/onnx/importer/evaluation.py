"""What is known of a tensor at import.

ONNX computes shapes as vectors, in which `K` wants each size by itself. So small tensors are
evaluated here, entry by entry. An entry is a number if it is known, and else a scalar tensor.
Only operations that IEEE 754 defines exactly are evaluated, so no platform shows in the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, Variable, constant_value, make_constant, sizes
from nnops.graph.primitives.indexing import as_index
from nnops.graph.program import with_inputs
from nnops.graph.registry import size_inputs
from nnops.graph.spec import element_count
from nnops.graph.traversal import post_order
from nnops.interop.onnx.importer import limits
from nnops.interop.refusals import HintError

Entry = Any  # a number or a scalar tensor
Vector = Tensor | Sequence[Entry] | float  # an input, or the attribute that it was in older opsets

_MOST_STEPS = 500  # behind one value; what lies further back counts as unknown


def _joined(node: Tensor, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, node.attrs["axis"])


# These take the node and its inputs' arrays, whose entries they only move.
_MOVES: dict[str, Callable[..., Any]] = {
    "identity": lambda node, x: x,
    "reshape": lambda node, x: x.reshape(node.shape),
    "broadcast_to": lambda node, x: np.broadcast_to(x, node.shape),
    "transpose": lambda node, x: x.transpose(node.attrs["axes"]),
    "index": lambda node, x: x[(*as_index(node.attrs["entries"]), ...)],
    "concatenate": _joined,
    "take": lambda node, x, at: x[(*[slice(None)] * node.attrs["axis"], at, ...)],
}
_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"),
    *("negative", "abs", "sign", "floor", "sqrt", "where", "less", "less_equal", "equal"),
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    "round": np.rint,
    "relu": lambda x: np.maximum(x, 0),
    "cast": lambda x: x,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "arange": lambda node: np.arange(node.shape[0]),
    "sum": lambda node, x: x.sum(node.attrs["axes"]),
    "max": lambda node, x: x.max(node.attrs["axes"]),
    "min": lambda node, x: x.min(node.attrs["axes"]),
    "pad": lambda node, x: np.pad(x, node.attrs["widths"]),
}
_KEEP_NATURAL = ("add", "multiply", "floor_divide", "mod", "maximum", "minimum")


def entries(x: Vector, what: str) -> list[Entry]:
    """The elements of a small tensor, in order. `what` names it in a refusal."""
    if not isinstance(x, Tensor):
        return list(x) if isinstance(x, Sequence) else [x]
    if not _is_small(x):
        raise HintError(
            f"its {what} must have a known, small number of entries, but has shape {x.shape}; "
            "give input_shapes= or constants="
        )
    return _evaluated(x).ravel().tolist()


def entry(x: Vector, what: str) -> Entry:
    if len(found := entries(x, what)) != 1:
        raise IncompatibleWeightsError(f"its {what} must be one number, but has {len(found)}")
    return found[0]


def numbers(x: Vector, what: str) -> list[Any]:
    if not all(map(is_known, found := entries(x, what))):
        raise HintError(
            f"its {what} must be known at import; fix the input that it comes from with "
            "constants=, or the sizes with input_shapes="
        )
    return found


def number(x: Vector, what: str) -> Any:
    return numbers([entry(x, what)], what)[0]


def is_known(value: Entry) -> bool:
    return not isinstance(value, Tensor)


def known_scalar(x: Tensor) -> Any:
    """The one number in `x`, or `None` if it has several or is not known."""
    array = constant_value(x)
    return array.item() if array is not None and array.size == 1 else None


def is_natural(value: Entry, depth: int = 6) -> bool:
    """Whether an integer entry is sure not to be negative."""
    if is_known(value) or value.primitive == "size":
        return not is_known(value) or value >= 0
    if value.symbolic is not None and not value.ndim and sizes.is_natural(value.symbolic.item()):
        return True
    is_closed = depth > 0 and value.primitive in _KEEP_NATURAL
    return is_closed and all(is_natural(x, depth - 1) for x in value.inputs)


def holds_naturals(x: Tensor) -> bool:
    return _is_small(x) and all(map(is_natural, entries(x, "operand")))


def folded(x: Tensor) -> Tensor:
    """`x`, which depends on constants and sizes alone, made from just the sizes that it needs."""
    if not _is_small(x) or not x.inputs or not _is_computable(x):
        return x
    array = _evaluated(x)
    if array.dtype != object:
        return make_constant(np.array(array))
    scalars = [_as_scalar(value, x.dtype) for value in array.ravel().tolist()]
    return K.reshape(K.stack(scalars), x.shape) if x.ndim else scalars[0]


def rearranged_weights(
    x: Tensor, read: Callable[[Variable], np.ndarray] = Variable.read
) -> np.ndarray | None:
    """The value of `x`, if it is made by moving the elements of stored arrays, and of no more."""
    nodes = post_order([x], lambda node: _operands(node) if _is_move(node) else ())
    stored = {n: read(n) if isinstance(n, Variable) else constant_value(n) for n in nodes}
    values = {node: array for node, array in stored.items() if array is not None}
    moves = [node for node in nodes if node not in values]
    room = 16 * sum(array.size for array in values.values())
    if not all(map(_is_move, moves)) or sum(math.prod(node.shape) for node in moves) > room:
        return None
    for node in moves:
        values[node] = _MOVES[node.primitive](node, *(values[y] for y in _operands(node)))
    return values[x]


def _is_move(node: Tensor) -> bool:
    is_fixed = node.origin is None and None not in node.shape
    return is_fixed and node.primitive in _MOVES and node.primitive != "take"


def _is_small(x: Tensor) -> bool:
    return None not in x.shape and math.prod(n or 1 for n in x.shape) <= limits.MAX_FOLDED


def _operands(node: Tensor) -> tuple[Tensor, ...]:
    return node.inputs[: len(node.inputs) - len(size_inputs(node))]


def _is_computable(node: Tensor) -> bool:
    has_row = node.primitive in _MOVES or node.primitive in _ELEMENTWISE
    has_row |= node.primitive in _ON_INTEGERS and node.dtype.kind != "f"
    return has_row and node.origin is None and all(map(_is_small, _operands(node)))


def _evaluated(x: Tensor) -> np.ndarray:
    """An array of `x`'s dtype if every entry is known, and else one of objects."""
    opened: set[Tensor] = set()

    def operands(node: Tensor) -> Sequence[Tensor]:
        if len(opened) >= _MOST_STEPS or not _is_computable(node):
            return ()
        opened.add(node)
        return _operands(node)

    values: dict[Tensor, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for node in post_order([x], operands):
            found = constant_value(node)
            if node in opened:
                found = _computed(node, [values[operand] for operand in _operands(node)])
            if found is None:
                cells = np.ndindex(*node.shape)
                found = _objects([node[at] if at else node for at in cells], node)
            values[node] = found
    return values[x]


def _objects(values: list[Entry], like: Tensor) -> np.ndarray:
    dtype = like.dtype if all(map(is_known, values)) else object
    return np.fromiter(values, dtype, element_count(like.shape) or 0).reshape(like.shape)


def _computed(node: Tensor, arrays: list[np.ndarray]) -> np.ndarray | None:
    """`None` leaves the node to the engine, which also reports what is wrong with it."""
    is_partial = any(array.dtype == object for array in arrays)
    if node.primitive == "take" and not _are_inside(arrays[1], arrays[0].shape[node.attrs["axis"]]):
        return None
    if node.primitive in _MOVES:
        moved = _MOVES[node.primitive](node, *arrays)
        return _objects(moved.ravel().tolist(), node) if is_partial else moved
    if node.primitive in _ON_INTEGERS:
        if is_partial:
            return None
        return np.asarray(_ON_INTEGERS[node.primitive](node, *arrays), node.dtype).reshape(
            node.shape
        )
    if is_partial:
        columns = [np.broadcast_to(array, node.shape).ravel().tolist() for array in arrays]
        return _objects([_one_entry(node, row) for row in zip(*columns, strict=True)], node)
    return _on_numbers(node, arrays)


def _are_inside(indices: np.ndarray, size: int) -> bool:
    return indices.dtype != object and bool(np.all((indices >= 0) & (indices < size)))


def _on_numbers(node: Tensor, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    if node.primitive in ("floor_divide", "mod") and not arrays[1].all():
        return None
    result = np.asarray(_ELEMENTWISE[node.primitive](*arrays))
    converted = result.astype(node.dtype)
    is_truncated = result.dtype.kind == "f" and node.dtype.kind in "iu"
    # Processors differ on a float that does not fit the integer.
    return None if is_truncated and np.any(converted != np.trunc(result)) else converted


def _one_entry(node: Tensor, row: Sequence[Entry]) -> Entry:
    scalars = [_as_scalar(value, x.dtype) for value, x in zip(row, node.inputs, strict=True)]
    if all(map(is_known, row)):
        result = _on_numbers(node, [scalar.attrs["value"] for scalar in scalars])
        if result is not None:
            return result.item()
    if node.primitive == "where" and is_known(row[0]):
        return row[1] if row[0] else row[2]
    if node.primitive in ("equal", "less", "less_equal") and scalars[0].dtype.kind == "i":
        a, b = row
        if is_natural(a) and is_known(b) and b < (node.primitive == "less"):
            return False
        if is_natural(b) and is_known(a) and a < (node.primitive == "less_equal"):
            return node.primitive != "equal"
        if a is b:
            return node.primitive != "less"
    return with_inputs(node, scalars)


def _as_scalar(value: Entry, dtype: np.dtype) -> Tensor:
    return make_constant(np.array(value, dtype)) if is_known(value) else value
