"""What ops refuse, and how they say so."""

import tracemalloc

import numpy as np
import pytest
from op_samples import IMAGES, X
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops.errors import OutOfRangeError


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (N.Dense, {"num_units": 0}),
        (N.Dense, {"num_units": 2, "W_init": None}),
        (N.Dense, {"num_units": 2, "W_init": "xavier"}),
        (N.Dense, {"num_units": 2, "activation": 3}),
        (N.Dense, {"num_units": 2, "W_regularizer": 0.1}),
        (N.Dense, {"num_units": 2, "name": 3}),
        (N.Conv, {"num_filters": 2.0, "filter_size": 3}),
        (N.Conv, {"num_filters": 2, "filter_size": (3, 3, 3)}),
        (N.Conv, {"num_filters": 2, "filter_size": 3, "strides": 0}),
        (N.Conv, {"num_filters": 2, "filter_size": 3, "dilation": "2"}),
        (N.Conv, {"num_filters": 2, "filter_size": 3, "pad": "full"}),
        (N.TransposeConv, {"num_filters": 2, "filter_size": 3, "output_padding": -1}),
        (N.TransposeConv, {"num_filters": 2, "filter_size": 3, "output_padding": 1}),
        (N.Pool, {"pool_size": ()}),
        (N.Pool, {"pad": "full"}),
        (N.Pool, {"mode": ["max"]}),
        (N.Upsample, {"size": True}),
        (N.Upsample, {"output_padding": 0.5}),
        (N.BatchNorm, {"axes": "all"}),
        (N.BatchNorm, {"momentum": 1.5}),
        (N.BatchNorm, {"epsilon": float("nan")}),
        (N.LayerNorm, {"axes": (1, 1)}),
        (N.LayerNorm, {"epsilon": 10**400}),
        (N.LayerNorm, {"gamma_init": {}}),
        (N.Dropout, {"level": 1}),
        (N.Dropout, {"noise_shape": (0, 1)}),
        (N.Dropout, {"seed": 2**64}),
        (N.Noise, {"level": -1}),
        (N.Noise, {"distribution": "cauchy"}),
        (N.Embedding, {"input_size": None, "output_size": 2}),
        (N.Flatten, {"outdim": 0}),
        (N.Reshape, {"shape": (-1, -1)}),
        (N.Reshape, {"shape": (None, [0, 1])}),
        (N.Dimshuffle, {"pattern": (0, 0)}),
        (N.Dimshuffle, {"pattern": (0, "y")}),
        (N.Squeeze, {"axis": None}),
        (N.LSTM, {"num_units": 2, "stateful": "no"}),
        (N.GRU, {"num_units": 2, "c0_init": 0.0}),
        (N.Sequence, {"ops": [N.Dense]}),
        (N.Parallel, {"ops": []}),
        (N.Parallel, {"ops": [K.tanh], "mode": "add"}),
        (N.Parallel, {"ops": [K.tanh], "axis": None}),
        (N.Residual, {"op": None}),
        (N.Switcher, {"training": True, "deploying": None}),
        (N.TimeDistributed, {"op": 3}),
        (N.Bidirectional, {"op": N.GRU(2, is_bidirectional=True)}),
        (N.Bidirectional, {"op": N.GRU(2), "backward": N.GRU(2, go_backwards=True)}),
        (N.Bidirectional, {"op": N.GRU(2), "time_major": "yes"}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or list(value)[-1],
)
def test_constructors_refuse_bad_arguments(cls, arguments):
    with pytest.raises(nnops.NNOpsError):
        cls(**arguments)


