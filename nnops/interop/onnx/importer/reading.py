"""A model's protobuf as plain graphs: names resolved, functions written out, nodes in order."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import post_order
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.tensors import Store
from nnops.interop.onnx.standard import onnx_module
from nnops.interop.refusals import refuse

if TYPE_CHECKING:
    from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@dataclass(eq=False)
class Value:
    """A graph's input, a node's output, or a stored array that `load` reads."""

    name: str
    producer: "Node | None" = None
    load: Callable[[], np.ndarray] | None = None
    is_initializer: bool = False


@dataclass(eq=False)
class Node:
    op_type: str  # with its domain in front, unless that is ONNX's own
    name: str
    opset: int | None
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    attribute_types: dict[str, int] = field(default_factory=dict)

    @property
    def bodies(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def needs(self) -> list[Value]:
        captured = (value for body in self.bodies for value in body.captured)
        return [*filter(None, self.inputs), *captured]

    def has_output(self, position: int) -> bool:
        return any(self.outputs[position : position + 1])


@dataclass(eq=False)
class Graph:
    """`nodes` are those that the outputs need, each after its inputs."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    captured: list[Value]  # what the nodes read and do not compute

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


@dataclass(frozen=True)
class _Scope:
    """What names mean in a graph or a function."""

    values: MutableMapping[str, Value | None]
    opsets: Mapping[str, int]
    arguments: Mapping[str, tuple[int, Any]]  # the calling node's attributes, with their types
    depth: int = 0


def read(model: "ModelProto", store: Store) -> Graph:
    if not model.HasField("graph"):
        raise IncompatibleWeightsError("it holds no graph")
    return _Reader(model, store).graph(model.graph, _Scope({}, _opsets(model), {}))


def _opsets(owner: "ModelProto | FunctionProto") -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, model: "ModelProto", store: Store) -> None:
        self._onnx, self._store = onnx_module(), store
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._count = 0.0

    def graph(self, proto: "GraphProto", outer: _Scope) -> Graph:
        own: dict[str, Value | None] = {port.name: Value(port.name) for port in proto.input}
        inputs = [value for value in own.values() if value]
        for tensor in proto.initializer:
            value = own[tensor.name] = own.get(tensor.name) or Value(tensor.name)
            value.load, value.is_initializer = self._store.loader(tensor), True
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            own[name] = Value(name, load=partial(refuse, "sparse tensors are not supported"))
        self._spend(len(own) + len(proto.output))
        scope = replace(outer, values=ChainMap(own, outer.values), depth=outer.depth + 1)
        nodes = set(self._nodes(proto.node, scope, own))
        outputs = [self._required(port.name, scope) for port in proto.output]

        def producers(values: Iterable[Value]) -> list[Node]:
            return [v.producer for v in values if v.producer and v.producer in nodes]

        ordered = post_order(producers(outputs), lambda node: producers(node.needs))
        used = dict.fromkeys([*outputs, *(value for node in ordered for value in node.needs)])
        return Graph(inputs, outputs, ordered, [v for v in used if v.producer not in nodes])

    def _nodes(
        self, protos: Iterable["NodeProto"], scope: _Scope, own: dict[str, Value | None]
    ) -> list[Node]:
        limits.check(scope.depth, limits.MAX_NESTING, "its bodies and functions nest {} deep")
        # Outputs come first, since some exporters do not sort their nodes.
        for proto in protos:
            self._spend(len(proto.input) + len(proto.output), nodes=1)
            for name in filter(None, proto.output):
                if name in own:
                    raise IncompatibleWeightsError(f"it is damaged: {name!r} is defined twice")
                own[name] = Value(name)
        return [node for proto in protos for node in self._node(proto, scope)]

    def _node(self, proto: "NodeProto", scope: _Scope) -> list[Node]:
        domain = _domain(proto.domain)
        inputs = [self._optional(name, scope) for name in proto.input]
        outputs = [self._optional(name, scope) for name in proto.output]
        attributes = self._attributes(proto.attribute, scope)
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            return self._called(function, inputs, outputs, attributes, scope)
        op_type = f"{domain}.{proto.op_type}" if domain else proto.op_type
        name = proto.name or next(filter(None, proto.output), "")
        node = Node(op_type, name, scope.opsets.get(domain), inputs, outputs)
        for key, (kind, value) in attributes.items():
            node.attribute_types[key], node.attributes[key] = kind, value
        for value in filter(None, outputs):
            if op_type == "Constant":
                value.load = _constant(node.attributes)
            else:
                value.producer = node
        return [node]

    def _called(
        self,
        function: "FunctionProto",
        inputs: list[Value | None],
        outputs: list[Value | None],
        attributes: dict[str, tuple[int, Any]],
        caller: _Scope,
    ) -> list[Node]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise IncompatibleWeightsError(
                f"it calls the function {function.name!r} with too many inputs or outputs"
            )
        self._spend(len(function.input))
        own = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = _Scope(own, {**caller.opsets, **_opsets(function)}, {}, caller.depth + 1)
        defaults = self._attributes(function.attribute_proto, scope)
        scope = replace(scope, arguments=defaults | attributes)
        nodes = self._nodes(function.node, scope, own)
        for name, value in zip(function.output, outputs, strict=False):
            if value:
                result = self._required(name, scope)
                value.producer = Node("Identity", value.name, 13, [result], [value])
                nodes.append(value.producer)
        return nodes

    def _attributes(
        self, protos: Iterable["AttributeProto"], scope: _Scope
    ) -> dict[str, tuple[int, Any]]:
        found = {}
        for item in protos:
            self._spend(1 + len(item.ints) + len(item.floats) + len(item.strings) + len(item.s))
            if not item.ref_attr_name:
                found[item.name] = item.type, self._attribute(item, scope)
            elif item.ref_attr_name in scope.arguments:
                found[item.name] = scope.arguments[item.ref_attr_name]
        return found

    def _attribute(self, item: "AttributeProto", scope: _Scope) -> Any:
        """A tensor comes as a function that reads it."""
        if item.type == item.GRAPH:
            return self.graph(item.g, scope)
        if item.type == item.TENSOR:
            return self._store.loader(item.t)
        if item.type == item.STRING:
            return item.s.decode(errors="replace")
        if item.type == item.STRINGS:
            return [text.decode(errors="replace") for text in item.strings]
        return self._onnx.helper.get_attribute_value(item)

    def _optional(self, name: str, scope: _Scope) -> Value | None:
        if name and name not in scope.values:
            raise IncompatibleWeightsError(f"it is damaged: nothing defines {name!r}")
        return scope.values[name] if name else None

    def _required(self, name: str, scope: _Scope) -> Value:
        if (value := self._optional(name, scope)) is None:
            raise IncompatibleWeightsError(f"it is damaged: the output {name!r} has no value")
        return value

    def _spend(self, entries: int, nodes: int = 0) -> None:
        """A long list counts as several nodes, since a function repeats it at each call."""
        self._count += nodes + entries / 64
        limits.check(int(self._count), limits.MAX_NODES, "it expands to at least {} nodes")


def _constant(attributes: Mapping[str, Any]) -> Callable[[], np.ndarray]:
    if len(attributes) == 1:
        ((key, value),) = attributes.items()
        if key == "value" and callable(value):
            return value
        if key in _LITERALS:
            return partial(np.array, value, _LITERALS[key])
    return partial(refuse, f"a Constant given by {list(attributes)} is not supported")
