"""The values in a Keras config as plain data, and the types that say which of them are known."""

import math
import types
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from nnops.graph import Tensor
from nnops.interop.keras.config import Config

Count = Annotated[int, lambda n: 0 < n < 2**31]
Width = Annotated[int, lambda n: 0 <= n < 2**31]
Rate = Annotated[float, lambda rate: 0 <= rate < 1]
Sizes = Count | list[Count]
Axes = int | list[int]
Numbers = Annotated[Any, lambda value: _are_numbers(value)]
DataFormat = Literal["channels_last", "channels_first"] | None
Activation = Annotated[Callable[[Tensor], Tensor], "a name, or a layer without weights"]


def plain(value: Any) -> Any:
    """`value` without the wrappers in which Keras stores tuples, arrays and slices."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = value.get("class_name"), value.get("config", value.get("items"))
    if kind in ("__tuple__", "__numpy__", "__tensor__", "__slice__", "TensorShape"):
        return plain(content.get("value", content) if isinstance(content, dict) else content)
    if kind == "__ellipsis__":
        return ...
    if value.keys() == {"type", "value"}:  # an array, in Keras 2.0 to 2.2
        return plain(value["value"])
    if value.keys() == {"start", "stop", "step"}:
        return slice(*(plain(value[key]) for key in ("start", "stop", "step")))
    return value if kind else {key: plain(item) for key, item in value.items()}


def conforms(value: Any, hint: Any) -> bool:
    """Whether `value`, which is plain data, is of the type `hint`."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return conforms(value, parts[0]) and bool(parts[1](value))
    if origin in (Union, types.UnionType):
        return any(conforms(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(conforms(item, parts[0]) for item in value)
    if hint is bool:
        return isinstance(value, int) and value in (0, 1)
    if hint is int:
        return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63
    if hint is float:
        return conforms(value, int) or (isinstance(value, float) and not math.isnan(value))
    return hint is Any or isinstance(value, origin or hint)


def dtype_name(value: Any) -> str | None:
    """The name of a dtype or a dtype policy. A quantized policy's is no dtype's."""
    if not isinstance(value, dict):
        return None if value is None else str(getattr(value, "name", value))
    policy: Config = value.get("config") or {}
    return str(policy.get("name") or policy.get("mode") or value.get("class_name"))


def _are_numbers(value: object) -> bool:
    return all(map(_are_numbers, value)) if isinstance(value, list) else conforms(value, float)
