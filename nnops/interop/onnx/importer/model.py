"""From a file or a `ModelProto` to a `Model`, or to one error that lists every obstacle."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from nnops.errors import ArgumentError, IncompatibleWeightsError, ShapeError
from nnops.graph import Spec, Tensor, make_constant, make_placeholder
from nnops.graph.spec import Shape, as_array, as_shape, compatible
from nnops.interop.onnx.importer import limits, operators, reading  # noqa: F401 (fills the table)
from nnops.interop.onnx.importer.reading import Graph, Node, Value
from nnops.interop.onnx.importer.tensors import Store, dtype_of
from nnops.interop.onnx.importer.translation import Incomplete, Problem, Translation, Undecided
from nnops.interop.onnx.importer.weights import Weights
from nnops.interop.onnx.standard import load
from nnops.interop.refusals import HintError
from nnops.ops import Model

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

Shapes = Mapping[str, Sequence[int | None]]
Inputs = dict[Value, Tensor | None]  # `None` for one that is refused

_NAMES_SHOWN = 3


def import_onnx(
    source: "Path | ModelProto",
    constants: Mapping[str, ArrayLike] | None = None,
    input_shapes: Shapes | None = None,
    name: str | None = None,
    parameters: Mapping[str, bool] | None = None,
) -> Model:
    """`parameters` names the learned arrays, if the caller knows them, and which are trainable."""
    if isinstance(source, Path):
        proto, store = load(source), Store(source, source.stat().st_size)
    else:
        proto, store = source, Store(None, source.ByteSize())
    with closing(store):
        graph = reading.read(proto, store)
        inputs, problems = _inputs(graph, proto.graph.input, constants or {}, input_shapes or {})
        outputs = _Search(graph, inputs, Weights(graph, parameters), problems).outputs()
    fed = [x for x in inputs.values() if x is not None and x.primitive == "placeholder"]
    if not fed or not outputs:
        raise IncompatibleWeightsError("a model needs an output, and an input that is not fixed")
    name = name or (source.stem if isinstance(source, Path) else None)
    return Model(
        fed if fed[1:] else fed[0], outputs if outputs[1:] else outputs[0], name, keys_by_name=True
    )


def _inputs(
    graph: Graph,
    ports: Iterable["ValueInfoProto"],
    constants: Mapping[str, ArrayLike],
    shapes: Shapes,
) -> tuple[Inputs, list[Problem]]:
    """An input with a stored value is a weight, unless `constants` gives it another."""
    by_name = {port.name: port for port in ports}
    fed = [value.name for value in graph.inputs if not value.load]
    for what, given, allowed in ("constants", constants, by_name), ("input_shapes", shapes, fed):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{what} must be a dict by input name, got {type(given).__name__}")
        if unknown := [key for key in given if key not in allowed]:
            raise ArgumentError(f"{what} names {unknown[0]!r}, but the model's inputs are {fed}")
    inputs: Inputs = {}
    problems = []
    for value in graph.inputs:
        if value.name in constants or not value.load:
            try:
                port = by_name[value.name]
                inputs[value] = _input(port, constants.get(value.name), shapes.get(value.name))
            except IncompatibleWeightsError as error:
                inputs[value] = None
                problems.append(Problem("input", value.name, str(error), type(error)))
    return inputs, problems


def _input(
    port: "ValueInfoProto", constant: ArrayLike | None, given: Sequence[int | None] | None
) -> Tensor:
    if not port.type.HasField("tensor_type"):
        raise IncompatibleWeightsError("it is not a plain tensor")
    declared, shape = port.type.tensor_type, None
    dtype = dtype_of(declared.elem_type)
    if declared.HasField("shape"):  # Exporters write an open size as a name, as nothing or as -1.
        sizes = (d.dim_value if d.HasField("dim_value") else -1 for d in declared.shape.dim)
        shape = as_shape([size if size >= 0 else None for size in sizes])
    if constant is not None:
        array = np.array(as_array(constant, dtype, f"the constant {port.name!r}"))
        _narrowed(shape, Shape(array.shape), f"the constant {port.name!r}")
        return make_constant(array)
    if given is not None:
        shape = _narrowed(shape, as_shape(given), f"the shape given for {port.name!r}")
    if shape is None:
        raise HintError("its rank is open; give its shape with input_shapes=")
    count = math.prod(filter(None, shape))
    limits.check(count, limits.MAX_ELEMENTS, f"{{}} elements are declared for {port.name!r}")
    return make_placeholder(Spec(shape, dtype), port.name)


def _narrowed(declared: Shape | None, given: Shape, what: str) -> Shape:
    if declared is None:
        return given
    if not compatible(declared, given):
        raise ShapeError(f"{what} must fit the model's {declared}, got {given}")
    return Shape(m if n is None else n for m, n in zip(declared, given, strict=True))


class _Search:
    """Finds the one way through a graph's undecided branches in which all shapes fit.

    PyTorch writes `squeeze` on an open size as an `If` whose branches differ in rank. As a rule the
    nodes after it can take only one of them.
    """

    def __init__(
        self, graph: Graph, inputs: Inputs, weights: Weights, problems: list[Problem]
    ) -> None:
        self._graph, self._inputs, self._problems = graph, inputs, problems
        self._weights, self._attempts = weights, 0
        self._misfits: list[Problem] = []

    def outputs(self) -> list[Tensor]:
        found = self._with({})
        if found is None or self._problems:
            raise _refusal(self._problems or self._misfits)
        return found

    def _with(self, choices: dict[Node, bool]) -> list[Tensor] | None:
        self._attempts += 1
        what = "its branches depend on open sizes (give input_shapes=), and need {} attempts"
        limits.check(self._attempts, limits.MAX_ATTEMPTS, what)
        translation = Translation(self._weights, choices)
        try:
            results = translation.run(self._graph, self._inputs)
        except Undecided as fork:
            return self._with_either(choices, fork.node)
        except Incomplete as failure:
            if failure.only_misfits:
                self._misfits = self._misfits or list(translation.problems)
            else:
                self._problems += translation.problems
            return None
        for value, y in zip(self._graph.outputs, results, strict=True):
            if not isinstance(y, Tensor):
                self._problems.append(Problem("output", value.name, "it is not a plain tensor"))
        return [y for y in results if isinstance(y, Tensor)]

    def _with_either(self, choices: dict[Node, bool], node: Node) -> list[Tensor] | None:
        first = self._with(choices | {node: True})
        second = None if self._problems else self._with(choices | {node: False})
        if first is not None and second is not None:
            reason = (
                "its branches give different ranks or types, and which one runs is not known at "
                "import; decide it with input_shapes= or constants="
            )
            self._problems.append(Problem(node.op_type, node.name, reason, HintError))
        return second if first is None else first


def _refusal(problems: list[Problem]) -> IncompatibleWeightsError:
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for subject, name, reason, _ in problems:
        groups.setdefault((subject, reason), {})[name] = None
    lines = []
    for (subject, reason), names in groups.items():
        shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
        rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"\n  {subject} {shown}{rest}: {reason}")
    error = HintError if any(p.kind is HintError for p in problems) else IncompatibleWeightsError
    return error(f"these parts of it stand in the way:{''.join(lines)}")
