"""A graph as data: a list of primitives and op calls that can be replayed on new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnops.errors import ArgumentError, ShapeError
from nnops.graph import PRIMITIVES, Spec, Tensor, Variable, apply, is_placeholder, make_placeholder
from nnops.graph.traversal import (
    leaves,
    map_leaves,
    map_tensors,
    post_order,
    tensors_in,
    with_tensors,
)
from nnops.module import structure
from nnops.module.op import Op, place, type_name
from nnops.module.signature import Arguments


@dataclass(eq=False)
class Call:
    """One call of an op. `results` describes its tensors."""

    op: Op
    arguments: Arguments
    training: bool | None
    results: list[Spec]


@dataclass(frozen=True)
class Origin:
    """Marks a tensor as result number `position` of a call."""

    call: Call
    position: int

    @property
    def place(self) -> str:
        return place(self.call.op)

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in(self.call.arguments)

    def objection(self, inputs: list[Tensor], training: bool) -> ShapeError | None:
        """What the op has against this call, given `inputs` whose sizes are known."""
        fresh = [make_placeholder(x.spec) for x in inputs]
        mode = training if self.call.training is None else self.call.training
        try:
            self.call.op._try_out(with_tensors(self.call.arguments, fresh), mode)
        except Exception as error:  # Any other comes of the placeholders, which have no values.
            return error if isinstance(error, ShapeError) else None
        return None


@dataclass(frozen=True)
class Ref:
    """A value by number. The inputs come first, then each step's results in turn."""

    index: int


@dataclass(frozen=True, eq=False)
class Apply:
    primitive: str
    inputs: tuple[int, ...]
    attrs: dict[str, Any]


Step = Tensor | Apply | Call  # a tensor here is a variable or a constant


def steps_between(inputs: Sequence[Tensor], outputs: Any) -> list[Any]:
    """The tensors and calls that lead from `inputs` to `outputs`, without entering any op."""
    cut = set(inputs)

    def needs(node: Any) -> Sequence[Any]:
        if isinstance(node, Call):
            return tensors_in(node.arguments)
        return () if node in cut else node.inputs if node.origin is None else [node.origin.call]

    return [node for node in post_order(tensors_in(outputs), needs) if node not in cut]


def reached_by(steps: Sequence[Step]) -> list[Op | Variable]:
    found = [step for step in steps if isinstance(step, Call | Variable)]
    return [step.op if isinstance(step, Call) else step for step in found]


def fill(template: Any, values: Sequence[Tensor]) -> Any:
    return map_leaves(lambda leaf: values[leaf.index] if isinstance(leaf, Ref) else leaf, template)


@dataclass(eq=False)
class Trace:
    inputs: list[Spec]
    steps: list[Step]
    outputs: Any  # nested lists, tuples and dicts of `Ref`s

    @classmethod
    def of(cls, inputs: Sequence[Tensor], outputs: Any) -> "Trace":
        number: dict[Any, int] = {tensor: i for i, tensor in enumerate(inputs)}
        steps: list[Step] = []
        count = len(inputs)

        def refs(value: Any) -> Any:
            return map_tensors(lambda tensor: Ref(number[tensor]), value)

        for node in steps_between(inputs, outputs):
            if isinstance(node, Tensor) and node.origin is not None:
                number[node] = number[node.origin.call] + node.origin.position
                continue
            if isinstance(node, Call):
                steps.append(Call(node.op, refs(node.arguments), node.training, node.results))
            elif is_placeholder(node):
                raise ArgumentError(f"depends on {node!r}, which is not among its inputs")
            elif node.inputs:
                operands = tuple(number[x] for x in node.inputs)
                steps.append(Apply(node.primitive, operands, dict(node.attrs)))
            else:
                steps.append(node)
            number[node] = count
            count += len(node.results) if isinstance(node, Call) else 1
        return cls([tensor.spec for tensor in inputs], steps, refs(outputs))

    @property
    def is_opaque(self) -> bool:
        """Such traces never compare equal, and a file refuses them by name."""
        return any(isinstance(step, Apply) and step.primitive == "opaque" for step in self.steps)

    def placeholders(self) -> list[Tensor]:
        return [make_placeholder(spec) for spec in self.inputs]

    def run(self, inputs: Sequence[Tensor], call: Callable[[Call, Arguments], list[Tensor]]) -> Any:
        """The outputs for new inputs. `call` gives the results of each step that calls an op."""
        values = list(inputs)
        for step in self.steps:
            if isinstance(step, Call):
                values += call(step, fill(step.arguments, values))
            elif isinstance(step, Apply):
                operands = [values[i] for i in step.inputs]
                values.append(apply(step.primitive, *operands, **step.attrs))
            else:
                values.append(step)
        return fill(self.outputs, values)

    def same_as(self, other: "Trace") -> bool:
        steps, others = (list(map(_fingerprint, trace.steps)) for trace in (self, other))
        return steps == others and leaves(self.outputs) == leaves(other.outputs)


def _fingerprint(step: Step) -> object:
    if isinstance(step, Variable):
        return id(step)
    if isinstance(step, Tensor):
        return step.spec, step.attrs["value"].tobytes()
    if isinstance(step, Apply):
        return step.primitive, step.inputs, PRIMITIVES[step.primitive].stored_attrs(step.attrs)
    op = step.op
    if structure.all_variables(op):
        return id(op), repr(step.arguments), step.training
    # Code may make an op without variables afresh at each call. Any equal one will then do.
    settings = {k: v for k, v in op._record.arguments.items() if not callable(v) and k != "name"}
    return type_name(op), op.name, repr([settings, step.arguments]), step.training
