"""Whole models that the installed Keras builds, saves and runs."""

import json
import warnings
import zipfile

import numpy as np
import pytest
from keras_models import MODELS, build, flat, outputs_of
from test_import_keras2_models import assert_outputs, child, computed

import nnops
from nnops import IncompatibleWeightsError, interop
from nnops import backend as K
from nnops import nnet as N
from nnops.interop.keras.reference import run_keras

keras = pytest.importorskip("keras")
pytest.importorskip("h5py")
L = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:.*destroy the mask", "ignore:(?s).*passes images")

X = np.random.default_rng(0).normal(size=(2, 8, 3)).astype("float32")


@pytest.fixture(autouse=True)
def exact(fresh_settings):
    nnops.configure(engine="exact")


def saved(model, form, folder):
    """The source and the weights to import."""
    if form == "live":
        return model, None
    if form == "folder":
        model.save(folder / "model", zipped=False)
        return folder / "model", None
    if form in ("keras", "h5"):
        model.save(folder / f"model.{form}")
        return folder / f"model.{form}", None
    (folder / "model.json").write_text(model.to_json())
    weights = folder / ("model.weights.json" if form == "shards" else "model.weights.h5")
    model.save_weights(weights, **({"max_shard_size": 2e-7} if form == "shards" else {}))
    return folder / "model.json", weights


