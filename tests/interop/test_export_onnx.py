"""`export_onnx`, judged by ONNX Runtime."""

import itertools

import numpy as np
import pytest
from foreign import X, assert_close, imported, noise, run_onnx
from support import cudnn_cases

import nnops
from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.graph import apply

onnx = pytest.importorskip("onnx")
FLOATS = np.float32([[-2.5, -1, -1e-8, 0], [1e-8, 0.5, 1.5, 30]])
LONGER = noise(2, 7, 4)


def exported(op, **options):
    model = interop.export_onnx(op, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def check(function, *inputs, rtol=1e-5, atol=1e-6):
    """Export a function of one tensor, and compare every output on each input."""
    op = N.Lambda(function)
    op(inputs[0])
    model = exported(op)
    for x in inputs:
        expected = op(x)
        expected = expected if isinstance(expected, list) else [expected]
        for found, wanted in zip(run_onnx(model, x=x).values(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=rtol, atol=atol, strict=True)


def test_float_functions():
    names = "exp log sqrt tanh sigmoid erf sin cos floor round negative abs sign relu stop_gradient"
    check(lambda x: [getattr(K, name)(x) for name in names.split()], FLOATS)
    check(lambda x: [K.softmax(x), K.log_softmax(x, 0), x / 3, abs(x) ** x, x @ x.T], FLOATS)
    check(
        lambda x: [K.expm1(x), K.log1p(x)], FLOATS, np.float32([[np.inf, 1e-4, -1e-3, -9]]), atol=0
    )


@pytest.mark.parametrize("dtype", ["float32", "int64", "int32", "int16", "int8", "uint8"])
def test_arithmetic_in_each_dtype(dtype):
    def functions(x):
        y, axes = x[::-1], {"axes": (1,), "keepdims": False}
        binary = "add subtract multiply floor_divide mod maximum minimum less less_equal equal"
        return [
            *(apply(name, x, y) for name in binary.split()),
            *(apply(name, x) for name in ("negative", "abs", "sign", "relu")),
            *(apply(name, x, **axes) for name in ("sum", "max", "min")),
            *(apply(name, x, axis=1) for name in ("argmax", "cumsum")),
            K.where((x < y) | ~(x < 3) & (y < 9), x, y),
            K.where(x < y, x < 3, y < 3),
            K.pad(x, [(1, 0), (0, 2)]),
            K.broadcast_to(x, (2, *K.shape(x))),
        ]

    check(functions, np.array([[7, -7, 7, -7, 6], [2, 2, -2, -2, -3]]).astype(dtype))


def test_shapes_and_indexing_with_unknown_sizes():
    bounds = (None, -9, -2, 0, 3, 9)
    slices = [slice(*parts) for parts in itertools.product(bounds, bounds, (1, 2, -1, -3))]
    check(lambda x: [x[:, part] for part in slices], X, LONGER)
    check(
        lambda x: [
            x[-1, None, :, 2, None],
            K.reshape(x, (K.shape(x)[0], -1)),
            K.concatenate([x, x], 1),
            K.take(x, K.argmax(x, 2), axis=2),
            K.mean(x, axis=(0, 1), keepdims=True),
            K.one_hot(K.arange(K.shape(x)[1]), 4),
        ],
        X,
        LONGER,
    )


@pytest.mark.parametrize("known", [True, False], ids=["static", "dynamic"])
def test_windows(known):
    x = K.placeholder((None, 7, 8, 2) if known else (None, None, None, 2))
    kernel, outputs = K.constant(noise(3, 2, 2, 2)), []
    for padding, strides in itertools.product(("valid", "same"), ((1, 1), (2, 3), (4, 2))):
        common = {"padding": padding, "strides": strides}
        outputs += [apply("pool", x, window=(3, 2), mode=m, **common) for m in ("max", "avg")]
        for dilation in ((1, 1), (2, 3)):
            y = apply("conv", x, kernel, dilation=dilation, **common)
            sizes = [(None, None), (7, 8)] if known else [(None, None)]
            outputs += [y]
            outputs += [
                apply("conv_transpose", y, kernel, dilation=dilation, size=size, **common)
                for size in sizes
            ]
    op = N.Model(x, outputs)
    model = exported(op)
    for images in [noise(2, 7, 8, 2)] + ([] if known else [noise(1, 10, 9, 2)]):
        for found, wanted in zip(run_onnx(model, x=images).values(), op(images), strict=True):
            assert_close(found, wanted)


@pytest.mark.parametrize("name", [name for name in cudnn_cases() if name.endswith("ragged")])
def test_native_nodes_give_what_cudnn_gave(name):
    case, (mode, layers, kind, _) = cudnn_cases()[name], name.split("-")
    rnn = N.CudnnRNN(
        case["h0"].shape[2], rnn_mode=mode, num_layers=int(layers), is_bidirectional=kind == "bi"
    )
    rnn(case["x"])
    model = exported(interop.load_rnn_weights(rnn, case["params"]), lengths=True, states=True)
    kinds = [node.op_type for node in model.graph.node]
    assert kinds.count(mode.partition("_")[0].upper()) == int(layers)
    feeds = {key: case[key] for key in ("x", "h0", "c0") if key in case}
    outputs = run_onnx(model, lengths=case["lengths"].astype(np.int32), **feeds)
    assert list(outputs) == list("yhc" if mode == "lstm" else "yh")
    for key, value in outputs.items():
        np.testing.assert_allclose(value, case[key], atol=3e-5)


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_relu"])
@pytest.mark.parametrize("lengths", [[5, 0, 2], [0, 0, 0]])
def test_padding_is_ignored_and_an_empty_row_keeps_its_state(mode, lengths):
    options = {"num_layers": 2, "is_bidirectional": True, "return_states": True, "h0_init": 0.3}
    rnn = N.CudnnRNN(4, b_init=0.1, rnn_mode=mode, skip_input=True, go_backwards=True, **options)
    x = np.where(np.arange(5)[:, None] < np.reshape(lengths, (3, 1, 1)), X, np.nan)
    expected = rnn(x, lengths=lengths)
    found = run_onnx(exported(rnn, lengths=True), x=x, lengths=np.int32(lengths))
    for value, wanted in zip(found.values(), expected, strict=True):
        assert_close(value, wanted)


def test_an_exported_rnn_imports_again():
    rnn = N.LSTM(3, b_init=0.1, num_layers=3, is_bidirectional=True, h0_init=noise(6, 1, 3))
    expected = rnn(X)
    for options in ({}, {"lengths": True}):
        np.testing.assert_array_equal(imported(exported(rnn, **options))(X), expected)


def test_a_stateful_rnn_passes_its_state_through_optional_inputs():
    rnn = N.LSTM(3, stateful=True, h0_init=0.5)
    rnn(K.placeholder(X.shape))
    model = exported(rnn)
    first = run_onnx(model, x=X)
    assert_close(first["y"], rnn(X))
    carried = {"h0": first["h"], "c0": first["c"], "carried_rows": first["carried_rows_next"]}
    resumed, expected = exported(rnn), rnn(X)
    assert_close(run_onnx(model, x=X, **carried)["y"], expected)
    assert_close(run_onnx(resumed, x=X)["y"], expected)
    assert [port.name for port in exported(rnn, states=True).graph.input] == ["x", "h0", "c0"]


def test_states_stream_a_whole_model():
    model = N.Sequence([N.Dense(3), N.GRU(3), K.relu, N.LSTM(2, dropout=0.5, num_layers=2)])
    expected, stream = model(X), exported(model, states=True)
    state = {"h0": np.zeros((1, 3, 3), "f"), "h0_1": np.zeros((2, 3, 2), "f")}
    state["c0"] = state["h0_1"]
    for step in range(5):
        out = run_onnx(stream, x=X[:, step : step + 1], **state)
        state = {"h0": out["h"], "h0_1": out["h_1"], "c0": out["c"]}
        assert_close(out["y"][:, 0], expected[:, step])


def test_weights_that_depend_on_an_input():
    x, flat = K.placeholder((None, None, 4)), K.placeholder((K.cudnn_params_size(4, 3, 2, "gru"),))
    model = N.Model({"steps": x, "flat": flat}, {"out": K.cudnn_rnn(x, 3, "gru", 2, flat)[0]})
    feeds = {"steps": X, "flat": noise(*flat.shape)}
    assert_close(run_onnx(exported(model), **feeds)["out"], model(feeds)["out"])


class Gate(N.NNOps):
    def _initialize(self):
        self.config.create_params(noise(4), (4,), "gain")

    def _apply(self, X, bias):
        return K.dropout(K.sigmoid(X * self.gain + bias))


def test_a_users_op_exports_with_or_without_its_class():
    op = Gate()
    op(X, X)
    for source in (op, N.deserialize(N.serialize(op))):
        assert_close(run_onnx(exported(source), x=LONGER, x_1=LONGER)["y"], op(LONGER, LONGER))


def test_axes_stay_fixed_where_the_code_depends_on_their_size():
    def axes(op, **options):
        op(X)
        shape = exported(op, **options).graph.input[0].type.tensor_type.shape
        return [axis.dim_param or axis.dim_value for axis in shape.dim]

    assert axes(N.GRU(2)) == ["batch", "time", 4]
    assert axes(N.GRU(2, time_major=True)) == ["time", "batch", 4]
    assert axes(N.GRU(2), input_shape=(1, None, 4)) == [1, "time", 4]
    assert axes(N.Lambda(lambda x: x / x.shape[1])) == ["batch", 5, 4]
    assert axes(N.Lambda(lambda x: x / (x.shape[1] or 1))) == ["batch", 5, 4]
    assert axes(N.Sequence([N.Flatten(), N.Dense(2)])) == ["batch", 5, 4]
    x = K.placeholder((None, 5, 4))
    assert axes(N.Sequence([N.Model(x, K.mean(x, axis=1))])) == ["batch", 5, 4]


def test_noise_at_inference_has_the_right_distribution():
    op = N.Lambda(lambda x: [K.random_normal(K.shape(x)), K.random_uniform(K.shape(x))])
    op(X)
    normal, uniform = run_onnx(exported(op), x=np.zeros((100, 100, 4), "f")).values()
    assert np.allclose([normal.mean(), normal.std(), uniform.mean()], [0, 1, 0.5], atol=0.04)


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("nnops.interop.onnx.export.model._MAX_INLINE_BYTES", 10_000)
    model = N.Sequence([N.LSTM(40), N.Dense(30)])
    expected = model(X)
    interop.export_onnx(model, tmp_path / "model.onnx")
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"} and sizes["model.onnx"] < 5000
    assert_close(run_onnx(tmp_path / "model.onnx", x=X)["y"], expected)
    with pytest.raises(nnops.ArgumentError, match="needs a path"):
        interop.export_onnx(model)


def test_a_refused_export_leaves_the_old_file(tmp_path):
    tf = pytest.importorskip("tensorflow")
    (path := tmp_path / "model.onnx").write_text("old")
    op = N.Lambda(lambda x: tf.math.lgamma(x))
    with pytest.raises(nnops.ArgumentError, match="call it once"):
        interop.export_onnx(op, path)
    op(K.placeholder((None, 4)))
    with pytest.raises(nnops.EngineError, match="(?i)lgamma"):
        interop.export_onnx(op, path)
    with pytest.raises(nnops.ArgumentError, match="lengths"):
        interop.export_onnx(op, path, lengths=True)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("time_major", [False, True])
def test_only_the_batch_axis_of_a_state_is_called_batch(time_major):
    x, state = K.placeholder((None, None, 4)), K.placeholder((None, None, 3))
    y = N.GRU(3, num_layers=2, time_major=time_major)(x, h0=state)
    model = interop.export_onnx(N.Model({"x": x, "memory": state}, y))
    sequence, memory = (
        [a.dim_param for a in port.type.tensor_type.shape.dim] for port in model.graph.input
    )
    assert sequence[:2] == (["time", "batch"] if time_major else ["batch", "time"])
    assert memory[:2] == ["memory_axis0", "batch"]
