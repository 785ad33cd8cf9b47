"""Keras's recurrent layers in Keras 2 and 3 files, named arrays and live models."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import Arrays, Stored, from_mapping, natural_order
from nnops.interop.formats.keras_config import (
    KERAS_1,
    Architecture,
    CellSpec,
    LayerSpec,
    Place,
    check_gate_activation,
)
from nnops.interop.formats.keras_graph import Config, tensors_in
from nnops.interop.formats.keras_live import children, live_config
from nnops.interop.hdf5 import Hdf5
from nnops.interop.hints import Hints
from nnops.interop.layouts import layout
from nnops.interop.weights import (
    RESET_BEFORE,
    RUNS_FORWARDS,
    Cell,
    Found,
    Stack,
    refusal,
    unaccounted,
)

_CellArrays = list[Stored]  # the kernel, the recurrent kernel and perhaps the bias

_DIRECTION = re.compile(r"(?:^|/)(forward|backward)_[^/]*")
_CELL_SCOPE = re.compile(r"/(cell|(lstm|gru|simple_rnn)_cell(_\d+)?)$")
_PLAIN_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)?")
_PASSES_THROUGH = re.compile(r"(spatial_|gaussian_|alpha_)?dropout|gaussian_noise|input|identity")
_NEVER_BETWEEN = re.compile(r"global_|flatten|embedding|masking|softmax|text_vectorization")
_KERAS_1_MATRIX = re.compile(r"(.+)_U(_[ifcozrh])?(:0)?")
_COMPUTED_STATE = "you will pass h0 (and c0) to each call, since the model computes initial_state"
_LAYER_ALONE = "For the weights alone, pass the live layer or a file from save_weights"
_MASK = (
    "no step is masked, although the model makes a mask (Masking, mask_zero). For padded rows, "
    "put the padding last and pass lengths to each call"
)


def find_in_hdf5(file: Hdf5, model: Config | None, hints: Hints) -> list[Found]:
    """The RNNs of any Keras HDF5 file. `model` is the config that came with it, if one did."""
    for root in ("model_weights", ""):
        if file.names(root, "layer_names"):
            return _find_in_keras2(file, root, hints)
    if "nb_layers" in file.groups[""]:  # from before layers had names
        raise IncompatibleWeightsError("it is from Keras 1 or earlier, whose weights are not read")
    return _find_in_keras3(file, model, hints)


def find_in_arrays(arrays: Arrays, hints: Hints) -> list[Found]:
    """The RNNs among variables named `<layer>/kernel`, `recurrent_kernel` and `bias`."""
    cells = _named_cells(arrays.values())
    has_other_layers = sum(map(len, cells.values())) < len(arrays)

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        return has_other_layers or not _is_numbered_after(lower, upper)

    found = _without_config(cells, arrays, hints, in_order=False, may_intervene=may_intervene)
    return found + _find_keras1(arrays)


def find_in_layer(root: Any, hints: Hints, scope: str = "") -> list[Found]:
    """The RNNs of a live layer or model."""
    architecture = Architecture.of(live_config(root))

    def arrays_of(cell: CellSpec) -> _CellArrays:
        if not (values := cell.layer["live"].get_weights()):
            raise IncompatibleWeightsError("the layer has no weights yet. Build or call it first")
        return list(from_mapping(dict(enumerate(values))).values())

    found = []
    for rnn, spec in zip(
        _with_config(architecture.layers, arrays_of), architecture.layers, strict=True
    ):
        if any(settings.get("carries_state") for settings, _ in spec.directions):
            rnn = rnn.assuming("the state that it carries from its last call is not needed")
        found.append(replace(rnn, name=scope + rnn.name, after=rnn.after and scope + rnn.after))
    for place, layer in architecture.opaque.items():
        unseen = f"{layer['class_name']}.call runs the RNN once, on nothing but its input"
        for child in children(layer["live"]):
            names = (*place.names, child.name) if hasattr(child, "layers") else place.names
            inside = find_in_layer(child, hints, scope + "".join(f"{name}/" for name in names))
            found += [
                replace(rnn, ordered=False, in_graph=False).assuming(unseen) for rnn in inside
            ]
    return found


def _find_keras1(names: Iterable[str]) -> list[Found]:
    """Keras 1 has a `W`, `U` and `b` for each gate, named after their layer."""
    names = list(names)
    keys = filter(None, map(_KERAS_1_MATRIX.fullmatch, names))
    layers = [key[1] for key in keys if key[1] + "_W" + key[0][len(key[1]) + 2 :] in names]
    return [Found(name, refusal(KERAS_1)) for name in dict.fromkeys(layers)]


def _find_in_keras3(file: Hdf5, model: Config | None, hints: Hints) -> list[Found]:
    variables: dict[str, _CellArrays] = defaultdict(list)
    for name in sorted(file.arrays, key=natural_order):
        owner = name.rpartition("/vars/")[0] if "/vars/" in name else ""
        variables[owner.replace("_layer_checkpoint_dependencies", "layers")].append(
            file.arrays[name]
        )
    cells = {
        path: arrays
        for path, arrays in variables.items()
        if re.search(r"(^|/)cell(/cells/[^/]+)?$", path) or _PLAIN_CELL.fullmatch(_leaf(path))
    }
    found = []
    if model is not None:
        layers = Architecture.of(model).layers
        found = _with_config(layers, lambda cell: variables.get("/".join(cell.place.keys), []))
        known = {"/".join(cell.place.keys) for layer in layers for cell in layer.cells}
        cells = {path: arrays for path, arrays in cells.items() if path not in known}

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        # Layers are numbered within their class only, so any sibling that fits might lie between.
        container = lower.rpartition("/")[0]
        if not _is_numbered_after(lower, upper) or _leaf(container) not in ("layers", "cells"):
            return True
        if _leaf(container) == "cells":
            return False
        kernels = []
        for sibling in file.groups:
            if sibling.rpartition("/")[0] != container or any(
                _is_within(c, sibling) for c in cells
            ):
                continue
            shapes = [a.shape for n, a in file.arrays.items() if _is_within(n, sibling)]
            if _PASSES_THROUGH.match(_leaf(sibling)) or _NEVER_BETWEEN.match(_leaf(sibling)):
                continue
            if all(set(shape[-2:]) <= {width} for shape in shapes):
                return True
            kernels += [shape[-2:] for shape in shapes if len(shape) > 1]
        # One layer might lead away from this width, and another back to it.
        return all(any(kernel[end] == width for kernel in kernels) for end in (0, 1))

    unknown = _without_config(
        cells, file.arrays, hints, in_order=False, may_intervene=may_intervene
    )
    for index, rnn in enumerate(unknown):
        for path in (path for path in cells if _is_within(path, rnn.name)):
            name = file.text(f"{path}/vars", "name") or ""
            if name and not _PLAIN_CELL.fullmatch(name) and hints.rnn_mode is None:
                cause = (
                    f"its cell {name!r} may be a custom one. If it is Keras's own, pass rnn_mode"
                )
                unknown[index] = replace(rnn, read=refusal(cause))
    return found + unknown


def _find_in_keras2(file: Hdf5, root: str, hints: Hints) -> list[Found]:
    layers: dict[str, list[Stored]] = {}
    for name in file.names(root, "layer_names"):
        group = f"{root}/{name}".lstrip("/")
        own = file.names(group, "weight_names")
        layers[name] = [replace(file.arrays[f"{group}/{weight}"], name=weight) for weight in own]
    names = [array.name for weights in layers.values() for array in weights]
    if found := _find_keras1(names):
        return found
    cells = {name: _named_cells(weights) for name, weights in layers.items()}

    if text := file.text("", "model_config"):
        specs = Architecture.of(json.loads(text)).layers
        located: dict[Place, _CellArrays] = {}
        for name in layers:
            inside = {c.place: c for spec in specs for c in spec.cells if c.place.names[0] == name}
            if inside:
                located |= _match_cells(list(inside.values()), cells.pop(name))
        found = _with_config(specs, lambda cell: located.get(cell.place, []))

    bare = {}
    for name, inside_layer in cells.items():
        # The weights of a nested model lie in its group, under the scopes of its own layers.
        owners = [_layer_of(scope)[0] for scope in inside_layer]
        is_one_layer = len(set(owners)) == 1 and "stacked_rnn_cells" not in owners[0]
        for owner, (scope, arrays) in zip(owners, inside_layer.items(), strict=True):
            tail = scope.removeprefix(owner if is_one_layer else f"{name}/").lstrip("/")
            bare[f"{name}/{tail}".rstrip("/")] = arrays
    # A nested model lists its frozen layers last, so its order counts only if the names agree.
    orders = [
        list(dict.fromkeys(_layer_of(scope)[0] for scope in group)) for group in cells.values()
    ]
    in_order = all(order == sorted(order, key=natural_order) for order in orders)
    listing: list[Stored | None] = []
    for name, weights in layers.items():
        listing += weights or ([] if _PASSES_THROUGH.match(name) else [None])

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        ends = [
            a for s, arrays in bare.items() if _layer_of(s)[0] in (lower, upper) for a in arrays
        ]
        positions = [listing.index(array) for array in ends]
        return not in_order or max(positions) - min(positions) >= len(positions)

    version = file.text(root, "keras_version") or ""
    if version.startswith("1.") and not found:
        raise IncompatibleWeightsError(KERAS_1)
    return found + _without_config(bare, names, hints, in_order, may_intervene, version)


def _named_cells(weights: Iterable[Stored]) -> dict[str, _CellArrays]:
    scopes: dict[str, dict[str, Stored]] = defaultdict(dict)
    for weight in weights:
        scope, _, variable = re.sub(r":\d+$", "", weight.name).rpartition("/")
        # Where two cells share a scope, TensorFlow numbers the variables instead.
        if key := re.fullmatch(r"(kernel|recurrent_kernel|bias)(_\d+)?", variable):
            scopes[scope + (key[2] or "")][key[1]] = weight
        else:
            scopes[scope][variable] = weight
    order = {"kernel": 0, "recurrent_kernel": 1, "bias": 2}
    return {
        scope: [variables[name] for name in sorted(variables, key=lambda name: order.get(name, 3))]
        for scope, variables in scopes.items()
        if "recurrent_kernel" in variables
    }


def _match_cells(specs: list[CellSpec], cells: dict[str, _CellArrays]) -> dict[Place, _CellArrays]:
    """Pair the cells of one top-level layer with its arrays.

    Keras goes by position, with frozen weights last. But some versions do not move those, and a
    config does not always tell what was frozen, so scopes that name another order win.
    """
    if len(specs) != len(cells):
        return {}
    specs = sorted(specs, key=lambda spec: spec.place.frozen)
    scopes = dict(zip((spec.place for spec in specs), cells, strict=True))
    if not all(_could_be_scope_of(place, scope) for place, scope in scopes.items()):
        named: dict[Place, str] = {}
        # Longest names first, since `gru` would take the scope `gru_1` too.
        for place in sorted(scopes, key=lambda place: -len(place.names[-1])):
            free = (scope for scope in cells if scope not in named.values())
            if fitting := [scope for scope in free if _could_be_scope_of(place, scope)]:
                named[place] = fitting[0]
        scopes = named if len(named) == len(scopes) else scopes  # a layer may have been renamed
    return {place: cells[scope] for place, scope in scopes.items()}


def _could_be_scope_of(place: Place, scope: str) -> bool:
    ways = _DIRECTION.findall(scope)[-1:]
    sides = [key.removesuffix("_layer") for key in place.keys if key.endswith("ward_layer")]
    if ways and sides and ways != sides[-1:]:
        return False
    # TensorFlow numbers a scope whose name is taken.
    name = rf"(^|/){re.escape(place.names[-1])}(_\d+)*(/|$)"
    return len(place.names) == 1 or bool(re.search(name, scope))


def _with_config(
    layers: list[LayerSpec], arrays_of: Callable[[CellSpec], _CellArrays]
) -> list[Found]:
    counts, seen = Counter(layer.name for layer in layers), Counter[str]()
    found: list[Found] = []
    for layer in layers:
        seen[layer.name] += 1
        name = layer.name + (f"/call_{seen[layer.name]}" if counts[layer.name] > 1 else "")
        after = None if layer.after is None else found[layer.after].name
        read = partial(_read_layer, layer, arrays_of)
        found.append(Found(name, read, after, ordered=True, in_graph=True))
    return found


def _read_layer(layer: LayerSpec, arrays_of: Callable[[CellSpec], _CellArrays]) -> Stack:
    modes = {cell.mode() for cell in layer.cells}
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
            raise IncompatibleWeightsError(
                f"it is called with training=True, so its dropout is always on. {_LAYER_ALONE}"
            )
        expected = 3 if config.get("use_bias", True) else 2
        if len(arrays) != expected or arrays[1].shape[:1] != (config["units"],):
            raise IncompatibleWeightsError(
                f"the config calls for {expected} arrays and {config['units']} units, but the "
                f"weights have shapes {[array.shape for array in arrays]}"
            )
        cells.append(_decode(mode, arrays))
    config = layer.directions[0][0]
    return Stack(
        mode,
        [_with_constants(layer, mode, cells)],
        go_backwards=backwards[0],
        records_direction="go_backwards" in config,
        return_sequences=bool(config.get("return_sequences")),
        stateful=bool(config.get("stateful")),
        merge_mode=layer.merge_mode,
        assumed=(_COMPUTED_STATE,) * layer.arguments.has_computed_state
        + (_MASK,) * layer.is_masked,
    )


def _with_constants(layer: LayerSpec, mode: str, cells: list[Cell]) -> list[Cell]:
    """`cells`, starting from the call's constant state. Any other constant is refused."""
    constants = dict(layer.arguments.constants)
    state = constants.pop("initial_state", None)
    if np.all(constants.get("mask", False)):
        del constants["mask"]
    if constants:
        raise IncompatibleWeightsError(
            f"it is called with a constant {' and '.join(constants)}, which an op does not store. "
            f"{_LAYER_ALONE}"
        )
    if state is None:
        return cells
    fields, units = ("h0", "c0") if mode == "lstm" else ("h0",), cells[0].R.shape[1]
    if tensors_in(state) or layer.directions[0][0].get("stateful"):
        raise IncompatibleWeightsError(
            "it is called with a constant initial_state, but is stateful or has a computed state "
            f"too. {_LAYER_ALONE}"
        )
    rows = np.asarray(state, cells[0].R.dtype).reshape(len(cells), len(fields), -1, units)
    if (rows != rows[:, :, :1]).any():
        raise IncompatibleWeightsError(
            "its constant initial_state is not one state shared by every row of the batch. "
            f"{_LAYER_ALONE}"
        )
    if not rows.any():
        return cells
    states = [dict(zip(fields, own[:, 0], strict=True)) for own in rows]
    return [replace(cell, **own) for cell, own in zip(cells, states, strict=True)]


