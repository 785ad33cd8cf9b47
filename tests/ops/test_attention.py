"""Attention against PyTorch and Keras, and what its masks promise."""

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import nnet as N
from nnops.errors import DTypeError, ShapeError

X, MEMORY = randn(3, 4, 6), randn(3, 5, 7, seed=1)
REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], bool)
FUTURE = ~np.tri(4, dtype=bool)


@pytest.fixture(autouse=True)
def on_exact():
    require_engine("exact")


def with_gradients(function, *arrays, parameters=()):
    inputs = [K.placeholder((None,) * (a.ndim - 1) + a.shape[-1:]) for a in arrays]
    y = function(*inputs)
    return K.function(inputs, [y, *K.gradients(K.sum(K.sin(y)), [*inputs, *parameters])])(*arrays)


def torch_gradients(function, *arrays):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    (y := function(*inputs)).sin().sum().backward()
    return [y.detach(), *(x.grad for x in inputs)]


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5)


def randomized(op, *inputs):
    op(*inputs)
    for seed, parameter in enumerate(op.parameters):
        K.set_value(parameter, randn(*parameter.shape, seed=seed) / 2)
    return op


def test_the_function_is_pytorchs():
    torch = pytest.importorskip("torch")
    qkv = randn(3, 2, 5, 4), randn(3, 2, 5, 4, seed=1), randn(3, 2, 5, 3, seed=2)
    visible = torch.tensor(REAL[:, None, None] & np.tri(5, dtype=bool))
    found = with_gradients(lambda *x: K.attention(*x, REAL[:, None, None], causal=True), *qkv)
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_all_close(found, torch_gradients(lambda *x: attend(*x, visible), *qkv))
    assert not found[0][1, :, :2].any()  # These queries see nothing.


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_what_is_hidden_reaches_no_output_and_no_gradient(engine, fault):
    mask = REAL[:, None] & np.array([True, True, False, True])[:, None]
    clean = [randn(3, steps, 4, seed=i) for i, steps in enumerate((4, 5, 5))]
    q, k, v = (x.copy() for x in clean)
    q[:, 2] = k[~REAL] = v[~REAL] = fault
    inputs = [K.placeholder(x.shape) for x in clean]
    y = K.attention(*inputs, mask)
    run = K.function(inputs, [y, *K.gradients(K.sum(K.sin(y)), inputs)], engine=engine)
    for ours, theirs in zip(run(q, k, v), run(*clean), strict=True):
        assert np.isfinite(ours).all() and np.array_equal(ours, theirs)


def test_a_causal_query_has_the_same_bits_whatever_follows_it():
    q, k, v = (randn(1, 2, 300, 8, seed=i) for i in range(3))
    v[:, :, 290] = np.nan
    whole = K.eval(K.attention(q, k, v, causal=True))
    assert np.isnan(whole[:, :, 290:]).all() and np.isfinite(whole[:, :, :290]).all()
    for start, end in (0, 1), (3, 20), (250, 270):
        part = K.attention(q[:, :, start:end], k[:, :, :end], v[:, :, :end], causal=True)
        assert_same_bits(K.eval(part), whole[:, :, start:end])
    last = K.attention(q[:, :, 19:20], k[:, :, :20], v[:, :, :20])
    assert_same_bits(K.eval(last), whole[:, :, 19:20])


def test_going_back_a_head_at_a_time_changes_no_bit():
    arrays = [*(randn(3, 2, 5, 4, seed=i) for i in range(3)), REAL[:, None, None]]
    found = []
    for heads in (2, None):
        qkv = [K.placeholder((None, heads, None, 4)) for _ in range(3)]
        y = K.attention(*qkv, mask := K.placeholder([None] * 4, "bool"))
        found.append(K.function([*qkv, mask], K.stack(K.gradients(K.sum(y * y), qkv)))(*arrays))
    assert_same_bits(*found)


def test_no_keys_give_zeros():
    for causal in (False, True):
        y = K.eval(K.attention(randn(2, 3, 4), randn(2, 0, 4), randn(2, 0, 5), causal=causal))
        assert_same_bits(y, np.zeros((2, 3, 5), "f4"))


def torch_weights(op, layer, names):
    """Copy `op`'s weights into PyTorch's, and give the pairs."""
    torch = pytest.importorskip("torch")
    theirs = dict(layer.named_parameters())
    for name, ours in names.items():
        value = np.concatenate([K.get_value(op.config[key]).T for key in ours.split()])
        theirs[name].data = torch.tensor(value)
    return [(op.config[ours.split()[0]], theirs[name]) for name, ours in names.items()]


def check_against(op, layer, names, ours, theirs, *arrays):
    pairs = torch_weights(op, layer, names)
    found = with_gradients(ours, *arrays, parameters=[mine for mine, _ in pairs])
    expected = torch_gradients(theirs, *arrays)
    slopes = [its.grad.numpy()[: mine.shape[-1]].T for mine, its in pairs]
    assert_all_close(found, [*expected, *slopes])


HEADS = {
    "in_proj_bias": "b_query b_key b_value",
    "out_proj.weight": "W_output",
    "out_proj.bias": "b_output",
}


