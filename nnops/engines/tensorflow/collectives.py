"""Sums over workers on `MultiWorkerMirroredStrategy`, with one replica for each worker process."""

import functools
import itertools
import math
import re
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# The strategy takes no time limits, so they are set on the context before it is made.
from tensorflow.python.distribute import multi_worker_util
from tensorflow.python.distribute.collective_all_reduce_strategy import coordination_config_pb2
from tensorflow.python.eager import context

from nnops.engines.tensorflow.executable import limit_threads
from nnops.engines.tensorflow.storage import DEVICES
from nnops.engines.tensorflow.tapes import may_vary
from nnops.errors import ClusterError

_LOST = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)
_FIRST_GROUP = 1 << 20  # clear of the strategy's own keys, which count up from 1


class _Broadcast:
    """Arrays from one fixed member of a group of workers to the others, bit for bit."""

    def __init__(self, key: int, members: int) -> None:
        # TensorFlow ties an instance key to one shape, so a message's length is its key.
        def send(words: tf.Tensor) -> tf.Tensor:
            sent = tf.raw_ops.CollectiveBcastSendV2(
                input=words, group_size=members, group_key=key, instance_key=tf.size(words)
            )
            return tf.size(sent)

        def receive(count: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.CollectiveBcastRecvV2(
                group_size=members, group_key=key, instance_key=count, T=tf.int32, shape=[count]
            )

        self._send = _on_host(send, tf.TensorSpec([None], tf.int32))
        self._receive = _on_host(receive, tf.TensorSpec([], tf.int32))

    def send(self, words: np.ndarray) -> None:
        self._send(tf.constant(words))

    def receive(self, count: int) -> np.ndarray:
        return np.asarray(self._receive(tf.constant(count)).numpy())


def _on_host(function: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Any:
    def placed(x: tf.Tensor) -> tf.Tensor:
        with tf.device(DEVICES["cpu"]):
            return function(x)

    return tf.function(placed, autograph=False).get_concrete_function(spec)


class Collectives:
    """This process's place in a cluster. Making one waits until all workers have arrived.

    TensorFlow's coordination service aborts every all-reduce once a worker has sent no heartbeat
    for `timeout` seconds.
    """

    def __init__(
        self,
        jobs: Mapping[str, Sequence[str]],
        task: tuple[str, int],
        timeout: float,
        start_timeout: float,
    ) -> None:
        runtime = context.context()
        if runtime._context_handle is not None:
            raise ClusterError(
                "TensorFlow has already started, and can only join a cluster before that; "
                "call nnops.training.join_cluster() at the top of the script"
            )
        limit_threads()
        spec = tf.train.ClusterSpec({job: list(hosts) for job, hosts in jobs.items()})
        self.rank: int = multi_worker_util.id_in_cluster(spec, *task)
        self.size = sum(map(len, jobs.values()))
        runtime.configure_coordination_service(
            "standalone",
            service_leader=multi_worker_util.coordination_leader(spec),
            cluster_register_timeout_in_ms=math.ceil(start_timeout * 1000),
            heartbeat_timeout_in_ms=math.ceil(timeout * 1000),
            coordinated_jobs=[
                coordination_config_pb2.CoordinatedJob(name=job, num_tasks=len(hosts))
                for job, hosts in jobs.items()
            ],
        )
        # Otherwise the time limit covers only reaching the chief, who waits an hour for the rest.
        runtime.coordination_service.cluster_register_with_barrier = True
        # With no GPU declared there is one replica, on the host, whatever the step itself runs on.
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            spec, task_type=task[0], task_id=task[1], num_accelerators={"GPU": 0}, rpc_layer="grpc"
        )
        try:
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        except tf.errors.OpError as error:
            raise ClusterError(
                f"{task[0]} {task[1]} at {jobs[task[0]][task[1]]} could not join the cluster "
                f"{dict(jobs)}; its port must be free, and all workers must start within "
                f"{start_timeout:g} s. TensorFlow says: {_summary(error)}"
            ) from error
        finally:
            _restore_sigterm()
        summed = tf.function(self.all_sum, autograph=False)
        self._sum_vector = summed.get_concrete_function(tf.TensorSpec([None], tf.int64))

    @functools.cached_property
    def _relay(self) -> tuple[_Broadcast, _Broadcast, _Broadcast]:
        """From the worker before this one, to the one after it, and from the last to all."""
        before, after = (_Broadcast(_FIRST_GROUP + self.rank + i, 2) for i in (0, 1))
        return before, after, _Broadcast(_FIRST_GROUP, self.size)

    def all_sum(self, *parts: tf.Tensor) -> list[tf.Tensor]:
        """Each of `parts`, which share a dtype, summed over the workers by one all-reduce."""
        dtype = parts[0].dtype
        flat = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
        with tf.device(DEVICES["cpu"]):
            sent = tf.cast(flat, dtype if dtype.is_floating or dtype.size >= 4 else tf.int32)
            total = tf.cast(self.strategy.reduce("SUM", sent, axis=None), dtype)
        pieces = tf.split(total, [tf.size(part) for part in parts])
        return [tf.reshape(piece, tf.shape(p)) for piece, p in zip(pieces, parts, strict=True)]

    def sum_in_order(self, runs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """For each run of terms, all workers' terms added one by one, in order of rank.

        The running totals pass from each worker to the next, and the last gives them to all. So
        what is sent does not depend on the number of terms. The terms share a dtype, and the first
        worker has one in each run.
        """
        firsts = [run[0] for run in runs]
        count = -(-sum(x.nbytes for x in firsts) // 4)
        if not count:
            return firsts
        before, after, everyone = self._relay
        words = before.receive(count) if self.rank else np.zeros(count, np.int32)
        for total, run in zip(_views(words, firsts), runs, strict=True):
            if self.rank:
                for term in run:
                    total += term
            else:
                total[...] = run[0]
        if self.rank == self.size - 1:
            everyone.send(words)
        else:
            after.send(words)
            words = everyone.receive(count)
        return _views(words, firsts)

    may_vary = staticmethod(may_vary)

    def sum_array(self, array: np.ndarray) -> np.ndarray:
        """An int64 vector summed over the workers, outside any step."""
        return np.asarray(self._sum_vector(tf.constant(array))[0].numpy())

    def abort(self, reason: str) -> None:
        """Make every worker's present and future all-reduces fail with `reason`."""
        try:
            context.context().report_error_to_cluster(tf.errors.ABORTED, reason)
        except tf.errors.OpError:  # The cluster is already down, which has the same effect.
            return


def _views(words: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Arrays of these shapes and dtypes, one after the other in the memory of `words`."""
    starts = itertools.accumulate((x.nbytes for x in like), initial=0)
    return [np.ndarray(x.shape, x.dtype, words, at) for x, at in zip(like, starts, strict=False)]


def _restore_sigterm() -> None:
    """On joining, TensorFlow installs a handler in C that only takes note of the signal."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def lost_contact(error: BaseException) -> str | None:
    """TensorFlow's account of it, if `error` means that an all-reduce lost a worker."""
    cause = error if isinstance(error, tf.errors.OpError) else error.__cause__
    return _summary(cause) if isinstance(cause, _LOST) else None


def _summary(error: tf.errors.OpError) -> str:
    """The message without its stack trace and boilerplate."""
    text = re.sub(r"(?s).*Collective ops is aborted by: ", "", error.message)
    text = re.sub(r"(?s)^Graph execution error:.*\n  File [^\n]*\n\n", "", text)
    ends = r"The error could be|The tasks have crashed|Additional GRPC|\[\[|\[Op:|\[type\."
    return " ".join(re.split(ends, text)[0].split())
