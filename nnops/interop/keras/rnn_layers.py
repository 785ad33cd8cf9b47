"""One recurrent layer of Keras in cuDNN's terms, from its config or from its weights alone."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import LazyArray
from nnops.interop.keras.config import Config, built_in_class, tensors_in
from nnops.interop.keras.rnn_calls import MODES, CellSpec, LayerSpec
from nnops.interop.rnn import Candidate, Cell, Hints, RNNStack, layout, refuse_extra
from nnops.interop.rnn.stack import PEEPHOLES, RESET_BEFORE, RUNS_FORWARDS

CellArrays = list[LazyArray]  # the kernel, the recurrent kernel and perhaps the bias

KERAS_1 = (
    "it is from Keras 1, whose weights are not read. If its inner_activation is sigmoid and it is "
    "no GRU, load and save it with Keras 2.2 first"
)
_COMPUTED_STATE = "you will pass h0 (and c0) to each call, since the model computes initial_state"
_CARRIED_STATE = "the state that it carries from its last call is not needed"
_MASK = (
    "no step is masked, although the model makes a mask (Masking, mask_zero). For padded rows, "
    "put the padding last and pass lengths to each call"
)


def with_config(
    layers: list[LayerSpec], arrays_of: Callable[[CellSpec], CellArrays]
) -> list[Candidate]:
    counts, seen = Counter(layer.name for layer in layers), Counter[str]()
    found: list[Candidate] = []
    for layer in layers:
        seen[layer.name] += 1
        name = layer.name + (f"/call_{seen[layer.name]}" if counts[layer.name] > 1 else "")
        after = None if layer.after is None else found[layer.after].name
        read = partial(_read_layer, layer, arrays_of)
        found.append(Candidate(name, read, after, ordered=True, in_graph=True))
    return found


def _read_layer(layer: LayerSpec, arrays_of: Callable[[CellSpec], CellArrays]) -> RNNStack:
    modes = {_mode(cell.layer) for cell in layer.cells}
    if len(modes) > 1:
        raise IncompatibleWeightsError(f"it mixes {sorted(modes)}; a cuDNN RNN has one mode")
    mode = modes.pop()
    backwards = [bool(config.get("go_backwards")) for config, _ in layer.directions]
    if len(backwards) == 2 and backwards != [False, True]:
        raise IncompatibleWeightsError("its forward layer has go_backwards, unlike cuDNN's")
    if len(layer.cells) > len(layer.directions):
        raise IncompatibleWeightsError(
            "each direction is a stack of its own, and cuDNN joins the directions at every layer"
        )
    cells = []
    for spec in layer.cells:
        config, arrays = spec.layer["config"], arrays_of(spec)
        if not arrays:
            raise IncompatibleWeightsError(
                "the file has no weights of its own for it, as when one layer or cell is used in "
                "two places. Pass the live model"
            )
        if layer.arguments.training and (config.get("dropout") or config.get("recurrent_dropout")):
            _refuse_call("training=True, so its dropout is always on")
        expected = 3 if config.get("use_bias", True) else 2
        if len(arrays) != expected or arrays[1].shape[:1] != (config["units"],):
            raise IncompatibleWeightsError(
                f"the config calls for {expected} arrays and {config['units']} units, but the "
                f"weights have shapes {[array.shape for array in arrays]}"
            )
        cells.append(decode(mode, arrays))
    config = layer.directions[0][0]
    doubts = {
        _COMPUTED_STATE: layer.arguments.has_computed_state,
        _MASK: layer.is_masked,
        _CARRIED_STATE: any(settings.get("carries_state") for settings, _ in layer.directions),
    }
    return RNNStack(
        mode,
        [_with_constants(layer, mode, cells)],
        go_backwards=backwards[0],
        records_direction="go_backwards" in config,
        return_sequences=bool(config.get("return_sequences")),
        stateful=bool(config.get("stateful")),
        merge_mode=layer.merge_mode,
        assumed=tuple(filter(doubts.get, doubts)),
    )


def _refuse_call(argument: str) -> None:
    remedy = "For the weights alone, pass the live layer or a file from save_weights"
    raise IncompatibleWeightsError(f"it is called with {argument}. {remedy}")


def _with_constants(layer: LayerSpec, mode: str, cells: list[Cell]) -> list[Cell]:
    """`cells`, starting from the call's constant state. Any other constant is refused."""
    constants = dict(layer.arguments.constants)
    state = constants.pop("initial_state", None)
    if np.all(constants.get("mask", False)):
        del constants["mask"]
    if constants:
        _refuse_call(f"a constant {' and '.join(constants)}, which an op does not store")
    if state is None:
        return cells
    if tensors_in(state) or layer.directions[0][0].get("stateful"):
        _refuse_call("a constant initial_state, but is stateful or has a computed state too")
    fields, units = ("h0", "c0") if mode == "lstm" else ("h0",), cells[0].R.shape[1]
    rows = np.asarray(state, cells[0].R.dtype).reshape(len(cells), len(fields), -1, units)
    if (rows != rows[:, :, :1]).any():
        _refuse_call("a constant initial_state that is not shared by every row of the batch")
    if not rows.any():
        return cells
    states = [dict(zip(fields, own[:, 0], strict=True)) for own in rows]
    return [replace(cell, **own) for cell, own in zip(cells, states, strict=True)]


