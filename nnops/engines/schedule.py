"""Steps that take each other's results: the order in which they run, and when each is freed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from nnops.graph.traversal import post_order


class Needy(Protocol):
    @property
    def arguments(self) -> Sequence[Self]: ...


AnyStep = TypeVar("AnyStep", bound=Needy)


def needed(results: Sequence[AnyStep], given: Collection[AnyStep] = ()) -> list[AnyStep]:
    """What `results` need, each after its arguments. `given` steps are listed, not entered."""
    return post_order(results, lambda step: () if step in given else step.arguments)


def ordered(
    given: Collection[AnyStep], *phases: Sequence[AnyStep]
) -> list[list[tuple[AnyStep, list[AnyStep]]]]:
    """For each phase, the steps to its results, each with the arguments that it is last to read."""
    done, orders = set(given), []
    for results in phases:
        orders.append([step for step in needed(results, done) if step not in done])
        done.update(orders[-1])
    alive: set[AnyStep] = set()
    scheduled = []
    for order, results in zip(orders[::-1], phases[::-1], strict=True):
        alive.update(results)
        backwards = []
        for step in reversed(order):
            backwards.append((step, [x for x in dict.fromkeys(step.arguments) if x not in alive]))
            alive.update(step.arguments)
        scheduled.append(backwards[::-1])
    return scheduled[::-1]


@dataclass(frozen=True, eq=False)
class Step:
    """`function` of the `arguments`' results. With no function, its value is given."""

    function: Callable[..., Any] | None = None
    arguments: Sequence["Step"] = ()


class Schedule:
    """Runs steps in Python, from the `given` values to the results of each of `phases`."""

    def __init__(self, given: Sequence[Step], *phases: Sequence[Step]) -> None:
        orders = ordered(given, *phases)
        steps = [*given, *(step for order in orders for step, _ in order)]
        slot = {step: position for position, step in enumerate(steps)}.__getitem__
        self._calls: list[list[Any]] = [
            [
                (step.function, [*map(slot, step.arguments)], [*map(slot, last)])
                for step, last in order
            ]
            for order in orders
        ]
        self._results = [list(map(slot, results)) for results in phases]

    def run(self, values: list[Any], phase: int = 0) -> list[Any]:
        """One phase's results. `values` starts as the given ones, and is handed to each phase."""
        for function, reads, last_reads in self._calls[phase]:
            values.append(function(*[values[slot] for slot in reads]))
            for slot in last_reads:
                values[slot] = None
        return [values[slot] for slot in self._results[phase]]
