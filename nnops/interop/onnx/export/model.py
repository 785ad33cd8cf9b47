"""From an op's traced program to an ONNX model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnops import backend as K
from nnops import files
from nnops.errors import ArgumentError, EngineError
from nnops.graph import Program, Tensor, Variable, constant_value, registry
from nnops.graph.passes.decomposition import decompose
from nnops.graph.primitives.recurrent import states_and_lengths
from nnops.graph.traversal import post_order
from nnops.interop.onnx.export.builder import Builder, Port
from nnops.interop.onnx.export.control import CONTROL
from nnops.interop.onnx.export.table import TABLE
from nnops.interop.signature import Signature, final_state_name, trace, unique_name
from nnops.ops import NNOps
from nnops.roles import RandomState, has_roles

if TYPE_CHECKING:
    from onnx import ModelProto

# A protobuf message ends at 2 GiB, and the nodes need some of that.
_MAX_INLINE_BYTES = 2**31 - 2**26


def export_onnx(
    op: NNOps,
    path: str | os.PathLike[str] | None = None,
    *,
    input_shape: Any = None,
    lengths: bool = False,
    states: bool = False,
    step_mask: bool = False,
    external_data: bool | None = None,
) -> "ModelProto":
    """Export what a built op computes outside training as an ONNX `ModelProto`, at opset 18.

    Any op exports, including your own and one loaded without its code, and each RNN layer becomes
    one native node. Inputs are named `x`, `x_1` and so on, and outputs `y`, `y_1`; a dict gives its
    keys. ONNX has no variables, so a stateful op's state becomes optional inputs that default to
    its present value. Each has an output to feed back: `h` to `h0`, `c` to `c0`, and any
    `name_next` to `name`.

    Args:
        path: Where to write the model too, replacing what is there. By default nothing is written.
        input_shape: The input's shape, with `None` for any size, or a list or dict of shapes. By
            default the batch, time and image axes are dynamic, unless the op's code or an
            `N.Model`'s placeholders fix them.
        lengths: Adds the int32 input `lengths [B]`. If your own op was first called with `lengths`,
            the input is there anyway and has that call's type: int64 for a list of integers.
        states: Adds the inputs `h0` and `c0` and the outputs `h` and `c`, all
            `[layers*dirs, B, H]`, for each RNN (`h0_1` and `h_1` for the second). A state that the
            model computes from its inputs stays computed.
        step_mask: Adds the boolean input `step_mask [B, T]`.
        external_data: Whether the weights go to `<path>.data`. By default they do past 2 GB.

    Raises:
        EngineError: The op calls a TensorFlow function that has no primitive.
    """
    signature = trace(op, input_shape, lengths, states, step_mask)
    b = Builder()
    inputs, outputs = _translate(b, signature)
    if external_data is None:
        external_data = sum(array.nbytes for array in b.constants.values()) > _MAX_INLINE_BYTES
    if path is None:
        if external_data:
            raise ArgumentError("a model with external data, as any past 2 GB has, needs a path")
        return b.model(inputs, outputs)
    with files.replacing(path) as target:
        if external_data:
            with Path(f"{target}.data").open("wb") as file:
                model = b.model(inputs, outputs, (f"{target.name}.data", file))
        else:
            model = b.model(inputs, outputs)
        target.write_bytes(model.SerializeToString())
    return model


def _translate(b: Builder, signature: Signature) -> tuple[list[Port], list[Port]]:
    program = decompose(signature.program, lambda node: node.primitive in TABLE)
    updates: dict[Tensor, Tensor] = {
        v: new for v, new in program.updates if not has_roles(v, RandomState)
    }
    nodes = post_order(program.outputs, lambda n: [updates[n]] if n in updates else _operands(n))
    values: dict[Tensor, Any] = dict(zip(program.inputs, signature.inputs, strict=True))
    inputs = [Port(name, signature.axes[name], tensor.dtype) for tensor, name in values.items()]
    results = dict(zip(signature.outputs, program.outputs, strict=True))

    # ONNX has no variables, so state comes in as an input with a default and leaves as an output.
    for variable in (node for node in nodes if node in updates and isinstance(node, Variable)):
        new = updates[variable]
        label = (variable.name or "state").rpartition("/")[2]
        stem = final_state_name(new) or {"carried_h": "h", "carried_c": "c"}.get(label)
        name = unique_name(f"{stem}0" if stem else label, [*results, *(p.name for p in inputs)])
        values[variable], b.constants[name] = name, variable.read()
        inputs.append(Port(name, variable.shape, variable.dtype))
        if not stem or new not in results.values():
            results[unique_name(stem or f"{name}_next", results)] = new

    order = post_order(results.values(), _operands)
    _fold_rnn_operands(b, order, values)
    _add_nodes(b, list(results.values()), values)
    b.finish({name: values[tensor] for name, tensor in results.items()})
    return inputs, [Port(name, tensor.shape, tensor.dtype) for name, tensor in results.items()]


def _add_nodes(b: Builder, outputs: Sequence[Tensor], values: dict[Tensor, Any]) -> list[str]:
    """The names of `outputs`, from the `values` that have names already."""

    def run(body: Program, inputs: Sequence[str]) -> list[str]:
        return _add_nodes(b, body.outputs, dict(zip(body.inputs, inputs, strict=True)))

    for node in post_order(outputs, lambda n: () if n in values else _operands(n)):
        if node in values:
            continue
        if isinstance(node, Variable):
            values[node] = b.constant(node.read(), label=node.name or "variable")
        elif (array := constant_value(node)) is not None:
            values[node] = b.constant(array)
        elif control := CONTROL.get(node.primitive):
            values[node] = control(b, run, node, *(values[x] for x in node.inputs))
        elif node.primitive in TABLE:
            operands = _operands(node)
            names = [values[tensor] if tensor in operands else "" for tensor in node.inputs]
            values[node] = TABLE[node.primitive](b, node, *names)
        else:
            raise EngineError(
                f"cannot export {registry.label(node)} to ONNX, since only "
                "TensorFlow can run it. Write it with K functions, or use export_saved_model"
            )
    return [values[y] for y in outputs]


def _operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs that ONNX needs: it has its own random streams, and states default to zero."""
    if node.primitive == "random":
        return node.inputs[1:]
    if node.primitive == "rnn":
        states, _ = states_and_lengths(node.inputs[2:], node.attrs["mode"])
        return [tensor for tensor in node.inputs if not (tensor in states and _is_zero(tensor))]
    return node.inputs


def _is_zero(tensor: Tensor) -> bool:
    while tensor.primitive == "broadcast_to":
        tensor = tensor.inputs[0]
    return (value := constant_value(tensor)) is not None and not value.any()


def _fold_rnn_operands(b: Builder, order: list[Tensor], values: dict[Tensor, Any]) -> None:
    """Work out each flat buffer now: runtimes and importers expect an RNN's weights as such."""
    varying = set(values)
    for node in order:
        if node.primitive in ("random", "opaque") or varying.intersection(node.inputs):
            varying.add(node)
        if node.primitive == "rnn" and (params := node.inputs[1]) not in varying:
            values[params] = b.constant(K.eval(params))
