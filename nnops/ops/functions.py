"""Plain functions as ops: `Lambda`, and the activations and regularizers that ops are given."""

import copy
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, UnsavableError, UnsupportedError
from nnops.ops import calling
from nnops.ops.base import NNOps
from nnops.ops.record import built_in
from nnops.ops.tracing import TracedFunction, trace_code

_ACTIVATIONS = (
    "linear relu leaky_relu relu6 elu selu gelu silu softplus softsign sigmoid tanh "
    "softmax log_softmax"
)
# Files store these by name.
NAMED_FUNCTIONS: dict[str, Callable[..., Any]] = {n: getattr(K, n) for n in _ACTIVATIONS.split()}


def function_name(function: Any) -> str | None:
    """The name of a built-in activation, given it or TensorFlow's function of that name."""
    tf_nn = getattr(sys.modules.get("tensorflow"), "nn", None)
    for name, ours in NAMED_FUNCTIONS.items():
        if function is ours or function is getattr(tf_nn, name, ours):
            return name
    return None


def named_function(name: str) -> Callable[..., Any]:
    if name not in NAMED_FUNCTIONS:
        raise ArgumentError(
            f"unknown activation {name!r}; the names are {', '.join(NAMED_FUNCTIONS)}"
        )
    return NAMED_FUNCTIONS[name]


@built_in()
class Lambda(NNOps):
    """`func(X)` as an op. Variables and ops that `func` uses become its own."""

    def __init__(self, func: Any, name: str | None = None) -> None:
        super().__init__(name)
        known = func if isinstance(func, str) else function_name(func)
        self.func = func if known is None else named_function(known)
        if not callable(self.func):
            raise DTypeError(f"expected an op or a function of tensors, got {func!r}")

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self.func(X, *args, **kwargs)

    def _call_target(self) -> Any:
        return self._apply if calling.keywords_of(self._apply)[0] else self.func

    def _keywords(self) -> tuple[set[str], bool]:
        if isinstance(self.func, TracedFunction):
            return set(self.func.keywords), self.func.any_keyword
        return (set(), False) if function_name(self.func) else calling.keywords_of(self.func)

    def _takes_many(self) -> bool:
        return function_name(self.func) is None

    def _runs_user_code(self) -> bool:
        return not isinstance(self.func, TracedFunction) and function_name(self.func) is None

    def _transpose(self) -> "Lambda":
        if function_name(self.func) is None:
            raise UnsupportedError(
                f"{self._place()} has no transpose; only a named activation does"
            )
        return Lambda(self.func)

    def _arguments(self) -> dict[str, Any]:
        traced = {"func": trace_code(self)} if self._runs_user_code() else {}
        return {**super()._arguments(), **traced}

    def __getstate__(self) -> dict[str, Any]:
        return self._state(trace=self._has_captures() or not _pickles(self.func))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lambda":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(trace=self._has_captures()), memo))
        return twin

    def _has_captures(self) -> bool:
        """A function is never copied, so a copy that kept it would use the original's variables."""
        return bool(self._record.attached or self._record.called)

    def _state(self, trace: bool) -> dict[str, Any]:
        func = self.func
        if trace and self._runs_user_code():
            try:
                func = trace_code(self)
            except UnsavableError:
                if self._has_captures():
                    raise
        state = super().__getstate__()
        state["func"] = state["_record"].arguments["func"] = func
        return state


def _pickles(function: Any) -> bool:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def as_op(value: Any) -> NNOps:
    """An op as it is; a function, or an activation's name, in a `Lambda`."""
    if isinstance(value, type) and issubclass(value, NNOps):
        raise DTypeError(f"expected an op, got the class {value.__name__}; call it to make one")
    return value if isinstance(value, NNOps) else Lambda(value)


def as_activation(value: Any) -> Any:
    """A function that files can store: a named one, or an op. `None` means none."""
    if value is None:
        return K.linear
    known = value if isinstance(value, str) else function_name(value)
    return as_op(value) if known is None else named_function(known)


def as_regularizer(value: Any) -> Any:
    if value is None or isinstance(value, K.regularizers.L1L2):
        return value
    if isinstance(value, str):
        if value not in ("l1", "l2", "l1_l2"):
            raise ArgumentError(f"unknown regularizer {value!r}; the names are l1, l2 and l1_l2")
        return getattr(K.regularizers, value)()
    if type(value).__module__.startswith("keras.") and type(value).__name__ in ("L1", "L2", "L1L2"):
        return K.regularizers.L1L2(**value.get_config())
    return as_op(value)
