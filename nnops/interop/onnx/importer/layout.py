"""Cancelling transposes.

ONNX puts channels first and `K` puts them last, so a convolution stands between two transposes.
Each transpose is moved past the nodes after it, until it meets its inverse or cannot go on.
"""

from collections.abc import Callable, Sequence

from nnops import backend as K
from nnops.graph import PRIMITIVES, Tensor, apply, rewrite
from nnops.graph.program import with_inputs
from nnops.graph.traversal import post_order

Axes = Sequence[int]


def permuted(x: Tensor, axes: Axes) -> Tensor:
    """`K.transpose`, as one node with the transpose that made `x`."""
    y = K.transpose(x, axes)
    if y is x or not (before := _permutation(x)):
        return y
    return K.transpose(x.inputs[0], [before[axis] for axis in y.attrs["axes"]])


def channels_last(x: Tensor) -> Tensor:
    return permuted(x, [0, *range(2, x.ndim), 1])


def channels_first(x: Tensor) -> Tensor:
    return permuted(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


class Layout:
    """Moves the transposes in each new part of a graph, as the graph grows."""

    def __init__(self) -> None:
        self._settled: set[Tensor] = set()

    def __len__(self) -> int:
        """The nodes so far."""
        return len(self._settled)

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """Leave these as they are: a loop knows its body's inputs by identity."""
        self._settled.update(tensors)

    def settled(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        nodes = self._unsettled(outputs)
        new = rewrite(nodes, _moved)
        results = [new.get(y, y) for y in outputs]
        self._settled.update(self._unsettled(results))
        return results

    def _unsettled(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        def is_open(node: Tensor) -> bool:
            is_closed = node.origin is not None or node.primitive == "item"  # a call, or a loop
            return bool(node.inputs) and not is_closed and node not in self._settled

        nodes = post_order(outputs, lambda node: node.inputs if is_open(node) else ())
        return list(filter(is_open, nodes))


def _moved(node: Tensor, inputs: list[Tensor]) -> Tensor:
    rule = _elementwise if PRIMITIVES[node.primitive].is_elementwise else _RULES.get(node.primitive)
    found = rule(node, *inputs) if rule and any(map(_permutation, inputs)) else None
    return with_inputs(node, inputs) if found is None else found


def _permutation(x: Tensor) -> Axes | None:
    return x.attrs["axes"] if x.primitive == "transpose" and x.origin is None else None


def _undone(x: Tensor, axes: Axes) -> Tensor:
    """What would give `x` if it were transposed by `axes`."""
    if not x.ndim:
        return x
    return permuted(x[(None,) * (len(axes) - x.ndim)], [axes.index(i) for i in range(len(axes))])


def _elementwise(node: Tensor, *inputs: Tensor) -> Tensor | None:
    """The operands of full size decide. Those that are broadcast are cheap to turn."""
    full = [x for x in inputs if x.ndim == node.ndim and x.shape.count(1) == node.shape.count(1)]
    axes = _shared_permutation(full)
    if axes is None:
        return None
    return permuted(apply(node.primitive, *(_undone(x, axes) for x in inputs), **node.attrs), axes)


def _shared_permutation(tensors: Sequence[Tensor]) -> Axes | None:
    stored = ("constant", "variable", "broadcast_to")
    found = {_permutation(x) for x in tensors if x.primitive not in stored}
    return found.pop() if len(found) == 1 else None


def _concatenate(node: Tensor, *parts: Tensor) -> Tensor | None:
    if (axes := _shared_permutation(parts)) is None:
        return None
    return permuted(
        K.concatenate([_undone(x, axes) for x in parts], axes[node.attrs["axis"]]), axes
    )


def _pad(node: Tensor, x: Tensor) -> Tensor:
    axes = x.attrs["axes"]
    widths = tuple(node.attrs["widths"][axes.index(i)] for i in range(x.ndim))
    return permuted(apply("pad", x.inputs[0], widths=widths), axes)


def _take(node: Tensor, x: Tensor, indices: Tensor) -> Tensor | None:
    if (axes := _permutation(x)) is None or indices.ndim != 1:
        return None
    return permuted(apply("take", x.inputs[0], indices, axis=axes[node.attrs["axis"]]), axes)


def _in_order(y: Tensor, labels: Sequence[object]) -> Tensor:
    """`y`, whose axes have `labels` sorted, with them as they are listed."""
    order = sorted(labels)  # type: ignore[type-var]
    return permuted(y, [order.index(label) for label in labels])


def _reduction(node: Tensor, x: Tensor) -> Tensor:
    axes, keepdims = x.attrs["axes"], node.attrs["keepdims"]
    reduced = tuple(sorted(axes[i] for i in node.attrs["axes"]))
    y = apply(node.primitive, x.inputs[0], axes=reduced, keepdims=keepdims)
    return _in_order(y, [axis for axis in axes if keepdims or axis not in reduced])


def _index(node: Tensor, x: Tensor) -> Tensor:
    """Each entry goes to its axis of the source, and a new axis stays before its neighbour."""
    axes, used, labelled = [*x.attrs["axes"], x.ndim], 0, []
    for position, entry in enumerate(node.attrs["entries"]):
        labelled.append(((axes[used], position), entry))
        used += entry is not None
    y = apply("index", x.inputs[0], entries=tuple(entry for _, entry in sorted(labelled)))
    return _in_order(y, [label for label, entry in labelled if not isinstance(entry, int)])


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "transpose": lambda node, x: permuted(x, node.attrs["axes"]),
    "size": lambda node, x: apply("size", x.inputs[0], axis=x.attrs["axes"][node.attrs["axis"]]),
    "concatenate": _concatenate,
    "pad": _pad,
    "take": _take,
    "index": _index,
    **dict.fromkeys(("sum", "max", "min"), _reduction),
}
