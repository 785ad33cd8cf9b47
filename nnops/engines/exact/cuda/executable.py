"""Running a planned program on the card, where its variables stay between steps."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnops.engines.exact.cuda.arrays import copy, transfer
from nnops.engines.exact.cuda.launches import Launch, Place, Recorder, as_nodes, places
from nnops.engines.exact.cuda.reader import Reader
from nnops.engines.exact.planner.calls import Buffer
from nnops.engines.exact.planner.plan import Plan, planned
from nnops.engines.exact.script import Script
from nnops.graph import Program, variable
from nnops.kernels.cuda.device import Device, Memory, aligned

_MOST_RECORDINGS = 64  # of one function, for different shapes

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
        self.failure, self.fetched = Place(self._notes, 0, 32), Place(self._notes, 32, 40)
        self.notes = self._notes.array([5], np.int64)

    @classmethod
    def of(cls, device: Device) -> "Workspace":
        return _workspaces.get(device) or _workspaces.setdefault(device, cls(device))


def _whole(memory: Memory) -> Place:
    return Place(memory, 0, 1)


def _side_by_side(memory: Memory, lengths: Sequence[int]) -> list[Place]:
    edges = itertools.accumulate(map(aligned, lengths), initial=0)
    return [Place(memory, start, end) for start, end in itertools.pairwise(edges)]


class Recording:
    """A script's launches for one set of shapes, in three graphs.

    The first ends once the outputs and any error are known, so the caller need not wait for the
    second. The third assigns the variables, and is started only if nothing failed.
    """

    def __init__(self, runner: "Runner", arrays: Sequence[np.ndarray]) -> None:
        script, self._space = runner.script, runner.space
        space, self.reads_sizes = self._space, False
        self._r = r = Recorder(space.device, space.scratch, space.failure)
        self._done = 0  # launches that ran while this was recorded
        reader = Reader(r, runner.constants, self._fetch)
        self._inputs = _side_by_side(space.inbox, [array.nbytes for array in arrays])
        self._stage(arrays)
        for view, array, staged in zip(script.inputs, arrays, self._inputs, strict=True):
            reader.give(view, array.shape, place := r.arena.take(array.nbytes))
            transfer(r, place, staged, array.nbytes)
        r.fallible = len(r.launches)  # or the next call could stage its inputs too early
        for v, view in script.variables.items():
            reader.give(view, runner.storages[v].shape, _whole(runner.storages[v].memory))
        for view, memory in zip(script.cached, runner.cached, strict=True):
            reader.give(view, [reader.size(view.count)], _whole(memory))
        reader.follow(script.steps)

        def described(view: Any) -> tuple[Shape, int]:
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
        self._parts = first, rest, r.launches
        self._memories = list({x.memory for part in self._parts for x in places(part)})
        self._graphs: tuple[list[int], list[Callable[[], None]]] = [-1], []

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        space, device = self._space, self._space.device
        self._stage(arrays)
        space.scratch.reserve(self._r.arena.peak, keep=self.reads_sizes)
        for memory, nbytes in self._needs:
            memory.reserve(nbytes)
        addresses = [memory.address for memory in self._memories]
        if addresses != self._graphs[0]:
            device.load(launch.source for part in self._parts for launch in part)
            self._graphs = addresses, list(map(self._graph, self._parts))
        first, rest, commit = self._graphs[1]
        first()
        device.mark()
        rest()
        device.wait_for_mark()
        self._raise_any_failure()
        outputs = [space.outbox.array(*where).copy() for where in self._outputs]
        commit()
        for storage, shape in self._resized:
            storage.memory.swap(storage.spare)
            storage.shape = shape
        return outputs

    def _graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return self._space.device.graph(as_nodes(launches))

    def _stage(self, arrays: Sequence[np.ndarray]) -> None:
        space = self._space
        space.notes[0] = 0
        space.inbox.reserve(self._inputs[-1].end if arrays else 0)
        for array, place in zip(arrays, self._inputs, strict=True):
            if array.size:
                space.inbox.array(array.shape, array.dtype, place.start)[...] = array

    def _fetch(self, place: Place, dtype: np.dtype) -> int:
        space, r, self.reads_sizes = self._space, self._r, True
        copy(r, space.fetched, place, dtype.itemsize, 0)
        space.scratch.reserve(r.arena.peak, keep=True)
        self._graph(r.launches[self._done :])()
        space.device.wait()
        self._done = len(r.launches)
        self._raise_any_failure()
        return int(space.notes[4:].view(dtype)[0])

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
        self._recordings: dict[tuple[Shape, ...], Recording] = {}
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
        key = (*[x.shape for x in arrays], *[x.shape for x in self._resizable])
        try:
            recording = self._recordings.pop(key, None) or Recording(self, arrays)
            if not recording.reads_sizes:
                self._recordings[key] = recording
            if len(self._recordings) > _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            return recording.run(arrays)
        except BaseException:
            self.space.device.wait()  # the card may still be reading the inputs
            raise


class GpuFunction:
    def __init__(self, program: Program, device: Device) -> None:
        with variable.lock, planned(program) as plan:
            self._runner = Runner(plan, Workspace.of(device))
        self._assigned = {v: self._runner.storages[v] for v, _ in program.updates}
        self.implementation = {"device": "gpu"}
        if program.find("rnn"):
            self.implementation["rnn"] = "kernel"

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with variable.lock, self._runner.space.device:
            self._runner.refresh()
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
