"""From a manifest to ops and data. Nothing that the file names is imported or run."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from nnops import kernels
from nnops.archive import container, limits, pickled
from nnops.archive import manifest as manifests
from nnops.archive.rebuilding import check_parts, rebuild, rebuild_users_op
from nnops.archive.source import Source, explained
from nnops.archive.stored_roles import RoleReader
from nnops.archive.witness import Witness
from nnops.archive.writer import OPTIMIZERS, Omitted
from nnops.backend import initializers
from nnops.backend.optimizers import EMA, Optimizer
from nnops.backend.random import stream_start
from nnops.errors import ArchiveError
from nnops.graph import PRIMITIVES, Spec, Tensor, Variable
from nnops.graph.spec import covers
from nnops.module import NNOps
from nnops.module.codec import Decoder, decode_spec, expect, expect_each
from nnops.module.parts import Parts
from nnops.module.registry import BUILT_IN, BuiltIn
from nnops.module.variants import TracedFunction
from nnops.roles import RandomState, Role, Weight

Initial = int | float | initializers.Initializer | None


def _check_requirements(manifest: dict[str, Any]) -> None:
    """Refuse a file that asks for something that this release does not know."""
    entries = (*BUILT_IN.values(), *OPTIMIZERS.values())
    known = manifests.FEATURES.union(*(entry.features(entry.added) for entry in entries))
    known |= {f"{name}.{key}" for name, record in PRIMITIVES.items() for key in record.defaults}
    unknown = [f"the feature {name!r}" for name in manifest["requires"] if name not in known]
    if manifest["arithmetic"] != kernels.ARITHMETIC_VERSION:
        unknown.append(f"version {manifest['arithmetic']} of the exact arithmetic")
    if unknown:
        raise ArchiveError(f"it needs {unknown[0]}, which this nnops lacks; upgrade nnops")


@dataclass
class _Unwritten:
    """A file that is about to be written, as much like a `Source` as a `Reader` needs."""

    manifest: dict[str, Any]
    layout: dict[str, np.ndarray]

    def tensor(self, key: str) -> np.ndarray:
        return self.layout[key].view()


def checked_chunks(text: bytes, tensors: dict[str, np.ndarray]) -> Sequence[memoryview]:
    """A file's bytes. It is loaded first, while the model is still there to be put right."""
    with explained("save a file that would not load"):
        unwritten = _Unwritten(manifests.loads(text), tensors)
        if not holds_pickle(unwritten.manifest):  # unpickling may have effects of its own
            Reader(unwritten).read(force=False)
        return container.chunks(text, tensors)


def _known(table: Mapping[str, BuiltIn], entry: dict[str, Any]) -> BuiltIn:
    kind, name, version = entry["kind"], entry["type"], entry["version"]
    if name not in table or not table[name].knows(version):
        raise ArchiveError(f"it needs version {version} of the {kind} {name!r}; upgrade nnops")
    return table[name]


def holds_pickle(manifest: dict[str, Any]) -> bool:
    return any(entry["kind"] == "pickle" for entry in manifest["objects"])


class Saved(NamedTuple):
    root: Any
    extras: list[Variable]
    witness: Witness | None
    training: Any = None  # a checkpoint's record


