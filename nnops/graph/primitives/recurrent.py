"""The fused recurrence, and the state that it carries between calls."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nnops.errors import ShapeError
from nnops.graph import geometry
from nnops.graph.backward import kept, or_zeros, pull_through
from nnops.graph.build import apply, items
from nnops.graph.compose import arange, as_tensor, cast, reshaped, shaped_like, size, transpose
from nnops.graph.primitives.checks import (
    ANY,
    FLOAT,
    INTEGER,
    at_least,
    expect_axes,
    expect_shape,
    flag,
    natural,
    one_of,
    only,
    shared_dtype,
)
from nnops.graph.primitives.loops import Loop
from nnops.graph.program import Program
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.sizes import known
from nnops.graph.spec import INT64, Spec, compatible
from nnops.graph.tensor import Tensor

Value = TypeVar("Value")


def states_and_lengths(rest: Sequence[Value], mode: str) -> tuple[Sequence[Value], Value | None]:
    """An `rnn`'s inputs after its parameters, told apart."""
    count = 1 + (mode == "lstm")
    return rest[:count], rest[count] if len(rest) > count else None


def check_lengths(lengths: np.ndarray, batch: int, time: int) -> None:
    if lengths.shape != (batch,):
        reason = f"expects lengths of shape {(batch,)}, got {lengths.shape}"
        raise ShapeError(reason, primitive="rnn")
    if batch and not 0 <= lengths.min() <= lengths.max() <= time:
        raise lengths_error(lengths.min(), lengths.max(), time)


def lengths_error(low: int, high: int, time: int) -> ShapeError:
    return ShapeError(f"expects lengths from 0 to {time}, got {low} to {high}", primitive="rnn")


def _rnn(
    x: Tensor,
    params: Tensor,
    *rest: Tensor,
    mode: str,
    units: int,
    layers: int,
    bidirectional: bool,
) -> list[Spec]:
    count, directions = 1 + (mode == "lstm"), 1 + bidirectional
    if len(rest) - count not in (0, 1):
        raise ShapeError(f"takes {count} states and optional lengths, got {len(rest)} inputs")
    if x.ndim != 3 or not x.shape[2]:
        raise ShapeError(f"expects [batch, time, features] with known features, got {x.shape}")
    gates = len(geometry.GATES[mode])
    length = geometry.rnn_params_size(gates, x.shape[2], units, layers, directions)
    if params.shape != (length,):
        raise ShapeError(f"expects {length} flat parameters, got shape {params.shape}")
    states, lengths = states_and_lengths(rest, mode)
    for name, state in zip(("h0", "c0"), states, strict=False):
        expect_shape(name, state, (layers * directions, x.shape[0], units))
    if lengths is not None:
        expect_shape("lengths", lengths, x.shape[:1])
        shared_dtype(INTEGER, lengths)
    dtype = shared_dtype(FLOAT, x, params, *states)
    final = Spec((layers * directions, x.sizes[0], units), dtype)
    return [Spec((*x.sizes[:2], directions * units), dtype), *[final] * count]


def _rnn_rows(node: Tensor, x: Tensor, params: Tensor, *rest: Tensor, **_: Any) -> Signature:
    states = [only(3, 1) for tensor in rest if tensor.ndim == 3]
    lengths = [only(1, 0)] * (len(rest) - len(states))
    return Signature([only(3, 0), [None], *states, *lengths], [only(3, 0), *states])


