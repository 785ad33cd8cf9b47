"""`K`'s functions against NumPy, on every engine."""

import numpy as np
import pytest
from support import randn, require_engine

import nnops
from nnops import backend as K

A, B = randn(4, 3, 5), randn(4, 3, 5, seed=1)
INDICES = np.random.default_rng(0).integers(-5, 5, (4, 3, 2))

# Each case is written once, and run with `m` as NumPy and as `K`.
SHARED = {
    "arithmetic": lambda m, a, b: (a + b) * 2 - 1 / (b * b + 1) - (-a) ** 3,
    "reflected": lambda m, a, b: B[0] * a + 2**a - np.float32(3) * b,
    "power": lambda m, a, b: m.power(abs(a), b),
    "division": lambda m, a, b: (a * 7) // 2 + (a * 7) % 3 + (a * 7) % -3,
    "integers": lambda m, a, b: m.argmax(a, 2) // 2 - m.argmin(b, -1) % 3,
    "comparisons": lambda m, a, b: (a < b) & ~(a >= 1) | m.equal(a, b) | (b > 1) & (b <= 2),
    "where": lambda m, a, b: m.where(a > 0, a, -1.0) + m.clip(b, -0.5, 0.5),
    "extrema": lambda m, a, b: m.maximum(a, b) - m.minimum(a, 0) * m.sign(b),
    "nan_in_maximum": lambda m, a, b: m.maximum(m.log(a), b) + m.minimum(a, m.sqrt(b)),
    "finiteness": lambda m, a, b: m.isnan(m.log(a)) | m.isinf(1 / m.floor(b)) & m.isfinite(a),
    "rounding": lambda m, a, b: m.floor(a) + m.ceil(b) + m.round(m.floor(a * 4) / 2),
    "exponentials": lambda m, a, b: m.exp(a) + m.expm1(b) + m.log1p(m.square(a)) + m.tanh(b),
    "trigonometry": lambda m, a, b: m.sin(a * 9) + m.cos(b),
    "sum": lambda m, a, b: m.sum(a, axis=(0, 2), keepdims=True) + m.sum(b),
    "count": lambda m, a, b: m.sum(a > 0, axis=0),
    "moments": lambda m, a, b: m.mean(a, axis=0) + m.var(b, axis=0) + m.std(a),
    "max": lambda m, a, b: m.max(a, axis=1) - m.min(b, axis=-2),
    "any": lambda m, a, b: m.any(a > 1, axis=1) & m.all(b > -1, axis=1),
    "cumsum": lambda m, a, b: m.cumsum(a, axis=1),
    "dot": lambda m, a, b: m.dot(a, b[0].T),
    "dot_vector": lambda m, a, b: m.dot(a, b[0, 0]),
    "dot_nd": lambda m, a, b: m.dot(a, m.swapaxes(b, 1, 2)),
    "matmul": lambda m, a, b: a @ m.transpose(b, (0, 2, 1)),
    "vector_matmul": lambda m, a, b: a[0, :, 0] @ b,
    "reshape": lambda m, a, b: m.reshape(a, (m.shape(a)[0], -1)),
    "free_reshape": lambda m, a, b: m.reshape(a, (-1, 5)),
    "joins": lambda m, a, b: m.stack([m.concatenate([a, b], axis=-1)] * 2, axis=1),
    "split": lambda m, a, b: m.split(a, [1, 3], axis=2)[1] + m.split(b, 5, axis=2)[4],
    "axes": lambda m, a, b: m.squeeze(m.expand_dims(m.flip(a, 1), (0, 2)), 0),
    "tile": lambda m, a, b: m.tile(a, (2, 1, 3)),
    "repeat": lambda m, a, b: m.repeat(a, 2, axis=0),
    "pad": lambda m, a, b: m.pad(a, ((1, 0), (0, 0), (2, 3))),
    "filled": lambda m, a, b: m.ones_like(a) + m.zeros_like(b) + m.broadcast_to(b[0], m.shape(a)),
    "arange": lambda m, a, b: m.arange(m.shape(a)[0] * 2, 1, -3),
    "slices": lambda m, a, b: a[1:, None, ::-2, -1] + b[0, ..., :2][0],
    "symbolic_slice": lambda m, a, b: a[1 : m.shape(b)[0] - 1],
    "array_index": lambda m, a, b: a[:, [2, -1, 0]],
    "scalar_index": lambda m, a, b: a[m.shape(a)[0] - 1, 1],
    "equality": lambda m, a, b: (m.argmax(a, 1) == m.argmax(b, 1)) ^ (m.argmin(a, 1) != 0),
    "mask": lambda m, a, b: a * (m.floor(b) != 0) + m.where(m.floor(B) == m.floor(a), a, b),
    "whole_power": lambda m, a, b: (m.argmax(a, 2) + 30) ** 11,
    "logarithms": lambda m, a, b: m.log2(abs(a)) + m.log10(abs(b)),
    "keywords": lambda m, a, b: m.clip(a, None, 0.5) + m.round(b, 1) + m.std(a, axis=0, ddof=1),
    "kept_argmax": lambda m, a, b: m.argmax(a, 1, keepdims=True) + m.argmin(b, keepdims=True),
    "nan_in_argmax": lambda m, a, b: m.argmax(m.log(a + 1), 2) * 9 + m.argmin(m.log(a + 1), 2),
    "floor_of_a_tenth": lambda m, a, b: m.floor(a * 3) // 0.1 + m.floor(b * 3) // -0.1,
    "floor_of_infinity": lambda m, a, b: m.stack([a // np.inf, a // 0]),
    "typed_sum": lambda m, a, b: m.sum(a > 0, axis=np.array(1), dtype="float32"),
    "prod": lambda m, a, b: m.prod(a, axis=2) + m.prod(b[..., :0], axis=-1),
    "moved": lambda m, a, b: m.moveaxis(a, 0, -1)[:, :, 1:] + m.eye(5, 3, k=-1, dtype="f"),
    "halves": lambda m, a, b: m.split(a, 2)[1],
    "flat_join": lambda m, a, b: m.concatenate([a, m.tile(b, np.array([2, 1]))], axis=None),
    "border": lambda m, a, b: m.pad(a, (1, 2), constant_values=-np.inf),
    "fractions": lambda m, a, b: a + m.arange(0, 1.25, 0.25, dtype="float32"),
    "no_indices": lambda m, a, b: a[:, []],
    "take": lambda m, a, b: m.take(a, INDICES[0], axis=2),
    "take_along_axis": lambda m, a, b: m.take_along_axis(a, INDICES, axis=2),
}


def softmax(a, axis):
    return np.exp(a) / np.exp(a).sum(axis, keepdims=True)


PAIRS = {
    "softmax": (lambda a: K.softmax(a, axis=1), lambda a: softmax(a, 1)),
    "log_softmax": (K.log_softmax, lambda a: np.log(softmax(a, -1))),
    "logsumexp": (lambda a: K.logsumexp(a * 99, 1), lambda a: np.logaddexp.reduce(a * 99, 1)),
    "softplus": (lambda a: K.softplus(a * 99), lambda a: np.logaddexp(0, a * 99)),
    "sigmoid": (K.sigmoid, lambda a: 1 / (1 + np.exp(-a))),
    "relu_keeps_nan": (lambda a: K.relu(K.log(a)), lambda a: np.maximum(np.log(a), 0)),
    "norm": (lambda a: K.norm(a, axis=1), lambda a: np.linalg.norm(a, axis=1)),
    "one_hot": (
        lambda a: K.one_hot(K.argmax(a, -1), 5),
        lambda a: np.eye(5, dtype="f")[a.argmax(-1)],
    ),
    "cast": (lambda a: K.cast(a * 3, "int32"), lambda a: (a * 3).astype("int32")),
}


@pytest.mark.parametrize("shape", [A.shape, (None, None, 5)], ids=["known", "unknown"])
def test_functions_match_numpy(engine, shape):
    a, b = K.placeholder(shape), K.placeholder(shape)
    graphs = {name: case(K, a, b) for name, case in SHARED.items()}
    graphs |= {name: ours(a) for name, (ours, _) in PAIRS.items()}
    with np.errstate(all="ignore"):
        expected = {name: case(np, A, B) for name, case in SHARED.items()}
        expected |= {name: theirs(A) for name, (_, theirs) in PAIRS.items()}
    for name, value in K.function([a, b], graphs)(A, B).items():
        assert value.dtype == graphs[name].dtype == expected[name].dtype, name
        assert graphs[name].shape.is_compatible_with(expected[name].shape), name
        assert None in shape or graphs[name].shape == expected[name].shape, name
        np.testing.assert_allclose(
            value, expected[name], rtol=1e-5, atol=2e-6, err_msg=name, strict=True
        )


def test_plain_numbers_follow_the_tensor():
    assert (K.placeholder((), "float64") * 0.1).inputs[1].attrs["value"] == 0.1
    assert (K.placeholder((), "int32") + 1).dtype == "int32"
    assert (K.placeholder((), "uint8") - 300).dtype == "int64"
    assert K.eval(K.constant([200], "uint8") + np.array([100])) == 300
    assert (K.placeholder((), "uint8") / 255).dtype == "float32"
    assert (K.placeholder((2,)) * np.ones(2)).dtype == "float32"


def test_a_reshape_that_keeps_the_batch_knows_its_width():
    x = K.placeholder((None, 3, 4))
    assert K.reshape(x, (K.shape(x)[0], -1)).shape == (None, 12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + K.zeros((2, 4)), r"cannot broadcast shapes \(None, 3\) and \(2, 4\)"),
        (lambda x: K.dot(x, K.zeros((4, 2))), r"cannot multiply shapes \(None, 3\) and \(4, 2\)"),
        (lambda x: K.sum(x, axis=2), "axis 2 is out of range"),
        (lambda x: x[:, 3], "3 is out of range"),
        (lambda x: x[[0], [1]], "one axis with an array"),
        (lambda x: K.reshape(x, (x.shape[0], 3)), "K.shape"),
        (lambda x: K.reshape(x, (K.shape(x)[0] / 2, 6)), "integer scalar tensors"),
        (lambda x: K.mean(x == K.zeros((2, 4))), "cannot broadcast"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: K.one_hot(x, -2), "number of classes"),
        (lambda x: K.prod(x), "size of axis 0"),
        (lambda x: bool(x), "no truth value"),
        (lambda x: np.asarray(x), "symbolic"),
        (lambda x: list(x), "cannot iterate"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nnops.NNOpsError, match=message):
        mistake(K.placeholder((None, 3)))


def test_an_index_out_of_range_is_an_error(engine):
    indices = K.placeholder((2, 1), "int64")
    for graph in K.take(A[0], indices, axis=1), K.take_along_axis(A[0, :2], indices):
        with pytest.raises(IndexError, match="5 is out of range for an axis of size 5"):
            K.eval(graph, {indices: [[5], [0]]})


def test_tensors_can_be_keys_and_be_found_in_lists():
    a, b, wide = K.variable([1.0]), K.variable([1.0]), K.placeholder((3, 2))
    assert [wide, 0, b, a].index(a) == 3
    assert a not in [b, wide, "a", None, 1.0]
    assert a != b and {a: 1, b: 2}[b] == 2
    assert K.eval(a == b).tolist() == [True]


def test_an_axis_too_short_is_an_error_on_every_engine(engine):
    x = K.placeholder((1, None, 1))
    graphs = K.max(x, axis=1), K.pool(K.pad(x, ((0, 0), (1, 0), (0, 0))), 2)
    for graph, message in zip(graphs, ["empty axis", "window of 2 does not fit"], strict=True):
        with pytest.raises(nnops.ShapeError, match=message):
            K.eval(graph, {x: np.zeros((1, 0, 1))})


def test_a_reshape_that_cannot_fit_is_an_error(engine):
    x = K.placeholder((None,))
    pinned = K.function(x, K.reshape(x, (3,)) + 1)
    assert pinned([1, 2, 3]).tolist() == [2, 3, 4]
    with pytest.raises(nnops.ShapeError, match="reshape"):
        pinned([1, 2])


def test_norms_have_a_zero_gradient_at_zero(training_engine):
    w = K.variable(np.zeros(3))
    penalty = K.norm(w) + K.norm(w, 3) + K.norm(w, 1) + K.std(w)
    assert K.eval(K.gradients(penalty, w)).tolist() == [0, 0, 0]


def test_a_float16_mean_does_not_overflow():
    assert K.eval(K.mean(K.ones(70000, "float16")), engine=require_engine("exact")) == 1
