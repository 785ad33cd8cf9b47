"""A live Keras 2 or 3 layer as a config, with the facts that Keras's own config leaves out."""

import importlib
import warnings
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import leaves
from nnops.interop.keras.config import Config, is_keras_module, layer_name

if TYPE_CHECKING:
    from keras import Layer


def live_config(layer: "Layer", entry: Config | None = None, traces: bool = True) -> Config:
    """`entry`, the config that a model has for `layer`, completed. Each layer is under "live".

    With `traces`, a custom layer that holds RNNs is replaced by the calls that it makes.
    """
    inside = partial(live_config, traces=traces)
    kind, is_built_in = type(layer), _is_built_in(type(layer))
    entry = {**(entry or {}), "class_name": kind.__name__, "module": kind.__module__}
    if traces and not is_built_in and (traced := _traced(layer)) is not None:
        return inside(traced, entry)
    # A Sequential's config lists a repeated layer once. Keras 2 has a graph of it, and 3 a list.
    if is_built_in and getattr(layer, "_graph_initialized", False):
        graph = keras_of(layer).Model(layer.inputs, layer.outputs, name=layer.name)
        return inside(graph, entry)
    try:
        config = layer.get_config() if is_built_in or _is_recurrent(layer) else {}
    except (TypeError, NotImplementedError) as error:
        raise IncompatibleWeightsError(
            f"Keras cannot give the config of {layer.name!r} ({error}), so its calls are unknown"
            + (". Pass the recurrent layer itself" if traces else "")
        ) from error
    config = {"name": layer.name, "mask": not _is_built_in(kind.compute_mask), **config}
    if config.get("stateful") and _is_recurrent(layer):
        config["carries_state"] = any(map(np.any, leaves(layer.states)))
    if "layers" in config:
        live = {child.name: child for child in children(layer)}
        entries = {layer_name(child): child for child in config["layers"]}
        names = list(entries)
        if kind.__name__ == "Sequential" and hasattr(layer, "_layers"):
            names = [child.name for child in layer._layers if child.name in entries]
        config["layers"] = [
            inside(live[name], entries[name]) if name in live else entries[name] for name in names
        ]
    if "layer" in config:
        config["layer"] = inside(getattr(layer, "forward_layer", None) or layer.layer)
    if "cells" in config:
        config["cells"] = list(map(inside, layer.cells))
    if "cell" in config:
        config["cell"] = inside(layer.cell)
    if hasattr(layer, "backward_layer"):
        config["backward_layer"] = inside(layer.backward_layer)
    return {**entry, "config": config, "live": layer}


def children(layer: "Layer") -> list["Layer"]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _is_recurrent(layer: "Layer") -> bool:
    return hasattr(layer, "cell") and hasattr(layer, "go_backwards")


def _is_built_in(definition: object) -> bool:
    return is_keras_module(definition.__module__)


def keras_of(layer: "Layer") -> ModuleType:
    package = next(filter(_is_built_in, type(layer).__mro__)).__module__.partition(".")[0]
    return importlib.import_module("tensorflow.keras" if package == "tensorflow" else package)


def _traced(layer: "Layer") -> "Layer | None":
    """A functional model of the calls that a custom layer makes, if it has RNNs and allows it."""
    if not any(map(_is_recurrent, layer._flatten_layers(include_self=False))):
        return None
    keras = keras_of(layer)
    try:
        (shapes,) = layer.get_build_config().values()
        shapes = shapes.values() if isinstance(shapes, dict) else [shapes]
        inputs = [
            keras.Input(batch_shape=tuple(s), name=f"{layer.name}_{i}")
            for i, s in enumerate(shapes)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = keras.Model(inputs, layer.call(*inputs), name=layer.name)
            model.get_config()
    except Exception:  # the code needs real tensors, and the importer warns that it was not seen
        return None
    return model if all(c in model.layers for c in children(layer) if c.weights) else None
