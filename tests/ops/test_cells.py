"""`RNN` and the cells, against PyTorch, Keras and the fused op."""

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

import nnops
from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, DTypeError, NNOpsError, ShapeError

X, LENGTHS = randn(3, 5, 2), np.array([5, 2, 4])
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]], bool)


@pytest.fixture(autouse=True)
def exact(fresh_settings):
    require_engine("exact")


def built(op, x=X):
    op(x)
    for seed, parameter in enumerate(op.parameters):
        K.set_value(parameter, randn(*parameter.shape, seed=seed) / 2)
    return op


def with_gradients(op, parameters, x, batch=None, **keywords):
    """The outputs, then the gradients of the sum of their sines."""
    fed = K.placeholder((batch, None, x.shape[2]))
    outputs = K.ComputationGraph(op(fed, **keywords)).outputs
    loss = sum(K.sum(K.sin(y)) for y in outputs)
    return K.function([fed], [*outputs, *K.gradients(loss, [fed, *parameters])])(x)


def assert_all_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "make"),
    [
        ("LSTM", {}, lambda: N.LSTMCell(4)),
        ("LSTM", {"proj_size": 3}, lambda: N.LSTMCell(4, projection=3)),
        ("GRU", {}, lambda: N.GRUCell(4)),
        ("RNN", {"nonlinearity": "relu"}, lambda: N.SimpleCell(4, "relu")),
    ],
)
def test_cells_match_pytorch_on_packed_sequences(kind, options, make):
    torch = pytest.importorskip("torch")
    rnn, theirs = built(N.RNN(make(), return_states=True)), getattr(torch.nn, kind)(2, 4, **options)
    names = {"W": "weight_ih", "R": "weight_hh", "b": "bias_ih", "b_R": "bias_hh", "P": "weight_hr"}
    pairs = {
        rnn.cell.config[ours]: getattr(theirs, f"{name}_l0")
        for ours, name in names.items()
        if ours in rnn.cell.config
    }
    theirs.bias_hh_l0.data.zero_()
    for ours, parameter in pairs.items():
        parameter.data = torch.tensor(K.get_value(ours).T.copy())
    first = [randn(1, 3, n, seed=n) for n in np.atleast_1d(rnn.state_size)]

    x, states = torch.tensor(X, requires_grad=True), tuple(map(torch.tensor, first))
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False)
    y, last = theirs(packed, states if kind == "LSTM" else states[0])
    outputs = [torch.nn.utils.rnn.pad_packed_sequence(y, True)[0]]
    outputs += last if kind == "LSTM" else [last]
    sum(y.sin().sum() for y in outputs).backward()

    padded = np.where(np.arange(5)[:, None] < LENGTHS[:, None, None], X, np.nan)
    given = dict(zip(("h0", "c0"), first, strict=False))
    found = with_gradients(rnn, pairs, padded, lengths=LENGTHS, **given)
    gradients = [x.grad, *(parameter.grad.numpy().T for parameter in pairs.values())]
    assert_all_close(found, [*(y.detach() for y in outputs), *gradients])


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_a_gru_that_resets_before_matches_keras_under_a_mask():
    keras, tf = pytest.importorskip("keras"), pytest.importorskip("tensorflow")
    cell = N.GRUCell(4, "softsign", "hard_sigmoid", reset_after=False)
    rnn = built(N.RNN(cell, return_sequences=False))
    layer = keras.layers.GRU(4, "softsign", "hard_sigmoid", reset_after=False)
    layer.build(X.shape)
    order = np.r_[4:8, 0:4, 8:12]  # Keras has the update gate first.
    layer.set_weights([array[..., order] for array in K.get_value(cell.parameters)])
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        loss = tf.reduce_sum(tf.sin(y := layer(x, mask=tf.constant(MASK))))
    dx, *others = tape.gradient(loss, [x, *layer.trainable_weights])
    expected = [y, dx, *(gradient.numpy()[..., order] for gradient in others)]
    assert_all_close(with_gradients(rnn, cell.parameters, X, step_mask=MASK), expected)


