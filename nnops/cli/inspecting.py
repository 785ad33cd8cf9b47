"""`nnops inspect`: what a file holds, from its header alone."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnops.archive.reader import holds_pickle
from nnops.archive.source import Source
from nnops.archive.stored_roles import RoleReader
from nnops.cli import diagrams, terminal
from nnops.cli.outline import (
    Entry,
    Outline,
    Shapes,
    joined,
    members,
    places,
    shape_text,
    shapes,
    tag_of,
)
from nnops.cli.terminal import Report, brief, counted, say, size
from nnops.module.codec import decode_spec, expect
from nnops.roles import Parameter

_DATA_SHOWN = 20


def inspect(path: Path) -> Report:
    with Source(path) as source, source.blamed():
        outline, roles = Outline(source), RoleReader()
        variables = {
            number: _variable(source, entry, roles)
            for number, entry in enumerate(outline.objects)
            if outline.is_variable(number)
        }
        manifest, listed = source.manifest, list(variables.values())
        return {
            "file": source.label,
            "bytes": source.size,
            "format": manifest["format"],
            "requires": [expect(name, str, "a feature") for name in manifest["requires"]],
            "pickled_code": holds_pickle(manifest),
            "witness": manifest["witness"] is not None,
            "checkpoint": "training" in manifest,
            "tensors": len(source.layout),
            "parameters": sum(v["parameters"] for v in listed),
            "trainable_parameters": sum(v["parameters"] for v in listed if v["trainable"]),
            "unsaved_bytes": sum(v["bytes"] for v in listed if v["tensor"] is None),
            "ops": list(_ops(outline, variables)),
            "variables": listed,
            "data": list(_data(source, manifest["root"], "")),
        }


def draw(path: Path, language: str) -> str:
    with Source(path) as source, source.blamed():
        return diagrams.draw(Outline(source), language)


def _variable(source: Source, entry: Entry, read_role: RoleReader) -> Report:
    spec, roles = decode_spec(entry), list(map(read_role, entry["roles"]))
    shape = spec.shape if entry["tensor"] is None else source.layout[entry["tensor"]].shape
    count = math.prod(n or 0 for n in shape)
    return {
        "name": expect(entry["name"], str | None, "a variable's name"),
        "tensor": entry["tensor"],
        "shape": list(shape),
        "dtype": spec.dtype.name,
        "roles": [role.__name__ for role in roles],
        "trainable": expect(entry["trainable"], bool, "trainable"),
        "parameters": count if any(issubclass(role, Parameter) for role in roles) else 0,
        "bytes": count * spec.dtype.itemsize,
    }


def _ops(outline: Outline, variables: dict[int, Report]) -> Iterator[Report]:
    """A row for each place in the tree. What is shared is counted at its first."""
    seen: set[int] = set()
    pending = [(place, place, number, 0) for place, number in reversed(outline.roots())]
    while pending:
        place, slot, number, depth = pending.pop()
        entry, is_new = outline.objects[number], number not in seen
        own = outline.variables(number)
        new = [variables[n] for n in own if n not in seen]
        yield {
            "place": place,
            "slot": slot,
            "depth": depth,
            "kind": expect(entry["kind"], str, "a kind"),
            "type": expect(entry["type"], str, "a type's name"),
            "name": expect(entry.get("name"), str | None, "an op's name"),
            "input": _checked_shapes(shapes(entry.get("input"))),
            "output": _checked_shapes(shapes(entry.get("output"))),
            "roles": list(dict.fromkeys(role for n in own for role in variables[n]["roles"])),
            "trainable": bool(entry.get("trainable", True)),
            "shared": not is_new or len(new) < len(own),
            "parameters": sum(v["parameters"] for v in new),
            "bytes": sum(v["bytes"] for v in new),
        }
        for key, child in reversed(outline.children(number)) if is_new else ():
            pending.append((joined(brief(place, 1000), key), key, child, depth + 1))
        seen.update([number, *own])


def _checked_shapes(found: Shapes | None) -> Shapes | None:
    return found and [list(decode_spec({"shape": s, "dtype": "bool"}).shape) for s in found]


def _data(source: Source, data: Any, place: str) -> Iterator[dict[str, str]]:
    """The plain data beside the ops. A list or dict without objects is one line."""
    inside, tag = members(data), tag_of(data)
    if inside is not None and any(tag_of(item) == "$object" for _, item in places(data)):
        for key, item in inside:
            yield from _data(source, item, joined(place, key))
    elif inside is not None:
        yield {"place": place, "summary": f"{(tag or '$list')[1:]} of {len(inside):,}"}
    elif tag == "$array":
        extent = source.layout[data[tag]]
        yield {"place": place, "summary": f"{extent.dtype.name} array {extent.shape}"}
    elif tag != "$object":
        yield {"place": place, "summary": brief(repr(data), 60) if tag is None else tag[1:]}


def show(report: Report, with_variables: bool) -> None:
    say(
        f"{report['file']}: format {report['format']}, {size(report['bytes'])}, "
        f"{counted(report['tensors'], 'tensor')}"
    )
    if report["ops"]:
        say()
        headings = ["Op", "Type", "Input", "Output", "Roles", "Parameters", "Size"]
        terminal.table(headings, map(_op_row, report["ops"]), numbers=2)
    if report["variables"] and (with_variables or not report["ops"]):
        say()
        headings = ["Tensor", "Variable", "Shape", "Dtype", "Roles", "Size"]
        terminal.table(headings, map(_variable_row, report["variables"]), numbers=1)
    if data := report["data"]:
        say()
        rows = [(item["place"] or "(all)", item["summary"]) for item in data[:_DATA_SHOWN]]
        more = [("...", f"{len(data) - len(rows):,} more")] * (len(data) > len(rows))
        terminal.table(("Data", "Value"), rows + more)
    total, trainable = report["parameters"], report["trainable_parameters"]
    say()
    say(f"Parameters: {total:,} ({trainable:,} trainable, {total - trainable:,} frozen)")
    if "structure_only" in report["requires"]:
        say(f"Structure only: {size(report['unsaved_bytes'])} of values are drawn at first use")
    if report["checkpoint"]:
        say("Checkpoint: a training run can resume from it")
    say(f"Witness: {'yes' if report['witness'] else 'none'}")
    say(
        f"Pickled code: {'YES, which runs when it is loaded' if report['pickled_code'] else 'none'}"
    )


def _op_row(op: Report) -> list[str]:
    slot = op["slot"].removeprefix("ops/") if op["depth"] else op["slot"]
    name = op["name"] if op["name"] != op["type"] else None
    label = f"{slot}: {name}" if slot and name else slot or name or op["type"]
    is_op = op["kind"] in ("op", "traced")
    flags = {
        "traced": op["kind"] == "traced",
        "pickled": op["kind"] == "pickle",
        "unbuilt": is_op and op["input"] is None,
        "shared": op["shared"],
        "frozen": not op["trainable"],
    }
    notes = ", ".join(flag for flag, is_set in flags.items() if is_set)
    return [
        "  " * op["depth"] + label,
        f"{brief(op['type'], 100)} ({notes})" if notes else op["type"],
        *(shape_text(op[side]) if is_op else "" for side in ("input", "output")),
        ", ".join(op["roles"]),
        f"{op['parameters']:,}" if op["parameters"] else "",
        size(op["bytes"]) if op["bytes"] else "",
    ]


def _variable_row(variable: Report) -> list[object]:
    roles = [*variable["roles"], *([] if variable["trainable"] else ["frozen"])]
    return [
        variable["tensor"] or "(not saved)",
        variable["name"] or "",
        tuple(variable["shape"]),
        variable["dtype"],
        ", ".join(roles),
        size(variable["bytes"]),
    ]
