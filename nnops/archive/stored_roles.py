"""Roles in a file: a built-in one by name, and a user's as its name and its bases."""

import copyreg
import functools
from typing import Any, NamedTuple

from nnops.archive import limits
from nnops.errors import ArchiveError
from nnops.module.codec import expect
from nnops.roles import BUILT_IN, Role, StandIn

Bases = tuple[type[Role], ...]


def encode_role(role: type) -> Any:
    if BUILT_IN.get(role.__name__) is role:
        return role.__name__
    return {"name": role.__name__, "bases": list(map(encode_role, _role_bases(role)))}


class RoleArgument(NamedTuple):
    """A role among an optimizer's arguments. Elsewhere a class is not data."""

    role: type[Role]


def with_role_arguments(value: Any) -> Any:
    if isinstance(value, dict):
        return {with_role_arguments(key): with_role_arguments(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(with_role_arguments, value))
    return RoleArgument(value) if isinstance(value, type) and issubclass(value, Role) else value


class RoleReader:
    """Reads the roles of one file. Each of a user's makes a class, so their number is limited."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Bases], type[Role]] = {}

    def __call__(self, data: Any) -> type[Role]:
        if isinstance(data, str):
            if data not in BUILT_IN:
                raise ArchiveError(f"the role {data!r} is unknown; upgrade nnops")
            return BUILT_IN[data]
        key = expect(data["name"], str, "a role's name"), tuple(map(self, data["bases"]))
        if key not in self._found:
            limits.check(len(self._found) + 1, limits.MAX_ROLES, "it defines {} roles")
            self._found[key] = _users_role(*key)
        return self._found[key]


def _users_role(name: str, bases: tuple[Any, ...]) -> type[Role]:
    """The one class that this process has defined with that name and those bases, or a stand-in."""
    defined = [
        role
        for role in bases[0].__subclasses__()
        if role.__name__ == name and _role_bases(role) == bases
        if StandIn not in role.__bases__ and role is not BUILT_IN.get(name)
    ]
    return defined[0] if len(defined) == 1 else stand_in(name, bases)


def _role_bases(role: type) -> Bases:
    return tuple(base for base in role.__bases__ if issubclass(base, Role))


@functools.lru_cache(maxsize=1024)
def stand_in(name: str, bases: Bases) -> Any:
    """A role in place of a user's class that this process has not defined."""
    return _StandInType(name, (*bases, StandIn), {})


class _StandInType(type):
    """Lets `copyreg` pickle a stand-in, which no module holds."""


def _reduce(role: type) -> Any:
    return stand_in, (role.__name__, role.__bases__[:-1])


copyreg.pickle(_StandInType, _reduce)
