"""The flow of data through a file's ops, as Mermaid or Graphviz source."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nnops.cli.outline import Entry, Outline, mentions, shape_text, shapes
from nnops.cli.terminal import brief

Ends = list[int]  # the boxes that a value comes from

# Containers that send one input down each of these slots, and the argument that merges them.
_BRANCHING: dict[str, tuple[tuple[str, ...], str | None]] = {
    "Parallel": (("ops/",), "mode"),
    "Bidirectional": (("forward", "backward"), "merge_mode"),
    "Switcher": (("training", "deploying"), None),
}


@dataclass
class _Box:
    """A node, or with something `inside`, a frame."""

    number: int
    lines: list[str]
    inside: list["_Box"] = field(default_factory=list)


class _Flow:
    def __init__(self, outline: Outline) -> None:
        self.top = _Box(0, [])
        self.edges: dict[tuple[int, int], None] = {}
        self._outline, self._count = outline, 0
        self._opened: set[int] = set()
        for place, number in outline.roots():
            if outline.is_op(number):
                given = shape_text(shapes(outline.objects[number]["input"]))
                start = self._node(self.top, [f"{place} input".strip(), given], [])
                self._node(self.top, ["output"], self._op(number, self.top, start))
            elif outline.objects[number]["kind"] == "pickle":
                self._node(self.top, [outline.objects[number]["type"], "pickled"], [])

    def _box(self, frame: _Box, lines: list[str]) -> _Box:
        self._count += 1
        frame.inside.append(_Box(self._count, [brief(line, 60) for line in lines]))
        return frame.inside[-1]

    def _node(self, frame: _Box, lines: list[str], sources: Ends) -> Ends:
        number = self._box(frame, lines).number
        self.edges |= dict.fromkeys((source, number) for source in sources)
        return [number]

    def _op(self, number: int, frame: _Box, sources: Ends) -> Ends:
        entry = self._outline.objects[number]
        kind, name = entry["type"], entry.get("name", entry["type"])
        title = kind if name == kind else f"{name} ({kind})"
        if number in self._opened:  # drawn in full once, so that sharing cannot multiply it
            title += ", shared"
        elif entry["kind"] == "op" and self._outline.children(number):
            self._opened.add(number)
            box = self._box(frame, [title])
            if (ends := self._container(number, box, sources)) is not None and box.inside:
                return ends
            frame.inside.pop()
        self._opened.add(number)
        return self._node(frame, [title, shape_text(shapes(entry.get("output")))], sources)

    def _container(self, number: int, box: _Box, sources: Ends) -> Ends | None:
        entry, children = self._outline.objects[number], dict(self._outline.children(number))
        kind = entry["type"]
        if kind == "Model":
            return self._graph(entry["config"]["graph"]["$graph"], box, sources)
        if kind in ("Sequence", "TimeDistributed", "Transposed"):
            for child in children.values():
                sources = self._op(child, box, sources)
            return sources
        if kind == "Residual":
            ends = self._op(children["op"], box, sources)
            if "shortcut" in children:
                sources = self._op(children["shortcut"], box, sources)
            return self._node(box, ["sum"], ends + sources)
        if kind in _BRANCHING:
            slots, merge = _BRANCHING[kind]
            branches = [child for slot, child in children.items() if slot.startswith(slots)]
            ends = [end for child in branches for end in self._op(child, box, sources)]
            return self._node(box, [entry["config"][merge] if merge else "by mode"], ends)
        return None

    def _graph(self, trace: Entry, box: _Box, sources: Ends) -> Ends:
        """Calls are drawn, and a primitive only where it joins paths."""
        values = [sources] * len(trace["inputs"])

        def sources_of(indices: Iterator[int]) -> Ends:
            return list(dict.fromkeys(end for index in indices for end in values[index]))

        for step in trace["steps"]:
            if "call" in step:
                given = sources_of(mentions(step["arguments"], "$ref"))
                values += [self._op(step["call"]["$object"], box, given)] * len(step["results"])
            else:
                given = sources_of(step.get("inputs", ()))
                values.append(self._node(box, [step["apply"]], given) if len(given) > 1 else given)
        return sources_of(mentions(trace["outputs"], "$ref"))


def draw(outline: Outline, language: str) -> str:
    flow = _Flow(outline)
    if language == "mermaid":
        edges = [f"  n{a} --> n{b}" for a, b in flow.edges]
        return "\n".join(["flowchart TD", *_mermaid(flow.top, "  "), *edges])
    edges = [f"  n{a} -> n{b};" for a, b in flow.edges]
    return "\n".join(["digraph {", "  node [shape=box];", *_dot(flow.top, "  "), *edges, "}"])


def _escaped(box: _Box, entity: str, line_break: str) -> str:
    """Every character that either language could act on becomes a numbered entity."""
    return line_break.join(
        "".join(c if c.isalnum() or c in " (),./-?" else entity.format(ord(c)) for c in line)
        for line in box.lines
    )


def _mermaid(frame: _Box, indent: str) -> Iterator[str]:
    for box in frame.inside:
        node = f'n{box.number}["{_escaped(box, "#{};", "<br>") or " "}"]'
        if box.inside:
            yield f"{indent}subgraph {node}"
            yield from _mermaid(box, indent + "  ")
        yield indent + ("end" if box.inside else node)


def _dot(frame: _Box, indent: str) -> Iterator[str]:
    for box in frame.inside:
        # Graphviz reads escapes after entities, so a backslash is doubled as well.
        text = _escaped(box, "&#{};", "\\n").replace("&#92;", "&#92;&#92;")
        if box.inside:
            yield f'{indent}subgraph cluster{box.number} {{ label="{text}";'
            yield from _dot(box, indent + "  ")
        yield indent + ("}" if box.inside else f'n{box.number} [label="{text}"];')
