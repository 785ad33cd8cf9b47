"""What several families of operators need."""

from collections.abc import Collection
from typing import Any, TypeVar

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.graph.compose import checked
from nnops.graph.spec import as_axis
from nnops.interop.onnx.importer.evaluation import Entry, is_known

Choice = TypeVar("Choice")


def one_of(value: Choice, choices: Collection[Choice], what: str) -> Choice:
    if value not in choices:
        raise IncompatibleWeightsError(f"{what}={value!r} is not one of {list(choices)}")
    return value


def at(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x` with one axis indexed."""
    return x[(*[slice(None)] * as_axis(axis, x.ndim), index)]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor of `rank`."""
    return vector[(..., *[None] * (rank - 1 - axis))]


def unreshaped(x: Tensor) -> Tensor:
    """What `x` was before it was reshaped, if it was."""
    return x.inputs[0] if x.primitive == "reshape" and x.origin is None else x


def larger(a: Entry, b: Entry) -> Entry:
    return max(a, b) if is_known(a) and is_known(b) else K.maximum(a, b)


def smaller(a: Entry, b: Entry) -> Entry:
    return min(a, b) if is_known(a) and is_known(b) else K.minimum(a, b)


def require(holds: Tensor, message: str, values: list[Tensor]) -> list[Tensor]:
    """`values`, whose computation raises `message` unless the boolean scalar `holds`."""
    zero = checked(K.constant(0, "int64"), holds, message)
    return [K.take(x[None], zero, axis=0) for x in values]
