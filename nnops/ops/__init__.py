"""The layers and containers. Users reach these through `nnops.nnet`."""

from nnops.module import Lambda, NNOps, add_trainable_weights, from_config
from nnops.ops.activations import PReLU
from nnops.ops.attention import Attention, MultiHeadAttention, PositionalEncoding, TransformerBlock
from nnops.ops.branches import Parallel, Residual, Switcher
from nnops.ops.cells import GRUCell, LSTMCell, SimpleCell
from nnops.ops.containers import Sequence
from nnops.ops.convolution import Conv, TransposeConv
from nnops.ops.crf import CRF
from nnops.ops.dense import Dense
from nnops.ops.embedding import Embedding
from nnops.ops.masking import Masking, Unmask, mask_of
from nnops.ops.model import Model
from nnops.ops.noise import Dropout, Noise
from nnops.ops.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nnops.ops.recurrent import GRU, LSTM, CudnnRNN
from nnops.ops.rnn import RNN
from nnops.ops.sampling import GlobalPool, Pool, Upsample
from nnops.ops.scaling import Normalize
from nnops.ops.shaping import Dimshuffle, Flatten, Reshape, Squeeze
from nnops.ops.streaming import Stream
from nnops.ops.temporal import Bidirectional, TimeDistributed

# The reference lists them in this order.
__all__ = [
    "NNOps",
    # Layers
    "Dense",
    "Embedding",
    "Conv",
    "TransposeConv",
    "Pool",
    "GlobalPool",
    "Upsample",
    "PReLU",
    "Dropout",
    "Noise",
    "Lambda",
    # Normalization
    "BatchNorm",
    "LayerNorm",
    "GroupNorm",
    "RMSNorm",
    "Normalize",
    # Recurrent ops
    "CudnnRNN",
    "LSTM",
    "GRU",
    "RNN",
    "LSTMCell",
    "GRUCell",
    "SimpleCell",
    # Attention and tagging
    "MultiHeadAttention",
    "Attention",
    "TransformerBlock",
    "PositionalEncoding",
    "CRF",
    # Shapes
    "Flatten",
    "Reshape",
    "Dimshuffle",
    "Squeeze",
    # Containers
    "Sequence",
    "Parallel",
    "Residual",
    "Switcher",
    "TimeDistributed",
    "Bidirectional",
    "Model",
    # Masks and streams
    "Masking",
    "Unmask",
    "mask_of",
    "Stream",
    # Functions of ops
    "add_trainable_weights",
    "from_config",
]
