"""The order of the sums in the backward kernels, against plain NumPy."""

import kernel_reference as reference
import numpy as np
import pytest
from kernel_calls import compute, evaluate
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_same_bits, randn

import nnops
from nnops.graph import apply


@pytest.fixture(autouse=True, params=[1, 5])
def threads(request, on_exact):
    nnops.configure(threads=request.param)


def cancelling(terms, columns):
    """Huge terms that cancel, among small ones, so that even a float64 sum shows its order."""
    x, half = randn(terms, columns), terms // 2
    x[:half:7] *= 2.0**40
    x[half : 2 * half : 7] = -x[:half:7]
    return x


@pytest.mark.parametrize("terms", [9, 255, 256, 257, 1030])
def test_a_blocked_sum_is_blocks_of_256_wherever_its_axis_lies(terms):
    x = cancelling(terms, 300)
    expected = reference.blocked_sum(x)
    assert np.array_equal(expected, reference.wide_sum(x).astype("f4")) == (terms <= 257)
    assert_same_bits(compute("blocked_sum", x, axes=(0,), keepdims=False), expected)
    assert_same_bits(compute("blocked_sum", x.T, axes=(1,), keepdims=False), expected)
    assert_same_bits(compute("blocked_sum", x[:, 0], axes=(0,), keepdims=False), expected[0])


def test_a_blocked_sum_takes_several_axes_in_row_major_order():
    x = cancelling(30 * 21, 4)
    apart = x.reshape(30, 21, 4).transpose(0, 2, 1)
    found = compute("blocked_sum", apart, axes=(0, 2), keepdims=False)
    assert_same_bits(found, reference.blocked_sum(x))


def test_a_reversed_running_total_starts_at_the_end():
    x = cancelling(100, 300)
    expected = x[::-1].cumsum(0, "f8")[::-1].astype("f4")
    assert_same_bits(compute("cumsum", x, axis=0, reverse=True), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scatter_adds_in_the_order_of_its_indices(axis):
    x, indices = randn(3, 5, 300), np.random.default_rng(0).integers(0, 3, (4, 9))
    updates, expected = randn(*x.take(indices, axis).shape, seed=1), x.copy()
    before = (slice(None),) * axis
    for at in np.ndindex(indices.shape):
        expected[*before, indices[at]] += updates[*before, *at]
    assert_same_bits(compute("scatter_add", x, indices, updates, axis=axis), expected)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (13, 17), (50, 70)])
def test_a_transposed_product_has_the_order_of_any_other(rows, columns):
    a, b = randn(600, rows), randn(600, columns, seed=1)
    assert_same_bits(evaluate(lambda a, b: a.T @ b, a, b), reference.product(a.T, b))


@pytest.mark.parametrize(
    ("window", "strides", "dilation", "pads"),
    [
        ((1, 1), (1, 1), (1, 1), [(0, 0), (0, 0)]),
        ((3, 2), (1, 1), (1, 1), [(1, 1), (0, 1)]),
        ((3, 3), (2, 1), (1, 2), [(1, 1), (2, 2)]),
    ],
)
def test_a_kernels_gradient_is_a_product_over_the_windows(window, strides, dilation, pads):
    x = randn(5, 13, 19, 3)
    spans = [(taps - 1) * spacing + 1 for taps, spacing in zip(window, dilation, strict=True)]
    windows = sliding_window_view(np.pad(x, [(0, 0), *pads, (0, 0)]), spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    dy = randn(*windows.shape[:3], 21, seed=1)
    flat = np.moveaxis(windows, 3, 5).reshape(dy.size // 21, -1)
    expected = reference.product(flat.T, dy.reshape(-1, 21)).reshape(*window, 3, 21)
    attrs = {"window": window, "strides": strides, "dilation": dilation, "padding": "same"}
    assert_same_bits(compute("conv_kernel_gradient", x, dy, **attrs), expected)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_a_pixel_gets_its_pooling_windows_shares_in_their_order(mode):
    x, dy = np.round(randn(2, 5, 6, 19)), randn(2, 5, 6, 19, seed=1)  # with many ties
    dy[1] *= 1e-40
    expected = np.zeros_like(x)
    for image, i, j, channel in np.ndindex(dy.shape):
        window = image, slice(max(i - 1, 0), i + 2), slice(max(j - 1, 0), j + 2), channel
        pixels, owed = x[window], dy[image, i, j, channel]
        if mode == "max":
            expected[window][np.unravel_index(pixels.argmax(), pixels.shape)] += owed
        else:
            expected[window] += owed / pixels.size
    attrs = {"window": (3, 3), "strides": (1, 1), "padding": "same", "mode": mode}

    def gradient(x, dy):
        return apply("pool_gradient", x, apply("pool", x, **attrs), dy, **attrs)

    assert_same_bits(evaluate(gradient, x, dy), expected)
