"""A stack as a Keras `Sequential` model, written without Keras."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from nnops.errors import ArgumentError
from nnops.interop.keras.config import Config
from nnops.interop.keras.files import import_h5py
from nnops.interop.keras.rnn_calls import ModelSpec
from nnops.interop.rnn import RNNStack, layout

_MODULE = "keras.layers"
_CLASSES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "SimpleRNN", "rnn_relu": "SimpleRNN"}


class WeightList(list[np.ndarray]):
    """The list that `set_weights` takes. `by_name` has the same arrays under Keras 2's names."""

    def __init__(self, by_name: Mapping[str, np.ndarray]) -> None:
        super().__init__(by_name.values())
        self.by_name = dict(by_name)


def encode(stack: RNNStack, framework: str) -> dict[str, np.ndarray]:
    """Arrays under Keras 2's names, in the order that `set_weights` takes them."""
    arrays = {}
    for depth, layer in enumerate(stack.layers):
        outer, inner = _names(stack, framework, depth)
        sides = ("forward", "backward")
        scopes = [outer] if len(layer) == 1 else [f"{outer}/{side}_{inner}" for side in sides]
        for scope, cell in zip(scopes, layer, strict=True):
            values = layout(framework, stack.mode).encode(cell)
            for name, value in zip(("kernel", "recurrent_kernel", "bias"), values, strict=True):
                arrays[f"{scope}/{name}:0"] = value
    return arrays


def write(stack: RNNStack, framework: str, path: Path) -> str:
    """Write the format that the name of `path` calls for, and give its usual suffix."""
    name = path.name.lower()
    if framework == "keras" and name.endswith(".weights.h5"):
        _write_keras3_weights(stack, path)
    elif framework == "keras" and not name.endswith((".h5", ".hdf5")):
        weights = io.BytesIO()
        _write_keras3_weights(stack, weights)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", json.dumps({"keras_version": "3.0.0"}))
            archive.writestr("config.json", json.dumps(_keras3_model(stack)))
            archive.writestr("model.weights.h5", weights.getvalue())
        return ".keras"
    elif name.endswith(".keras"):
        raise ArgumentError('Keras 3 has no CuDNN layers; use an .h5 path, or the target "keras"')
    else:
        _write_keras2(stack, framework, path)
    return ".h5"


def _write_keras2(stack: RNNStack, framework: str, path: Path) -> None:
    """A full `.h5` model, which serves `load_model` and `load_weights` alike."""
    arrays = encode(stack, framework)
    layers = _layer_configs(stack, framework, "batch_input_shape")
    model = {"class_name": "Sequential", "config": {"name": "sequential", "layers": layers}}
    names = [layer["config"]["name"] for layer in layers[1:]]
    with import_h5py().File(path, "w") as file:
        weights = file.create_group("model_weights")
        for group in (file, weights):
            group.attrs.update(keras_version=np.bytes_("2.2.4"), backend=np.bytes_("tensorflow"))
        file.attrs["model_config"] = np.bytes_(json.dumps(model))
        weights.attrs["layer_names"] = np.array(names, dtype="S")
        for name in names:
            own = [key for key in arrays if key.startswith(f"{name}/")]
            weights.create_group(name).attrs["weight_names"] = np.array(own, dtype="S")
            for key in own:
                weights[name][key] = arrays[key]


def _write_keras3_weights(stack: RNNStack, target: Path | IO[bytes]) -> None:
    specs = [cell for layer in ModelSpec.of(_keras3_model(stack)).layers for cell in layer.cells]
    with import_h5py().File(target, "w") as file:
        for spec, cell in zip(specs, stack.cells, strict=True):
            for index, value in enumerate(layout("keras", stack.mode).encode(cell)):
                file["/".join((*spec.place.keys, "vars", str(index)))] = value
        # Keras looks for a `vars` group in every layer, with or without variables.
        for spec in specs:
            for end in range(len(spec.place.keys)):
                if spec.place.keys[:end] != ("layers",):
                    file.require_group("/".join((*spec.place.keys[:end], "vars")))


def _keras3_model(stack: RNNStack) -> Config:
    layers = [{"module": _MODULE, **each} for each in _layer_configs(stack, "keras", "batch_shape")]
    return {
        "module": "keras",
        "class_name": "Sequential",
        "config": {"name": "sequential", "layers": layers},
        "build_config": {"input_shape": layers[0]["config"]["batch_shape"]},
    }


def _layer_configs(stack: RNNStack, framework: str, shape_key: str) -> list[Config]:
    dtype = stack.cells[0].W.dtype.name
    entry = {"name": "input", "dtype": dtype, shape_key: [None, None, stack.input_dim]}
    layers: list[Config] = [{"class_name": "InputLayer", "config": entry}]
    for depth in range(len(stack.layers)):
        outer, inner = _names(stack, framework, depth)
        is_top = depth == len(stack.layers) - 1
        config = {
            "name": inner,
            "dtype": dtype,
            "units": stack.units,
            "return_sequences": stack.return_sequences or not is_top,
            "go_backwards": stack.go_backwards and depth == 0,
        }
        kind = _CLASSES[stack.mode]
        if framework == "keras_cudnn":
            kind = f"CuDNN{kind}"
        elif kind == "SimpleRNN":
            config["activation"] = stack.mode.removeprefix("rnn_")
        else:
            config |= {"activation": "tanh", "recurrent_activation": "sigmoid"}
            config |= {"reset_after": True} if kind == "GRU" else {}
        layer = {"class_name": kind, "config": config}
        if stack.directions == 2:
            wrapper = {
                "name": outer,
                "dtype": dtype,
                "layer": {"module": _MODULE, **layer},  # Keras 3 needs the module even in an .h5
                "merge_mode": stack.merge_mode if is_top else "concat",
            }
            layer = {"class_name": "Bidirectional", "config": wrapper}
        layers.append(layer)
    return layers


def _names(stack: RNNStack, framework: str, depth: int) -> tuple[str, str]:
    """The names that Keras 2 would give a layer, and the RNN inside it if it is a wrapper."""
    kind = stack.mode if stack.mode in ("lstm", "gru") else "simple_rnn"
    inner = f"{'cu_dnn' if framework == 'keras_cudnn' else ''}{kind}_{depth + 1}"
    return (f"bidirectional_{depth + 1}" if stack.directions == 2 else inner), inner
