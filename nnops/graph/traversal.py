"""Walking graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nnops.graph.tensor import Tensor

Node = TypeVar("Node")


def post_order(roots: Iterable[Node], children: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Everything reachable from `roots`, each once and after its children, by identity."""
    order: list[Node] = []
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(children(node)))
    return order


def pre_order(root: Node, children: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Everything reachable from `root`, each once and before its children, by identity."""
    found: dict[int, Node] = {}
    pending = [root]
    while pending:
        if id(node := pending.pop()) not in found:
            found[id(node)] = node
            pending.extend(reversed(children(node)))
    return list(found.values())


def topological_order(outputs: Iterable[Tensor], ends: Container[Tensor] = ()) -> list[Tensor]:
    """The nodes behind `outputs`, each after its inputs. The `ends` are listed, not entered."""
    return post_order(outputs, lambda node: () if node in ends else node.inputs)


def nested(value: Any) -> Iterator[Any]:
    """`value` and all that its lists, tuples and dicts hold, those containers included."""
    yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested(item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to everything inside its lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if type(value) is tuple:
        return tuple(map_leaves(function, item) for item in value)
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def with_tensors(template: Any, values: Iterable[Any]) -> Any:
    """`template` with each tensor replaced by the next of `values`."""
    remaining = iter(values)
    return map_tensors(lambda _: next(remaining), template)
