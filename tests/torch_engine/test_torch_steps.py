"""Whole steps on the torch engine: training, shared buffers, and PyTorch's own state."""

import numpy as np
import pytest
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops.graph import lower
from nnops.graph.passes.gradients import translate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

from nnops.engines.torch import executable, flags, table  # noqa: E402
from nnops.engines.torch.capture import FrequencyCache  # noqa: E402
from nnops.engines.torch.plan import Plan  # noqa: E402


def model(mode="lstm", **options):
    X = K.placeholder((None, None, 4))
    weights, biases = K.init_rnn(4, 6, 2, mode, b_init=0.1)
    flat = K.params_to_cudnn(weights, biases)
    y = K.cudnn_rnn(X, 6, mode, 2, flat, **options)[0]
    return X, weights + biases, flat, K.mean(K.square(y - 0.5))


def operations(call):
    with torch.profiler.profile(acc_events=True) as profile:
        call()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_training_follows_pytorchs_own_modules(device, mode):
    nnops.configure(floatX="float64")
    X, parameters, flat, loss = model(mode)
    module = getattr(torch.nn, mode.upper())(4, 6, 2, batch_first=True).double()
    ordered = sorted(module.named_parameters(), key=lambda item: item[0].startswith("bias"))
    theirs = [parameter for _, parameter in ordered]
    torch.nn.utils.vector_to_parameters(torch.tensor(K.eval(flat)).double(), theirs)
    optimizer = torch.optim.Adam(theirs, 0.01)
    step = K.function(X, loss, K.optimizers.Adam(0.01, clipnorm=0.1).minimize(loss, parameters))
    for seed in range(8):
        x = randn(3 + seed % 2, 5, 4, seed=seed)
        expected = (module(torch.tensor(x).double())[0] - 0.5).square().mean()
        optimizer.zero_grad()
        expected.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs])
        for parameter in theirs:
            parameter.grad *= min(1, 0.1 / norm.item())
        optimizer.step()
        assert step(x) == pytest.approx(expected.item(), rel=1e-10)
    expected = torch.nn.utils.parameters_to_vector(theirs).detach().numpy()
    np.testing.assert_allclose(K.eval(flat), expected, rtol=0, atol=1e-10)


def test_the_optimizer_runs_once_for_all_variables(device):
    X, parameters, _, loss = model()
    step = K.function(X, loss, K.optimizers.RMSProp(clipvalue=1).minimize(loss))
    assert len(parameters) == 32
    assert operations(lambda: step(randn(2, 3, 4))).count("aten::sqrt") == 1


def test_like_nodes_that_feed_each_other_or_differ_in_shape(device):
    arrays = [randn(*shape, seed=i) for i, shape in enumerate([(2, 3), (4,), (0, 2), (1,), (3, 1)])]

    def cases(m, xs):
        doubled = [x * 2 for x in xs]
        centred = [(x - m.sum(x)) * 2 for x in doubled]
        return [*centred, *(m.where(x > 0, x, -x) * 2 for x in doubled[::-1]), *(x * 2 for x in xs)]

    found = K.eval(cases(K, [K.variable(array) for array in arrays]))
    for value, expected in zip(found, cases(np, arrays), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5, strict=True)


def test_gate_variables_are_the_flat_buffer(device, monkeypatch):
    X, parameters, _, loss = model("gru")
    step = K.function(X, loss, K.optimizers.SGD().minimize(loss))
    seen, gru = [], torch.gru
    monkeypatch.setattr(torch, "gru", lambda *args: (seen.append(args[2][0]), gru(*args))[1])
    step(randn(2, 3, 4))
    K.set_value(parameters[0], np.full((6, 4), 7))
    step(randn(2, 4, 4))
    assert seen[0].data_ptr() == seen[1].data_ptr()
    assert_same_bits(seen[0][:6].detach().cpu(), K.get_value(parameters[0]))


