import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same_bits, cudnn_cases, randn, require_engine

import nnops
from nnops import backend as K
from nnops.engines.exact import executable
from nnops.engines.exact.planner.calls import Call
from nnops.engines.schedule import needed
from nnops.errors import OutOfRangeError
from nnops.graph import apply


@pytest.fixture(autouse=True)
def on_exact():
    require_engine("exact")


@pytest.fixture
def instructions(monkeypatch):
    """Those of each plan that runs from now on, the plans of cached values too."""
    seen, encode = [], executable.encode

    def recording(plan):
        cached = {view.buffer for cache in plan.caches for view in cache.outputs}
        calls = [x for x in needed([*plan.steps, *plan.commits], cached) if isinstance(x, Call)]
        own, run = [x for call in calls for x in call.instructions], encode(plan).run
        return SimpleNamespace(run=lambda *arguments: seen.extend(own) or run(*arguments))

    monkeypatch.setattr(executable, "encode", recording)
    return seen


def test_gradients_run():
    w = K.variable([1.5])
    function = K.function([], K.gradients(w * w, w))
    assert (function.engine, function().tolist()) == ("exact", [3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [name for name in cudnn_cases() if name.endswith("2-bi-ragged")])
def test_rnns_match_cudnn_in_both_precisions(name, dtype):
    case, mode = cudnn_cases()[name], name.split("-")[0]
    x, params, h0 = (K.variable(case[key], dtype) for key in ("x", "params", "h0"))
    c0 = K.variable(case["c0"], dtype) if mode == "lstm" else None
    outputs = K.cudnn_rnn(
        x, h0.shape[2], mode, 2, params, h0, c0, case["lengths"], is_bidirectional=True
    )
    function = K.function([], outputs)
    assert function.implementation["rnn"] == ("kernel" if dtype == "float32" else "loop")
    for key, actual in zip("yhc", function(), strict=False):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, case[key], rtol=0, atol=3e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_windows_match_tensorflow(dtype):
    pytest.importorskip("tensorflow")
    x, kernel = K.variable(randn(2, 11, 8, 3), dtype), K.variable(randn(3, 4, 3, 5, seed=1), dtype)
    outputs = []
    for padding in ("valid", "same"):
        for strides, dilation in [
            ((1, 1), (1, 1)),
            ((2, 3), (1, 1)),
            ((1, 1), (3, 2)),
            ((4, 2), (2, 1)),
        ]:
            attrs = {"strides": strides, "padding": padding}
            y = apply("conv", x, kernel, dilation=dilation, **attrs)
            outputs += [
                y,
                *(apply("pool", x, window=(3, 4), mode=m, **attrs) for m in ("max", "avg")),
            ]
            for size in [(11, 8), (None, None)]:
                outputs.append(
                    apply("conv_transpose", y, kernel, dilation=dilation, size=size, **attrs)
                )
    for actual, expected in zip(K.eval(outputs), K.eval(outputs, engine="tensorflow"), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=1e-4 if dtype == "float32" else 1e-11
        )


def test_weights_are_packed_once_for_each_value(instructions):
    def packed():
        return [tuple(operands[2:4]) for kernel, operands in instructions if kernel == "pack"]

    x, u, v = K.placeholder((None, 3)), K.variable(randn(4, 3)), K.variable(randn(4, 5))
    function, rows = K.function(x, x @ (2 * u).T @ v), randn(2, 3)
    first = function(rows)
    assert_same_bits(function(rows), first)
    assert sorted(packed()) == [(3, 4), (4, 5)]

    K.set_value(u, 2 * K.get_value(u))
    assert_same_bits(function(rows), 2 * first)
    K.eval([], update_after=[(v, v * 2)])
    assert_same_bits(function(rows), 4 * first)
    assert packed()[2:] == [(3, 4), (4, 5)]


def test_a_graph_with_no_inputs_is_computed_at_each_call(instructions):
    function = K.function([], K.exp(K.variable([1.0])) + 1)
    assert function() == function()
    assert [x.kernel for x in instructions].count("fused") == 2


def test_a_weight_that_the_function_updates_is_never_stale():
    w = K.variable([[2.0]])
    function = K.function([], K.ones((1, 1)) @ w, [(w, w * 2)])
    assert [function().item() for _ in range(3)] == [2, 4, 8]


def test_fusion_changes_no_bit_and_spares_shared_values():
    x, w, b = K.placeholder((None, 30)), K.variable(randn(30, 20)), K.variable(randn(20, seed=1))
    rows, product = randn(7, 30, seed=2), x @ w
    separate = K.function(x, [product, product + b, K.relu(product + b), K.relu(product)])(rows)
    assert_same_bits(separate[1], separate[0] + K.get_value(b))
    fused = K.function(x, [x @ w + b, K.relu(x @ w + b), K.relu(x @ w), x @ w + b[:1]])(rows)
    for actual, expected in zip(
        fused, [*separate[1:], separate[0] + K.get_value(b)[0]], strict=True
    ):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("batch", [0, 1, 9])
def test_pooling_in_passing_changes_no_bit(mode, batch):
    nnops.configure(threads=2)
    x, kernel = K.variable(randn(batch, 13, 11, 3)), K.variable(randn(3, 2, 3, 21, seed=1))
    product = apply("conv", x, kernel, strides=(1, 2), padding="same", dilation=(1, 1))
    for features in (product, K.relu(product), K.relu(product + K.variable(randn(21)))):
        pooled = apply("pool", features, window=(3, 2), strides=(2, 1), padding="same", mode=mode)
        assert_same_bits(K.eval(pooled), K.eval([pooled, features])[0])


def test_results_share_memory_with_nothing():
    x, w, kept = K.placeholder((2, 3)), K.variable(randn(2, 3)), K.variable(randn(2, 3))
    doubled, cached = x * 2, w * 3
    outputs = [x, x[0], w, K.flatten(w), K.constant([1.0]), cached, K.flatten(cached), x + cached]
    outputs += [doubled, doubled, K.flatten(doubled), doubled.T, K.broadcast_to(doubled, (4, 2, 3))]
    function, given = K.function(x, outputs, [(kept, doubled)]), randn(2, 3)
    first, second = function(given), function(given)
    arrays = [*first, *second, given, w.read(), kept.read()]
    for i, array in enumerate([*first, *second]):
        assert array.flags.writeable and array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[i + 1 :])


