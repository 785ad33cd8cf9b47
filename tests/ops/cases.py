"""One list of cases that covers every public op. The conformance suite runs each through all.

Every case takes one array whose first axis is the batch, and gives results that start with it too,
unless the case says otherwise.
"""

import attention_cases
import cell_cases
import scaling_cases
import streaming_cases
from op_case import IMAGE, ROWS, SPACE, STEPS, TIME, Case

from nnops import backend as K
from nnops import nnet as N


class Gate(N.NNOps):
    """A user's op, with a child, a parameter and a mode of its own."""

    def __init__(self, units, leak=0.1):
        super().__init__()
        self.dense, self.leak = N.Dense(units), leak

    def _initialize(self):
        self.config.create_params(1.0, self.dense.num_units, "gain", roles=K.role.Weight)

    def _apply(self, X, training):
        y = self.dense(X)
        return y * K.sigmoid(y * self.gain) + (self.leak if training else 0.0)


def autoencoder(*ops):
    encoder = N.Sequence(ops)
    return N.Sequence([encoder, encoder.T])


def siamese():
    x, shared = K.placeholder((None, None, 3)), N.Dense(2, activation="tanh")
    return N.Model(x, {"gap": shared(x) - shared(x * x), "total": K.sum(x, axis=1)})


CASES = [
    Case("dense", lambda: N.Dense(5, activation="tanh"), STEPS, TIME),
    Case(
        "dense_custom_activation",
        lambda: N.Dense(2, b_init=None, activation=lambda x: x * K.tanh(x)),
        ROWS,
    ),
    Case("embedding", lambda: N.Embedding(7, 3), (4, 5), TIME, ids=7),
    Case("embedding_tied", lambda: autoencoder(N.Embedding(7, 3)), (4, 5), TIME, ids=7),
    Case("conv1d_causal", lambda: N.Conv(4, 3, pad="causal", dilation=2), STEPS, TIME),
    Case("conv2d", lambda: N.Conv(3, (3, 2), activation="tanh"), IMAGE, SPACE),
    Case("conv2d_strided", lambda: N.Conv(3, 3, (2, 3), "same", (1, 2)), IMAGE, SPACE),
    Case("transpose_conv1d", lambda: N.TransposeConv(2, 3, 2, output_padding=1), STEPS, TIME),
    Case("transpose_conv2d", lambda: N.TransposeConv(3, (3, 2), 2, "same"), IMAGE, SPACE),
    Case("max_pool2d", lambda: N.Pool(), IMAGE, SPACE),
    Case("avg_pool1d", lambda: N.Pool(3, 2, "same", "avg"), STEPS, TIME),
    Case("upsample_nearest", lambda: N.Upsample(3, output_padding=-1), STEPS, TIME),
    Case("upsample_linear", lambda: N.Upsample((2, 3), "linear"), IMAGE, SPACE),
    Case("batch_norm", lambda: N.BatchNorm(activation="tanh"), IMAGE, SPACE),
    Case("batch_norm_channels_first", lambda: N.BatchNorm((0, 2), gamma_init=None), STEPS, (0, 2)),
    Case("layer_norm", lambda: N.LayerNorm(), STEPS, TIME),
    Case("layer_norm_two_axes", lambda: N.LayerNorm((1, 3)), IMAGE, (0, 2)),
    Case("dropout", lambda: N.Dropout(0.4, (None, 1, None)), STEPS, TIME, random=True),
    Case("noise", lambda: N.Noise(0.3), STEPS, TIME, random=True),
    Case("flatten", lambda: N.Flatten(), IMAGE, SPACE, ignores_masks=True),
    Case("reshape", lambda: N.Reshape((None, -1, [1])), IMAGE, SPACE, ignores_masks=True),
    Case("dimshuffle", lambda: N.Dimshuffle((0, "x", 2, 1)), STEPS, SPACE),
    Case("squeeze", lambda: N.Squeeze(2), (4, 5, 1, 3), TIME),
    Case(
        "lambda",
        lambda: N.Lambda(lambda x: K.mean(K.exp(x), axis=1)),
        STEPS,
        SPACE,
        ignores_masks=True,
    ),
    Case("subclass", lambda: Gate(4), STEPS, TIME),
    Case(
        "rnn_stacked",
        lambda: N.CudnnRNN(3, num_layers=2, is_bidirectional=True, return_states=True, dropout=0.3),
        STEPS,
        TIME,
        ragged=True,
        result_axes=(0, 1, 1),
        random=True,
    ),
    Case(
        "rnn_tanh_skip_input",
        lambda: N.CudnnRNN(3, rnn_mode="rnn_tanh", skip_input=True),
        STEPS,
        TIME,
    ),
    Case(
        "rnn_relu_time_major",
        lambda: N.CudnnRNN(4, rnn_mode="rnn_relu", time_major=True),
        (5, 4, 3),
        TIME,
        batch_axis=1,
        result_axes=(1,),
    ),
    Case("lstm_stateful", lambda: N.LSTM(4, stateful=True, h0_init=0.0, c0_init=0.0), STEPS, TIME),
    Case(
        "gru_backwards",
        lambda: N.GRU(4, go_backwards=True, return_sequences=False),
        STEPS,
        TIME,
        ragged=True,
    ),
    Case("sequence", lambda: N.Sequence([N.Conv(3, 2), K.tanh, N.GRU(2), N.Dense(2)]), STEPS, TIME),
    Case(
        "autoencoder",
        lambda: autoencoder(
            N.Conv(3, 3, 2, "same", activation="tanh"), N.Pool(mode="avg"), N.Flatten(), N.Dense(4)
        ),
        IMAGE,
    ),
    Case("parallel", lambda: N.Parallel([N.Dense(2), N.GRU(3), K.tanh]), STEPS, TIME, ragged=True),
    Case("parallel_unmerged", lambda: N.Parallel([N.Dense(2), N.LayerNorm()], None), ROWS),
    Case(
        "residual",
        lambda: N.Residual([N.Dense(4), K.tanh], N.Dense(4, b_init=None), "softplus"),
        STEPS,
        TIME,
    ),
    Case("switcher", lambda: N.Switcher(N.Dense(2), N.Dense(2, activation="softmax")), ROWS),
    Case(
        "time_distributed",
        lambda: N.TimeDistributed(N.LSTM(3, return_sequences=False)),
        IMAGE,
        SPACE,
    ),
    Case(
        "bidirectional",
        lambda: N.Bidirectional(N.LSTM(3, num_layers=2, return_states=True)),
        STEPS,
        TIME,
        ragged=True,
        result_axes=(0, 1, 1),
    ),
    Case(
        "bidirectional_stateful",
        lambda: N.Bidirectional(N.GRU(3, stateful=True), "product"),
        STEPS,
        TIME,
    ),
    Case("conv1d_grouped", lambda: N.Conv(6, 3, 2, [(2, 1)], groups=3), STEPS, TIME),
    Case("conv2d_grouped", lambda: N.Conv(4, 2, pad="same", groups=2), IMAGE, SPACE),
    Case("max_pool1d_causal", lambda: N.Pool(3, 2, "causal"), STEPS, TIME),
    Case("avg_pool1d_causal", lambda: N.Pool(3, 1, "causal", "avg"), STEPS, TIME),
    Case("global_mean", lambda: N.GlobalPool(keepdims=True), IMAGE, SPACE),
    Case("global_max", lambda: N.GlobalPool("max"), STEPS, TIME),
    Case("global_last", lambda: N.GlobalPool("last"), STEPS, TIME),
    Case("global_stats", lambda: N.GlobalPool("stats"), STEPS, TIME),
    Case("group_norm", lambda: N.GroupNorm(2, "tanh"), (4, 5, 6), TIME),
    Case("rms_norm", lambda: N.RMSNorm(), STEPS, TIME),
    Case("prelu", lambda: N.PReLU(), STEPS, TIME),
    Case(
        "masked_sequence",
        lambda: N.Sequence(
            [N.Masking(), N.Conv(3, 3, 2, "same"), N.BatchNorm(), N.Bidirectional(N.GRU(2))]
        ),
        STEPS,
        TIME,
        ragged=True,
    ),
    Case("masking", lambda: N.Masking(0.0), STEPS, TIME, ragged=True),
    Case("unmask", lambda: N.Unmask(), STEPS, TIME),
    Case("embedding_mask_zero", lambda: N.Embedding(3, 2, mask_zero=True), (4, 5), TIME, ids=3),
    Case("model", siamese, STEPS, TIME),
    *attention_cases.CASES,
    *cell_cases.CASES,
    *scaling_cases.CASES,
    *streaming_cases.CASES,
]
