"""Questions about an ONNX graph, answered by running only its data-moving nodes."""

import copy
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import Budget
from nnops.interop.onnx.standard import REARRANGING, onnx_module

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_MOVES = REARRANGING | {"Dropout", "Gather"}
_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Equal", "Where"}  # what shapes are computed with
_RUNNABLE = _MOVES | _BROADCASTS | {"Constant", "ConstantOfShape"}


@dataclass
class NotConstant(Exception):
    """A value depends on the model's inputs, or on a node that computes something."""

    name: str  # of that input, or of that node's output


class Graph:
    """A model's main graph, or the body of one of its nodes, which also sees the values around."""

    def __init__(self, model: "ModelProto", folder: Path | None) -> None:
        self.onnx = onnx_module()
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        if model.functions:
            # A function may name another opset only if its operators mean the same in both, but
            # the inliner passes over one that does.
            model = copy.deepcopy(model)
            for entry in (entry for each in model.functions for entry in each.opset_import):
                entry.version = self._opsets.setdefault(entry.domain, entry.version)
            model = onnx_module("onnx.inliner").inline_local_functions(model)
        self.model, self._folder = model, folder
        self._budget = Budget(0)
        self._route: tuple[tuple[int, int], ...] = ()  # node and attribute, from the main graph
        self.within: tuple[str, ...] = ()  # the types of those nodes
        self._initializers: ChainMap[str, TensorProto] = ChainMap()
        self.producers: ChainMap[str, NodeProto] = ChainMap()
        self._enter(model.graph)
        self.inputs = {value.name for value in model.graph.input} - set(self._initializers)

    def _enter(self, proto: "GraphProto") -> None:
        self.nodes = proto.node
        self._initializers = self._initializers.new_child({t.name: t for t in proto.initializer})
        self.producers = self.producers.new_child(
            {name: node for node in proto.node for name in node.output if name}
        )

    def walk(self) -> Iterator[tuple["Graph", "NodeProto"]]:
        """Each node that may run, here or in a body, with the graph that holds it."""
        for index, node in enumerate(self.nodes):
            yield self, node
            for at, item in enumerate(node.attribute):
                if item.HasField("g") and item.name != self._dead_branch(node):
                    body = copy.copy(self)
                    vars(body).pop("shapes", None)
                    body._route = (*self._route, (index, at))
                    body.within = (*self.within, node.op_type)
                    body._enter(item.g)
                    yield from body.walk()

    def _dead_branch(self, node: "NodeProto") -> str | None:
        if node.op_type == "If":
            with suppress(NotConstant):
                return "else_branch" if self.value(node.input[0]).all() else "then_branch"
        return None

    def attributes(self, node: "NodeProto") -> dict[str, Any]:
        return {item.name: self.onnx.helper.get_attribute_value(item) for item in node.attribute}

    def origins(self, name: str) -> set[str]:
        """The values whose elements, merely moved about, make up `name`."""
        origins, seen, pending = set(), set(), [name]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            node = self.producers.get(name)
            if node is not None and node.op_type in _MOVES:
                pending += node.input if node.op_type == "Concat" else node.input[:1]
            else:
                origins.add(name)
        return origins

    def route(self, name: str) -> Iterator["NodeProto"]:
        """The nodes that moved or masked the elements of `name`, last first."""
        for _ in self.producers:  # which bounds a cycle in a damaged file
            node = self.producers.get(name)
            if node is None or node.op_type not in _MOVES | {"Where", "ReverseSequence"}:
                return
            if node.op_type == "Concat" and len(node.input) > 1:
                return
            yield node
            name = node.input[node.op_type == "Where"]

    def is_constant(self, name: str) -> bool:
        nodes = map(self.producers.get, self.origins(name) - set(self._initializers))
        return all(node is not None and node.op_type == "Constant" for node in nodes)

    def is_zero(self, name: str) -> bool:
        node = self.producers.get(name)
        if node is not None and node.op_type == "ConstantOfShape":
            fill = self.attributes(node).get("value")
            return fill is None or not self._array(fill).any()
        try:
            return not self.value(name).any()
        except NotConstant:
            return False

    def value(
        self,
        name: str,
        given: Mapping[str, np.ndarray] | None = None,
        symbols: Mapping[str, int] | None = None,
    ) -> np.ndarray:
        """Evaluate `name` from constants and `given`. With `symbols`, unknown axes get sizes."""
        values = dict(given or {})

        def evaluate(name: str) -> np.ndarray:
            if name in values:
                return values[name]
            if name in self._initializers:
                return values.setdefault(name, self._array(self._initializers[name]))
            node = self.producers.get(name)
            if node is None or node.domain not in ("", "ai.onnx"):
                raise NotConstant(name)
            if node.op_type == "Shape":
                limits = self.attributes(node)
                shape = shape_of(node.input[0])[limits.get("start") : limits.get("end")]
                return np.array(shape, np.int64)
            if node.op_type not in _RUNNABLE:
                raise NotConstant(name)
            operands = {operand: evaluate(operand) for operand in node.input if operand}
            values.update(zip(node.output, self._run(node, operands), strict=False))
            is_cut = given and values[name].ndim > 2 and node.op_type in ("Slice", "Gather")
            if is_cut and values[name].shape == values[node.input[0]].shape:
                raise NotConstant(name)  # it keeps all of this sample, but may cut a longer one
            return values[name]

        def shape_of(name: str) -> list[int]:
            try:
                return list(evaluate(name).shape)
            except NotConstant:
                dimensions = self.shapes.get(name)
                if dimensions is None or symbols is None:
                    raise
                return [d if isinstance(d, int) else symbols.get(d, 2) for d in dimensions]

        return evaluate(name)

    def reserve(self, name: str, count: int) -> None:
        self._budget.spend(name, 8 * count)

    @cached_property
    def shapes(self) -> dict[str, list[int | str]]:
        """The inferred shape of each value, with a symbol (perhaps empty) for an unknown axis."""
        graphs = [self.onnx.shape_inference.infer_shapes(self.model, data_prop=True).graph]
        for index, at in self._route:
            graphs.append(graphs[-1].node[index].attribute[at].g)
        return {
            value.name: [d.dim_value or d.dim_param for d in value.type.tensor_type.shape.dim]
            for graph in graphs
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.HasField("shape")
        }

    def _array(self, tensor: "TensorProto") -> np.ndarray:
        if tensor.data_location == tensor.EXTERNAL:
            if self._folder is None:
                raise IncompatibleWeightsError(
                    "its weights are external data; pass the file's path"
                )
            # Loading changes the tensor in place; ONNX refuses a location outside the folder.
            tensor = type(tensor).FromString(tensor.SerializeToString())
        array = self.onnx.numpy_helper.to_array(tensor, str(self._folder or ""))
        self._budget.extend(array.nbytes)  # these bytes were really there
        return array

    def _run(self, node: "NodeProto", operands: dict[str, np.ndarray]) -> list[np.ndarray]:
        attributes = self.attributes(node)
        if node.op_type == "Constant":
            ((kind, value),) = attributes.items()
            if kind == "sparse_value":
                raise NotConstant(node.output[0])
            dtype = np.float32 if "float" in kind else None
            return [self._array(value) if kind == "value" else np.array(value, dtype)]
        inputs = [operands[name] for name in node.input if name]
        if node.op_type == "Dropout":
            if len(node.input) > 2 and node.input[2] and operands[node.input[2]].any():
                raise NotConstant(node.output[0])  # in training mode
            return inputs[:1]
        self.reserve(node.output[0], _output_size(node.op_type, inputs, attributes))
        if node.op_type in ("Squeeze", "Unsqueeze") and "axes" in attributes:
            reshape = np.squeeze if node.op_type == "Squeeze" else np.expand_dims
            return [reshape(inputs[0], tuple(attributes["axes"]))]
        reference = onnx_module("onnx.reference")
        port = self.onnx.helper.make_empty_tensor_value_info
        ends = list(map(port, operands)), list(map(port, node.output))
        graph = self.onnx.helper.make_graph([node], "node", *ends)
        return reference.ReferenceEvaluator(graph, opsets=self._opsets).run(None, operands)


def _output_size(op_type: str, inputs: list[np.ndarray], attributes: dict[str, Any]) -> int:
    """How many elements a node would allocate, found without running it."""
    first = inputs[0]
    if op_type == "ConstantOfShape":
        return math.prod(first.tolist())
    if op_type == "Expand":
        return math.prod(np.broadcast_shapes(first.shape, tuple(inputs[1].tolist())))
    if op_type == "Tile":
        return first.size * math.prod(inputs[1].tolist())
    if op_type == "Gather":
        return inputs[1].size * first.size // max(first.shape[attributes.get("axis", 0)], 1)
    if op_type in _BROADCASTS:
        return math.prod(np.broadcast_shapes(*(value.shape for value in inputs)))
    return sum(value.size for value in inputs)
