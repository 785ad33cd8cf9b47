"""An op's children and variables. Attributes define them, so names come from structure."""

import math
from collections.abc import Iterator
from typing import Any

from nnops.errors import ArgumentError
from nnops.graph import Tensor, Variable, topological_order
from nnops.graph.traversal import pre_order
from nnops.module.op import Op, type_name
from nnops.module.registry import is_built_in

_CONTAINER_DEPTH = 8


def _held(value: object, path: str, kind: type, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, list | tuple | dict) and depth < _CONTAINER_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _held(item, f"{path}/{key}", kind, depth + 1)


def _in_attributes(op: Op, kind: type) -> dict[str, Any]:
    attributes = vars(op) if op._record.slots is None else op._record.slots | vars(op)
    found = (pair for name, value in attributes.items() for pair in _held(value, name, kind))
    return {path: value for path, value in found if value is not op}


def child_slots(op: Op) -> dict[str, Op]:
    """The ops in `op`'s attributes, and in the lists and dicts there, by path."""
    return _in_attributes(op, Op)


def variable_slots(op: Op) -> dict[str, Variable]:
    """The variables that a user's op keeps in plain attributes."""
    return {} if is_built_in(op) else _in_attributes(op, Variable)


def _replaced(value: Any, path: str, new: dict[str, Any], depth: int = 0) -> Any:
    if isinstance(value, Op | Variable):
        same_kind = isinstance(new.get(path), Variable) == isinstance(value, Variable)
        return new.get(path, value) if same_kind else value
    if not isinstance(value, list | tuple | dict) or depth >= _CONTAINER_DEPTH:
        return value
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    items = {key: _replaced(item, f"{path}/{key}", new, depth + 1) for key, item in pairs}
    if all(items[key] is item for key, item in pairs):
        return value
    if isinstance(value, dict):
        return items
    return getattr(value, "_make", type(value))(items.values())


def replace_slots(op: Op, new: dict[str, Any]) -> None:
    """Put `new[path]` wherever `op` holds an op or a variable at `path`."""
    for name, value in list(vars(op).items()):
        if (changed := _replaced(value, name, new)) is not value:
            setattr(op, name, changed)


def children(op: Op) -> list[Op]:
    return list({id(c): c for c in (*child_slots(op).values(), *op._record.called)}.values())


def walk(op: Op) -> list[Op]:
    """`op` and all below it, each once, parents first."""
    return pre_order(op, children)


def revision(op: Op) -> int:
    """A number that grows whenever `op`, or an op below it, is edited."""
    return sum(member._record.revision for member in walk(op))


def own_variables(op: Op) -> list[Variable]:
    """The variables of `op` itself, with those behind its tied parameters."""
    record = op._record
    held: list[Tensor] = [*record.params.values(), *variable_slots(op).values(), *record.attached]
    return [node for node in topological_order(held) if isinstance(node, Variable)]


def all_variables(op: Op) -> list[Variable]:
    return list(dict.fromkeys(v for member in walk(op) for v in own_variables(member)))


def labelled_children(op: Op) -> list[tuple[str, Op]]:
    """Each place that holds a child, by the child's name if it was given one, else by its slot."""
    places = [*child_slots(op).items(), *((str(i), c) for i, c in enumerate(op._record.called))]
    return [
        (path.removeprefix("ops/") if child.name == type_name(child) else child.name, child)
        for path, child in places
    ]


def label(parent: Op, child: Op) -> str:
    return next((name for name, held in labelled_children(parent) if held is child), child.name)


def adopt(op: Op, reached: list[Op | Variable], started: float = math.inf) -> None:
    """Make the ops and variables that `op`'s code reached part of `op`."""
    known = {id(item) for item in (op, *children(op), *own_variables(op))}
    if known.issuperset(map(id, reached)):
        return
    known |= {id(item) for item in (*walk(op), *all_variables(op))}
    for stranger in {id(item): item for item in reached if id(item) not in known}.values():
        if isinstance(stranger, Variable) and stranger.serial < started:
            op._record.attached.append(stranger)
        elif isinstance(stranger, Op) and stranger._record.serial < started:
            op._record.called.append(stranger)
        elif isinstance(stranger, Variable) or all_variables(stranger):
            raise ArgumentError.of_op(
                f"makes {stranger!r} anew at each call, so its outputs would not repeat; "
                "make variables, and ops that hold them, in __init__ or _initialize"
            )
