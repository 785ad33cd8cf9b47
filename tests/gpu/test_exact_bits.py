"""The exact engine gives a CPU's bits on a GPU."""

import importlib
import itertools
import json

import digest_cases
import numpy as np
import pytest
import training_cases
from benchmarks import models
from cases import CASES as OPS
from primitive_cases import CASES
from support import ROOT, assert_same_bits, randn
from test_gradient_rules import SMOOTH, derivatives

import nnops
from nnops import backend as K
from nnops import training
from nnops.graph import apply, geometry, items
from nnops.graph.traversal import leaves

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("exact_gpu")]

FORMS = ["any", "resident", "persistent", "general"]  # of an RNN, from the quickest


def check(compute):
    found = []
    for device in "cpu", "gpu":
        nnops.configure(device=device, seed=1)
        found.append(leaves(compute()))
    for on_cpu, on_gpu in zip(*found, strict=True):
        assert_same_bits(on_gpu, on_cpu)


def check_function(inputs, outputs, *feeds):
    def compute():
        function = K.function(inputs, outputs)
        found = [function(*arrays) for arrays in feeds]
        assert function.implementation["device"] == nnops.settings.current().device
        return found

    check(compute)


def check_with_gradients(build, *arrays):
    """Also at a scale where products underflow to denormals and to zeros of either sign."""
    inputs = [K.placeholder(a.shape, a.dtype) for a in arrays]
    outputs = leaves(build(*inputs))
    loss = sum(K.sum(y * K.constant(randn(*y.shape, seed=9))) for y in outputs)
    outputs += K.gradients(loss, [x for x in inputs if x.dtype.kind == "f"])
    tiny = [a * np.float32(1e-23) if a.dtype.kind == "f" else a for a in arrays]
    check_function(inputs, outputs, arrays, tiny)


def with_special_values(arrays, seed):
    rng = np.random.default_rng(seed)
    return [
        np.where(rng.random(a.shape) < 0.3, rng.choice(digest_cases.SPECIAL, a.shape), a)
        if a.dtype.kind == "f"
        else a
        for a in arrays
    ]


def test_the_pinned_digests():
    assert digest_cases.digests() == json.loads((ROOT / "tests/exact/digests_v1.json").read_text())


def test_the_pinned_digests_of_training():
    pinned = json.loads((ROOT / "tests/exact/training_digests.json").read_text())
    assert training_cases.digests() == pinned


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_primitive(case):
    def compute():
        function = K.function(inputs := case.placeholders(), case.outputs(inputs))
        feeds = [case.arrays, *(with_special_values(case.arrays, seed) for seed in range(3))]
        return [function(*arrays) for arrays in feeds]

    check(compute)


@pytest.mark.parametrize("case", SMOOTH.values(), ids=lambda case: case.name)
def test_first_and_second_derivatives(case):
    feeds = case.arrays, with_special_values(case.arrays, 0)
    check(lambda: [*map(K.function(*derivatives(case, "float32", 2)), *zip(*feeds, strict=True))])


@pytest.mark.parametrize("case", OPS, ids=lambda case: case.name)
def test_an_op(case):
    def compute():
        op = case.build()
        found = [case.run(op, case.input(2), training) for training in (False, True)]
        return found, [K.get_value(variable) for variable in op.variables]

    check(compute)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 5),
        (3, 70001),
        (70001, 3),
        (257, 33, 65),
        (2, 0, 3),
        (40, 9, 1),
        (5, 513, 40),
        (3, 2500, 7),
        (200001, 2),
    ],
)
def test_reductions(shape):
    x, outputs = K.placeholder(shape), []
    whole = K.cast(x * 3, "int32")
    for axis, size in enumerate(shape):
        outputs += [apply("blocked_sum", x, axes=(axis,), keepdims=False)]
        reductions = (K.sum, K.cumsum, *(K.max, K.min, K.argmax) * bool(size))
        outputs += [reduce(y, axis) for reduce in reductions for y in (x, whole)]
    centred = x - K.mean(x, -1, keepdims=True)
    outputs += [K.sum(x), K.softmax(centred / K.sqrt(K.sum(centred * centred, -1, keepdims=True)))]
    check_function([x], outputs, [randn(*shape)], with_special_values([randn(*shape)], 0))


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("start", [0, 1, 4, 16])
def test_chains_and_copies_of_large_arrays(dtype, start):
    """Their threads take four neighbours each, where the strides and the start allow it."""
    arrays = [(randn(*shape) * 9).astype(dtype) for shape in [(7, 301, 80), (301, 1), (64,)]]
    whole, column, row = inputs = [K.placeholder(a.shape, dtype) for a in arrays]
    x = whole[..., start : start + 64]
    outputs = [
        K.where(K.cast(x, "float32") > 0, column, row),
        K.tanh(K.cast(x[:, ::-1], "float32")) * K.cast(row[::-1], "float32"),
        K.equal(x, row),
        K.concatenate([whole[..., :start], x, K.broadcast_to(column, x.shape)], -1),
        K.swapaxes(x, 0, 1),
    ]
    check_function(inputs, outputs, arrays)


