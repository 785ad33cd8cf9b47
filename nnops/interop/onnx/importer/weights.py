"""Which stored arrays are parameters, and with what roles. ONNX does not say, so their uses do."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnops import roles as R
from nnops.graph import Spec, Tensor, Variable, make_constant
from nnops.interop.onnx.importer.reading import Graph, Node, Value
from nnops.interop.onnx.standard import REARRANGING, RECURRENT

RoleType = type[R.Role]

_NORM = {1: R.NormScale, 2: R.NormShift}
# By operator, the inputs that are surely weights.
_WEIGHTS: dict[str, dict[int, RoleType]] = {
    **{name: {1: R.ConvKernel, 2: R.Bias} for name in ("Conv", "ConvTranspose")},
    **{name: {0: R.Weight, 1: R.Weight, 2: R.Bias} for name in ("Gemm", "MatMul")},
    **{name: {1: R.Weight, 2: R.Weight, 3: R.Bias, 7: R.Weight} for name in RECURRENT},
    **{f"{kind}Normalization": dict(_NORM) for kind in ("Layer", "RMS", "Group", "Instance")},
    "BatchNormalization": {
        **{1: R.BatchNormScale, 2: R.BatchNormShift},
        **{3: R.BatchNormMean, 4: R.BatchNormVariance},
    },
    "Einsum": dict.fromkeys(range(4), R.Weight),
    "PRelu": {1: R.Weight},
}
# The inputs that hold settings, masks or an input's statistics, which training must leave alone.
_SETTINGS = {
    **dict.fromkeys(
        ("Sub", "Div", "Pow", "Clip", "Pad", "Dropout", "RotaryEmbedding"), range(1, 4)
    ),
    **dict.fromkeys(("Resize", "Upsample", "OneHot"), range(1, 4)),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), range(2)),
    **dict.fromkeys(("Where", "Min", "Max", "Range", "Trilu"), range(3)),
    "Attention": range(3, 4),
}
_MASK_MAGNITUDE = 1e4  # an additive mask holds at least this, and a learned value never does


class _Use(NamedTuple):
    certainty: int  # the surest use decides
    role: RoleType | None  # `None` keeps the array a constant


_UNKNOWN, _LIKELY, _SETTING, _SURE = range(4)


class Weights:
    """Gives each stored array its one tensor: a variable for a weight, and else a constant."""

    def __init__(self, graph: Graph, parameters: Mapping[str, bool] | None) -> None:
        self._parameters = parameters
        self._uses: dict[Value, _Use] = {}
        self._tensors: dict[Value, Tensor] = {}
        # From the last node back, so that a use reaches through the nodes that only move an array.
        for node in reversed(list(graph.walk())):
            for value, use in self._uses_by(node):
                if value and use.certainty >= self._use(value).certainty:
                    self._uses[value] = use

    def _use(self, value: Value | None) -> _Use:
        return (value and self._uses.get(value)) or _Use(_UNKNOWN, R.Parameter)

    def _uses_by(self, node: Node) -> Iterator[tuple[Value | None, _Use]]:
        for position, value in enumerate(node.inputs):
            if node.op_type == "Concat":
                # A token joined to the activations is no matrix, though a product reads the whole.
                is_stored = all(map(_is_stored, node.inputs))
                yield value, self._use(node.outputs[0] if is_stored and node.outputs else None)
            elif node.op_type in REARRANGING and not position:
                yield from ((value, self._use(output)) for output in node.outputs)
            elif role := _WEIGHTS.get(node.op_type, {}).get(position):
                yield value, _Use(_SURE, role)
            elif position in _SETTINGS.get(node.op_type, ()):
                yield value, _Use(_SETTING, None)
            elif node.op_type in RECURRENT and position in (5, 6):
                yield value, _Use(_LIKELY, R.InitialState)
            elif node.op_type == "Gather" and not position:
                yield value, _Use(_LIKELY, R.EmbeddingWeight)
            elif node.op_type in ("Add", "Mul") and len(node.inputs) == 2:
                yield value, _affine_use(node, node.inputs[1 - position])

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            assert value.load
            array = value.load()
            if role := self._role(value, array):
                variable = Variable(array, Spec(array.shape, array.dtype), value.name)
                self._tensors[value] = R.add_roles(variable, role)
                if self._parameters and value.name in self._parameters:
                    variable.trainable = self._parameters[value.name]
            else:
                self._tensors[value] = make_constant(array)
        return self._tensors[value]

    def _role(self, value: Value, array: np.ndarray) -> RoleType | None:
        certainty, role = self._use(value)
        if array.dtype.kind != "f" or not array.size:
            return None
        if self._parameters is not None and not (role and issubclass(role, R.State)):
            return (role or R.Parameter) if value.name in self._parameters else None
        if not array.ndim or (role is R.InitialState and not array.any()):
            return None
        is_mask = role is not R.BatchNormVariance and not array.min() > -_MASK_MAGNITUDE
        is_learned = certainty == _SURE or (value.is_initializer and array.size > 1)
        return role if is_learned and not is_mask else None


def _made_by(value: Value | None) -> str | None:
    return value.producer.op_type if value and value.producer else None


def _is_stored(value: Value | None, depth: int = 4) -> bool:
    """Whether `value` is a stored array, or one that a few nodes have rearranged."""
    if value is None or value.producer is None:
        return bool(value and value.load)
    inputs = value.producer.inputs
    is_moved = depth > 0 and _made_by(value) in REARRANGING and bool(inputs)
    return is_moved and _is_stored(inputs[0], depth - 1)


def _affine_use(node: Node, other: Value | None) -> _Use:
    """The use of what `node` adds to `other`, or multiplies it by."""
    if node.op_type == "Mul":
        return _Use(_LIKELY, R.NormScale if _made_by(other) == "Div" else R.Weight)
    if other and other.producer and _made_by(other) == "Mul":
        is_norm = "Div" in map(_made_by, other.producer.inputs)
        return _Use(_LIKELY, R.NormShift if is_norm else R.Bias)
    is_dense = _made_by(other) in ("MatMul", "Conv") and any(
        value and value.is_initializer for value in node.inputs
    )
    return _Use(_SURE if is_dense else _LIKELY, R.Bias)
