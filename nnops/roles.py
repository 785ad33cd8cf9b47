"""Roles say what a variable is for. They are classes, so a query for one finds its subclasses."""

from collections.abc import Iterable
from typing import Any

from nnops.errors import DTypeError


class Role:
    """The root of the hierarchy. Subclass any role to make your own."""


class Parameter(Role):
    """Learned by gradient descent. By default an optimizer trains these, and nothing else."""


class Weight(Parameter):
    """Multiplies the input; what weight penalties act on."""


class ConvKernel(Weight):
    """A convolution's filters."""


class EmbeddingWeight(Weight):
    """A table of embeddings."""


class Bias(Parameter):
    """Added to the input."""


class InitialState(Parameter):
    """A recurrent op's learned first state."""


class NormScale(Parameter):
    """The gain after a normalisation."""


class NormShift(Parameter):
    """The offset after a normalisation."""


class BatchNormScale(NormScale):
    """Batch normalisation's gain."""


class BatchNormShift(NormShift):
    """Batch normalisation's offset."""


class State(Role):
    """Changed by running the graph, never by a gradient."""


class BatchNormStatistic(State):
    """A moving average kept by batch normalisation."""


class BatchNormMean(BatchNormStatistic):
    """The moving mean."""


class BatchNormVariance(BatchNormStatistic):
    """The moving variance."""


class CarriedState(State):
    """What a stateful recurrent op carries from one call to the next."""


class SharedState(CarriedState):
    """Carried state that keeps the rows of a batch in step, so they can only be reset together."""


class RandomState(State):
    """A random stream: its seed and its position."""


class OptimizerState(State):
    """An optimizer's moments, step count or learning rate."""


class LearningRate(OptimizerState):
    """An optimizer's learning rate."""


Roles = type[Role] | Iterable[type[Role]]

# Every role above is public, and files store it by name.
BUILT_IN: dict[str, type[Role]] = {
    name: role
    for name, role in list(globals().items())
    if isinstance(role, type) and issubclass(role, Role)
}

__all__ = [*BUILT_IN, "add_roles", "get_roles", "has_roles"]


class StandIn:
    """Marks a role rebuilt from a file. It matches the user's class of the same name."""


def as_roles(roles: Roles | None) -> tuple[type[Role], ...]:
    """One role or several, as a checked tuple."""
    if roles is None:
        return ()
    listed = (
        tuple(roles) if isinstance(roles, Iterable) and not isinstance(roles, str) else (roles,)
    )
    for role in listed:
        if not (isinstance(role, type) and issubclass(role, Role)):
            raise DTypeError(f"expected a role class such as K.role.Weight, got {role!r}")
    return listed


def _same(held: type, wanted: type) -> bool:
    if held is wanted:
        return True
    is_users = wanted is not BUILT_IN.get(wanted.__name__)
    return is_users and StandIn in held.__bases__ and held.__name__ == wanted.__name__


def _implies(held: type[Role], wanted: type[Role]) -> bool:
    return any(_same(ancestor, wanted) for ancestor in held.__mro__)


def get_roles(variable: object) -> tuple[type[Role], ...]:
    """The most specific roles that `variable` was given, or `()` if it has none."""
    return getattr(variable, "roles", ())


def add_roles(variable: Any, roles: Roles) -> Any:
    """Give a variable, or each of a list, one role or several, and return it.

    A role replaces those of its own ancestors that the variable had.
    """
    if isinstance(variable, list | tuple):
        for item in variable:
            add_roles(item, roles)
        return variable
    if not hasattr(variable, "roles"):
        raise DTypeError(f"only tensors take roles, got {type(variable).__name__}")
    held = list(variable.roles)
    for role in as_roles(roles):
        if not any(_implies(old, role) for old in held):
            held = [old for old in held if not _implies(role, old)] + [role]
    variable.roles = tuple(held)
    return variable


def has_roles(v: object, roles: Roles, match_all: bool = False, exact: bool = False) -> bool:
    """Whether the variable `v` has a role.

    Args:
        roles: One role or several.
        match_all: Ask for all of `roles`, and not for any one.
        exact: Do not count subclasses.
    """
    matches = _same if exact else _implies
    found = (any(matches(held, wanted) for held in get_roles(v)) for wanted in as_roles(roles))
    return all(found) if match_all else any(found)
