"""A timer says when a validation or a checkpoint is due."""

import math

from nnops.errors import ArgumentError
from nnops.validate import number


class Timer:
    """How often to validate or save. Give one argument; with none, it is once an epoch.

    Args:
        batch: Every so many batches.
        epoch: Every so many epochs.
        samples: Every so many rows.
        percentage: Every such share of an epoch, where 0.5 is half. For an iterable of unknown
            length, a share below 1 applies from the second epoch.
    """

    def __init__(
        self, batch: int = 0, epoch: float = 0, samples: int = 0, percentage: float = 0.0
    ) -> None:
        periods = {"batch": batch, "epoch": epoch, "samples": samples, "percentage": percentage}
        given = {unit: period for unit, period in periods.items() if number(period or 0, unit)}
        if len(given) > 1:
            raise ArgumentError(f"a Timer takes one period, got {given}")
        self.unit = next(iter(given), "epoch")
        self.period: float = given.get(self.unit, 1)

    def is_due(self, task: object, since: dict[str, float]) -> bool:
        """Whether a period has ended since `task` stood at the `reading` called `since`."""
        key = _READINGS[self.unit]
        return self._periods(getattr(task, key)) > self._periods(since[key])

    @staticmethod
    def reading(task: object) -> dict[str, float]:
        """Where `task` stands, in every unit. `None` stands at the start."""
        return {key: getattr(task, key, 0) for key in _READINGS.values()}

    def _periods(self, elapsed: float) -> int:
        return math.floor(elapsed / self.period + 1e-9)  # 0.3 / 0.1 is just under 3

    def __repr__(self) -> str:
        return f"Timer({self.unit}={self.period})"


_READINGS = {"batch": "step", "samples": "samples", "epoch": "progress", "percentage": "progress"}


def as_timer(freq: Timer | float) -> Timer:
    """A number is a share of an epoch."""
    if isinstance(freq, Timer):
        return freq
    if freq is not True and not number(freq, "a frequency that is not a Timer"):
        raise ArgumentError("a frequency must be above 0")
    return Timer(percentage=+freq)
