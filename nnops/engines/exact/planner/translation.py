"""Giving each node of a program its calls."""

import math
from collections.abc import Sequence

from nnops.engines.exact.planner.arrays import COMPUTING, MOVING, Row, size_as_tensor
from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.control import CONTROL
from nnops.engines.exact.planner.fusion import is_fusible
from nnops.engines.exact.planner.host import ON_HOST, on_host, runs_in_kernel
from nnops.engines.exact.planner.products import PRODUCTS, finished_by_product
from nnops.engines.exact.planner.recurrent import RECURRENT
from nnops.graph import Program, Tensor, apply, fill_shape
from nnops.graph.build import apply_sized
from nnops.graph.registry import size_inputs
from nnops.graph.sizes import Size

_UNCHANGED = ("identity", "stop_gradient")


def supports(node: Tensor) -> bool:
    if node.primitive in _ANY_DTYPE or node.primitive in ("size", *CONTROL, *_UNCHANGED):
        return True
    if not runs_in_kernel(node):
        return node.primitive in ON_HOST
    return node.primitive in _ROWS or is_fusible(node)


def prepared(program: Program, given: dict[Tensor, Tensor] | None = None) -> Program:
    """Without the nodes that change nothing, which would only come between others in a chain."""

    def simpler(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if node.primitive in _UNCHANGED:
            return inputs[0]
        if node.attrs.get("distribution") == "normal" and runs_in_kernel(node):
            return _normal(node, *inputs)
        if node.primitive not in ("reshape", "broadcast_to"):
            return None
        new = apply(node.primitive, *inputs, **node.attrs)
        return inputs[0] if new.sizes == inputs[0].sizes and new.shape == inputs[0].shape else new

    return program.rewritten(simpler, given)


def _normal(node: Tensor, key: Tensor, *dims: Tensor) -> Tensor:
    sizes = fill_shape(node.attrs["shape"], dims)
    shape = [math.prod(sizes), 2]
    pairs = apply_sized("random", key, shape, distribution="uniform", dtype="float32")
    radius = apply("sqrt", -2 * apply("log", 1 - pairs[..., 0]))
    return apply_sized("reshape", radius * apply("cos", 2 * math.pi * pairs[..., 1]), sizes)


def translate(b: Builder, program: Program) -> None:
    """Plan every node, given the values of the inputs and variables."""
    for node in program.nodes:
        if node.primitive != "size":
            b.readers.update(node.inputs)
        if node.primitive == "rnn_gradient":
            b.shared["taped", *node.inputs[0].inputs[:1]] = True
    b.readers.update(program.results)
    for node in program.nodes:
        b.note_holder(node)
        if node.inputs:
            _translate_node(b, node)


def _translate_node(b: Builder, node: Tensor) -> None:
    if size_inputs(node):
        b.load_sizes(node.sizes)
        b.require_natural(node.sizes)
    value = None if node.ndim or node.symbolic is None else node.symbolic.item()
    if node.primitive == "size" or (isinstance(value, Size) and not value.from_data):
        b.values[node] = size_as_tensor(b, node)
    elif node.primitive in CONTROL:
        b.values[node] = CONTROL[node.primitive](b, _body, node)
    elif node.primitive not in _ANY_DTYPE and not runs_in_kernel(node):
        b.values[node] = on_host(b, node)
    elif (finished := finished_by_product(b, node)) is not None:
        b.values[node] = finished
    elif is_fusible(node) or (
        node.primitive == "broadcast_to" and b.fuser.spreads_a_row_value(node)
    ):
        b.fuser.add(node)
    else:
        b.values[node] = _ROWS[node.primitive](b, node, *node.inputs)


def _body(b: Builder, body: Program, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    translate(b, body := prepared(body, dict(zip(body.inputs, inputs, strict=True))))
    return body.outputs


_ANY_DTYPE = {*MOVING, "checked_lengths"}
_ROWS: dict[str, Row] = {**MOVING, **COMPUTING, **PRODUCTS, **RECURRENT}