def test_functions_that_want_different_buffers_share_their_variables(device):
    X, parameters, _, loss = model(dropout=0.5)
    x, score = randn(3, 5, 4), K.function(X, loss, training=False)
    before = [score(x) for _ in range(3)]
    step = K.function(X, loss, K.optimizers.SGD(0.5).minimize(loss, parameters), training=True)
    for _ in range(4):
        step(x)
        assert score(x) == pytest.approx(K.eval(loss, {X: x}, engine="exact"), rel=1e-5)
    assert score(x) < 0.9 * before[0]


def test_a_step_never_reads_from_the_device():
    """Tensors on the `meta` device have no values, so any transfer to the host would fail."""
    X, _, _, loss = model(dropout=0.5)
    labels = K.placeholder((None,), "int64")
    image = K.conv(X[..., None], K.variable(randn(1, 2, 1, 3)))
    loss += K.sum(K.take(K.pool(image), labels, axis=3))
    loss += K.sum(K.square(K.gradients(loss, X)))
    loss += K.losses.sparse_softmax_cross_entropy(labels, K.reshape(X, (K.shape(X)[0], -1)))
    program = lower([X, labels], [loss], K.optimizers.Adam().minimize(loss), training=True)
    program = translate(program, executable.supports)
    plan = Plan(program, torch.device("meta"))
    fed = [torch.zeros(3, 2, 4), torch.zeros(3, dtype=torch.int64)]
    values = [torch.tensor(K.get_value(v)).to("meta") for v in program.variables]
    results = plan(fed, [x.to("meta") for x in fed], values)
    assert plan.obstacle is None
    assert [new.shape for new in results.new_values()] == [v.shape for v, _ in program.updates]


def switches():
    cudnn = torch.backends.cudnn
    products = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    chosen = (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32)
    modes = (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist())
    return [product.fp32_precision for product in products], chosen, modes


@pytest.mark.parametrize("tf32", [False, True])
def test_pytorchs_switches_are_left_as_they_were(device, tf32):
    nnops.configure(tf32=tf32, threads=3)
    before = switches()
    X, _, _, loss = model()
    step = K.function(X, loss, K.optimizers.SGD().minimize(loss))
    for _ in range(3):
        step(randn(2, 3, 4))
    with flags._repeatable_cuda(tf32):
        assert (torch.backends.cudnn.rnn.fp32_precision == "tf32") == tf32
    assert switches() == before


def test_the_callers_matmul_precision_does_not_reach_a_step(device, monkeypatch):
    products = torch.backends.cuda.matmul if device == "gpu" else torch.backends.mkldnn.matmul
    seen = set()  # since only some processors would show it in the product

    def matmul(a, b):
        seen.add(products.fp32_precision)
        return a @ b

    monkeypatch.setitem(table.TABLE, "matmul", matmul)
    X, x, w = K.placeholder((None, 256)), randn(64, 256), randn(256, 256, seed=1) / 16
    run = K.function(X, X @ K.variable(w))
    torch.set_float32_matmul_precision("medium")
    try:
        found = [run(x) for _ in range(3)]
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"ieee"}
    np.testing.assert_allclose(found, [x.astype(float) @ w] * 3, rtol=0, atol=2e-5)


@pytest.mark.parametrize("context", ["no_grad", "inference_mode", "autocast"])
def test_the_callers_modes_do_not_reach_a_step(device, context):
    def losses():
        nnops.configure(seed=1)
        X, _, _, loss = model()
        step = K.function(X, loss, K.optimizers.Adam().minimize(loss))
        return step, [step(randn(2, 3, 4)) for _ in range(3)]

    arguments = ["cuda" if device == "gpu" else "cpu"] if context == "autocast" else []
    with getattr(torch, context)(*arguments):
        step, inside = losses()
    plain, outside = losses()
    assert_same_bits([*inside, step(randn(2, 3, 4))], [*outside, plain(randn(2, 3, 4))])


def test_the_cache_is_bounded_and_does_not_thrash():
    cache, made = FrequencyCache(4), []

    def use(key):
        return cache.use(key) or cache.admit(key, lambda: made.append(key) or "entry")

    for key in list(range(10)) * 200:
        use(key)
    assert made == [0, 1, 2, 3]
    assert [use("new") for _ in range(200)][-1] == "entry"
    assert len(cache) == 4
