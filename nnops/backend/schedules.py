"""Learning rates that follow the count of updates.

A schedule is a function from that count, which starts at 0, to the rate. It is computed inside the
step, so it is saved with its optimizer, resumes with it, and on the `exact` engine has the same
bits on any machine.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops.backend import elementwise as E
from nnops.errors import ArgumentError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float
from nnops.validate import flag, integer, number, positive

__all__ = ["warmup_cosine", "exponential", "piecewise", "one_cycle"]

Schedule = Callable[[Any], Tensor]


def _cosine(step: Tensor, first: float, last: float, start: float, end: float) -> Tensor:
    """Half a cosine wave from `start` at step `first` to `end` at step `last`, and then `end`."""
    # Measured from the low end, a small rate keeps its digits.
    distance, low = (last - step, end) if start > end else (step - first, start)
    sine = E.sin(E.clip(as_float(distance) / (last - first), 0, 1) * (math.pi / 2))
    return sine * sine * abs(start - end) + low


def warmup_cosine(
    peak: float, warmup_steps: int, total_steps: int, *, start: float = 0.0, end: float = 0.0
) -> Schedule:
    """A line from `start` up to `peak`, then half a cosine down to `end`.

    `total_steps` includes the warm-up. It is tested against Keras's `CosineDecay`.
    """
    peak, start, end = number(peak, "peak"), number(start, "start"), number(end, "end")
    warmup_steps = integer(warmup_steps, "warmup_steps")
    total_steps = integer(total_steps, "total_steps, which includes the warm-up,", warmup_steps + 1)

    def rate(step: Any) -> Tensor:
        step = as_tensor(step)
        rising = as_float(step) / max(warmup_steps, 1) * (peak - start) + start
        falling = _cosine(step, warmup_steps, total_steps, peak, end)
        return E.where(step < warmup_steps, rising, falling)

    return rate


def exponential(
    initial: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    """`initial * decay_rate ** (step / decay_steps)`. `staircase` rounds the exponent down.

    It is tested against Keras's `ExponentialDecay`.
    """
    initial, decay_rate = number(initial, "initial"), number(decay_rate, "decay_rate")
    decay_steps, staircase = positive(decay_steps, "decay_steps"), flag(staircase, "staircase")

    def rate(step: Any) -> Tensor:
        step = as_tensor(step)
        return decay_rate ** (step // decay_steps if staircase else step / decay_steps) * initial

    return rate


def piecewise(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """`values[i]` up to and including step `boundaries[i]`, and the last value after them all.

    It is tested against Keras's `PiecewiseConstantDecay`.
    """
    if np.ndim(boundaries) != 1 or np.shape(values) != (len(boundaries) + 1,):
        raise ArgumentError(
            f"piecewise needs a list of boundaries and one more value than that, got {boundaries} "
            f"and {values}"
        )
    steps = [integer(boundary, "a boundary") for boundary in boundaries]
    rates = [number(value, "a rate") for value in values]
    if any(a >= b for a, b in itertools.pairwise(steps)):
        raise ArgumentError(f"the boundaries must rise, got {steps}")

    def rate(step: Any) -> Tensor:
        found = as_tensor(rates[0])
        for boundary, value in zip(steps, rates[1:], strict=True):
            found = E.where(as_tensor(step) > boundary, value, found)
        return found

    return rate


def one_cycle(
    peak: float,
    total_steps: int,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Half a cosine up to `peak`, over the share `pct_start` of the steps, and another down.

    It starts at `peak / div_factor`, and ends `final_div_factor` times lower than that. It is
    tested against PyTorch's `OneCycleLR`, but leaves the momentum alone.
    """
    peak, last = number(peak, "peak"), integer(total_steps, "total_steps", 2) - 1
    start = peak / number(div_factor, "div_factor", 1)
    end = start / number(final_div_factor, "final_div_factor", 1)
    top = number(pct_start, "pct_start", high=1) * total_steps - 1

    def rate(step: Any) -> Tensor:
        step = as_tensor(step)
        if top <= 0:  # The run is too short to rise.
            return _cosine(step, top, last, peak, end)
        rising = _cosine(step, 0, top, start, peak)
        if top == last:
            return rising
        return E.where(step <= top, rising, _cosine(step, top, last, peak, end))

    return rate
