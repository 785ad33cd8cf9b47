"""The ops, and the functions that save them: `from nnops import nnet as N`."""

from nnops import archive, ops
from nnops.archive import *  # noqa: F403
from nnops.archive import weights
from nnops.archive.weights import *  # noqa: F403
from nnops.ops import *  # noqa: F403

__all__ = [*ops.__all__, *archive.__all__, *weights.__all__]
