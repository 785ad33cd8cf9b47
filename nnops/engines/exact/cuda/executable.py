"""Running a planned program on the card, where its variables stay between steps."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from nnops.engines.exact.cuda.arrays import transfer
from nnops.engines.exact.cuda.host import HostWork
from nnops.engines.exact.cuda.launches import Launch, Place, Recorder, as_nodes, places
from nnops.engines.exact.cuda.reader import Reader
from nnops.engines.exact.planner.calls import Buffer, View
from nnops.engines.exact.planner.plan import Plan, planned
from nnops.engines.exact.script import Script
from nnops.graph import Program, Variable, variable
from nnops.kernels.cuda.device import Device, Memory, aligned

# A function keeps its latest recordings: those that fit in a share of the card, within bounds.
_FEW_RECORDINGS, _MOST_RECORDINGS, _SHARE_OF_CARD = 4, 1024, 1 / 8
_LAUNCH_BYTES = 40 << 10  # that the driver takes for each launch of a graph, as measured on an H100
_SMALL_SCRATCH = 1 << 24  # bytes. Below that it doubles, as a loop may ask for more at each step.

Shape = tuple[int, ...]

_workspaces: "weakref.WeakValueDictionary[Device, Workspace]" = weakref.WeakValueDictionary()


class Storage:
    """A variable's value on the card. A value of another shape is made in the `spare` memory."""

    def __init__(self, device: Device, value: np.ndarray) -> None:
        self._device, self._dtype, self.version = device, value.dtype, 0
        self.memory, self.spare = Memory(device), Memory(device)
        self.write(value)

    def read(self) -> np.ndarray:
        value = np.empty(self.shape, self._dtype)
        with self._device:
            self._device.copy(value.ctypes.data, self.memory.address, value.nbytes)
        return value

    def write(self, value: np.ndarray) -> None:
        with self._device:
            self.memory.write(value)
        self.shape: Shape = value.shape
        self.version += 1


class Workspace:
    """The memory that all functions take turns to use. It is freed with the last of them."""

    def __init__(self, device: Device) -> None:
        self.device, self.scratch = device, Memory(device)
        self.inbox, self.outbox, self._notes = (Memory(device, on_host=True) for _ in range(3))
        with device:
            self._notes.reserve(40)
        self.failure, self.mailbox = Place(self._notes, 0, 32), Place(self._notes, 32, 40)
        self.notes = self._notes.array([4], np.int64)

    @classmethod
    def of(cls, device: Device) -> "Workspace":
        return _workspaces.get(device) or _workspaces.setdefault(device, cls(device))


def _whole(memory: Memory) -> Place:
    return Place(memory, 0, 1)


def _side_by_side(memory: Memory, lengths: Sequence[int]) -> list[Place]:
    edges = itertools.accumulate(map(aligned, lengths), initial=0)
    return [Place(memory, start, end) for start, end in itertools.pairwise(edges)]


class Graph:
    """Launches that start together. The driver's graph is made again if their memory has moved."""

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device, self.launches = device, launches
        self._memories = list({x.memory for x in places(launches)})
        self._moves, self._addresses = -1, [-1]

    def prepared(self) -> Callable[[], None]:
        """What starts the launches, and does not wait for them."""
        if self._moves != self._device.moves:
            addresses = [memory.address for memory in self._memories]
            if addresses != self._addresses:
                self._start = self._device.graph(as_nodes(self.launches))
            self._moves, self._addresses = self._device.moves, addresses
        return self._start


