"""Joining the cluster."""

import copy
import math
import os
from typing import TYPE_CHECKING

from nnops.backend.functions import Function
from nnops.errors import ArgumentError, import_optional
from nnops.training.distributed import tf_config
from nnops.training.distributed.channel import Channel
from nnops.training.distributed.function import SplitFunction
from nnops.validate import integer

if TYPE_CHECKING:
    from nnops.engines.tensorflow.collectives import Collectives

_TIMEOUT, _START_TIMEOUT = 30.0, 300.0

_joined: "Cluster | None" = None


def join_cluster(timeout: float | None = None, start_timeout: float | None = None) -> "Cluster":
    """Meet the workers that `TF_CONFIG` lists. Without it, this process is a cluster of one.

    It must come before TensorFlow first runs anything. Later calls give the same cluster.

    Args:
        timeout: A worker that is silent for this many seconds counts as dead. `None` is 30.
        start_timeout: How many seconds to wait for all workers to start. `None` is 300.
    """
    global _joined
    limits = (
        _seconds(timeout, "timeout", _TIMEOUT),
        _seconds(start_timeout, "start_timeout", _START_TIMEOUT),
    )
    if _joined is not None:
        if timeout not in (None, _joined.timeout):
            raise ArgumentError(
                f"the cluster was already joined with timeout={_joined.timeout:g}, got {timeout}; "
                "pass it to the first call"
            )
        return _joined
    layout = tf_config.parse(os.environ.get("TF_CONFIG", ""))
    if layout is None or len(layout.addresses) == 1:
        return Cluster(None, limits[0])
    import_optional("tensorflow", "training on several workers")
    from nnops.engines.tensorflow.collectives import Collectives

    _joined = Cluster(Collectives(*layout, *limits), limits[0])
    return _joined


def _seconds(value: object, name: str, default: float) -> float:
    if value is not None and not (isinstance(value, int | float) and 1 <= value < math.inf):
        raise ArgumentError(f"{name} must be a number of seconds, at least 1, got {value!r}")
    return default if value is None else float(value)


class Cluster:
    """The workers that train together. Get it from `join_cluster` or `loop.cluster`.

    Every worker must make the same calls in the same order.

    Attributes:
        rank (int): This worker's place, from 0 for the chief to `size - 1`.
        size (int): The number of workers.
    """

    def __init__(self, team: "Collectives | None" = None, timeout: float = _TIMEOUT) -> None:
        self._channel = channel = Channel(team, timeout)
        self.rank, self.size, self.timeout = channel.rank, channel.size, timeout
        self._shards: int | None = None  # those of the loop that this copy belongs to

    @property
    def is_chief(self) -> bool:
        """Whether this worker is the one that prints and saves."""
        return self.rank == 0

    def function(self, function: Function, shards: int | None = None) -> Function:
        """`function`, with the rows of each batch split among the workers.

        All workers pass it the same whole batch, and all get the whole batch's results and updates.
        Its first call gives every worker the chief's values of its variables.

        Args:
            function: A `K.function`.
            shards: As for `MainLoop`. `None` is that of the loop whose `cluster` this is.
        """
        if not isinstance(function, Function):
            raise ArgumentError(
                f"only a function made by K.function can be split among workers, got {function!r}"
            )
        shards = self._shards if shards is None else self._checked(shards)
        if isinstance(function, SplitFunction):
            if shards in (None, function.shards):
                return function
            function = function.whole
        is_whole = self.size == 1 and shards in (None, 1)
        return function if is_whole else SplitFunction(function, self._channel, shards)

    def _with_shards(self, shards: int) -> "Cluster":
        twin = copy.copy(self)
        twin._shards = self._checked(shards)
        return twin

    def _checked(self, shards: int) -> int:
        if (shards := integer(shards, "shards", 1)) < self.size:
            raise ArgumentError(
                f"each worker needs a shard, got shards={shards} for {self.size} workers; "
                f"start at most {shards}, or pass more shards"
            )
        return shards

    def __repr__(self) -> str:
        return f"<worker {self.rank} of {self.size}>"
