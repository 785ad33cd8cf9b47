"""The calls of recurrent layers that a Keras model makes, and which of them feeds which."""

from dataclasses import dataclass, field, replace
from typing import Self

from nnops.errors import IncompatibleWeightsError
from nnops.interop.keras.config import (
    Config,
    Place,
    TensorRef,
    both_directions,
    built_in_class,
    calls_in,
    layer_name,
    settings_of,
    tensors_in,
)

_MAX_CALLS = 100_000  # nested models multiply them
MODES = {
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
class CellSpec:
    """One cell's class and settings, and where its arrays are."""

    layer: Config
    place: Place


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
    """What is known of a tensor. Calls of RNNs go by their index in `ModelSpec.layers`."""

    output_of: int | None = None  # the call whose output sequence it is, unchanged
    upstream: frozenset[int] = frozenset()  # the calls that it depends on
    is_input: bool = False  # of the whole model


@dataclass
class ModelSpec:
    layers: list[LayerSpec] = field(default_factory=list)
    opaque: dict[Place, Config] = field(default_factory=dict)  # custom layers, which may hide RNNs
    _has_mask: bool = False  # among the layers visited so far
    _calls: int = 0

    @classmethod
    def of(cls, model: Config) -> Self:
        spec = cls()
        spec._visit(model, Place(), [], Arguments())
        return spec

    def _visit(
        self, layer: Config, place: Place, inputs: list[_Flow], arguments: Arguments
    ) -> list[_Flow]:
        """Record the RNNs that one call of `layer` runs, and give its leading outputs."""
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise IncompatibleWeightsError(f"it makes over {_MAX_CALLS:,} calls of layers")
        kind, config = built_in_class(layer), settings_of(layer)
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
            directions = [_direction(*way) for way in both_directions(config, place)]
        elif "go_backwards" in config and {"units", "cell", "filters", "output_dim"} & set(config):
            directions = [_direction(layer, place)]
        elif kind in MODES:  # a bare cell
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
            arguments = replace(arguments, has_computed_state=True)
            flow = _Flow(None, flow.upstream)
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
        likes = (
            i for i, old in enumerate(self.layers) if replace(old, is_masked=spec.is_masked) == spec
        )
        index = next((i for i in likes if i not in flow.upstream), len(self.layers))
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

        def flow_of(tensor: TensorRef) -> _Flow:
            known = results[tensor.layer, tensor.call]
            return (known[tensor.output :] or [_Flow(None, _upstream(known))])[0]

        for call in calls:
            given = {key: value for key, value in call.kwargs.items() if value is not None}
            training = arguments.training or bool(given.pop("training", False))
            if tensors_in(given.get("mask")):
                self._has_mask = bool(given.pop("mask"))
            # Only a mask passes from the call of a model to those inside it.
            constants = {key: value for key, value in arguments.constants.items() if key == "mask"}
            constants |= {key: value for key, value in given.items() if not _is_symbolic(value)}
            name, own = layer_name(call.layer), Arguments(training, False, constants)
            flows = list(map(flow_of, tensors_in([call.args, given])))
            results[name, call.index] = self._visit(call.layer, places[name], flows, own)
        return list(map(flow_of, exits))


def _upstream(flows: list[_Flow]) -> frozenset[int]:
    return frozenset().union(*(flow.upstream for flow in flows))


def _is_symbolic(value: object) -> bool:
    """Whether `value` is made of the model's tensors alone."""
    return all(map(_is_symbolic, value)) if isinstance(value, list) else bool(tensors_in(value))


def _direction(layer: Config, place: Place) -> _Direction:
    place = place.attribute("cell")
    cell = layer["config"]["cell"] if built_in_class(layer) == "RNN" else layer
    is_stacked = built_in_class(cell) == "StackedRNNCells"
    members = place.members("cells", cell["config"]["cells"]) if is_stacked else [(cell, place)]
    return layer["config"], [CellSpec(*member) for member in members]
