"""Collects ONNX nodes and constants, and assembles those that the outputs need into a model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from nnops import __version__
from nnops.errors import import_optional
from nnops.graph import Spec

OPSET, IR_VERSION = 18, 8
_ALIGNMENT = 4096  # lets a runtime map external weights instead of copying them


@dataclass(frozen=True)
class Port:
    """An input or output of the model. A size is a number, a symbol or `None`."""

    name: str
    shape: Sequence[int | str | None]
    dtype: np.dtype


class Builder:
    """Values are ONNX names. Wherever an operand is an array or a list, it becomes a constant."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", "Exporting to ONNX", "onnx")
        self.constants: dict[str, np.ndarray] = {}
        self._nodes: list[Any] = []
        self._serial = itertools.count()

    def constant(self, value: Any, dtype: Any = None, label: str = "constant") -> str:
        name = f"{label}:{next(self._serial)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def ops(self, op_type: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs."""
        inputs = list(map(self._operand, operands))
        name = f"{op_type}_{next(self._serial)}"
        outputs = [f"{name}:{position}" for position in range(count)]
        self._nodes.append(self.onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def _operand(self, value: Any) -> str:
        dtype = np.int64 if isinstance(value, list | tuple) else None
        return value if isinstance(value, str) else self.constant(value, dtype)

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        return self.ops(op_type, 1, *operands, **attributes)[0]

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=self.element_type(dtype))

    def size(self, value: str, axis: int) -> str:
        """The size of one axis, as a vector of length 1."""
        return self.op("Shape", value, start=axis, end=axis + 1)

    def element_type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def subgraph(
        self, function: Callable[..., list[str]], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> Any:
        """A graph of the nodes that `function` adds, given a name for each of the `inputs`."""
        outer, self._nodes, stem = self._nodes, [], f"body_{next(self._serial)}"
        given = [Port(f"{stem}:{i}", *spec) for i, spec in enumerate(inputs)]
        results = [self.op("Identity", y) for y in function(*(port.name for port in given))]
        made = [Port(name, *spec) for name, spec in zip(results, outputs, strict=True)]
        nodes, self._nodes = _needed(self._nodes, set(results)), outer
        ports = list(map(self._value_info, given)), list(map(self._value_info, made))
        return self.onnx.helper.make_graph(nodes, stem, *ports)

    def finish(self, outputs: Mapping[str, str]) -> None:
        """Give values their public names, and drop whatever those do not need."""
        for name, value in outputs.items():
            self._nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self._nodes = _needed(self._nodes, needed := set(outputs))
        self.constants = {name: array for name, array in self.constants.items() if name in needed}

    def model(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        external: tuple[str, IO[bytes]] | None = None,
    ) -> Any:
        """The `ModelProto`. Large constants go to `external`, a file name and its open file."""
        helper = self.onnx.helper
        ports = list(map(self._value_info, inputs)), list(map(self._value_info, outputs))
        model = helper.make_model(
            helper.make_graph(self._nodes, "nnops", *ports),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="nnops",
            producer_version=__version__,
        )
        for name, array in self.constants.items():
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=self.element_type(array.dtype)
            )
            if external is None or array.nbytes < 1024:  # shape inference reads the small ones
                tensor.raw_data = array.tobytes()
                continue
            location, file = external
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.data_location = tensor.EXTERNAL
            extent = {"location": location, "offset": file.tell(), "length": array.nbytes}
            for key, value in extent.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).data)
        return model

    def _value_info(self, port: Port) -> Any:
        element_type = self.element_type(port.dtype)
        return self.onnx.helper.make_tensor_value_info(port.name, element_type, port.shape)


def _needed(nodes: Sequence[Any], names: set[str]) -> list[Any]:
    """The nodes that lead to `names`, to which all that they read is added."""
    kept = []
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(_reads(node))
            kept.append(node)
    return kept[::-1]


def _reads(node: Any) -> list[str]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]
