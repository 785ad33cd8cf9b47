"""An op's values by name. The names are the keys that they have in its file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnops.archive import deserialize
from nnops.archive.writer import encode_parts
from nnops.backend.state import computed, set_value
from nnops.errors import ArgumentError, DTypeError, IncompatibleWeightsError, ShapeError
from nnops.graph import Variable
from nnops.graph.traversal import leaves
from nnops.module import NNOps, place
from nnops.module.codec import Encoder
from nnops.module.parts import Parts

__all__ = ["state_dict", "load_weights"]

_KEYS_SHOWN = 6


class LoadedWeights(NamedTuple):
    loaded: list[str]
    missing: list[str]  # the op has them, and the source does not
    unexpected: list[str]  # the source has them, and the op does not
    mismatched: list[str]  # both have them, but the source's value does not fit


def state_dict(op: NNOps) -> dict[str, np.ndarray]:
    """A copy of each variable of a built op, under the key that it has in the op's file.

    A key is a path of attributes, such as `ops/0/W`. State, such as moving averages and random
    streams, is included. A shared variable appears once, at its first place.
    """
    return {key: variable.numpy() for key, variable in _named_variables(op, "state_dict").items()}


def load_weights(op: NNOps, source: Any, strict: bool = True) -> LoadedWeights:
    """Assign values to the variables of a built op, matched by the keys of `state_dict`.

    Args:
        op: The op to change.
        source: A dict of arrays, another op, or a saved file that holds one op.
        strict: Every key must match and every value fit. With `False`, those that do are loaded.

    Returns:
        A named tuple of four lists of keys: `loaded`, `missing` from the source, `unexpected` in
            the source, and `mismatched` in shape or dtype.

    Raises:
        IncompatibleWeightsError: With `strict`, something does not match. Nothing is assigned.
    """
    variables, values = _named_variables(op, "load_weights"), _values(source)
    arrays, faults = {}, {}
    for key in (key for key in variables if key in values):
        value = computed(values[key])
        try:
            arrays[key] = variables[key].checked(value)
        except (ShapeError, DTypeError) as error:
            faults[key] = f"{key} ({error})"
    missing = [key for key in variables if key not in values]
    unexpected = [key for key in values if key not in variables]
    if strict and (missing or unexpected or faults):
        found = {"missing": missing, "unexpected": unexpected, "mismatched": [*faults.values()]}
        problems = "; ".join(f"{kind}: {_listed(keys)}" for kind, keys in found.items() if keys)
        raise IncompatibleWeightsError(
            f"the weights do not fit {place(op)}, so none was loaded; {problems}. Rename the keys "
            "of N.state_dict(source), or pass strict=False to load those that fit"
        )
    set_value([variables[key] for key in arrays], list(arrays.values()))
    return LoadedWeights(list(arrays), missing, unexpected, list(faults))


def _listed(keys: list[str]) -> str:
    rest = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(map(str, keys[:_KEYS_SHOWN])) + rest


def _values(source: Any) -> Mapping[str, Any]:
    saved = source if isinstance(source, NNOps | Mapping) else deserialize(source)
    ops = [leaf for leaf in leaves(saved) if isinstance(leaf, NNOps)]
    if len(ops) == 1:
        return _named_variables(ops[0], "load_weights")
    if ops or not isinstance(saved, Mapping):
        raise ArgumentError(
            f"load_weights needs one op or a dict of arrays, and the source is a "
            f"{type(saved).__name__} with {len(ops)} ops; pass the one that you mean"
        )
    return saved


def _named_variables(op: NNOps, caller: str) -> dict[str, Variable]:
    if not isinstance(op, NNOps):
        raise DTypeError(f"{caller} takes an op, got {type(op).__name__}")
    named: dict[str, Variable] = {}
    seen: set[int] = set()

    def visit(value: object, path: str) -> None:
        if not isinstance(value, NNOps | Variable) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, NNOps):
            encode_parts(value, Parts.of(value), path, encode)
            return
        key, copies = path.lstrip("/"), 0
        while key in named:
            copies += 1
            key = f"{path.lstrip('/')}~{copies}"
        named[key] = value

    encode = Encoder(visit)
    visit(op, "")
    if not op.is_built and not any(variable.is_learned for variable in named.values()):
        raise ArgumentError(
            f"{caller} needs {place(op)} to be built, since its weights are made at its first "
            "call; call it on a batch or a placeholder"
        )
    return named
