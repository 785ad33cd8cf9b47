"""A stream gives the bits of the whole sequence, whatever its chunks."""

import itertools
import re
import runpy
import sys

import numpy as np
import pytest
from op_case import Case
from support import ROOT

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, ShapeError

CHUNKS = [0, 1, 1, 3, 0, 2, 7, 1, 9]


def causal(**options):
    return N.Conv(3, 3, pad="causal", **options)


def positions(x):
    return x + K.cast(K.arange(K.shape(x)[1]), x.dtype)[:, None]


def smoothed(x):
    def step(carry, x):
        count, level = carry["count"] + 1, 0.9 * carry["level"] + x
        return {"count": count, "level": level}, level / count

    return K.scan(step, {"count": K.zeros(()), "level": K.zeros((K.shape(x)[0], 3))}, x)[1]


def recogniser():
    front = [causal(activation="relu"), N.BatchNorm(), N.Conv(4, 3, 2, "causal"), N.Dropout(0.5)]
    return N.Sequence([*front, N.Residual([N.GRU(4)]), N.Pool(2), N.LSTM(3, h0_init=0.0)])


MODELS = {
    "recogniser": recogniser,
    "dilated": lambda: N.Sequence([N.Residual([causal(dilation=2**i)]) for i in range(3)]),
    "valid": lambda: N.Sequence([N.Conv(2, 4), N.Conv(2, 2, 3, dilation=2)]),
    "stride beyond the window": lambda: N.Sequence([N.Conv(2, 1, 3, "same"), N.Pool(2, 3)]),
    "strided branches": lambda: N.Residual([causal(strides=2)], N.Conv(3, 1, 2)),
    "branches out of step": lambda: N.Residual(
        [N.Conv(3, 3), lambda x: K.pad(x, [(0, 0), (2, 0), (0, 0)])]
    ),
    "differences": lambda: N.Lambda(lambda x: x[:, 2::2] - x[:, :-2:2]),
    "stacked frames": lambda: N.Sequence([N.Reshape((None, -1, 6)), N.GRU(2)]),
    "down and up": lambda: N.Sequence(
        [N.Pool(2), N.Upsample(2), N.TransposeConv(2, 2, 2), causal()]
    ),
    "positions": lambda: N.Sequence([N.Pool(2, mode="avg"), positions]),
    "running sum": lambda: N.Lambda(lambda x: K.cumsum(x, 1)),
    "scan": lambda: N.Lambda(smoothed),
    "causal pools": lambda: N.Sequence([N.Pool(3, 2, "causal"), N.Pool(2, 1, "causal", "avg")]),
    "depthwise": lambda: causal(groups=3, strides=2),
    "transformer": lambda: N.Sequence(
        [N.Conv(4, 2, 2), N.PositionalEncoding(), N.TransformerBlock(2, 5, causal=True)]
    ),
    "masks": lambda: N.Sequence(
        [
            lambda x: K.where(x[..., :1] > 0.5, 0.0, x),
            N.Masking(0.0),
            causal(),
            N.GRU(4),
            N.MultiHeadAttention(2, causal=True),
            N.Pool(2, pad="causal"),
        ]
    ),
    "masks, stretched and counted": lambda: N.Sequence(
        [
            lambda x: K.where(x[..., :1] > 0.5, 0.0, x),
            N.Masking(0.0),
            N.Upsample(2),
            N.TransposeConv(2, 2, 2, b_init=1.0),
            N.PositionalEncoding(),
        ]
    ),
    "stateful": lambda: N.Sequence([causal(), N.LSTM(3, stateful=True, c0_init=0.0)]),
    "frames as images": lambda: N.Sequence(
        [lambda x: x[..., None], N.TimeDistributed([N.Conv(2, 2), N.GRU(2), N.Flatten()]), causal()]
    ),
}


def built(make):
    case = Case("model", make, (2, sum(CHUNKS), 3))
    return case.build(), case.input()


def chunks_of(x, sizes=CHUNKS, axis=1):
    return np.split(x, list(itertools.accumulate(sizes))[:-1], axis)


def whole(op, x):
    op.reset_states()
    return op(x)


@pytest.mark.filterwarnings("ignore:.*N.Stream")  # which the whole stateful model is told to use
@pytest.mark.parametrize("name", MODELS)
def test_chunks_give_the_bits_of_the_whole(name):
    op, x = built(MODELS[name])
    stream, expected = N.Stream(op), whole(op, x)
    before = K.get_value(op.variables)
    for sizes in CHUNKS, [1] * x.shape[1]:
        stream.reset_states()
        found = np.concatenate([stream(chunk) for chunk in chunks_of(x, sizes)], 1)
        assert found.shape == expected.shape
        assert found.tobytes() == expected.tobytes()
    stream(x)
    if name != "stateful":
        np.testing.assert_equal(K.get_value(op.variables), before)


