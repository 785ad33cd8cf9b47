"""An op's config: the arguments that make it again, and those as JSON-ready data."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.backend.initializers import is_built_in
from nnops.errors import ArgumentError, NNOpsError, UnsavableError
from nnops.graph import PRIMITIVES, Variable
from nnops.graph.arguments import defaults
from nnops.graph.spec import DTYPES
from nnops.graph.traversal import leaves, nested
from nnops.module.calling import runs_user_code
from nnops.module.capture import trace_code
from nnops.module.codec import Decoder, Encoder
from nnops.module.op import Op, type_name
from nnops.module.registry import BUILT_IN, entry_of
from nnops.roles import BUILT_IN as BUILT_IN_ROLES


def _is_plain(spec: object) -> bool:
    return spec is None or isinstance(spec, int | float | str) or is_built_in(spec)


def spent_initializers(op: Op, only_functions: bool = False) -> dict[str, Any]:
    """Stand-ins for the `*_init` arguments of a built op that are neither a number nor named.

    They have done their work, so they must not stop a save or double its size.
    """
    usual = defaults(type(op))
    return {
        key: 0.0 if usual.get(key) is None or not _is_plain(usual[key]) else usual[key]
        for key, spec in op._record.arguments.items()
        if op.is_built and key.endswith("_init") and not _is_plain(spec)
        if not only_functions or any(callable(x) and not _is_plain(x) for x in leaves(spec))
    }


def stored_arguments(op: Op, only_functions: bool = False) -> dict[str, Any]:
    """The arguments to store. One that is the op's own code, as a `Lambda`'s is, is traced."""
    arguments = entry_of(type(op)).stored(op._record.arguments)
    if runs_user_code(op):
        arguments |= {k: trace_code(op) for k, v in arguments.items() if v is op._call_target()}
    return arguments | spent_initializers(op, only_functions)


def get_config(op: Op) -> dict[str, Any]:
    described: dict[int, dict[str, Any]] = {}
    kept: list[Any] = []  # alive, so that no id is used twice
    labelled = 0

    def store(value: Any, path: str) -> Any:
        nonlocal labelled
        if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
            items = encode(value.ravel().tolist(), path)
            return {"$array": [value.dtype.name, list(value.shape), items]}
        if id(value) in described:
            if "$id" not in described[id(value)]:
                described[id(value)]["$id"] = labelled = labelled + 1
            return {"$same": described[id(value)]["$id"]}
        kept.append(value)
        if isinstance(value, Variable):
            roles = [name for name, role in BUILT_IN_ROLES.items() if role in value.roles]
            entry = {"$variable": value.name, "roles": roles, "value": store(value.read(), path)}
        elif isinstance(value, Op):
            try:
                arguments = stored_arguments(value, only_functions=True)
            except UnsavableError as error:
                raise UnsavableError(
                    f"{path} ({type_name(value)}) has no config: {error}"
                ) from None
            entry = {"$op": type_name(value)}
            if (version := entry_of(type(value)).version) > 1:
                entry["$version"] = version
            entry |= {key: encode(item, f"{path}/{key}") for key, item in arguments.items()}
        else:
            raise UnsavableError(f"{path} is a {type(value).__name__}, which a config cannot hold")
        return described.setdefault(id(value), entry)

    encode = Encoder(store)
    config = store(op, op.name)
    changed = {name: version for name, version in encode.primitives.items() if version > 1}
    return config | {"$primitives": changed} if changed else config


def from_config(config: dict[str, Any], classes: Iterable[type[Op]] = ()) -> Any:
    """Make a new op, with new weights, from the result of `op.get_config()`.

    Args:
        config: What `get_config` returned.
        classes: Your own op classes. A class that is not listed is looked up by name among those
            that the process has defined.
    """
    if not isinstance(config, dict) or "$op" not in config:
        raise ArgumentError("from_config takes the dict that an op's get_config() returns")
    known = {cls.__name__: cls for cls in _subclasses(Op)}
    known |= {name: entry.cls for name, entry in BUILT_IN.items()}
    known |= {cls.__name__: cls for cls in classes}
    labelled = {x["$id"]: x for x in nested(config) if isinstance(x, dict) and "$id" in x}
    made: dict[int, Any] = {}

    def fetch(entry: dict[str, Any]) -> Any:
        entry = labelled[entry["$same"]] if "$same" in entry else entry
        if id(entry) not in made:
            made[id(entry)] = make(entry)
        return made[id(entry)]

    def make(entry: dict[str, Any]) -> Any:
        if "$array" in entry:
            dtype, shape, values = entry["$array"]
            return np.array(decode(values), DTYPES[dtype]).reshape(shape)
        if "$variable" in entry:
            value, roles = decode(entry["value"]), [BUILT_IN_ROLES[name] for name in entry["roles"]]
            return K.variable(value, value.dtype, entry["$variable"], roles)
        if entry["$op"] not in known:
            raise ArgumentError(
                f"the config names the op {entry['$op']!r}; pass its class in classes="
            )
        arguments = {key: decode(value) for key, value in entry.items() if not key.startswith("$")}
        cls, version = known[entry["$op"]], entry.get("$version", 1)
        if not entry_of(cls).knows(version):
            raise ArgumentError(
                f"the config needs version {version} of the op {entry['$op']!r}; upgrade nnops"
            )
        return cls._from_arguments(entry_of(cls).upgraded(version, arguments, {}))

    decode = Decoder(fetch, dict.fromkeys(PRIMITIVES, 1) | config.get("$primitives", {}))
    try:
        return fetch(config)
    except NNOpsError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"this is not a valid config: {error!r}") from error


def _subclasses(cls: type[Op]) -> list[type[Op]]:
    return [found for child in cls.__subclasses__() for found in (child, *_subclasses(child))]
