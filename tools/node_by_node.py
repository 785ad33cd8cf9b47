"""A graph's values with no plan: what the planner's results are compared with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.graph import Tensor, Variable, apply, items, make_constant, topological_order
from nnops.graph.build import fill_shape
from nnops.graph.primitives.indexing import as_index
from nnops.graph.primitives.loops import split_inputs, step_count
from nnops.graph.primitives.recurrent import carry
from nnops.graph.registry import size_inputs

Values = dict[Tensor, Any]

_MOST_ELEMENTS = 600_000  # in one node's result


class UndecidedError(Exception):
    """The nodes alone would take too long, or cannot tell what the result should be."""


def evaluate(outputs: Sequence[Tensor], values: Values) -> list[Any]:
    """Each node runs alone, on contiguous arrays of known shapes. `values` gets the results."""
    for node in topological_order(outputs):
        if node not in values:
            values[node] = _value(node, [values[x] for x in node.inputs])
    return [values[y] for y in outputs]


def _value(node: Tensor, arrays: list[Any]) -> Any:
    if isinstance(node, Variable):
        return node.read()
    if node.primitive in _IN_PYTHON:
        return _IN_PYTHON[node.primitive](node, *arrays)
    if node.primitive == "reshape" and not arrays[0].size and _has_free_size(node, arrays[1:]):
        raise UndecidedError  # any size would do for the -1
    inputs = [K.placeholder(array.shape, array.dtype) for array in arrays]
    count = len(inputs) - len(size_inputs(node))
    alone = apply(
        node.primitive, *inputs[:count], *map(make_constant, arrays[count:]), **node.attrs
    )
    results = items(alone) if alone.parts else [alone]
    if any(math.prod(n or 1 for n in y.shape) > _MOST_ELEMENTS for y in results):
        raise UndecidedError
    if node.primitive in _IN_NUMPY:  # the shape rule has checked the arguments
        return np.array(_IN_NUMPY[node.primitive](alone, *arrays), order="C")
    found = K.function(inputs, results, engine="exact")(*arrays)
    return found if alone.parts else found[0]


def _has_free_size(reshape: Tensor, dims: Sequence[np.ndarray]) -> bool:
    return {0, -1} <= set(map(int, fill_shape(reshape.attrs["shape"], dims)))


def _scan(node: Tensor, *arrays: np.ndarray) -> list[np.ndarray]:
    body, count = node.attrs["body"], node.attrs["carries"]
    carries, sequences, captures = split_inputs(arrays, count, node.attrs["sequences"])
    order, steps = -1 if node.attrs["reverse"] else 1, []
    if not 0 < (length := step_count(list(map(len, sequences)))) < 8:
        raise UndecidedError
    for step in range(length)[::order]:
        given = [*carries, *(x[step, ...] for x in sequences), *captures]
        found = evaluate(body.outputs, dict(zip(body.inputs, given, strict=True)))
        for old, new in zip(carries, found, strict=False):
            K.variable(old, old.dtype).checked(new)
        carries = found[:count]
        steps.append(found[count:])
    return [*carries, *map(np.stack, zip(*steps[::order], strict=True))]


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "constant": lambda node: node.attrs["value"],
    "item": lambda node, results: results[node.attrs["position"]],
    "size": lambda node, x: np.array(x.shape[node.attrs["axis"]]),
    "carry": lambda node, kept, fresh: carry(kept, fresh, **node.attrs),
    "scan": _scan,
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "reshape": lambda y, x, *dims: x.reshape([-1 if n is None else n for n in y.shape]),
    "broadcast_to": lambda y, x, *dims: np.broadcast_to(x, y.shape),
    "index": lambda y, x: x[as_index(y.attrs["entries"])],
    "concatenate": lambda y, *parts: np.concatenate(parts, y.attrs["axis"]),
}
