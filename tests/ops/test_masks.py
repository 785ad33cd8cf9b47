"""How a step mask starts, flows and ends, and what each op makes of it."""

import warnings

import numpy as np
import pytest
from op_samples import assert_close, reloaded
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, DTypeError, ShapeError

MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]], bool)
# Every axis has one size, so no shape can tell which is the time axis.
X = np.where(MASK[..., None], randn(4, 4, 4), np.float32("nan"))
ZEROED = np.nan_to_num(X)
LENGTHS = np.array([4, 2, 0, 3])


def reporting(*ops):
    """`ops`, and then the mask that reaches the end if there is one."""
    return N.Sequence([*ops, lambda y, step_mask: [y] if step_mask is None else [y, step_mask]])


def split_heads(x):
    batch, time, _ = K.shape(x)
    heads = K.reshape(K.swapaxes(K.reshape(x, (batch, time, 2, 2)), 1, 2), (batch * 2, time, 2))
    return K.reshape(K.swapaxes(K.reshape(heads * 2, (batch, 2, time, 2)), 1, 2), K.shape(x))


KEEPING = {
    "elementwise": lambda: [lambda x: K.log(x * x) + x[..., ::-1]],
    "there and back": lambda: [N.Dimshuffle((0, 2, 1)), K.tanh, N.Dimshuffle((0, 2, 1))],
    "folded": lambda: [N.Reshape((-1, 4)), N.Dense(3), N.Reshape((-1, 4, 3))],
    "heads": lambda: [split_heads],
    "attention": lambda: [lambda x: K.softmax(x @ K.swapaxes(x, 1, 2)) @ x],
    "causal": lambda: [lambda x: K.conv(x, randn(3, 4, 2), pad="causal")],
    "running total": lambda: [lambda x: K.cumsum(x, 1)],
    "scan": lambda: [lambda x: K.scan(lambda h, x: (h + x, h + 1), x[:, 0], x)[1]],
    "by mode": lambda: [N.Switcher(N.Conv(4, 3, pad="same"), None)],
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_mask_passes_code_that_keeps_the_time_axis_even_after_loading(name):
    model = reporting(*KEEPING[name]())
    model(randn(4, 4, 4))
    for op in (reloaded(model), model):
        y, mask = op(X, step_mask=MASK)
        assert np.array_equal(mask, MASK) and np.isfinite(y).all() and not y[~MASK].any()


@pytest.mark.parametrize(
    "ending",
    [
        lambda x: K.mean(x, axis=1),
        lambda x: x[:, 0],
        lambda x: K.concatenate([K.max(x[:, 1:, :2], axis=1)] * 2, axis=1),
        N.GRU(4, return_sequences=False),
        N.RNN(N.GRUCell(4), return_sequences=False),
        lambda x: K.scan(lambda h, x: (h + x, x), x[:, 0], x)[0],
        N.GlobalPool("last"),
        N.Unmask(),
    ],
)
def test_a_mask_ends_with_the_time_axis(ending):
    y = N.Sequence([ending])(K.constant(X), step_mask=MASK)
    assert N.mask_of(y) is None


@pytest.mark.parametrize(
    "culprit",
    [
        N.Lambda(lambda x: x[:, ::2], "culprit"),
        N.Lambda(lambda x: K.flip(x, 1), "culprit"),
        N.Lambda(lambda x: K.reverse_sequence(x, LENGTHS), "culprit"),
        N.Lambda(lambda x: K.concatenate([x, x], 1), "culprit"),
        N.Dimshuffle((0, 2, 1), "culprit"),
        N.Reshape((None, 2, 8), "culprit"),
        N.Sequence([N.Dimshuffle((0, 2, 1)), N.Dense(3, name="culprit"), N.Dimshuffle((0, 2, 1))]),
    ],
)
def test_an_op_that_needs_a_lost_mask_names_the_op_that_lost_it(culprit):
    harmless = N.Sequence([N.Dense(4), culprit, K.tanh, N.LayerNorm()])
    assert np.isfinite(harmless(X, step_mask=MASK)).all()
    with pytest.raises(ShapeError, match=r"\(GRU\) needs the step mask.*culprit.*N.Unmask"):
        N.Sequence([harmless, N.GRU(2)])(X, step_mask=MASK)
    with pytest.raises(ShapeError, match="culprit"):
        N.mask_of(harmless(K.constant(X), step_mask=MASK))
    assert np.isfinite(N.Sequence([harmless, N.Unmask(), N.GRU(2)])(X, step_mask=MASK)).all()


@pytest.mark.parametrize("wrong", [MASK[:1], MASK[:, :1], MASK[0], MASK[..., None], MASK[:, :3]])
def test_a_mask_of_the_wrong_shape_names_the_op(wrong):
    with pytest.raises(ShapeError, match=r"head \(Dense\) expects a step_mask of shape"):
        N.Dense(2, name="head")(X, step_mask=wrong)


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (3, 2)])
def test_a_mask_of_unknown_shape_is_checked_when_it_runs(shape, engine):
    x, mask = K.placeholder((None, None, 4)), K.placeholder((None, None), "bool")
    run = K.function([x, mask], N.Dense(2, name="head")(x, step_mask=mask))
    with pytest.raises(ShapeError) as caught:
        run(randn(2, 3, 4), np.ones(shape, bool))
    assert str(caught.value) == (
        "head (Dense) expects a step_mask of shape [batch, time], (2, 3) for an input of shape "
        f"(2, 3, 4), got {shape}"
    )


