"""The torch engine's rows against NumPy and the exact engine. On a GPU, replays are checked too."""

import itertools

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

import nnops
from nnops import backend as K
from nnops.graph import apply, as_tensor

torch = pytest.importorskip("torch")


def repeated(inputs, outputs, *arrays):
    """The results of three calls, which must agree: on a GPU, one eager and two replayed."""
    run = K.function(inputs, outputs)
    first = run(*arrays)
    for later in run(*arrays), run(*arrays):
        for a, b in zip(first, later, strict=True):
            assert_same_bits(a, b)
    assert run.implementation.get("step", "captured") == "captured"
    return first


def test_slices(device):
    x, array = K.placeholder((None, None)), randn(5, 4)
    ends = (None, -7, -2, 0, 3, 9)
    slices = [slice(*s) for s in itertools.product(ends, ends, (None, 2, -1, -3, 2**40))]
    indices = [(s, None, -1) for s in slices] + [(1, None, s) for s in slices]
    for found, index in zip(repeated(x, [x[i] for i in indices], array), indices, strict=True):
        assert_same_bits(found, array[index])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "float16", "float64"])
def test_every_dtype_keeps_numpys_meaning(device, dtype):
    a = np.array([[7, -7, 3], [0, 5, -2]]).astype(dtype)
    b = np.array([2, 3, -4]).astype(dtype)

    def cases(m, a, b):
        plain = [a // b, a % b, -a, abs(a), m.sign(a), m.maximum(a, b), m.max(a, 0), a * b - b]
        return [*plain, m.argmax(a, 1), m.take(a, [2, 0], 1), m.pad(a, ((1, 0), (0, 2)))]

    inputs = [K.placeholder((None, 3), dtype), K.placeholder((3,), dtype)]
    found = repeated(inputs, cases(K, *inputs), a, b)
    for value, expected in zip(found, cases(np, a, b), strict=True):
        np.testing.assert_array_equal(value, expected, strict=True)


def test_nan_passes_through(device):
    x = K.placeholder((1,))
    passed = [K.sign(x), K.relu(x), K.maximum(x, 0), K.minimum(0, x), K.max(x)]
    assert all(np.isnan(value) for value in repeated(x, passed, [np.nan]))
    assert np.isnan(repeated(x, [*passed, K.gradients(sum(passed), x)], [np.nan])[2])


def test_a_clipped_value_at_its_bound_keeps_its_whole_gradient(device):
    x = K.placeholder((4,))
    assert K.eval(K.gradients(K.clip(x, 0, 1), x), {x: [-1, 0, 1, 2]}).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_windows_match_the_exact_engine_and_finite_differences(device, padding):
    x, kernel = K.placeholder((None, None, None, 3), "float64"), randn(3, 2, 3, 3, seed=1)
    kernel, outputs = as_tensor(kernel, x.dtype), []
    for strides, dilation in itertools.product([(1, 1), (2, 3), (4, 1)], [(1, 1), (2, 3)]):
        attrs = {"strides": strides, "padding": padding}
        y = apply("conv", x, kernel, dilation=dilation, **attrs)
        outputs += [
            y,
            apply("conv_transpose", x, kernel, dilation=dilation, size=(None, None), **attrs),
            apply("conv_transpose", y, kernel, dilation=dilation, size=(8, 9), **attrs),
            *(apply("pool", x, window=(3, 2), mode=mode, **attrs) for mode in ("max", "avg")),
        ]
    loss = sum(K.sum(K.sin(y)) for y in outputs)
    array, direction = randn(2, 8, 9, 3).astype(float), randn(2, 8, 9, 3, seed=2).astype(float)
    slope, *found = repeated(x, [K.gradients(loss, x), *outputs], array)

    nnops.configure(device="cpu")
    exact = K.function(x, [loss, *outputs], engine=require_engine("exact"))
    for value, expected in zip(found, exact(array)[1:], strict=True):
        np.testing.assert_allclose(value, expected, rtol=0, atol=1e-11, strict=True)
    above, below = (exact(array + step * direction)[0] for step in (1e-7, -1e-7))
    assert np.sum(slope * direction) == pytest.approx((above - below) / 2e-7, rel=1e-6)


def test_windows_over_an_empty_axis(device):
    x, kernel = K.placeholder((None, None, None, 3)), as_tensor(randn(3, 2, 3, 3))
    attrs = {"strides": (2, 1), "padding": "same"}
    outputs = [
        apply("conv", x, kernel, dilation=(1, 1), **attrs),
        apply("pool", x, window=(3, 2), mode="max", **attrs),
        apply("conv_transpose", x, kernel, dilation=(1, 1), size=(None, None), **attrs),
    ]
    found = repeated(x, [*outputs, K.gradients(sum(map(K.sum, outputs)), x)], randn(2, 5, 0, 3))
    assert [y.shape for y in found] == [(2, rows, 0, 3) for rows in (3, 3, 10, 5)]


def test_sums_in_gradients_and_scans_repeat_bit_for_bit(device):
    table, x = K.variable(randn(7, 33)), K.placeholder((None,))
    indices = np.random.default_rng(0).integers(7, size=60000)
    loss = K.sum(K.take(table, indices, axis=0) * K.cumsum(x, axis=0)[:, None])
    weights = randn(len(indices))
    found, _ = repeated(x, K.gradients(loss, [table, x]), weights)
    expected = np.bincount(indices, np.cumsum(weights, dtype=float))
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-4)


