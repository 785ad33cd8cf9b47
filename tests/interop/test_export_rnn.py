"""`export_rnn`, judged by the real frameworks, and `load_rnn_weights` and `compare`."""

import pickle

import numpy as np
import pytest
from foreign import CASES, X, assert_close, fixture_path, imported, noise, randomized, run_onnx

import nnops
from nnops import IncompatibleWeightsError, interop
from nnops import backend as K
from nnops import nnet as N

KINDS = [("lstm", 2, True), ("gru", 2, False), ("gru", 1, True), ("rnn_relu", 1, False)]


def built(op, x=X):
    op(x)
    K.set_value(op.parameters, [noise(*p.shape, seed=i) for i, p in enumerate(op.parameters)])
    op.reset_states()
    return op


def rnn_of(mode, layers, bidirectional, units=3, **options):
    sizes = {"num_layers": layers, "is_bidirectional": bidirectional}
    return built(N.CudnnRNN(units, rnn_mode=mode, **sizes, **options))


def values(op):
    return [K.get_value(variable).tobytes() for variable in op.variables]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_pytorch_loads_and_runs_the_export(kind, tmp_path):
    torch = pytest.importorskip("torch")
    rnn = rnn_of(*kind, units=4, skip_input=kind[0] == "gru")
    make = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(kind[0], torch.nn.RNN)
    options = {"nonlinearity": "relu"} if make is torch.nn.RNN else {}
    read_safetensors = pytest.importorskip("safetensors.torch").load_file
    for name, load in (("rnn.pt", torch.load), ("rnn.safetensors", read_safetensors)):
        module = make(4, 4, kind[1], bidirectional=kind[2], **options)
        assert not interop.compare(rnn, module, X)
        interop.export_rnn(rnn, "torch", tmp_path / name)
        module.load_state_dict(load(tmp_path / name))
        assert interop.compare(rnn, module, X) and module.training
    module.reset_parameters()
    module.load_state_dict(state := interop.export_rnn(rnn, "torch"))
    assert interop.compare(rnn, module, X)
    for convert in (torch.from_numpy, torch.as_tensor, torch.tensor):
        assert torch.equal(convert(state["weight_hh_l0"]), module.weight_hh_l0)
    assert b"nnops" not in pickle.dumps(state)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_keras_loads_and_runs_the_export(kind, tmp_path):
    keras = pytest.importorskip("keras")
    rnn = rnn_of(*kind)
    for name in ("rnn.keras", "rnn.h5", "rnn.weights.h5"):
        arrays = interop.export_rnn(rnn, "keras", tmp_path / name)
    for name in ("rnn.h5", "rnn.keras"):
        model = keras.saving.load_model(tmp_path / name, compile=False)
        assert_close(model(X), rnn(X))
    exported = model.get_weights()
    randomized(model).load_weights(tmp_path / "rnn.weights.h5")
    for found, *wanted in zip(model.get_weights(), exported, arrays, strict=True):
        assert all(np.array_equal(found, array) for array in wanted)
    randomized(model).set_weights(interop.export_rnn(rnn, "keras"))
    assert_close(model(X), rnn(X))


def test_a_keras_model_keeps_settings_that_bare_weights_lose(tmp_path):
    keras = pytest.importorskip("keras")
    rnn = rnn_of("gru", 2, False, go_backwards=True, return_sequences=False, b_init=None)
    interop.export_rnn(rnn, "keras", tmp_path / "rnn.keras")
    assert interop.compare(rnn, keras.saving.load_model(tmp_path / "rnn.keras"), X)
    with pytest.warns(interop.ConversionWarning, match="go_backwards"):
        interop.export_rnn(rnn, "torch")
    with pytest.warns(interop.ConversionWarning, match="go_backwards"):
        interop.export_rnn(rnn, "keras", tmp_path / "rnn.npz")
    with pytest.warns(interop.ConversionWarning, match="stateful"):
        interop.export_rnn(rnn_of("gru", 1, False, stateful=True), "keras", tmp_path / "a.keras")
    with pytest.warns(interop.ConversionWarning, match="learned h0"):
        interop.export_rnn(rnn_of("gru", 1, False, h0_init=0.0), "cudnn")


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_onnx_runtime_runs_the_export(kind, tmp_path):
    pytest.importorskip("onnx")
    rnn = rnn_of(*kind)
    interop.export_rnn(N.Sequence([rnn, K.relu]), "onnx", tmp_path / "rnn.onnx")
    assert_close(run_onnx(tmp_path / "rnn.onnx", x=X)["y"], rnn(X))


