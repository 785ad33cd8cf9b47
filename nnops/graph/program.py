"""A pure program, and the one loop by which every pass rebuilds a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnops.graph.build import apply
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order
from nnops.graph.variable import Variable

Update = tuple[Variable, Tensor]
# From a node and its new inputs to what takes its place: `None` keeps the primitive, and a list
# stands for the results of a node that has several.
Rule = Callable[[Tensor, list[Tensor]], Tensor | list[Tensor] | None]


def rewrite(
    nodes: Iterable[Tensor], rule: Rule | None = None, given: Mapping[Tensor, Tensor] | None = None
) -> dict[Tensor, Tensor]:
    """The new node for each of `nodes`, which come after their inputs. `given` presets some."""
    new: dict[Tensor, Any] = dict(given or {})
    for node in nodes:
        if node in new:
            continue
        inputs = [new.get(x, x) for x in node.inputs]
        if inputs and isinstance(inputs[0], list):
            new[node] = inputs[0][node.attrs["position"]]
        else:
            found = rule(node, inputs) if rule else None
            new[node] = reapplied(node, inputs) if found is None else found
    return new


def reapplied(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    return apply(node.primitive, *inputs, **node.attrs) if inputs else node


def with_inputs(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """`reapplied`, but `node` itself if these are the inputs that it has."""
    is_same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
    return node if is_same else reapplied(node, inputs)


@dataclass(frozen=True, eq=False)
class Program:
    """One step: from `inputs` and the variables' old values to `outputs` and their new values.

    `nodes` lists all that those need, leaves included, each after its inputs. No node has a side
    effect or depends on the mode, and no variable is updated twice.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    updates: tuple[Update, ...]
    nodes: tuple[Tensor, ...]

    @classmethod
    def of(
        cls, inputs: Sequence[Tensor], outputs: Sequence[Tensor], updates: Sequence[Update] = ()
    ) -> "Program":
        nodes = topological_order([*outputs, *(new for _, new in updates)])
        return cls(tuple(inputs), tuple(outputs), tuple(updates), tuple(nodes))

    @property
    def results(self) -> list[Tensor]:
        """The outputs, then the variables' new values."""
        return [*self.outputs, *(new for _, new in self.updates)]

    @property
    def variables(self) -> list[Variable]:
        """Every variable that is read or assigned."""
        read = [node for node in self.nodes if isinstance(node, Variable)]
        return list(dict.fromkeys([*read, *(variable for variable, _ in self.updates)]))

    def all_nodes(self) -> list[Tensor]:
        """`nodes`, and those in the bodies of its loops and branches."""
        bodies = [body for node in self.nodes for body in bodies_of(node).values()]
        return [*self.nodes, *(node for body in bodies for node in body.all_nodes())]

    def find(self, primitive: str) -> list[Tensor]:
        return [node for node in self.nodes if node.primitive == primitive]

    def rewritten(
        self, rule: Rule | None = None, given: Mapping[Tensor, Tensor] | None = None
    ) -> "Program":
        return self.mapped(rewrite(self.nodes, rule, given))

    def mapped(self, new: Mapping[Tensor, Tensor]) -> "Program":
        return Program.of(
            [new.get(x, x) for x in self.inputs],
            [new[y] for y in self.outputs],
            [(variable, new[value]) for variable, value in self.updates],
        )


def bodies_of(node: Tensor) -> dict[str, Program]:
    """The programs among the attributes of a loop or a branch."""
    attrs = () if node.parts is None else node.attrs.items()
    return {key: value for key, value in attrs if isinstance(value, Program)}


def with_body(
    node: Tensor, inputs: Sequence[Tensor], change: Callable[[Program], Program]
) -> Tensor | None:
    """The rule by which a pass reaches into a loop or a branch."""
    changed = {key: change(body) for key, body in bodies_of(node).items()}
    return apply(node.primitive, *inputs, **{**node.attrs, **changed}) if changed else None
