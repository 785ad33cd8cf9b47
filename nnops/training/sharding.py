"""Into how many shards a run cuts its batches. A checkpoint fixes that for the rest of the run."""

from nnops.backend.functions import Function
from nnops.errors import FallbackWarning
from nnops.training.checkpoints import Record
from nnops.training.distributed import Cluster
from nnops.training.distributed.channel import ShardsError
from nnops.training.distributed.function import SplitFunction
from nnops.training.notices import warn
from nnops.training.state import find_holders
from nnops.training.tasks import Loop


class Sharding:
    """`count` is `None` if the run has one shard for each worker, however many those are."""

    def __init__(self, loop: Loop, cluster: Cluster) -> None:
        self._loop, self._cluster = loop, cluster
        holders = find_holders(loop.train_task.func)
        self._steps = [holder for holder in holders if isinstance(holder, SplitFunction)]
        self.asked = cluster._shards or next((f.asked for f in self._steps if f.asked), None)
        self.count = self.asked or next((f.shards for f in self._steps if f.shards), None)
        self._batches_before = cluster._channel.split_batches

    def settle(self, record: Record | None) -> None:
        """Take the checkpoint's count, if there is one, and split every task by it."""
        if record is not None:
            self.count = self._resumed_count(record)
        if self.count is None:
            return
        train = self._loop.train_task
        if not isinstance(train.func, Function):
            found = {step.shards or self._cluster.size for step in self._steps}
            if (found or {self.asked or 1}) != {self.count}:
                raise ShardsError(
                    f"this run has shards={self.count}, but the function of {train.name!r} is "
                    f"Python code, whose step has {max(found, default=1)}; pass "
                    f"shards={self.count} to the loop, and wrap the step in loop.cluster.function"
                )
        for task in self._loop.tasks:
            if isinstance(task.func, Function):
                task._set_function(self._cluster.function(task.func, self.count))

    def _resumed_count(self, record: Record) -> int | None:
        saved, workers = record.get("shards"), self._cluster.size
        if self.asked not in (None, saved or 1):
            written = f"with shards={saved}" if saved else "without shards"
            raise ShardsError(
                f"the checkpoint was written {written}, and this run has shards={self.asked}, "
                "which would give other results; leave shards out to go on as that run, or use "
                "another path"
            )
        # Without shards, `exact` has trained on whole batches, which no two workers can repeat.
        limit = saved or (1 if self.count and record.get("training_version") else workers)
        if workers > limit:
            raise ShardsError(
                f"the checkpoint's run has shards={limit}, so it cannot go on with {workers} "
                f"workers; start at most {limit}, or begin a new run with more shards"
            )
        return saved or self.count

    def check_step(self) -> None:
        """Warn once if a training step has run on whole batches."""
        cluster = self._cluster
        is_wanted = (self.count or cluster.size) > 1
        if is_wanted and cluster._channel.split_batches == self._batches_before:
            self._batches_before = -1
            effect = (
                "every worker runs all of each batch"
                if cluster.size > 1
                else "shards= has no effect"
            )
            warn(
                f"the function of {self._loop.train_task.name!r} is not a K.function, so {effect}; "
                "wrap the K.function that it calls in loop.cluster.function",
                FallbackWarning,
            )
