"""A whole Keras 2 or 3 model as a `Model`. Its config is read as data, and Keras is not run."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.graph.traversal import leaves
from nnops.interop.keras.config import Config, Place, layer_name
from nnops.interop.keras.layers.base import Layer, Source, Value
from nnops.interop.keras.layers.containers import Graph, Sequential, check_size, invoke
from nnops.interop.keras.reader import Reader, listing
from nnops.interop.keras.saved import open_model
from nnops.interop.keras.settings import Count, conforms, dtype_name, plain
from nnops.interop.keras.weights import take_file_weights, take_live_weights
from nnops.interop.refusals import ConversionWarning, HintError
from nnops.ops import Model

Shapes = Mapping[str, Sequence[int | None]]


def import_keras(source: object, weights: Path | None, input_shapes: Shapes | None) -> Model:
    """The model in a `.keras` or `.h5` file, in a `.json` with its `weights`, or a live one."""
    with open_model(source, weights) as saved:
        reader = Reader(Source(saved.version, saved.is_version_guessed, saved.backend == "theano"))
        root = reader.layer(saved.config, Place())
        if reader.problems:
            raise IncompatibleWeightsError(
                f"these parts have no equivalent:{listing(reader.problems)}"
            )
        if not isinstance(source, Path):
            take_live_weights(root)
        elif saved.weights is not None:
            take_file_weights(root, saved.weights)
        elif any(layer.variables() for layer in root.walk()):
            raise HintError("it is a config alone. Pass its weights as weights=")
        inputs = _placeholders(root, saved.config, dict(input_shapes or {}))
        for x in inputs:
            check_size(x)
        values = list(map(Value, inputs))
        results = root.forward(*values) if isinstance(root, Graph) else invoke(root, values, {})
    outputs = [value.tensor for value in leaves(results)]
    ends = [tensors if tensors[1:] else tensors[0] for tensors in (inputs, outputs)]
    model = Model(ends[0], ends[1], root.site.name, keys_by_name=True)
    if root.site.place.frozen:
        model.trainable = False
    if reader.notes:
        message = f"{root.site.name} was imported with these changes:{listing(reader.notes)}"
        warnings.warn(message, ConversionWarning, stacklevel=3)
    return model


def _placeholders(root: Layer, entry: Config, given: dict[str, Any]) -> list[Tensor]:
    entries = root.input_entries() if isinstance(root, Graph) else [entry]
    if not entries:
        raise IncompatibleWeightsError("it has no layers")
    names = [layer_name(e) if e["class_name"] == "InputLayer" else "input" for e in entries]
    if len(names) == len(given) == 1:  # Whatever its name, there is one input that it can mean.
        given = dict(zip(names, given.values(), strict=True))
    if unknown := given.keys() - set(names):
        raise ArgumentError(f"input_shapes names {sorted(unknown)}, but the inputs are {names}")
    built = root.build_input_shape if isinstance(root, Sequential) else None
    built = built or _built_shape(entry)
    return [
        _placeholder(name, own["config"], own["class_name"], given.get(name), built)
        for name, own in zip(names, entries, strict=True)
    ]


def _built_shape(entry: Config) -> Any:
    live: Any = entry.get("live")
    config = live.get_build_config() if hasattr(live, "get_build_config") else None
    return (config or entry.get("build_config") or {}).get("input_shape")


def _placeholder(name: str, config: Config, kind: str, given: Any, built: Any) -> Tensor:
    stored = plain(config.get("batch_shape") or config.get("batch_input_shape") or built)
    if given is None and not stored:
        raise HintError(
            f"it does not tell its input's shape. Pass input_shapes={{{name!r}: (None, ...)}}"
        )
    # Keras itself takes any number of rows, whatever the config says.
    shape = [None, *list(stored)[1:]] if given is None else plain(given)
    if not conforms(shape, list[Count | None]) or not 0 < len(shape) <= 32:
        error = IncompatibleWeightsError if given is None else ArgumentError
        raise error(f"the input {name!r} needs a shape of positive sizes or None, got {shape!r}")
    dtype = dtype_name(config.get("input_dtype") or config.get("dtype")) or "float32"
    if "float16" in dtype or (kind != "InputLayer" and "_from_" in dtype):
        dtype = "float32"
    try:
        return K.placeholder(shape, dtype, name)
    except DTypeError:
        raise IncompatibleWeightsError(
            f"its input {name!r} is of {dtype}, which nnops lacks"
        ) from None
