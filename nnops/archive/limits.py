"""What a file may ask of a reader. Saving checks the same limits, so whatever saves also loads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.errors import ArchiveError
from nnops.graph.primitives.branches import most_steps
from nnops.graph.primitives.regions import REGIONS
from nnops.graph.program import Program, bodies_of

MAX_HEADER_BYTES = 64 * 2**20
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_JSON_VALUES = 4_000_000
MAX_JSON_DEPTH = 200
MAX_OBJECTS = 100_000
MAX_OP_DEPTH = 64  # a call takes about ten of Python's thousand frames for each level
MAX_EXPANSION = 2_000_000
MAX_ROLES = 1_000
MAX_STRING_PADDING = 2**24
MAX_COLLISION_COST = 2**28
MAX_EMPTY_SPAN = 2**28
MAX_LOOP_WORK = 2**28
REGION_WEIGHT = 1_000  # in the expansion, since closing a loop or a branch visits all before it

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def check(found: int, limit: int, what: str, remedy: str = "") -> None:
    """`what` holds `{}` where the amount goes."""
    if found > limit:
        raise ArchiveError(f"{what.format(f'{found:,}')}, past the limit of {limit:,}{remedy}")


def check_json(text: bytes, what: str, max_bytes: int) -> None:
    """Measure JSON without parsing it, since a parser spends tens of bytes on each bracket."""
    remedy = "; keep large data in NumPy arrays, not lists"
    check(len(text), max_bytes, f"its {what} takes {{}} bytes", remedy)
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    closing = np.count_nonzero(marks == ord("]")) + np.count_nonzero(marks == ord("}"))
    values = int(max(len(marks) - closing, closing))
    check(values, MAX_JSON_VALUES, f"its {what} holds {{}} values", remedy)
    depth = np.cumsum(_NESTING[marks], dtype=np.int32).max(initial=0)
    check(int(depth), MAX_JSON_DEPTH, f"its {what} is nested {{}} deep")


def check_empty(shape: Sequence[int | None]) -> None:
    """An empty tensor takes no memory, so nothing else bounds a loop over its other axes."""
    if 0 in shape:
        what = f"its witness has an empty tensor of shape {tuple(shape)}, which spans {{}} cells"
        check(math.prod(filter(None, shape)), MAX_EMPTY_SPAN, what)


def check_loops(program: Program) -> None:
    """A loop takes no memory for its steps, so nothing else bounds their number."""
    what = "the loops of its witness may compute {} nodes"
    check(_work(program), MAX_LOOP_WORK, what, "; lower max_steps, or use a shorter witness")


def _work(program: Program) -> int:
    total = len(program.nodes)
    for node in filter(bodies_of, program.nodes):
        if (steps := most_steps(node)) is None:
            raise ArchiveError(
                "its witness has a loop whose length depends on data; give max_steps as a number "
                "or a size, or save without a witness"
            )
        total += max(steps, 1) * sum(map(_work, bodies_of(node).values()))
    return total


class Collisions:
    """The work of filling one file's sets and dicts, where keys with one hash are all compared."""

    def __init__(self) -> None:
        self._cost = 0

    def add(self, keys: list[Any], encoded: list[Any]) -> None:
        # Strings are hashed with a secret, so no file can make them collide.
        hashes = [(hash(key), i) for i, key in enumerate(keys) if type(key) is not str]
        for _, run in itertools.groupby(sorted(hashes), key=lambda pair: pair[0]):
            if len(alike := list(run)) > 1:
                texts = [repr(encoded[i]) for _, i in alike]
                # To compare two frozensets is to search one for each item of the other.
                sizes = [len(text) ** (2 if "$frozenset" in text else 1) for text in texts]
                self._cost += (len(alike) - 1) * sum(max(size, 32) for size in sizes)
                what = "its sets and dicts hold keys that share a hash, at a cost of {}"
                check(self._cost, MAX_COLLISION_COST, what, "; keep such keys in a list")


def check_objects(manifest: dict[str, Any]) -> None:
    """Refuse a cycle, deep nesting, and sharing that multiplies into a huge graph when called."""
    check(len(manifest["objects"]), MAX_OBJECTS, "it holds {} objects")
    expansion = _Expansion()
    for entry in manifest["objects"]:
        expansion.add(entry)
    expansion.weigh([manifest["root"], manifest["extras"], manifest["witness"]])
    expansion.weigh(manifest.get("training"))


class _Expansion:
    """The size of each object, with all that it refers to written out at each use."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._depths: list[int] = []
        self._deepest = 0  # among the objects that the present one refers to
        self._total = 0

    def add(self, entry: dict[str, Any]) -> None:
        self._deepest = 0
        weights = {key: self.weigh(value) for key, value in entry.items() if key != "config"}
        config = self.weigh(list(entry.get("config", {}).values()))
        # These are three views of the same children.
        held = weights.pop("slots", 0) + weights.pop("called", 0)
        run = weights.pop("code", 0) + weights.pop("regularizers", 0)
        self._sizes.append(1 + max(config, held, run) + sum(weights.values()))
        self._depths.append(self._deepest + (entry["kind"] != "variable"))
        check(self._depths[-1], MAX_OP_DEPTH, "its ops are nested {} deep")
        self._count(self._sizes[-1])

    def weigh(self, data: Any) -> int:
        if type(data) is list:
            return sum([self.weigh(item) for item in data if type(item) in (list, dict)])
        if type(data) is not dict:
            return 0
        tag = next(iter(data)) if len(data) == 1 else None
        if tag == "$object":
            return self._reference(data[tag])
        if tag == "$traced":  # a call runs one of its traces
            parts = [part for variant in data[tag]["variants"] for part in variant.values()]
            return max(map(self.weigh, parts), default=0)
        weight = ("apply" in data or "constant" in data) + self.weigh(list(data.values()))
        if type(data.get("apply")) is str and data["apply"] in REGIONS:
            weight += REGION_WEIGHT
        if tag == "$expression":  # loading replays it
            self._count(weight)
        return weight

    def _reference(self, number: Any) -> int:
        if type(number) is not int or not 0 <= number < len(self._sizes):
            raise ArchiveError("an object refers to one that does not come before it")
        self._deepest = max(self._deepest, self._depths[number])
        return self._sizes[number]

    def _count(self, size: int) -> None:
        self._total += size
        check(self._total, MAX_EXPANSION, "its shared ops expand to at least {} nodes")
