"""Values as JSON. What JSON lacks is written as an object with one key that starts with `$`.

Files and `get_config` share this encoding. Each passes a function for the things that it stores in
its own way: arrays, variables, ops and whatever else is not listed here.
"""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnops.backend import initializers
from nnops.backend.regularizers import L1L2
from nnops.errors import ArchiveError, UnsavableError
from nnops.graph import (
    PRIMITIVES,
    Spec,
    Tensor,
    Variable,
    is_placeholder,
    make_constant,
    make_placeholder,
)
from nnops.graph.spec import DTYPES, Shape, as_shape
from nnops.graph.traversal import leaves
from nnops.module import calling, structure
from nnops.module.functions import function_name, named_function
from nnops.module.op import Op, place
from nnops.module.signature import Arguments
from nnops.module.trace import Apply, Call, Ref, Step, Trace, reached_by
from nnops.module.variants import TracedFunction, Variant

_MAX_DEPTH = 200
# Plain data may hold more types than a graph does.
_DATA_DTYPES = DTYPES | {name: np.dtype(name) for name in ("uint16", "uint32", "uint64")}


def expect(value: Any, kind: Any, what: str) -> Any:
    """`value`, if it is of the type that the format promises."""
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ArchiveError(f"{what} has the wrong type, {type(value).__name__}")
    return value


def expect_each(values: object, kind: Any, what: str) -> list[Any]:
    return [expect(value, kind, f"one of {what}") for value in expect(values, list, what)]


def encode_spec(spec: Spec) -> dict[str, Any]:
    return {"shape": list(spec.shape), "dtype": spec.dtype.name}


def decode_spec(data: dict[str, Any]) -> Spec:
    return Spec(as_shape(expect(data["shape"], list, "a shape")), DTYPES[data["dtype"]])


class Encoder:
    def __init__(self, store: Callable[[Any, str], Any]) -> None:
        self._store = store
        self._depth = 0
        self.primitives: dict[str, int] = {}  # those used so far, with their versions
        self.features: set[str] = set()  # what a reader must know

    def __call__(self, value: Any, path: str) -> Any:
        """`value` as JSON-ready data. `path` is its place in the structure."""
        if self._depth >= _MAX_DEPTH:
            raise UnsavableError(f"{path[:80]}... is nested too deeply, or contains itself")
        self._depth += 1
        try:
            return self._encode(value, path)
        finally:
            self._depth -= 1

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$int": f"{value:x}"}
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind in (list, tuple, Shape):
            items = [self(item, f"{path}/{i}") for i, item in enumerate(value)]
            return items if kind is list else {"$tuple": items}
        if kind is dict:
            return {"$dict": [[self(k, path), self(v, f"{path}/{k}")] for k, v in value.items()]}
        if kind in (set, frozenset):
            return {f"${kind.__name__}": sorted((self(item, path) for item in value), key=repr)}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.generic) and value.dtype.name in _DATA_DTYPES:
            return {"$scalar": [value.dtype.name, self(value.item(), path)]}
        if isinstance(value, np.dtype) and value.name in _DATA_DTYPES:
            return {"$dtype": value.name}
        if initializers.is_built_in(value):
            return {"$initializer": [value.name, self(value.options, path)]}
        if kind is L1L2:
            return {"$l1l2": [value.l1, value.l2]}
        if kind is Ref:
            return {"$ref": value.index}
        if kind is Trace:
            return {"$graph": self._trace(value, path)}
        if kind is TracedFunction:
            return {"$traced": self._function(value, path)}
        if kind is Tensor and is_placeholder(value):
            return {"$placeholder": encode_spec(value.spec)}
        if kind is Tensor:
            return {"$expression": self._trace(Trace.of([], value), path)}
        if callable(value) and (name := function_name(value)):
            return {"$function": name}
        return self._store(value, path)

    def _function(self, function: TracedFunction, path: str) -> dict[str, Any]:
        variants = [self._variant(v, path, f"{path}/{i}") for i, v in enumerate(function.variants)]
        optional = {
            "positional": list(function.positional),
            "defaults": [[key, self(value, path)] for key, value in function.defaults],
            "gathers": function.gathers,
        }
        return {
            "variants": variants,
            "keywords": function.keywords,
            "any_keyword": function.any_keyword,
            **{key: value for key, value in optional.items() if value},
        }

    def _variant(self, variant: Variant, path: str, own: str) -> dict[str, Any]:
        is_modal = variant.training is not variant.deploying
        return {
            "arguments": self(variant.arguments, path),
            "deploying": self._trace(variant.deploying, own),
            "training": self._trace(variant.training, f"{own}/training") if is_modal else None,
        }

    def _trace(self, trace: Trace, path: str) -> dict[str, Any]:
        self.features.add("traces")
        return {
            "inputs": list(map(encode_spec, trace.inputs)),
            "steps": [self._step(step, f"{path}/{i}") for i, step in enumerate(trace.steps)],
            "outputs": self(trace.outputs, path),
        }

    def _step(self, step: Step, path: str) -> dict[str, Any]:
        if isinstance(step, Variable):
            return {"variable": self(step, path)}
        if isinstance(step, Tensor):
            return {"constant": self(step.attrs["value"], path)}
        if isinstance(step, Call):
            return {
                "call": self(step.op, path),
                "arguments": self(step.arguments, path),
                "training": step.training,
                "results": list(map(encode_spec, step.results)),
            }
        if step.primitive == "opaque":
            raise UnsavableError(
                f"it uses {step.attrs['label']}, which only TensorFlow can run; write that with K"
            )
        record = PRIMITIVES[step.primitive]
        attrs = {key: self(value, path) for key, value in record.stored_attrs(step.attrs).items()}
        self.primitives[step.primitive] = record.version
        self.features |= {f"{step.primitive}.{key}" for key in record.defaults if key in attrs}
        return {"apply": step.primitive, "inputs": list(step.inputs), "attrs": attrs}


