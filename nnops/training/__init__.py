"""Training that can be killed and resumed to the same bits. See docs/training.md."""

from nnops.training.callbacks import Callback, CheckpointEpoch, LambdaCallback, NaNDetector
from nnops.training.data import batching
from nnops.training.distributed import Cluster, join_cluster
from nnops.training.loop import MainLoop
from nnops.training.progress import Progbar
from nnops.training.recipe import train
from nnops.training.reports import EpochSummary, TensorBoard
from nnops.training.scoring import EarlyStopGeneralizationLoss, EarlyStopPatience, LRdecay
from nnops.training.tasks import Task
from nnops.training.timers import Timer

__all__ = [
    "train",
    "MainLoop",
    "Task",
    "Timer",
    # Callbacks
    "Callback",
    "LambdaCallback",
    "NaNDetector",
    "CheckpointEpoch",
    "LRdecay",
    "EarlyStopPatience",
    "EarlyStopGeneralizationLoss",
    "EpochSummary",
    "TensorBoard",
    # For hand-written loops
    "batching",
    "Progbar",
    # On several workers
    "join_cluster",
    "Cluster",
]