def test_the_ways_to_start_a_mask():
    by_lengths = np.arange(4) < LENGTHS[:, None]
    for ops, x, keywords, expected in [
        ([], X, {"step_mask": MASK.astype(int).tolist()}, MASK),
        ([N.Masking(np.nan)], X, {}, MASK),
        ([N.Masking(0)], ZEROED, {}, MASK),
        ([N.Masking()], ZEROED, {"lengths": LENGTHS}, by_lengths),
        ([N.Masking(0)], ZEROED, {"lengths": LENGTHS}, by_lengths & MASK),
        ([N.Masking(7)], X, {"step_mask": MASK}, MASK),
        ([N.Embedding(3, 2, mask_zero=True)], MASK * 2, {}, MASK),
        (
            [N.Embedding(3, 2, mask_zero=True)],
            MASK * 2,
            {"step_mask": by_lengths},
            by_lengths & MASK,
        ),
    ]:
        assert np.array_equal(reporting(*ops)(x, **keywords)[1], expected)
    assert len(reporting(N.Masking())(ZEROED)) == 1


def test_bad_ways_to_start_or_read_a_mask_are_refused():
    for lengths in ([1, 2, 3, 5], [1, 2, 3, -1], [1]):
        with pytest.raises(ShapeError, match="Masking"):
            N.Masking()(X, lengths=np.array(lengths))
    with pytest.raises(ArgumentError, match="value must be a number"):
        N.Masking("0")
    with pytest.raises(ShapeError, match="Embedding expects ids .* TimeDistributed"):
        N.Embedding(3, 2, mask_zero=True)(np.ones((2, 3, 4), int))
    with pytest.raises(DTypeError, match="Dense expects a step_mask of booleans"):
        N.Dense(2)(X, step_mask=True)
    with pytest.raises(ArgumentError, match="give its _apply the keyword step_mask"):
        N.Lambda(lambda x: N.mask_of(x))(X)


def test_several_inputs_take_one_mask_or_one_each():
    a, b = K.placeholder((None, 4, 4)), K.placeholder((None, 4, 4))
    model = reporting(N.Model({"a": a, "b": b}, N.Dense(2)(a) + b[..., :2]))
    inputs = {"a": X, "b": ZEROED}
    for given in (MASK, [MASK, None], {"a": MASK}):
        assert np.array_equal(model(inputs, step_mask=given)[1], MASK)
    assert np.array_equal(model(inputs, step_mask=[MASK, MASK.T])[1], MASK & MASK.T)
    with pytest.raises(ArgumentError, match="one for each of its 2 inputs, got 3"):
        model(inputs, step_mask=[MASK] * 3)


