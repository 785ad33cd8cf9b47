"""What a loss or a metric declares about itself, for whoever trains with it."""

import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple

from nnops.graph import Tensor

Mode = Literal["min", "max"]


def quotient(total: float, count: float) -> float:
    return total / max(count, 1)


class Measure(NamedTuple):
    """The facts about one loss or metric.

    Each of `totals` adds up over batches, and `formula` turns their sums into the value of all
    those rows together. For a mean they are its numerator and denominator. `mode` says which way
    is better, and `bad_targets` is true for a batch whose targets the loss is not meant for.
    """

    mode: Mode | None = None
    totals: tuple[Tensor, ...] = ()
    formula: Callable[..., float] = quotient
    predictions: Tensor | None = None
    bad_targets: Tensor | None = None


_declared: weakref.WeakKeyDictionary[Tensor, Measure] = weakref.WeakKeyDictionary()


def declare(value: Tensor, measure: Measure) -> Tensor:
    """Give `value` its facts. They must not refer to `value`, or it would never be freed."""
    _declared[value] = measure
    return value


def measure_of(value: Tensor) -> Measure | None:
    return _declared.get(value)