def test_constructors_allocate_nothing_sized_by_an_argument():
    n = 2**31 - 1
    tracemalloc.start()
    ops = [N.Dense(n), N.Embedding(n, n), N.Conv(n, n, n), N.TransposeConv(n, n, dilation=n)]
    ops += [N.Pool(n), N.Upsample(n, "linear"), N.Reshape((n, n)), N.Dropout(0.5, (n, n))]
    ops += [N.Flatten(n), N.Bidirectional(N.LSTM(n, num_layers=1024))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("op", "x", "message"),
    [
        (N.Conv(2, 3), X[0], r"Conv expects \[batch, steps, channels\] or"),
        (N.Conv(2, (3, 3)), X, r"Conv expects an input of rank 4 for filter_size=\(3, 3\)"),
        (N.Conv(2, 7), X, "Conv.* window of 7 does not fit"),
        (N.Conv(2, 3, pad="causal"), IMAGES, "Conv expects .* for causal padding"),
        (N.Reshape((None, 4, -1)), X, r"Reshape: cannot turn shape \(4, 6, 3\)"),
        (N.Reshape((3, 6)), X, "Reshape.* cannot turn shape .* batch axis"),
        (N.Squeeze(1), X, "Squeeze: cannot squeeze axis 1"),
        (N.Dimshuffle((0, 1)), X, "Dimshuffle: cannot squeeze"),
        (N.Dimshuffle((0, 1, 2, -1)), X, "Dimshuffle.* twice"),
        (N.Dropout(0.5, (None, 5, 1)), X, "Dropout: noise_shape"),
        (N.Residual(N.Dense(1)), X, r"Residual needs one shape .*\(4, 6, 1\) and \(4, 6, 3\)"),
        (N.Parallel([K.tanh] * 3), [X, X], "Parallel takes one input, or one for each of its 3"),
        (N.TimeDistributed(N.Dense(2)), X[0, 0], r"TimeDistributed expects .*\[batch, time\]"),
        (N.Embedding(5, 2), X, "Embedding expects integer ids, got float32"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_bad_input_names_the_op(op, x, message):
    with pytest.raises(nnops.NNOpsError, match=message):
        op(x)


def test_a_failed_first_call_is_forgotten():
    model = N.Sequence([N.Pool(7)])
    with pytest.raises(nnops.ShapeError):
        model(X)
    assert not model.is_built and not model[0].is_built
    model(IMAGES)
    assert model.input_shape == (None, 7, 9, 2) and model.output_shape == (None, 1, 1, 2)


@pytest.mark.parametrize("op", [N.BatchNorm(), N.LayerNorm()], ids=repr)
def test_a_normalisation_does_not_broadcast_its_parameters(op):
    op(X[..., :1])
    with pytest.raises(nnops.ShapeError, match=r"expects sizes \(1,\) .* got shape \(4, 6, 3\)"):
        op(X)


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_out_of_range_names_the_op(engine, bad):
    table, reason = N.Embedding(5, 2, name="words"), f"{bad} is out of range for an axis of size 5"
    assert_same_bits(table([[4, 0]])[0], K.get_value(table.W)[[4, 0]])
    model = N.Sequence([N.Parallel([N.Embedding(9, 2), table]), N.Dense(2)])
    ids = K.placeholder((None, None), "int32")
    calls = [table, K.function([ids], table(ids))] + [model] * (bad > 0)
    for call in calls:
        with pytest.raises(OutOfRangeError, match=rf"^words \(Embedding\): {reason}"):
            call([[4, bad]])


def test_a_bad_index_before_an_op_is_not_blamed_on_it():
    ids = K.placeholder((None,), "int32")
    with pytest.raises(OutOfRangeError, match=r"^take: 4 is out of range"):
        K.eval(N.Dense(2)(K.take(K.constant(X), ids, axis=0)), {ids: [4]})


def test_bad_lengths_name_the_op(engine):
    rnn = N.GRU(2, name="encoder")
    for op in (rnn, N.Sequence([rnn, N.Dense(2)])):
        with pytest.raises(nnops.ShapeError, match=r"^encoder \(GRU\): expects .* from 0 to ?6"):
            op(X, lengths=[1, 2, 3, 9])


@pytest.mark.parametrize("name", ["config", "input_shape", "losses"])
def test_a_subclass_is_told_which_names_are_taken(name):
    class Block(N.NNOps):
        def __init__(self):
            setattr(self, name, {})

    with pytest.raises(AttributeError, match=f"cannot set Block.{name}.* another name"):
        Block()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (nnops.ShapeError.of_op, r"^gate \(Lambda\) accepts pairs only$"),
        (nnops.ShapeError, r"^gate \(Lambda\): accepts pairs only$"),
    ],
)
def test_an_error_says_whether_it_goes_on_from_the_name_of_its_op(make, expected):
    def refuse(x):
        raise make("accepts pairs only")

    with pytest.raises(nnops.ShapeError, match=expected):
        N.Lambda(refuse, name="gate")(X)


def test_a_model_does_not_take_another_size_in_silence():
    x = K.placeholder((None, 6))
    model = N.Model(x, N.Dense(1)(K.reshape(x, (-1, 6))))
    model(np.ones((3, 6), "f4"))
    with pytest.warns(RuntimeWarning, match=r"expects input 0 of shape \(None, 6\), got \(1, 12\)"):
        model(np.ones((1, 12), "f4"))


def in_a_loaded_model(x, other):
    return N.deserialize(N.serialize(N.Model([x, other], N.GRU(2)(x, step_mask=other))))([x, other])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, m: N.Sequence([N.GRU(2)])(x, step_mask=m), "Sequence expects a step_mask"),
        (lambda x, m: K.gradients(K.sum(N.GRU(2)(x, step_mask=m)), x), "GRU expects a step_mask"),
        (in_a_loaded_model, "GRU expects a step_mask"),
        (lambda x, m: N.Attention()(x, x, memory_mask=m), "Attention expects a memory_mask"),
        (lambda x, tags: N.CRF(4).loss(x, tags), "CRF expects tags"),
        (
            lambda x, n: N.TimeDistributed(N.GRU(2))(x[..., None], inner_lengths=n),
            "TimeDistributed expects inner_lengths",
        ),
        (
            lambda x, y: N.TimeDistributed(N.Parallel([K.linear, K.linear]))(
                [x, y[..., None] * 1.0]
            ),
            "TimeDistributed expects an input",
        ),
    ],
)
def test_an_op_explains_sizes_that_show_only_when_it_runs(call, message, engine):
    x, other = K.placeholder((None, None, 4)), K.placeholder((None, None), "int64")
    run = K.function([x, other], call(x, other))
    with pytest.raises(nnops.ShapeError, match=rf"^{message} .*\(2, 3\).* got \(3, 2"):
        run(randn(2, 3, 4), np.ones((3, 2), int))


@pytest.mark.parametrize(
    "make", [lambda: N.LayerNorm((1, 2)), lambda: N.BatchNorm(0), lambda: N.PReLU(shared_axes=())]
)
def test_two_unknown_sizes_cannot_make_up_for_each_other(make, engine):
    op, x, fitting = make(), K.placeholder((None, None, None)), randn(2, 3, 4)
    expected = op(fitting)
    run = K.function(x, op(x))
    np.testing.assert_allclose(run(fitting), expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(nnops.ShapeError, match=rf"^{op.name} .*\(3, 4\).* got shape \(2, 4, 3\)"):
        run(randn(2, 4, 3))