def _cell(mode: str, a: Tensor, q: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """The new states, from the products of the input, `a`, and of the old state, `q`."""
    units = size(states[0], 1)

    def gate(x: Tensor, k: int) -> Tensor:
        return x[:, k * units : (k + 1) * units]

    if mode == "lstm":
        total = a + q
        i, f, o = (apply("sigmoid", gate(total, k)) for k in (0, 1, 3))
        c = f * states[1] + i * apply("tanh", gate(total, 2))
        return [o * apply("tanh", c), c]
    if mode == "gru":
        r, z = (apply("sigmoid", gate(a, k) + gate(q, k)) for k in (0, 1))
        return [(1 - z) * apply("tanh", gate(a, 2) + r * gate(q, 2)) + z * states[0]]
    return [apply(mode.removeprefix("rnn_"), a + q)]


def _direction(
    mode: str,
    x: Tensor,
    real: Tensor | None,
    weights: Sequence[Tensor],
    first: Sequence[Tensor],
    reverse: bool,
) -> tuple[list[Tensor], Tensor]:
    """The last states and the outputs for time-major `x`. `real [T, B, 1]` is false on padding."""
    w, r, w_bias, r_bias = weights
    loop = Loop(reverse)
    old = list(map(loop.carry, first))
    new = _cell(mode, loop.step(x @ w.T + w_bias), old[0] @ r.T + r_bias, old)
    if real is not None:
        is_real = loop.step(real)
        new = [apply("where", is_real, *pair) for pair in zip(new, old, strict=True)]
    last, (y,) = loop.close(new, new[:1])
    return last, y if real is None else kept(real, y)


def _as_scans(
    x: Tensor,
    params: Tensor,
    *rest: Tensor,
    mode: str,
    units: int,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    directions, blocks, start = 1 + bidirectional, [], 0
    gates = len(geometry.GATES[mode])
    for shape in geometry.rnn_blocks(gates, size(x, 2), units, layers, directions):
        blocks.append(reshaped(params[start : (start := start + math.prod(shape))], shape))
    matrices, biases = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
    states, lengths = states_and_lengths(rest, mode)
    states = [reshaped(state, [layers * directions, size(x, 0), units]) for state in states]

    y, real = transpose(x, (1, 0, 2)), None
    if lengths is not None:
        steps = arange(size(x, 1))
        real = steps[:, None, None] < apply("checked_lengths", lengths, x)[:, None]
        y = kept(real, y)
    finals: list[list[Tensor]] = []
    halves: list[Tensor] = []
    for slot in range(layers * directions):
        weights = [*matrices[2 * slot : 2 * slot + 2], *biases[2 * slot : 2 * slot + 2]]
        first = [state[slot] for state in states]
        last, half = _direction(mode, y, real, weights, first, reverse=bool(halves))
        finals.append(last)
        halves.append(half)
        if len(halves) == directions:
            y, halves = apply("concatenate", *halves, axis=2) if bidirectional else half, []
    return [transpose(y, (1, 0, 2)), *(as_tensor(list(s)) for s in zip(*finals, strict=True))]


def _rnn_gradient(back: Backward, *inputs: Tensor, **attrs: Any) -> Gradients:
    given, needs_dx = map(or_zeros, back.gradients, back.results), back.wanted[0]
    found = items(apply("rnn_gradient", back.y, *given, *inputs, **attrs, needs_dx=needs_dx))
    return found if needs_dx else [None, *found]


_STACK = {
    "mode": one_of(*geometry.GATES),
    "units": at_least(1),
    "layers": at_least(1),
    "bidirectional": flag,
}

# (x [B, T, I], cuDNN's flat buffer, h0, c0 if LSTM, lengths if any) -> (y, h, c if LSTM).
# States are [layers*dirs, B, H]. A length outside 0 .. T is an error.
define(
    "rnn",
    _rnn,
    attrs=_STACK,
    rows=_rnn_rows,
    decompose=_as_scans,
    gradient=_rnn_gradient,
    is_costly=True,
)


def _checked_lengths(lengths: Tensor, x: Tensor) -> Spec:
    expect_axes(x, 1)
    expect_shape("lengths", lengths, x.shape[:1])
    shared_dtype(INTEGER, lengths)
    return Spec(x.sizes[:1], INT64)


# (lengths, x [B, T, ...]) -> the lengths in int64, refused as `rnn` refuses them.
define(
    "checked_lengths",
    _checked_lengths,
    rows=lambda node, lengths, x: Signature([only(1, 0), only(x.ndim, 0)], [only(1, 0)]),
    decompose=lambda lengths, x: reshaped(cast(lengths, INT64), [size(x, 0)]),
)


def gradients_and_inputs(
    rest: Sequence[Value], mode: str
) -> tuple[Sequence[Value], Sequence[Value]]:
    """An `rnn_gradient`'s inputs after `y`: the results' gradients, and the `rnn`'s inputs."""
    count = 2 + (mode == "lstm")
    return rest[:count], rest[count:]


def _rnn_gradient_specs(y: Tensor, *rest: Tensor, needs_dx: bool, **attrs: Any) -> list[Spec]:
    given, inputs = gradients_and_inputs(rest, attrs["mode"])
    for gradient, spec in zip(given, _rnn(*inputs, **attrs), strict=True):
        expect_shape("a gradient", gradient, list(map(known, spec.shape)))
    return [Spec(x.sizes, x.dtype) for x in inputs[not needs_dx : 1 + len(given)]]


def _through_scans(y: Tensor, *rest: Tensor, needs_dx: bool, **attrs: Any) -> list[Tensor]:
    given, inputs = gradients_and_inputs(rest, attrs["mode"])
    chosen = range(not needs_dx, 1 + len(given))
    wanted = [i in chosen for i in range(len(inputs))]
    found = pull_through(lambda *inputs: _as_scans(*inputs, **attrs), inputs, given, wanted)
    return [or_zeros(found[i], inputs[i]) for i in chosen]


# (y, the gradients of an `rnn`'s results, its inputs) -> (dx if needed, dparams, dh0, dc0 if LSTM).
# The value does not depend on `y`. It leads an engine to `y.inputs[0]`, the forward node, whose
# tape saves running that again.
define(
    "rnn_gradient",
    _rnn_gradient_specs,
    attrs={**_STACK, "needs_dx": flag},
    decompose=_through_scans,
    is_costly=True,
    is_internal=True,
)


def with_forward_nodes(program: Program) -> Program:
    """`program`, with an `rnn` node behind the `y` of each `rnn_gradient`, if one was missing."""

    def is_alone(node: Tensor) -> bool:
        source = node.inputs[0] if node.primitive == "rnn_gradient" else None
        return source is not None and [x.primitive for x in source.inputs] != ["rnn"]

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not is_alone(node):
            return None
        _, given = gradients_and_inputs(inputs[1:], node.attrs["mode"])
        y = items(apply("rnn", *given, **{key: node.attrs[key] for key in _STACK}))[0]
        return apply("rnn_gradient", y, *inputs[1:], **node.attrs)

    return program.rewritten(rule) if any(map(is_alone, program.nodes)) else program


def _carry(kept: Tensor, fresh: Tensor, *, axis: int) -> Spec:
    expect_axes(fresh, axis)
    expect_shape("a state", kept, [None if i == axis else n for i, n in enumerate(fresh.shape)])
    rows = kept.shape[axis]
    if rows and not compatible([rows], [fresh.shape[axis]]):
        raise ShapeError(
            f"carries the state of {rows} rows, got a batch of {fresh.shape[axis]}; "
            "call reset_states() before changing the batch size"
        )
    return Spec(fresh.sizes, shared_dtype(ANY, kept, fresh))


def carry(kept: Any, fresh: Any, *, axis: int) -> Any:
    """The primitive itself, for the engines whose values know their shapes."""
    if kept.shape[axis] and kept.shape != fresh.shape:
        raise ShapeError(f"carries a state of shape {tuple(kept.shape)}, got {tuple(fresh.shape)}")
    return kept if kept.shape[axis] else fresh


def _carry_gradient(back: Backward, old: Tensor, fresh: Tensor, *, axis: int) -> Gradients:
    rows = as_tensor(size(old, axis), INT64)
    used = apply("take", back.dy, apply("arange", rows), axis=axis)
    return shaped_like(used, old), kept(rows == 0, back.dy)


# `fresh` if `kept` is empty along `axis`, else `kept`, which must match it.
define("carry", _carry, attrs={"axis": natural}, gradient=_carry_gradient)
