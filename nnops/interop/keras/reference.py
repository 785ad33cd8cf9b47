"""Run a saved model in Keras itself, to compare its import with."""

import importlib
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnops.graph.traversal import leaves, nested
from nnops.interop.keras.config import built_in_class
from nnops.interop.keras.saved import open_model


def run_keras(
    path: Path, weights: Path | None, arrays: Sequence[np.ndarray]
) -> list[np.ndarray] | None:
    """The outputs for `arrays`, outside training, of a model that `import_keras` has accepted.

    `None` if the Keras that reads such a file is not installed, or if the config names a function
    or a class from elsewhere, even in a part that the import skips.
    """
    with open_model(path, weights) as saved:
        config, is_keras3 = saved.config, saved.version >= (3, 0)
    config = {key: value for key, value in config.items() if key != "compile_config"}
    # Keras 3 would read many files of Keras 2, but its `hard_sigmoid` and its masks are others.
    package = "keras" if is_keras3 else "tf_keras"
    if importlib.util.find_spec(package) is None or not all(map(_is_inert, _objects(config))):
        return None
    keras = importlib.import_module(package)
    if path.is_file() and path.suffix == ".json":
        model = keras.models.model_from_json(json.dumps(config))
    else:
        model = keras.models.load_model(str(path), compile=False, safe_mode=True)
    if weights is not None:
        model.load_weights(str(weights))
    names = config["config"].get("input_layers") if isinstance(config["config"], dict) else None
    if isinstance(names, dict):
        outputs = model(dict(zip(sorted(names), arrays, strict=True)), training=False)
    else:
        outputs = model(list(arrays) if len(arrays) > 1 else arrays[0], training=False)
    to_numpy = keras.ops.convert_to_numpy if is_keras3 else np.asarray
    return [to_numpy(y) for y in leaves(_sorted(outputs))]


def _objects(config: object) -> list[dict[str, object]]:
    return [x for x in nested(config) if isinstance(x, dict) and "class_name" in x]


def _is_inert(entry: dict[str, object]) -> bool:
    return built_in_class(entry) not in (None, "function", "__lambda__", "Lambda")


def _sorted(outputs: object) -> object:
    if isinstance(outputs, dict):
        return [_sorted(outputs[key]) for key in sorted(outputs)]
    return list(map(_sorted, outputs)) if isinstance(outputs, list | tuple) else outputs
