"""A Keras 2 or 3 config: its layers, where their weights are, and the calls that a model makes.

The config is only ever read as data: no class that it names is looked up or built.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nnops.graph.traversal import leaves, nested, post_order

Config = dict[str, Any]

DIRECTION = re.compile(r"(?:^|/)(forward|backward)_[^/]*")
_WORD_BREAK = r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])"


@dataclass(frozen=True)
class TensorRef:
    """One output of one call of a layer. Calls are counted from 0, within the model."""

    layer: str
    call: int
    output: int


@dataclass(frozen=True, eq=False)
class Call:
    """A layer and its arguments, in which a tensor is a `TensorRef` and a constant is lists."""

    layer: Config
    index: int
    args: list[Any]
    kwargs: Config


@dataclass(frozen=True)
class Place:
    """Where a layer sits in its model, in the terms of each kind of file."""

    names: tuple[str, ...] = ()  # layer names, which Keras 2 files use
    keys: tuple[str, ...] = ()  # attributes and numbered class names, which Keras 3 files use
    frozen: bool = False

    def attribute(self, name: str) -> "Place":
        return replace(self, keys=(*self.keys, name))

    def members(self, attribute: str, layers: list[Config]) -> Iterator[tuple[Config, "Place"]]:
        counts: Counter[str] = Counter()
        for layer in layers:
            key = snake_case(layer["class_name"])
            counts[key] += 1
            key += f"_{counts[key] - 1}" if counts[key] > 1 else ""
            names = self.names if attribute == "cells" else (*self.names, layer_name(layer))
            frozen = self.frozen or not settings_of(layer).get("trainable", True)
            yield layer, Place(names, (*self.keys, attribute, key), frozen)

    def could_be_named(self, scope: str) -> bool:
        """Whether the variables of the layer here might have this scope in a Keras 2 file."""
        ways = DIRECTION.findall(scope)[-1:]
        sides = [key.removesuffix("_layer") for key in self.keys if key.endswith("ward_layer")]
        if ways and sides and ways != sides[-1:]:
            return False
        # TensorFlow numbers a scope whose name is taken.
        name = rf"(^|/){re.escape(self.names[-1])}(_\d+)*(/|$)"
        return len(self.names) == 1 or bool(re.search(name, scope))


def snake_case(name: str) -> str:
    return re.sub(_WORD_BREAK, "_", name).lower()


def is_keras_module(name: str) -> bool:
    return name.partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def built_in_class(layer: Config) -> str | None:
    """The layer's class, unless that is a custom one."""
    return layer["class_name"] if is_keras_module(layer.get("module", "keras") or "") else None


def settings_of(layer: Config) -> Config:
    """The layer's own config. Before Keras 2.2.3, a Sequential's is just the list of its layers."""
    return {"layers": layer["config"]} if isinstance(layer["config"], list) else layer["config"]


def layer_name(layer: Config) -> str:
    return str(layer.get("name") or settings_of(layer).get("name", ""))


def tensors_in(value: object) -> list[TensorRef]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, TensorRef)]


def both_directions(bidirectional: Config, place: Place) -> list[tuple[Config, Place]]:
    """The two layers of a `Bidirectional`. Its config may leave the second one implied."""
    forward = bidirectional["layer"]
    mirrored = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
    backward = bidirectional.get("backward_layer") or {**forward, "config": mirrored}
    return [
        (forward, place.attribute("forward_layer")),
        (backward, place.attribute("backward_layer")),
    ]


def calls_in(model: Config) -> tuple[list[TensorRef], list[Call], list[TensorRef]]:
    """The model's inputs, its calls in an order in which they can run, and its outputs."""
    layers = {layer_name(layer): layer for layer in model["layers"]}
    nodes = {name: layer.get("inbound_nodes", []) for name, layer in layers.items()}
    is_keras3 = any("kwargs" in node for own in nodes.values() for node in own)
    ends = model["input_layers"], model["output_layers"]
    first_call = dict(sorted((tuple(r[:2]) for r in _references([nodes, ends])), reverse=True))

    def parse(value: Any, is_output: bool = False) -> Any:
        if isinstance(value, dict):
            if value.get("class_name") == "__keras_tensor__":
                return parse(value["config"]["keras_history"])
            if value.get("class_name") in ("__tensor__", "__numpy__", "__tuple__"):
                return parse(value["config"]["value"] if "config" in value else value["items"])
            # Keras passes a dict's tensors in the order of their keys.
            return {key: parse(value[key], is_output) for key in sorted(value)}
        if not isinstance(value, list | tuple):
            return value
        if _is_reference(value) and value[0] == "_CONSTANT_VALUE":
            return parse(value[2])
        if not _is_reference(value) or value[0] not in layers:
            return [parse(item, is_output) for item in value]
        name, call, output = value[:3]
        # A nested model's own construction may count as its first call: in Keras 3 among the
        # outputs only, and in Keras 2 everywhere. Some tensor comes from each real call.
        if is_keras3:
            call -= is_output and "input_layers" in layers[name]["config"]
        else:
            call -= first_call[name]
        return TensorRef(name, call if len(nodes[name]) > 1 else 0, output)

    calls = {}
    for name, own in nodes.items():
        for index, node in enumerate(own):
            # Keras 2 lists the input tensors, and repeats the keywords in each.
            keywords = (ref[3] for ref in _references(node) if ref[3:])
            args = node["args"] if is_keras3 else node
            kwargs: Config = node["kwargs"] if is_keras3 else next(keywords, {})
            calls[name, index] = Call(layers[name], index, parse(args), parse(kwargs))

    def needs(call: Call) -> list[Call]:
        keys = [(tensor.layer, tensor.call) for tensor in tensors_in([call.args, call.kwargs])]
        return [calls[key] for key in keys if key in calls]

    ordered = post_order(calls.values(), needs)
    return tensors_in(parse(ends[0])), ordered, tensors_in(parse(ends[1], is_output=True))


def _is_reference(value: Any) -> bool:
    return len(value) >= 3 and isinstance(value[0], str) and isinstance(value[1], int)


def _references(value: Any) -> Iterator[Any]:
    """Each `[layer, call, output, ...]` in `value`, and in the keywords that follow those."""
    return (x for x in nested(value) if isinstance(x, list | tuple) and _is_reference(x))
