"""How a Keras model calls its recurrent layers: how often, and with which arguments."""

import numpy as np
import pytest
from foreign import X, assert_close, assuming, imported, noise, randomized, refused

from nnops import interop

keras = pytest.importorskip("keras")
h5py = pytest.importorskip("h5py")
tf = pytest.importorskip("tensorflow")
L = keras.layers


def gru(**settings):
    return L.GRU(4, return_sequences=True, **settings)


def model_of(function, inputs=1):
    xs = [keras.Input((5, 4), batch_size=3) for _ in range(inputs)]
    return randomized(keras.Model(xs if inputs > 1 else xs[0], function(*xs)))


def twice(layer, between=lambda x: x):
    return lambda x: layer(between(layer(x)))


def sources(model, folder):
    for name in ("model.keras", "model.h5"):
        model.save(folder / name)
    return model, folder / "model.keras", folder / "model.h5"


def states(count):
    return [noise(1, 4, seed=seed).repeat(3, axis=0) for seed in range(count)]


def both_layers_twice(x):
    lower, upper = gru(), gru()
    return upper(lower(upper(lower(x))))


CONVERTIBLE = {
    "twice": lambda x: twice(gru(), L.Dropout(0.5))(x),
    "two layers twice": both_layers_twice,
    "twice in a nested model": lambda x: model_of(twice(gru()))(x),
    "a nested model twice": lambda x: twice(model_of(gru()))(x),
    "a Sequential twice": lambda x: twice(keras.Sequential([gru()]))(x),
    "constant state": lambda x: gru()(gru()(x), initial_state=states(1)[0]),
    "constant states": lambda x: L.Bidirectional(L.LSTM(4))(x, initial_state=states(4)),
    "states of cells": lambda x: L.RNN([L.GRUCell(4), L.GRUCell(4)])(x, initial_state=states(2)),
    "training without dropout": lambda x: gru()(x, training=True),
    "dropout without training": lambda x: gru(dropout=0.5)(x, training=False),
}
UNCONVERTIBLE = {
    "2 RNNs.*\n.*call_1.*\n.*call_2.*\n.*weights.\nFor": lambda x: twice(gru(), L.Dense(4))(x),
    "training=True": lambda x: gru(recurrent_dropout=0.5)(x, training=True),
    "dropout is always on": lambda x: model_of(gru(dropout=0.5))(x, training=True),
    "2 RNNs": lambda x: gru()(L.Dropout(0.5)(gru()(x), training=True)),
    "shared by every row": lambda x: gru()(x, initial_state=noise(3, 4)),
    "constant mask": lambda x: gru()(x, mask=keras.ops.convert_to_tensor(noise(3, 5) > 0)),
    "stateful": lambda x: gru(stateful=True)(x, initial_state=states(1)[0]),
    "computed state too": lambda x: L.LSTM(4)(x, initial_state=[x[:, 0], *states(1)]),
}


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_each_call_and_argument_is_imported(case, tmp_path):
    model = model_of(CONVERTIBLE[case])
    expected = model(X)
    for source in sources(model, tmp_path):
        assert_close(imported(source)(X), expected)


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize("cause", UNCONVERTIBLE)
def test_a_call_that_no_op_makes_is_refused(cause, tmp_path):
    for source in sources(model_of(UNCONVERTIBLE[cause]), tmp_path):
        refused(cause, source)


def test_calls_side_by_side_are_one_rnn(tmp_path):
    encoder = model_of(lambda x: gru()(gru()(x)))
    for source in sources(model_of(lambda a, b: encoder(a) - encoder(b), inputs=2), tmp_path):
        assert_close(imported(source)(X), encoder(X))


def test_a_prefix_takes_every_call_or_one():
    model = model_of(twice(layer := gru(name="shared")))
    assert_close(imported(model, prefix="shared")(X), model(X))
    assert_close(imported(model, prefix="shared/call_2")(X), layer(X))


