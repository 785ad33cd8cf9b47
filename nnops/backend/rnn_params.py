"""RNN parameters in cuDNN's canonical order: a variable per gate, or one flat vector.

The order is by layer, then direction (forward first). Within each come the input matrices
`[H, in]` of every gate, then the recurrent matrices `[H, H]`. Biases `[H]` follow the same order.
"""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from nnops.backend import initializers
from nnops.backend.shapes import concatenate, flatten, reshape
from nnops.backend.state import variable, variable_scope
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import holds_tensor
from nnops.graph.geometry import GATES, rnn_input_widths, rnn_params_size
from nnops.graph.spec import floatx
from nnops.roles import Bias, Weight
from nnops.validate import one_of, positive

__all__ = [
    "init_rnn",
    "params_to_cudnn",
    "cudnn_to_params",
    "sort_cudnn_params",
    "cudnn_params_size",
]

_NAME = re.compile(r"(?:^|/)layer(\d+)_(fw|bw)_(b?)([WR])_([a-z])$")


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]


def slot_kind(name: str) -> str | None:
    """`"W"`, `"R"` or `"b"` for the name of an RNN's input matrix, recurrent matrix or bias."""
    found = _NAME.search(name)
    return None if found is None else found[3] or found[4]


def check_mode(rnn_mode: object) -> str:
    return one_of(rnn_mode, GATES, "rnn_mode")


def gate_names(num_gates: int | str) -> tuple[str, ...]:
    if isinstance(num_gates, str):
        return GATES[check_mode(num_gates)]
    by_count = {len(gates): gates for gates in GATES.values()}
    if num_gates not in by_count:
        raise ArgumentError(f"num_gates is a mode or one of {sorted(by_count)}, got {num_gates!r}")
    return by_count[num_gates]


def layout(
    input_dim: int,
    hidden_dim: int,
    num_layers: int,
    num_gates: int | str,
    skip_input: bool,
    is_bidirectional: bool,
) -> tuple[list[Slot], list[Slot]]:
    """The name and shape of each weight and of each bias, in canonical order."""
    gates, directions = gate_names(num_gates), 1 + bool(is_bidirectional)
    sizes = _checked_sizes(input_dim, hidden_dim, num_layers, skip_input)
    weights, biases = [], []
    for position, width in enumerate(rnn_input_widths(*sizes, directions)):
        layer, backward = divmod(position, directions)
        prefix = f"layer{layer}_{'bw' if backward else 'fw'}"
        for kind, columns in (("W", width), ("R", sizes[1])):
            if kind == "R" or layer or not skip_input:
                weights += [Slot(f"{prefix}_{kind}_{g}", (sizes[1], columns)) for g in gates]
            biases += [Slot(f"{prefix}_b{kind}_{g}", (sizes[1],)) for g in gates]
    return weights, biases


def _checked_sizes(
    input_dim: int, hidden_dim: int, num_layers: int, skip_input: bool
) -> tuple[int, int, int]:
    width, units = positive(input_dim, "input_dim"), positive(hidden_dim, "hidden_dim")
    if skip_input and width != units:
        raise ShapeError(f"with skip_input the input width must be the {units} units, got {width}")
    return width, units, positive(num_layers, "num_layers")


def specs_for(spec: Any, slots: Sequence[Slot], what: str) -> list[Any]:
    """One spec for each slot, from a single spec or from the canonical list."""
    if isinstance(spec, initializers.Initializer):
        return [spec.for_part(index) for index in range(len(slots))]
    if not isinstance(spec, list | tuple):
        return [spec] * len(slots)
    if len(spec) != len(slots):
        raise ShapeError(
            f"{what} must list {len(slots)} values in canonical order, got {len(spec)}"
        )
    return list(spec)


def init_rnn(
    input_dim: int,
    hidden_dim: int,
    num_layers: int = 1,
    num_gates: int | str = 1,
    W_init: Any = initializers.glorot_uniform,
    b_init: Any = 0.0,
    skip_input: bool = False,
    is_bidirectional: bool = False,
    cudnn_vector: bool = False,
    name: str | None = None,
) -> Any:
    """Make an RNN's variables, one for each gate's matrix or bias, in canonical order.

    Args:
        input_dim: The number of input features.
        hidden_dim: The number of units.
        num_gates: A mode, such as `"lstm"`, or its number of gates: 4, 3 for a GRU, or 1.
        W_init: An initializer for every matrix, or a list with an array or initializer for each.
        b_init: The same for the biases.
        skip_input: The first layer has no input matrices, so `input_dim` must equal `hidden_dim`.
        cudnn_vector: Return the flat vector over the variables.
        name: A scope for the variables' names.

    Returns:
        The lists `(weights, biases)`, or with `cudnn_vector` one tensor.
    """
    slots = layout(input_dim, hidden_dim, num_layers, num_gates, skip_input, is_bidirectional)
    with variable_scope(name) if name else nullcontext():
        weights, biases = make_variables(slots, W_init, b_init, floatx())
    return params_to_cudnn(weights, biases) if cudnn_vector else (weights, biases)