def _without_config(
    cells: dict[str, _CellArrays],
    all_names: Iterable[str],
    hints: Hints,
    in_order: bool,
    may_intervene: Callable[[str, str, int], bool],
    version: str = "",
) -> list[Found]:
    layers: dict[str, dict[bool, _CellArrays]] = defaultdict(dict)
    for scope, arrays in cells.items():
        name, backward = _layer_of(scope)
        layers[scope if backward in layers[name] else name][backward] = arrays
    found: list[Found] = []
    for name, directions in layers.items():
        arrays_by_direction = [directions[backward] for backward in sorted(directions)]
        width = next(iter(arrays_by_direction[0][0].shape), 0)
        after = found[-1].name if found and not may_intervene(found[-1].name, name, width) else None
        read: Callable[[], Stack] = partial(_read_bare, name, arrays_by_direction, hints, version)
        if extra := [n for arrays in arrays_by_direction for n in _strays(arrays, all_names)]:
            read = refusal(unaccounted(extra))
        found.append(Found(name, read, after, guessed=True, ordered=in_order))
    return found


def _strays(cell: _CellArrays, all_names: Iterable[str]) -> list[str]:
    """The variables of a cell, its sublayers and its layer that Keras's own cells do not have."""
    own = [array.name for array in cell]
    scope = _scope(own[0])
    layer = _CELL_SCOPE.sub("", scope)
    extra = [name for name in own[2:] if not re.search(r"(bias(_\d+)?|/\d+)(:\d+)?$", name)]
    return (
        extra
        + [
            name
            for name in all_names
            if (_scope(name).startswith(f"{scope}/") or _scope(name) == layer != scope)
            # An optimizer keeps its slots below a variable's name, and dropout has a seed.
            and not re.search(r"(kernel|bias)/|seed_generator|random_generator", name[len(layer) :])
        ]
    )