def test_layer_norm_peepholes_and_clipping_match_the_equations_in_pytorch():
    torch = pytest.importorskip("torch")
    cell = N.LSTMCell(4, layer_norm=True, peepholes=True, cell_clip=0.3)
    rnn = built(N.RNN(cell))
    p = {k: torch.tensor(K.get_value(cell.config[k]), requires_grad=True) for k in cell.config}

    def norm(x, gamma, beta=None):
        return torch.nn.functional.layer_norm(x, x.shape[1:], p[gamma], p.get(beta))

    x, h, c, ys = torch.tensor(X, requires_grad=True), torch.zeros(3, 4), torch.zeros(3, 4), []
    for step in x.unbind(1):
        total = norm(step @ p["W"], "gamma_W", "b") + norm(h @ p["R"], "gamma_R")
        i, f, g, o = total.chunk(4, 1)
        c = (f + c * p["peephole_f"]).sigmoid() * c + (i + c * p["peephole_i"]).sigmoid() * g.tanh()
        c = c.clamp(-0.3, 0.3)
        ys.append(h := (o + c * p["peephole_o"]).sigmoid() * norm(c, "gamma_c", "beta_c").tanh())
    (y := torch.stack(ys, 1)).sin().sum().backward()
    found = with_gradients(rnn, [cell.config[k] for k in p], X)
    assert_all_close(found, [y.detach(), x.grad, *(parameter.grad for parameter in p.values())])


@pytest.mark.parametrize("options", [{"go_backwards": True}, {"return_sequences": False}])
@pytest.mark.parametrize("keywords", [{"lengths": [5, 0, 3]}, {"step_mask": MASK}])
def test_an_lstm_cell_is_called_like_the_fused_op(options, keywords):
    options = {**options, "return_states": True, "stateful": True}
    fused = built(N.LSTM(4, b_init=None, **options))
    w, r = (np.concatenate(K.get_value(fused.weights[i : i + 4])).T for i in (0, 4))
    rnn = N.RNN(N.LSTMCell(4, W_init=w, R_init=r, b_init=None), **options)
    fused.reset_states()
    for given in {"h0": 0.5, "c0": randn(1, 4)}, {}, {"h0": randn(3, 4)}:
        assert_all_close(rnn(X, **keywords, **given), fused(X, **keywords, **given))


def test_recurrent_dropout_drops_the_same_units_at_every_step():
    rnn = N.RNN(N.SimpleCell(64, None, recurrent_dropout=0.5, W_init=0.0, R_init=np.eye(64)))
    y = rnn(X, h0=1.0, training=True)
    assert 0.3 < np.mean(y[:, 0] == 0) < 0.7
    assert_same_bits(y[:, 4], y[:, 0] * 16)
    assert (rnn(X, h0=1.0, training=True) != y).any()
    assert (rnn(X, h0=1.0) == 1).all()


class Attending(N.NNOps):
    """Three states, one of them a matrix; an output that is none of them; a keyword."""

    def __init__(self):
        super().__init__()
        self.state_size, self.mix = (2, 1, (2, 2)), N.Dense(2, activation="tanh")

    def _apply(self, X, state, memory):
        h, count, seen = state
        weights = K.softmax(K.sum(memory * h[:, None], -1))
        h = self.mix(X + K.sum(memory * weights[..., None], 1))
        return weights, (h, count + 1, seen + h[:, None] * h[..., None])


def test_a_users_cell_loads_without_its_class_at_other_sizes(tmp_path):
    rnn = N.RNN(Attending(), return_sequences=False, return_states=True)
    weights, _, count, _ = rnn(X, memory=randn(3, 4, 2), lengths=[5, 0, 2], states=[None, 10, None])
    assert count.ravel().tolist() == [15, 10, 12]
    np.testing.assert_allclose(weights.sum(1), [1, 0, 1], rtol=1e-6)
    N.serialize(rnn, tmp_path / "rnn.nnops")
    x, memory = randn(2, 9, 2), randn(2, 7, 2)
    found = N.deserialize(tmp_path / "rnn.nnops")(x, memory=memory)
    for ours, theirs in zip(found, rnn(x, memory=memory), strict=True):
        assert_same_bits(ours, theirs)