def test_one_model_serves_several_streams_and_keeps_nothing():
    op, x = built(recogniser)
    stream, states, found = N.Stream(op), [None, None], [[], []]
    for chunk in chunks_of(x):
        for row in 0, 1:
            y, states[row] = stream.step(chunk[row : row + 1], states[row])
            found[row].append(y[0])
    assert np.stack(list(map(np.concatenate, found))).tobytes() == op(x).tobytes()
    assert stream(x).tobytes() == op(x).tobytes()


def test_a_state_that_is_handed_back_keeps_its_digits():
    op, x = built(MODELS["running sum"])
    stream, state, found = N.Stream(op), None, []
    for chunk in chunks_of(x):
        y, state = stream.step(chunk, state)
        found.append(y)
    found.append(K.eval(stream.step(K.constant(x), state)[0], engine="exact"))
    assert np.concatenate(found, 1).tobytes() == op(np.concatenate([x, x], 1)).tobytes()


def test_valid_windows_after_a_mask_take_padding_at_both_ends_but_no_gap():
    windows = [N.Conv(2, 4, pad=[(1, 0)], b_init=1.0), N.Pool(2), N.Pool(2, 1, mode="avg")]
    op = N.Sequence([N.Embedding(9, 3, mask_zero=True), *windows, N.GRU(2)])
    ids = np.random.default_rng(0).integers(1, 9, (4, sum(CHUNKS)))
    ids[0, 13:] = ids[1, :3] = ids[2, :4] = ids[2, 20:] = ids[3] = 0
    stream, expected = N.Stream(op), op(ids)
    assert np.concatenate(list(map(stream, chunks_of(ids))), 1).tobytes() == expected.tobytes()
    with pytest.raises(ShapeError, match=r"\(Conv\) got a real step after masked ones"):
        stream(ids[:, :1])
    longer = np.pad(ids, [(0, 0), (0, 4)])
    longer[1, -4:] = 1
    assert stream(longer[:, -4:]).tobytes() == op(longer)[:, expected.shape[1] :].tobytes()


def test_the_state_does_not_grow():
    op, x = built(recogniser)
    stream, state, sizes = N.Stream(op), None, []
    for _ in range(3):
        _, state = stream.step(x, state)
        sizes.append({name: value.shape for name, value in state.items()})
    assert sizes[0] == sizes[1] == sizes[2]


@pytest.mark.parametrize("last", [N.GRU(2, return_sequences=False), lambda x: x[:, -1]])
def test_a_result_without_steps_is_that_of_the_sequence_so_far(last):
    op, x = built(lambda: N.Sequence([causal(), last, N.Dense(2)]))
    stream = N.Stream(op)
    for end, chunk in zip(itertools.accumulate(CHUNKS), chunks_of(x), strict=True):
        y = stream(chunk)
        assert not end or y.tobytes() == op(x[:, :end]).tobytes()


def test_several_inputs_and_outputs_with_time_on_another_axis():
    a, b = K.placeholder((None, 3, None)), K.placeholder((None, 2, None))
    y = causal()(K.swapaxes(K.concatenate([a, b], 1), 1, 2))
    model = N.Model([a, b], {"fast": y, "slow": N.Pool(3)(y)})
    x = np.random.default_rng(0).standard_normal((2, 5, sum(CHUNKS)), np.float32)
    stream = N.Stream(model, axis=2)
    found = [stream([chunk[:, :3], chunk[:, 3:]]) for chunk in chunks_of(x, axis=2)]
    for key, expected in model([x[:, :3], x[:, 3:]]).items():
        assert np.concatenate([y[key] for y in found], 1).tobytes() == expected.tobytes()


def test_a_file_keeps_the_state():
    op, x = built(recogniser)
    stream = N.Stream(op)
    start = stream(x[:, :7])
    rest = N.deserialize(N.serialize(stream))(x[:, 7:])
    assert np.concatenate([start, rest], 1).tobytes() == op(x).tobytes()


def test_a_loaded_model_needs_no_rebuilding():
    op, x = built(MODELS["positions"])
    stream = N.Stream(N.deserialize(N.serialize(op)))
    assert np.concatenate(list(map(stream, chunks_of(x))), 1).tobytes() == op(x).tobytes()


def test_one_row_starts_again():
    front = [N.Masking(0.0), causal(), N.Pool(2, 1, "causal", "avg")]
    op, x = built(lambda: N.Sequence([*front, N.GRU(2, h0_init=0.0)]))
    stream = N.Stream(op)
    stream(x[:, :5])
    stream.reset_states(rows=[1])
    y = stream(x[:, 5:])
    assert y[0].tobytes() == op(x)[0, 5:].tobytes()
    assert y[1].tobytes() == op(x[:, 5:])[1].tobytes()


