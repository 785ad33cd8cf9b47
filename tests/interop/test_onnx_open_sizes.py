"""What the node tests leave out, against ONNX Runtime: open sizes, and kinds of RNNs and loops."""

# ruff: noqa: E501 (a node reads best on one line)

import numpy as np
import pytest
from onnx_text import assert_agrees, model_of, refusal
from support import randn, require_engine

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ShapeError
from nnops.interop.onnx.importer import limits

IMAGE = "float[B,4,H,W] x"
IMAGES = randn(2, 4, 7, 8), randn(1, 4, 10, 5, seed=1)
KERNEL = {"w": (6, 4, 3, 2), "b": (6,)}
ON_IMAGES = [
    ("Conv<pads=[1,0,2,1], strides=[2,1]>(x, w, b)", KERNEL),
    ("Conv<pads=[1,0,1,1]>(x, w, b)", KERNEL),
    ('Conv<auto_pad="SAME_LOWER", strides=[2,3]>(x, w)', KERNEL),
    ('Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)', KERNEL),
    ("Conv<group=2, dilations=[2,1], pads=[2,1,2,1]>(x, w)", {"w": (6, 2, 3, 3)}),
    ("ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w)", {"w": (4, 3, 3, 2)}),
    ('ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, w)', {"w": (4, 3, 3, 4)}),
    ("ConvTranspose<group=2, strides=[3,2], dilations=[1,2], pads=[0,1,1,1]>(x, w)", {"w": (4, 3, 2, 3)}),
    ("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", {}),
    ("MaxPool<kernel_shape=[2,3], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x)", {}),
    ("MaxPool<kernel_shape=[2,2], dilations=[2,3], strides=[1,2]>(x)", {}),
    ("AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,0], ceil_mode=1>(x)", {}),
    ("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)", {}),
    ('AveragePool<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_LOWER">(x)', {}),
    ('Pad<mode="reflect">(x, p)', {"p": [0, 0, 2, 1, 0, 0, 3, 0]}),
    ('Pad<mode="edge">(x, p)', {"p": [0, 1, -1, 1, 0, 0, 3, -2]}),
    ("Pad(x, p, v)", {"p": [0, 1, -1, 1, 0, 0, 3, -2], "v": 1.5}),
    ('Resize<mode="linear">(x, , s)', {"s": [1, 1, 1.5, 0.7]}),
    ('Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , s)', {"s": [1, 1, 2.0, 2]}),
    ('Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , s)', {"s": [1, 1, 2.0, 3]}),
    ("Resize<axes=[2,3]>(x, , , n)", {"n": [9, 3]}),
    ("Slice(x, s, e, a, t)", {"s": [-2, -99], "e": [-(2**63) + 1, -99], "a": [2, 3], "t": [-2, -1]}),
    ("Slice(x, s, e, a)", {"s": [1, -3], "e": [2**63 - 1, 6], "a": [2, 3]}),
    ("Reshape(x, s)", {"s": [0, -1, 2]}),
    ("Flatten<axis=2>(x)", {}),
    ("ReduceProd(x, a)", {"a": [2]}),
    ("InstanceNormalization(x, g, b)", {"g": (4,), "b": (4,)}),
    ("Softmax<axis=1>(x)", {}),
    ("ArgMax<axis=2, select_last_index=1>(x) y = Cast<to=1>(r)", {}),
    ("Trilu(x, k)", {"k": -1}),
]  # fmt: skip


@pytest.fixture(autouse=True)
def exact():
    require_engine("exact")


@pytest.mark.parametrize(("node", "stored"), ON_IMAGES)
def test_an_operator_on_images_of_any_size(node, stored):
    # The pool in front leaves a transpose, which has to move past the operator or cancel.
    node = f"{'r' if 'y =' in node else 'y'} = {node.replace('(x', '(p_')}"
    body = f"p_ = MaxPool<kernel_shape=[1,1]>(x) {node}"
    assert_agrees(model_of(IMAGE, body, **stored), *IMAGES)