class Average(N.NNOps):
    def _apply(self, X, step_mask=None):
        steps = K.shape(X)[1] if step_mask is None else K.sum(step_mask, 1, keepdims=True)
        return K.sum(X, 1) / steps


@pytest.mark.parametrize("keywords", [{}, {"step_mask": MASK}])
def test_a_users_op_is_saved_for_calls_with_and_without_a_mask(keywords):
    op = Average()
    op(ZEROED, **keywords)
    twin = reloaded(op)
    assert_close(twin(X, step_mask=MASK), np.nanmean(X, axis=1))
    assert_close(twin(X, MASK), np.nanmean(X, axis=1))
    assert_close(twin(ZEROED), ZEROED.mean(axis=1))


def test_a_users_own_mask_keyword_is_left_alone():
    op = N.Sequence([lambda x, mask: x * mask[..., None], N.Dense(2, b_init=1.0)])
    assert (op(ZEROED, mask=MASK.astype(np.float32))[~MASK] == 1).all()


@pytest.mark.parametrize(
    ("base", "arguments"),
    [(N.Conv, (2, 3, 2, "same")), (N.LayerNorm, ()), (N.GRU, (2,)), (N.Bidirectional, (N.GRU(2),))],
)
def test_a_subclass_that_was_called_with_a_mask_takes_one_after_loading(base, arguments):
    model = reporting(type("Inherits", (base,), {})(*arguments))
    expected = model(X, step_mask=MASK)
    for ours, theirs in zip(reloaded(model)(X, step_mask=MASK), expected, strict=True):
        assert_same_bits(ours, theirs)


def test_a_subclass_that_would_drop_the_mask_is_refused():
    class Forgets(N.Conv):
        def _apply(self, X):
            return super()._apply(X)

    with pytest.raises(ArgumentError, match="Forgets got a masked input.*add that keyword"):
        Forgets(2, 3)(X, step_mask=MASK)


def windows(size, stride):
    for pad in ("valid", "same", "causal"):
        yield N.Conv(2, size, stride, pad, 1 + size % 2, b_init=0.5)
        yield N.TransposeConv(2, size, stride, pad, b_init=0.5, output_padding=size % stride)
        yield from (N.Pool(size, stride, pad, mode) for mode in ("max", "avg"))
    yield N.Conv(2, size, stride, [(3, 1)], b_init=0.5)
    yield N.Upsample(stride, "linear", size - 2)


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 3), (3, 1), (4, 3), (5, 2)])
def test_windows_give_rows_of_every_length_what_they_get_alone(size, stride):
    require_engine("exact")
    x, mask = randn(14, 13, 2), np.arange(13) < np.arange(14)[:, None]
    for op in windows(size, stride):
        y, real = reporting(op)(x, step_mask=mask)
        assert not real[0].any()
        for length in range(1, 14):
            try:
                alone = op(x[length : length + 1, :length])[0]
            except ShapeError:  # The row is shorter than the window.
                alone = y[length, :0]
            assert np.array_equal(real[length], np.arange(y.shape[1]) < len(alone)), (op, length)
            assert_same_bits(y[length, : len(alone)], alone)


@pytest.mark.parametrize("pad", ["valid", "same"])
@pytest.mark.parametrize("mode", ["max", "avg"])
def test_an_image_is_masked_along_its_first_spatial_axis(pad, mode):
    require_engine("exact")
    op, x = N.Pool((3, 2), 2, pad, mode), randn(2, 8, 5, 2)
    y = op(x, step_mask=np.arange(8) < np.array([[8], [5]]))
    assert_same_bits(y[1:, : 2 + (pad == "same")], op(x[1:, :5]))


