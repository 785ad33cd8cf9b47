"""`einsum`, sorting, scattering, triangles and grouped convolution, against NumPy and PyTorch."""

import itertools

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops.errors import ArgumentError, OutOfRangeError, ShapeError
from nnops.graph import apply


def run(function, *arrays, known=False, engine="exact"):
    require_engine(engine)
    inputs = [K.placeholder(a.shape if known else [None] * a.ndim, a.dtype) for a in arrays]
    return K.function(inputs, function(*inputs), engine=engine)(*arrays)


SIZES = {"i": 2, "j": 3, "k": 4, "l": 5, "B": 2, "o": 1, "z": 0}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    "subscripts",
    [
        *("ij,jk->ik", "kj,ji", "Bij,Bjk->Bik", "Bijk,Bljk->Bjil", "ijk,kjl->li", "j,j", "i,j"),
        *(
            "ii",
            "iji->ij",
            "iii->i",
            "ijk->",
            "kji",
            "ij,jk,kl->il",
            "Bi,ijk,Bk->Bj",
            "Bijk,Bk->jiB",
        ),
        *("ijk,k", "j,jkl", "ij,ij->ij", "ij,kl->i", ",ij", "io,oj", "iz,zj", "zi,ij", "ijk,kl"),
    ],
)
def test_einsum_is_numpys(subscripts, known):
    terms = subscripts.partition("->")[0].split(",")
    arrays = [np.asarray(randn(*map(SIZES.get, t), seed=i)) for i, t in enumerate(terms)]
    found = run(lambda *xs: K.einsum(subscripts, *xs), *arrays, known=known)
    np.testing.assert_allclose(found, np.einsum(subscripts, *arrays), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j, j", [(2, 4, 5, 3), (3,)]),
        ("ij,jk", [(2, 1), (3, 4)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_einsum_broadcasts(subscripts, shapes, dtype):
    arrays = [(randn(*shape) * 3).astype(dtype) for shape in shapes]
    found = run(lambda *xs: K.einsum(subscripts, *xs), *arrays, known=True)
    np.testing.assert_allclose(found, np.einsum(subscripts, *arrays), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "has 1 operands, got 2"),
        ("ij,jk", "'j' has sizes 3 and 2"),
        ("ijk,ij", "a letter for each axis"),
        ("ij,ij->ii", "must come once"),
        ("ij,ij->k", "from an operand"),
        ("i1,ij", "letters and at most one"),
        ("...j,ij->j", "needs a '...'"),
        ("ii,ij", "two sizes"),
    ],
)
def test_einsum_says_what_is_wrong(subscripts, message):
    with pytest.raises((ArgumentError, ShapeError), match=message):
        K.einsum(subscripts, randn(2, 3), randn(2, 3))


def test_einsum_does_not_mistake_unknown_sizes_with_one_product():
    with pytest.raises(ShapeError):
        run(lambda a, b: K.einsum("ij,ij", a, b), randn(2, 3), randn(3, 2))


@pytest.mark.parametrize("axes", [0, 2, (1, 0), ([2, 1], [1, 0]), ([-1], [1])])
def test_tensordot_is_numpys(axes):
    a, b = randn(2, 3, 4), randn(3, 4, 5)
    found = run(lambda a, b: K.tensordot(a, b, axes), a, b)
    np.testing.assert_allclose(found, np.tensordot(a, b, axes), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_tensordot_broadcasts_no_unknown_axis(engine, dtype):
    a, b = (K.placeholder((None, None), dtype) for _ in range(2))
    product = K.function([a, b], K.tensordot(a, b))
    assert product(np.ones((2, 3)), np.ones((2, 3))) == 6
    for shape in (1, 3), (2, 1), (3, 2):
        with pytest.raises(ShapeError):
            product(np.ones((2, 3)), np.ones(shape))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
def test_sorting_is_stable(engine, dtype):
    x = (abs(randn(3, 700)) * 4).round().astype(dtype)
    found = run(
        lambda x: [K.argsort(x), K.sort(x, 0), K.sort(x, None, descending=True), *K.top_k(x, 9)],
        x,
        engine=engine,
    )
    best = np.argsort(-x.astype(float), kind="stable")[:, :9]
    wanted = [np.argsort(x, kind="stable"), np.sort(x, 0), np.sort(x, None)[::-1]]
    for ours, theirs in zip(found, [*wanted, np.take_along_axis(x, best, 1), best], strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_top_k_of_rising_rows_of_nothing_and_of_too_few(engine):
    x = K.placeholder((None, None))
    values, indices = K.top_k(x, 3)
    f = K.function(x, [indices, K.gradients(K.sum(values), x), K.top_k(x, 2, largest=False)[1]])
    indices, gradient, least = f(np.arange(500.0)[None])
    assert (indices.tolist(), least.tolist()) == ([[499, 498, 497]], [[0, 1]])
    assert gradient[0].tolist() == [0] * 497 + [1] * 3
    assert f(np.zeros((0, 5)))[0].shape == (0, 3)
    with pytest.raises(ShapeError, match="cannot choose 3 entries from an axis of size 2"):
        f(np.zeros((1, 2)))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_scatter_add_is_add_at(engine, dtype):
    x, at = np.arange(12, dtype=dtype).reshape(3, 4), np.array([3, -1, 0, 3])
    wanted = x.copy()
    np.add.at(wanted, (slice(None), at), 2)
    found = run(lambda x, at: K.scatter_add(x, at, 2, axis=1), x, at, engine=engine)
    np.testing.assert_array_equal(found, wanted, strict=True)
    with pytest.raises(OutOfRangeError, match="3 is out of range"):
        run(lambda x, at: K.scatter_add(x, at, 2), x, at, engine=engine)


@pytest.mark.parametrize("k", [-1, 0, 2])
@pytest.mark.parametrize(
    "x", [randn(2, 3, 4), randn(4), randn(4, 2) > 0, np.full((2, 2), np.nan, "f4")]
)
def test_triangles_are_numpys(x, k):
    lower, upper = run(lambda x: [K.tril(x, k), K.triu(x, k)], x)
    np.testing.assert_array_equal(lower, np.tril(x, k), strict=True)
    np.testing.assert_array_equal(upper, np.triu(x, k), strict=True)


def test_sequence_mask():
    fixed, longest = run(lambda n: [K.sequence_mask(n, 3), K.sequence_mask(n)], np.array([2, 0]))
    assert fixed.tolist() == [[True, True, False], [False] * 3]
    assert longest.tolist() == [[True, True], [False] * 2]


def test_a_failed_check_gives_its_message(engine):
    with pytest.raises(ShapeError, match=r"^a row's count is \[too\] large$"):
        message = "a row's count is [too] large"
        run(lambda n: apply("checked", n, n < 3, message=message), np.arange(4), engine=engine)


@pytest.mark.parametrize(("groups", "filters", "spacing"), [(4, 4, 1), (4, 8, 2), (2, 6, 2)])
def test_grouped_convolution_is_pytorchs(engine, groups, filters, spacing):
    torch = pytest.importorskip("torch")
    x, kernel = randn(2, 7, 8, 4), randn(3, 2, 4 // groups, filters, seed=1)
    options = {"groups": groups, "dilation": (1, spacing)}

    def with_gradients(x):
        y = K.conv(x, w := K.variable(kernel), 2, [1, (0, 2)], **options)
        return [y, *K.gradients(K.sum(K.sin(y)), [x, w])]

    image, w = (torch.tensor(a, requires_grad=True) for a in (x, kernel))
    padded = torch.nn.functional.pad(image.permute(0, 3, 1, 2), (0, 2, 1, 1))
    y = torch.conv2d(padded, w.permute(3, 2, 0, 1), stride=2, **options).permute(0, 2, 3, 1)
    y.sin().sum().backward()
    wanted = y.detach(), image.grad, w.grad
    for ours, theirs in zip(run(with_gradients, x, engine=engine), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)


@pytest.mark.parametrize("pad", ["same", "valid"])
@pytest.mark.parametrize(
    ("window", "strides", "channels"), [((17, 16), 1, 3), ((3, 2), (3, 2), 139), ((1, 1), 2, 2)]
)
def test_a_depthwise_convolution_has_the_bits_of_each_channel_alone(window, strides, channels, pad):
    x, kernel = randn(2, 19, 23, channels), randn(*window, 1, channels, seed=1)

    def with_gradients(x, kernel):
        y = K.relu(K.conv(x, kernel, strides, pad, groups=kernel.shape[3]) + kernel[0, 0, 0])
        return [y, *K.gradients(K.sum(y * y), [kernel, x])]

    y, slope, dx = run(with_gradients, x, kernel, known=True)
    for at in np.s_[..., :1], np.s_[..., -1:]:
        alone = run(with_gradients, x[at], kernel[at], known=True)
        assert_same_bits(y[at], alone[0])
        assert_same_bits(slope[at], alone[1])
        np.testing.assert_allclose(dx[at], alone[2], 1e-4, 1e-3)


@pytest.mark.parametrize("pad", ["same", "valid", "causal"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_depthwise_convolution_at_unknown_lengths(pad, dtype):
    for taps, stride, steps in itertools.product((1, 4), (1, 3), (4, 5, 6)):
        kernel = randn(taps, 1, 3)

        def both(x, kernel=kernel, stride=stride):
            full = kernel * np.eye(3, dtype="f4")
            return K.conv(x, kernel, stride, pad, groups=3), K.conv(x, full, stride, pad)

        found = run(both, randn(2, steps, 3).astype(dtype))
        np.testing.assert_allclose(*found, 1e-5, 1e-6, strict=True)


def test_grouped_convolution_says_what_is_wrong():
    with pytest.raises(ShapeError, match="cannot share 3 filters equally among 2 groups"):
        K.conv(randn(1, 5, 4), randn(2, 2, 3), groups=2)
    with pytest.raises(ShapeError, match="for 2 groups an input of shape"):
        K.conv(randn(1, 5, 4), randn(2, 4, 2), groups=2)
    with pytest.raises(ShapeError, match="a window of 3 does not fit an axis of size 2"):
        run(lambda x: K.conv(x, randn(3, 1, 4), groups=4), randn(1, 2, 4))
    with pytest.raises(ShapeError, match=r"written \[\(before, after\)\]"):
        K.conv(randn(1, 5, 4), randn(2, 4, 2), pad=(1, 2))
    with pytest.raises(ArgumentError, match="pad must be one of"):
        K.conv(randn(1, 5, 4), randn(2, 4, 2), pad=-1)
