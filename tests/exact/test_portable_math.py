"""The mathematics outside the graph, against NumPy's and exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import nnops
from nnops import backend as K
from nnops.backend import portable
from nnops.errors import ArgumentError


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
def test_functions_of_a_number_agree_with_numpy(name):
    values = [1e-300, -1e-20, 0.5, 0.999, 1, 2.75, 700, 1e300, 0, -1, -800, math.inf, math.nan]
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(values)
    np.testing.assert_allclose(list(map(getattr(portable, name), values)), wanted, rtol=1e-15)


def test_power_agrees_with_numpy():
    pairs = [(2, 0.5), (-1.5, 3), (-2, 0.5), (0, 0), (0, -1), (10, 400), (0.9, 1000), (1, math.nan)]
    with np.errstate(all="ignore"):
        wanted = np.power(*np.transpose(pairs))
    np.testing.assert_allclose([portable.power(*pair) for pair in pairs], wanted, rtol=1e-15)


@pytest.mark.parametrize("size", [0, 1, 2, 7, 100])
def test_a_total_counts_each_term_once(size):
    x = np.arange(3 * size).reshape(3, size)
    assert portable.total(x).tolist() == x.sum(-1).tolist()


def test_a_product_is_accurate_and_its_order_of_addition_changes_no_bit():
    rng = np.random.RandomState(0)
    a, b = rng.uniform(0.9, 1, (2, 1023)), rng.uniform(0.9, 1, (1023, 3))  # the largest sums
    found, order = portable.product(a, b), rng.permutation(1023)
    assert portable.product(a[:, order], b[order]).tobytes() == found.tobytes()
    exact = np.frompyfunc(Fraction, 1, 1)
    np.testing.assert_allclose(found, (exact(a) @ exact(b)).astype(float), rtol=2e-16)


def test_initial_values_are_numpys_and_leave_its_generator_in_the_same_place():
    nnops.configure(seed=4)
    theirs = np.random.RandomState(4)
    for shape in [(3,), (), (), (2, 2), (151, 201), (1,), (5,)]:  # an odd count leaves a spare
        normal = K.initializers.normal(shape, 1, 2, dtype="float64")
        np.testing.assert_allclose(normal, theirs.normal(1, 2, shape), rtol=0, atol=1e-14)
        uniform = K.initializers.uniform(shape, -1, 2, dtype="float64")
        np.testing.assert_allclose(uniform, theirs.uniform(-1, 2, shape), rtol=0, atol=1e-15)
    assert K.get_rng().normal() == pytest.approx(theirs.normal(), abs=1e-14)


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (33, 70), (150, 150)])
def test_an_orthogonal_matrix_is_lapacks(shape):
    q, r = np.linalg.qr(np.random.RandomState(1).normal(size=(max(shape), min(shape))))
    q *= np.sign(np.diag(r))
    found = K.initializers.orthogonal(shape, seed=1, dtype="float64")
    np.testing.assert_allclose(found, q if shape[0] >= shape[1] else q.T, rtol=0, atol=1e-12)


def test_a_draw_that_cannot_be_made_is_refused():
    with pytest.raises(ArgumentError, match="deviation of at least 0, got -1"):
        K.initializers.normal((2,), std=-1)
    with pytest.raises(ArgumentError, match="finite limits, got 0 and inf"):
        K.initializers.uniform((2,), 0, math.inf)
