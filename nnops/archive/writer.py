"""From ops and data to a manifest and its tensors."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnops import kernels
from nnops.archive import container, limits, pickled
from nnops.archive.manifest import FORMAT, tensor_checksum
from nnops.archive.stored_roles import RoleArgument, encode_role, with_role_arguments
from nnops.archive.witness import Witness
from nnops.backend import optimizers
from nnops.errors import ArchiveError, ArgumentError, UnsavableError
from nnops.graph import Variable
from nnops.graph.traversal import leaves
from nnops.module import NNOps, arguments_of, type_name
from nnops.module.capture import trace_code
from nnops.module.codec import Encoder, encode_spec
from nnops.module.configs import spent_initializers, stored_arguments
from nnops.module.op import extras_of
from nnops.module.parts import Parts
from nnops.module.penalties import REGULARIZERS
from nnops.module.registry import BUILT_IN, BuiltIn, entry_of, is_built_in
from nnops.ops import Model

_ADDED = {"accumulate": 1, "lr_scales": None}
OPTIMIZERS = {
    **{
        name: BuiltIn(getattr(optimizers, name), _ADDED)
        for name in ("SGD", "RMSProp", "Adam", "Adagrad", "Adadelta")
    },
    "AdamW": BuiltIn(optimizers.AdamW, _ADDED | {"decay_roles": None}),
    "EMA": BuiltIn(optimizers.EMA),
}


def encode_parts(op: NNOps, parts: Parts, path: str, encode: Encoder) -> dict[str, Any]:
    """Each of the `parts` of the `op` at `path`, encoded at the place that gives it its key."""
    by_name = isinstance(op, Model) and op.keys_by_name

    def label(item: Any, position: str) -> str:
        is_named = item.name and (isinstance(item, Variable) or item.name != type_name(item))
        return item.name.lstrip("/") if by_name and is_named else position

    return {
        key: [encode(x, f"{path}/{label(x, f'{key}/{i}')}") for i, x in enumerate(part)]
        if key in ("attached", "called")
        else encode(part, path)
        for key, part in vars(parts).items()
    }


class Omitted:
    """Stands for an argument of a user's op that is neither data nor needed by its trace."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name

    def __repr__(self) -> str:
        return f"<{self.type_name}, not saved>"


class _Blamed(UnsavableError):
    """Already says which op is at fault."""


