"""The classes that files store by name and config, and how each has changed between releases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nnops.graph import Tensor

OpType = TypeVar("OpType", bound=type)
# Rewrites one version's arguments and parameters, in place, as the next version's.
Upgrade = Callable[[dict[str, Any], dict[str, Tensor]], None]


@dataclass(frozen=True)
class BuiltIn:
    cls: Any
    # The arguments that came after its first release, each with the value that old files mean.
    added: Mapping[str, Any] = field(default_factory=dict)
    upgrades: Sequence[Upgrade] = ()  # from version 1, from version 2, and so on

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def knows(self, version: object) -> bool:
        return type(version) is int and 1 <= version <= self.version

    def stored(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a file holds. Leaving defaults out keeps it readable by earlier releases."""
        unset = [key for key, old in self.added.items() if repr(arguments.get(key)) == repr(old)]
        return {key: value for key, value in arguments.items() if key not in unset}

    def features(self, arguments: Mapping[str, Any]) -> set[str]:
        """What a reader must know, so that one that does not can say what it lacks."""
        return {f"{self.cls.__name__}.{key}" for key in self.added if key in arguments}

    def upgraded(
        self, version: int, stored: dict[str, Any], params: dict[str, Tensor]
    ) -> dict[str, Any]:
        """Today's arguments, from those stored for `version`. `params` is changed in place."""
        arguments = stored | {key: old for key, old in self.added.items() if key not in stored}
        for upgrade in self.upgrades[version - 1 :]:
            upgrade(arguments, params)
        return arguments


BUILT_IN: dict[str, BuiltIn] = {}


def built_in(
    added: Mapping[str, Any] | None = None, upgrades: Sequence[Upgrade] = ()
) -> Callable[[OpType], OpType]:
    """Mark an op that files store by name and config. It inherits its bases' `added`."""

    def register(cls: OpType) -> OpType:
        BUILT_IN[cls.__name__] = BuiltIn(cls, {**added_arguments(cls), **(added or {})}, upgrades)
        return cls

    return register


def is_built_in(op: object) -> bool:
    return getattr(BUILT_IN.get(type(op).__name__), "cls", None) is type(op)


def _entries(cls: type) -> list[BuiltIn]:
    named = [BUILT_IN[base.__name__] for base in cls.__mro__ if base.__name__ in BUILT_IN]
    return [entry for entry in named if entry.cls in cls.__mro__]


def added_arguments(cls: type) -> dict[str, Any]:
    return {key: old for entry in _entries(cls) for key, old in entry.added.items()}


def entry_of(cls: Any) -> BuiltIn:
    """That of the built-in op whose constructor `cls` has. Any other has no history."""
    return next((e for e in _entries(cls) if e.cls.__init__ is cls.__init__), None) or BuiltIn(cls)


def make(name: str, *args: object) -> Any:
    """A built-in op by name, for the code that its class is itself built on."""
    return BUILT_IN[name].cls(*args)