def arrays_in(path):
    """A file's arrays, read by its own framework, in the order of their names or of Keras."""
    if path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path) as file:
            root = file.get("model_weights", file)
            groups = [root[name] for name in root.attrs["layer_names"]]
            weights = [group[name][()] for group in groups for name in group.attrs["weight_names"]]
            return dict(enumerate(weights))
    if path.suffix == ".ckpt":
        reader = pytest.importorskip("tensorflow").train.load_checkpoint(str(path))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    return dict(np.load(path)) if path.suffix == ".npz" else {"": np.load(path)}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in sorted(CASES.items())
        if case["source"] in ("keras2", "keras2_cudnn", "tf1", "cntk")
        and case["expect"] == "match"
        and "adam" not in name
    ],
)
def test_a_legacy_export_equals_the_frameworks_own_arrays(name, tmp_path):
    case, original = CASES[name], fixture_path(name)
    options = {key: value for key, value in case["hints"].items() if key == "forget_bias"}
    rnn = imported(original, **case["hints"])
    interop.export_rnn(rnn, case["source"].replace("2", ""), tmp_path / original.name, **options)
    np.testing.assert_equal(arrays_in(tmp_path / original.name), arrays_in(original))


@pytest.mark.filterwarnings("ignore::nnops.interop.ConversionWarning")
@pytest.mark.parametrize("target", ["torch", "keras", "keras_cudnn", "tf1", "cntk", "cudnn"])
@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_the_returned_arrays_fill_an_op_again(target, kind):
    rnn, other = (
        rnn_of(*kind),
        N.CudnnRNN(3, rnn_mode=kind[0], num_layers=kind[1], is_bidirectional=kind[2]),
    )
    interop.load_rnn_weights(other, interop.export_rnn(rnn, target), input_dim=4)
    assert_close(other(X), rnn(X))


