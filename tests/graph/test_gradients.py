"""The gradient pass: its conventions, the work that it saves, and TensorFlow's own functions."""

from collections import Counter

import numpy as np
import pytest
from support import randn, require_engine, run_python

from nnops import backend as K
from nnops import nnet as N
from nnops.errors import NoGradientError, OutOfRangeError
from nnops.graph import apply, lower
from nnops.graph.passes.gradients import translate


def translated(inputs, outputs, lacks=()):
    program = lower(inputs, outputs, training=False)
    return translate(program, lambda node: node.primitive not in lacks)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_engines_agree_where_there_is_no_derivative(engine, dtype):
    a, b = K.variable([0, 0, -2, 1], dtype), K.variable([0, 2, 2, 1], dtype)
    image = K.variable(np.array([[1, 3, 3], [3, 3, 0]])[None, :, :, None], dtype)
    pooled = apply("pool", image, window=(2, 2), strides=(1, 1), padding="same", mode="max")
    cases = [
        (K.maximum(a, b), [a, b], [[1, 0, 0, 1], [0, 1, 1, 0]]),
        (K.minimum(a, b), [a, b], [[1, 1, 1, 1], [0, 0, 0, 0]]),
        (K.max(b), [b], [[0, 0.5, 0.5, 0]]),
        (K.relu(a), [a], [[0, 0, 0, 1]]),
        (abs(a), [a], [[0, 0, -1, 1]]),
        (a**b, [a, b], [[0, 0, -4, 1], [0, 0, 0, 0]]),
        (a**0.0 + K.floor(a) + K.sign(a) + a // 3 + K.stop_gradient(a), [a], [[0, 0, 0, 0]]),
        (pooled[0, :, :, 0], [image], [[[[[0], [2], [1]], [[1], [1], [1]]]]]),
    ]
    found = K.eval([K.gradients(y, wrt) for y, wrt, _ in cases])
    assert [[g.tolist() for g in pair] for pair in found] == [wanted for *_, wanted in cases]


def test_broadcasting_is_undone_as_the_sizes_turn_out(engine):
    a, b = K.placeholder((None, 3)), K.placeholder((None, None))
    run = K.function([a, b], K.gradients(a * b, [a, b]))
    for first, second in (4, (4, 3)), (1, (4, 3)), (4, (1, 1)), (0, (1, 3)), (1, (0, 1)):
        x, y = randn(first, 3), randn(*second, seed=1)
        for found, own, other in zip(run(x, y), (x, y), (y, x), strict=True):
            spread = other + np.zeros_like(own)
            axes = tuple(axis for axis in (0, 1) if own.shape[axis] == 1)
            np.testing.assert_allclose(found, spread.sum(axes, keepdims=True), 1e-5, strict=True)


def test_an_empty_batch_has_zero_gradients(engine):
    x = K.placeholder((None, 6, 6, 2))
    net = N.Sequence([N.Conv(3, 2, dilation=2), N.Pool(), N.Conv(2, 1), N.Pool(mode="avg")])
    found = K.eval(K.gradients(net(x), [x, *net.parameters]), {x: np.zeros((0, 6, 6, 2))})
    assert [g.shape for g in found] == [(0, 6, 6, 2), *(p.shape for p in net.parameters)]
    assert not any(g.any() for g in found)


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_gradient_alone_still_refuses_a_bad_index(engine, bad):
    table, indices = K.variable(randn(3, 2)), K.placeholder((None,), "int32")
    slope = K.gradients(apply("take", table, indices, axis=0), table)
    with pytest.raises(OutOfRangeError, match=f"{bad} is out of range for an axis of size 3"):
        K.eval(slope, {indices: [0, bad]})


def test_contributions_are_added_from_the_last_use_to_the_first():
    require_engine("exact")
    x = K.variable(1.0)
    assert K.eval(K.gradients(x * 1.0 + x * 1e8 + x * -1e8, x)) == 1
    assert K.eval(K.gradients(x * 1e8 + x * -1e8 + x * 1.0, x)) == 0


def test_no_needless_work():
    x, first, second = K.placeholder((None, None, 4)), N.Dense(6), N.Dense(2)
    q, k, v = K.split(first(x), 3, axis=2)
    loss = K.mean(K.square(second(q * k + v)))
    program = translated([x], K.gradients(loss, first.parameters + second.parameters))
    counts = Counter(node.primitive for node in program.nodes)
    # Two forwards, one for each kernel, and none for `x`. Only the biases need sums.
    assert (counts["matmul"], counts["blocked_sum"], counts["concatenate"]) == (5, 2, 1)
    assert not counts["index_gradient"] and not counts["broadcast_to"]


def test_a_recurrence_as_a_loop_runs_once_each_way_with_its_weights_outside():
    x, rnn = K.placeholder((None, None, 4)), N.LSTM(3)
    y = rnn(x)
    outputs = [y, *K.gradients(y, rnn.parameters)]
    (fused,) = translated([x], outputs).find("rnn_gradient")
    assert not fused.attrs["needs_dx"]
    bodies = [scan.attrs["body"] for scan in translated([x], outputs, ["rnn"]).find("scan")]
    assert [len(body.find("matmul")) for body in bodies] == [1, 1]
    assert not any(body.find("blocked_sum") for body in bodies)


def test_an_rnns_gradient_needs_no_forward_node(engine):
    x = K.variable(randn(2, 3, 4))
    y = K.cudnn_rnn(x, 5, "gru")[0]
    slope = K.gradients(y, x)
    (node,) = translated([], [slope]).find("rnn_gradient")
    alone = apply("rnn_gradient", K.constant(0.0), *node.inputs[1:], **node.attrs)
    np.testing.assert_array_equal(*K.eval([apply("item", alone, position=0), slope]))


def test_training_on_exact_imports_no_framework():
    require_engine("exact")
    script = """
        import sys
        import numpy as np
        from nnops import backend as K, nnet as N

        x = K.placeholder((None, 5, 3))
        loss = K.mean(K.square(N.Sequence([N.Conv(4, 2), N.LSTM(3), N.Dense(1)])(x) - 1))
        step = K.function(x, loss, K.optimizers.Adam(0.05).minimize(loss), engine="exact")
        losses = [step(np.ones((2, 5, 3))) for _ in range(40)]
        print(losses[-1] < losses[0] / 10, {"tensorflow", "torch"} & sys.modules.keys())
    """
    assert run_python(script).split() == ["True", "set()"]


def test_tensorflows_functions_differentiate_twice():
    tf = pytest.importorskip("tensorflow")
    x, values = K.placeholder((None,), "float64"), np.array([0.3, 1.5, -2.0])
    # The second operand is computed from the first.
    first = K.gradients(tf.math.atan2(x, x * x) + tf.math.sinh(x), x)
    found = K.eval([first, K.gradients(first, x)], {x: values})
    wanted = (
        np.cosh(values) - 1 / (1 + values**2),
        np.sinh(values) + 2 * values / (1 + values**2) ** 2,
    )
    np.testing.assert_allclose(found, wanted, 1e-12)


def test_a_random_function_and_its_gradient_share_one_draw():
    tf = pytest.importorskip("tensorflow")
    x = K.variable(np.ones(200))
    y = tf.nn.experimental.general_dropout(x, 0.5, tf.random.uniform)
    value, slope = K.eval([y, K.gradients(y, x)])
    assert y.inputs[0].primitive == "opaque" and set(value) == {0, 2}
    np.testing.assert_array_equal(slope, value)


def test_a_missing_gradient_names_the_function_and_the_op():
    tf = pytest.importorskip("tensorflow")
    x = K.variable(randn(1, 2, 2, 3))
    y = N.Lambda(lambda x: tf.image.adjust_hue(x, 0.1), name="tint")(x)
    with pytest.raises(NoGradientError, match=r"tint \(Lambda\): tf.*adjust_hue has no grad"):
        K.eval(K.gradients(y, x))
    assert not K.eval(K.gradients(K.stop_gradient(y), x)).any()
