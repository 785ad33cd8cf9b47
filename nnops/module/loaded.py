"""What a user's op loads as when its class is not at hand."""

from typing import Any

from nnops.module.base import NNOps
from nnops.module.signature import gathered
from nnops.module.variants import TracedFunction


class Traced(NNOps):
    """A user's op, rebuilt from its traces. It runs, trains and saves like the original.

    It goes by the original class's name. That op's parameters, children and arguments are its
    attributes, so its own names stay out of their way.
    """

    def __init__(
        self, type_name: str, code: TracedFunction, config: dict[str, Any], slots: dict[str, Any]
    ) -> None:
        record = self._record
        record.type_name, record.arguments, record.slots = type_name, config, slots
        super().__init__()
        self._traced_code = code

    def __call__(self, X: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if self._traced_code.gathers:
            X, args = gathered(X, args, self._record.input), ()
        return super().__call__(X, *args, training=training, **kwargs)

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self._traced_code(X, *args, **kwargs)

    def _call_target(self) -> TracedFunction:
        return self._traced_code

    def __getattr__(self, name: str) -> Any:
        record = vars(self).get("_record")
        if record is not None and name not in record.params and not name.startswith("__"):
            if (held := _regrouped(record.slots or {}, name)) is not None:
                return held
            if name in record.arguments:
                return record.arguments[name]
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_traced_type" in state:  # as nnops 1.0 pickled it
            record = state["_record"]
            record.type_name, record.slots = state.pop("_traced_type"), state.pop("_traced_slots")
        super().__setstate__(state)


def _regrouped(slots: dict[str, Any], path: str) -> Any:
    """What the original held at `path`: one thing, a list or dict of those below, or `None`."""
    if path in slots:
        return slots[path]
    below = [other.removeprefix(f"{path}/") for other in slots if other.startswith(f"{path}/")]
    keys = dict.fromkeys(rest.partition("/")[0] for rest in below)
    items = {key: _regrouped(slots, f"{path}/{key}") for key in keys}
    is_list = list(keys) == list(map(str, range(len(keys))))
    return (list(items.values()) if is_list else items) or None