def without_config(
    name: str, directions: list[CellArrays], extra: list[str], hints: Hints, version: str
) -> RNNStack:
    """A layer of a weights-only file, whose settings are taken to be Keras's defaults."""
    refuse_extra(extra)
    shapes = [array.shape for array in directions[0]]
    if len(shapes) not in (2, 3) or len(shapes[1]) != 2:
        raise IncompatibleWeightsError(
            f"expected a kernel, a recurrent kernel and a bias, found shapes {shapes}. "
            "Convolutional and custom cells, and peepholes, have no cuDNN equivalent"
        )
    units, columns = shapes[1]
    assumed = []
    if columns == units and hints.mode not in ("rnn_tanh", "rnn_relu"):
        hints = replace(hints, rnn_mode="rnn_tanh")
        assumed.append('rnn_mode="rnn_tanh", the default activation of SimpleRNN')
    mode = hints.mode_of(columns, units)
    if mode == "gru" and shapes[2:] == [(columns,)]:
        raise IncompatibleWeightsError(f"a GRU with reset_after=False {RESET_BEFORE}")
    if mode == "gru" and len(shapes) == 2:
        assumed.append("reset_after=True, which only a bias would show")
    if mode in ("lstm", "gru") and not _is_cudnn_layer(directions[0]):
        if hints.recurrent_activation is None:
            is_old = re.match(r"2\.[012]\b", version)
            caveat = f" (but Keras {version} defaulted to hard_sigmoid)" if is_old else ""
            assumed.append(f'recurrent_activation="sigmoid"{caveat} and activation tanh')
        else:
            _check_gate_activation(hints.recurrent_activation)
    if hints.go_backwards is None and len(directions) == 1:
        assumed.append(RUNS_FORWARDS)
    if hints.bidirectional is None and len(directions) == 2 and "bidirectional" not in name:
        assumed.append(f"bidirectional=True: {name!r} is a Bidirectional, not two separate layers")
    cells = [decode(mode, arrays) for arrays in directions]
    return RNNStack(mode, [cells], records_merge=False).assuming(*assumed)


def _is_cudnn_layer(arrays: CellArrays) -> bool:
    # The only sign, and the one Keras goes by: both biases in one vector.
    return len(arrays) == 3 and arrays[2].shape == (2 * arrays[1].shape[-1],)


def decode(mode: str, arrays: CellArrays) -> Cell:
    """The arrays of a plain layer or of a CuDNN one, in cuDNN's form."""
    framework = "keras_cudnn" if _is_cudnn_layer(arrays) else "keras"
    return layout(framework, mode).decode(*(array.read() for array in arrays))


def _mode(cell: Config) -> str:
    """cuDNN's mode for this cell, or the reason why there is none."""
    kind, config = cell["class_name"], cell["config"]
    if "Peephole" in kind:
        raise IncompatibleWeightsError(PEEPHOLES)
    if built_in_class(cell) not in MODES:
        raise IncompatibleWeightsError(f"{kind} is not one of Keras's plain LSTM, GRU or RNN cells")
    mode = MODES[kind]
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
    _check_gate_activation(config.get("recurrent_activation"))
    return mode


def _check_gate_activation(activation: object) -> None:
    if activation != "sigmoid":
        raise IncompatibleWeightsError(
            f"its recurrent_activation is {activation!r}; cuDNN's gates use the logistic sigmoid"
        )