def test_transposes_between_convolutions_cancel():
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w)
        n = BatchNormalization(a, g, b, m, v)
        r = PRelu(n, slope)
        s = GlobalAveragePool(r)
        e = Mul(r, s)
        j = Concat<axis=1>(e, a)
        p, q = Split<axis=1, num_outputs=2>(j)
        t = Add(p, q)
        u = Resize(t, , scales)
        y = Conv(u, w)
    """
    stored = {"w": (4, 4, 3, 3), "g": (4,), "b": (4,), "m": (4,), "v": [1.0, 2, 3, 4]}
    model = model_of(IMAGE, body, slope=(4, 1, 1), scales=[1, 1, 2.0, 2], **stored)
    nodes = K.function((op := assert_agrees(model, *IMAGES)).inputs, op.outputs).program().nodes
    assert sum(x.primitive == "transpose" and x.shape[0] is None for x in nodes) == 2
    roles = {v.name: v.roles[0].__name__ for v in op.variables}
    assert roles == {
        **{"w": "ConvKernel", "g": "BatchNormScale", "b": "BatchNormShift", "slope": "Weight"},
        **{"m": "BatchNormMean", "v": "BatchNormVariance"},
    }


def test_a_convolution_in_three_dimensions():
    body = "y = Conv<strides=[2,1,2], pads=[1,0,1,1,1,0], group=2>(x, w)"
    model = model_of("float[B,4,D,H,W] x", body, w=(6, 2, 3, 2, 2))
    assert_agrees(model, randn(2, 4, 5, 4, 3))


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_old_opsets(op_type, opset, mode):
    body = f'y = {op_type}<mode="{mode}">(x, s)'
    scales = [1, 1, 2.5, 0.6 if opset == 10 else 2]
    assert_agrees(model_of(IMAGE, body, opset=opset, s=scales), *IMAGES)


def test_sizes_are_followed_through_vectors():
    body = """
        s = Shape(x)
        lead = Slice(s, zero, two)
        shape = Concat<axis=0>(lead, two, rest)
        heads = Reshape(x, shape)
        open = Equal(shape, rest)
        kept = Where(open, one, shape)
        y = Expand(heads, kept)
    """
    model = model_of("float[B,T,8] x", body, zero=[0], one=[1], two=[2], rest=[-1])
    op = assert_agrees(model, randn(3, 5, 8), randn(1, 1, 8))
    assert op.output_shape == (None, None, 2, 4)
    assert op.outputs.sizes[:2] == op.inputs.sizes[:2]


RECURRENT = [
    ("LSTM", 'direction="reverse"', "", [N.CudnnRNN]),
    ("LSTM", 'direction="bidirectional"', "", [N.CudnnRNN]),
    ("LSTM", 'direction="bidirectional"', ",,P", [N.LSTMCell] * 2),
    ("LSTM", 'activations=["HardSigmoid","Elu","Elu"], activation_alpha=[0.3,0.7,0.7], activation_beta=[0.4]', "", [N.LSTMCell]),
    ("LSTM", 'direction="bidirectional", clip=0.4, input_forget=1', ",,P", []),
    ("LSTM", 'activations=["HardSigmoid","LeakyRelu","Softsign"], activation_alpha=[0.3,0.1], activation_beta=[0.4]', "", []),
    ("GRU", "linear_before_reset=1", "", [N.CudnnRNN]),
    ("GRU", 'direction="bidirectional"', "", [N.GRUCell] * 2),
    ("GRU", 'direction="reverse", linear_before_reset=1, activations=["Sigmoid","Relu"]', "", [N.GRUCell]),
    ("GRU", 'direction="reverse", linear_before_reset=1, clip=0.5', "", []),
    ("RNN", 'direction="bidirectional", activations=["Relu","Relu"]', "", [N.CudnnRNN]),
    ("RNN", 'direction="bidirectional", activations=["Relu","Tanh"]', "", [N.SimpleCell] * 2),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "attributes", "peepholes", "ops"), RECURRENT)
def test_recurrent_nodes(op_type, attributes, peepholes, ops, tmp_path):
    ways, gates = 1 + ("bidirectional" in attributes), {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    model = model_of(
        f"float[T,B,3] x, int32[B] n, float[{ways},B,5] h0",
        f"y, h = {op_type}<hidden_size=5, {attributes}>(x, W, R, Bias, n, h0{peepholes})",
        "float[] y, float[] h",
        W=(ways, gates * 5, 3),
        R=(ways, gates * 5, 5),
        Bias=(ways, gates * 10),
        P=(ways, 15),
    )
    N.serialize(interop.import_model(model), tmp_path / "m")
    call = randn(4, 3, 3), np.int32([4, 1, 3]), randn(ways, 3, 5, seed=1)
    op = assert_agrees(model, call, op=N.deserialize(tmp_path / "m"))
    assert [type(getattr(child, "cell", child)) for child in op.children] == ops
    assert sum(np.prod(p.shape) for p in op.parameters) >= ways * gates * 5 * (3 + 5 + 1)


def test_only_the_chosen_branch_runs():
    body = """
        length = Size(x)
        is_long = Greater(length, five)
        y = If(is_long) <
            then_branch = a () => (float[] t) { t = Gather(x, five) },
            else_branch = b () => (float[] e) { e = ReduceSum<keepdims=0>(x) }>
    """
    assert_agrees(model_of("float[N] x", body, five=5), randn(9), randn(2))


SQUEEZE_IF_ONE = """
    s = Shape<start=1>(x)
    is_one = Equal(s, one)
    z = If(is_one) <
        then_branch = a () => (float[] t) { t = Squeeze(x, one) },
        else_branch = b () => (float[] e) { e = Identity(x) }>