def test_a_live_sequential_may_repeat_a_layer():
    layer, relu = gru(), L.ReLU()
    model = randomized(keras.Sequential([keras.Input((5, 4)), layer, layer]))
    assert_close(imported(model)(X), model(X))
    refused("2 RNNs", keras.Sequential([keras.Input((5, 4)), relu, gru(), relu, gru()]))


def test_a_layer_in_two_nested_models_is_saved_once(tmp_path):
    layer = gru()
    model = model_of(lambda x: model_of(layer)(model_of(layer)(x)))
    model.save(path := tmp_path / "model.keras")
    refused("used in two places. Pass the live model", path)
    assert_close(imported(model)(X), model(X))


def test_a_state_computed_outside_a_nested_model_is_reported():
    inner = model_of(lambda x, h: gru()(x, initial_state=h[:, 0]), inputs=2)
    assuming("pass h0", inner)
    x, h = keras.Input((5, 4)), keras.Input((4,))
    inner = keras.Model([x, h], gru()(x, initial_state=h))
    imported(inner)
    assuming("pass h0", model_of(lambda x: inner([x, L.Dense(4)(x[:, 0])])))


def test_a_carried_state_is_reported():
    model = model_of(gru(stateful=True))
    imported(model)
    model(X)
    assuming("state that it carries", model)


def subclassed(function, layer):
    class Custom(keras.Model):
        def call(self, x):
            return function(self.rnn, x)

    model = Custom()
    model.rnn = layer
    model(X)
    return randomized(model)


def test_the_calls_of_a_live_subclass_are_followed_or_reported():
    model = subclassed(lambda rnn, x: rnn(rnn(x), initial_state=states(1)[0]), gru())
    assert_close(imported(model)(X), model(X))
    refused("training=True", subclassed(lambda rnn, x: rnn(x, training=True), gru(dropout=0.5)))
    assuming("Custom.call runs", subclassed(lambda rnn, x: rnn(tf.sin(x)), gru()))


def test_a_weights_file_with_a_learned_state_is_refused(tmp_path):
    model_of(gru()).save_weights(path := tmp_path / "model.weights.h5")
    with h5py.File(path, "r+") as file:
        file["layers/gru/vars/0"] = noise(4)
    refused("also holds 'layers/gru/vars/0'", path)
    cell = {"rnn/cell/kernel:0": noise(4, 12), "rnn/cell/recurrent_kernel:0": noise(3, 12)}
    for name in ("rnn/h0:0", "rnn/cell/gain:0", "rnn/cell/norm/gamma:0"):
        refused(f"also holds '{name}'", {**cell, name: noise(12)})


def test_keras_1_is_named(tmp_path):
    arrays = {f"lstm_1_{kind}_{gate}": noise(3, 3) for gate in "icfo" for kind in "WUb"}
    with h5py.File(path := tmp_path / "weights.h5", "w") as file:
        file.attrs["layer_names"] = np.array(["lstm_1"], "S")
        file.create_group("lstm_1").attrs["weight_names"] = np.array(list(arrays), "S")
        file["lstm_1"].update(arrays)
    for source in (path, arrays):
        refused("Keras 1", source)


def test_a_layer_with_the_names_of_keras_1_blocks_no_other(tmp_path):
    model = model_of(lambda x: L.Dense(4, name="attention")(gru(name="rnn")(x)))
    model.save(path := tmp_path / "model.h5")
    arrays = {f"attention_{name}:0": noise(4, 4) for name in "WU"}
    with h5py.File(path, "r+") as file:
        file["model_weights/attention"].update(arrays)
        file["model_weights/attention"].attrs["weight_names"] = list(arrays)
    rnn = imported(path)
    for each in (rnn, imported({"rnn": interop.export_rnn(rnn, "torch"), **arrays})):
        assert_close(each(X), model.get_layer("rnn")(X))
