"""An op as text: its `repr`, and the table behind `op.summary()`."""

import html
import math
from typing import Any

from nnops.graph import Tensor, Variable
from nnops.graph.arguments import defaults
from nnops.graph.traversal import map_tensors
from nnops.module import structure
from nnops.module.op import Op, type_name
from nnops.roles import Parameter, has_roles

_HEADER = ("Op", "Type", "Input", "Output", "Roles", "Parameters")
_UNSET = {"name": ["None"], "activation": ["linear"]}  # other spellings of these defaults


def one_line(op: Op) -> str:
    """The call that makes `op`, without the arguments that have their defaults."""
    inherited = [cls for cls in type(op).__mro__ if issubclass(cls, Op)][::-1]
    usual = {key: value for cls in inherited for key, value in defaults(cls).items()}
    usual["name"] = type_name(op)
    shown = [
        f"{key}={_brief(value)}"
        for key, value in sorted(op._record.arguments.items(), key=lambda a: a[0] in usual)
        if key not in usual or _brief(value) not in (_brief(usual[key]), *_UNSET.get(key, ()))
    ]
    return f"{type_name(op)}({', '.join(shown)})"


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) > 8:
        return f"[{_brief(value[0])}, ... {len(value) - 1} more]"
    if getattr(value, "ndim", 0) and not isinstance(value, Tensor):
        return f"<array {value.shape}>"
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


def _count(variables: list[Variable]) -> int:
    return sum(math.prod(v.shape) for v in variables if has_roles(v, Parameter))


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def rows(op: Op) -> list[tuple[str, ...]]:
    """A row for each place in the tree. A shared op or variable is counted at its first."""
    found = []
    seen: set[int] = set()
    pending = [(op, op.name, 0)]
    while pending:
        current, label, depth = pending.pop()
        own = structure.own_variables(current)
        roles = dict.fromkeys(role.__name__ for variable in own for role in variable.roles)
        new = [variable for variable in own if id(variable) not in seen]
        notes = [
            *(["shared"] if id(current) in seen or len(new) < len(own) else []),
            *([] if current.trainable else ["frozen"]),
        ]
        shapes = [
            "?" if tensors is None else str(map_tensors(lambda x: tuple(x.shape), tensors))
            for tensors in (current._record.input, current._record.output)
        ]
        kind = type_name(current) + (f" ({', '.join(notes)})" if notes else "")
        count = f"{_count(new):,}" if own else ""
        found.append(("  " * depth + label, kind, *shapes, ", ".join(roles), count))
        if id(current) not in seen:
            below = structure.labelled_children(current)
            pending += [(child, name, depth + 1) for name, child in reversed(below)]
        seen.update(map(id, [current, *own]))
    return [tuple(map(printable, row)) for row in found]


class Printed(str):
    """Text that was just printed. A notebook or a prompt does not show it a second time."""

    __slots__ = ()

    def __repr__(self) -> str:
        return ""

    def _ipython_display_(self) -> None:
        pass


def _footer(op: Op) -> str:
    variables = structure.all_variables(op)
    total, trainable = _count(variables), _count([v for v in variables if v.is_learned])
    return f"{total:,} parameters: {trainable:,} trainable, {total - trainable:,} frozen"


def html_table(op: Op) -> str:
    def line(row: tuple[str, ...], tag: str) -> str:
        sides = [*["left"] * (len(row) - 1), "right"]
        cells = (
            f'<{tag} style="text-align: {side}; white-space: pre">{html.escape(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows(op))
    head = line(_HEADER, "th")
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{_footer(op)}</p>"


def table(op: Op) -> str:
    body = rows(op)
    widths = [max(map(len, column)) for column in zip(_HEADER, *body, strict=True)]

    def line(row: tuple[str, ...]) -> str:
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)]
        return "  ".join([*cells, row[-1].rjust(widths[-1])]).rstrip()

    rule = "-" * len(line(_HEADER))
    return "\n".join([line(_HEADER), rule, *map(line, body), rule, _footer(op)])