def test_a_bad_index_assigns_nothing_and_harms_no_later_step(device):
    table, indices = K.variable([1.0, 2.0, 4.0]), K.placeholder((None,), "int32")
    loss = K.sum(apply("take", table, indices, axis=0))
    step = K.function(indices, loss, {table: table - K.gradients(loss, table)})
    for count in range(3):
        for bad in (3, -1, 2**31 - 1):
            with pytest.raises(IndexError, match=f"{bad} is out of range for an axis of size 3"):
                step([0, bad])
        assert step([0, 2]) == 5 - 2 * count
    assert K.get_value(table).tolist() == [-2, 2, 1]


def test_sizes_may_depend_on_data(device):
    x, count = K.placeholder((None,)), K.placeholder((), "int64")
    run = K.function([x, count], [K.arange(K.sum(x > 0)), K.ones((count,))])
    for positives in (1, 2, 3):
        steps, ones = run(np.arange(4) < positives, positives)
        assert (steps.tolist(), ones.tolist()) == (list(range(positives)), [1] * positives)
    assert run.implementation.get("step") in (None, "eager: a shape depends on data")


def test_lengths_may_be_computed_from_data(device):
    X, x = K.placeholder((None, None, 4)), randn(2, 3, 4)
    y = K.cudnn_rnn(X, 5, "gru", lengths=K.sum(K.any(K.not_equal(X, 0), axis=2), axis=1))[0]
    run = K.function(X, y)
    for length in (3, 3, 1, 0):
        x[0, length:] = 0
        np.testing.assert_allclose(run(x), K.eval(y, {X: x}, engine="exact"), rtol=0, atol=3e-5)
    assert run.implementation.get("step") in (None, "eager: lengths are computed from data")


def test_any_array_layout_can_be_fed(device):
    x, array = K.placeholder((None, None)), randn(3, 4)
    run = K.function(x, x.T)
    for fed in array[::-1], array[:1][::-1], array.T, np.broadcast_to(array[0], (3, 4)), array[:0]:
        assert_same_bits(run(fed), fed.T)
    records = np.ones(1, [("features", "float32", 4), ("label", "uint8")])
    assert_same_bits(run(records["features"]), records["features"].T)


def test_a_negative_size_is_an_error_except_in_a_reshape(device):
    x, count = K.placeholder((None,)), K.placeholder((), "int64")
    feeds = {x: randn(3), count: -1}
    assert K.eval(K.reshape(x, (count, 1)), feeds).shape == (3, 1)
    for output in K.broadcast_to(x, (count,)), K.random_uniform((count,)):
        with pytest.raises(nnops.errors.ShapeError, match=r"negative, got shape \(-1,\)"):
            K.eval(output, feeds)


def test_the_generator_is_splitmix64():
    from nnops.engines.torch.random import splitmix64

    # The first outputs of the reference implementation for this seed.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert splitmix64(torch.tensor(1234567), 3).numpy().view(np.uint64).tolist() == expected


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_draws_are_uniform_independent_and_the_same_on_each_device(device, dtype):
    def draws():
        runs = [K.function([], K.random_uniform((50001,), dtype=dtype, seed=s)) for s in (0, 1)]
        return np.array([run() for run in runs for _ in range(4)])

    found = draws()
    assert found.dtype == dtype and found.min() >= 0 and found.max() < 1
    counts = np.histogram(found.astype(float), 16, (0, 1))[0]
    assert np.sum((counts - counts.mean()) ** 2) / counts.mean() < 37.7  # chi-square, p = 0.001
    correlations = np.corrcoef([*found[:, 1:], *found[:, :-1]]) - np.eye(16)
    assert abs(correlations).max() < 0.02
    nnops.configure(device="cpu")
    assert_same_bits(draws(), found)
