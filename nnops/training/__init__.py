"""Training that can be killed and resumed to the same bits."""

from nnops.training.callbacks import Callback, CheckpointEpoch, LambdaCallback, NaNDetector
from nnops.training.data import batching
from nnops.training.distributed import Cluster, join_cluster
from nnops.training.fitting import evaluate, fit
from nnops.training.loop import MainLoop
from nnops.training.predicting import predict
from nnops.training.progress import Progbar
from nnops.training.recipe import train
from nnops.training.reports import EpochSummary, TensorBoard
from nnops.training.scoring import EarlyStopGeneralizationLoss, EarlyStopPatience, LRdecay
from nnops.training.sequences import bucket_batches, pad_sequences, windows
from nnops.training.tasks import Task
from nnops.training.timers import Timer

__all__ = [
    "fit",
    "evaluate",
    "predict",
    "train",
    "MainLoop",
    "Task",
    "Timer",
    # Sequences
    "windows",
    "pad_sequences",
    "bucket_batches",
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
