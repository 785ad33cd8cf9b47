"""ONNX's `LSTM`, `GRU` and `RNN` nodes."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import as_floats
from nnops.interop.onnx.graph import Graph, NotConstant
from nnops.interop.onnx.standard import RECURRENT, mode_with, modes_of
from nnops.interop.refusals import HintError, refuse
from nnops.interop.rnn import Candidate, Hints, RNNStack, layout
from nnops.interop.rnn.stack import PEEPHOLES, RESET_BEFORE

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_ATTRIBUTES = {
    *("hidden_size", "direction", "layout", "clip", "input_forget", "linear_before_reset"),
    *("activations", "activation_alpha", "activation_beta", "output_sequence"),
}


def find(model: "ModelProto", folder: Path | None, hints: Hints) -> list[Candidate]:
    main = Graph(model, folder)
    everything = list(main.walk())
    nodes = [(graph, node) for graph, node in everything if is_rnn(node)]
    names = [_name(node) for _, node in nodes]
    names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
    # Exporters write a layer that they do not recognize as a loop of matrix products.
    loops = [_loop(graph) for graph, node in everything if node.op_type in ("MatMul", "Gemm")]
    loop = next(filter(None, loops), None)
    found = []
    for name, (graph, node) in zip(names, nodes, strict=True):
        origins, after = graph.origins(node.input[0]), None
        for below, (home, lower) in zip(names, nodes, strict=True):
            if home is graph and origins == set(lower.output[:1]) and _feeds(graph, lower, node):
                after = below
        read = partial(_read, graph, node, hints, bool(loop))
        found.append(Candidate(name, read, after, ordered=True, in_graph=True))
    for _, node in everything:
        if re.search("LSTM|GRU|RNN", node.op_type) and not is_rnn(node):
            cause = f"{node.domain}.{node.op_type} is not ONNX's own LSTM, GRU or RNN"
            refusal = partial(refuse, f"{cause}. Import from the original model")
            found.append(Candidate(_name(node), refusal))
    if loop and not found:
        raise IncompatibleWeightsError(
            f"it has a {loop} of matrix products, which may be an RNN written step by step, but "
            "only LSTM, GRU and RNN nodes are read. Import from the original model"
        )
    return found


def is_rnn(node: "NodeProto") -> bool:
    return node.op_type in RECURRENT and node.domain in ("", "ai.onnx")


def _name(node: "NodeProto") -> str:
    return node.name.strip("/") or node.op_type


def _inputs(node: "NodeProto") -> dict[str, str]:
    return {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name}


def _loop(graph: Graph) -> str | None:
    """The type of the node that runs `graph` again and again, if one does."""
    return next((op_type for op_type in graph.within if op_type != "If"), None)


def _feeds(graph: Graph, lower: "NodeProto", upper: "NodeProto") -> bool:
    """Whether `upper` reads `lower`'s output as cuDNN's next layer would.

    Exporters join the directions in many ways, so noise is sent through the nodes between.
    """
    below, above = graph.attributes(lower), graph.attributes(upper)
    lengths = [graph.origins(_inputs(node).get("sequence_lens", "")) for node in (lower, upper)]
    if lengths[0] != lengths[1] or b"reverse" in (below.get("direction"), above.get("direction")):
        return False
    states = [_inputs(upper).get(role, "") for role in ("initial_h", "initial_c")]
    if any(graph.origins(state) & set(lower.output) for state in states if state):
        return False
    axes = (graph.shapes.get(lower.input[0]) or ["", ""])[:2]
    axes = axes[::-1] if below.get("layout") else axes
    symbols = {axis: size for axis, size in zip(axes, (3, 2), strict=True) if isinstance(axis, str)}

    def arrives(steps: int, batch: int) -> bool:
        try:
            weights = graph.value(lower.input[2])
            shape = steps, batch, len(weights), weights.shape[2]
            graph.reserve(lower.output[0], math.prod(shape))
            noise = np.random.default_rng(0).standard_normal(shape).astype(weights.dtype)
            output = noise.transpose((1, 0, 2, 3) if below.get("layout") else (0, 2, 1, 3))
            arrived = graph.value(upper.input[0], {lower.output[0]: output}, symbols)
        except (NotConstant, ValueError, IndexError):
            return False
        expected = noise.reshape(steps, batch, -1)
        return np.array_equal(arrived, expected.swapaxes(0, 1) if above.get("layout") else expected)

    # A small sample first; the graph's own sizes only if its reshapes insist on them.
    return arrives(3, 2) or arrives(*(symbols[a] if isinstance(a, str) else a for a in axes))


def _read(graph: Graph, node: "NodeProto", hints: Hints, has_loop: bool) -> RNNStack:
    attributes, inputs = graph.attributes(node), _inputs(node)
    if unknown := sorted(set(attributes) - _ATTRIBUTES):
        raise IncompatibleWeightsError(f"it has the attribute {unknown[0]!r}, unknown to ONNX")
    direction = attributes.get("direction", b"forward").decode()
    directions = 2 if direction == "bidirectional" else 1
    mode = _mode(node.op_type, attributes, directions)
    is_reversed = _is_input_reversed(graph, node)
    if direction == "reverse" and is_reversed:
        raise IncompatibleWeightsError("it has direction=reverse, on an input that is reversed too")
    if direction == "reverse" and not hints.go_backwards:
        raise HintError(
            "it has direction=reverse, which cuDNN lacks. Pass go_backwards=True for an RNN with "
            "the same outputs in the order computed, that is, reversed in time"
        )

    def constant(role: str) -> np.ndarray:
        try:
            array = as_floats(inputs[role], graph.value(inputs[role]))
        except NotConstant as error:
            source = graph.producers.get(error.name)
            origin = f"a {source.op_type} node" if source else f"the input {error.name}"
            raise IncompatibleWeightsError(
                f"its input {role} is not stored in the file as it is used: it comes from {origin}"
            ) from None
        if array.shape[:1] != (directions,):
            raise IncompatibleWeightsError(f"{role} is {array.shape}, but it runs {direction}")
        return array

    if "P" in inputs and constant("P").any():
        raise IncompatibleWeightsError(PEEPHOLES)
    biases = constant("B") if "B" in inputs else [None] * directions
    cells = list(map(layout("onnx", mode).decode, constant("W"), constant("R"), biases))
    units = cells[0].R.shape[1]
    if attributes.get("hidden_size", units) != units:
        raise IncompatibleWeightsError(
            f"its hidden_size is {attributes['hidden_size']}, but its weights have {units} units"
        )
    assumed = []
    if loop := _loop(graph):
        if hints.prefix is None:
            raise HintError(
                f"it lies inside a {loop}, which runs it many times. For the RNN of a single "
                "pass, name it with prefix="
            )
        assumed.append(f"your model will repeat this RNN as the {loop} around it does")
    elif has_loop:
        assumed.append("the graph's Loop or Scan, which is left out, is not a layer of this RNN")
    for role, field in (("initial_h", "h0"), ("initial_c", "c0")):
        origins = graph.origins(inputs[role]) if role in inputs else set()
        if all(name in graph.inputs or graph.is_zero(name) for name in origins):
            continue
        try:
            state = as_floats(role, graph.value(inputs[role], symbols={}))
        except NotConstant:
            assumed.append(f"you will pass {field} to each call, since the graph computes {role}")
            continue
        state = state.swapaxes(0, 1) if attributes.get("layout") else state
        if state.shape[::2] != (directions, units) or (state != state[:, :1]).any():
            raise IncompatibleWeightsError(
                f"its stored {role} {state.shape} is not one state shared by every row of the batch"
            )
        cells = [replace(cell, **{field: rows[0]}) for cell, rows in zip(cells, state, strict=True)]
    if "sequence_lens" in inputs and graph.origins(inputs["sequence_lens"]) - graph.inputs:
        assumed.append("you will pass lengths to each call, since the graph sets sequence_lens")
    if is_reversed is None and hints.go_backwards is None:
        assumed.append("go_backwards=False, although the graph reorders this node's input")
    go_backwards = is_reversed or direction == "reverse"
    return RNNStack(mode, [cells], go_backwards=go_backwards).assuming(*assumed)


def _is_input_reversed(graph: Graph, rnn: "NodeProto") -> bool | None:
    """Whether the steps were reversed on their way to `rnn`, as `go_backwards` is exported.

    `None` if they may have been, by indices that are known only when the model runs.
    """
    axis: int | None = graph.attributes(rnn).get("layout", 0)
    is_reversed = False
    for node in graph.route(rnn.input[0]):
        if node.op_type == "ReverseSequence":
            return None
        if node.op_type == "Gather":
            if graph.is_constant(node.input[0]):  # an embedding
                break
            is_along_time = axis in (None, graph.attributes(node).get("axis", 0) % 3)
            if is_along_time and not graph.is_constant(node.input[1]):
                return None
        steps = node.input[4] if node.op_type == "Slice" and len(node.input) == 5 else ""
        if steps and not (graph.is_constant(steps) and (graph.value(steps) > 0).all()):
            if not all(name and graph.is_constant(name) for name in node.input[1:]):
                return None
            for start, end, at, step in zip(*map(graph.value, node.input[1:]), strict=True):
                if step < 0 and (axis is None or at % 3 == axis):
                    if axis is None or (start, step) != (-1, -1) or end > -(2**31) + 1:
                        return None
                    is_reversed = not is_reversed
        elif node.op_type == "Transpose" and axis is not None:
            axis = graph.attributes(node).get("perm", (2, 1, 0))[axis]
        elif node.op_type not in ("Slice", "Identity", "Dropout", "Cast", "CastLike", "Where"):
            axis = None
    return is_reversed


def _mode(op_type: str, attributes: dict[str, Any], directions: int) -> str:
    if op_type == "GRU" and not attributes.get("linear_before_reset"):
        raise IncompatibleWeightsError(f"a GRU with linear_before_reset=0 {RESET_BEFORE}")
    if "clip" in attributes:
        raise IncompatibleWeightsError(
            f"it has clip={attributes['clip']:g}; cuDNN does not clip gates"
        )
    if attributes.get("input_forget"):
        raise IncompatibleWeightsError("it has input_forget=1; cuDNN's gates are not coupled")
    found = [name.decode().capitalize() for name in attributes.get("activations", [])]
    if op_type == "RNN" and found:
        found = found[:directions]  # the default has two entries even for one direction
    modes = modes_of(op_type)
    if mode := mode_with(op_type, found, directions) if found else next(iter(modes)):
        return mode
    expected = " or ".join(map(str, modes.values()))
    raise IncompatibleWeightsError(f"its activations are {found}; cuDNN has {expected}")
