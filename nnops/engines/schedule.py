"""Calls that take each other's results, and the order in which they run and are freed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnops.graph.traversal import post_order


@dataclass(frozen=True, eq=False)
class Step:
    """`function` of the `arguments`' results. With no function, its value is given."""

    function: Callable[..., Any] | None = None
    arguments: Sequence["Step"] = ()


class Schedule:
    """The steps from the `given` values to the results of each of `phases`, in that order.

    A value is freed after its last use. A schedule keeps no state between runs.
    """

    def __init__(self, given: Sequence[Step], *phases: Sequence[Step]) -> None:
        slots = {step: slot for slot, step in enumerate(given)}
        orders = []
        for results in phases:
            needed = post_order(results, lambda step: () if step in slots else step.arguments)
            orders.append([step for step in needed if step not in slots])
            slots.update({step: len(slots) + i for i, step in enumerate(orders[-1])})

        self._phases: list[tuple[list[Any], list[int]]] = []
        alive: set[int] = set()
        for order, results in zip(orders[::-1], phases[::-1], strict=True):
            calls, returned = [], [slots[step] for step in results]
            alive.update(returned)
            for step in reversed(order):
                reads = [slots[argument] for argument in step.arguments]
                calls.append((step.function, reads, set(reads) - alive))
                alive.update(reads)
            self._phases.insert(0, (calls[::-1], returned))

    def run(self, values: list[Any], phase: int = 0) -> list[Any]:
        """One phase's results. `values` starts as the given ones, and is handed to each phase."""
        calls, returned = self._phases[phase]
        for function, reads, last_reads in calls:
            values.append(function(*[values[slot] for slot in reads]))
            for slot in last_reads:
                values[slot] = None
        return [values[slot] for slot in returned]
