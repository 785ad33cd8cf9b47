"""Everything that training changes: finding it, copying it, and putting it back."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from nnops.backend.functions import Function
from nnops.backend.optimizers import Optimizer
from nnops.errors import ArgumentError
from nnops.graph import Variable
from nnops.graph.traversal import post_order
from nnops.ops import NNOps
from nnops.roles import RandomState, has_roles
from nnops.training.results import is_finite

Values = list[np.ndarray]

_SEARCH_DEPTH = 6


Holder = Variable | Function | NNOps | Optimizer


def find_holders(*roots: object) -> list[Holder]:
    """The variables, functions, ops and optimizers behind `roots`, in an order that reruns repeat.

    A plain Python function is searched for those that it refers to.
    """
    found: list[Holder] = []
    seen: dict[int, Any] = {}

    def visit(value: object, depth: int) -> None:
        if isinstance(value, int | float | str) or id(value) in seen or depth > _SEARCH_DEPTH:
            return
        seen[id(value)] = value
        if isinstance(value, Holder):
            found.append(value)
        else:
            for item in _referents(value):
                visit(item, depth + 1)

    for root in roots:
        visit(root, 0)
    return found


def steps_of(holders: Iterable[Holder]) -> list[Function]:
    return [holder for holder in holders if isinstance(holder, Function) and holder.updates]


def variables_of(holders: Iterable[Holder]) -> list[Variable]:
    sources = (holder.program() if isinstance(holder, Function) else holder for holder in holders)
    found = (v for x in sources for v in ([x] if isinstance(x, Variable) else x.variables))
    return list(dict.fromkeys(found))


def _referents(value: object) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if inspect.isfunction(value):
        return list(_names_used(value))
    is_ours = type(value).__module__.startswith("nnops.training")  # such as the step's own loop
    if is_ours or inspect.isclass(value) or inspect.ismodule(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def _names_used(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the name is not bound yet
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for code in post_order(
        [function.__code__], lambda c: list(filter(inspect.iscode, c.co_consts))
    ):
        loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from (function.__globals__.get(step.argval) for step in loads)


class State:
    """A run's variables. A snapshot is a list of their values, which are immutable."""

    def __init__(
        self,
        variables: Sequence[Variable],
        learned: Iterable[Variable],
        schedule: Collection[Variable],
    ) -> None:
        self.variables, self.schedule = list(variables), schedule
        for variable in learned:
            if variable.is_learned and np.isnan(variable.read()).any():
                raise ArgumentError(f"{variable!r} holds NaN before the first step")
        # A variable that starts with an infinity, such as a mask, means to hold it.
        self._checked = [
            i for i, v in enumerate(variables) if v.dtype.kind == "f" and is_finite(v.read())
        ]

    def read(self) -> Values:
        return [variable.read() for variable in self.variables]

    def read_if_finite(self) -> Values | None:
        values = self.read()
        return values if all(is_finite(values[i]) for i in self._checked) else None

    def write(self, values: Sequence[np.ndarray | None]) -> None:
        """A `None` leaves its variable as it is."""
        for variable, value in zip(self.variables, values, strict=True):
            if value is not None and value is not variable.read():  # or an engine would reload it
                variable.write(value)

    def roll_back(self, values: Values) -> None:
        """Go back in everything but the learning rate, whose schedule only moves forward."""
        for variable, value in zip(self.variables, values, strict=True):
            if variable not in self.schedule:
                variable.write(value)

    def are_alike(self, a: Values, b: Values) -> bool:
        """Whether rolling back from one to the other would change nothing."""
        changes = zip(self.variables, difference(a, b), strict=True)
        return all(change is None or v in self.schedule for v, change in changes)

    def match(
        self, saved: Sequence[Variable], saved_schedule: Collection[Variable]
    ) -> list[int | None]:
        """Where each variable stands among the `saved` ones.

        Random streams and schedules come and go with a rate, so they need no partner.
        """
        unmatched: dict[object, list[int]] = defaultdict(list)
        for position, variable in enumerate(saved):
            unmatched[variable.name, variable.spec].append(position)
        places = [
            found.pop(0) if (found := unmatched[v.name, v.spec]) else None for v in self.variables
        ]
        ours = [v for v, place in zip(self.variables, places, strict=True) if place is None]
        theirs = [saved[place] for found in unmatched.values() for place in found]
        optional = {*self.schedule, *saved_schedule}
        has, had = (
            next((repr(v) for v in side if v not in optional and not has_roles(v, RandomState)), "")
            for side in (ours, theirs)
        )
        if had or has:
            raise ArgumentError(
                f"the checkpoint has {had or 'nothing'} where this run has {has or 'nothing'}; "
                "resume with the model and optimizer that wrote it, or use another path"
            )
        return places


def difference(values: Values, base: Values) -> list[np.ndarray | None]:
    """`values`, with `None` wherever `base` has the same, so that a file stores it once."""
    return [
        None if a is b or (a.shape == b.shape and a.tobytes() == b.tobytes()) else a
        for a, b in zip(values, base, strict=True)
    ]


def patched(changes: Sequence[np.ndarray | None], base: Values) -> Values:
    return [old if new is None else new for new, old in zip(changes, base, strict=True)]
