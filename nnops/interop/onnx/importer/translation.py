"""Running a graph's nodes through the table, and gathering all that goes wrong on the way."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, NNOpsError, ShapeError
from nnops.graph import Tensor
from nnops.graph.traversal import leaves, map_leaves
from nnops.interop.onnx.importer import limits, table
from nnops.interop.onnx.importer.evaluation import folded
from nnops.interop.onnx.importer.layout import Layout
from nnops.interop.onnx.importer.reading import Graph, Node, Value
from nnops.interop.onnx.importer.weights import Weights

Result = Tensor | tuple[Tensor, ...]  # a tuple is one of ONNX's sequences


class Problem(NamedTuple):
    subject: str  # an operator, or a kind of value
    name: str
    reason: str
    kind: type[Exception] = IncompatibleWeightsError

    @property
    def is_misfit(self) -> bool:
        """Whether shapes do not fit, so that no runtime could get past this."""
        return issubclass(self.kind, ShapeError)


class Incomplete(Exception):
    """A graph's outputs depend on something that is already among the problems."""

    def __init__(self, only_misfits: bool) -> None:
        self.only_misfits = only_misfits


class Undecided(Exception):
    """The branches of an `If` cannot be joined, so the graph must be tried with each."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Translation:
    """One attempt at a model. `choices` has the branch to take for each `If` that was undecided."""

    def __init__(self, weights: Weights, choices: Mapping[Node, bool]) -> None:
        self.problems: dict[Problem, None] = {}
        self._weights, self._choices = weights, choices
        self._values: dict[Value, Result | None] = {}  # `None` for one that has failed
        self._static: set[Tensor] = set()  # made of sizes and constants alone
        self._shared: dict[Any, Any] = {}  # what rows keep from one node to the next
        self._layout, self._steps = Layout(), 0

    def run(self, graph: Graph, inputs: Mapping[Value, Result | None]) -> list[Result]:
        self._values.update(inputs)
        for node in graph.nodes:
            self._steps += 1  # a body may be traced more than once, and so may those inside it
            limits.check(self._steps, 2 * limits.MAX_NODES, "its bodies take {} steps to trace")
            results = self._attempt(node)
            self._values.update((v, y) for v, y in zip(node.outputs, results, strict=False) if v)
        outputs = [self._value(value) for value in graph.outputs]
        if any(y is None for y in outputs):
            raise Incomplete(all(problem.is_misfit for problem in self.problems))
        return [y for y in outputs if y is not None]

    def _body(self, graph: Graph, *inputs: Result) -> list[Result]:
        if len(inputs) != len(graph.inputs):
            raise IncompatibleWeightsError(
                f"its body takes {len(graph.inputs)} inputs, but is given {len(inputs)}"
            )
        self._layout.keep(leaves(inputs))
        return self.run(graph, dict(zip(graph.inputs, inputs, strict=True)))

    def _value(self, value: Value) -> Result | None:
        if value not in self._values:
            self._values[value] = None
            if value.load is None:
                self._report(Problem("value", value.name, "it depends on itself"))
                return None
            try:
                self._values[value] = self._weights.tensor(value)
            except IncompatibleWeightsError as error:
                self._report(Problem("tensor", value.name, str(error)))
        return self._values[value]

    def _attempt(self, node: Node) -> Sequence[Result | None]:
        inputs = [self._value(value) if value else None for value in node.inputs]
        is_fed = all(x is not None or not v for x, v in zip(inputs, node.inputs, strict=True))
        try:
            if self._is_sound([node]) and is_fed:
                return self._translated(node, inputs)
        except Incomplete:
            pass
        except (Undecided, limits.OverLimit, MemoryError):
            raise
        except Exception as error:  # a damaged node can trip its row anywhere
            is_ours = isinstance(error, NNOpsError)
            reason = str(error) if is_ours else f"it is malformed ({type(error).__name__}: {error})"
            self._report(Problem(node.op_type, node.name, reason, type(error)))
        if node not in self._choices:
            self._is_sound(inner for body in node.bodies for inner in body.walk())
        return [None] * len(node.outputs)

    def _is_sound(self, nodes: Iterable[Node]) -> bool:
        found = [Problem(n.op_type, n.name, fault) for n in nodes for fault in table.faults(n)]
        self._report(*found)
        return not found

    def _report(self, *problems: Problem) -> None:
        self.problems.update(dict.fromkeys(problems))

    def _translated(self, node: Node, inputs: list[Result | None]) -> Sequence[Result]:
        row = table.row_for(node)
        assert row
        keywords = {
            key: functools.partial(self._body, value) if isinstance(value, Graph) else value
            for key, value in node.attributes.items()
        }
        extras = {"node": node, "choice": self._choices.get(node), "shared": self._shared}
        keywords |= {key: extras[key] for key in row.parameters & extras.keys()}
        given = [x for x in leaves(inputs) if x is not None]
        if row.widens and given[0].dtype == "float16":
            outputs = row.function(*_recast(inputs, "float16", "float32"), **keywords)
            outputs = _recast(outputs, "float32", "float16")
        else:
            outputs = row.function(*inputs, **keywords)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        if any(node.outputs[len(outputs) :]):
            raise IncompatibleWeightsError(
                f"it lists {len(node.outputs)} outputs, but gives {len(outputs)}"
            )
        is_static = node.op_type in ("Shape", "Size") or (
            not node.bodies and all(x in self._static or x.primitive == "constant" for x in given)
        )
        return self._tidied(node, outputs, is_static)

    def _tidied(self, node: Node, outputs: list[Result], is_static: bool) -> list[Result]:
        tensors = self._layout.settled(leaves(outputs))
        limits.check(len(self._layout), limits.MAX_PRIMITIVES, "it turns into {} primitives")
        for y in tensors:
            count = math.prod(filter(None, y.shape))
            limits.check(count, limits.MAX_ELEMENTS, f"{{}} elements come out of {node.name!r}")
        if is_static:
            self._static.update(tensors := list(map(folded, tensors)))
        remaining = iter(tensors)
        return map_leaves(lambda _: next(remaining), outputs)


def _recast(values: Any, old: str, new: str) -> Any:
    return map_leaves(lambda x: K.cast(x, new) if x is not None and x.dtype == old else x, values)