def test_rows_that_share_a_phase_are_reset_together():
    op, x = built(recogniser)
    stream = N.Stream(op)
    start = stream(x[:, :5])
    with pytest.raises(ArgumentError, match="together"):
        stream.reset_states(rows=[1])
    with pytest.raises(ShapeError, match="reset_states"):
        stream(x[:1, 5:])
    assert np.concatenate([start, stream(x[:, 5:])], 1).tobytes() == op(x).tobytes()


def context(x):
    return x + x[:, -1:]


@pytest.mark.parametrize(
    ("ahead", "message"),
    [
        (N.LSTM(2, is_bidirectional=True), r"\(LSTM\): it is bidirectional"),
        (N.Bidirectional(N.GRU(2)), r"Bidirectional.*looks ahead"),
        (N.Conv(2, 3, pad="same", name="wide"), r'wide \(Conv\): it looks ahead .*"same"'),
        (N.Pool(2, pad="same"), r"\(Pool\): it looks ahead"),
        (N.TransposeConv(2, 3), r"\(TransposeConv\).*where the sequence ends"),
        (N.Lambda(lambda x: K.softmax(x, axis=1)), r"Lambda.*looks ahead"),
        (N.Lambda(lambda x: K.mean(x, 1)), r"Lambda.*looks ahead"),
        (N.Lambda(lambda x: x / K.cast(K.shape(x)[1], "float32")), "length of the whole"),
        (N.Lambda(lambda x: x + np.ones((24, 1))), "24 steps"),
        (N.Lambda(lambda x: x[:, :-1] + x[:, ::2]), "different lengths"),
        (N.Lambda(lambda x: x + K.random_normal(K.shape(x))), "random"),
        (N.Lambda(lambda x: K.tile(x, (1, 2, 1))), "Lambda.*through time more than once"),
        (N.Lambda(lambda x: K.reshape(x, (-1, 3))), "Lambda.*through time more than once"),
        (N.Sequence([N.Masking(0.0), N.Conv(2, 2, pad=[(2, 0)])]), r"\(Conv\): it looks ahead"),
        (N.Lambda(context), "Lambda.*at earlier steps"),
    ],
)
def test_what_looks_ahead_is_refused_by_name(ahead, message):
    stream = N.Stream([causal(), ahead])
    with pytest.raises(ArgumentError, match=f"cannot stream .*{message}"):
        stream(np.ones((2, 24, 3), np.float32))


def test_a_wrong_chunk_or_state_is_refused():
    op, x = built(recogniser)
    stream = N.Stream(op)
    _, state = stream.step(x)
    with pytest.raises(ShapeError, match=r"chunks of shape \(None, None, 3\)"):
        stream(x[..., :2])
    with pytest.raises(ArgumentError, match="a state with the keys"):
        stream.step(x, {"h": x})
    with pytest.raises(ShapeError, match="window_0 of shape"):
        stream.step(x, state | {"window_0": x})
    with pytest.raises(ShapeError):
        stream.step(x[:1], state)


@pytest.mark.parametrize("engine", ["tensorflow", "torch"])
def test_on_the_other_engines(engine):
    pytest.importorskip(engine)
    op, x = built(recogniser)
    chunk = K.placeholder((None, None, 3))
    run = K.function(chunk, N.Stream(op)(chunk), engine=engine)
    np.testing.assert_allclose(np.concatenate(list(map(run, chunks_of(x))), 1), op(x), atol=1e-5)


def test_gradients_pass_from_chunk_to_chunk():
    op, x = built(recogniser)
    stream, x = N.Stream(op), K.constant(x)
    start, state = stream.step(x[:, :9])
    losses = K.sum(start) + K.sum(stream.step(x[:, 9:], state)[0]), K.sum(op(x, training=False))
    found, expected = (
        K.function([], K.gradients(loss, op.parameters), engine="exact")() for loss in losses
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("name", ["recogniser", "positions", "branches out of step"])
def test_onnx_has_the_state_as_inputs_and_outputs(name):
    runtime = pytest.importorskip("onnxruntime")
    op, x = built(MODELS[name])
    stream = N.Stream(op)
    stream.step(x)
    runtime.set_default_logger_severity(3)  # It warns of every input that has a default.
    session = runtime.InferenceSession(interop.export_onnx(stream).SerializeToString())
    names = [output.name.removesuffix("_next") for output in session.get_outputs()[1:]]
    state, found = {}, []
    for chunk in chunks_of(x):
        y, *values = session.run(None, {"x": chunk, **state})
        state = dict(zip(names, values, strict=True))
        found.append(y)
    np.testing.assert_allclose(np.concatenate(found, 1), op(x), atol=1e-5)


def test_the_recogniser_example(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--output", str(tmp_path / "model")])
    runpy.run_path(str(ROOT / "examples" / "recogniser.py"), run_name="__main__")
    right, same = map(int, re.findall(r", (\d+) (?:were|had)", capsys.readouterr().out))
    assert right > 60 and same == 100
