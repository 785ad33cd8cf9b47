"""`predict`, and the helpers that make batches of sequences."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

pytestmark = [
    pytest.mark.usefixtures("quick_engine"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

X, LENGTHS = randn(11, 6, 3), np.resize([6, 2, 5, 3], 11)
SEQUENCES = [row[:n] for row, n in zip(X, LENGTHS, strict=True)]


@pytest.mark.parametrize("rows", [0, 3, 11])
def test_predict_has_the_bits_of_one_call(rows):
    model = N.Sequence([N.Dropout(0.5), N.BatchNorm(), N.LSTM(4, return_states=True)])
    keywords = {"lengths": LENGTHS[:rows].tolist(), "h0": randn(1, rows, 4)}
    keywords |= {"step_mask": randn(rows, 6) > -1} if rows else {"lengths": None}
    found = training.predict(model, X[:rows], batch_size=4, **keywords)
    for a, b in zip(found, model(X[:rows], **keywords), strict=True):
        assert_same_bits(a, b)


def test_predict_takes_several_inputs_and_gives_the_models_structure():
    a, b = K.placeholder((None, 3)), K.placeholder((None,), "int64")
    model = N.Model([a, b], {"sum": N.Dense(2)(a) + N.Embedding(7, 2)(b)})
    found = training.predict(model, [X[:, 0], LENGTHS], batch_size=2)
    assert_same_bits(found["sum"], model([X[:, 0], LENGTHS])["sum"])


@pytest.mark.parametrize("last", [[], [N.GlobalPool()]])
@pytest.mark.parametrize("strides", [1, 2])
def test_each_of_a_list_of_sequences_is_as_if_run_alone(strides, last):
    model = N.Sequence([N.Conv(4, 3, strides, pad="same"), N.Bidirectional(N.GRU(2)), *last])
    found = training.predict(model, SEQUENCES, batch_size=3)
    assert isinstance(found, np.ndarray if last else list)
    for y, sequence in zip(found, SEQUENCES, strict=True):
        assert_same_bits(y, model(sequence[None])[0])


def test_lengths_mask_a_model_that_takes_none_and_are_not_lost_in_silence():
    pooled = training.predict(N.GlobalPool("max"), X, lengths=LENGTHS, batch_size=4)
    assert_same_bits(pooled, [sequence.max(0) for sequence in SEQUENCES])
    with pytest.warns(RuntimeWarning, match="GlobalPool.*step_mask="):
        training.predict(N.Sequence([N.GRU(2), N.GlobalPool()]), X, lengths=LENGTHS)


@pytest.mark.parametrize(
    "mixing", [lambda x: x - x.mean(0), lambda x: K.cumsum(x, 0), lambda x: x[::-1], K.sum]
)
def test_a_model_that_mixes_rows_is_refused(mixing):
    with pytest.raises(nnops.ArgumentError, match="in batches.*all the rows at once"):
        training.predict(N.Sequence([N.Dense(2), mixing]), X, batch_size=4)


def test_a_stateful_model_starts_each_row_afresh():
    model = N.GRU(2, stateful=True)
    assert_same_bits(training.predict(model, X, batch_size=4), model(X))
    with pytest.raises(nnops.ArgumentError, match="reset_states"):
        training.predict(model, X)


def test_memory_does_not_grow_with_the_windows():
    x, _ = training.windows(randn(50_000, 4).astype(float), 100)  # 80 MB in float32, if copied
    model = N.Sequence([N.Flatten(), N.Dense(1)])
    tracemalloc.start()
    found = training.predict(model, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert_same_bits(found[-300:], model(x[-300:]))


@pytest.mark.parametrize("targets", [None, 1, -1, [0, 1], [2, 0], slice(1, None)])
def test_windows_are_views_of_the_series(targets):
    series = randn(12, 3)
    x, y = training.windows(series, 4, 2, targets)
    chosen = series if targets is None else series[:, targets]
    assert_same_bits(x, [series[i : i + 4] for i in range(7)])
    assert_same_bits(y, [chosen[i + 4 : i + 6] for i in range(7)])
    assert np.shares_memory(x, series) and np.shares_memory(y[0], y[1])
    assert_same_bits(training.windows(series, 4, 2, targets, stride=3)[1], y[::3])


def test_windows_of_a_frame():
    frame = pytest.importorskip("pandas").DataFrame({"a": range(5), "b": np.arange(5) / 2})
    x, y = training.windows(frame, 4, targets="b")
    assert x.shape == (1, 4, 2) and y.tolist() == [[2.0]]
    with pytest.raises(nnops.ArgumentError, match="no column 'c'; its columns are"):
        training.windows(frame, 2, targets="c")
    with pytest.raises(nnops.ArgumentError, match="needs past . horizon = 6 rows.*has 5"):
        training.windows(frame, 5)


def test_pad_sequences():
    padded, lengths = training.pad_sequences([[1, 2], [], [3]], -1, steps=3)
    assert padded.tolist() == [[1, 2, -1], [-1, -1, -1], [3, -1, -1]] and padded.dtype == int
    assert lengths.tolist() == [2, 0, 1]
    with pytest.raises(nnops.ArgumentError, match="cut the sequences"):
        training.pad_sequences([[1, 2]], steps=1)
    with pytest.raises(nnops.ShapeError, match="first axis only"):
        training.pad_sequences([randn(2, 3), randn(2, 4)])


def test_buckets_hold_every_row_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 50, 200)
    buckets = training.bucket_batches([np.full(n, n) for n in lengths], range(200), 16)
    first, second = list(buckets), list(buckets)
    assert len(first) == len(buckets) and sum(x.size for x, _, _ in first) < 1.1 * lengths.sum()
    orders = [np.concatenate([y for _, y, _ in batches]).tolist() for batches in (first, second)]
    assert orders[0] != orders[1] and sorted(orders[0]) == list(range(200))
    assert all((x[:, 0] == n).all() and (lengths[y] == n).all() for x, y, n in first)
    buckets.set_epoch(1)
    assert np.concatenate([y for _, y, _ in buckets]).tolist() == orders[1]
