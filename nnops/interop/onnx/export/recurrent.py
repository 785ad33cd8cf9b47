"""The `rnn` primitive as ONNX's own `LSTM`, `GRU` or `RNN`, a node to a layer."""

import numpy as np

from nnops import backend as K
from nnops.graph import Tensor
from nnops.graph.primitives.recurrent import states_and_lengths
from nnops.interop.onnx.export.builder import Builder
from nnops.interop.onnx.standard import NODES
from nnops.interop.rnn import RNNStack, layout


def rnn(b: Builder, node: Tensor, x: str, params: str, *rest: str) -> list[str]:
    """A state named "" starts at zero."""
    mode, directions = node.attrs["mode"], 1 + node.attrs["bidirectional"]
    initial, lengths = states_and_lengths(rest, mode)
    lengths = b.cast(lengths, np.int32) if lengths else ""
    op_type, activations = NODES[mode]
    attributes = {
        "hidden_size": node.attrs["units"],
        "direction": "bidirectional" if directions == 2 else "forward",
        "activations": activations * directions if op_type == "RNN" else None,
        "linear_before_reset": 1 if op_type == "GRU" else None,
    }
    zero = np.zeros((), node.inputs[0].dtype)
    x = b.op("Transpose", x, perm=(1, 0, 2))  # ONNX Runtime has no batch-major kernel
    if lengths:
        # ONNX does not say what happens in the padding, or to an empty row's state.
        steps = b.op("Range", np.int64(0), b.op("Squeeze", b.size(x, 0), [0]), np.int64(1))
        column = b.op("Unsqueeze", b.cast(lengths, np.int64), [1])
        is_real = b.op("Less", b.op("Unsqueeze", steps, [1, 2]), column)
        x = b.op("Where", is_real, x, zero)
    finals = []
    for depth, weights in enumerate(_weights(b, node, params)):
        rows = [depth * directions], [(depth + 1) * directions]
        states = [state and b.op("Slice", state, *rows) for state in initial]
        y, *final = b.ops(op_type, 1 + len(initial), x, *weights, lengths, *states, **attributes)
        finals.append(final)
        y = b.op("Transpose", y, perm=(0, 2, 1, 3))
        x = b.op("Reshape", y, [0, 0, directions * node.attrs["units"]])
    states = [b.op("Concat", *layers, axis=0) for layers in zip(*finals, strict=True)]
    if lengths:
        x, ran = b.op("Where", is_real, x, zero), b.op("Greater", column, [0])
        states = [
            b.op("Where", ran, new, old or zero) for new, old in zip(states, initial, strict=True)
        ]
    return [b.op("Transpose", x, perm=(1, 0, 2)), *states]


def _weights(b: Builder, node: Tensor, params: str) -> list[list[str]]:
    """Each layer's `W`, `R` and `B`: constants if the flat buffer is one, else gathered from it."""
    known = params in b.constants
    flat = b.constants[params] if known else np.arange(node.inputs[1].shape[0])
    mode, units, depth = (node.attrs[key] for key in ("mode", "units", "layers"))
    both_ways = node.attrs["bidirectional"]
    gates = K.cudnn_to_params(flat, node.inputs[0].shape[2], units, depth, mode, False, both_ways)
    stack = RNNStack.from_params(mode, 1 + both_ways, *gates, skip_input=False)

    def stacked(name: str, *directions: np.ndarray) -> str:
        array = np.stack(directions)
        return b.constant(array, label=name) if known else b.op("Gather", params, array)

    encode = layout("onnx", mode).encode
    return [list(map(stacked, "WRB", *map(encode, layer))) for layer in stack.layers]