@pytest.mark.parametrize("shape", [(3, 1), (5, 64), (7, 65), (3, 300), (1, 70001), (0, 100)])
def test_sorting(shape):
    x = K.placeholder(shape)
    outputs = [
        [K.argsort(y), K.sort(y), *K.top_k(y, min(shape[1], 70))]
        for y in (x, K.cast(x * 3, "int32"))
    ]
    check_function([x], outputs, [randn(*shape)], with_special_values([randn(*shape)], 0))


@pytest.mark.parametrize("tile", range(5))
@pytest.mark.parametrize("sizes", [(1, 1, 1), (131, 517, 67), (260, 1028, 520), (5, 0, 3)])
def test_each_tile_of_a_product(monkeypatch, tile, sizes):
    from nnops.engines.exact.cuda import products
    from nnops.kernels.cuda.device import first_device

    if products.TILES[tile].shared_bytes(True) > first_device().shared_bytes:
        pytest.skip("this card has too little shared memory for the tile")
    monkeypatch.setattr(products, "TILES", [products.TILES[tile]])
    monkeypatch.setattr(products, "_MOST_SCRATCH", tile % 2 << 25)  # or no chains side by side
    arrays = randn(*sizes[:2]), randn(*sizes[1:], seed=1), randn(sizes[2], seed=2)
    check_with_gradients(lambda a, b, bias: K.relu(a @ b + bias), *arrays)


def test_a_long_product_in_several_rounds(monkeypatch):
    from nnops.engines.exact.cuda import products

    monkeypatch.setattr(products, "_MOST_SCRATCH", 5 * 7 * 9)  # room for five of its 14 chains
    arrays = randn(7, 3500), randn(3500, 9, seed=1), randn(9, seed=2)
    check_with_gradients(lambda a, b, bias: K.relu(a @ b + bias), *arrays)


def test_products_in_a_batch_of_many_axes():
    check_with_gradients(K.matmul, randn(2, 1, 3, 1, 2, 9, 300), randn(2, 1, 3, 1, 300, 12))


@pytest.mark.parametrize(("channels", "filters"), [(3, 21), (36, 20)])
@pytest.mark.parametrize(
    ("padding", "strides", "dilation"), [("same", (2, 1), (1, 2)), ("valid", (1, 3), (1, 1))]
)
def test_convolution_and_pooling(channels, filters, padding, strides, dilation):
    def build(x, kernel):
        y = apply("conv", x, kernel, dilation=dilation, padding=padding, strides=strides)
        pooling = {"window": (3, 2), "padding": padding, "strides": (2, 1)}
        apart = {**pooling, "window": (2, 2), "strides": (3, 2)}
        kinds = itertools.product(("max", "avg"), (pooling, apart))
        return [apply("pool", K.relu(y), mode=mode, **attrs) for mode, attrs in kinds]

    check_with_gradients(build, randn(5, 19, 17, channels), randn(3, 3, channels, filters, seed=1))


@pytest.mark.parametrize("window", [(3, 2), (17, 16)])
@pytest.mark.parametrize(
    ("padding", "strides", "dilation"), [("same", (2, 1), (1, 2)), ("valid", (1, 3), (1, 1))]
)
def test_depthwise_convolution(window, padding, strides, dilation):
    def build(x, kernel, bias):
        return K.relu(K.conv(x, kernel, strides, padding, dilation, groups=7) + bias)

    check_with_gradients(build, randn(5, 23, 21, 7), randn(*window, 1, 7, seed=1), randn(7, seed=2))