class Recording:
    """A script's launches for one set of shapes, and of the `sizes` that it reads from data.

    A graph leads up to each pause for the host, and three more follow. The first of those ends once
    the outputs and any error are known, so the caller need not wait for the second. The third
    assigns the variables, and is started only if nothing failed.
    """

    def __init__(self, runner: "Runner", arrays: Sequence[np.ndarray], sizes: list[int]) -> None:
        """This runs through the last pause. The step is already past those that gave `sizes`."""
        script, self._space = runner.script, runner.space
        space, self.sizes = self._space, list(sizes)
        self._r = r = Recorder(space.device, space.scratch, space.failure, space.mailbox)
        self._pauses: list[tuple[Graph, HostWork]] = []
        self._peaks = [0]  # the scratch memory in use at the start, and by each pause
        self._done = 0  # launches that are in those graphs
        reader = Reader(r, runner.constants, self._pause)
        self._inputs = _side_by_side(space.inbox, [array.nbytes for array in arrays])
        self.stage(arrays)
        for view, array, staged in zip(script.inputs, arrays, self._inputs, strict=True):
            reader.give(view, array.shape, place := r.arena.take(array.nbytes))
            transfer(r, place, staged, array.nbytes)
        r.fallible = len(r.launches)  # or the next call could stage its inputs too early
        for v, view in script.variables.items():
            reader.give(view, runner.storages[v].shape, _whole(runner.storages[v].memory))
        for view, memory in zip(script.cached, runner.cached, strict=True):
            reader.give(view, [reader.size(view.count)], _whole(memory))
        reader.follow(script.steps)

        def described(view: View) -> tuple[Shape, int]:
            shape = tuple(map(reader.size, view.sizes))
            return shape, math.prod(shape) * view.dtype.itemsize

        ready = max([self._done, r.fallible, *(reader.finished[y.buffer] for y in script.outputs)])
        rest, r.launches[ready:] = r.launches[ready:], []
        outputs = list(map(described, script.outputs))
        targets = [*map(_whole, runner.kept)] or _side_by_side(
            space.outbox, [n for _, n in outputs]
        )
        self._needs = [(memory, n) for memory, (_, n) in zip(runner.kept, outputs, strict=False)]
        self._needs += [(x.memory, x.end) for x in (*self._inputs[-1:], *targets[-1:])]
        self._outputs = []
        for y, (shape, nbytes), to in zip(script.outputs, outputs, targets, strict=True):
            transfer(r, to, reader.place(y), nbytes, y.dtype.kind == "f")
            self._outputs += [] if runner.kept else [(shape, y.dtype, to.start)]
        first, r.launches = r.launches[self._done :], []

        reader.follow(script.commits)
        self._resized: list[tuple[Storage, Shape]] = []
        for v, view in script.updates.items():
            storage, (shape, nbytes) = runner.storages[v], described(view)
            if shape != storage.shape:
                self._resized.append((storage, shape))
                self._needs.append((storage.spare, 1 << nbytes.bit_length()))  # it may keep growing
            to = _whole(storage.memory if shape == storage.shape else storage.spare)
            transfer(r, to, reader.place(view), nbytes, view.dtype.kind == "f")
        self._graphs = [Graph(space.device, part) for part in (first, rest, r.launches)]
        self.length = self._done + sum(len(graph.launches) for graph in self._graphs)
        space.device.load(launch.source for launch in (*first, *rest, *r.launches))

    def stage(self, arrays: Sequence[np.ndarray]) -> None:
        space = self._space
        space.notes[0] = 0
        space.inbox.reserve(self._inputs[-1].end if arrays else 0)
        for array, place in zip(arrays, self._inputs, strict=True):
            if array.size:
                space.inbox.array(array.shape, array.dtype, place.start)[...] = array

    def run_through(self, index: int) -> int:
        """Run from the pause before to the end of this one, and give its size."""
        space, (graph, work) = self._space, self._pauses[index]
        # No more than that, since what follows was recorded for sizes that may not come again.
        self._reserve(self._peaks[index + 1], self._peaks[index])
        graph.prepared()()
        space.device.wait()
        self._raise_any_failure()
        return work()

    def finish(self) -> list[np.ndarray]:
        """Run what follows the last pause."""
        space, device = self._space, self._space.device
        self._reserve(self._r.arena.peak, self._peaks[-1])
        for memory, nbytes in self._needs:
            memory.reserve(nbytes)
        first, rest, commit = [graph.prepared() for graph in self._graphs]
        first()
        outputs = [space.outbox.array(*where) for where in self._outputs]  # while the card works
        if self._graphs[1].launches:
            device.mark()
            rest()
            device.wait_for_mark()
        else:
            device.wait()
        self._raise_any_failure()
        outputs = [output.copy() for output in outputs]
        commit()
        for storage, shape in self._resized:
            storage.memory.swap(storage.spare)
            storage.shape = shape
        return outputs

    def _pause(self, work: HostWork) -> int:
        r, index = self._r, len(self._pauses)
        self._pauses.append((Graph(r.device, r.launches[self._done :]), work))
        self._peaks.append(r.arena.peak)
        self._done = len(r.launches)
        if index == len(self.sizes):
            self.sizes.append(self.run_through(index))
        return self.sizes[index]

    def _reserve(self, nbytes: int, keep: int) -> None:
        if nbytes > (scratch := self._space.scratch).capacity:
            scratch.reserve(max(nbytes, min(2 * scratch.capacity, _SMALL_SCRATCH)), keep)

    def _raise_any_failure(self) -> None:
        if code := self._space.notes[0]:
            raise self._r.errors[code - 1](*self._space.notes[1:4].tolist())


