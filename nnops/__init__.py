"""Neural-network ops that save to one safe file and reproduce their outputs bit for bit.

from nnops import backend as K, nnet as N
"""

from nnops import moved, settings  # noqa: F401  (`moved` lets old pickles load)
from nnops.errors import (
    ArchiveError,
    ArgumentError,
    ClusterError,
    DTypeError,
    EngineError,
    FallbackWarning,
    IncompatibleWeightsError,
    MissingPackageError,
    NNOpsError,
    ShapeError,
)
from nnops.settings import configure

__version__ = "1.1.0"

__all__ = [
    "ArchiveError",
    "ArgumentError",
    "ClusterError",
    "DTypeError",
    "EngineError",
    "FallbackWarning",
    "IncompatibleWeightsError",
    "MissingPackageError",
    "NNOpsError",
    "ShapeError",
    "__version__",
    "configure",
    "settings",
]