def test_a_dropped_function_frees_its_variables():
    x, w = K.placeholder((1, 2)), K.variable(randn(2, 2))
    K.function(x, x @ w)(randn(1, 2))
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


def test_one_function_serves_many_threads():
    x = K.placeholder((None, None, 8))
    function = K.function(x, K.softmax(K.cudnn_rnn(x, 40, "lstm")[0] @ K.variable(randn(40, 5))))
    batches = [randn(1 + seed, 20, 8, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as callers:
        for actual, batch in zip(callers.map(function, batches), batches, strict=True):
            assert_same_bits(actual[:1], function(batch[:1]))


def test_special_values_are_quiet_and_canonical():
    x = K.variable([0.0, -1.0, np.inf])
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        results = K.eval([x / x, K.sqrt(x), -(x - x), K.log(x)])
    for result in results:
        assert set(result[np.isnan(result)].view("u4")) == {0x7FC00000}


def test_the_larger_or_smaller_zero_is_positive():
    zeros = K.variable(np.tile([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]], (11, 1)))
    a, b = zeros[:, 0], zeros[:, 1]
    extremes = [K.maximum(a, b), K.minimum(a, b), K.max(zeros, 1), K.min(zeros, 1), K.relu(a)]
    assert not np.signbit(K.eval(extremes)).any()


def test_floats_that_do_not_fit_an_integer_saturate():
    x = K.variable([np.nan, -np.inf, -1.9, 1.9, 3e9, 1e19])
    assert K.eval(K.cast(x, "uint8")).tolist() == [0, 0, 0, 1, 255, 255]
    assert K.eval(K.cast(x, "int32")).tolist() == [0, -(2**31), -1, 1, 2**31 - 1, 2**31 - 1]
    assert K.eval(K.cast(x, "int64")).tolist() == [0, -(2**63), -1, 1, 3 * 10**9, 2**63 - 1]


@pytest.mark.parametrize("index", [-1, 3])
def test_a_failed_step_assigns_nothing(index):
    indices, count = K.placeholder((None,), "int32"), K.variable(0)
    rows = apply("take", K.variable(randn(3, 2)), indices, axis=0)
    with pytest.raises(OutOfRangeError, match=f"{index} is out of range for an axis of size 3"):
        K.function(indices, rows, [(count, count + 1)])([0, index])
    assert K.get_value(count) == 0


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(nnops.EngineError, match="division by zero"):
        K.eval(K.variable([1, 2]) // K.variable([1, 0]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_random_numbers_have_their_distributions(dtype):
    draws = K.random_uniform((100_000,), dtype=dtype), K.random_normal((100_000,), dtype=dtype)
    function = K.function([], draws)
    uniform, normal = (draw.astype("f8") for draw in function())
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-2, 0, 1], atol=0.04)
    assert abs(np.corrcoef(uniform, function()[0])[0, 1]) < 0.02
