"""The calls that a Keras 2 or 3 functional model makes, read from its config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class TensorRef:
    """One output of one call of a layer. Calls are counted from 0, within the model."""

    layer: str
    call: int
    output: int


@dataclass(frozen=True)
class Call:
    """A layer and its arguments, in which a tensor is a `TensorRef` and a constant is lists."""

    layer: Config
    index: int
    args: list[Any]
    kwargs: Config


def layer_name(layer: Config) -> str:
    return str(layer.get("name") or layer["config"].get("name", ""))


def tensors_in(value: object) -> list[TensorRef]:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, TensorRef) else []


def calls_in(model: Config) -> tuple[list[TensorRef], list[Call], list[TensorRef]]:
    """The model's inputs, its calls in an order in which they can run, and its outputs."""
    layers = {layer_name(layer): layer for layer in model["layers"]}
    nodes = {name: layer.get("inbound_nodes", []) for name, layer in layers.items()}
    is_keras3 = any("kwargs" in node for own in nodes.values() for node in own)
    first_call: dict[str, int] = {}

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

    for name, call, *_ in _references(
        [*nodes.values(), model["input_layers"], model["output_layers"]]
    ):
        first_call[name] = min(call, first_call.get(name, call))
    pending = {}
    for name, own in nodes.items():
        for index, node in enumerate(own):
            # Keras 2 lists the input tensors, and repeats the keywords in each.
            keywords = [ref[3] for ref in _references(node) if ref[3:]]
            args, kwargs = (node["args"], [node["kwargs"]]) if is_keras3 else (node, keywords)
            pending[name, index] = Call(
                layers[name], index, parse(args), parse((kwargs or [{}])[0])
            )
    calls: list[Call] = []

    def schedule(key: tuple[str, int]) -> None:
        if call := pending.pop(key, None):
            for tensor in tensors_in([call.args, call.kwargs]):
                schedule((tensor.layer, tensor.call))
            calls.append(call)

    for key in list(pending):
        schedule(key)
    inputs, outputs = parse(model["input_layers"]), parse(model["output_layers"], is_output=True)
    return tensors_in(inputs), calls, tensors_in(outputs)


def _is_reference(value: Any) -> bool:
    return len(value) >= 3 and isinstance(value[0], str) and isinstance(value[1], int)


def _references(value: Any) -> Iterator[Any]:
    """Each `[layer, call, output, ...]` in `value`, and in the keywords that follow those."""
    if isinstance(value, list | tuple) and _is_reference(value):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)
