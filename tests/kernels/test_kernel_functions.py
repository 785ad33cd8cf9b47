"""The error bounds in docs/arithmetic.md, against NumPy and `math` in float64."""

import itertools
import math

import numpy as np
import pytest
from kernel_calls import compute
from support import assert_same_bits

from nnops.graph import PRIMITIVES

TINY = float(np.finfo("f4").tiny)
SPECIAL = np.array(
    [0, 1e-45, TINY, 1e-30, 0.5, 1, 2, 3, 2**24 - 1, 1e30, 3.4028235e38, np.inf], "f4"
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL, np.array([np.nan], "f4")])

# name -> (the true function, the largest error in units in the last place)
BOUNDS = {
    "exp": (np.exp, 0.93),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2.5),
    "tanh": (np.tanh, 2.6),
    "log": (np.log, 0.51),
    "log1p": (np.log1p, 0.51),
    "expm1": (np.expm1, 0.51),
    "erf": (np.vectorize(math.erf), 0.51),
    "sin": (np.sin, 0.51),
    "cos": (np.cos, 0.51),
    "relu": (lambda x: np.maximum(x, 0) + 0, 0),
}
AS_IN_NUMPY = {
    *("add", "subtract", "multiply", "divide", "sqrt", "floor_divide", "mod", "floor", "round"),
    *("negative", "abs", "sign", "maximum", "minimum", "less", "less_equal", "equal", "where"),
    *("and", "or", "not", "cast", "identity", "stop_gradient"),
}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def check(actual, true, bound):
    rounded = true.astype("f4")
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert_same_bits(actual[true == 0], rounded[true == 0])
    unit = np.maximum(np.ldexp(1.0, np.frexp(true[finite])[1] - 24), 2.0**-149)
    assert np.max(abs(actual[finite] - true[finite]) / unit) <= bound


def test_every_function_has_a_bound():
    elementwise = {name for name, record in PRIMITIVES.items() if record.is_elementwise}
    assert elementwise - AS_IN_NUMPY == {*BOUNDS, "power", "logaddexp"}


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bound_over_the_whole_range(name):
    every_size = np.arange(0, 2**32, 8191, dtype="u4").view("f4")
    near_zeros_of_sine = (np.arange(1, 50_000) * (np.pi / 2)).astype("f4")
    x = np.concatenate(
        [SPECIAL, every_size, np.linspace(-110, 110, 200_001, dtype="f4"), near_zeros_of_sine]
    )
    function, bound = BOUNDS[name]
    actual, true = compute(name, x), function(x.astype("f8"))
    if name == "sigmoid":  # where the result is denormal, the bound is absolute
        small = (true > 0) & (true < TINY)
        assert np.all((actual[small] >= 0) & (actual[small] <= TINY))
        actual, true = actual[~small], true[~small]
    check(actual, true, bound)


def test_activations_stay_in_range_and_reach_their_limits():
    x = np.linspace(-100, 100, 400_001, dtype="f4")
    sigmoid, tanh = compute("sigmoid", x), compute("tanh", x)
    assert (sigmoid.min(), sigmoid.max(), tanh.min(), tanh.max()) == (0, 1, -1, 1)
    assert_same_bits(compute("tanh", -x), -tanh)
    assert compute("sigmoid", np.zeros((), "f4")) == 0.5
    assert compute("exp", np.zeros((), "f4")) == 1


def test_power_has_its_bound_and_the_special_cases_of_c():
    rng = np.random.default_rng(0)
    special = np.array(list(itertools.product(SPECIAL, repeat=2))).T
    wide = [np.exp(rng.uniform(-100, 88, 100_000)), rng.normal(size=100_000)]
    near_one = [1 + rng.normal(size=100_000) * 1e-5, rng.normal(size=100_000) * 1e6]
    negative = [rng.uniform(-9, 0, 100_000), rng.integers(-40, 40, 100_000)]
    x, y = np.concatenate([special, wide, near_one, negative], axis=1).astype("f4")
    check(compute("power", x, y), np.power(x.astype("f8"), y.astype("f8")), 0.51)


def test_logaddexp_has_its_bound_and_the_special_cases_of_numpy():
    special = np.array(list(itertools.product(SPECIAL, repeat=2))).T
    ordinary = np.random.default_rng(0).normal(size=(2, 100_000)) * np.logspace(-3, 2, 100_000)
    a, b = np.concatenate([special, ordinary], axis=1).astype("f4")
    true = np.logaddexp(a.astype("f8"), b.astype("f8"))
    np.testing.assert_allclose(compute("logaddexp", a, b), true, rtol=2**-23, atol=2**-23)


def test_power_is_exact_where_the_result_is_a_float():
    x = np.arange(-200, 200, dtype="f4")
    for exponent, expected in [(1, x), (2, x * x), (3, x * x * x)]:
        np.testing.assert_array_equal(compute("power", x, np.array(exponent, "f4")), expected)
    np.testing.assert_array_equal(compute("power", x * x, np.array(0.5, "f4")), abs(x))


def test_canonicalize_touches_only_nans():
    bits = np.array([0xFFC00000, 0x7F800001, 0xFF800000, 0x80000000, 1] * 7, "u4")
    found = compute("identity", bits.view("f4")).view("u4")
    assert found.tolist() == [0x7FC00000, 0x7FC00000, 0xFF800000, 0x80000000, 1] * 7