class Runner:
    """Runs one plan. A cache's plan leaves its outputs on the card, in `kept`."""

    def __init__(self, plan: Plan, space: Workspace, is_cache: bool = False) -> None:
        self.script, self.space = Script(plan), space
        self.constants: dict[Buffer, Memory] = {}
        self.storages = {
            v: v.storage(space.device, lambda value: Storage(space.device, value))
            for v in plan.variables
        }
        self.kept = [Memory(space.device) for _ in plan.outputs] if is_cache else []
        self._caches = [Runner(cache, space, is_cache=True) for cache in plan.caches]
        self.cached = [memory for cache in self._caches for memory in cache.kept]
        self._resizable = [storage for v, storage in self.storages.items() if None in v.shape]
        self._recordings: dict[tuple[tuple[Shape, ...], tuple[int, ...]], Recording] = {}
        self._versions: list[int] | None = None

    def refresh(self) -> None:
        """Bring the variables and the cached values up to date."""
        for v, storage in self.storages.items():
            v.refresh(storage)
        for cache in self._caches:
            cache.refresh()
        if self.kept and (now := [s.version for s in self.storages.values()]) != self._versions:
            self.run([])
            self._versions = now

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = (*[x.shape for x in arrays], *[x.shape for x in self._resizable])
        try:
            sizes: list[int] = []
            if recording := self._find(shapes, sizes):
                recording.stage(arrays)
            while recording and (index := len(sizes)) < len(recording.sizes):
                sizes.append(recording.run_through(index))
                if sizes[index] != recording.sizes[index]:
                    recording = self._find(shapes, sizes)
            if not recording:
                recording = Recording(self, arrays, sizes)
                self._make_room(recording.length)
            self._recordings.pop(key := (shapes, tuple(recording.sizes)), None)
            self._recordings[key] = recording
            return recording.finish()
        except BaseException:
            self.space.device.wait()  # the card may still be reading the inputs
            raise

    def _make_room(self, launches: int) -> None:
        kept, most = self._recordings, self.space.device.bytes * _SHARE_OF_CARD / _LAUNCH_BYTES
        launches += sum(recording.length for recording in kept.values())
        while len(kept) >= (_FEW_RECORDINGS if launches > most else _MOST_RECORDINGS):
            launches -= kept.pop(next(iter(kept))).length

    def _find(self, shapes: tuple[Shape, ...], sizes: list[int]) -> Recording | None:
        """The latest whose sizes start with these. All such lay memory out alike up to there."""
        if whole := self._recordings.get((shapes, tuple(sizes))):
            return whole
        for (its_shapes, _), recording in reversed(self._recordings.items()):
            if its_shapes == shapes and recording.sizes[: len(sizes)] == sizes:
                return recording
        return None


class GpuFunction:
    def __init__(self, program: Program, device: Device) -> None:
        with variable.lock, planned(program) as plan:
            self._runner = Runner(plan, Workspace.of(device))
        self._assigned = {v: self._runner.storages[v] for v, _ in program.updates}
        self._sources, self._refreshed = program.variables, -1  # as of so many changes
        self.implementation = {"device": "gpu"}
        if program.find("rnn"):
            self.implementation["rnn"] = "kernel"

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with variable.lock, self._runner.space.device:
            if (changes := Variable.changes) != self._refreshed:
                self._runner.refresh()
                if not any(v.is_lent for v in self._sources):  # or it could change unannounced
                    self._refreshed = changes
            # Said beforehand, so that Ctrl-C at any point leaves no variable with a stale copy.
            self._announce()
            try:
                return self._runner.run(arrays)
            finally:
                self._announce()  # for a signal handler that has read meanwhile

    def _announce(self) -> None:
        for assigned, storage in self._assigned.items():
            storage.version += 1
            assigned.changed_in(storage)
