"""Making variables and placeholders, and reading and writing values."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nnops.backend.functions import Function
from nnops.backend.updates import assigning, checked_variable
from nnops.errors import ArgumentError, import_optional
from nnops.graph import (
    Spec,
    Tensor,
    Variable,
    as_tensor,
    constant_value,
    make_constant,
    make_placeholder,
)
from nnops.graph.spec import as_array, as_dtype, as_shape
from nnops.graph.variable import alive_variables
from nnops.roles import Roles, add_roles

__all__ = [
    "variable",
    "placeholder",
    "constant",
    "variable_scope",
    "get_value",
    "set_value",
    "initialize_all_variables",
    "get_all_variables",
    "as_tf_variable",
]

_scope: ContextVar[str] = ContextVar("scope", default="")


@contextmanager
def variable_scope(name: str) -> Iterator[str]:
    """Prefix the names of the variables made inside with `name/`. Scopes nest."""
    if not isinstance(name, str) or not name.strip("/"):
        raise ArgumentError(f"a scope needs a name, got {name!r}")
    token = _scope.set(scoped(name.strip("/")))
    try:
        yield _scope.get()
    finally:
        _scope.reset(token)


def scoped(name: str) -> str:
    return f"{_scope.get()}/{name}" if _scope.get() else name


def computed(value: Any) -> Any:
    """Data as it is, and the present value of anything symbolic."""
    if isinstance(value, Variable):
        return value.read()
    return Function([], value)() if isinstance(value, Tensor) else value


def variable(value: Any, dtype: Any = None, name: str | None = None, roles: Roles = ()) -> Variable:
    """Make a variable that holds a copy of `value`: data, or a tensor's present value.

    Args:
        dtype: With `None`, floats become `floatX` and other data keeps its type.
        name: `None` is `"variable"`. Any enclosing `variable_scope` is put in front.
        roles: One of `K.role`, or several. By default an optimizer trains only a `Parameter`.
    """
    Tensor.on_tensorflow_use()
    dtype = None if dtype is None else as_dtype(dtype)
    array = np.array(as_array(computed(value), dtype), order="C")
    made = Variable(array, Spec(array.shape, array.dtype), scoped(name or "variable"))
    return add_roles(made, roles)


def placeholder(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """An input to be fed, of `floatX` by default. `None` in `shape` is an axis of any size."""
    Tensor.on_tensorflow_use()
    return make_placeholder(Spec(as_shape(shape), as_dtype(dtype)), name)


def constant(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor fixed to a copy of `value`. Floats become `floatX` unless `dtype` is given.

    Arrays and numbers become constants by themselves wherever a tensor is expected.
    """
    tensor = as_tensor(value, dtype)
    array = constant_value(tensor)
    return tensor if array is None else make_constant(array, name)


def get_value(x: Any) -> Any:
    """A copy of a variable's value, or a list of them for a list."""
    if isinstance(x, list | tuple):
        return [get_value(item) for item in x]
    return np.array(checked_variable(x, "get_value (K.eval computes any tensor)").read())


def set_value(x: Any, value: Any) -> None:
    """Assign to a variable, or to each of a list. Nothing is assigned unless every value fits."""
    several = isinstance(x, list | tuple)
    targets, values = (list(x), list(value)) if several else ([x], [value])
    if len(targets) != len(values):
        raise ArgumentError(f"set_value got {len(targets)} variables and {len(values)} values")
    arrays = [
        checked_variable(target, "set_value").checked(computed(new))
        for target, new in zip(targets, values, strict=True)
    ]
    with assigning:
        for target, array in zip(targets, arrays, strict=True):
            target.write(array)


def initialize_all_variables() -> None:
    """Change nothing: a variable has its value from the moment it is made or loaded.

    Programs may call this at any point; it never overwrites a restored or trained value.
    """


def get_all_variables(scope: str | None = None, name: str | None = None) -> list[Variable]:
    """The variables that are still alive, oldest first.

    Args:
        scope: Keep only those made anywhere under a scope of this name.
        name: Keep only those with this full name, or last part of it.
    """
    gc.collect()  # or a dropped model that is part of a reference cycle would still be listed
    found = alive_variables()
    if scope:
        found = [v for v in found if f"/{scope.strip('/')}/" in f"/{v.name}"]
    if name:
        found = [v for v in found if f"/{v.name}".endswith(f"/{name}")]
    return found


def as_tf_variable(x: Any) -> Any:
    """The `tf.Variable` behind a variable (a list for a list), for tapes and Keras optimizers.

    From then on a change to either shows in both.
    """
    if isinstance(x, list | tuple):
        return [as_tf_variable(item) for item in x]
    import_optional("tensorflow", "as_tf_variable")
    from nnops.engines import tensorflow as engine

    return engine.as_tf_variable(checked_variable(x, "as_tf_variable"))
