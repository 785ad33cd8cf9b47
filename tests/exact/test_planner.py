"""Plans against simpler evaluations, and the cost of making them."""

import sys

import numpy as np
import pytest
from fuzz_planner import check
from support import require_engine, run_python

import nnops
from nnops import backend as K
from nnops.graph import apply
from nnops.graph.primitives.loops import Loop


@pytest.fixture(autouse=True)
def on_exact():
    require_engine("exact")


@pytest.mark.filterwarnings("ignore")
def test_random_graphs_give_what_their_nodes_give_alone():
    outcomes = [outcome for seed in range(40) for outcome in check(seed)]
    assert outcomes.count("same") > 80 and outcomes.count("refused") > 5


@pytest.mark.parametrize("columns", [0, 1, 3])
def test_a_long_chain_may_follow_a_row_sum(columns):
    x = K.placeholder((None, None))
    y = K.sum(x * 2, 1, keepdims=True)
    for _ in range(60):
        y = y + 1
    assert K.function(x, y)(np.ones((4, columns))).tolist() == [[2 * columns + 60]] * 4


def test_a_cached_value_is_not_computed_from_a_view_that_does_not_fit():
    x, v = K.placeholder((None,)), K.variable(np.ones(6))
    row = K.reshape(v, [K.shape(x)[0], 10**8])[0]
    with pytest.raises(nnops.ShapeError, match="reshape"):
        K.function(x, x[0] + K.sum(K.exp(row)))([1])


def test_a_bias_waits_for_the_size_that_places_it():
    x, n = K.placeholder((1, 1)), K.placeholder((), "int64")
    product = x @ K.zeros((1, 2))
    table = K.reshape(K.variable(np.arange(6.0)), [K.sum(n[None] + 1) - 1, 2])
    function = K.function([x, n], product + table[-1])
    assert function([[1]], 3).tolist() == [[4, 5]]
    with pytest.raises(nnops.ShapeError, match="reshape"):
        function([[1]], 10**12)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: K.sum(K.broadcast_to(x, (1, 2**61)), 1),
        lambda x: K.broadcast_to(x, (1, 1, 2**60)) @ K.broadcast_to(x, (1, 2**60, 1)),
    ],
)
def test_a_view_too_large_for_any_memory_is_refused(build):
    x = K.placeholder((1,))
    with pytest.raises((nnops.ShapeError, MemoryError)):
        K.function(x, build(x))([1])


def test_a_window_that_does_not_fit_gives_no_negative_size():
    image, other = (K.placeholder((1, None, None, 1), "float64") for _ in range(2))
    attrs = {"window": (5, 5), "strides": (1, 1), "padding": "valid", "mode": "max"}
    size = K.shape(apply("pool", image, **attrs) + other)[1]
    function = K.function([image, other], K.sum(K.broadcast_to(K.variable(1.0), [size, size]) * 2))
    with pytest.raises(nnops.ShapeError, match="does not fit"):
        function(*np.ones((2, 1, 1, 1, 1)))


def test_a_thread_with_a_small_stack_can_run_a_plan():
    script = """
        import threading
        from nnops import backend as K

        x = K.placeholder((None, 2))
        function = K.function(x, K.sum(K.relu(x @ K.ones((2, 2)) - 1) * 2, 0), engine="exact")
        function([[0, 0]])
        threading.stack_size(128 << 10)
        threading.Thread(target=lambda: print(*function([[1, 2]]))).start()
    """
    assert run_python(script).split() == ["4.0", "4.0"]


def test_a_vector_of_sizes_may_be_reshaped_by_a_size():
    sizes = apply("reshape", K.constant([1, 2], "int64"), K.constant(2, "int64"), shape=(None,))
    assert K.eval(sizes).tolist() == [1, 2]


def test_only_the_size_of_a_resizable_variable_may_be_used():
    v = K.Variable(np.ones(3, "f4"), K.placeholder((None,)).spec)
    function = K.function([], K.shape(v)[0])
    assert function() == 3
    K.set_value(v, np.ones(5))
    assert function() == 5


def test_negative_sizes_from_data_are_refused_even_if_their_product_fits():
    x, sizes = K.placeholder((6,)), K.placeholder((2,), "int64")
    function = K.function([x, sizes], K.sum(K.reshape(x, [sizes[0], sizes[1]])[:, ::-1]))
    assert function(np.ones(6), [-1, 3]) == 6
    with pytest.raises(nnops.ShapeError):
        function(np.ones(6), [-2, -3])


def chain(x, y):
    return K.tanh(y) + x


def layer(x, y):
    return K.relu(y @ K.variable(np.eye(2)) + K.variable(np.ones(2)))


def shrinking(x, y):
    return K.exp(y[1:])


def size_from_data(x, y):
    return K.reshape(y, [K.argmax(y[:, 0], 0) + 1, 2]) + x


def loop_that_captures(x, y):
    loop = Loop()
    return loop.close([loop.carry(x) * y + loop.step(x)], [])[0][0]


def planning_work(step, count, trains):
    """Counted in calls of functions, which no load on the machine can change."""
    x = y = K.placeholder((None, 2))
    for _ in range(count):
        y = step(x, y)
    weights = K.Function(x, y).program().variables
    gradients = K.gradients(y, [x, *weights]) if trains else [y]
    updates = [(w, w - dw) for w, dw in zip(weights, gradients[1:], strict=False)]
    function, calls = K.function(x, gradients[0], updates), iter(range(10**9))
    sys.setprofile(lambda *_: next(calls))
    try:
        assert function.engine == "exact"
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    ("step", "trains"),
    [
        (chain, False),
        (layer, False),
        (layer, True),
        (shrinking, False),
        (size_from_data, False),
        (loop_that_captures, False),
    ],
)
def test_planning_is_linear_in_the_graphs_size(step, trains):
    small, large = (planning_work(step, count, trains) for count in (8, 32))
    assert large < 1.3 * 4 * small


def test_the_far_corners_of_shapes():
    x, empty = K.placeholder((None,)), K.zeros((1, 0, 3, 1))
    assert K.eval(x[5 :: 2**40][:: 2**40] + 1, {x: [1, 2]}).shape == (0,)
    assert K.eval(K.random_normal((1,) * 32, seed=1)).item() == K.eval(K.random_normal((), seed=1))
    kernel = K.variable(np.ones((2, 2, 1, 1)))
    assert not K.eval(K.gradients(K.conv_transpose(empty, kernel), kernel), engine="exact").any()
