"""An imported ONNX model is an ordinary op, and what cannot be imported is refused by name."""

import copy
import shutil

import fuzz_onnx
import numpy as np
import pytest
from onnx_text import assert_agrees, model_of, onnx, refusal
from support import DATA, assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import interop, training
from nnops import nnet as N
from nnops.errors import ArgumentError, IncompatibleWeightsError, ShapeError
from nnops.interop.onnx.importer import limits

MODELS = sorted((DATA / "onnx_models").glob("*.onnx"))
DENSE = "p = MatMul(x, w) y = Add(p, b)"


@pytest.fixture(autouse=True)
def exact():
    require_engine("exact")


def recorded(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        return [arrays[key] for key in sorted(arrays) if key.startswith("in")], arrays["out0"]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_pytorchs_exports_run_save_train_and_export_again(path, tmp_path):
    inputs, expected = recorded(path)
    model = interop.import_model(path)
    np.testing.assert_allclose(y := model(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert_same_bits(training.predict(model, tuple(inputs), batch_size=1), y)

    N.serialize(model, tmp_path / "model.nnops")
    loaded = N.deserialize(tmp_path / "model.nnops")
    assert_same_bits(loaded(*inputs), y)

    interop.export_onnx(loaded, tmp_path / "again.onnx")
    assert_agrees(onnx.load(tmp_path / "again.onnx"), tuple(inputs), op=model)
    np.testing.assert_allclose(interop.import_model(tmp_path / "again.onnx")(*inputs), y, atol=1e-5)

    loss = K.mean(K.square(loaded.outputs - randn(*y.shape)))
    step = K.function(loaded.inputs, loss, K.optimizers.SGD(0.01).minimize(loss), training=True)
    before = K.get_value(loaded.parameters)
    assert step(*inputs) > step(*inputs)
    assert not any(map(np.array_equal, before, K.get_value(loaded.parameters)))


def test_a_causal_model_streams():
    body = """
        t = Transpose<perm=[0,2,1]>(x)
        p = Pad(t, widths)
        a = Conv<dilations=[2]>(p, w)
        b = Conv<pads=[2,2]>(a, w)
        size = Shape<end=1>(b)
        all = Slice(b, zero, size, zero)
        c = Slice(all, zero, end, two)
        s = Transpose<perm=[2,0,1]>(c)
        r = GRU<hidden_size=4, linear_before_reset=1>(s, W, R)
        q = Squeeze(r, one)
        g = GRU<hidden_size=4>(q, W, R)
        z = Squeeze(g, one)
        y = Transpose<perm=[1,0,2]>(z)
    """
    stored = {"w": (4, 4, 3), "W": (1, 12, 4), "R": (1, 12, 4), "widths": [0, 0, 4, 0, 0, 0]}
    stored |= {"zero": [0], "one": [1], "two": [2], "end": [-2]}
    op = assert_agrees(model_of("float[B,T,4] x", body, **stored), x := randn(2, 9, 4))
    stream = N.Stream(op)
    assert_same_bits(
        np.concatenate([stream(x[:, a:b]) for a, b in [(0, 1), (1, 6), (6, 9)]], 1), op(x)
    )


def test_weights_are_parameters_and_settings_are_not():
    body = """
        c = Sub(x, mean)
        s = Mul(c, half)
        t = Transpose(w)
        p = MatMul(s, t)
        m = Add(p, mask)
        q = MatMul(m, v)
        y = Add(q, b)
    """
    stored = {"mean": (3,), "half": 0.5, "w": (2, 3), "mask": [0, -1e4], "v": (2, 1), "b": (1,)}
    op = interop.import_model(model_of("float[B,3] x", body, **stored))
    roles = {p.name: p.roles for p in op.parameters}
    assert roles == {"w": (K.role.Weight,), "v": (K.role.Weight,), "b": (K.role.Bias,)}


def test_weights_are_keyed_by_the_files_names(tmp_path):
    body = "a = MatMul(x, w) b = Add(a, bias) y = RNN<hidden_size=2>(b, W, R)"
    model = model_of("float[T,B,3] x", body, w=(3, 2), bias=(2,), W=(1, 2, 2), R=(1, 2, 2))
    N.serialize(op := interop.import_model(model), tmp_path / "m")
    values = N.state_dict(op)
    assert list(values) == ["w", "bias", "y/layer0_fw_W_h", "y/layer0_fw_R_h"]
    assert_same_bits(values["w"], onnx.numpy_helper.to_array(model.graph.initializer[0]))
    assert (
        values.keys() <= pytest.importorskip("safetensors.numpy").load_file(tmp_path / "m").keys()
    )
    for same in N.deserialize(tmp_path / "m"), copy.deepcopy(op):
        assert N.load_weights(same, values).loaded == list(values)


def test_constants_fix_inputs_and_drop_a_branch():
    body = """y = If(c) <then_branch = a () => (float[] t) { t = ReduceSum(x, axes) },
        else_branch = b () => (float[] e) { e = Det(x) }>"""
    model = model_of("float[] x, bool c, int64[1] axes", body)
    assert "input 'x': its rank is open" in refusal(model)
    message = refusal(model, input_shapes={"x": (None, 3)})
    assert "Det 'e'" in message and "ReduceSum 't': its axes must be known" in message
    op = interop.import_model(
        model, constants={"c": True, "axes": [1]}, input_shapes={"x": (None, 3)}
    )
    np.testing.assert_allclose(op(x := randn(2, 3)), x.sum(1, keepdims=True), atol=1e-6)
    with pytest.raises(ArgumentError, match="names 'z', but the model's inputs are"):
        interop.import_model(model, constants={"z": 1})
    with pytest.raises(ShapeError, match="the constant 'axes' must fit"):
        interop.import_model(model, constants={"axes": [0, 1]})
    with pytest.raises(ArgumentError, match="weights= is not for onnx models"):
        interop.import_model(model, weights="model.h5")


def test_one_error_lists_everything():
    body = """
        a = Det(x)
        b = local.Custom(a)
        c = Relu<gain=2>(b)
        d = Gelu<approximate="cubic">(x)
        e = DequantizeLinear(q, c)
        f = Cast<to=16>(x)
        y = Sum(d, e, f, wide, u)
    """
    stored = {"q": np.int8([1]), "wide": np.uint32([1])}
    message = refusal(model_of("float[2,2] x, uint64[1] u", body, opset=20, **stored))
    for part in [
        *("Det 'a'", "local.Custom 'b'", "attribute 'gain'", "approximate='cubic'", "input 'u'"),
        *("before quantization", "no element type bfloat16", "tensor 'wide'"),
    ]:
        assert part in message


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ("y = Relu(x)", 99, "its opset is 99"),
        ("y = Add(x, x)", 6, "not supported in opset 6"),
        ("y = Relu(z)", 19, "nothing defines 'z'"),
        ("z = Relu(y) y = Relu(z)", 19, "depends on itself"),
        ("y = Relu(x) y = Abs(x)", 19, "defined twice"),
        ("y = Relu(x, x)", 19, "cannot have 2 inputs"),
        ("y = Softmax<axis=1.0>(x)", 19, "'axis' has the wrong type"),
        ("y = Concat(x, x)", 19, "lacks the attribute 'axis'"),
    ],
)
def test_an_invalid_graph_is_refused(body, opset, reason):
    assert reason in refusal(model_of("float[2] x", body, opset=opset))


def test_nodes_may_come_in_any_order():
    op = interop.import_model(model_of("float[2] x", "y = Neg(z) unused = Det(x) z = Relu(x)"))
    assert op(np.float32([-1, 2])).tolist() == [0, -2]


def function(name, body):
    return f'<domain: "local", opset_import: ["": 19, "local": 1]> {name} (a) => (c) {{ {body} }}'


def test_limits_are_checked_before_the_work(monkeypatch):
    huge = model_of("float[1] x", "z = ConstantOfShape(s) y = Add(x, z)", s=[2**20, 2**20])
    assert "1,099,511,627,776 elements come out of 'z'" in refusal(huge)
    assert "elements are declared for 'x'" in refusal(
        model_of("float[99999,99999] x", "y = Abs(x)")
    )
    window = "y = MaxPool<kernel_shape=[99999999], dilations=[2]>(x)"
    assert "taps, past the limit" in refusal(model_of("float[1,1,T] x", window))

    lying = model_of("float[B,3] x", DENSE, w=(3, 2), b=(2,))
    lying.graph.initializer[0].dims[0] = 2**40
    assert "more than the file holds" in refusal(lying)

    recursive = function("F", "c = local.F(a)")
    assert "nest 33 deep" in refusal(model_of("float[1] x", "y = local.F(x)", functions=recursive))
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    doubling = [
        function(f"F{i}", f"b = local.F{i + 1}(a) c = local.F{i + 1}(b)") for i in range(30)
    ]
    bomb = model_of("float[1] x", "y = local.F0(x)", functions=" ".join(doubling))
    assert "expands to at least" in refusal(bomb)


@pytest.fixture
def external(tmp_path):
    """A model's path, with its weights in `weights.bin` beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    model = model_of("float[B,3] x", DENSE, w=(3, 2), b=(2,))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_are_read_also_through_a_hubs_links(external, tmp_path):
    whole = onnx.load(external)
    assert_agrees(whole, randn(2, 3), op=interop.import_model(external))
    (snapshot := tmp_path / "snapshot").mkdir()
    for file, blob in zip(sorted(external.parent.iterdir()), "ab", strict=True):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(blob)))
    assert_agrees(whole, randn(2, 3), op=interop.import_model(snapshot / "model.onnx"))


def test_external_data_stay_in_the_models_folder(external, tmp_path):
    outside = shutil.copy(external.with_name("weights.bin"), tmp_path / "outside.bin")
    external.with_name("link.bin").symlink_to(outside)
    external.with_name("short.bin").write_bytes(b"1234")
    model = onnx.load(external, load_external_data=False)
    assert "pass the file's path" in refusal(model)
    for location, reason in [
        *(
            (place, "outside the model's folder")
            for place in ("../outside.bin", outside, "link.bin")
        ),
        ("absent.bin", "is missing"),
        ("short.bin", "cut short"),
    ]:
        model.graph.initializer[0].external_data[0].value = str(location)
        external.write_bytes(model.SerializeToString())
        assert reason in refusal(external)


def test_what_is_no_model_is_named(tmp_path):
    np.save(tmp_path / "weights.npy", randn(3))
    assert "weights without a description" in refusal(tmp_path / "weights.npy")
    (tmp_path / "cut.onnx").write_bytes(MODELS[0].read_bytes()[:1000])
    assert "damaged" in refusal(tmp_path / "cut.onnx")


def test_import_rnn_points_to_import_model():
    with pytest.raises(IncompatibleWeightsError, match="use interop.import_model"):
        interop.import_rnn(DATA / "onnx_models" / "script_loop.onnx")


def test_mutants_are_imported_or_refused():
    assert fuzz_onnx.fuzz(seed=0, count=60).findings == []
