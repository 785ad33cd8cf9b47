"""`K.scan`, `K.while_loop`, `K.cond` and `K.debug_print`."""

from collections import namedtuple

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, DTypeError, NNOpsError, ShapeError

X, LENGTHS = randn(3, 5, 2), np.array([5, 2, 0])
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool)


@pytest.fixture
def exact():
    require_engine("exact")


def sequences():
    return K.placeholder((None, None, 2))


def summed(h, x):
    return h + x, h + x


def zeros_for(x):
    return K.zeros((K.shape(x)[0], 2))


def test_structures_come_back_as_they_went_in(exact):
    Pair = namedtuple("Pair", "total count")

    def step(carry, x):
        total = carry["sums"].total + x["a"] * x["b"][0]
        return {"none": None, "sums": Pair(total, carry["sums"].count + 1)}, [total, {"x": x["a"]}]

    init = {"sums": Pair(np.zeros((3, 2), "f4"), 0), "none": None}
    carry, (totals, rest) = K.scan(step, init, {"a": X, "b": (X,)}, reverse=True)
    assert carry["none"] is None
    assert K.eval(carry["sums"].count) == 5
    np.testing.assert_allclose(K.eval(totals), np.cumsum(X[:, ::-1] ** 2, 1)[:, ::-1], rtol=1e-6)
    assert_same_bits(K.eval(rest["x"]), X)


@pytest.mark.parametrize("reverse", [False, True])
def test_masked_steps_match_a_pytorch_loop_whatever_they_hold(engine, reverse):
    torch = pytest.importorskip("torch")
    w, x, mask = K.variable(randn(2, 2, seed=1)), sequences(), K.placeholder((None, None), "bool")

    def step(h, x):
        return K.tanh(h @ w + K.exp(x) @ w), h * x

    last, ys = K.scan(step, zeros_for(x) + 0.5, x, step_mask=mask, reverse=reverse)
    outputs = [last, ys, *K.gradients(K.sum(last) + K.sum(K.sin(ys)), [x, w])]
    found = K.function([x, mask], outputs)(np.where(MASK[..., None], X, np.nan), MASK)

    xs, weights = (torch.tensor(a, requires_grad=True) for a in (X, K.get_value(w)))
    hs, ys = [torch.full((2,), 0.5)] * 3, torch.zeros(X.shape)
    for i, t in np.argwhere(MASK)[:: -1 if reverse else 1]:
        hs[i], ys[i, t] = torch.tanh(hs[i] @ weights + xs[i, t].exp() @ weights), hs[i] * xs[i, t]
    (torch.stack(hs).sum() + ys.sin().sum()).backward()
    for ours, theirs in zip(found, [torch.stack(hs), ys, xs.grad, weights.grad], strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-5)


def test_every_step_and_every_call_draws_anew(engine):
    x, drop = K.placeholder((None, None, 64)), N.Dropout(0.5)
    _, ys = K.scan(lambda _, x: (None, drop(x)), None, x)
    f = K.function([x], [ys, K.gradients(ys, x), drop(x[:, 0])], training=True)
    ones = np.ones((1, 3, 64), "f4")
    (a, da, after), (b, _, _) = f(ones), f(ones)
    assert len({row.tobytes() for row in (*a[0], *b[0], after[0])}) == 7
    assert_same_bits(da, a)
    assert_same_bits(K.function([x], ys, training=False)(ones), ones)


def test_a_draw_from_before_the_loop_is_the_same_at_every_step(exact):
    noise = K.random_uniform((3, 2))
    _, ys = K.scan(lambda _, x: (None, [noise + 0, K.random_uniform((3, 2))]), None, X)
    shared, fresh = K.eval(ys)
    assert (shared == shared[:, :1]).all()
    assert len(np.unique(fresh)) == fresh.size


