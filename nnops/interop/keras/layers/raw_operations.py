"""`TensorFlowOpLayer`, in which TensorFlow 2.0 to 2.3 store an operation as a node of a graph."""

from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops.graph import Tensor
from nnops.interop.keras.config import Config, snake_case
from nnops.interop.keras.layers.operations import TENSORFLOW, Function

_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
# Attributes that only repeat the inputs' types and number, or tune a kernel.
_IMPLIED = (
    "T Tidx Tperm Tshape Tdim Tmultiples Tpaddings Tlen Index SrcT N num Truncate "
    "incompatible_shape_error _output_shapes"
)


def _strided_slice(
    x: Any,
    begin: list[Any],
    end: list[Any],
    strides: list[Any],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit or new_axis_mask & bit:
            key.append(... if ellipsis_mask & bit else None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            bounds = None if begin_mask & bit else start, None if end_mask & bit else stop
            key.append(slice(*bounds, step))
    return TENSORFLOW["getitem"](x, key if key[1:] else key[0])


def _reduction(function: Callable[..., Tensor]) -> Function:
    return lambda x, axis, keep_dims=False: function(x, axis, keep_dims)


_SAME = (
    "Add Abs Exp Log Sqrt Rsqrt Square Tanh Sigmoid Relu Relu6 Elu Selu Softplus Softmax Erf Sin "
    "Cos Floor Sign Maximum Minimum Pow Equal NotEqual Less LessEqual Greater GreaterEqual "
    "LogicalAnd LogicalOr LogicalNot SquaredDifference Identity StopGradient ZerosLike ExpandDims "
    "Reshape Transpose Tile Pad LeakyRelu Shape"
)
_RAW: dict[str, Function] = {
    **{name: TENSORFLOW[snake_case(name)] for name in _SAME.split()},
    **{name: _reduction(getattr(K, name.lower())) for name in ("Sum", "Mean", "Max", "Min")},
    "AddV2": TENSORFLOW["add"],
    "Sub": TENSORFLOW["subtract"],
    "Mul": TENSORFLOW["multiply"],
    "RealDiv": K.divide,
    "FloorDiv": TENSORFLOW["floordiv"],
    "Neg": K.negative,
    "SelectV2": K.where,
    "Cast": lambda x, DstT: K.cast(x, DstT),
    "Squeeze": lambda x, squeeze_dims=None: K.squeeze(x, squeeze_dims or None),
    "StridedSlice": _strided_slice,
    "ConcatV2": lambda *inputs: TENSORFLOW["concat"](list(inputs[:-1]), inputs[-1]),
    "Pack": lambda *inputs, axis=0: TENSORFLOW["stack"](list(inputs), axis),
    "Unpack": TENSORFLOW["unstack"],
    "Split": lambda axis, x, num_split: TENSORFLOW["split"](x, num_split, axis),
    "MatMul": TENSORFLOW["matmul"],
    "BatchMatMulV2": lambda a, b, adj_x=False, adj_y=False: TENSORFLOW["matmul"](
        a, b, adj_x, adj_y
    ),
}


def read_node(config: Config) -> tuple[str, Function | None, Config, dict[int, Any]]:
    """The node's operation, its function, its attributes, and its constant inputs by position."""
    node = config["node_def"]
    attributes = {
        name: _attribute(value)
        for name, value in node.get("attr", {}).items()
        if name not in _IMPLIED.split()
    }
    constants = {int(at): value for at, value in (config.get("constants") or {}).items()}
    return node["op"], _RAW.get(node["op"]), attributes, constants


def _attribute(value: Config) -> Any:
    """A protobuf in JSON, which writes integers as strings and leaves an empty list out."""
    ((kind, content),) = value.items()
    if kind == "list":
        return [int(item) for item in content.get("i", [])]
    if kind == "type":
        return _DTYPES.get(content, content.removeprefix("DT_").lower())
    return int(content) if kind == "i" else content
