"""Whole models that Keras 2 saved and ran, and configs that must be refused. No Keras is needed."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from keras_models import MODELS, flat

import nnops
from nnops import IncompatibleWeightsError, interop
from nnops import backend as K
from nnops import nnet as N
from nnops.errors import ArgumentError

h5py = pytest.importorskip("h5py")

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*passes images")

DATA = Path(__file__).parents[1] / "data"
VALUES = np.load(DATA / "keras2" / "values.npz")


@pytest.fixture(autouse=True)
def exact(fresh_settings):
    nnops.configure(engine="exact")


def imported(name):
    if name == "nested":
        weights = DATA / "keras2" / "nested_weights.h5"
        return interop.import_model(DATA / "keras2" / "nested.json", weights=weights)
    (path,) = (DATA / "keras2").glob(f"{name}.*")
    return interop.import_model(path)


def values(name, kind):
    count = sum(key.startswith(f"{name}/{kind}") for key in VALUES)
    return [VALUES[f"{name}/{kind}{i}"] for i in range(count)]


def assert_outputs(actual, expected):
    for position, (a, b) in enumerate(zip(flat(actual), expected, strict=True)):
        assert a.shape == b.shape, f"output {position}"
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, err_msg=f"output {position}")


def computed(model, *inputs):
    """What `model(*inputs)` gives, without the traces that make a call fit other shapes."""
    return K.function(flat(model.inputs), flat(model.outputs))(*inputs)


def child(op, *names):
    for name in names:
        (op,) = [inner for inner in op.children if inner.name == name]
    return op


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_outputs_of_keras_and_keeps_its_bits_in_a_file(name):
    model, inputs = imported(name), values(name, "in")
    outputs = computed(model, *inputs)
    assert_outputs(outputs, values(name, "out"))
    for a, b in zip(flat(N.deserialize(N.serialize(model))(*inputs)), outputs, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("foreign/keras*/model.*")), ids=lambda p: p.parent.name
)
def test_the_models_of_single_rnns_import_whole(path):
    arrays = np.load(path.parent / "io.npz")
    assert_outputs(interop.import_model(path)(arrays["x"]), [arrays["y"]])


def test_a_pickle_does_not_lead_into_the_importer():
    model, inputs = imported("activations"), values("activations", "in")
    pickled = pickle.dumps(model)
    assert b"interop" not in pickled
    assert_outputs(pickle.loads(pickled)(*inputs), values("activations", "out"))


def test_layers_are_named_ops_and_the_frozen_ones_stay_frozen(capsys):
    model = imported("nested")
    inner = child(model, "tower", "inner")
    assert [type(op) for op in inner.children] == [N.Dense, N.BatchNorm, N.Dense]
    assert [op.trainable for op in inner.children] == [False, True, True]
    assert isinstance(child(model, "tower", "bidirectional", "backward_gru"), N.GRU)
    assert "tower/inner/dense/W" in N.state_dict(model)
    assert "einsum_dense/kernel" in N.state_dict(imported("core"))
    assert "Dense (frozen)" in model.summary()


def test_a_training_step_moves_weights_and_statistics_but_not_what_is_frozen():
    model = imported("nested")
    frozen, norm, dense = child(model, "tower", "inner").children
    watched = [frozen.W, norm.moving_mean, dense.W]
    before = K.get_value(watched)
    loss = sum(K.mean(K.square(y)) for y in model.outputs)
    step = K.function(model.inputs, loss, K.optimizers.SGD(0.1).minimize(loss), training=True)
    step(*values("nested", "in"))
    moved = [not np.array_equal(a, b) for a, b in zip(before, K.get_value(watched), strict=True)]
    assert moved == [False, True, True]


@pytest.mark.parametrize("name", ["masks", "masked_attention"])
def test_every_parameter_has_a_finite_gradient_under_masks(name):
    model = imported(name)
    loss = sum(K.mean(K.square(y)) for y in model.outputs)
    gradients = K.gradients(loss, model.parameters)
    found = K.function(model.inputs, gradients, training=True)(*values(name, "in"))
    assert all(np.isfinite(gradient).all() for gradient in found)
    assert sum(gradient.any() for gradient in found) > 0.9 * len(found)


def test_dropout_and_noise_act_in_training_only():
    model, inputs = imported("core"), values("core", "in")
    pairs = zip(model(*inputs, training=True)[:7], model(*inputs)[:7], strict=True)
    assert [np.array_equal(a, b) for a, b in pairs] == [False] * 3 + [True] + [False] * 3


@pytest.mark.parametrize("name", ["sequential", "masked_attention"])
def test_an_import_exports_to_onnx(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    interop.export_onnx(imported(name), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    feed = dict(zip((port.name for port in session.get_inputs()), values(name, "in"), strict=True))
    assert_outputs(session.run(None, feed), values(name, "out"))


def layer(kind, **config):
    return {"class_name": kind, "config": {"name": kind.lower(), "trainable": True, **config}}


def sequential(*layers, shape=(None, 4, 3)):
    entry = layer("InputLayer", batch_input_shape=shape)
    return layer("Sequential", layers=[entry, *layers] if shape else list(layers))


@pytest.fixture
def from_json(tmp_path):
    """Import a config, with arrays by layer and name in the layout of Keras 2."""

    def run(config, arrays=None, backend="tensorflow", **options):
        (tmp_path / "model.json").write_text(json.dumps({"keras_version": "2.2.4", **config}))
        if arrays is not None:
            options["weights"] = tmp_path / "weights.h5"
            with h5py.File(options["weights"], "w") as file:
                file.attrs.update(layer_names=list(arrays), backend=backend)
                for name, own in arrays.items():
                    file.create_group(name).attrs["weight_names"] = list(own)
                    file[name].update({key: np.float32(value) for key, value in own.items()})
        return interop.import_model(tmp_path / "model.json", **options)

    return run


X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")


def test_one_error_lists_all_that_is_unknown(from_json):
    function = {"class_name": "function", "config": "my_activation"}
    config = sequential(
        layer("Lambda", function=["4wEAAAAA", None, None]),
        layer("ConvLSTM2D"),
        {**layer("Dense", name="mine", units=2), "module": "my.layers"},
        layer("Dense", units=2, activation=function, sparsity=0.5),
        layer("Dense", name="small", units=2, dtype="int8_from_float32"),
        layer("TimeDistributed", layer=layer("UpSampling2D", interpolation="gaussian")),
        layer("LSTM", units=2, recurrent_activation="sparsemax"),
        layer("TFOpLambda", function="signal.fft"),
        layer("Conv1D", kernel_size=0),
    )
    with pytest.raises(IncompatibleWeightsError) as caught:
        from_json(config)
    for part in (
        "lambda (Lambda): it holds Python code",
        "convlstm2d (ConvLSTM2D): it is a custom layer, or one that is not supported",
        "mine (Dense): it is a custom class",
        "dense (Dense): activation='my_activation'",
        "sparsity=0.5 is not known",
        "small (Dense): its dtype 'int8_from_float32' is quantized",
        "interpolation='gaussian' is not supported",
        "recurrent_activation='sparsemax'",
        "tf.signal.fft is not supported",
        "kernel_size=0 is not supported",
        "its config lacks filters",
    ):
        assert part in str(caught.value)


def graph(*calls):
    """A functional model of `(layer, node)` pairs on the input `x`, which ends in the last."""
    entry = layer("InputLayer", name="x", batch_input_shape=(None, 4, 3))
    layers = [entry, *({**own, "inbound_nodes": [node]} for own, node in calls)]
    ends = [["x", 0, 0]], [[calls[-1][0]["config"]["name"], 0, 0]]
    return layer("Model", layers=layers, input_layers=ends[0], output_layers=ends[1])


def test_unknown_arguments_of_calls_are_listed_too(from_json):
    config = graph(
        (layer("ReLU"), [["x", 0, 0, {"constants": 1}]]),
        (layer("TFOpLambda", function="math.cumsum"), ["relu", 0, 0, {"exclusive": True}]),
    )
    with pytest.raises(IncompatibleWeightsError, match="(?s)with constants.*'exclusive'"):
        from_json(config)


def test_the_raw_nodes_of_early_tensorflow_2_are_read(from_json):
    def node(op, constants, **attr):
        definition = {"op": op, "attr": {"T": {"type": "DT_FLOAT"}, **attr}}
        return layer("TensorFlowOpLayer", name=op, node_def=definition, constants=constants)

    bounds = {"1": [0, 1], "2": [0, 0], "3": [1, 2]}
    config = graph(
        (node("Sub", {"0": 1.0}), [["x", 0, 0, {}]]),
        (node("ConcatV2", {"2": -1}), [["Sub", 0, 0, {}], ["x", 0, 0, {}]]),
        (
            node("StridedSlice", bounds, begin_mask={"i": "1"}, end_mask={"i": "3"}),
            [["ConcatV2", 0, 0, {}]],
        ),
        (node("Mean", {"1": 1}, keep_dims={"b": True}), [["StridedSlice", 0, 0, {}]]),
    )
    expected = np.concatenate([1 - X, X], -1)[:, 1::2].mean(1, keepdims=True)
    assert_outputs(from_json(config)(X), [expected])


def test_a_call_that_pins_training_keeps_it(from_json):
    model = from_json(graph((layer("Dropout", rate=0.5), [["x", 0, 0, {"training": True}]])))
    assert (model(X, training=False) == 0).any()


def test_an_old_sequential_in_another_finds_its_weights_by_their_names(from_json):
    """Before 2.2.3 its config is a list. Some versions leave frozen weights where they are."""
    first, second = np.eye(3)[::-1], np.diag([1.0, 2.0, 3.0])
    dense = {"units": 3, "use_bias": False, "batch_input_shape": (None, 4, 3)}
    layers = [layer("Dense", name="a", trainable=False, **dense), layer("Dense", name="b", **dense)]
    config = {
        "class_name": "Sequential",
        "config": [{"class_name": "Sequential", "config": layers}],
    }
    for order in ("ab", "ba"):
        kernels = {f"{name}/kernel:0": {"a": first, "b": second}[name] for name in order}
        assert_outputs(from_json(config, {"sequential_1": kernels})(X), [X @ first @ second])


def test_theano_kernels_are_flipped_and_its_other_windows_refused(from_json):
    conv = {"filters": 1, "kernel_size": [2], "use_bias": False}
    arrays = {"conv1d": {"param_0": np.stack([np.ones((3, 1)), np.zeros((3, 1))])}}
    model = from_json(sequential(layer("Conv1D", **conv)), arrays, "theano")
    assert_outputs(model(X), [X[:, 1:].sum(-1, keepdims=True)])
    with pytest.raises(IncompatibleWeightsError, match="Theano"):
        from_json(sequential(layer("Conv1D", padding="same", **conv)), arrays, "theano")


def test_regularizers_carry_over_and_what_does_not_is_told(from_json):
    dense = layer(
        "Dense",
        units=2,
        use_bias=False,
        kernel_regularizer={"class_name": "L1L2", "config": {"l1": 0.0, "l2": 0.5}},
        kernel_constraint={"class_name": "MaxNorm", "config": {}},
    )
    with pytest.warns(interop.ConversionWarning, match="dense .Dense.: its kernel_constraint"):
        model = from_json(sequential(dense), {"dense": {"kernel": np.full((3, 2), 2.0)}})
    assert K.eval(model.losses) == [12.0]


def test_input_shapes_gives_what_the_config_leaves_open(from_json):
    config = sequential(layer("Flatten"), shape=None)
    with pytest.raises(IncompatibleWeightsError, match="Pass input_shapes="):
        from_json(config)
    assert from_json(config, input_shapes={"input": (None, 4, 3)}).output_shape == (None, 12)
    with pytest.raises(ArgumentError, match="positive sizes"):
        from_json(config, input_shapes={"input": (None, -4)})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "Pass its weights as weights="),
        ({"dense": {"kernel": np.ones((3, 2))}}, "needs 2 arrays, but the file has 1"),
        ({"a": {"kernel": np.ones(2)}, "b": {"bias": np.ones(2)}}, "but the file has 2"),
        (
            {"dense": {"kernel": np.ones((3, 5)), "bias": np.ones(2)}},
            r"dense \(Dense\).*kernel of shape \(3, 2\), but the weights have \(3, 5\)",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused(from_json, arrays, message):
    with pytest.raises(IncompatibleWeightsError, match=message):
        from_json(sequential(layer("Dense", units=2)), arrays)


def test_weights_alone_are_refused_with_the_remedy():
    with pytest.raises(IncompatibleWeightsError, match="not their model. Pass the JSON"):
        interop.import_model(DATA / "keras2" / "nested_weights.h5")


def test_a_shard_outside_the_folder_is_not_opened(from_json, tmp_path):
    (tmp_path / "inner").mkdir()
    shutil.copy(DATA / "keras2" / "nested_weights.h5", tmp_path / "outside.h5")
    index = tmp_path / "inner" / "model.weights.json"
    index.write_text(json.dumps({"weight_map": {"/layers/dense/vars": "../outside.h5"}}))
    with pytest.raises(IncompatibleWeightsError, match="not a file beside"):
        from_json(sequential(layer("Dense", units=2)), weights=index)


def test_sizes_nesting_and_calls_have_limits(from_json, monkeypatch):
    with pytest.raises(IncompatibleWeightsError, match="over 2,147,483,648 elements"):
        from_json(sequential(layer("UpSampling1D", size=2**30)))
    split = layer("TFOpLambda", function="split")
    with pytest.raises(IncompatibleWeightsError, match="4,096 are allowed"):
        from_json(graph((split, ["x", 0, 0, {"num_or_size_splits": 10**9}])))

    deep = layer("ReLU")
    for _ in range(40):
        deep = sequential(deep)
    with pytest.raises(IncompatibleWeightsError, match="over 32 deep"):
        from_json(deep)

    monkeypatch.setattr("nnops.interop.keras.layers.base.MAX_CALLS", 100)
    doubling = layer("ReLU", name="inner")
    for _ in range(20):  # Each model calls the one inside it twice.
        doubling = graph((copy.deepcopy(doubling), [["x", 0, 0, {}]]))
        doubling["config"]["layers"][1]["inbound_nodes"].append([["inner", 0, 0, {}]])
        doubling["config"] |= {"name": "inner", "output_layers": [["inner", 1, 0]]}
    with pytest.raises(IncompatibleWeightsError, match="over 100 calls"):
        from_json(doubling)


def test_mutants_are_refused_or_work(tmp_path):
    from fuzz_keras import fuzz

    outcomes = fuzz(20, 0, tmp_path)
    assert not outcomes["failed"] and outcomes["refused"] and outcomes["ran"]