def test_updates_pass_from_step_to_step(engine):
    inside, stepped, x = N.BatchNorm(), N.BatchNorm(), sequences()
    _, ys = K.scan(lambda _, x: (None, inside(x)), None, x)
    found = K.function([x], ys, training=True)(X)
    expected = np.stack([stepped(X[:, t], training=True) for t in range(5)], 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for ours, theirs in zip(inside.variables, stepped.variables, strict=True):
        np.testing.assert_allclose(K.get_value(ours), K.get_value(theirs), atol=1e-6)


def test_a_gradient_inside_a_step_sees_all_of_its_way(exact):
    w = K.variable([2.0, 3.0])
    squared = w * w
    _, ys = K.scan(lambda _, x: (None, K.gradients(K.sum(x * squared), w)[None]), None, X)
    np.testing.assert_allclose(K.eval(ys)[0], X.sum(0) * [4, 6], rtol=1e-5)


def test_a_result_may_take_its_size_from_data(engine):
    counts = K.placeholder((None, None), "int64")
    _, ys = K.scan(lambda _, n: (None, (K.arange(K.max(n)) * n[0])[None]), None, counts)
    f = K.function([counts], ys)
    assert f([[1, 3], [3, 2]]).tolist() == [[[0, 1, 2], [0, 3, 6]]]
    with pytest.raises(NNOpsError):
        f([[1, 3], [2, 2]])


def test_a_tensorflow_function_in_a_step_has_its_gradient():
    tf = pytest.importorskip("tensorflow")
    x, w = sequences(), K.variable([0.5, 2.0])
    _, ys = K.scan(lambda h, x: (h, tf.math.asinh(x) * tf.math.sinh(w)), zeros_for(x), x)
    dx, dw = K.function([x], K.gradients(ys, [x, w]))(X)
    np.testing.assert_allclose(dx, np.sinh([0.5, 2]) / np.sqrt(1 + X * X), rtol=1e-5)
    np.testing.assert_allclose(dw, np.arcsinh(X).sum((0, 1)) * np.cosh([0.5, 2]), rtol=1e-5)


def test_a_random_tensorflow_function_is_not_drawn_again_for_a_gradient():
    tf = pytest.importorskip("tensorflow")
    x = sequences()
    _, ys = K.scan(lambda h, x: (h, x * tf.random.shuffle(x)), zeros_for(x), x)
    with pytest.raises(NNOpsError, match="shuffle again inside its loop"):
        K.function([x], [ys, K.gradients(ys, x)])(X)


def test_a_while_loop_stops_at_its_condition_or_its_bound(engine):
    x, bound = K.placeholder(()), K.placeholder((), "int32")
    steps, y = K.while_loop(lambda c: c[1] < 100, lambda c: (c[0] + 1, c[1] * x), (0, x), bound)
    f = K.function([x, bound], [steps, y, K.gradients(y, x)])
    assert f(3, 50) == [4, 3**5, 5 * 3**4]
    assert f(3, 2) == [2, 3**3, 3 * 3**2]
    assert f(3, 0) == [0, 3, 1]
    assert f(200, 9) == [0, 200, 1]


def test_only_one_side_of_a_branch_runs(engine):
    x, calls = sequences(), K.variable(0)

    def first_step():
        return K.with_updates(K.sqrt(x[:, 0]), {calls: calls + 1})

    is_safe = (K.shape(x)[1] > 0) & K.all(x > 0)
    y = K.cond(is_safe, first_step, lambda: K.sum(x, 1))
    f = K.function([x], [y, K.gradients(y, x)])
    assert f(X[:, :0])[0].tolist() == [[0, 0]] * 3
    assert (f(X)[1] == 1).all()
    assert K.get_value(calls) == 0
    np.testing.assert_allclose(f(abs(X))[1][:, 0], 0.5 / np.sqrt(abs(X[:, 0])), rtol=1e-5)
    assert K.get_value(calls) == 1


def test_debug_print_prints_whenever_it_is_computed(engine, capfd):
    x, w = K.placeholder((1, None), "int32"), K.variable(7)

    def step(total, x):
        big = K.cond(x[0] > 1, lambda: K.debug_print(x[0], "big"), lambda: x[0])
        return total + K.cast(big, "int64") + K.debug_print(w, "w"), None

    f = K.function([x], K.scan(step, 0, x)[0])
    assert [f([[1, 2]]), f([[3]])] == [17, 10]
    assert sorted(capfd.readouterr().out.splitlines()) == ["big: 2", "big: 3", *["w: 7"] * 3]


class Ponder(N.NNOps):
    """Loops and a branch within each other, with ops that are built inside."""

    def __init__(self):
        super().__init__()
        self.mix, self.drop, self.refine = N.Dense(2), N.Dropout(0.3), N.Dense(2, activation="tanh")

    def _apply(self, X, lengths=None):
        def step(h, x):
            h = self.drop(self.mix(h + x))
            _, h = K.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, self.refine(c[1])), (0, h), 4
            )
            return h, K.cond(K.shape(X)[1] > 3, lambda: K.sin(h), lambda: self.refine(x))

        return K.scan(step, zeros_for(X), X, lengths=lengths, reverse=True)[1]


