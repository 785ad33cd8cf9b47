"""`nnops diff`: two files' manifests, walked side by side. No op is made, and no code runs."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from nnops.archive.source import Source, explained
from nnops.cli.outline import Entry, joined, members, tag_of
from nnops.cli.terminal import Report, brief, counted, say

_SHOWN = 100
_BLOCK = 2**20  # elements at a time, to keep the float64 copies small


def diff(a: Path, b: Path) -> Report:
    with Source(a) as first, Source(b) as second:
        comparison = _Comparison(first, second)
        with explained(f"compare {a} and {b}"):
            comparison.compare("", first.manifest["root"], second.manifest["root"])
            for key in ("extras", "witness", "training"):
                comparison.section(key)
    found = list(comparison.found.values())
    return {"a": str(a), "b": str(b), "same": not found, "differences": found}


class _Comparison:
    def __init__(self, *sources: Source) -> None:
        self.found: dict[str, Report] = {}  # by place: an op names a child more than once
        self._sources = sources
        self._met: list[dict[int, tuple[int, str]]] = [{}, {}]  # each object's partner and place

    def compare(self, place: str, *pair: Any) -> None:
        labels = list(map(_label, self._sources, pair))
        tag = tag_of(pair[0])
        if labels[0] != labels[1]:
            self._report(place, "changed", *labels)
        elif tag == "$array":
            self._values(place, labels[0], pair[0][tag], pair[1][tag])
        elif tag == "$object":
            self._objects(place, pair[0][tag], pair[1][tag])
        elif (inside := _parts(pair[0])) is not None:
            self._members(place, inside, _parts(pair[1]) or {})

    def section(self, key: str) -> None:
        """Compare a part of the manifest that either file may lack."""
        a, b = (source.manifest.get(key) for source in self._sources)
        if a is None and b is not None:
            self._report(f"({key})", "added", None, "only in the second file")
        elif b is None and a is not None:
            self._report(f"({key})", "removed", "only in the first file", None)
        else:
            self.compare(f"({key})", a, b)

    def _members(self, place: str, *pair: dict[str, Any]) -> None:
        for key in {**pair[0], **pair[1]}:
            at = joined(place, key) if key else place
            if key in pair[0] and key in pair[1]:
                self.compare(at, pair[0][key], pair[1][key])
            elif key in pair[0]:
                self._report(at, "removed", _label(self._sources[0], pair[0][key]), None)
            else:
                self._report(at, "added", None, _label(self._sources[1], pair[1][key]))

    def _objects(self, place: str, a: int, b: int) -> None:
        earlier = [self._met[0].get(a), self._met[1].get(b)]
        if earlier[0] and earlier[0][0] == b:
            return
        if any(earlier):
            labels = [f"shared with {met[1] or 'the top'}" if met else "its own" for met in earlier]
            self._report(place, "changed", *labels)
            return
        self._met[0][a], self._met[1][b] = (b, place), (a, place)
        entries = [
            source.manifest["objects"][n] for source, n in zip(self._sources, (a, b), strict=True)
        ]
        for groups in zip(*map(_groups, entries), strict=True):
            self._members(place, *groups)

    def _values(self, place: str, label: str, *keys: str) -> None:
        a, b = (source.tensor(key).ravel() for source, key in zip(self._sources, keys, strict=True))
        count, largest, bits = 0, 0.0, f"u{a.itemsize}"
        for start in range(0, a.size, _BLOCK):
            x, y = a[start : start + _BLOCK], b[start : start + _BLOCK]
            differs = x.view(bits) != y.view(bits)
            with np.errstate(all="ignore"):
                gaps = np.abs(x[differs].astype(np.float64) - y[differs])
            count, largest = count + gaps.size, float(np.max(gaps, initial=largest))
        if count:
            self._report(place, "values", label, label)
            self.found[place] |= {
                "elements": a.size,
                "differing": count,
                "largest": largest if math.isfinite(largest) else None,
            }

    def _report(self, place: str, change: str, a: str | None, b: str | None) -> None:
        self.found.setdefault(place, {"place": place, "change": change, "a": a, "b": b})


def _parts(data: Any) -> dict[str, Any] | None:
    """The parts of a value that are compared one by one."""
    if (listed := members(data)) is not None:
        # An empty key, and the number 1 beside the string "1", still get places of their own.
        inside: dict[str, Any] = {}
        for key, item in listed:
            inside[f"{key}~{len(inside)}" if key in inside or not key else key] = item
        return inside
    if (tag := tag_of(data)) in ("$graph", "$traced", "$expression"):
        return data[tag]
    return data if isinstance(data, dict) and tag is None else None


def _label(source: Source, data: Any) -> str:
    """What a value is. Values with equal labels are compared further, if they have parts."""
    tag = tag_of(data)
    if tag == "$array":
        return f"{source.layout[data[tag]].dtype.name}{list(source.layout[data[tag]].shape)}"
    if tag == "$object":
        entry = source.manifest["objects"][data[tag]]
        if entry["kind"] == "variable":
            return f"variable {entry['dtype']}{entry['shape']}"
        return {"traced": "traced ", "pickle": "pickled "}.get(entry["kind"], "") + entry["type"]
    if tag == "$placeholder":
        return f"{data[tag]['dtype']}{data[tag]['shape']}"
    if _parts(data) is not None:
        return tag[1:] if tag else type(data).__name__
    return f"{tag[1:]} {json.dumps(data[tag])}" if tag else repr(data)


def _groups(entry: Entry) -> list[dict[str, Any]]:
    """An object's parts, in groups whose keys do not collide. Its own value has the empty key."""
    rest = {key: value for key, value in entry.items() if key not in ("kind", "type")}
    if "tensor" in rest:
        rest[""] = None if (key := rest.pop("tensor")) is None else {"$array": key}
    groups = ("params", "slots") if entry["kind"] in ("op", "traced") else ()
    return [*(_parts(rest.pop(key)) or {} for key in groups), rest.pop("config", {}), rest]


def show(report: Report) -> None:
    found = report["differences"]
    for item in found[:_SHOWN]:
        place, a, b = brief(item["place"] or "(all)"), brief(item["a"], 80), brief(item["b"], 80)
        if item["change"] == "values":
            gap = "NaN or infinity" if item["largest"] is None else f"{item['largest']:.3g}"
            say(f"~ {place}: {item['differing']:,} of {item['elements']:,} differ, by up to {gap}")
        elif item["change"] == "changed":
            say(f"~ {place}: {a} -> {b}")
        else:
            say(f"+ {place}: {b}" if item["change"] == "added" else f"- {place}: {a}")
    rest = f"; --json lists the last {len(found) - _SHOWN:,} too" if len(found) > _SHOWN else ""
    say(f"{counted(len(found), 'difference')}{rest}." if found else "The files hold the same.")