class Decoder:
    def __init__(
        self,
        fetch: Callable[[dict[str, Any]], Any],
        versions: dict[str, int],
        may_build: bool = True,
        check_keys: Callable[[list[Any], list[Any]], None] = lambda keys, encoded: None,
    ) -> None:
        """`versions` are the primitives'. Without `may_build`, no expression may allocate."""
        for name, version in versions.items():
            if name not in PRIMITIVES or version not in range(1, PRIMITIVES[name].version + 1):
                raise ArchiveError(
                    f"it needs version {version} of the primitive {name!r}; upgrade nnops"
                )
        self._fetch, self._may_build, self._check_keys = fetch, may_build, check_keys
        self._versions = versions
        self._tags: dict[str, Callable[[Any], Any]] = {
            "$float": {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}.__getitem__,
            "$int": lambda digits: int(digits, 16),
            "$tuple": lambda items: tuple(self._list(items)),
            "$set": lambda items: set(self._keys(items)),
            "$frozenset": lambda items: frozenset(self._keys(items)),
            "$dict": self._dict,
            "$bytes": lambda text: base64.b64decode(text, validate=True),
            "$scalar": lambda pair: _DATA_DTYPES[pair[0]].type(
                expect(self(pair[1]), int | float, "a scalar")
            ),
            "$dtype": _DATA_DTYPES.__getitem__,
            "$initializer": lambda pair: initializers.named(pair[0], self._options(pair[1])),
            "$l1l2": lambda pair: L1L2(*pair),
            "$function": lambda name: named_function(expect(name, str, "a function's name")),
            "$ref": lambda index: Ref(expect(index, int, "a reference")),
            "$placeholder": lambda spec: make_placeholder(decode_spec(spec)),
            "$expression": self._expression,
            "$graph": self._trace,
            "$traced": self._function,
        }

    def __call__(self, data: Any) -> Any:
        if isinstance(data, list):
            return self._list(data)
        if not isinstance(data, dict):
            return data
        tag = next(iter(data), "")
        is_ours = tag in self._tags and len(data) == 1
        return self._tags[tag](data[tag]) if is_ours else self._fetch(data)

    def _list(self, items: Any) -> list[Any]:
        return [self(item) for item in expect(items, list, "a list")]

    def _keys(self, items: Any) -> list[Any]:
        self._check_keys(keys := self._list(items), items)
        return keys

    def _dict(self, pairs: Any) -> dict[Any, Any]:
        pairs = [expect(pair, list, "a dict's item") for pair in expect(pairs, list, "a dict")]
        keys = self._keys([key for key, _ in pairs])
        return {key: self(value) for key, (_, value) in zip(keys, pairs, strict=True)}

    def _options(self, data: Any) -> dict[str, Any]:
        options = expect(self(data), dict, "an initializer's options")
        if "shape" in options or "dtype" in options:
            raise ArchiveError("an initializer cannot fix its shape or dtype")
        return options

    def _expression(self, data: dict[str, Any]) -> Tensor:
        trace = self._trace(data)
        called = {id(op): op for op in reached_by(trace.steps) if isinstance(op, Op)}
        for op in () if self._may_build else called.values():
            if unbuilt := [member for member in structure.walk(op) if not member.is_built]:
                raise ArchiveError(f"an expression calls {place(unbuilt[0])}, which is not built")
        return expect(calling.replay(trace, []), Tensor, "an expression")

    def _function(self, data: dict[str, Any]) -> TracedFunction:
        variants = []
        for entry in expect(data["variants"], list, "a function's traces"):
            deploying = self._trace(entry["deploying"])
            training = deploying if entry["training"] is None else self._trace(entry["training"])
            arguments = self.arguments(entry["arguments"], len(deploying.inputs))
            refs = [leaf.index for leaf in leaves(arguments) if isinstance(leaf, Ref)]
            if refs != list(range(len(deploying.inputs))) or training.inputs != deploying.inputs:
                raise ArchiveError("a trace's inputs do not match its arguments")
            variants.append(Variant(arguments, training, deploying))
        return TracedFunction(
            expect_each(data["keywords"], str, "the keywords"),
            expect(data["any_keyword"], bool, "any_keyword"),
            tuple(expect_each(data.get("positional", []), str, "the positional names")),
            tuple((expect(k, str, "a name"), v) for k, v in self._list(data.get("defaults", []))),
            variants,
            expect(data.get("gathers", False), bool, "gathers"),
        )

    def arguments(self, data: Any, count: int) -> Arguments:
        """A call's `[args, kwargs]`, which may refer to the first `count` values of a trace."""
        args, kwargs = self(data)
        if not expect(args, list, "a call's arguments"):
            raise ArchiveError("a call has no input")
        expect_each(list(expect(kwargs, dict, "a call's keywords")), str, "a call's keywords")
        return self._earlier([args, kwargs], count)

    @staticmethod
    def _earlier(template: Any, count: int) -> Any:
        """A step may refer only to the `count` values before it, so a trace has no cycle."""
        if any(isinstance(leaf, Ref) and not 0 <= leaf.index < count for leaf in leaves(template)):
            raise ArchiveError("a trace refers to a value that does not come before")
        return template

    def _trace(self, data: dict[str, Any]) -> Trace:
        inputs = list(map(decode_spec, expect(data["inputs"], list, "a trace's inputs")))
        steps, count = [], len(inputs)
        for entry in expect(data["steps"], list, "a trace's steps"):
            steps.append(step := self._step(entry, count))
            count += len(step.results) if isinstance(step, Call) else 1
        trace = Trace(inputs, steps, self._earlier(self(data["outputs"]), count))
        trace.run(trace.placeholders(), lambda call, _: list(map(make_placeholder, call.results)))
        return trace

    def _step(self, entry: dict[str, Any], count: int) -> Step:
        if "variable" in entry:
            return expect(self(entry["variable"]), Variable, "a step's variable")
        if "constant" in entry:
            value = expect(self(entry["constant"]), np.ndarray, "a constant")
            return make_constant(np.asarray(value, DTYPES[value.dtype.name]))
        if "call" in entry:
            return Call(
                expect(self(entry["call"]), Op, "a called op"),
                self.arguments(entry["arguments"], count),
                expect(entry["training"], bool | None, "a call's mode"),
                list(map(decode_spec, entry["results"])),
            )
        record = PRIMITIVES.get(name := entry["apply"])
        if record is None or record.is_internal or name == "opaque":
            raise ArchiveError(f"the primitive {name!r} is unknown; upgrade nnops")
        if name not in self._versions:
            raise ArchiveError(f"it gives no version for the primitive {name!r}")
        inputs = tuple(expect_each(entry["inputs"], int, "a step's inputs"))
        self._earlier(list(map(Ref, inputs)), count)
        attrs = {key: self(value) for key, value in entry["attrs"].items()}
        return Apply(name, inputs, record.upgrade(self._versions[name], attrs))