"""


def test_the_branch_whose_rank_fits_is_taken_and_checked():
    model = model_of("float[B,N] x", f"{SQUEEZE_IF_ONE} y = Transpose<perm=[1,0]>(z)", one=[1])
    op = interop.import_model(model)
    np.testing.assert_array_equal(op(x := randn(2, 3)), x.T)
    with pytest.raises(ShapeError, match="fit only the else branch"):
        op(randn(2, 1))


def test_a_rank_that_depends_on_a_size_needs_that_size():
    model = model_of("float[B,N] x", f"{SQUEEZE_IF_ONE} y = Relu(z)", one=[1])
    assert "input_shapes=" in refusal(model)
    assert interop.import_model(model, input_shapes={"x": (None, 1)}).output_shape == (None,)


DOUBLING = """
    total = ReduceSum<keepdims=0>(x)
    starts = Less(total, limit)
    y, all = Loop(%s, x) <body = b (int64 i, bool go, float[N] v)
        => (bool more, float[N] w, float[N] z) {
        w = Add(v, v)
        f = Cast<to=1>(i)
        z = Mul(w, f)
        sum = ReduceSum<keepdims=0>(w)
        more = Less(sum, limit)
    }>
"""


@pytest.mark.parametrize("bound", [", starts", "three, starts", "endless, starts", "three, "])
def test_a_loop_that_ends_on_a_condition(bound):
    stored = {"limit": 50.0, "three": 3, "endless": 2**63 - 1}
    model = model_of("float[N] x", DOUBLING % bound, "float[] y, float[] all", **stored)
    assert_agrees(model, np.float32([1, 2]), np.float32([20, 10, 1]))


def test_a_loop_without_a_bound_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOOP_STEPS", 1000)
    op = interop.import_model(model_of("float[N] x", DOUBLING % ", starts", limit=50.0))
    with pytest.raises(ShapeError, match="did not end within 1,000 steps"):
        op(np.zeros(1, np.float32))


def test_a_scan_along_any_axis_and_backwards():
    body = """
        y, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[B,2] h, float[B,2] v) => (float[B,2] n, float[B,2] o) {
                p = MatMul(h, w)
                n = Add(p, v)
                o = Tanh(n)
            }>(h0, x)
    """
    model = model_of("float[B,T,2] x, float[B,2] h0", body, "float[] y, float[] all", w=(2, 2))
    assert_agrees(model, (randn(3, 4, 2), randn(3, 2)))


def test_local_functions_with_attributes_and_defaults():
    functions = """
        <domain: "local", opset_import: ["": 19]>
        Leak <slope: float = 0.5> (a, w) => (b) { p = MatMul(a, w) b = LeakyRelu<alpha: float = @slope>(p) }
        <domain: "local", opset_import: ["": 19, "local": 1]>
        Twice <s> (a, w) => (c) { p = local.Leak<slope: float = @s>(a, w) c = local.Leak(p, w) }
    """
    model = model_of("float[B,3] x", "y = local.Twice<s=0.1>(x, w)", functions=functions, w=(3, 3))
    op = assert_agrees(model, randn(4, 3))
    assert [(p.name, p.roles) for p in op.parameters] == [("w", (K.role.Weight,))]


def test_integers_keep_every_digit():
    body = "q = Div(x, d) r = Mod<fmod=1>(x, d) p = MatMul(x, d)"
    model = model_of("int64[N] x", body, "int64[] q, int64[] r, int64[] p", d=[7, -7, 3, -1])
    q, r, p = interop.import_model(model)(np.array([-(2**57) - 3, 2**58 + 1, -5, 4]))
    assert q.tolist() == [-((2**57 + 3) // 7), -((2**58 + 1) // 7), -1, -4]
    assert r.tolist() == [-((2**57 + 3) % 7), (2**58 + 1) % 7, -2, 0]
    assert p == -7 * (2**57 + 3) - 7 * (2**58 + 1) - 19
