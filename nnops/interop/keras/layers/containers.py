"""Layers that call other layers: the two kinds of model, and `TimeDistributed`."""

import inspect
import math
from typing import Any

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, NNOpsError
from nnops.graph import Tensor
from nnops.graph.traversal import leaves, map_leaves, post_order
from nnops.interop.keras.config import Call, Config, TensorRef, calls_in, layer_name, tensors_in
from nnops.interop.keras.layers.base import Layer, PartReader, Value, as_value, converts
from nnops.interop.keras.layers.core import Dense, Input
from nnops.interop.keras.layers.operations import Operation
from nnops.interop.keras.settings import plain

MAX_ELEMENTS = 2**31  # of one tensor, leaving out the sizes that are unknown

# What follows a model's outputs only for the sake of `fit`.
_TRAINING_ONLY = ("AddLoss", "AddMetric")
_OPERATIONS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "InstanceProperty")


class _LayerError(IncompatibleWeightsError):
    """It names its layer already."""


def invoke(layer: Layer, args: list[Any], kwargs: Config) -> Any:
    """One call of `layer`. `training` and `mask` mean the same for all, and are dealt with here."""
    layer.site.source.count(1)
    try:
        if not isinstance(layer, Operation):
            kwargs = _given(kwargs)
            layer.training = kwargs.pop("training", None)
            layer.is_mask_passed = "mask" in kwargs
            if (masks := kwargs.pop("mask", None)) is not None:
                args = [_with_masks(args[0], masks), *args[1:]]
        outputs = layer.call(*args, **kwargs)
        for value in leaves(outputs):
            check_size(value.tensor)
    except _LayerError:
        raise
    except (NNOpsError, ValueError, TypeError, LookupError) as error:
        shapes = [v.tensor.shape for v in leaves(args) if isinstance(v, Value)]
        is_open = any(shape[1:] and shape[-1] is None for shape in shapes)
        remedy = ". If the source leaves a size open, pass input_shapes" if is_open else ""
        raise _LayerError(f"{layer.site}: {error}{remedy}") from error
    return outputs


def check_size(x: Tensor) -> None:
    if math.prod(size or 1 for size in x.shape) > MAX_ELEMENTS:
        raise IncompatibleWeightsError(f"the shape {x.shape} has over {MAX_ELEMENTS:,} elements")


def _given(kwargs: Config) -> Config:
    return {k: v for k, v in kwargs.items() if any(leaf is not None for leaf in leaves(v))}


def _with_masks(inputs: Any, masks: Any) -> Any:
    is_listed = isinstance(masks, list | dict) and any(isinstance(m, Value) for m in leaves(masks))
    remaining = iter(leaves(masks) if is_listed else [masks])

    def masked(value: Any) -> Any:
        if (mask := next(remaining, None)) is None:
            return value
        return Value(as_value(value).tensor, K.cast(as_value(mask).tensor, "bool"))

    return map_leaves(masked, inputs)


class Graph(Layer):
    """A model. The outermost one is run in place, and any other becomes a `Model` of its own."""

    layers: list[Config]

    def input_entries(self) -> list[Config]:
        """For each input, the layer whose config may tell its name, shape and dtype."""
        raise NotImplementedError

    def forward(self, *inputs: Value) -> Any:
        raise NotImplementedError

    def call(self, inputs: Any) -> Any:
        return self.scoped(self.forward, *map(as_value, leaves(inputs)))


@converts("Sequential")
class Sequential(Graph):
    build_input_shape: Any = None

    def read(self, reader: PartReader) -> None:
        # A live model lists a layer at each of its uses, and counts it once.
        self.parts = [
            reader.layer(*pair) for pair in self.site.place.members("layers", self.layers)
        ]

    def input_entries(self) -> list[Config]:
        first = self.parts[0] if self.parts else None
        return first.input_entries() if isinstance(first, Graph) else self.layers[:1]

    def forward(self, *inputs: Value) -> Any:
        result: Any = list(inputs) if inputs[1:] else inputs[0]
        for layer in self.parts:
            result = result if isinstance(layer, Input) else invoke(layer, [result], {})
        return result


