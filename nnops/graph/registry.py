"""The record that holds all that is true of a primitive, whatever runs it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor

Attrs = Mapping[str, Any]
Labels = Sequence[Hashable]
Gradients = Sequence[Tensor | None]  # `None` stands for zeros


class Signature(NamedTuple):
    """Along which axes a node can be cut, in the notation of `einsum`.

    Axes with the same label are cut together. A label that a result lacks is summed over, and
    `None` marks an axis that must stay whole.
    """

    inputs: Sequence[Labels]
    results: Sequence[Labels]


class Backward(NamedTuple):
    """What a gradient rule is told of a node."""

    results: Sequence[Tensor]
    gradients: Gradients  # of the results
    wanted: Sequence[bool]  # for each input, whether anything needs its gradient

    @property
    def y(self) -> Tensor:
        return self.results[0]

    @property
    def dy(self) -> Tensor:
        """For a node with one result."""
        assert self.gradients[0] is not None
        return self.gradients[0]


@dataclass(frozen=True)
class Primitive:
    """Only `shape` is required. Rules take the inputs, then the attributes by name."""

    shape: Callable[..., Spec | list[Spec]]
    attrs: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)  # a check for each
    defaults: Attrs = field(default_factory=dict)  # of the attributes that were added later
    # Entry `n - 1` turns the attributes of version `n` into those of version `n + 1`.
    upgrades: Sequence[Callable[[Attrs], Attrs]] = ()
    # Takes the node first. With no rule, a node needs all the rows of its inputs.
    rows: Callable[..., Signature | None] | None = None
    # The same value from other primitives, for an engine or exporter that has no row for this one.
    decompose: Callable[..., Tensor | list[Tensor]] | None = None
    # Takes a `Backward` first, and gives the gradients of the first so many inputs, with any
    # broadcasting still to be undone. With no rule, the decomposition is differentiated.
    gradient: Callable[..., Gradients] | None = None
    # Takes the node alone, and may give a simpler one with the same value.
    simplify: Callable[[Tensor], Tensor | None] | None = None
    # The primitive on NumPy arrays of sizes, which follows sizes through integer tensors.
    on_sizes: Callable[..., Any] | None = None
    first_size: int | None = None  # where the inputs that only give sizes start
    is_elementwise: bool = False
    is_costly: bool = False  # a product, which is worth a warning if every worker repeats it
    is_internal: bool = False  # only passes make it, and no file may hold it

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def stored_attrs(self, attrs: Attrs) -> dict[str, Any]:
        """What a file holds. Leaving defaults out keeps it readable by earlier releases."""
        return {k: v for k, v in attrs.items() if k not in self.defaults or v != self.defaults[k]}

    def upgrade(self, version: int, attrs: Attrs) -> dict[str, Any]:
        """Today's attributes, from those that a file holds for `version`."""
        for step in self.upgrades[version - 1 :]:
            attrs = step(attrs)
        return {**self.defaults, **attrs}


PRIMITIVES: dict[str, Primitive] = {}


def define(name: str, shape: Callable[..., Spec | list[Spec]], **fields: Any) -> None:
    PRIMITIVES[name] = Primitive(shape, **fields)


def size_inputs(node: Tensor) -> tuple[Tensor, ...]:
    first = PRIMITIVES[node.primitive].first_size
    return () if first is None else node.inputs[first:]


def label(node: Tensor) -> str:
    """What a message calls the node."""
    return str(node.attrs.get("label", node.primitive))
