"""Products, sums and windows: their values, and the order that docs/arithmetic.md states."""

import functools
import itertools
from fractions import Fraction

import kernel_reference as reference
import numpy as np
import pytest
from kernel_calls import compute, evaluate
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops import kernels


def matmul(a, b):
    return compute("matmul", a, b)


def sum_(x, axes, keepdims=False):
    return compute("sum", x, axes=axes, keepdims=keepdims)


def rounded(exact):
    """The float32 nearest to a fraction, with one rounding."""
    unit = Fraction(2) ** (int(np.frexp(float(exact))[1]) - 24)
    return np.float32(float(round(exact / unit) * unit))


def test_a_product_is_chains_of_256_fused_steps_added_in_order():
    a, b = randn(2, 1300), randn(1300, 2, seed=1)
    expected = np.zeros((2, 2), "f4")
    for i, j, block in itertools.product(range(2), range(2), range(0, 1300, 256)):
        chain = 0
        for left, right in zip(a[i, block : block + 256], b[block : block + 256, j], strict=True):
            chain = rounded(Fraction(float(left)) * Fraction(float(right)) + Fraction(float(chain)))
        expected[i, j] += chain
    assert_same_bits(matmul(a, b), expected)
    assert_same_bits(reference.product(a, b), expected)


@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512"])
def test_a_fused_step_rounds_once_where_float64_would_round_twice(isa, request):
    request.addfinalizer(functools.partial(kernels.native.select_isa, kernels.instruction_set()))
    kernels.native.select_isa(isa)
    # Each product lies at a tie of the sums with these starts, or misses it by 2^-46 of itself.
    near_one = np.array([1, 1 + 2**-23, 1 - 2**-23, 1 - 2**-24], "f4")
    factors = np.concatenate([near_one, -near_one])
    starts = np.array([2**24 + 2, 2**24 + 4, 2**25 - 2, 2**-60, 2**-23, -1], "f4")
    a = np.array(list(itertools.product([*starts, *-starts], factors)))
    b = np.stack([np.ones_like(factors), factors])
    expected = [
        [rounded(Fraction(x) * Fraction(y) + Fraction(start)) for y in factors.tolist()]
        for start, x in a.tolist()
    ]
    assert_same_bits(matmul(a, b), expected)
    assert ((a.astype("f8") @ b).astype("f4") != expected).any()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *(((rows, 33), (33, 83)) for rows in range(15)),
        ((301, 1100), (1100, 1)),
        ((3, 70), (70, 2100)),
        ((4, 0), (0, 5)),
        ((4, 5), (5, 0)),
        ((2, 3, 4, 5), (5, 6)),
        ((4, 5), (2, 3, 5, 6)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((4, 5), (1, 1, 5, 6)),
        ((0, 4, 5), (0, 5, 6)),
        ((0, 1, 4, 5), (3, 5, 6)),
    ],
)
def test_matmul_matches_numpy_in_any_layout(left, right):
    a, b = randn(*left), randn(*right, seed=1)
    product = matmul(a, b)
    np.testing.assert_allclose(product, a.astype("f8") @ b, rtol=0, atol=1e-4)
    assert product.shape == (a @ b).shape
    assert_same_bits(matmul(np.asfortranarray(a), b.mT.copy().mT), product)
    assert_same_bits(evaluate(lambda a, b: a.T @ b.T, a.T.copy(), b.T.copy()), product)


def test_a_fused_bias_and_relu_change_no_bit():
    a, b, bias = randn(100, 300), randn(300, 1100, seed=1), randn(1100, seed=2)
    separate = compute("relu", matmul(a, b) + bias)
    assert_same_bits(evaluate(lambda a, b, c: K.relu(a @ b + c), a, b, bias), separate)


def test_a_row_has_the_same_bits_alone_and_with_any_threads():
    a, b = randn(203, 1100), randn(1100, 77, seed=1)
    whole = matmul(a, b)
    for threads, rows in itertools.product((1, 2, 7), (1, 2, 3, 50)):
        nnops.configure(threads=threads)
        assert_same_bits(matmul(a[-rows:], b), whole[-rows:])


def test_long_sums_do_not_stall():
    ones = np.ones(2**24 + 2**20, "f4")
    assert sum_(ones, (0,)) == compute("cumsum", ones, axis=0)[-1] == len(ones)


@pytest.mark.parametrize("shape", [(5, 300, 70), (3, 1, 1), (2, 9, 0), (0, 3, 2)])
def test_sums_match_float64(shape):
    x = randn(*shape)
    for axes in [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)]:
        expected = x.sum(axes, "f8", keepdims=True).astype("f4")
        np.testing.assert_array_max_ulp(sum_(x, axes, keepdims=True), expected, 1)
    for axis in range(3):
        assert_same_bits(compute("cumsum", x, axis=axis), x.cumsum(axis, "f8").astype("f4"))


def test_a_sum_is_eight_strands_wherever_its_axis_lies():
    x = randn(40, 101) * np.float32(10) ** np.random.default_rng(0).integers(0, 20, 101).astype(
        "f4"
    )
    x = np.concatenate([x, -x[:, ::-1], x[:, :3] * 1e-20], axis=1)  # so that the order shows
    strands = [x[:, first::8].cumsum(1, "f8")[:, -1] for first in range(8)]
    expected = sum(strands).astype("f4")
    assert_same_bits(sum_(x, (1,)), expected)
    assert_same_bits(sum_(x.T, (0,)), expected)
    assert_same_bits(sum_(x.T[:, :1], (0,)), expected[:1])


@pytest.mark.parametrize("width", [1, 3, 16, 1001])
def test_softmax_matches_float64_even_for_huge_and_masked_logits(width):
    x = randn(4, width) * np.array([[1], [30], [1], [1]], "f4")
    x[2] += 1e6
    x[3, 1:] = -np.inf
    logs = x - x.max(1, keepdims=True).astype("f8")
    logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    np.testing.assert_allclose(compute("softmax", x), np.exp(logs), rtol=1e-5, atol=1e-37)
    np.testing.assert_allclose(compute("log_softmax", x), logs, rtol=3e-7, atol=1e-9)


def test_nan_spreads_through_softmax_and_max_pooling():
    for position in range(20):
        x = randn(20)
        x[position] = np.nan
        assert np.isnan(compute("softmax", x)).all()
        attrs = {"window": (4, 5), "strides": (1, 1), "padding": "valid", "mode": "max"}
        assert np.isnan(compute("pool", x.reshape(1, 4, 5, 1), **attrs)).all()


def test_a_convolution_is_the_product_of_its_flattened_windows():
    x, kernel = randn(3, 9, 14, 40), randn(3, 3, 40, 21, seed=1)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = matmul(np.moveaxis(windows, 3, 5).reshape(3, 9, 14, -1), kernel.reshape(-1, 21))
    attrs = {"strides": (1, 1), "padding": "same", "dilation": (1, 1)}
    assert_same_bits(compute("conv", x, kernel, **attrs), expected)