def test_an_embedding_with_repeated_indices():
    ids = np.random.default_rng(0).integers(0, 50, (37, 41)) ** 2 % 50
    check_with_gradients(lambda x, at: apply("take", x, at, axis=1), randn(3, 50, 45), ids)


@pytest.mark.parametrize("mode", geometry.GATES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "time", "width", "units", "longest"),
    [
        (19, 31, 5, 37, 20),
        (300, 3, 8, 128, 3),
        (3, 4, 259, 261, None),
        (5, 6, 7, 250, None),
        (70, 9, 16, 80, None),
        (2, 3, 4, 5, 0),
        (150, 5, 4, 512, 5),
    ],
)
def test_a_recurrence(monkeypatch, mode, form, batch, time, width, units, longest):
    from nnops.engines.exact.cuda import recurrent

    for quicker in ["_clustered", "_resident", "_persistent"][: FORMS.index(form)]:
        monkeypatch.setattr(recurrent, quicker, lambda *arguments: None)
    count = geometry.rnn_params_size(len(geometry.GATES[mode]), width, units, 2, 2)
    arrays = [randn(batch, time, width), randn(count, seed=1) / np.float32(units**0.5)]
    arrays += [randn(4, batch, units, seed=2 + i) for i in range(1 + (mode == "lstm"))]
    arrays += [] if longest is None else [np.arange(batch) * 7 % (longest + 1)]
    attrs = {"mode": mode, "units": units, "layers": 2, "bidirectional": True}
    check_with_gradients(lambda *inputs: list(items(apply("rnn", *inputs, **attrs))), *arrays)


@pytest.mark.parametrize(
    "net",
    [
        models.Net("mlp", (101, 601), (311,)),
        models.Net("conv", (37, 31, 29, 3), (23, 45)),
        models.Net("transformer", (13, 51, 105), (2, 105, 3, 401)),
        models.Net("transformer", (6, 7, 9), (1, 9, 3, 11)),
        models.Net("lstm", (9, 30, 20), (50,)),
    ],
    ids=lambda net: f"{net.kind}-{net.shape[0]}",
)
def test_training_steps(net):
    def compute():
        step, x, labels = models.adam_function(net, "exact"), net.input(), net.labels()
        losses = [step(x[:rows], next(labels)[:rows]) for rows in (None, None, 5, None)]
        return losses, [K.get_value(variable) for variable in step.program().variables]

    check(compute)


@pytest.mark.parametrize("name", ["ragged_lstm", "batch_norm", "dropout"])
def test_training_steps_in_shards_of_which_some_are_empty(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "tests" / "distributed")
    scenarios = importlib.import_module("step_scenarios")

    def compute():
        found = scenarios.run(getattr(scenarios, name), lambda step: cluster.function(step, 3))
        return found["outputs"], found["values"]

    cluster = training.join_cluster()
    check(compute)


def test_loops_and_branches_that_take_another_path_at_each_call(capfd):
    x, limit = K.placeholder((5,)), K.placeholder(())

    def body(y):
        return K.cond(y[0] > 1, lambda: K.debug_print(y, "grown") * 1.5, lambda: y + K.tanh(y * y))

    y = K.while_loop(lambda y: K.sum(y * y) < limit, body, x, 20)
    feeds = [(np.abs(randn(5, seed=n % 2)), n * n * 9) for n in (3, 0, 8, 3, 8, 1, 10**6, 3)]
    check_function([x, limit], y, *feeds)
    printed = "".join(capfd.readouterr())
    assert "grown" in printed
    assert printed == 2 * printed[: len(printed) // 2]
    check_function([x, limit], K.gradients(y, x), *feeds)


def test_the_ctc_loss():
    labels = np.random.default_rng(0).integers(1, 7, (5, 4))
    lengths = np.array([4, 0, 2, 3, 1]), np.array([13, 5, 9, 13, 1])
    check_with_gradients(K.losses.ctc, labels, randn(5, 13, 7), *lengths)