def test_convolutions_read_masked_steps_as_zeros_and_pools_leave_them_out():
    conv = N.Conv(2, 3, pad="same", b_init=0.5)
    assert_close(conv(X, step_mask=MASK), conv(ZEROED) * MASK[..., None])
    cells = np.lib.stride_tricks.sliding_window_view(
        np.pad(X, [(0, 0), (2, 1), (0, 0)], constant_values=np.nan), 3, axis=1
    )
    for mode, reduce in ("max", np.nanmax), ("avg", np.nanmean):
        for pad, first in ("causal", 0), ("same", 1):
            expected = reduce(cells[:, first : first + 4][MASK], axis=-1)
            assert_close(N.Pool(3, 1, pad, mode)(X, step_mask=MASK)[MASK], expected)
    stats = np.concatenate([np.nanmean(X, 1), np.nanstd(X, 1)], axis=1)
    expected = {"max": np.nanmax(X, 1), "sum": np.nansum(X, 1), "stats": stats}
    for mode, value in (expected | {"last": X[range(4), [3, 1, 3, 3]]}).items():
        assert_close(N.GlobalPool(mode)(X, step_mask=MASK), value)
        assert not N.GlobalPool(mode)(X, step_mask=MASK & False).any()


@pytest.mark.parametrize(
    "around",
    [
        lambda op: op,
        N.TimeDistributed,
        lambda op: N.Sequence([N.Dimshuffle((1, 0, 2)), op, N.Dimshuffle((1, 0, 2))]),
    ],
)
def test_batch_norm_takes_its_statistics_from_the_real_steps(around):
    ours, theirs = N.BatchNorm(momentum=0.5), N.BatchNorm(momentum=0.5)
    model = around(ours)
    assert_close(model(X, step_mask=MASK, training=True)[MASK], theirs(X[MASK], training=True))
    model(X, step_mask=MASK & False, training=True)  # With nothing real, nothing moves.
    assert_close(K.get_value(ours.variables), K.get_value(theirs.variables))


@pytest.mark.parametrize("shape", [(1, 4, 4), (4, 1, 4), (1, 1, 4)])
def test_time_distributed_keeps_the_mask_of_one_row_or_one_step(shape):
    mask = MASK[: shape[0], : shape[1]]
    y = N.TimeDistributed(N.Dense(2))(K.constant(randn(*shape)), step_mask=mask)
    assert np.array_equal(K.eval(N.mask_of(y)), mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: N.LSTM(3, num_layers=2, is_bidirectional=True, h0_init=0.3),
        lambda: N.GRU(3, go_backwards=True),
        lambda: N.Bidirectional([N.Dense(3), N.GRU(3)]),
        lambda: N.Bidirectional(N.RNN(N.LSTMCell(3, layer_norm=True))),
        lambda: N.RNN(N.GRUCell(3), go_backwards=True),
    ],
)
def test_an_rnn_skips_masked_steps(make):
    require_engine("exact")
    rnn = make()
    y = rnn(X, step_mask=MASK)
    for row, real in enumerate(MASK):
        assert_same_bits(y[row, real], rnn(X[row, real][None])[0])


def test_a_batch_with_no_steps_takes_a_mask():
    model = N.Sequence([N.Conv(2, 3, 2, "same"), N.Bidirectional(N.GRU(2)), N.GlobalPool()])
    assert model(X[:, :0], step_mask=MASK[:, :0]).tolist() == [[0] * 4] * 4


def test_a_stateful_rnn_carries_its_state_over_masked_steps():
    require_engine("exact")
    rnn = N.LSTM(3, stateful=True)
    whole = rnn(X, step_mask=MASK)
    rnn.reset_states()
    chunks = [rnn(X[:, part], step_mask=MASK[:, part]) for part in (slice(2), slice(2, 4))]
    assert_same_bits(np.concatenate(chunks, axis=1), whole)


