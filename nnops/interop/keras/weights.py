"""Give each layer its arrays, from any of the ways in which Keras keeps them."""

import re
from collections import defaultdict
from typing import NamedTuple

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import LazyArray
from nnops.interop.keras.files import KerasFile
from nnops.interop.keras.layers.base import Layer

_NOT_LEARNED = ("moving_mean", "moving_variance", "mean", "variance", "count")


class _Slot(NamedTuple):
    layer: Layer
    variable: str

    @property
    def is_learned(self) -> bool:
        return not self.layer.site.place.frozen and self.variable not in _NOT_LEARNED

    def has_name_of(self, array: LazyArray) -> bool:
        name = self.variable.rpartition("/")[2]
        # Keras 3 calls a depthwise kernel `kernel`.
        return _variable_name(array) in (name, name.removeprefix("depthwise_"))

    def has_scope_of(self, array: LazyArray) -> bool:
        return self.layer.site.place.could_be_named(array.name.rpartition("/")[0])


def take_live_weights(model: Layer) -> None:
    for layer in model.walk():
        if not (names := layer.variables()):
            continue
        variables = [v for v in layer.site.live.weights if "seed_generator" not in v.name]
        if not variables:
            raise IncompatibleWeightsError(
                f"{layer.site} has no weights yet. Build or call the model first"
            )
        _give(layer, names, [LazyArray(v.name, tuple(v.shape), v.numpy) for v in variables])


def take_file_weights(model: Layer, file: KerasFile) -> None:
    if (groups := file.by_layer()) is None:
        _take_by_path(model, file.by_owner())
        return
    if file.names("model_weights/top_level_model_weights", "weight_names"):
        raise IncompatibleWeightsError("it has weights of its own, outside any layer")
    slots = [(part.site.name, own) for part in model.parts if (own := _slots(part))]
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    if len(slots) != len(groups):
        raise IncompatibleWeightsError(
            f"the model has {len(slots)} layers with weights, but the file has {len(groups)}"
        )
    # Keras goes by position, so a model that is built again may have other names than its weights.
    names = [name for name, _ in slots]
    order = names if sorted(names) == sorted(groups) else list(groups)
    for (name, own), group in zip(slots, order, strict=True):
        for slot, array in _paired(name, own, groups[group]).items():
            slot.layer.arrays[slot.variable] = array


def _slots(top: Layer) -> list[_Slot]:
    return [_Slot(layer, name) for layer in top.walk() for name in layer.variables()]


def _give(layer: Layer, names: list[str], arrays: list[LazyArray]) -> None:
    if len(names) != len(arrays):
        raise IncompatibleWeightsError(
            f"{layer.site} needs the weights {', '.join(names) or 'none'}, but has arrays of "
            f"shapes {[array.shape for array in arrays]}"
        )
    layer.arrays.update(zip(names, arrays, strict=True))


def _take_by_path(model: Layer, owners: dict[str, list[LazyArray]]) -> None:
    """A Keras 3 file has each layer's arrays under the attributes that lead to it."""
    # Versions differ in which of those attributes are private.
    left = {re.sub("(^|/)_", r"\1", path): arrays for path, arrays in owners.items()}
    seen: dict[tuple[str, str], Layer] = {}
    for layer in model.walk():
        # A layer that is in several models is saved once, and `to_json` does not mark it.
        twin = seen.setdefault((layer.site.name, layer.site.kind), layer)
        prefix = "/".join(layer.site.place.keys) + "/"
        if twin.arrays and not any(f"{path}/".startswith(prefix) for path in left):
            layer.share_with(twin)
            continue
        by_attribute = defaultdict(list)
        for name in layer.variables():
            by_attribute[name.rpartition("/")[0]].append(name)
        for attribute, names in by_attribute.items():
            path = "/".join([*layer.site.place.keys, attribute]).rstrip("/")
            _give(layer, names, left.pop(path, []))
    strays = [path for path in left if path.startswith("layers/") and "seed_generator" not in path]
    if strays:
        raise IncompatibleWeightsError(
            f"it has weights that the model has no use for, at {', '.join(strays[:10])}"
        )


def _paired(name: str, slots: list[_Slot], arrays: list[LazyArray]) -> dict[_Slot, LazyArray]:
    """Pair the variables in one top-level layer of a Keras 2 file with its arrays.

    Keras goes by position, with those that are not learned last. But some versions do not move
    those, and a config does not always tell what was frozen, so names that give another order win.
    """
    if len(slots) != len(arrays):
        raise IncompatibleWeightsError(
            f"{name} needs {len(slots)} arrays, but the file has {len(arrays)} for it"
        )
    in_order = dict(zip(sorted(slots, key=lambda slot: not slot.is_learned), arrays, strict=True))
    if all(
        slot.has_name_of(array) and slot.has_scope_of(array) for slot, array in in_order.items()
    ):
        return in_order
    for by_scope in (True, False):
        free, named = dict(enumerate(arrays)), {}
        # Longest names first, since `dense` would take the scope `dense_1` too.
        lengths = {slot: len(slot.layer.site.place.names[-1]) * by_scope for slot in slots}
        for slot in sorted(in_order, key=lambda slot: -lengths[slot]):
            fitting = (
                at
                for at, array in free.items()
                if slot.has_name_of(array) and (not by_scope or slot.has_scope_of(array))
            )
            if (position := next(fitting, None)) is None:
                break
            named[slot] = free.pop(position)
        else:
            return named
    return in_order  # The names tell nothing, as with Theano's `param_0`.


def _variable_name(array: LazyArray) -> str:
    # Where two layers share a scope, TensorFlow numbers the variables instead.
    return re.sub(r"(_\d+)?(:\d+)?$", "", array.name.rpartition("/")[2], count=1)
