import itertools
import operator

import numpy as np
import pytest
from support import assert_same_bits, randn

from nnops import backend as K
from nnops import nnet as N
from nnops.graph import PRIMITIVES, apply, lower, sizes
from nnops.graph.passes.rows import _lined_up, find_rows
from nnops.graph.primitives.indexing import slice_range
from nnops.graph.registry import Primitive
from nnops.graph.sizes import Size

OPERATIONS = {
    "add": operator.add,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "maximum": max,
    "minimum": min,
}


def value(size, roots):
    if isinstance(size, int):
        return size
    return sum(
        factor
        * np.prod(
            [
                OPERATIONS[s.operation](*(value(n, roots) for n in s.operands))
                if s.operation
                else roots[s]
                for s in monomial
            ],
            dtype=object,
        )
        for monomial, factor in size.terms.items()
    )


def test_equal_sizes_are_known_to_be_equal_and_still_show_as_none():
    x, other = K.placeholder((None, None, 4)), K.placeholder((None, None, 4))
    batch, time, _ = K.shape(x)
    merged = K.reshape(N.Dense(6)(x), (-1, 6))
    assert merged.sizes == (x.sizes[1] * x.sizes[0], 6) and merged.shape == (None, 6)
    assert K.reshape(merged, (batch, -1, 6)).sizes[:2] == x.sizes[:2]
    assert K.concatenate([x, x], 1).sizes == K.tile(x, (1, 2, 1)).sizes
    assert K.pool(x).sizes == K.pool(x + 1).sizes != x.sizes
    assert (
        K.arange(time).sizes
        == x[:, ::-1].sizes[1:2]
        == K.conv(x, np.ones((3, 4, 1)), pad="same").sizes[1:2]
    )
    assert (x + other).sizes == (other * x + x).sizes != x.sizes
    as_in_tensorflow = K.stack([K.cast(n, "int32") for n in K.shape(x)])
    assert K.zeros((as_in_tensorflow[0],)).sizes == x.sizes[:1]


def test_slices_of_unknown_axes_have_pythons_lengths():
    length, ends = Size.unknown(), (None, -7, -2, 0, 3, 9)
    for entry in itertools.product(ends, ends, (None, 2, -1, -3)):
        first, count = slice_range(entry, length)
        assert isinstance(count, Size)
        for n in range(9):
            wanted, roots = range(n)[slice(*entry)], {length.symbol: n}
            assert value(count, roots) == slice_range(entry, n)[1] == len(wanted)
            assert not wanted or value(first, roots) == wanted[0]


def test_random_arithmetic_agrees_with_integers():
    rng, (a, b) = np.random.default_rng(0), (Size.unknown(), Size.unknown())
    steps = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    for _ in range(300):
        roots = {a.symbol: int(rng.integers(9)), b.symbol: int(rng.integers(9))}
        pool = [(a, roots[a.symbol]), (b, roots[b.symbol]), (2, 2), (-3, -3), (6, 6)]
        for _ in range(8):
            step = rng.choice([*steps, sizes.maximum, sizes.minimum])
            (x, m), (y, n) = (pool[i] for i in rng.integers(len(pool), size=2))
            if n:
                pool.append((step(x, y), step(m, n)))
                assert value(pool[-1][0], roots) == pool[-1][1]


def test_repeated_squaring_stays_small():
    size = Size.unknown() + Size.unknown() + 1
    for _ in range(200):
        size = size * size + 1
    assert sum(map(len, size.terms)) <= 32


def analysed(function, *shapes):
    inputs = [K.placeholder(shape) for shape in shapes or [(None, None, 4)]]
    return _lined_up(lower(inputs, [function(*inputs)], training=False), 0)


def rows_of(x):
    return K.shape(x)[0]


def flat(x):
    return K.reshape(x, (-1, 4))


INDEPENDENT = {
    "dense": lambda x: N.Dense(3)(x),
    "flattened and back": lambda x: K.reshape(K.tanh(flat(x)), K.shape(x)),
    "mean over time": lambda x: K.mean(x, 1),
    "rows last": lambda x: K.softmax(x, 1).T,
    "zeros": lambda x: x + K.zeros_like(x),
    "positions in time": lambda x: x + K.cast(K.arange(K.shape(x)[1]), "float32")[:, None],
    "take_along_axis": lambda x: K.take_along_axis(x, K.argmax(x, 1, keepdims=True), 1),
    "reversed": lambda x: K.reverse_sequence(x, K.sum(x[..., 0] > 0, 1)),
    "last step": lambda x: K.take(flat(x), (K.arange(rows_of(x)) + 1) * K.shape(x)[1] - 1, 0),
}
MIXING = {
    "size": lambda x: x / K.cast(rows_of(x), "float32"),
    "arange": lambda x: x + K.cast(K.arange(rows_of(x)), "float32")[:, None, None],
    "reshape": lambda x: K.reshape(K.transpose(x), K.shape(x)),
    "sum": lambda x: x - K.sum(x, 0),
    "index": lambda x: x[::-1],
    "take": lambda x: K.take(x, K.cast(x[:, 0, 0] > 0, "int64"), 0),
    "concatenate": lambda x: K.concatenate([x, x]),
    "matmul": lambda x: x[:, 0] @ (x[:, 0].T @ x[:, 1]),
    "broadcast_to": lambda x: K.sum(K.ones((rows_of(x), rows_of(x))), 1),
    "add": lambda x: x + np.ones((6, 1, 1)),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_recognised(name):
    rows, x = analysed(INDEPENDENT[name]), randn(6, 5, 4)
    assert rows.obstacle is None
    (y,) = rows.program.outputs
    run = K.function(rows.program.inputs, [y, *rows.strays()])
    whole, *strays = run(x)
    assert not any(strays)
    assert_same_bits(np.concatenate([run(x[:4])[0], run(x[4:])[0]], rows.axis[y]), whole)


@pytest.mark.parametrize("primitive", MIXING)
def test_the_primitive_that_mixes_rows_is_found(primitive):
    found = analysed(MIXING[primitive]).obstacle.primitive
    assert found == primitive or (primitive, found) == ("take", "size")


def test_an_index_that_leaves_its_row_is_counted():
    def step(x, at):
        return K.take(flat(x), K.arange(rows_of(x)) * 5 + K.cast(at, "int64"), 0)

    rows = analysed(step, (None, 5, 4), (None,))
    count = K.function(rows.program.inputs, rows.strays())
    assert count(randn(3, 5, 4), [0, 4, 2]) == [0] and count(randn(3, 5, 4), [-1, 5, 2]) == [2]


def test_each_input_gets_the_axis_that_lines_up_with_the_batch():
    x, state = K.placeholder((None, None, 4)), K.placeholder((None, None, 3))
    for time_major in (False, True):
        y = N.GRU(3, time_major=time_major)(x, h0=K.tanh(state))
        assert find_rows(lower([x, state], [y], training=False)).input_axes == [time_major, 1]


def test_a_composite_primitive_treats_rows_as_its_decomposition_does(monkeypatch):
    for axis in (0, 1):
        record = Primitive(
            lambda x: x.spec, decompose=lambda x, axis=axis: x - K.mean(x, axis, True)
        )
        monkeypatch.setitem(PRIMITIVES, "centre", record)
        assert (analysed(lambda x: apply("centre", x)).obstacle is None) == axis