def test_threads_that_share_the_rows_change_no_bit():
    rnn, x = N.RNN(N.LSTMCell(32, layer_norm=True), return_states=True), randn(11, 40, 8)
    lengths, found = np.arange(11) * 4, []
    built(rnn, x)
    for threads, batch in (1, None), (2, None), (5, None), (3, 11):
        nnops.configure(threads=threads)
        found.append(with_gradients(rnn, rnn.parameters, x, batch, lengths=lengths))
    for arrays in zip(*found, strict=True):
        assert len({array.tobytes() for array in arrays}) == 1


def test_an_error_on_one_of_those_threads_is_raised():
    nnops.configure(threads=2)
    table, x = K.variable(randn(5, 512)), K.placeholder((None, None), "int64")
    first = K.zeros(K.shape(x)[0], "int64")
    _, ys = K.scan(lambda at, x: (at + x, K.take(table, at, axis=0)), first, x)
    steps = np.zeros((8, 200), int)
    steps[7, 100] = 9
    with pytest.raises(NNOpsError, match="9"):
        K.function([x], ys)(steps)


@pytest.mark.parametrize("stateful", [False, True])
def test_an_export_takes_and_gives_a_cells_states(stateful):
    runtime = pytest.importorskip("onnxruntime")
    rnn = built(N.RNN(N.LSTMCell(4, projection=3), stateful=stateful))
    rnn.reset_states()
    session = runtime.InferenceSession(interop.export_onnx(rnn, states=True).SerializeToString())
    h, c, ys = np.zeros((1, 3, 3), "f4"), np.zeros((1, 3, 4), "f4"), []
    for chunk in X[:, :2], X[:, 2:]:
        y, h, c = session.run(["y", "h", "c"], {"x": chunk, "h0": h, "c0": c})
        ys.append(y)
    np.testing.assert_allclose(np.concatenate(ys, 1), rnn(X), atol=1e-6)


class Faulty(N.NNOps):
    def __init__(self, step, state_size=2):
        super().__init__()
        self.step, self.state_size = step, state_size

    def _apply(self, X, state):
        return self.step(X, state)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: N.RNN(N.LSTMCell), DTypeError, "an op as its cell"),
        (lambda: N.RNN(N.Dense(2)), ArgumentError, "Dense to have a state_size"),
        (lambda: N.RNN(Faulty(K.add, 0)), ArgumentError, "state_size"),
        (lambda: N.LSTMCell(2, cell_clip=0), ArgumentError, "cell_clip"),
        (lambda: N.RNN(Faulty(K.add))(X), DTypeError, r"RNN needs Faulty to return \(y, state\)"),
        (
            lambda: N.RNN(Faulty(lambda x, h: (x, h[:, :1])))(X),
            ShapeError,
            r"RNN needs Faulty to keep .*, 2\] by its state_size, got .*, 1\]",
        ),
        (lambda: N.RNN(Faulty(lambda x, h: (x, h > 0)))(X), DTypeError, "RNN needs .* got bool"),
        (lambda: N.RNN(N.GRUCell(2))(X[0]), ShapeError, r"RNN expects \[batch, time, features\]"),
        (lambda: N.RNN(N.GRUCell(2))(X, c0=0.0), ArgumentError, "RNN takes no c0"),
        (lambda: N.RNN(N.GRUCell(2))(X, h0=randn(3, 5)), ShapeError, "RNN expects h0 of shape"),
        (lambda: N.RNN(N.GRUCell(2))(X, step_mask=MASK.T), ShapeError, "RNN.*step_mask"),
        (lambda: N.LSTMCell(2)(X[:, 0], X[:, 0]), ArgumentError, r"LSTMCell .* pair, \(h, c\)"),
    ],
)
def test_bad_input_names_the_op(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 2, 2)])
def test_a_scan_takes_lengths_for_a_sequence_of_any_rank(shape, engine):
    x, lengths = K.placeholder(shape), K.placeholder((None,), "int32")
    total, _ = K.scan(lambda carry, step: (carry + step, None), x[:, 0] * 0, x, lengths=lengths)
    values = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    found = K.function([x, lengths], total)(values, [1, 3])
    np.testing.assert_array_equal(found, [values[0, 0], values[1].sum(0)])
