"""The two ops that `NNOps` itself makes: one around a function, and one around a later `.T`."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

from nnops.errors import ArgumentError, DTypeError, UnsavableError, UnsupportedError
from nnops.module.base import NNOps
from nnops.module.calling import runs_user_code
from nnops.module.capture import trace_code
from nnops.module.functions import OpLike, function_name, named_function
from nnops.module.op import Op, place
from nnops.module.registry import built_in
from nnops.module.signature import Signature, signature_of


@built_in()
class Lambda(NNOps):
    """A function of tensors as an op.

    Variables and ops that the function uses become part of the `Lambda`, so they are trained and
    saved with it. A call's further arguments and keywords go to the function.

    Args:
        func: A function whose first argument is the input, or an activation's name.
    """

    def __init__(self, func: OpLike, name: str | None = None) -> None:
        super().__init__(name)
        self.func = named_function(func)
        if not callable(self.func):
            raise DTypeError(f"expected an op or a function of tensors, got {func!r}")

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self.func(X, *args, **kwargs)

    def _call_target(self) -> Callable[..., Any]:
        return self._apply if signature_of(self._apply).keywords else self.func

    def _keywords(self) -> Signature:
        return Signature() if function_name(self._call_target()) else super()._keywords()

    def _takes_many(self) -> bool:
        return function_name(self.func) is None

    def _transpose(self) -> "Lambda":
        if function_name(self.func) is None:
            raise UnsupportedError(f"{place(self)} has no transpose; only a named activation does")
        return Lambda(self.func)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(_pickles)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lambda":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(callable), memo))
        return twin

    def _state(self, is_copyable: Callable[[object], bool]) -> dict[str, Any]:
        # A function is never copied, so a copy that kept it would use the original's variables.
        func, has_captures = self.func, self._record.attached or self._record.called
        if (has_captures or not is_copyable(func)) and runs_user_code(self):
            try:
                func = trace_code(self)
            except UnsavableError:
                if has_captures:
                    raise
        state = super().__getstate__()
        state["func"] = state["_record"].arguments["func"] = func
        return state


def _pickles(function: object) -> bool:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


@built_in()
class Transposed(NNOps):
    """`op.T`, asked for before `op` was built. `op` must be called before this is."""

    def __init__(self, op: NNOps, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(op, NNOps):
            raise DTypeError(f"Transposed takes an op, got {op!r}")
        self.tied: Any = None

    @property
    def op(self) -> NNOps:
        # Not an attribute: the original is no child, and only its tied weights are used here.
        return self._record.arguments["op"]

    def _initialize(self) -> None:
        if not self.op.is_built:
            raise ArgumentError.of_op(f"needs {place(self.op)} to be called before its transpose")
        self.tied = self.op._transpose()

    def _apply(self, X: Any) -> Any:
        return self.tied(X)

    def _transpose(self) -> Op:
        return self.op
