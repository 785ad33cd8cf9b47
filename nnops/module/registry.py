"""The ops that files store by name and config."""

from collections.abc import Callable
from typing import Any, TypeVar

OpType = TypeVar("OpType", bound=type)

BUILT_IN: dict[str, tuple[Any, int]] = {}  # name -> class, and the version that files record


def built_in(version: int = 1) -> Callable[[OpType], OpType]:
    """Mark an op that files store by name and config. Raise `version` if its meaning changes."""

    def register(cls: OpType) -> OpType:
        BUILT_IN[cls.__name__] = (cls, version)
        return cls

    return register


def is_built_in(op: object) -> bool:
    return BUILT_IN.get(type(op).__name__, (None,))[0] is type(op)


def make(name: str, *args: object) -> Any:
    """A built-in op by name, for the code that its class is itself built on."""
    return BUILT_IN[name][0](*args)
