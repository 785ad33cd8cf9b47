"""All-reduces on `MultiWorkerMirroredStrategy`, with one replica for each worker process."""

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
from nnops.errors import ClusterError
from nnops.graph import Spec

_LOST = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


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

    def all_sum(self, *parts: tf.Tensor) -> list[tf.Tensor]:
        """Each of `parts`, which share a dtype, summed over the workers by one all-reduce."""
        dtype = parts[0].dtype
        flat = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
        with tf.device(DEVICES["cpu"]):
            sent = tf.cast(flat, dtype if dtype.is_floating or dtype.size >= 4 else tf.int32)
            total = tf.cast(self.strategy.reduce("SUM", sent, axis=None), dtype)
        pieces = tf.split(total, [tf.size(part) for part in parts])
        return [tf.reshape(piece, tf.shape(p)) for piece, p in zip(pieces, parts, strict=True)]

    def may_vary(self, call: Callable[..., Any], specs: Sequence[Spec]) -> bool:
        """Whether `call` has state, as TensorFlow's random functions do."""
        signature = [tf.TensorSpec(list(spec.shape), spec.dtype) for spec in specs]
        graph = tf.function(call, autograph=False).get_concrete_function(*signature).graph
        return any(op.op_def.is_stateful and op.type != "Assert" for op in graph.get_operations())

    def sum_array(self, array: np.ndarray) -> np.ndarray:
        """An int64 vector summed over the workers, outside any step."""
        return np.asarray(self._sum_vector(tf.constant(array))[0].numpy())

    def abort(self, reason: str) -> None:
        """Make every worker's present and future all-reduces fail with `reason`."""
        try:
            context.context().report_error_to_cluster(tf.errors.ABORTED, reason)
        except tf.errors.OpError:  # The cluster is already down, which has the same effect.
            return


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
