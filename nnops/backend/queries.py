"""Questions about tensors and graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nnops.graph import Shape, Tensor, Variable, is_placeholder, topological_order
from nnops.graph.traversal import tensors_in
from nnops.roles import Parameter, has_roles

__all__ = [
    "ComputationGraph",
    "is_tensor",
    "is_variable",
    "is_trainable_variable",
    "is_placeholder",
    "is_operation",
    "get_shape",
    "ndim",
]


def is_tensor(x: object) -> bool:
    """Whether `x` is a symbolic tensor of any kind."""
    return isinstance(x, Tensor)


def is_variable(x: object) -> bool:
    """Whether `x` is a `Variable`."""
    return isinstance(x, Variable)


def is_trainable_variable(x: object) -> bool:
    """Whether `x` is a float variable that is neither frozen nor state."""
    return isinstance(x, Variable) and x.is_learned


def is_operation(x: object) -> bool:
    """Whether `x` is computed from other tensors, or is a set of updates from an optimizer."""
    if isinstance(x, list) and x:
        return all(
            isinstance(pair, tuple) and len(pair) == 2 and is_variable(pair[0]) for pair in x
        )
    return isinstance(x, Tensor) and bool(x.inputs)


def get_shape(x: Any) -> Shape:
    """The static shape, with `None` for an axis whose size is not yet known."""
    return x.shape if isinstance(x, Tensor) else Shape(np.shape(x))


def ndim(x: Any) -> int:
    """The number of axes of a tensor or an array."""
    return len(get_shape(x))


class ComputationGraph:
    """What `outputs`, a tensor or a list or dict of them, depend on in either mode.

    Each list has a stable order and no repeats.

    Attributes:
        outputs (list[Tensor]): The given tensors.
        placeholders (list[Tensor]): The inputs that they need.
        variables (list[Variable]): The variables that they use.
    """

    def __init__(self, outputs: Any) -> None:
        is_collection = isinstance(outputs, Iterable) and not isinstance(outputs, Tensor | dict)
        self.outputs = tensors_in(list(outputs) if is_collection else outputs)
        nodes = topological_order(self.outputs)
        self.placeholders = list(filter(is_placeholder, nodes))
        self.variables = [node for node in nodes if isinstance(node, Variable)]

    @property
    def parameters(self) -> list[Variable]:
        """The variables with the role `Parameter`."""
        return [variable for variable in self.variables if has_roles(variable, Parameter)]

    @property
    def trainable_parameters(self) -> list[Variable]:
        """The parameters that are not frozen."""
        return [parameter for parameter in self.parameters if parameter.is_learned]
