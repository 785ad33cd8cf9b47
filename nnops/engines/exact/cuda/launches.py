"""Kernel launches over places in memory, and which of them must wait for which."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnops.kernels.cuda.compiler import Source
from nnops.kernels.cuda.device import Device, Memory, Node, aligned, out_of_memory

THREADS, WARP = 256, 32  # in most blocks, and in a warp
_BLOCKS_PER_PROCESSOR = 32  # beyond that, each thread takes several items
# Launches that share no memory can run side by side, so the first bytes are handed out only once.
_NEVER_REUSED = 24 << 20


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


@dataclass(frozen=True)
class Place:
    """An address, `offset` bytes into a buffer that has the bytes from `start` to `end`."""

    memory: Memory
    start: int
    end: int
    offset: int = 0

    def __add__(self, nbytes: int) -> "Place":
        return Place(self.memory, self.start, self.end, self.offset + nbytes)

    def __int__(self) -> int:
        return self.memory.address + self.start + self.offset

    @property
    def is_aligned(self) -> bool:
        """Whether four floats can be loaded from here at once."""
        return self.offset % 16 == 0


Pointer = Place | int  # 0 for none


class Launch(NamedTuple):
    source: Source
    blocks: int
    threads: int
    shared_bytes: int
    is_cooperative: bool
    cluster: int
    arguments: Sequence[Pointer]
    written: int  # so many of the first arguments


class Arena:
    """Lays buffers out in one `Memory`, each in the first gap that it fits."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.peak = memory, 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> Place:
        if not 0 <= nbytes < 2**48:
            raise out_of_memory()
        size, start = aligned(nbytes), self.peak
        for i, (low, high) in enumerate(self._gaps if start + size > _NEVER_REUSED else ()):
            if high - low >= size or high == self.peak:
                start, self._gaps[i : i + 1] = low, [(low + size, high)] * (low + size < high)
                break
        self.peak = max(self.peak, start + size)
        return Place(self.memory, start, start + size)

    def give_back(self, place: Place) -> None:
        low, high, gaps = place.start, place.end, self._gaps
        if low == high:
            return
        i = bisect.bisect(gaps, (low, high))
        if i < len(gaps) and gaps[i][0] == high:
            high = gaps.pop(i)[1]
        if i and gaps[i - 1][1] == low:
            low = gaps.pop(i := i - 1)[0]
        gaps.insert(i, (low, high))


class Recorder:
    """What the rows write to: a list of launches, with the memory that they need."""

    def __init__(self, device: Device, scratch: Memory, failure: Place, mailbox: Place) -> None:
        self.device, self.arena = device, Arena(scratch)
        self.failure, self.mailbox = failure, mailbox  # on the host, for an error and for a size
        self.launches: list[Launch] = []
        self.errors: list[Callable[..., Exception]] = []
        self.fallible = 0  # no launch from this one on can fail
        self._borrowed: list[Place] = []

    def launch(
        self,
        code: str,
        kernel: str,
        items: int,
        *arguments: Any,
        written: int = 1,
        threads: int = 0,
        shared_bytes: int = 0,
        is_cooperative: bool = False,
        cluster: int = 1,
    ) -> None:
        """Give a thread to each of `items`; or if `threads` is given, a block of that many.

        `code` is the name of the kernel's header, or else its definition.
        """
        if not items:
            return
        most = _BLOCKS_PER_PROCESSOR * self.device.processors
        blocks = items if threads else min(ceil_div(items, THREADS), most)
        code = f'#include "{code}.cuh"' if code.isidentifier() else code
        source = Source(code, kernel, len(arguments))
        grid = blocks, threads or THREADS, shared_bytes, is_cooperative, cluster
        self.launches.append(Launch(source, *grid, arguments, written))
        if any(x is self.failure for x in arguments[:written]):
            self.fallible = len(self.launches)

    def error_code(self, error: Callable[..., Exception]) -> int:
        """What a kernel reports, with three values, to have `error` of those raised."""
        self.errors.append(error)
        return len(self.errors)

    def floats(self, count: int) -> Place:
        """Memory that lasts until the `with recorder.scratch()` around this ends."""
        self._borrowed.append(self.arena.take(4 * count))
        return self._borrowed[-1]

    @contextmanager
    def scratch(self) -> Iterator[None]:
        kept = len(self._borrowed)
        yield
        while len(self._borrowed) > kept:
            self.arena.give_back(self._borrowed.pop())


def places(launches: Sequence[Launch]) -> Iterator[Place]:
    return (x for launch in launches for x in launch.arguments if isinstance(x, Place))


def as_nodes(launches: Sequence[Launch]) -> list[Node]:
    """Each launch waits for those that wrote what it uses, or that read what it writes."""
    edges = sorted({(id(x.memory), edge) for x in places(launches) for edge in (x.start, x.end)})
    piece_at = {edge: piece for piece, edge in enumerate(edges)}
    writers: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    waited_for: list[set[int]] = []
    nodes = []
    for index, launch in enumerate(launches):
        earlier = set()
        for position, x in enumerate(launch.arguments):
            if not isinstance(x, Place):
                continue
            for piece in range(piece_at[id(x.memory), x.start], piece_at[id(x.memory), x.end]):
                earlier.add(writers.get(piece, index))
                if position < launch.written:
                    earlier.update(readers.pop(piece, ()))
                    writers[piece] = index
                else:
                    readers[piece].append(index)
        earlier.discard(index)
        after = sorted(earlier.difference(*(waited_for[other] for other in earlier)))
        waited_for.append(earlier)
        nodes.append(Node(*launch[:6], list(map(int, launch.arguments)), after))
    return nodes
