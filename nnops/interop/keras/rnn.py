"""Keras's recurrent layers in Keras 2 and 3 files, named arrays and live models."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from posixpath import basename, dirname
from typing import TYPE_CHECKING

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import Arrays, LazyArray, from_mapping, natural_order
from nnops.interop.keras.config import DIRECTION, Place
from nnops.interop.keras.files import KerasFile
from nnops.interop.keras.live import children, live_config
from nnops.interop.keras.rnn_calls import CellSpec, ModelSpec
from nnops.interop.keras.rnn_layers import KERAS_1, CellArrays, with_config, without_config
from nnops.interop.refusals import HintError, refuse
from nnops.interop.rnn import Candidate, Hints

if TYPE_CHECKING:
    from keras import Layer

_CELL_SCOPE = re.compile(r"/(cell|(lstm|gru|simple_rnn)_cell(_\d+)?)$")
_PLAIN_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)?")
_PASSES_THROUGH = re.compile(r"(spatial_|gaussian_|alpha_)?dropout|gaussian_noise|input|identity")
_NEVER_BETWEEN = re.compile(r"global_|flatten|embedding|masking|softmax|text_vectorization")
# An optimizer keeps its slots below a variable's name, and dropout has a seed.
_NO_WEIGHT = re.compile(r"(kernel|bias)/|seed_generator|random_generator")
_KERAS_1_MATRIX = re.compile(r"(.+)_U(?:_[ifcozrh])(?::0)?")


def find_in_file(file: KerasFile, hints: Hints) -> list[Candidate]:
    if (layers := file.by_layer()) is not None:
        return _find_in_keras2(file, layers, hints)
    if "nb_layers" in file.groups[""]:  # from before layers had names
        raise IncompatibleWeightsError("it is from Keras 1 or earlier, whose weights are not read")
    return _find_in_keras3(file, hints)


def find_in_arrays(arrays: Arrays, hints: Hints) -> list[Candidate]:
    """The RNNs among variables named `<layer>/kernel`, `recurrent_kernel` and `bias`."""
    cells = _named_cells(arrays.values())
    has_other_layers = sum(map(len, cells.values())) < len(arrays)

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        return has_other_layers or not _is_numbered_after(lower, upper)

    # Keras 1 has a recurrent matrix `U` for each gate, named after its layer.
    old = dict.fromkeys(key[1] for key in map(_KERAS_1_MATRIX.fullmatch, arrays) if key)
    found = [Candidate(name, partial(refuse, KERAS_1)) for name in old]
    return _find_by_scope(cells, arrays, hints, may_intervene) + found


def find_in_layer(root: "Layer", hints: Hints, scope: str = "") -> list[Candidate]:
    """The RNNs of a live layer or model."""
    model = ModelSpec.of(live_config(root))

    def arrays_of(cell: CellSpec) -> CellArrays:
        if not (values := cell.layer["live"].get_weights()):
            raise IncompatibleWeightsError("the layer has no weights yet. Build or call it first")
        return list(from_mapping(dict(enumerate(values))).values())

    found = [
        replace(rnn, name=scope + rnn.name, after=rnn.after and scope + rnn.after)
        for rnn in with_config(model.layers, arrays_of)
    ]
    for place, layer in model.opaque.items():
        unseen = f"{layer['class_name']}.call runs the RNN once, on nothing but its input"
        for child in children(layer["live"]):
            names = (*place.names, child.name) if hasattr(child, "layers") else place.names
            for rnn in find_in_layer(child, hints, scope + "".join(f"{name}/" for name in names)):
                found.append(replace(rnn, ordered=False, in_graph=False).assuming(unseen))
    return found


def _find_in_keras3(file: KerasFile, hints: Hints) -> list[Candidate]:
    variables = file.by_owner()
    cells = {
        path: arrays
        for path, arrays in variables.items()
        if re.search(r"(^|/)cell(/cells/[^/]+)?$", path) or _PLAIN_CELL.fullmatch(basename(path))
    }
    found = []
    if file.config is not None:
        layers = ModelSpec.of(file.config).layers
        found = with_config(layers, lambda cell: variables.get("/".join(cell.place.keys), []))
        known = {"/".join(cell.place.keys) for layer in layers for cell in layer.cells}
        cells = {path: arrays for path, arrays in cells.items() if path not in known}

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        # Layers are numbered within their class only, so any sibling that fits might lie between.
        container = dirname(lower)
        if not _is_numbered_after(lower, upper) or basename(container) not in ("layers", "cells"):
            return True
        if basename(container) == "cells":
            return False
        kernels = []
        for sibling in file.groups:
            if dirname(sibling) != container or any(_is_within(cell, sibling) for cell in cells):
                continue
            if _PASSES_THROUGH.match(basename(sibling)) or _NEVER_BETWEEN.match(basename(sibling)):
                continue
            shapes = [a.shape for n, a in file.arrays.items() if _is_within(n, sibling)]
            if all(set(shape[-2:]) <= {width} for shape in shapes):
                return True
            kernels += [shape[-2:] for shape in shapes if len(shape) > 1]
        # One layer might lead away from this width, and another back to it.
        return all(any(kernel[end] == width for kernel in kernels) for end in (0, 1))

    for rnn in _find_by_scope(cells, file.arrays, hints, may_intervene):
        for path in (path for path in cells if _is_within(path, rnn.name)):
            name = file.text(f"{path}/vars", "name") or ""
            if name and not _PLAIN_CELL.fullmatch(name) and hints.rnn_mode is None:
                cause = (
                    f"its cell {name!r} may be a custom one. If it is Keras's own, pass rnn_mode"
                )
                rnn = replace(rnn, read=partial(refuse, cause, HintError))
        found.append(rnn)
    return found


def _find_in_keras2(
    file: KerasFile, layers: dict[str, list[LazyArray]], hints: Hints
) -> list[Candidate]:
    names = [array.name for weights in layers.values() for array in weights]
    version, found = file.version, []
    # Keras 1 gives no version in a file of weights, but calls its recurrent matrices `U`.
    has_old_names = any(re.search(r"_U(_[ifcozrh])?(:0)?$", name) for name in names)
    if version.startswith("1.") or (has_old_names and not version):
        raise IncompatibleWeightsError(KERAS_1)
    cells = {name: _named_cells(weights) for name, weights in layers.items()}

    if file.config is not None:
        specs = ModelSpec.of(file.config).layers
        located: dict[Place, CellArrays] = {}
        for name in layers:
            inside = {c.place: c for spec in specs for c in spec.cells if c.place.names[0] == name}
            if inside:
                located |= _match_cells(list(inside.values()), cells.pop(name))
        found = with_config(specs, lambda cell: located.get(cell.place, []))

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
    listing: list[LazyArray | None] = []
    for name, weights in layers.items():
        listing += weights or ([] if _PASSES_THROUGH.match(name) else [None])

    def may_intervene(lower: str, upper: str, width: int) -> bool:
        ends = [
            a for s, arrays in bare.items() if _layer_of(s)[0] in (lower, upper) for a in arrays
        ]
        positions = [listing.index(array) for array in ends]
        return not in_order or max(positions) - min(positions) >= len(positions)

    return found + _find_by_scope(bare, names, hints, may_intervene, in_order, version)


def _named_cells(weights: Iterable[LazyArray]) -> dict[str, CellArrays]:
    scopes: dict[str, dict[str, LazyArray]] = defaultdict(dict)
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


def _match_cells(specs: list[CellSpec], cells: dict[str, CellArrays]) -> dict[Place, CellArrays]:
    """Pair the cells of one top-level layer with its arrays.

    Keras goes by position, with frozen weights last. But some versions do not move those, and a
    config does not always tell what was frozen, so scopes that name another order win.
    """
    if len(specs) != len(cells):
        return {}
    specs = sorted(specs, key=lambda spec: spec.place.frozen)
    scopes = dict(zip((spec.place for spec in specs), cells, strict=True))
    if not all(place.could_be_named(scope) for place, scope in scopes.items()):
        named: dict[Place, str] = {}
        # Longest names first, since `gru` would take the scope `gru_1` too.
        for place in sorted(scopes, key=lambda place: -len(place.names[-1])):
            free = (scope for scope in cells if scope not in named.values())
            if fitting := [scope for scope in free if place.could_be_named(scope)]:
                named[place] = fitting[0]
        scopes = named if len(named) == len(scopes) else scopes  # a layer may have been renamed
    return {place: cells[scope] for place, scope in scopes.items()}


def _find_by_scope(
    cells: dict[str, CellArrays],
    all_names: Iterable[str],
    hints: Hints,
    may_intervene: Callable[[str, str, int], bool],
    in_order: bool = False,
    version: str = "",
) -> list[Candidate]:
    layers: dict[str, dict[bool, CellArrays]] = defaultdict(dict)
    for scope, arrays in cells.items():
        name, backward = _layer_of(scope)
        layers[scope if backward in layers[name] else name][backward] = arrays
    found: list[Candidate] = []
    for name, directions in layers.items():
        arrays_by_direction = [directions[backward] for backward in sorted(directions)]
        width = next(iter(arrays_by_direction[0][0].shape), 0)
        after = found[-1].name if found and not may_intervene(found[-1].name, name, width) else None
        extra = [n for arrays in arrays_by_direction for n in _strays(arrays, all_names)]
        read = partial(without_config, name, arrays_by_direction, extra, hints, version)
        found.append(Candidate(name, read, after, guessed=True, ordered=in_order))
    return found


def _strays(cell: CellArrays, all_names: Iterable[str]) -> list[str]:
    """The variables of a cell, its sublayers and its layer that Keras's own cells do not have."""
    own = [array.name for array in cell]
    scope = _scope(own[0])
    layer = _CELL_SCOPE.sub("", scope)
    extra = [name for name in own[2:] if not re.search(r"(bias(_\d+)?|/\d+)(:\d+)?$", name)]
    inside = [
        n for n in all_names if _scope(n).startswith(f"{scope}/") or _scope(n) == layer != scope
    ]
    return extra + [name for name in inside if not _NO_WEIGHT.search(name[len(layer) :])]


def _scope(variable: str) -> str:
    return dirname(variable).removesuffix("/vars")


def _layer_of(scope: str) -> tuple[str, bool]:
    """The name of the layer that owns the cell at `scope`, and whether that runs backwards."""
    directions = list(DIRECTION.finditer(scope))
    if re.search(r"(/|stacked_rnn_)cells(_\d+)?/", scope):  # each is a layer by itself
        return scope, False
    if directions and (directions[-1].start() or directions[-1][0].endswith("_layer")):
        return scope[: directions[-1].start()], directions[-1][1] == "backward"
    return _CELL_SCOPE.sub("", scope), False


def _is_numbered_after(lower: str, upper: str) -> bool:
    same_stem = re.sub(r"_\d+$", "", lower) == re.sub(r"_\d+$", "", upper)
    return same_stem and natural_order(lower) < natural_order(upper)


def _is_within(path: str, scope: str) -> bool:
    return not scope or f"{path}/".startswith(f"{scope}/")
