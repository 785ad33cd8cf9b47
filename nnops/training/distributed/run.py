"""`MainLoop.run` on several workers: one decision for all, and files on the chief alone.

Steps give every worker the same results, so callbacks mostly agree by themselves. What one worker
alone can see (a signal, its own callback's request, the chief's disk) is exchanged here.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from nnops.archive import records
from nnops.errors import FallbackWarning
from nnops.training.callbacks import Hooks
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.distributed.cluster import Cluster, digest
from nnops.training.results import Results
from nnops.training.run import Requests, Run, Snapshot
from nnops.training.state import State, Values
from nnops.training.tasks import Task

if TYPE_CHECKING:
    from nnops.training.loop import MainLoop

_REQUESTS = ("stop", "save", "rollback", "interrupt")


class SharedRun(Run):
    def __init__(self, loop: "MainLoop", hooks: Hooks, checkpoints: Checkpoints) -> None:
        self._cluster = cluster = loop.cluster
        if checkpoints.path is not None:
            checkpoints = cast(Checkpoints, _ChiefsFiles(checkpoints, cluster))
        super().__init__(loop, hooks, checkpoints)
        outline = [(tuple(v.shape), v.dtype) for v in self.state.variables]
        self.seed = cluster._roll_call(
            "the start of a run",
            digest([outline, loop.epochs, len(loop.tasks), checkpoints.path is None]),
            "each must have the same model, optimizer, tasks and epochs, and set a checkpoint "
            "path if the chief does",
            self.seed,
        )[0]
        cluster._share(self.state.variables)
        self.state: _SharedState = _SharedState(self.state, cluster)
        self._safe = Snapshot(0, self.state.read())
        self._batches_before = cluster._split_batches

    def evaluate(self) -> None:
        super().evaluate()
        if self._agreed().interrupt:
            self.stop_reason = "interrupted"

    def _move(self, task: Task) -> None:
        with self.state.in_step():
            super()._move(task)

    def _settle(self) -> None:
        with self.state.in_step():
            super()._settle()

    def _agreed(self) -> Requests:
        """What any worker has asked. It is a copy, which a later signal cannot change."""
        asked = self.asked
        own = sum(bool(getattr(asked, name)) << bit for bit, name in enumerate(_REQUESTS))
        votes = self._cluster._roll_call("a pause between batches", value=own)
        agreed = Requests()
        for bit, name in enumerate(_REQUESTS):
            if askers := [rank for rank, vote in enumerate(votes) if vote >> bit & 1]:
                value = self._reason(askers[0]) if name == "stop" else True
                setattr(asked, name, value)
                setattr(agreed, name, value)
        return agreed

    def _reason(self, rank: int) -> str:
        own = str(self.asked.stop).encode()
        return self._cluster._broadcast("the reason to stop", own, rank).decode()

    def _is_sound(self, results: Results) -> bool:
        if self._cluster._split_batches == self._batches_before:
            self._batches_before = -1
            warnings.warn(
                f"the function of {self.task.name!r} is not a K.function, so every worker runs "
                "all of each batch; wrap the K.function that it calls in loop.cluster.function",
                FallbackWarning,
                stacklevel=2,
            )
        return super()._is_sound(results)


class _SharedState(State):
    """Counts as finite only if it is on every worker, and is then made equal on all."""

    def __init__(self, own: State, cluster: Cluster) -> None:
        super().__init__(own.variables, (), own.schedule)
        self._cluster, self._is_in_step = cluster, False

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Outside this, as when clearing up after an error, the others cannot be counted on."""
        before, self._is_in_step = self._is_in_step, True
        try:
            yield
        finally:
            self._is_in_step = before

    def read_if_finite(self) -> Values | None:
        values = super().read_if_finite()
        if not self._is_in_step:
            return values
        own = 0 if values is None else digest(values) | 1
        digests = self._cluster._roll_call("a check of the weights", value=own)
        if not all(digests):
            return None
        if len(set(digests)) > 1:
            warnings.warn(
                "the workers' variables have drifted apart, so all now take the chief's; the "
                "machines round differently, or a callback changes variables on only some",
                RuntimeWarning,
                stacklevel=2,
            )
            self._cluster._share(self.variables)
        return self.read()


class _ChiefsFiles:
    """Stands in for `Checkpoints`. The others touch no disk, and get the file from the chief."""

    def __init__(self, own: Checkpoints, cluster: Cluster) -> None:
        self._own, self._cluster = own, cluster

    def __getattr__(self, name: str) -> Any:
        is_write = name in ("start_afresh", "save", "save_history")
        if is_write and not self._cluster.is_chief:
            return lambda *_: None
        return getattr(self._own, name)

    def load(self) -> Record | None:
        record = self._own.load() if self._cluster.is_chief else None
        file = self._own.latest if record is not None else None
        data = self._cluster._broadcast("resuming", file.read_bytes() if file else b"")
        if data and not self._cluster.is_chief:
            record = records.read(data, self._own.allow_pickle)
        return record
