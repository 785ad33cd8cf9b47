"""A config as a tree of converters, with a list of all that is not known in it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_type_hints

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor
from nnops.interop.keras.config import (
    Config,
    Place,
    built_in_class,
    is_keras_module,
    layer_name,
    settings_of,
)
from nnops.interop.keras.layers import functions, operations, raw_operations
from nnops.interop.keras.layers.activations import Function
from nnops.interop.keras.layers.base import (
    LAYERS,
    MAX_CALLS,
    Layer,
    Penalty,
    Site,
    Source,
    anonymous,
)
from nnops.interop.keras.layers.operations import Operation
from nnops.interop.keras.settings import Activation, conforms, dtype_name, plain

MAX_DEPTH = 32  # of models and wrappers within each other

_COMMON = {
    *("name", "trainable", "dtype", "autocast", "dynamic"),
    *("batch_input_shape", "batch_shape", "input_dtype"),
    *("mask", "carries_state"),  # which `live_config` adds
}
# Any layer may have these, as long as they are off.
_OFF = {"quantization_config", "lora_rank", "lora_alpha", "sparse", "ragged"}
_NESTED = {"layers", "layer", "backward_layer", "cell", "cells", "input_layers", "output_layers"}
_HALVES = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")  # those of inputs, in old configs
_REGULARIZED = (
    *("kernel", "bias", "activity", "embeddings", "recurrent"),
    *("depthwise", "pointwise", "gamma", "beta"),
)


class _Unknown(Layer):
    """Stands for a layer that is refused, so that the rest can be read."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise IncompatibleWeightsError("it is not known")


class Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.problems: dict[str, list[str]] = {}  # the layers that have each one
        self.notes: dict[str, list[str]] = {}  # likewise, for what only training would miss
        self._shared: dict[object, Layer] = {}
        self._depth = self._count = 0

    def refuse(self, site: Site, problem: str) -> None:
        self.problems.setdefault(problem, []).append(str(site))

    def note(self, site: Site, what: str) -> None:
        self.notes.setdefault(what, []).append(str(site))

    def layer(self, entry: Config, place: Place) -> Layer:
        """The converter of one entry. A layer that is used in several models has one."""
        identity = id(entry["live"]) if "live" in entry else entry.get("shared_object_id")
        if identity is not None and (identity, layer_name(entry)) in self._shared:
            return self._shared[identity, layer_name(entry)]
        if self._depth > MAX_DEPTH:
            raise IncompatibleWeightsError(f"it nests layers over {MAX_DEPTH} deep")
        if self._count >= MAX_CALLS:  # An implied backward layer doubles what is inside it.
            raise IncompatibleWeightsError(f"it has over {MAX_CALLS:,} layers")
        self._count += 1
        self._depth += 1
        layer = self._read(entry, place)
        self._depth -= 1
        if identity is not None:
            self._shared[identity, layer_name(entry)] = layer
        return layer

    def _read(self, entry: Config, place: Place) -> Layer:
        kind, config = str(entry["class_name"]), settings_of(entry)
        place = replace(place, frozen=place.frozen or not config.get("trainable", True))
        site = Site(layer_name(entry) or kind, kind, place, self.source, live=entry.get("live"))
        if built_in_class(entry) is None:
            return self._unknown(site, "it is a custom class, whose code is not in the config")
        if kind == "Lambda":
            return self._unknown(site, "it holds Python code, which is never run")
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            symbol = str(config["function"])
            compute = operations.tensorflow_operation(symbol)
            return self._operation(site, compute, {}, f"tf.{symbol}")
        if kind == "TensorFlowOpLayer":
            name, compute, attributes, constants = raw_operations.read_node(config)
            return self._operation(site, compute, attributes, name, plain(constants))
        # Some operations have a layer's class name, such as `Add`, but none can be trainable.
        compute = operations.keras3_operation(kind)
        if self.source.is_keras3 and "trainable" not in config and (compute or kind not in LAYERS):
            own = {key: plain(config[key]) for key in config if key not in ("name", "mask")}
            return self._operation(site, compute, own, kind)
        if kind not in LAYERS:
            return self._unknown(site, "it is a custom layer, or one that is not supported")
        if kind == "Model" and "layers" not in config:
            return self._unknown(site, "it is a subclassed model, whose code is not in the config")
        if kind != "InputLayer":
            self._read_dtype(site, config.get("dtype"))
        if (settings := self._settings(LAYERS[kind], site, config)) is None:
            return _Unknown(site=site)
        layer = LAYERS[kind](site=site, **settings)
        layer.read(self)
        if config.get("carries_state"):
            self.note(site, "it starts from a zero state, not from that of its last call")
        return layer

    def _unknown(self, site: Site, problem: str) -> Layer:
        self.refuse(site, problem)
        return _Unknown(site=site)

    def _operation(
        self,
        site: Site,
        compute: Callable[..., Any] | None,
        settings: Config,
        label: str,
        constants: dict[int, Any] | None = None,
    ) -> Layer:
        if compute is None:
            return self._unknown(site, f"the operation {label} is not supported")
        if isinstance(settings.get("dtype"), dict):  # a policy, which some versions give to each
            del settings["dtype"]
        return Operation(site=site, compute=compute, settings=settings, constants=constants or {})

    def _read_dtype(self, site: Site, policy: object) -> None:
        name = dtype_name(policy)
        if name in ("float32", "float64"):
            site.dtype = name
        elif name in _HALVES:
            self.note(site, f"it computes in float32, not {name}")
        elif name is not None and name not in _WHOLE:
            self.refuse(site, f"its dtype {name!r} is quantized or not known")

    def _settings(self, cls: type, site: Site, config: Config) -> Config | None:
        """The values of `cls`'s fields, unless one that it needs is missing or refused."""
        hints, required = _fields(cls)
        settings, ignored = {}, LAYERS[site.kind].ignored.split()
        for key, stored in config.items():
            value = stored if key in _NESTED or key.endswith("_initializer") else plain(stored)
            subject, _, use = key.rpartition("_")
            if hints.get(key) is Activation:
                settings[key] = self._activation(site, key, value)
            elif key in hints and conforms(value, hints[key]):
                settings[key] = value
            elif key in hints or (key in _OFF and value):
                self.refuse(site, f"{key}={_brief(value)} is not supported")
            elif use == "regularizer":
                site.penalties[subject] = self._penalty(site, subject, value)
            elif use == "constraint":
                if value is not None:
                    self.note(site, f"its {key} is left out")
            elif use != "initializer" and key not in {*_COMMON, *_OFF, *ignored}:
                self.refuse(site, f"the setting {key}={_brief(value)} is not known")
        if missing := required - config.keys():
            self.refuse(site, f"its config lacks {', '.join(sorted(missing))}")
        return settings if required <= settings.keys() else None

    def _activation(self, site: Site, key: str, value: Any) -> Callable[[Tensor], Tensor]:
        found: Callable[[Tensor], Tensor] | None = None
        if isinstance(value, dict) and str(value.get("module")).startswith("tensorflow."):
            value = value["config"] if value.get("class_name") == "function" else value
        if isinstance(value, dict) and isinstance(value.get("config"), dict):
            inner = self.layer(value, site.place.attribute(key))
            found = inner.compute if isinstance(inner, Function) else None
        elif isinstance(value, str | None) and not _is_users(getattr(site.live, key, None)):
            found = functions.named_activation(value or "linear", self.source.is_keras3)
        if found is None:
            if isinstance(value, dict):
                is_function = value.get("class_name") == "function"
                value = value.get("config" if is_function else "class_name")
            self.refuse(site, f"{key}={_brief(value)} is a custom function, or not supported")
        return anonymous(found or K.linear)

    def _penalty(self, site: Site, subject: str, value: Any) -> Penalty:
        if value is None:
            return None
        is_plain = isinstance(value, dict) and built_in_class(value) in ("L1", "L2", "L1L2")
        if is_plain and subject in _REGULARIZED and LAYERS[site.kind].takes_penalties:
            return K.regularizers.L1L2(*(value["config"].get(key) or 0.0 for key in ("l1", "l2")))
        self.note(site, f"its {subject}_regularizer is left out")
        return None


def listing(found: dict[str, list[str]]) -> str:
    """A line for each finding, with the layers that it is about."""
    lines = []
    for what, sites in found.items():
        names = list(dict.fromkeys(sites))
        shown = [*names[:20], *([f"{len(names) - 20} more"] if names[20:] else [])]
        lines.append(f"\n  {', '.join(shown)}: {what}")
    return "".join(lines)


@functools.cache
def _fields(cls: Any) -> tuple[dict[str, Any], set[str]]:
    """The type of each setting of a converter, and the settings without a default."""
    hints = get_type_hints(cls, include_extras=True)
    fields = [field for field in dataclasses.fields(cls) if field.name != "site"]
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    return {field.name: hints[field.name] for field in fields}, required


def _is_users(function: object) -> bool:
    """A user's function may have the name of one of Keras's, and be another."""
    return not is_keras_module(getattr(function, "__module__", "keras"))


def _brief(value: object) -> str:
    return text if len(text := repr(value)) <= 60 else f"{text[:57]}..."
