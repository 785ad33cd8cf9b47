"""`MainLoop.run` on several workers: one decision for all, and files on the chief alone.

Steps give every worker the same results, so callbacks mostly agree by themselves. What one worker
alone can see (a signal, its own callback's request, the chief's disk) is exchanged here.
"""

import copy

from nnops.archive import records
from nnops.training.callbacks import Hooks
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.distributed.channel import Channel, digest
from nnops.training.notices import warn
from nnops.training.resumable import Snapshot
from nnops.training.run import Run
from nnops.training.sharding import Sharding
from nnops.training.state import State, Values
from nnops.training.tasks import Loop, Requests

_REQUESTS = ("stop", "save", "rollback", "interrupt")


class SharedRun(Run):
    def __init__(
        self,
        loop: Loop,
        hooks: Hooks,
        checkpoints: Checkpoints,
        sharding: Sharding,
        channel: Channel,
    ) -> None:
        super().__init__(loop, hooks, checkpoints, sharding)
        self._channel, self._has_files = channel, checkpoints.path is not None
        if self._has_files and channel.rank:  # The others touch no disk.
            self.checkpoints = copy.copy(checkpoints)
            self.checkpoints.path = self.checkpoints.history_path = None
        outline = [(tuple(v.shape), v.dtype) for v in self.state.variables]
        self.seed = channel.all_gather(
            "the start of a run",
            digest([outline, loop.epochs, len(loop.tasks), self._has_files, sharding.asked]),
            "each must have the same model, optimizer, tasks, epochs and shards, and set a "
            "checkpoint path if the chief does",
            self.seed,
        )[0]
        channel.broadcast_variables(self.state.variables)
        self.state = State(self.state.variables, (), self.state.schedule)
        self._safe = Snapshot(0, self.state.read())

    def _load(self) -> Record | None:
        """The chief sends its file to the others."""
        record = super()._load()
        if not self._has_files:
            return record
        file = record and self.checkpoints.latest
        data = self._channel.broadcast("resuming", file.read_bytes() if file else b"")
        return record or (records.read(data, self.checkpoints.allow_pickle) if data else None)

    def _agreed(self) -> Requests:
        """What any worker has asked. It is a copy, which a later signal cannot change."""
        asked = self.requests
        own = sum(bool(getattr(asked, name)) << bit for bit, name in enumerate(_REQUESTS))
        votes = self._channel.all_gather("a pause between batches", value=own)
        agreed = Requests()
        for bit, name in enumerate(_REQUESTS):
            if askers := [rank for rank, vote in enumerate(votes) if vote >> bit & 1]:
                value = self._reason(askers[0]) if name == "stop" else True
                setattr(asked, name, value)
                setattr(agreed, name, value)
        return agreed

    def _reason(self, rank: int) -> str:
        own = str(self.requests.stop).encode()
        return self._channel.broadcast("the reason to stop", own, rank).decode()

    def _read_if_finite(self) -> Values | None:
        """The state counts as finite only if it is on every worker, and is then made equal."""
        values = super()._read_if_finite()
        own = 0 if values is None else digest(values) | 1
        digests = self._channel.all_gather("a check of the weights", value=own)
        if not all(digests):
            return None
        if len(set(digests)) > 1:
            warn(
                "the workers' variables have drifted apart, so all now take the chief's; the "
                "machines round differently, or a callback changes variables on only some"
            )
            self._channel.broadcast_variables(self.state.variables)
        return self.state.read()