class Reader:
    def __init__(
        self,
        source: Source | _Unwritten,
        allow_pickle: bool = False,
        classes: Iterable[type[NNOps]] = (),
    ) -> None:
        self._source, self._allow_pickle = source, allow_pickle
        self._classes = {cls.__name__: cls for cls in classes}
        self._objects: list[Any] = []
        self._unread = dict.fromkeys(source.layout)
        self._lazy: list[Variable] = []
        self._roles = RoleReader()
        self._padding = 0
        versions = source.manifest["primitives"]
        self.decode = Decoder(self._fetch, versions, False, limits.Collisions().add)

    def read(self, force: bool, with_witness: bool = False, with_training: bool = False) -> Saved:
        """What was saved. With `force`, every tensor has been read and checked."""
        try:
            saved = self._structure(with_witness, with_training)
            for variable in self._lazy if force else ():
                variable.read()
            for key in self._unread if force else ():
                self._source.tensor(key)
            return saved
        finally:
            vars(self).clear()  # it refers to itself, and must not keep a dropped model alive

    def _structure(self, with_witness: bool, with_training: bool) -> Saved:
        manifest = self._source.manifest
        _check_requirements(manifest)
        if holds_pickle(manifest):
            self._check_pickle(manifest["python"])
        kinds = {
            "variable": self._variable,
            "op": self._built_in,
            "traced": self._traced,
            "optimizer": self._optimizer,
            "pickle": self._pickle,
        }
        for entry in expect(manifest["objects"], list, "the table of objects"):
            if entry["kind"] not in kinds:
                raise ArchiveError(f"objects of the kind {entry['kind']!r} are unknown")
            self._objects.append(kinds[entry["kind"]](entry))
        return Saved(
            self.decode(manifest["root"]),
            expect_each(self.decode(manifest["extras"]), Variable, "the extras"),
            self._witness(manifest["witness"]) if with_witness and manifest["witness"] else None,
            self.decode(manifest.get("training")) if with_training else None,
        )

    def _witness(self, entry: dict[str, Any]) -> Witness:
        return Witness(
            expect(self.decode(entry["op"]), NNOps, "the witness's op"),
            self.decode.arguments(entry["arguments"], 0),
            expect(entry["engine"], str, "the witness's engine"),
            expect(entry["digest"], str, "the witness's digest"),
        )

    def _check_pickle(self, written_by: object) -> None:
        if not self._allow_pickle:
            raise ArchiveError(
                "it holds pickled code, which runs when loaded; "
                "pass allow_pickle=True if you trust it"
            )
        if written_by != pickled.interpreter():
            raise ArchiveError(
                f"it holds code pickled by {written_by}, which {pickled.interpreter()} cannot run "
                "safely; load it with that version of Python"
            )

    def _claim(self, key: str) -> str:
        """Each tensor has one user, so a file cannot ask for more memory than it holds."""
        if key not in self._unread:
            raise ArchiveError(f"the tensor {key!r} is missing, or is used twice")
        del self._unread[key]
        return key

    def _fetch(self, data: dict[str, Any]) -> Any:
        ((tag, payload),) = data.items()
        if tag == "$object":
            return self._objects[payload]  # the limits have checked that it comes before
        if tag == "$array":
            return self._source.tensor(self._claim(payload))
        if tag == "$strings":
            return self._strings(*payload)
        if tag == "$omitted":
            return Omitted(expect(payload, str, "a type's name"))
        if tag == "$role":
            return self._roles(payload)
        raise ArchiveError(f"the tag {tag!r} is unknown")

    def _strings(self, shape: list[int], items: list[str]) -> np.ndarray:
        lengths = list(map(len, expect_each(items, str, "the strings")))
        # NumPy pads every string to the longest.
        self._padding += max(max(lengths, default=0) * len(items) - 64 * sum(lengths), 0)
        limits.check(
            self._padding,
            limits.MAX_STRING_PADDING,
            "its arrays of strings need {} characters of padding",
            "; keep strings of such unequal lengths in a list",
        )
        return np.array(items, str).reshape(shape)

    def _variable(self, entry: dict[str, Any]) -> Variable:
        spec, key = decode_spec(entry), entry["tensor"]
        roles = tuple(map(self._roles, expect(entry["roles"], list, "roles")))
        initial = expect(self.decode(entry["initial"]), Initial, "an initializer")
        if key is None:
            if "structure_only" not in self._source.manifest["requires"]:
                raise ArchiveError(f"the variable {entry['name']!r} has no value")
            load = functools.partial(_fresh_value, spec, roles, initial)
        else:
            held = self._source.layout[self._claim(key)]
            if held.dtype.newbyteorder("=") != spec.dtype or not covers(spec.shape, held.shape):
                found = f"{held.dtype.name}{list(held.shape)}"
                raise ArchiveError(f"the tensor {key!r} is {found}, not as the manifest says")
            load = functools.partial(self._source.tensor, key)
        variable = Variable(load, spec, expect(entry["name"], str | None, "a variable's name"))
        variable.roles, variable.initial = roles, initial
        variable.trainable = expect(entry["trainable"], bool, "trainable")
        if key is not None:
            self._lazy.append(variable)
        return variable

    def _parts(self, entry: dict[str, Any]) -> Parts:
        check_parts(parts := Parts(*(self.decode(entry[part.name]) for part in fields(Parts))))
        return parts

    def _config(self, entry: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(value) for key, value in entry["config"].items()}

    def _built_in(self, entry: dict[str, Any]) -> NNOps:
        known, parts = _known(BUILT_IN, entry), self._parts(entry)
        arguments = known.upgraded(entry["version"], self._config(entry), parts.params)
        return rebuild(known.cls, arguments, parts)

    def _traced(self, entry: dict[str, Any]) -> NNOps:
        name = expect(entry["type"], str, "a type's name")
        code = expect(self.decode(entry["code"]), TracedFunction, "code")
        config, regularizers = self._config(entry), self.decode(entry["regularizers"])
        cls = self._classes.get(name, name)
        return rebuild_users_op(cls, config, self._parts(entry), code, regularizers)

    def _optimizer(self, entry: dict[str, Any]) -> Optimizer:
        known = _known(OPTIMIZERS, entry)
        lr = expect(self.decode(entry["lr"]), Tensor, "a learning rate")
        own = {} if known.cls is EMA else {"lr": lr}  # It has the rate of the one that it wraps.
        optimizer = known.cls(**own, **known.upgraded(entry["version"], self._config(entry), {}))
        optimizer.step = expect(self.decode(entry["step"]), Variable, "a step count")
        for parameter, slots in self.decode(entry["slots"]):
            expect(parameter, Variable, "an optimizer's parameter")
            for slot in slots.values():
                if expect(slot, Variable, "a slot").spec != parameter.spec:
                    raise ArchiveError(f"the optimizer's {slot!r} does not fit {parameter!r}")
            optimizer.slots[parameter] = slots
        return optimizer

    def _pickle(self, entry: dict[str, Any]) -> Any:
        uses = expect(self.decode(entry["uses"]), list, "what a pickle uses")
        return pickled.loads(self._source.tensor(self._claim(entry["tensor"])), uses.__getitem__)


def _fresh_value(spec: Spec, roles: Sequence[type[Role]], initial: Initial) -> np.ndarray:
    """A first value for a variable that was saved without one."""
    if RandomState in roles:
        return stream_start()
    if initial is None:
        is_weight = any(issubclass(role, Weight) for role in roles)
        initial = initializers.glorot_uniform if is_weight else 0.0
    shape = [size or 0 for size in spec.shape]
    with explained(f"initialize a loaded variable of shape {shape}"):
        return initializers.draw(initial, shape, spec.dtype, "a variable")
