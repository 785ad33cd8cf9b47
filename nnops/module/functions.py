"""What an op may be given in place of another op: a function, or the name of one."""

import sys
from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError
from nnops.module import registry
from nnops.module.op import Op

OpLike = str | Callable[..., Any]
Activation = OpLike | None

_ACTIVATIONS = (
    "linear relu leaky_relu relu6 elu selu gelu silu softplus softsign sigmoid tanh "
    "softmax log_softmax"
)
# Files store these by name.
NAMED_FUNCTIONS: dict[str, Callable[..., Any]] = {n: getattr(K, n) for n in _ACTIVATIONS.split()}


def function_name(function: object) -> str | None:
    """The name of a built-in activation, given it or TensorFlow's function of that name."""
    tf_nn = getattr(sys.modules.get("tensorflow"), "nn", None)
    for name, ours in NAMED_FUNCTIONS.items():
        if function is ours or function is getattr(tf_nn, name, ours):
            return name
    return None


def named_function(value: Any) -> Any:
    """The built-in activation that `value` names or stands for. Any other function is itself."""
    name = value if isinstance(value, str) else function_name(value)
    if name is not None and name not in NAMED_FUNCTIONS:
        raise ArgumentError(
            f"unknown activation {name!r}; the names are {', '.join(NAMED_FUNCTIONS)}"
        )
    return value if name is None else NAMED_FUNCTIONS[name]


def as_op(value: OpLike) -> Any:
    """An op as it is; a function, or an activation's name, in a `Lambda`."""
    if isinstance(value, type) and issubclass(value, Op):
        raise DTypeError(f"expected an op, got the class {value.__name__}; call it to make one")
    return value if isinstance(value, Op) else registry.make("Lambda", value)


def as_activation(value: Activation) -> Callable[..., Any]:
    """A function that files can store: a named one, or an op. `None` means none."""
    function = K.linear if value is None else named_function(value)
    return function if function_name(function) else as_op(function)