def test_what_a_target_lacks_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(IncompatibleWeightsError, match="keras_cudnn has no .* rnn_tanh"):
        interop.export_rnn(rnn_of("rnn_tanh", 1, False), "keras_cudnn", tmp_path / "a.h5")
    with pytest.raises(IncompatibleWeightsError, match="cntk has no .* gru"):
        interop.export_rnn(rnn_of("gru", 1, False), "cntk", tmp_path / "a.npz")
    with pytest.raises(IncompatibleWeightsError, match="one at a time"):
        interop.export_rnn(built(N.Sequence([N.GRU(3), K.relu, N.GRU(3)])), "torch")
    with pytest.raises(nnops.ArgumentError, match="call it once"):
        interop.export_rnn(N.GRU(3), "torch")
    with pytest.raises(nnops.ArgumentError, match="target must be one of"):
        interop.export_rnn(N.GRU(3), "caffe")
    with pytest.raises(FileExistsError, match="is a folder"):
        interop.export_rnn(rnn_of("gru", 1, False), "torch", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rnn = rnn_of("gru", 1, False)
    interop.export_rnn(rnn, "torch", "~/gru.safetensors")
    assert (tmp_path / "gru.safetensors").is_file()
    assert interop.compare(rnn, "~/gru.safetensors", X)


def test_a_stack_and_a_row_of_single_layers_are_interchangeable():
    stack, row = rnn_of("gru", 3, False), N.Sequence([N.GRU(3, num_layers=2), N.GRU(3)])
    state = interop.export_rnn(stack, "torch")
    assert interop.load_rnn_weights(row, state) is row
    assert_close(row(X), stack(X))
    np.testing.assert_equal(interop.export_rnn(row, "torch"), state)


def test_a_nested_model_is_filled_in_the_files_order(tmp_path):
    keras = pytest.importorskip("keras")
    layers = [
        keras.layers.LSTM(4, return_sequences=True, name="z"),
        keras.layers.ReLU(),
        keras.layers.LSTM(4, return_sequences=True, name="a"),
        keras.layers.GRU(2),
    ]
    source = randomized(keras.Sequential([keras.Input((None, 4)), *layers]))
    source.save(tmp_path / "model.keras")
    x = K.placeholder((None, None, 4))
    encoder = N.Model(x, N.LSTM(4)(K.relu(N.LSTM(4)(x))))
    model = built(N.Sequence([encoder, N.GRU(2, return_sequences=False)]))
    assert_close(interop.load_rnn_weights(model, tmp_path / "model.keras")(X), source(X))
    with pytest.raises(IncompatibleWeightsError, match="more RNNs than the op"):
        interop.load_rnn_weights(N.LSTM(4, num_layers=2), source, prefix=["z", "a"])


def test_a_bidirectional_wrapper_is_one_layer_of_its_merge_mode(tmp_path):
    keras = pytest.importorskip("keras")
    gru = keras.layers.GRU(3, return_sequences=True)
    layers = [keras.layers.Bidirectional(gru, merge_mode=mode) for mode in ("concat", "ave")]
    source = randomized(keras.Sequential([keras.Input((None, 4)), *layers]))
    model = N.Sequence([N.GRU(3, is_bidirectional=True), N.Bidirectional(N.GRU(3), "mean")])
    assert interop.compare(interop.load_rnn_weights(model, source), source, X)
    interop.export_rnn(model, "keras", tmp_path / "model.keras")
    assert interop.compare(keras.saving.load_model(tmp_path / "model.keras"), source, X)
    with pytest.raises(IncompatibleWeightsError, match="merge_mode='ave'"):
        interop.load_rnn_weights(N.Bidirectional(N.GRU(3), "sum"), layers[1])


def test_a_file_without_an_order_is_matched_by_size_or_by_prefix():
    parts = {
        "b": rnn_of("gru", 1, False, 4),
        "a": built(N.GRU(4, b_init=None)),
        "c": built(N.GRU(2)),
    }
    state = {
        f"{name}.{key}": array
        for name, part in sorted(parts.items())
        for key, array in interop.export_rnn(part, "torch").items()
    }
    model = built(N.Sequence([N.GRU(4), N.GRU(4), N.GRU(2)]))
    with pytest.raises(IncompatibleWeightsError, match=r"several RNNs fit.*prefix=\[...\]"):
        interop.load_rnn_weights(model, state)
    interop.load_rnn_weights(model, state, prefix=list(parts))
    assert_close(model(X), N.Sequence(parts.values())(X))
    by_size = N.Sequence([N.GRU(2), N.GRU(4)])
    interop.load_rnn_weights(by_size, {key: a for key, a in state.items() if key[0] != "a"})
    assert_close(by_size[0](X), parts["c"](X))


@pytest.mark.parametrize(
    ("cause", "upper"),
    [
        ("mode or size", lambda: N.GRU(4)),
        ("mode or size", lambda: N.LSTM(5)),
        ("mode or size", lambda: N.LSTM(4, num_layers=2)),
        ("mode or size", lambda: N.LSTM(4, is_bidirectional=True)),
        ("b_init=None", lambda: N.LSTM(4, b_init=None)),
        ("skip_input", lambda: N.LSTM(4, skip_input=True)),
        ("tied", lambda: N.LSTM(4, W_init=K.variable(noise(4, 4)) * 2)),
        ("shared", lambda: N.LSTM(4, b_init=K.variable(noise(4)))),
        ("no layer is left", lambda: N.Sequence([N.LSTM(4), N.LSTM(4)])),
        ("more layers", lambda: N.Dense(4)),
    ],
)
def test_a_target_that_does_not_fit_keeps_every_value(cause, upper):
    state = interop.export_rnn(rnn_of("lstm", 2, False, 4), "torch")
    model = N.Sequence([N.LSTM(4), upper()])
    model(X)
    before = values(model)
    with pytest.raises(IncompatibleWeightsError, match=cause):
        interop.load_rnn_weights(model, state)
    assert values(model) == before


def test_compare_takes_paths_and_reports_the_error(tmp_path):
    pytest.importorskip("onnxruntime")
    path = fixture_path("onnx_gru_1uni_h9")  # a time-major graph
    rnn, x = imported(path), noise(3, 5, 7)
    N.serialize(rnn, tmp_path / "own")
    interop.export_rnn(rnn, "torch", tmp_path / "weights")
    assert interop.compare(path, tmp_path / "own", x)
    assert interop.compare(rnn, tmp_path / "weights", x).max_abs_error == 0
    N.serialize(rnn, tmp_path / "folder", binary_output=False)
    assert interop.compare(rnn, tmp_path / "folder", x)
    for whole in (path, tmp_path / "weights"):
        (tmp_path / "cut").write_bytes(whole.read_bytes()[:300])
        with pytest.raises(IncompatibleWeightsError, match="cut: it is damaged"):
            interop.compare(rnn, tmp_path / "cut", x)
    shifted = interop.compare(rnn, lambda x: rnn(x) + 0.25, x)
    assert not shifted and shifted.max_abs_error == pytest.approx(0.25) and "differ" in str(shifted)
    assert not interop.compare(rnn, lambda x: rnn(x)[:1], x)
    assert not interop.compare(lambda x: x * np.nan, lambda x: x * np.nan, x)


def test_compare_leaves_a_stateful_op_as_it_was():
    rnn = built(N.GRU(3, stateful=True))
    before = values(rnn)
    assert interop.compare(rnn, rnn, X) and values(rnn) == before


def test_an_unbuilt_wrapper_can_be_exported_once_filled():
    pytest.importorskip("onnx")
    rnn = rnn_of("gru", 1, True)
    both = interop.load_rnn_weights(N.Bidirectional(N.GRU(3)), interop.export_rnn(rnn, "torch"))
    assert_close(run_onnx(interop.export_rnn(both, "onnx"), x=X)["y"], rnn(X))


@pytest.mark.parametrize("time_major", [False, True])
def test_go_backwards_comes_back_from_onnx(time_major):
    pytest.importorskip("onnx")
    rnn = rnn_of("lstm", 2, False, go_backwards=True, time_major=time_major)
    assert interop.compare(imported(interop.export_rnn(rnn, "onnx")), rnn, X)
    ragged = interop.export_onnx(rnn, lengths=True)
    with pytest.warns(interop.ConversionWarning, match="reorders"):
        interop.import_rnn(ragged)
    assert interop.compare(imported(ragged, go_backwards=True), rnn, X)


def test_an_embedding_or_reversed_features_are_not_go_backwards():
    pytest.importorskip("onnx")
    for first, x in ((N.Embedding(3, 4), np.ones((2, 5), np.int32)), (lambda x: x[..., ::-1], X)):
        model = built(N.Sequence([first, N.GRU(3)]), x)
        assert interop.compare(imported(interop.export_onnx(model)), model[1], X)


def test_a_suffix_counts_in_any_case_and_one_of_another_format_is_reported(tmp_path):
    rnn = N.GRU(3)
    rnn(X)
    interop.export_rnn(rnn, "torch", tmp_path / "W.NPZ")
    assert "weight_ih_l0" in np.load(tmp_path / "W.NPZ")
    with pytest.warns(interop.ConversionWarning, match="as .npy, although the path ends in .npz"):
        interop.export_rnn(rnn, "cudnn", tmp_path / "flat.npz")