def test_a_decoder_in_a_loop_attends_to_the_real_steps_of_its_memory():
    require_engine("exact")
    norm, attend = N.BatchNorm(momentum=0.5), N.Attention()
    encode = N.Sequence([norm, N.Dropout(), N.Upsample(), N.GRU(4)])

    def decode(x):
        memory = encode(x)
        start = N.GlobalPool("last")(memory)
        return K.scan(lambda h, _: (attend(h, memory), h), start, K.ones((K.shape(x)[0], 3)))[1]

    model = N.Lambda(decode)
    y = model(X, step_mask=MASK)
    assert_same_bits(reloaded(model)(X, step_mask=MASK), y)
    for row, real in enumerate(MASK):
        assert_close(y[row], model(X[row, real][None])[0])
    assert np.isfinite(model(X, step_mask=MASK, training=True)).all()
    assert_close(K.get_value(norm.moving_mean), X[MASK].mean(axis=0) / 2)  # one update, not three


def recogniser(*first):
    return N.Sequence([*first, N.Conv(3, 3, 2, "same", name="window"), N.Bidirectional(N.GRU(2))])


def test_lengths_that_made_a_mask_are_not_applied_again_after_a_stride():
    model, mask = recogniser(N.Masking()), np.arange(4) < LENGTHS[:, None]
    with warnings.catch_warnings(action="error"):
        expected = model(ZEROED, step_mask=mask)
        assert_same_bits(model(ZEROED, lengths=LENGTHS), expected)
        assert_same_bits(model[1:](ZEROED, step_mask=mask, lengths=LENGTHS), expected)


def test_engines_agree_on_a_masked_model_and_its_gradients(training_engine):
    model = N.Sequence([N.Dense(3), N.BatchNorm(), recogniser(), N.GlobalPool("stats")])
    x, mask = K.placeholder((None, None, 4)), K.placeholder((None, None), "bool")
    loss = K.sum(K.sin(model(x, step_mask=mask)))
    outputs = [loss, *K.gradients(loss, [x, *model.parameters])]
    found = K.function([x, mask], outputs, training=True)(X, MASK)
    require_engine("exact")
    for a, b in zip(found, K.function([x, mask], outputs, training=True)(X, MASK), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=False)


def test_a_saved_model_takes_a_mask_and_states(tmp_path):
    tf = pytest.importorskip("tensorflow")
    model = N.Sequence([N.Conv(3, 3, 2, "same"), N.GRU(2, return_states=True)])
    y, h = model(X, step_mask=MASK)
    interop.export_saved_model(reloaded(model), tmp_path / "m", step_mask=True, states=True)
    serve = tf.saved_model.load(str(tmp_path / "m")).signatures["serving_default"]
    found = serve(x=X, step_mask=MASK, h0=np.zeros_like(h))
    assert_close(found["y"], y)
    assert_close(found["h"], h)


@pytest.mark.parametrize(
    "op",
    [
        N.Conv(3, 3, pad="same", name="window"),
        N.BatchNorm(name="window"),
        N.Upsample(name="window"),
        N.Lambda(lambda x: K.cumsum(x, 1), "window"),
    ],
)
def test_lengths_that_pass_over_an_op_that_mixes_steps_warn_once(op):
    model = N.Sequence([op, N.GRU(2)])
    with pytest.warns(RuntimeWarning, match="window .* N.Masking.*step_mask=") as caught:
        for steps in (4, 5):
            model(randn(4, steps, 4), lengths=LENGTHS)
    assert len(caught) == 1


def test_a_stateful_rnn_after_a_window_warns_once():
    model = N.Sequence([N.Conv(3, 2, pad="causal"), K.tanh, N.GRU(2, stateful=True)])
    with pytest.warns(RuntimeWarning, match="GRU is stateful.*N.Stream") as caught:
        for steps in (4, 5):
            model(randn(4, steps, 4))
    assert len(caught) == 1


def test_ops_that_keep_steps_apart_do_not_warn():
    per_frame = N.TimeDistributed([N.Reshape((None, 3, 1)), N.Conv(2, 2), N.Flatten()])
    ops = [N.Dense(3), N.Dropout(), N.LayerNorm(), N.Conv(3, 1), per_frame, K.softmax]
    model = N.Sequence([*ops, N.GRU(2, stateful=True), N.Dense(2)])
    with warnings.catch_warnings(action="error"):
        assert model(ZEROED, lengths=LENGTHS).shape == (4, 4, 2)