def _scope(variable: str) -> str:
    return variable.rpartition("/")[0].removesuffix("/vars")


def _read_bare(name: str, directions: list[_CellArrays], hints: Hints, version: str) -> Stack:
    """A layer of a weights-only file, whose settings are taken to be Keras's defaults."""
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
            check_gate_activation(hints.recurrent_activation)
    if hints.go_backwards is None and len(directions) == 1:
        assumed.append(RUNS_FORWARDS)
    if hints.bidirectional is None and len(directions) == 2 and "bidirectional" not in name:
        assumed.append(f"bidirectional=True: {name!r} is a Bidirectional, not two separate layers")
    cells = [_decode(mode, arrays) for arrays in directions]
    return Stack(mode, [cells], records_merge=False).assuming(*assumed)


def _is_cudnn_layer(arrays: _CellArrays) -> bool:
    # The only sign, and the one Keras goes by: both biases in one vector.
    return len(arrays) == 3 and arrays[2].shape == (2 * arrays[1].shape[-1],)


def _decode(mode: str, arrays: _CellArrays) -> Cell:
    kernel, recurrent, *bias = (array.read() for array in arrays)
    framework = "keras_cudnn" if _is_cudnn_layer(arrays) else "keras"
    return layout(framework, mode).decode(kernel, recurrent, bias[0] if bias else None)


def _layer_of(scope: str) -> tuple[str, bool]:
    """The name of the layer that owns the cell at `scope`, and whether that runs backwards."""
    directions = list(_DIRECTION.finditer(scope))
    if re.search(r"(/|stacked_rnn_)cells(_\d+)?/", scope):  # each is a layer by itself
        return scope, False
    if directions and (directions[-1].start() or directions[-1][0].endswith("_layer")):
        return scope[: directions[-1].start()], directions[-1][1] == "backward"
    return _CELL_SCOPE.sub("", scope), False


def _is_numbered_after(lower: str, upper: str) -> bool:
    same_stem = re.sub(r"_\d+$", "", lower) == re.sub(r"_\d+$", "", upper)
    return same_stem and natural_order(lower) < natural_order(upper)


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]


def _is_within(path: str, scope: str) -> bool:
    return not scope or f"{path}/".startswith(f"{scope}/")