def make_variables(slots: Sequence[list[Slot]], W_init: Any, b_init: Any, dtype: np.dtype) -> Any:
    groups = zip(slots, (W_init, b_init), ("W_init", "b_init"), (Weight, Bias), strict=True)
    return tuple(
        [
            variable(initializers.draw(spec, slot.shape, dtype, slot.name), dtype, slot.name, role)
            for slot, spec in zip(group, specs_for(init, group, what), strict=True)
        ]
        for group, init, what, role in groups
    )


def params_to_cudnn(weights: Sequence[Any], biases: Sequence[Any]) -> Any:
    """cuDNN's flat vector: all matrices, row-major, then all biases. Arrays give an array."""
    parts = [*weights, *biases]
    if not holds_tensor(parts):
        return np.concatenate([np.ravel(part) for part in parts])
    return concatenate([flatten(part) for part in parts])


def cudnn_params_size(
    input_dim: int,
    hidden_dim: int,
    num_layers: int = 1,
    num_gates: int | str = 1,
    skip_input: bool = False,
    is_bidirectional: bool = False,
) -> int:
    """The length of cuDNN's flat vector, for sizes as in `K.init_rnn`."""
    width, units, layers = _checked_sizes(input_dim, hidden_dim, num_layers, skip_input)
    gates, directions = len(gate_names(num_gates)), 1 + bool(is_bidirectional)
    return rnn_params_size(gates, 0 if skip_input else width, units, layers, directions)


def cudnn_to_params(
    params: Any,
    input_dim: int,
    hidden_dim: int,
    num_layers: int = 1,
    num_gates: int | str = 1,
    skip_input: bool = False,
    is_bidirectional: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Cut cuDNN's flat vector into `(weights, biases)`, for sizes as in `K.init_rnn`.

    An array gives arrays, and a tensor gives tensors.
    """
    description = (input_dim, hidden_dim, num_layers, num_gates, skip_input, is_bidirectional)
    symbolic = isinstance(params, Tensor)
    flat = params if symbolic else np.array(params)
    if flat.shape != (count := cudnn_params_size(*description),):
        raise ShapeError(f"expected {count} flat parameters, got shape {flat.shape}")
    weights, biases = layout(*description)
    parts, start = [], 0
    for slot in weights + biases:
        piece = flat[start : start + math.prod(slot.shape)]
        parts.append(reshape(piece, slot.shape) if symbolic else piece.reshape(slot.shape))
        start += math.prod(slot.shape)
    return parts[: len(weights)], parts[len(weights) :]


def sort_cudnn_params(
    weights: Sequence[Tensor], biases: Sequence[Tensor], rnn_mode: str
) -> tuple[list[Tensor], list[Tensor]]:
    """Put one RNN's variables into canonical order, by their names, as `(weights, biases)`."""
    gates = GATES[check_mode(rnn_mode)]

    def place(parameter: Tensor, is_bias: bool) -> tuple[int, bool, bool, int]:
        found = _NAME.search(as_tensor(parameter).name or "")
        if not found or found[5] not in gates or bool(found[3]) != is_bias:
            kind = "bias" if is_bias else "weight"
            raise ArgumentError(f"{parameter!r} is not named as a {kind} of a {rnn_mode} RNN")
        return int(found[1]), found[2] == "bw", found[4] == "R", gates.index(found[5])

    def in_order(group: Sequence[Tensor], is_bias: bool) -> list[Tensor]:
        placed = {place(parameter, is_bias): parameter for parameter in group}
        if len(placed) != len(group) or len(group) % len(gates):
            raise ArgumentError(f"these {len(group)} variables are not those of one {rnn_mode} RNN")
        return [placed[key] for key in sorted(placed)]

    return in_order(weights, False), in_order(biases, True)
