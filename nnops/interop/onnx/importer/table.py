"""The table of operators, which the files in `operators/` fill.

A row is a function of a node's inputs, with `None` for one that is left out, and then of its
attributes by name. So what an opset turned from an attribute into an input is one parameter. A row
that needs the node itself takes the keyword `node`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.standard import onnx_module

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET = 7  # before it, operators broadcast by other rules
NEWEST_OPSET = 29


class Row(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]
    since: int
    widens: bool  # float16 is computed in float32, and rounded once


OPERATORS: dict[str, list[Row]] = {}


def operator(*names: str, since: int = 1, widens: bool = False) -> Callable[[Function], Function]:
    """Enter a function as the operators' meaning from opset `since`, until a later row."""

    def enter(function: Function) -> Function:
        row = Row(function, frozenset(inspect.signature(function).parameters), since, widens)
        for name in names:
            OPERATORS.setdefault(name, []).append(row)
        return function

    return enter


def row_for(node: Node) -> Row | None:
    rows = [row for row in OPERATORS.get(node.op_type, ()) if row.since <= (node.opset or 0)]
    return max(rows, key=lambda row: row.since, default=None)


def faults(node: Node) -> Iterator[str]:
    """What is wrong with a node, or unknown about it, whatever its inputs are."""
    if node.op_type not in OPERATORS:
        is_quantized = any(word in node.op_type for word in ("uantize", "QLinear", "Integer"))
        remedy = "; import the model as it was before quantization" if is_quantized else ""
        yield f"the operator is not supported{remedy}"
        return
    if node.opset is None or node.opset > NEWEST_OPSET:
        yield f"its opset is {node.opset}, and the newest known is {NEWEST_OPSET}"
        return
    row, schema = row_for(node), _schema(node.op_type, node.opset)
    current = _schema(node.op_type, max(node.opset, OLDEST_OPSET))
    if not (row and schema and current) or schema.since_version != current.since_version:
        yield f"it is not supported in opset {node.opset}; convert the model to a newer one"
        return
    for name, kind in node.attribute_types.items():
        if name not in row.parameters or name not in schema.attribute_types:
            yield f"the attribute {name!r} is not supported"
        elif kind != schema.attribute_types[name]:
            yield f"the attribute {name!r} has the wrong type"
    if missing := [name for name in schema.required_attributes if name not in node.attributes]:
        yield f"it lacks the attribute {missing[0]!r}"
    is_given = [value is not None for value in node.inputs]
    if len(is_given) not in schema.inputs or len(node.outputs) not in schema.outputs:
        yield f"it cannot have {len(is_given)} inputs and {len(node.outputs)} outputs"
    elif not all(given or i in schema.optional_inputs for i, given in enumerate(is_given)):
        yield "it lacks an input"


class _Schema(NamedTuple):
    since_version: int
    attribute_types: dict[str, int]
    required_attributes: list[str]
    inputs: range
    outputs: range
    optional_inputs: list[int]


@functools.lru_cache(maxsize=1024)
def _schema(op_type: str, opset: int) -> _Schema | None:
    """What the standard allows of an operator, or `None` if the opset lacks it."""
    definitions = onnx_module("onnx.defs")
    if not definitions.has(op_type, opset):
        return None
    schema = definitions.get_schema(op_type, opset)
    return _Schema(
        schema.since_version,
        {name: int(item.type) for name, item in schema.attributes.items()},
        [name for name, item in schema.attributes.items() if item.required],
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        [i for i, item in enumerate(schema.inputs) if item.option.name == "Optional"],
    )