@converts("Functional Model")
class Functional(Graph):
    input_layers: Any
    output_layers: Any

    def read(self, reader: PartReader) -> None:
        ends = {"input_layers": self.input_layers, "output_layers": self.output_layers}
        self.inputs, calls, self.outputs = calls_in({"layers": self.layers, **ends})
        self.calls = _in_keras_order(calls, self.outputs)
        used = {layer_name(call.layer) for call in self.calls}
        self.by_name: dict[str, Layer] = {}
        for entry, place in self.site.place.members("layers", self.layers):
            name, kind = layer_name(entry), entry["class_name"]
            if kind in _TRAINING_ONLY:
                reader.note(self.site, f"its {name}, which no output needs, is left out")
            elif name in used or kind not in _OPERATIONS:
                self.by_name[name] = reader.layer(entry, place)
        self.parts = list(self.by_name.values())
        for call in self.calls:
            layer = self.by_name[layer_name(call.layer)]
            if problem := _argument_problem(layer, *self._arguments(call, layer)):
                reader.refuse(layer.site, problem)

    def input_entries(self) -> list[Config]:
        entries = {layer_name(entry): entry for entry in self.layers}
        return [entries[ref.layer] for ref in self.inputs]

    def _arguments(self, call: Call, layer: Layer) -> tuple[list[Any], Config]:
        args, kwargs = plain(call.args), plain(call.kwargs)
        if not self.is_keras3:
            # Keras 2 stores the first argument alone: a tensor in a list, or several.
            is_wrapped = isinstance(args, list) and len(args) == 1
            is_whole = is_wrapped and not isinstance(layer, Operation)
            args = args if is_whole or layer.site.kind == "TensorFlowOpLayer" else [args]
        elif kwargs.get("training") is False and layer.records_training:
            del kwargs["training"]
        if not args and "inputs" in kwargs:
            args = [kwargs.pop("inputs")]
        return args, kwargs

    def forward(self, *inputs: Value) -> list[Value]:
        if len(inputs) != len(self.inputs):
            raise IncompatibleWeightsError(f"it has {len(self.inputs)} inputs, not {len(inputs)}")
        results = {(ref.layer, 0): [x] for ref, x in zip(self.inputs, inputs, strict=True)}

        def value_of(leaf: Any) -> Any:
            if isinstance(leaf, slice):
                return slice(*map(value_of, (leaf.start, leaf.stop, leaf.step)))
            if not isinstance(leaf, TensorRef):
                return leaf
            made = results.get((leaf.layer, leaf.call), [])
            if len(made) == 1 and isinstance(made[0].sizes, tuple) and leaf.output:
                return Value(made[0].tensor[leaf.output], sizes=made[0].sizes[leaf.output])
            if not 0 <= leaf.output < len(made):
                raise IncompatibleWeightsError(
                    f"{self.site} uses output {leaf.output} of call {leaf.call} of {leaf.layer!r}, "
                    "which nothing before it makes"
                )
            return made[leaf.output]

        for call in self.calls:
            layer = self.by_name[name := layer_name(call.layer)]
            args, kwargs = map_leaves(value_of, self._arguments(call, layer))
            results[name, call.index] = leaves(invoke(layer, args, kwargs))
        return list(map(value_of, self.outputs))


def _argument_problem(layer: Layer, args: list[Any], kwargs: Config) -> str | None:
    try:
        if isinstance(layer, Operation):
            layer.arguments(args, kwargs)
            return None
        given, signature = _given(kwargs), inspect.signature(layer.call)
        if not isinstance(given.pop("training", False), int):
            return "its call's training= is neither True nor False"
        given.pop("mask", None)
        if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            return None
        if unknown := given.keys() - signature.parameters.keys():
            return f"it is called with {', '.join(sorted(unknown))}, which is not known"
        signature.bind(*args, **given)
    except TypeError as error:
        return f"its call is not known ({error})"
    return None


def _in_keras_order(calls: list[Call], outputs: list[TensorRef]) -> list[Call]:
    """The calls that `outputs` need, farthest from them first.

    The order shows in the results, since attention takes the masks off its inputs.
    """
    by_key = {(layer_name(call.layer), call.index): call for call in calls}

    def makers(value: object) -> list[Call]:
        keys = [(ref.layer, ref.call) for ref in tensors_in(value)]
        return [by_key[key] for key in keys if key in by_key]

    needed = post_order(makers(outputs), lambda call: makers([call.args, call.kwargs]))
    depths: dict[Call, int] = {}
    layer_depths: dict[str, int] = {}
    for call in reversed(needed):
        name = layer_name(call.layer)
        depth = max(depths.get(call, 0), layer_depths.get(name, 0))
        depths[call] = layer_depths[name] = depth
        for maker in makers([call.args, call.kwargs]):
            depths[maker] = max(depth + 1, depths.get(maker, 0))
    return sorted(depths, key=lambda call: -depths[call])


@converts("TimeDistributed")
class TimeDistributed(Layer):
    layer: Config

    def read(self, reader: PartReader) -> None:
        self.parts = [reader.layer(self.layer, self.site.place.attribute("layer"))]

    def call(self, inputs: Any) -> Any:
        return self.scoped(self._on_steps, *map(as_value, leaves(inputs)))

    def _on_steps(self, *inputs: Value) -> list[Value]:
        inner, mask = self.parts[0], inputs[0].mask
        if inputs[0].tensor.ndim < 2:
            raise IncompatibleWeightsError(
                f"it is given shape {inputs[0].tensor.shape}, with no steps"
            )
        kept = None if self.since(3, 16) else mask
        batch, time = K.shape(inputs[0].tensor)[:2]

        def folded(x: Tensor) -> Tensor:
            return K.reshape(x, (batch * time, *K.shape(x)[2:]))

        def unfolded(y: Tensor) -> Tensor:
            return K.reshape(y, (batch, time, *K.shape(y)[1:]))

        def output_mask(own: Tensor | None) -> Tensor | None:
            if self.is_keras3:
                return kept
            if own is not None:
                return unfolded(own)
            return mask if mask is None or mask.ndim == 2 else K.any(mask, range(2, mask.ndim))

        if isinstance(inner, Dense):  # which treats any leading axes alike
            y = invoke(inner, [list(inputs)], {})
            return [Value(y.tensor, kept)]
        rows = [Value(folded(x.tensor), None if x.mask is None else folded(x.mask)) for x in inputs]
        outputs = leaves(invoke(inner, [rows if rows[1:] else rows[0]], {}))
        return [Value(unfolded(y.tensor), output_mask(y.mask)) for y in outputs]