@pytest.fixture(scope="module")
def ponder():
    op = Ponder()
    op(sequences(), lengths=K.placeholder((None,), "int64"))
    return op


OTHER_SIZES = [(X, LENGTHS), (randn(2, 3, 2), np.array([1, 3])), (X[:, :0], LENGTHS * 0)]


def test_a_file_keeps_loops_with_their_calls_and_still_trains(exact, ponder, tmp_path):
    N.serialize(ponder, tmp_path / "ponder.nnops")
    loaded = N.deserialize(tmp_path / "ponder.nnops")
    assert type(loaded) is not Ponder
    for x, lengths in OTHER_SIZES:
        assert_same_bits(loaded(x, lengths=lengths), ponder(x, lengths=lengths))
    loaded.mix.trainable, x = False, sequences()
    loss = K.sum(loaded(x, lengths=K.constant(LENGTHS)) ** 2)
    before = K.get_value(loaded.parameters)
    K.function(
        [x],
        loss,
        updates=K.optimizers.SGD(0.1).get_updates(loss, loaded.trainable_parameters),
        training=True,
    )(X)
    moved = [(a != b).any() for a, b in zip(before, K.get_value(loaded.parameters), strict=True)]
    assert moved == [False, False, True, True]


def test_nested_loops_export_to_onnx(exact, ponder):
    runtime = pytest.importorskip("onnxruntime")
    model = interop.export_onnx(ponder)
    pytest.importorskip("onnx").checker.check_model(model, full_check=True)
    session = runtime.InferenceSession(model.SerializeToString())
    for x, lengths in OTHER_SIZES:
        (found,) = session.run(None, {"x": x, "lengths": lengths})
        np.testing.assert_allclose(found, ponder(x, lengths=lengths), atol=1e-5, strict=True)


def test_nested_loops_export_to_a_saved_model(exact, ponder, tmp_path):
    tf = pytest.importorskip("tensorflow")
    interop.export_saved_model(ponder, tmp_path / "ponder")
    loaded = tf.saved_model.load(tmp_path / "ponder")
    for x, lengths in OTHER_SIZES:
        found = loaded.signatures["serving_default"](x=x, lengths=lengths)["y"].numpy()
        np.testing.assert_allclose(found, ponder(x, lengths=lengths), atol=1e-5, strict=True)


def test_engines_agree_on_the_gradients_of_nested_loops(engine, ponder):
    x = sequences()
    loss = K.sum(K.sin(ponder(x, lengths=K.constant(LENGTHS))))
    direction = randn(*X.shape, seed=5) * 1e-2
    f = K.function([x], [loss, K.gradients(loss, x)])
    change = (f(X + direction)[0] - f(X - direction)[0]) / 2
    np.testing.assert_allclose(np.sum(f(X)[1] * direction), change, rtol=1e-2)


