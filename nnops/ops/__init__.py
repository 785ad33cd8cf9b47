"""The layers and containers. Users reach these through `nnops.nnet`."""

from nnops.module import Lambda, NNOps, add_trainable_weights, from_config
from nnops.ops.branches import Parallel, Residual, Switcher
from nnops.ops.containers import Sequence
from nnops.ops.convolution import Conv, TransposeConv
from nnops.ops.dense import Dense
from nnops.ops.embedding import Embedding
from nnops.ops.model import Model
from nnops.ops.noise import Dropout, Noise
from nnops.ops.normalization import BatchNorm, LayerNorm
from nnops.ops.recurrent import GRU, LSTM, CudnnRNN
from nnops.ops.sampling import Pool, Upsample
from nnops.ops.shaping import Dimshuffle, Flatten, Reshape, Squeeze
from nnops.ops.temporal import Bidirectional, TimeDistributed

__all__ = [
    "NNOps",
    "add_trainable_weights",
    "from_config",
    # With weights
    "Dense",
    "Embedding",
    "Conv",
    "TransposeConv",
    "BatchNorm",
    "LayerNorm",
    "CudnnRNN",
    "LSTM",
    "GRU",
    # Without
    "Pool",
    "Upsample",
    "Dropout",
    "Noise",
    "Flatten",
    "Reshape",
    "Dimshuffle",
    "Squeeze",
    "Lambda",
    # Containers
    "Sequence",
    "Parallel",
    "Residual",
    "Switcher",
    "TimeDistributed",
    "Bidirectional",
    "Model",
]
