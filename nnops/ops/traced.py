"""What a user's op loads as when its class is not at hand."""

from typing import Any

from nnops.errors import UnsupportedError
from nnops.ops import calling
from nnops.ops.base import NNOps
from nnops.ops.tracing import TracedFunction


class Traced(NNOps):
    """A user's op, rebuilt from its traces. It runs, trains and saves like the original.

    It goes by the original class's name. That op's parameters, children and arguments are its
    attributes, so its own names stay out of their way.
    """

    def __init__(self, type_name: str, function: TracedFunction, slots: dict[str, Any]) -> None:
        self._traced_type = type_name
        super().__init__()
        self._traced_code = function
        self._traced_slots = slots  # the ops and variables that the original held, by path

    def __call__(self, X: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if self._traced_code.gathers:
            X, args = calling.gathered(X, args, self._record.input), ()
        return super().__call__(X, *args, training=training, **kwargs)

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self._traced_code(X, *args, **kwargs)

    @property
    def _type_name(self) -> str:
        return self._traced_type

    def _attributes(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "_traced_slots"}
        return {**self._traced_slots, **own}

    def _keywords(self) -> tuple[set[str], bool]:
        return set(self._traced_code.keywords), self._traced_code.any_keyword

    def _runs_user_code(self) -> bool:
        return False

    def _check_replaceable(self, name: str) -> None:
        if not self.is_built or name == "name" or hasattr(NNOps, name):
            return
        held = {path.partition("/")[0] for path in self._traced_slots}
        if name in (*held, *self._record.params, *self._record.arguments):
            raise UnsupportedError(
                f"{self._place()} runs a saved trace, in which {name} is fixed; change values with "
                "K.set_value, or load it with classes="
            )

    def __getattr__(self, name: str) -> Any:
        record, slots = vars(self).get("_record"), vars(self).get("_traced_slots", {})
        if record is not None and name not in record.params and not name.startswith("__"):
            if (held := _regrouped(slots, name)) is not None:
                return held
            if name in record.arguments:
                return record.arguments[name]
        return super().__getattr__(name)


def _regrouped(slots: dict[str, Any], path: str) -> Any:
    """What the original held at `path`: one thing, a list or dict of those below, or `None`."""
    if path in slots:
        return slots[path]
    below = [other.removeprefix(f"{path}/") for other in slots if other.startswith(f"{path}/")]
    keys = dict.fromkeys(rest.partition("/")[0] for rest in below)
    items = {key: _regrouped(slots, f"{path}/{key}") for key in keys}
    is_list = list(keys) == list(map(str, range(len(keys))))
    return (list(items.values()) if is_list else items) or None
