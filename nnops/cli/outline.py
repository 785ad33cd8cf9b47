"""A manifest's structure, read as JSON. No op is made, so it is safe for any file."""

import json
from collections.abc import Iterator
from typing import Any

from nnops.archive.source import Source

Entry = dict[str, Any]
Shapes = list[list[int | None]]


def joined(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def tag_of(data: object) -> str | None:
    key = next(iter(data)) if isinstance(data, dict) and len(data) == 1 else ""
    return key if key.startswith("$") else None


def members(data: Any) -> list[tuple[str, Any]] | None:
    """What an encoded list, tuple or dict holds, by index or key. `None` for anything else."""
    tag = tag_of(data)
    if tag == "$dict":
        return [(k if isinstance(k, str) else json.dumps(k), value) for k, value in data[tag]]
    items = data[tag] if tag == "$tuple" else data
    return [(str(i), item) for i, item in enumerate(items)] if isinstance(items, list) else None


def places(data: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside the lists, tuples and dicts of `data`, with its path."""
    if (inside := members(data)) is None:
        yield path, data
    for key, item in inside or ():
        yield from places(item, joined(path, key))


def mentions(data: Any, tag: str) -> Iterator[Any]:
    """The payload of each `tag` in `data`, however deep."""
    if tag_of(data) == tag:
        yield data[tag]
    elif isinstance(data, list | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from mentions(item, tag)


def shapes(data: Any) -> Shapes | None:
    """The shape of each tensor in an op's input or output. `None` if the op is not built."""
    return None if data is None else [spec["shape"] for spec in mentions(data, "$placeholder")]


def shape_text(found: Shapes | None) -> str:
    return "?" if found is None else ", ".join(str(tuple(shape)) for shape in found)


class Outline:
    def __init__(self, source: Source) -> None:
        self.manifest = source.manifest
        self.objects: list[Entry] = source.manifest["objects"]

    def is_op(self, number: int) -> bool:
        return self.objects[number]["kind"] in ("op", "traced")

    def is_variable(self, number: int) -> bool:
        return self.objects[number]["kind"] == "variable"

    def roots(self) -> list[tuple[str, int]]:
        """The objects that were saved, other than variables, each with its place."""
        return self._held(self.manifest["root"], "")

    def children(self, number: int) -> list[tuple[str, int]]:
        entry = self.objects[number]
        if not self.is_op(number):
            return self._held(entry.get("uses", []), "")
        return self._held(entry["slots"], "") + self._held(entry["called"], "called")

    def variables(self, number: int) -> list[int]:
        """Those that the object itself holds."""
        entry = self.objects[number]
        parts = [entry.get(key) for key in ("params", "attached", "lr", "step", "uses")]
        is_optimizer = entry["kind"] == "optimizer"  # its slots also name the model's parameters
        parts.append([slots for _, slots in entry["slots"]] if is_optimizer else entry.get("slots"))
        return list(dict.fromkeys(filter(self.is_variable, mentions(parts, "$object"))))

    def _held(self, data: Any, path: str) -> list[tuple[str, int]]:
        found = [
            (at, item["$object"]) for at, item in places(data, path) if tag_of(item) == "$object"
        ]
        return [(at, number) for at, number in found if not self.is_variable(number)]