H = np.zeros((3, 2), "f4")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: K.scan(summed, 0.0, X), ShapeError, r"carry .*float32\[\] .*float32\[3, 2\]"),
        (lambda: K.scan(summed, H.astype(int), X), DTypeError, "int64.* becomes float32"),
        (lambda: K.scan(lambda h, x: ([x], x), [H, H], X), ArgumentError, "keep its structure"),
        (lambda: K.scan(lambda h, x: x, H, X), ArgumentError, r"must return \(carry, y\)"),
        (lambda: K.scan(summed, H, X[0, 0]), ShapeError, r"xs of shape \[batch, time"),
        (lambda: K.scan(summed, H, [X, X[:, :2]]), ShapeError, r"5 in xs\[0\], 2 in xs\[1\]"),
        (lambda: K.scan(summed, H, X, step_mask=MASK.T), ShapeError, r"step_mask of shape \(3, 5"),
        (lambda: K.scan(summed, H, X, lengths=[1, 2]), ShapeError, "lengths"),
        (
            lambda: K.scan(lambda n, x: (n + 1, x), 0, X, lengths=LENGTHS),
            ShapeError,
            "carry needs the batch on its first axis",
        ),
        (lambda: K.while_loop(lambda c: c < 1, K.exp, H, 3), ShapeError, "one boolean"),
        (lambda: K.while_loop(lambda c: c < 1, K.exp, 0.0, None), ArgumentError, "max_steps"),
        (lambda: K.cond(1.0, lambda: H, lambda: H), DTypeError, "one boolean"),
        (lambda: K.cond(True, lambda: H, lambda: X), ShapeError, "one rank and dtype"),
        (lambda: K.cond(True, H, H), ArgumentError, "K.where"),
    ],
)
def test_bad_input_is_refused_as_it_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()


class Growing(N.NNOps):
    def _apply(self, X):
        return K.scan(lambda h, x: (K.concatenate([h, x]), None), X[:, 0], X)[0]


def test_what_only_a_run_shows_names_the_op(engine):
    x, mask, lengths = sequences(), K.placeholder((None, None), "bool"), K.placeholder([None], int)
    with pytest.raises(ShapeError, match=r"Growing.*carry.*\[3, 2\].*\[6, 2\]"):
        K.function([x], Growing()(x))(X)
    rnn = N.RNN(N.SimpleCell(2), name="reader")
    with pytest.raises(ShapeError, match="reader"):
        K.function([x, mask], rnn(x, step_mask=mask))(X, MASK.T)
    with pytest.raises(ShapeError, match=r"reader.*from 0 to 5"):
        K.function([x, lengths], rnn(x, lengths=lengths))(X, [6, 1, 1])


def test_an_empty_sequence_takes_no_step(engine, capfd):
    x = sequences()
    count, ys = K.scan(lambda i, a: (i + 1, K.debug_print(x[:, i] + a)), 0, x)
    _, doubled = K.scan(lambda h, a: (h, K.concatenate([a, a])), None, x)
    found = K.function([x], [count, ys, K.gradients(ys, x), doubled])(X[:, :0])
    assert [y.shape for y in found] == [(), (3, 0, 2), (3, 0, 2), (6, 0, 2)]
    assert found[0] == 0
    assert not capfd.readouterr().out


def test_a_side_that_did_not_run_is_not_blamed(engine):
    x, ids = sequences(), K.placeholder((None,), "int64")
    first = K.cond(K.shape(x)[1] > 0, lambda: x[:, 0], lambda: K.sum(x, 1))
    with pytest.raises(NNOpsError, match=r"table.*7"):
        K.function([x, ids], first + N.Embedding(3, 2, name="table")(ids))(X[:, :0], [0, 7, 0])


def test_what_cannot_leave_a_loop_is_refused(exact):
    seen, stateful = [], N.GRU(2, stateful=True)
    _, ys = K.scan(lambda h, x: (seen.append(h + x) or h, x), H, X)
    with pytest.raises(ArgumentError, match=r"inside a loop .* is used outside"):
        K.eval(seen[0] + ys[:, 0])
    with pytest.raises(ArgumentError, match="cannot assign to .*carried_h"):
        K.eval(K.scan(lambda h, x: (h, stateful(x[:, None])), H, X)[1])
