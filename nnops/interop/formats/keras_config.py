"""The recurrent layers in a Keras 2 or 3 model config, and which of them feeds which.

The config is only ever read as data: no class that it names is looked up or built.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from nnops.errors import IncompatibleWeightsError
from nnops.interop.formats.keras_graph import Config, calls_in, layer_name, tensors_in
from nnops.interop.weights import PEEPHOLES, RESET_BEFORE

KERAS_1 = (
    "it is from Keras 1, whose weights are not read. If its inner_activation is sigmoid and it is "
    "no GRU, load and save it with Keras 2.2 first"
)
_MAX_CALLS = 100_000  # nested models multiply them
_MODES = {
    **dict.fromkeys(("LSTM", "CuDNNLSTM", "LSTMCell"), "lstm"),
    **dict.fromkeys(("GRU", "CuDNNGRU", "GRUCell"), "gru"),
    **dict.fromkeys(("SimpleRNN", "SimpleRNNCell"), "rnn"),
}
# Layers that pass their input on unchanged outside training.
_TRANSPARENT = {
    *("InputLayer", "Identity", "ActivityRegularization"),
    *("Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
}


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
            key = _snake_case(layer["class_name"])
            counts[key] += 1
            key += f"_{counts[key] - 1}" if counts[key] > 1 else ""
            is_cell = attribute == "cells"
            yield (
                layer,
                Place(
                    self.names if is_cell else (*self.names, layer_name(layer)),
                    (*self.keys, attribute, key),
                    self.frozen or not layer["config"].get("trainable", True),
                ),
            )


@dataclass(frozen=True)
class CellSpec:
    """One cell's class and settings, and where its arrays are."""

    layer: Config
    place: Place

    def mode(self) -> str:
        """cuDNN's mode for this cell, or the reason why there is none."""
        kind, config = self.layer["class_name"], self.layer["config"]
        if "Peephole" in kind:
            raise IncompatibleWeightsError(PEEPHOLES)
        if _built_in_class(self.layer) not in _MODES:
            raise IncompatibleWeightsError(
                f"{kind} is not one of Keras's plain LSTM, GRU or RNN cells"
            )
        mode = _MODES[kind]
        if kind.startswith("CuDNN"):
            return mode
        if "output_dim" in config:
            raise IncompatibleWeightsError(KERAS_1)
        activation = config.get("activation", "tanh")
        if mode == "rnn" and activation in ("tanh", "relu"):
            return f"rnn_{activation}"
        if activation != "tanh":
            allowed = "tanh or relu" if mode == "rnn" else "tanh"
            raise IncompatibleWeightsError(f"its activation is {activation!r}; cuDNN has {allowed}")
        if mode == "gru" and not config.get("reset_after", False):
            raise IncompatibleWeightsError(f"a GRU with reset_after=False {RESET_BEFORE}")
        check_gate_activation(config.get("recurrent_activation"))
        return mode


_Direction = tuple[Config, list[CellSpec]]  # its settings and its cells, several if stacked


@dataclass(frozen=True)
class Arguments:
    """What a call is given besides its input."""

    training: bool = False
    has_computed_state: bool = False  # another layer gives its `initial_state`
    constants: Config = field(default_factory=dict)  # by name, as the config has them


@dataclass(frozen=True)
class LayerSpec:
    """One call of a recurrent layer of one or two directions."""

    name: str
    directions: list[_Direction]
    merge_mode: str | None
    after: int | None  # the call whose output sequence is, unchanged, this one's input
    arguments: Arguments
    is_masked: bool  # a mask was made before it, and so may reach it

    @property
    def cells(self) -> list[CellSpec]:
        return [cell for _, cells in self.directions for cell in cells]


@dataclass(frozen=True)
class _Flow:
    """What is known of a tensor. Calls of RNNs go by their index in `Architecture.layers`."""

    output_of: int | None = None  # the call whose output sequence it is, unchanged
    upstream: frozenset[int] = frozenset()  # the calls that it depends on
    is_input: bool = False  # of the whole model


