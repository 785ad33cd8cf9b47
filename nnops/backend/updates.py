"""Pairs of a variable and its new value, checked."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, Update, Variable, as_tensor
from nnops.graph.spec import compatible
from nnops.graph.variable import lock_across_forks

# Whatever assigns takes turns, since two functions may share the variables that they update.
assigning = lock_across_forks()


def checked_variable(value: object, action: str) -> Variable:
    if not isinstance(value, Variable):
        raise DTypeError(f"{action} needs a variable, got {value!r}")
    return value


def checked_update(target: object, value: Any) -> tuple[Variable, Tensor]:
    """A variable, and its new value in its dtype."""
    variable = checked_variable(target, "an update")
    if isinstance(value, Tensor) and not np.can_cast(value.dtype, variable.dtype, "same_kind"):
        raise DTypeError(f"the update of {variable!r} is {value.dtype}; convert it with K.cast")
    new = as_tensor(value, variable.dtype)
    if not compatible(variable.shape, new.shape):
        raise ShapeError(f"the update of {variable!r} has shape {new.shape}")
    return variable, new


class Updates(list[Update]):
    """An optimizer's step. Among a function's outputs it is assigned, and leaves a `None`."""


def as_updates(updates: object) -> list[Update]:
    """Checked `(variable, new value)` pairs from a dict, a pair, or nested lists of those."""
    checked: dict[Variable, Tensor] = {}
    pending = [updates]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending.extend(reversed(list(item.items())))
        elif isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], Tensor):
            variable, new = checked_update(*item)
            if checked.setdefault(variable, new) is not new:
                raise ArgumentError(f"{variable!r} is updated twice in one step")
        elif isinstance(item, Iterable) and not isinstance(item, Tensor | np.ndarray | str):
            pending.extend(reversed(list(item)))
        elif item is not None:
            raise DTypeError(f"updates are (variable, new value) pairs, got {item!r}")
    return list(checked.items())
