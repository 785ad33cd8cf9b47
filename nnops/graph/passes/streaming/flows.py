"""What a stream knows of a tensor with a time axis, and what it keeps between chunks."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from nnops.graph.build import apply
from nnops.graph.compose import arange, binary, reshaped, sizes_of, zeros
from nnops.graph.sizes import Dim
from nnops.graph.tensor import Tensor

Count = Any  # an int, or an int64 scalar


class NotCausal(Exception):
    """Why a graph cannot be computed a chunk at a time, in words that go on from "it"."""


@dataclass(eq=False)
class Clock:
    """Flows with one clock get their steps together: `count` of them from this chunk."""

    count: Count
    rate: Fraction  # steps for each step of the input, in the long run
    _derived: dict[tuple[int, Fraction], "Clock"] = field(default_factory=dict)

    def derived(self, count: Count, delay: int = 0, factor: Fraction = Fraction(1)) -> "Clock":
        """The clock that waits for `delay` of this one's steps, and runs `factor` times as fast."""
        if not delay and factor == 1:
            return self
        return self._derived.setdefault((delay, factor), Clock(count, self.rate * factor))


class Flow(NamedTuple):
    """This chunk's steps of a tensor."""

    chunk: Tensor
    axis: int
    clock: Clock
    # A reshape may have merged time with other axes, into `[outer, time, inner]`.
    outer: Dim = 1
    inner: Dim = 1
    # Padding that goes before the first chunk. A window takes it as the start of its own state.
    lead: Tensor | None = None

    @property
    def is_merged(self) -> bool:
        return (self.outer, self.inner) != (1, 1)

    def zeros(self, steps: Count) -> Tensor:
        return zeros(resized(self.chunk, self.axis, steps), self.chunk.dtype)

    def filled(self) -> "Flow":
        """With a step of zeros if the chunk has none, for a kernel or runtime that needs one."""
        filler = self.zeros(binary("maximum", 1 - self.clock.count, 0))
        return self._replace(chunk=joined([self.chunk, filler], self.axis))

    def result(self, y: Tensor, axis: int) -> "Flow":
        """The real steps of `y`, which has one on `axis` for each step of `filled`."""
        return Flow(steps_of(y, axis, 0, self.clock.count), axis, self.clock)


@dataclass(eq=False)
class State:
    """A value that one chunk leaves for the next. `old` is a placeholder."""

    kind: str
    first: Tensor
    old: Tensor
    new: Tensor
    axis: int  # the batch's if `is_per_row`, and else one whose size may change
    is_per_row: bool  # whether a row could start again while the others go on


def resized(x: Tensor, axis: int, steps: Count) -> list[Count]:
    """The sizes of `x`, with `steps` along `axis`."""
    return [steps if i == axis else n for i, n in enumerate(sizes_of(x))]


def joined(parts: list[Tensor], axis: int) -> Tensor:
    return apply("concatenate", *parts, axis=axis)


def steps_of(x: Tensor, axis: int, start: Count, count: Count) -> Tensor:
    if isinstance(start, int) and isinstance(count, int):
        return reshaped(
            x[(*[slice(None)] * axis, slice(start, start + count))], resized(x, axis, count)
        )
    return apply("take", x, arange(count) + start, axis=axis)