@dataclass
class Architecture:
    layers: list[LayerSpec] = field(default_factory=list)
    opaque: dict[Place, Config] = field(default_factory=dict)  # custom layers, which may hide RNNs
    _has_mask: bool = False  # among the layers visited so far
    _calls: int = 0

    @classmethod
    def of(cls, model: Config) -> "Architecture":
        architecture = cls()
        architecture._visit(model, Place(), [], Arguments())
        return architecture

    def _visit(
        self, layer: Config, place: Place, inputs: list[_Flow], arguments: Arguments
    ) -> list[_Flow]:
        """Record the RNNs that one call of `layer` runs, and give its leading outputs."""
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise IncompatibleWeightsError(f"it makes over {_MAX_CALLS:,} calls of layers")
        kind, config = _built_in_class(layer), layer["config"]
        if isinstance(config, list):  # a Sequential before Keras 2.2.3
            config = {"layers": config}
        if kind in ("Functional", "Model") and "layers" in config:
            return self._visit_graph(config, place, inputs, arguments)
        if kind == "Sequential":
            for child, child_place in place.members("layers", config["layers"]):
                inputs = self._visit(child, child_place, inputs, arguments)
            return inputs
        if kind == "TimeDistributed":
            return self._visit(config["layer"], place.attribute("layer"), inputs, arguments)
        flow = _Flow(inputs[0].output_of if inputs else None, _upstream(inputs))
        if kind == "Bidirectional":
            forward = config["layer"]
            mirrored = {
                **forward["config"],
                "go_backwards": not forward["config"].get("go_backwards"),
            }
            backward = config.get("backward_layer") or {**forward, "config": mirrored}
            directions = [
                _direction(forward, place.attribute("forward_layer")),
                _direction(backward, place.attribute("backward_layer")),
            ]
        elif "go_backwards" in config and (
            {"units", "cell", "filters", "output_dim"} & set(config)
        ):
            directions = [_direction(layer, place)]
        elif kind in _MODES:  # a bare cell
            directions = [({"return_sequences": True}, [CellSpec(layer, place)])]
        else:
            if kind is None or kind == "Model":
                self.opaque[place] = layer
            self._has_mask |= kind == "Masking" or any(map(config.get, ("mask_zero", "mask")))
            is_linear = kind == "Activation" and config.get("activation") == "linear"
            is_noisy = arguments.training and any(map(config.get, ("rate", "stddev")))
            passes = is_linear or (kind in _TRANSPARENT and not is_noisy)
            return inputs[:1] if passes else [_Flow(None, flow.upstream)]
        if not all(state.is_input for state in inputs[1:]):
            arguments, flow = (
                replace(arguments, has_computed_state=True),
                _Flow(None, flow.upstream),
            )
        name = "/".join(place.names) or layer_name(layer)
        settings, cells = directions[0]
        if len(directions) == 2 or len(cells) == 1:
            merge_mode = config.get("merge_mode", "concat")
            return [self._add(name, directions, merge_mode, flow, arguments)]
        for depth, cell in enumerate(cells):  # stacked cells are layers like any others
            own = settings | ({"go_backwards": False} if depth else {})
            own |= {"return_sequences": True} if depth < len(cells) - 1 else {}
            share = arguments
            if states := arguments.constants.get("initial_state"):
                constants = arguments.constants | {"initial_state": states[depth]}
                share = replace(arguments, constants=constants)
            flow = self._add(f"{name}/cell_{depth}", [(own, [cell])], "concat", flow, share)
        return [flow]

    def _add(
        self,
        name: str,
        directions: list[_Direction],
        merge_mode: str | None,
        flow: _Flow,
        arguments: Arguments,
    ) -> _Flow:
        after = flow.output_of
        if after is not None:
            # A time-major layer would read a batch-major one's rows as its steps.
            pair = self.layers[after].directions[0][0], directions[0][0]
            after = after if len({bool(each.get("time_major")) for each in pair}) == 1 else None
        spec = LayerSpec(name, directions, merge_mode, after, arguments, self._has_mask)
        # Like calls side by side, as in a Siamese model, are one RNN given several inputs.
        twins = [
            index
            for index, other in enumerate(self.layers)
            if index not in flow.upstream and replace(other, is_masked=spec.is_masked) == spec
        ]
        index = twins[0] if twins else len(self.layers)
        self.layers[index : index + 1] = [spec]
        return _Flow(index, flow.upstream | {index})

    def _visit_graph(
        self, config: Config, place: Place, inputs: list[_Flow], arguments: Arguments
    ) -> list[_Flow]:
        entries, calls, exits = calls_in(config)
        places = {layer_name(layer): at for layer, at in place.members("layers", config["layers"])}
        if len(inputs) != len(entries):  # the outermost model has none
            inputs = [_Flow(None, _upstream(inputs), not inputs)] * len(entries)
        results = {(ref.layer, 0): [flow] for ref, flow in zip(entries, inputs, strict=True)}

        def flows(value: object) -> list[_Flow]:
            known = [(results[ref.layer, ref.call], ref.output) for ref in tensors_in(value)]
            return [
                all_[at] if at < len(all_) else _Flow(None, _upstream(all_)) for all_, at in known
            ]

        for call in calls:
            given = {key: value for key, value in call.kwargs.items() if value is not None}
            training = arguments.training or bool(given.pop("training", False))
            if tensors_in(given.get("mask")):
                self._has_mask = bool(given.pop("mask"))
            # Only a mask passes from the call of a model to those inside it.
            constants = {key: value for key, value in arguments.constants.items() if key == "mask"}
            constants |= {key: value for key, value in given.items() if not _is_symbolic(value)}
            name = layer_name(call.layer)
            results[name, call.index] = self._visit(
                call.layer,
                places[name],
                flows([call.args, given]),
                Arguments(training, False, constants),
            )
        return flows(exits)


def _upstream(flows: list[_Flow]) -> frozenset[int]:
    return frozenset().union(*(flow.upstream for flow in flows))


def _is_symbolic(value: object) -> bool:
    """Whether `value` is made of the model's tensors alone."""
    return all(map(_is_symbolic, value)) if isinstance(value, list) else bool(tensors_in(value))


def check_gate_activation(activation: Any) -> None:
    if activation != "sigmoid":
        raise IncompatibleWeightsError(
            f"its recurrent_activation is {activation!r}; cuDNN's gates use the logistic sigmoid"
        )


def _direction(layer: Config, place: Place) -> _Direction:
    place = place.attribute("cell")
    cell = layer["config"]["cell"] if _built_in_class(layer) == "RNN" else layer
    if _built_in_class(cell) == "StackedRNNCells":
        members = place.members("cells", cell["config"]["cells"])
        return layer["config"], [CellSpec(*member) for member in members]
    return layer["config"], [CellSpec(cell, place)]


def _built_in_class(layer: Config) -> str | None:
    package = (layer.get("module", "keras") or "").partition(".")[0]
    return layer["class_name"] if package in ("keras", "tf_keras", "tensorflow") else None


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
