"""The layers and containers. Users reach these through `nnops.nnet`."""

# ruff: noqa: F403

from nnops.module import Lambda, NNOps, add_trainable_weights, from_config
from nnops.ops import attention, cells, crf, scaling, streaming
from nnops.ops.activations import PReLU
from nnops.ops.attention import *
from nnops.ops.branches import Parallel, Residual, Switcher
from nnops.ops.cells import *
from nnops.ops.containers import Sequence
from nnops.ops.convolution import Conv, TransposeConv
from nnops.ops.crf import *
from nnops.ops.dense import Dense
from nnops.ops.embedding import Embedding
from nnops.ops.masking import Masking, Unmask, mask_of
from nnops.ops.model import Model
from nnops.ops.noise import Dropout, Noise
from nnops.ops.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nnops.ops.recurrent import GRU, LSTM, CudnnRNN
from nnops.ops.sampling import GlobalPool, Pool, Upsample
from nnops.ops.scaling import *
from nnops.ops.shaping import Dimshuffle, Flatten, Reshape, Squeeze
from nnops.ops.streaming import *
from nnops.ops.temporal import Bidirectional, TimeDistributed

__all__ = [
    "NNOps",
    "add_trainable_weights",
    "from_config",
    "mask_of",
    # With weights
    "Dense",
    "Embedding",
    "Conv",
    "TransposeConv",
    "BatchNorm",
    "LayerNorm",
    "GroupNorm",
    "RMSNorm",
    "PReLU",
    "CudnnRNN",
    "LSTM",
    "GRU",
    # Without
    "Pool",
    "GlobalPool",
    "Upsample",
    "Dropout",
    "Noise",
    "Flatten",
    "Reshape",
    "Dimshuffle",
    "Squeeze",
    "Lambda",
    "Masking",
    "Unmask",
    # Containers
    "Sequence",
    "Parallel",
    "Residual",
    "Switcher",
    "TimeDistributed",
    "Bidirectional",
    "Model",
]
__all__ += attention.__all__
__all__ += cells.__all__
__all__ += crf.__all__
__all__ += scaling.__all__
__all__ += streaming.__all__