FORMS = {
    "nested": ("live", "keras", "h5", "folder", "json", "shards"),
    "operations": ("live", "keras", "h5"),
    "recurrent": ("live", "keras"),
    "attention": ("live", "keras"),
    "images": ("h5",),
    "activations": ("h5",),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_outputs_of_keras(name, tmp_path):
    model, inputs = build(name, keras)
    expected = outputs_of(model, inputs)
    for form in FORMS.get(name, ["keras"]):
        source, weights = saved(model, form, tmp_path)
        op = interop.import_model(source, weights=weights)
        assert_outputs(computed(op, *inputs), expected)
        if name == "nested" and form != "h5":  # which has a copy for each model that uses it
            assert child(op, "shared") in [t.children[0] for t in op.children if t.name == "tower"]


def test_grouped_gated_and_windowed_attention(tmp_path):
    x, grouped = keras.Input((None, 3)), L.GroupQueryAttention
    masked = L.Masking()(x)
    layers = [
        grouped(2, 4, 2),
        grouped(2, 2, 1, use_gate=True, sliding_window=2, use_bias=False),
        L.MultiHeadAttention(2, 2, 3, use_gate=True, sliding_window=3),
    ]
    outputs = [layer(x, x, use_causal_mask=layer is not layers[1]) for layer in layers]
    y, scores = grouped(2, 2, 1)(masked, masked, return_attention_scores=True)
    model = keras.Model(x, [*outputs, scores, L.GlobalAveragePooling1D()(L.Add()([y, masked]))])
    padded = X * (np.arange(8) < 5)[:, None].astype("float32")
    expected = flat(model(padded))
    for form in "live", "keras":
        op = interop.import_model(saved(model, form, tmp_path)[0])
        assert_outputs(computed(op, padded), expected)


def test_images_of_any_size_are_resized():
    x = keras.Input((None, None, 2))
    layers = [
        *(L.Resizing(5, 4, method) for method in ("nearest", "bilinear", "bicubic", "lanczos3")),
        L.Resizing(3, 4, "bicubic", antialias=True, crop_to_aspect_ratio=True),
        L.Resizing(4, 4, pad_to_aspect_ratio=True, fill_value=2.0),
        *(L.CenterCrop(4, 5), L.UpSampling2D((2, 3), interpolation="bicubic")),
    ]
    outputs = [layer(x) for layer in layers]
    outputs.append(keras.ops.image.resize(x, (3, 2), data_format="channels_first"))
    model = keras.Model(x, outputs)
    op = interop.import_model(model)
    run = K.function([op.inputs], op.outputs)
    for size in (11, 7), (3, 8):
        images = np.random.default_rng(0).normal(size=(2, *size, 2)).astype("float32")
        assert_outputs(run(images), flat(model(images)))


@pytest.mark.parametrize("version", ["3.8.0", "3.16.0"])
def test_a_mask_passes_an_rnn_if_it_did_in_the_keras_that_saved_the_file(version, tmp_path):
    layers = [L.Masking(), L.GRU(2, return_sequences=True), L.GlobalAveragePooling1D()]
    model, x = keras.Sequential([keras.Input((8, 3)), *layers]), X * (np.arange(8) < 5)[:, None]
    model.save(tmp_path / "new.keras")
    with (
        zipfile.ZipFile(tmp_path / "new.keras") as new,
        zipfile.ZipFile(tmp_path / "old.keras", "w") as old,
    ):
        old.writestr("metadata.json", json.dumps({"keras_version": version}))
        for member in ("config.json", "model.weights.h5"):
            old.writestr(member, new.read(member))
    steps = np.asarray(layers[1](layers[0](x)))
    expected = (steps[:, :5] if version == "3.8.0" else steps).mean(axis=1)
    assert_outputs(interop.import_model(tmp_path / "old.keras")(x), [expected])

    source, weights = saved(model, "json", tmp_path)
    with pytest.warns(interop.ConversionWarning, match="since the config has no version"):
        interop.import_model(source, weights=weights)


def test_batch_norm_trains_as_in_keras_on_a_padded_batch():
    norm = L.BatchNormalization(momentum=0.5, name="norm")
    model = keras.Sequential([keras.Input((8, 3)), L.Masking(), norm])
    op, x = interop.import_model(model), X * (np.arange(8) < 5)[:, None].astype("float32")
    expected = np.asarray(model(x, training=True))
    assert_outputs(op(x, training=True)[:, :5], [expected[:, :5]])
    assert_outputs(op(x), [np.asarray(model(x))])


def test_a_stateful_model_carries_its_state_and_a_causal_one_streams():
    layers = [L.LSTM(2, stateful=True, return_sequences=True), L.GRU(2, "relu", stateful=True)]
    model = keras.Sequential([keras.Input((None, 3), batch_size=2), *layers])
    op = interop.import_model(model)
    for chunk in X[:, :3], X[:, 3:]:
        assert_outputs(op(chunk), [np.asarray(model(chunk))])

    x = keras.Input((None, 3))
    y = L.GRU(4, return_sequences=True)(L.Conv1D(4, 3, padding="causal")(x))
    y = L.TimeDistributed(L.Dense(2))(y + L.MultiHeadAttention(2, 2)(y, y, use_causal_mask=True))
    model = keras.Model(x, y)
    stream = N.Stream(interop.import_model(model))
    chunks = [stream(X[:, :3]), stream(X[:, 3:])]
    assert_outputs(np.concatenate(chunks, axis=1), [np.asarray(model(X))])


def test_channels_first_is_the_transpose_of_channels_last():
    def model(data_format, shape):
        layout = {"data_format": data_format}
        layers = [L.Conv1D(2, 3, **layout), L.MaxPooling1D(**layout), L.Flatten(**layout)]
        return keras.Sequential([keras.Input(shape), *layers])

    first, last = model("channels_first", (3, 8)), model("channels_last", (8, 3))
    first.set_weights(last.get_weights())
    assert_outputs(interop.import_model(first)(X.swapaxes(1, 2)), [np.asarray(last(X))])


def test_a_live_layer_imports_once_it_is_built():
    dense = L.Dense(2)
    with pytest.raises(IncompatibleWeightsError, match="Build or call the model first"):
        interop.import_model(dense)
    expected = np.asarray(dense(X))
    assert_outputs(interop.import_model(dense)(X), [expected])


def test_an_activation_may_be_one_of_tensorflow(tmp_path):
    softmax = pytest.importorskip("tensorflow").nn.softmax
    model = keras.Sequential([keras.Input((8, 3)), L.Dense(2, softmax)])
    assert_outputs(interop.import_model(saved(model, "keras", tmp_path)[0])(X), flat(model(X)))


def test_users_code_and_quantized_layers_are_refused():
    class Doubled(L.Dense):
        def call(self, x):
            return 2 * super().call(x)

    def gelu(x):
        return x

    layers = [Doubled(2), L.Dense(2, gelu), L.Lambda(gelu), L.Dense(2, name="small")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    layers[-1].quantize("int8")
    with pytest.raises(IncompatibleWeightsError) as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        interop.import_model(model)
    for part in "(Doubled): it is a custom", "activation='gelu'", "(Lambda)", "small (Dense)":
        assert part in str(caught.value)


def test_keras_runs_a_source_for_comparison_unless_it_names_foreign_code(tmp_path):
    model = keras.Sequential([keras.Input((8, 3)), L.Dense(2)])
    for form in "keras", "json":
        source, weights = saved(model, form, tmp_path)
        assert_outputs(run_keras(source, weights, [X]), [np.asarray(model(X))])
    source.write_text(source.read_text().replace("keras.initializers", "my.initializers"))
    assert run_keras(source, weights, [X]) is None