class Writer:
    """Objects go into one table, each after all that it refers to, so a file holds no cycle."""

    def __init__(self, save_variables: bool, allow_pickle: bool) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._save_variables, self._allow_pickle = save_variables, allow_pickle
        self._objects: list[dict[str, Any]] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id, keeping each object alive
        self._open: list[int] = []  # the ids of the ops being written
        self._extras: set[Variable] = set()
        self._features: set[str] = set()
        self._copies: Counter[str] = Counter()
        self._encode = Encoder(self._store)

    def describe(
        self, root: Any, extras: Sequence[Variable], sample: Any, training: Any = None
    ) -> dict[str, Any]:
        """The manifest. Its tensors are then in `self.tensors`. Checkpoints have `training`."""
        if sample is not None and not self._save_variables:
            raise ArgumentError("a witness needs the variables' values; drop save_variables=False")
        kept = [v for op in leaves(root) if isinstance(op, NNOps) for v in extras_of(op)]
        extras = list(dict.fromkeys([*kept, *extras]))
        self._extras = set(extras)
        try:
            witness = None if sample is None else Witness.of(root, sample)  # this may build the op
            values = {
                "root": self._encode(root, ""),
                "extras": self._encode(extras, "/extras"),
                **({} if training is None else {"training": self._encode(training, "/training")}),
                "witness": witness and self._witness(witness),
            }
            features = self._features | self._encode.features
            return {
                "format": FORMAT,
                "requires": sorted(features),
                "arithmetic": kernels.ARITHMETIC_VERSION,
                "primitives": dict(sorted(self._encode.primitives.items())),
                "python": pickled.interpreter() if "pickle" in features else None,
                **values,
                "objects": self._objects,
                "tensors": {key: tensor_checksum(key, held) for key, held in self.tensors.items()},
            }
        except _Blamed as error:
            raise UnsavableError(*error.args) from error.__cause__
        finally:
            del self._encode  # it refers back to this writer, and so would keep the model alive

    def _witness(self, witness: Witness) -> dict[str, Any]:
        return {
            "op": self._encode(witness.op, ""),
            "arguments": self._encode(witness.arguments, "/witness"),
            "engine": witness.engine,
            "digest": witness.digest,
        }

    def _store(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            if value.dtype in container.CODES:
                return {"$array": self._tensor(value, path)}
            if value.dtype.kind == "U":
                return {"$strings": [list(value.shape), value.ravel().tolist()]}
        if type(value) in (OrderedDict, Counter, defaultdict):
            return self._encode(dict(value), path)
        if isinstance(value, Omitted):
            return {"$omitted": value.type_name}
        if isinstance(value, RoleArgument):
            return {"$role": encode_role(value.role)}
        if id(value) not in self._numbers:
            entry = self._entry(value, path)
            self._numbers[id(value)] = (len(self._objects), value)
            self._objects.append(entry)
        return {"$object": self._numbers[id(value)][0]}

    def _tensor(self, array: np.ndarray, path: str) -> str:
        # Keys come from the structure. One that is taken gets a suffix.
        key = base = path.lstrip("/").encode(errors="replace").decode() or "value"
        while key in self.tensors or key == container.RESERVED_KEY:
            self._copies[base] += 1
            key = f"{base}~{self._copies[base]}"
        self.tensors[key] = container.as_stored(array)
        return key

    def _entry(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, Variable):
            return self._variable(value, path)
        try:
            with self._undone_on_failure():
                if isinstance(value, NNOps):
                    return self._op(value, path)
                if any(entry.cls is type(value) for entry in OPTIMIZERS.values()):
                    return self._optimizer(value, path)
                raise UnsavableError("it is neither plain data, an array nor an op")
        except _Blamed:
            raise
        except (UnsavableError, ArgumentError) as error:
            kind = type_name(value) if isinstance(value, NNOps) else type(value).__name__
            place = f"{path.lstrip('/') or getattr(value, 'name', 'the value')} ({kind})"
            if isinstance(value, NNOps) and value.name != kind and path:
                place = f"{path.lstrip('/')} ({kind} {value.name!r})"
            if not self._allow_pickle:
                raise _Blamed(
                    f"cannot save {place}: {error}. Otherwise pass allow_pickle=True, both to "
                    "save and to load"
                ) from error.__cause__
        try:
            return self._pickle(value, path)
        except UnsavableError as error:
            raise _Blamed(f"cannot save {place}: {error}") from error.__cause__

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        objects, tensors, features = len(self._objects), len(self.tensors), set(self._features)
        try:
            yield
        except Exception:
            del self._objects[objects:]
            while len(self._numbers) > objects:
                self._numbers.popitem()
            while len(self.tensors) > tensors:
                self.tensors.popitem()
            self._features = features
            raise

    def _variable(self, variable: Variable, path: str) -> dict[str, Any]:
        has_value = self._save_variables or variable in self._extras
        if not has_value:
            self._features.add("structure_only")
        return {
            "kind": "variable",
            "name": variable.name,
            **encode_spec(variable.spec),
            "roles": list(map(encode_role, variable.roles)),
            "trainable": bool(variable.trainable),
            "initial": self._encode(variable.initial, path),
            "tensor": self._tensor(variable.read(), path) if has_value else None,
        }

    @contextmanager
    def _inside(self, op: Any) -> Iterator[None]:
        if id(op) in self._open:
            raise _Blamed(f"cannot save {op.name}: it contains itself")
        if len(self._open) >= limits.MAX_OP_DEPTH:
            raise ArchiveError(f"cannot save ops nested more than {limits.MAX_OP_DEPTH} deep")
        self._open.append(id(op))
        try:
            yield
        finally:
            self._open.pop()

    def _op(self, op: NNOps, path: str) -> dict[str, Any]:
        # Tracing comes before the parts, since it may make a random stream or build a child.
        with self._inside(op):
            if is_built_in(op):
                arguments = stored_arguments(op)
                parts = self._parts("op", op, path)
                return parts | self._versioned(BUILT_IN[type_name(op)], arguments, path)
            code = trace_code(op)
            code.gathers |= isinstance(op, Model)
            arguments = entry_of(type(op)).stored(arguments_of(op)) | spent_initializers(op)
            regularizers = {k: getattr(op, k) for k in REGULARIZERS if getattr(op, k) is not None}
            return self._parts("traced", op, path) | {
                "config": {k: self._if_data(v, f"{path}/{k}") for k, v in arguments.items()},
                "regularizers": self._encode(regularizers, path),
                "code": self._encode(code, f"{path}/code"),
            }

    def _parts(self, kind: str, op: NNOps, path: str) -> dict[str, Any]:
        parts = Parts.of(op)
        parts.slots = {key: held for key, held in parts.slots.items() if id(held) not in self._open}
        return {"kind": kind, "type": type_name(op), **encode_parts(op, parts, path, self._encode)}

    def _versioned(self, entry: BuiltIn, arguments: dict[str, Any], path: str) -> dict[str, Any]:
        stored = entry.stored(arguments)
        self._features |= entry.features(stored)
        config = {key: self._encode(stored[key], f"{path}/{key}") for key in sorted(stored)}
        return {"version": entry.version, "config": config}

    def _if_data(self, value: Any, path: str) -> Any:
        allowed, self._allow_pickle = self._allow_pickle, False
        try:
            with self._undone_on_failure():
                return self._encode(value, path)
        except (UnsavableError, ArgumentError):
            return {"$omitted": type(value).__name__}
        finally:
            self._allow_pickle = allowed

    def _optimizer(self, optimizer: optimizers.Optimizer, path: str) -> dict[str, Any]:
        self._features.add("optimizers")
        config = {key: getattr(optimizer, key) for key in optimizer.arguments if key != "lr"}
        config = with_role_arguments(config)
        return {
            "kind": "optimizer",
            "type": type(optimizer).__name__,
            **self._versioned(OPTIMIZERS[type(optimizer).__name__], config, path),
            "lr": self._encode(optimizer.lr, f"{path}/lr"),
            "step": self._encode(optimizer.step, f"{path}/step"),
            "slots": [
                [self._encode(parameter, f"{path}/{i}"), self._encode(slots, f"{path}/{i}")]
                for i, (parameter, slots) in enumerate(optimizer.slots.items())
            ],
        }

    def _pickle(self, value: Any, path: str) -> dict[str, Any]:
        uses: list[Any] = []
        positions: dict[int, int] = {}

        def refer(item: Any) -> int:
            if id(item) not in positions:
                uses.append(self._store(item, f"{path}/{item.name}"))
                positions[id(item)] = len(uses) - 1
            return positions[id(item)]

        self._features.add("pickle")
        with self._inside(value):
            data = pickled.dumps(value, refer)
        return {
            "kind": "pickle",
            "type": type(value).__name__,
            "uses": uses,
            "tensor": self._tensor(data, f"{path}/pickle"),
        }
