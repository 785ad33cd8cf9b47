"""What a plan is made of: buffers, strided views of them, and the calls that fill them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nnops.graph.sizes import Dim, Size
from nnops.graph.traversal import post_order

PACKING = ("pack", "pack_rnn")


@dataclass(eq=False)
class Buffer:
    """Memory that a `writer` fills. With none it is a `constant`, or it is given from outside."""

    nbytes: Dim
    writer: "Call | None" = None
    constant: np.ndarray | None = None

    @property
    def arguments(self) -> Sequence[Any]:
        return [self.writer] if self.writer else []


def row_major(sizes: Sequence[Dim]) -> tuple[Dim, ...]:
    strides: list[Dim] = [1] * len(sizes)
    for axis in reversed(range(len(sizes) - 1)):
        strides[axis] = strides[axis + 1] * sizes[axis + 1]
    return tuple(strides)


@dataclass(frozen=True)
class View:
    """A tensor within a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: np.dtype
    sizes: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0

    @classmethod
    def new(cls, sizes: Sequence[Dim], dtype: Any, writer: "Call | None" = None) -> "View":
        dtype = np.dtype(dtype)
        buffer = Buffer(math.prod(sizes) * dtype.itemsize, writer)
        if writer:
            writer.writes.append(buffer)
        return cls(buffer, dtype, tuple(sizes), row_major(sizes))

    @classmethod
    def of(cls, array: np.ndarray) -> "View":
        view = cls.new(array.shape, array.dtype)
        view.buffer.constant = array if array.flags.aligned else array.copy()
        return view

    @property
    def count(self) -> Dim:
        return math.prod(self.sizes)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.sizes, self.strides, row_major(self.sizes), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def is_whole_buffer(self) -> bool:
        fills = self.count * self.dtype.itemsize == self.buffer.nbytes
        return fills and self.offset == 0 and self.is_contiguous

    @property
    def is_surely_inside(self) -> bool:
        """Whether it lies within its buffer, whatever the checks on sizes will find."""
        view: Any = self
        numbers = view.offset, view.buffer.nbytes, *view.sizes, *view.strides
        if any(isinstance(n, Size) for n in numbers):
            return False
        reaches = [(n - 1) * stride for n, stride in zip(view.sizes, view.strides, strict=True)]
        low, high = (view.offset + sum(pick(n, 0) for n in reaches) for pick in (min, max))
        return 0 in view.sizes or (low >= 0 and high * view.dtype.itemsize < view.buffer.nbytes)

    def arranged(self, sizes: Sequence[Dim], strides: Sequence[Dim], shift: Dim = 0) -> "View":
        return replace(self, sizes=tuple(sizes), strides=tuple(strides), offset=self.offset + shift)

    def transposed(self, axes: Sequence[int]) -> "View":
        return self.arranged([self.sizes[i] for i in axes], [self.strides[i] for i in axes])

    def part(self, axis: int, start: Dim, count: Dim) -> "View":
        sizes = (*self.sizes[:axis], count, *self.sizes[axis + 1 :])
        return self.arranged(sizes, self.strides, start * self.strides[axis])

    def at(self, position: Dim) -> "View":
        """One entry of the first axis."""
        return self.arranged(self.sizes[1:], self.strides[1:], position * self.strides[0])

    def reshaped(self, sizes: Sequence[Dim]) -> "View | None":
        """The same elements in another shape, if strides can say that."""
        if self.is_contiguous:
            return self.arranged(sizes, row_major(sizes))
        runs: list[tuple[Dim, Dim]] = []  # the length and stride of each evenly spaced run of axes
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == stride * size:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(sizes):
            if not runs and size != 1:
                return None
            strides.append(runs[-1][1] * covered if runs else 0)
            covered *= size
            if runs and covered == runs[-1][0]:
                runs, covered = runs[:-1], 1
        return None if runs else self.arranged(sizes, strides[::-1])


class Instruction(NamedTuple):
    """A kernel's name and arguments: sizes, views for their addresses, and Python callbacks."""

    kernel: str
    operands: list[Any]


@dataclass(eq=False)
class Call:
    """Instructions that together fill some buffers."""

    after: "Call | None" = None  # the latest to read a size from data, which this may rely on
    serial: int = field(default_factory=itertools.count().__next__)
    instructions: list[Instruction] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    # For some of those, the buffers whose memory they may take over if nothing later reads them.
    overwrites: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    is_pure: bool = True  # or it is neither kept between runs nor moved out of a loop

    def add(self, kernel: str, *operands: Any) -> None:
        self.instructions.append(Instruction(kernel, list(operands)))

    @property
    def is_packing(self) -> bool:
        """Whether it lays weights out for a product, which is worth doing only once."""
        return bool(self.instructions) and self.instructions[-1].kernel in PACKING

    def new(self, sizes: Sequence[Dim], dtype: Any = np.float32) -> View:
        return View.new(sizes, dtype, self)

    def copy(self, target: View, source: View) -> None:
        layout = len(target.sizes), *target.sizes, *target.strides, *source.strides
        self.add("copy", target, source, target.dtype.itemsize, *layout)

    def copy_of(self, source: View) -> View:
        self.copy(target := self.new(source.sizes, source.dtype), source)
        return target

    def zeros(self, sizes: Sequence[Dim], dtype: Any = np.float32) -> View:
        return self.copy_of(View.of(np.zeros((), dtype)).arranged(sizes, [0] * len(sizes)))

    def operands(self) -> Iterator[Any]:
        for instruction in self.instructions:
            for operand in instruction.operands:
                yield from operand.operands() if isinstance(operand, Repetition) else [operand]

    @property
    def arguments(self) -> Sequence[Any]:
        read = (x.buffer if isinstance(x, View) else x for x in self.operands())
        outside = [x for x in read if isinstance(x, Buffer | Call) and x not in self.writes]
        return [self.after, *outside] if self.after else outside


@dataclass(eq=False)
class Repetition:
    """Runs the `body` calls, and what they need, for each `counter` below `count`.

    The body may load the count's symbol anew, and so end the loop.
    """

    counter: Size
    count: Dim
    aliases: dict[Buffer, View]  # the body's own names for where it reads and writes at each step
    body: list[Buffer | Call]
    first: int  # the serial number from which on calls can be part of the body
    # If given, the rounds run side by side, and `count` is set to the number of threads that do.
    most_threads: Dim | None = None

    @functools.cached_property
    def invariants(self) -> list[Buffer | Call]:
        """What the body reads that is the same at every step, and so is computed before it."""
        varying: set[Buffer | Call] = set(self.aliases)
        found: dict[Buffer | Call, None] = {}

        def needs(step: Buffer | Call) -> Sequence[Buffer | Call]:
            return () if isinstance(step, Call) and step.serial < self.first else step.arguments

        for step in post_order(self.body, needs):
            is_tied = isinstance(step, Call) and not step.is_pure and step.serial >= self.first
            if not varying.isdisjoint(arguments := needs(step)) or is_tied:
                varying.add(step)
                found.update((x, None) for x in arguments if x not in varying)
        found.update((step, None) for step in self.body if step not in varying)
        return list(found)

    def operands(self) -> list[Any]:
        return [self.count, *self.aliases.values(), *self.invariants]


class Check(NamedTuple):
    """That two sizes are equal, or the first at least the second. `error` takes their values."""

    instruction: str
    a: Dim
    b: Dim
    error: Callable[..., Exception]
    after: Call | None  # when it can be made: at the start, or once this call has read its sizes