def test_multi_head_attention_to_a_memory_is_pytorchs():
    torch = pytest.importorskip("torch")
    op = randomized(N.MultiHeadAttention(2), X, MEMORY)
    layer = torch.nn.MultiheadAttention(6, 2, kdim=7, vdim=7, batch_first=True)
    names = {f"{name[0]}_proj_weight": f"W_{name}" for name in ("query", "key", "value")}
    check_against(
        *(op, layer, names | HEADS),
        lambda x, memory: op(x, memory, memory_mask=REAL),
        lambda x, memory: layer(x, memory, memory, torch.tensor(~REAL))[0],
        *(X, MEMORY),
    )


@pytest.mark.parametrize("norm_first", [True, False])
def test_the_block_is_pytorchs(norm_first):
    torch = pytest.importorskip("torch")
    options = {"activation": "gelu", "norm_first": norm_first}
    op = randomized(N.TransformerBlock(3, 5, causal=True, **options), X)
    layer = torch.nn.TransformerEncoderLayer(6, 3, 5, 0.0, batch_first=True, **options)
    heads = HEADS | {"in_proj_weight": "W_query W_key W_value"}
    names = {f"self_attn.{name}": ours for name, ours in heads.items()}
    for i, part in (1, "hidden"), (2, "final"):
        names |= {f"linear{i}.weight": f"W_{part}", f"linear{i}.bias": f"b_{part}"}
        names |= {f"norm{i}.weight": f"gamma_{i}", f"norm{i}.bias": f"beta_{i}"}
    check_against(op, layer, names, op, lambda x: layer(x, torch.tensor(FUTURE)), X)


@pytest.mark.parametrize("score", ["dot", "additive"])
def test_attention_is_kerass(score):
    tf = pytest.importorskip("tensorflow")
    keras = pytest.importorskip("keras")
    op, memory = N.Attention(score), MEMORY[..., :6]
    layer = keras.layers.Attention() if score == "dot" else keras.layers.AdditiveAttention()
    with tf.GradientTape() as tape:
        tape.watch(inputs := [tf.constant(X), tf.constant(memory)])
        y = layer(inputs, mask=[None, tf.constant(REAL)])
        loss = tf.reduce_sum(tf.sin(y))
    op(X, memory)
    if score == "additive":
        scale = layer.scale.numpy()[:, None]
        K.set_value([op.W_query, op.W_key, op.W_score], [np.eye(6), np.eye(6), scale])
    found = with_gradients(lambda x, m: op(x, m, memory_mask=REAL), X, memory)
    assert_all_close(found, [y, *tape.gradient(loss, inputs)])


@pytest.mark.parametrize("make", [lambda: N.MultiHeadAttention(2), lambda: N.Attention("additive")])
def test_a_memory_brings_its_own_mask_and_a_file_keeps_its_width(make):
    op = randomized(make(), X, MEMORY)
    memory = N.Masking()(K.constant(np.where(REAL[..., None], MEMORY, np.nan)), step_mask=REAL)
    y = op(K.constant(X), memory)
    assert N.mask_of(y) is None
    loaded = N.deserialize(N.serialize(op))
    assert_same_bits(K.eval(y)[:1], loaded(X[:1], MEMORY[:1, :3]))
    assert_same_bits(K.eval(y)[:, 1], loaded(X[:, 1], MEMORY, memory_mask=REAL))
    with pytest.raises(ShapeError, match="expects a memory with 7 features"):
        loaded(X)
    with pytest.raises(ShapeError, match=r"expects a memory_mask of shape \(3, 5\)"):
        loaded(X, MEMORY, memory_mask=REAL[:, :4])


def test_positions_are_the_papers_and_count_real_steps():
    angles = np.arange(5)[:, None] / 10000 ** (np.arange(7) // 2 * 2 / 7)
    waves = np.where(np.arange(7) % 2, np.cos(angles), np.sin(angles))
    np.testing.assert_allclose(N.PositionalEncoding()(MEMORY), MEMORY + waves, atol=1e-6)
    found = N.PositionalEncoding()(np.zeros_like(MEMORY), step_mask=REAL)
    np.testing.assert_allclose(found[REAL], np.tile(waves[:3], (3, 1)), atol=1e-6)


def test_errors_say_what_to_do():
    with pytest.raises(ShapeError, match="max_steps=4, and got a longer sequence"):
        N.PositionalEncoding(4)(MEMORY)
    with pytest.raises(ShapeError, match="cannot share 6 features equally among 4 heads"):
        N.MultiHeadAttention(4)(X)
    with pytest.raises(ShapeError, match="put a Dense before it"):
        N.Attention()(X, MEMORY)
    with pytest.raises(DTypeError, match="expects a boolean mask"):
        K.attention(X, X, X, np.zeros((4, 4), "f4"))
    with pytest.raises(ShapeError, match="expects a mask that broadcasts"):
        K.attention(X, X, X, REAL)
    with pytest.raises(ShapeError, match="expects values of shape"):
        K.attention(X, X, MEMORY)
