"""What a loss or a metric declares about itself, for whoever trains with it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from nnops.graph import Tensor
from nnops.graph.program import rewrite, with_inputs
from nnops.graph.traversal import map_tensors, post_order, tensors_in

Mode = Literal["min", "max"]


def quotient(total: float, count: float) -> float:
    return total / max(count, 1)


class Measure(NamedTuple):
    """The facts about one loss or metric.

    Each of `totals` adds up over batches, and `formula` turns their sums into the value of all
    those rows together. For a mean they are its numerator and denominator. `mode` says which way
    is better, and `bad_targets` is true for a batch whose targets the loss is not meant for.

    A ranking is no formula of sums. With `joins_rows`, the batches' `totals` are joined on axis 0.
    """

    mode: Mode | None = None
    totals: tuple[Tensor, ...] = ()
    formula: Callable[..., Any] = quotient
    predictions: Tensor | None = None
    bad_targets: Tensor | None = None
    joins_rows: bool = False


_declared: weakref.WeakKeyDictionary[Tensor, Measure] = weakref.WeakKeyDictionary()


def declare(value: Tensor, measure: Measure) -> Tensor:
    """Give `value` its facts. They must not refer to `value`, or it would never be freed."""
    _declared[value] = measure
    return value


def measure_of(value: Tensor) -> Measure | None:
    return _declared.get(value)


def totals_of(value: Tensor) -> tuple[Tensor, ...]:
    return measure.totals if (measure := measure_of(value)) else ()


def substituted(values: list[Tensor], others: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`values` computed from `others` in place of their keys, with their names and their facts."""

    def needs(node: Tensor) -> list[Tensor]:
        return [*node.inputs, *tensors_in(list(measure_of(node) or ()))]

    new = rewrite(nodes := post_order(values, needs), with_inputs, others)
    for node in nodes:
        if measure := measure_of(node):
            declare(new[node], Measure(*map_tensors(new.__getitem__, list(measure))))
    for value in values:
        new[value].name = value.name
    return [new[value] for value in values]


def denominator(loss: Tensor) -> Tensor | None:
    """The number of terms in the one built-in mean that `loss` is computed from, if it has one."""
    nodes = post_order([loss], lambda x: () if x.ndim or totals_of(x) else x.inputs)
    found = [_declared[node] for node in nodes if totals_of(node)]
    return found[0].totals[1] if len(found) == 1 and found[0].formula is quotient else None
