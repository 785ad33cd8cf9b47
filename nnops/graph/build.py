"""Making nodes. Whatever static shapes already decide is folded on the way."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph.registry import PRIMITIVES, Primitive
from nnops.graph.sizes import Dim, Size
from nnops.graph.spec import Spec, frozen, may_hold_sizes
from nnops.graph.tensor import Tensor
from nnops.validate import MAX_RANK

_recorders: ContextVar[tuple[set[Tensor], ...]] = ContextVar("recorders", default=())


@contextmanager
def recording() -> Iterator[set[Tensor]]:
    """Collects the nodes that `apply` makes meanwhile."""
    made: set[Tensor] = set()
    token = _recorders.set((*_recorders.get(), made))
    try:
        yield made
    finally:
        _recorders.reset(token)


def make_placeholder(spec: Spec, name: str | None = None) -> Tensor:
    return Tensor("placeholder", (), None, spec, name)


def make_constant(array: np.ndarray, name: str | None = None) -> Tensor:
    """A constant that keeps `array`, which nothing else may write to."""
    array = frozen(array)
    return Tensor("constant", (), {"value": array}, Spec(array.shape, array.dtype), name)


def is_placeholder(x: object) -> bool:
    """Whether `x` is an input made by `K.placeholder`."""
    return isinstance(x, Tensor) and x.primitive == "placeholder"


def constant_value(tensor: Tensor) -> np.ndarray | None:
    return tensor.attrs["value"] if tensor.primitive == "constant" else None


def fill_shape(shape: Sequence[int | None], dims: Sequence[Any]) -> list[Any]:
    """A `shape` attribute with each `None` replaced by the next of `dims`."""
    remaining = iter(dims)
    return [next(remaining) if size is None else size for size in shape]


def apply(primitive: str, /, *inputs: Tensor, **attrs: Any) -> Tensor:
    """The node `primitive(*inputs, **attrs)`, checked, or a simpler one with the same value."""
    record = PRIMITIVES[primitive]
    attrs = {**record.defaults, **attrs}
    if attrs.keys() != record.attrs.keys():
        raise ArgumentError(f"{primitive} takes {sorted(record.attrs)}, got {sorted(attrs)}")
    for key, value in attrs.items():
        if not record.attrs[key](value):
            raise ArgumentError(f"{primitive} cannot take {key}={value!r}")
    if primitive != "item" and any(tensor.parts is not None for tensor in inputs):
        raise DTypeError(f"{primitive} takes single tensors, not groups of results")
    try:
        node = Tensor(primitive, inputs, attrs, record.shape(*inputs, **attrs))
    except (ShapeError, DTypeError) as error:
        raise type(error)(f"{primitive}: {error}") from None
    if node.ndim > MAX_RANK:
        raise ShapeError(f"{primitive}: a tensor has at most {MAX_RANK} axes, got {node.ndim}")
    if record.on_sizes and may_hold_sizes(node.shape, node.dtype):
        _follow_sizes(node, record)
    for made in _recorders.get():
        made.add(node)
    simpler = record.simplify(node) if record.simplify else None
    return node if simpler is None else simpler


def apply_sized(
    primitive: str, source: Tensor | list[Tensor], sizes: Sequence[int | Tensor], **attrs: Any
) -> Tensor:
    """`apply` for a primitive with a `shape` attribute, from ints and int64 scalars."""
    dims = [size for size in sizes if isinstance(size, Tensor)]
    shape = tuple(None if isinstance(size, Tensor) else size for size in sizes)
    sources = source if isinstance(source, list) else [source]
    return apply(primitive, *sources, *dims, **{**attrs, "shape": shape})


def items(results: Tensor) -> list[Tensor]:
    """Each result of a primitive that has several."""
    return [apply("item", results, position=i) for i in range(len(results.parts or ()))]


def as_size(scalar: Tensor) -> Dim:
    """The value of an int64 scalar, with its identity."""
    assert scalar.symbolic is not None
    return scalar.symbolic.item()


def is_plain_size(x: Tensor) -> bool:
    """Whether `x` is computed from shapes and constants alone."""
    return x.symbolic is not None and not any(
        isinstance(n, Size) and n.from_data for n in x.symbolic.flat
    )


def _follow_sizes(node: Tensor, record: Primitive) -> None:
    assert record.on_sizes
    operands = [x.symbolic for x in node.inputs]
    if all(operand is not None for operand in operands):
        try:
            node.symbolic = np.array(record.on_sizes(*operands, **node.attrs), object)
        except ZeroDivisionError:  # which is for the engine to report, if the node ever runs
            return
