"""Conformance cases for the cell ops."""

from op_case import STEPS, TIME, Case

from nnops import nnet as N


def case(name, make, **options):
    return Case(name, make, STEPS, TIME, **options)


CASES = [
    case("rnn_of_simple_cell", lambda: N.RNN(N.SimpleCell(4, "relu", b_init=None))),
    case(
        "rnn_of_lstm_cell",
        lambda: N.RNN(
            N.LSTMCell(4, layer_norm=True, peepholes=True, projection=2, cell_clip=0.8),
            return_states=True,
        ),
        ragged=True,
        result_axes=(0, 1, 1),
    ),
    case(
        "rnn_of_gru_cell",
        lambda: N.RNN(
            N.GRUCell(4, "tanh", "keras2_hard_sigmoid", recurrent_dropout=0.3, reset_after=False),
            return_sequences=False,
            go_backwards=True,
        ),
        ragged=True,
        random=True,
    ),
    case("bidirectional_cells", lambda: N.Bidirectional(N.RNN(N.GRUCell(3))), ragged=True),
]
