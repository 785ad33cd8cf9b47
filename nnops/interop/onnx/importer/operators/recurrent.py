"""`LSTM`, `GRU` and `RNN`: the fused op where cuDNN's equations fit, and else cells."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xxhash

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor, Variable, topological_order
from nnops.graph.geometry import GATES
from nnops.graph.spec import compatible
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import rearranged_weights
from nnops.interop.onnx.importer.layout import permuted
from nnops.interop.onnx.importer.operators import cells
from nnops.interop.onnx.importer.operators.common import one_of
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.standard import RECURRENT, mode_with, modes_of
from nnops.interop.rnn import layout as layout_of
from nnops.ops import CudnnRNN, NNOps

Weights = Sequence[Tensor | None]  # W, R, B and P, each with an axis of directions


@operator(*RECURRENT, widens=True)
def _recurrence(
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    P: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
    shared: dict[Any, Any],
) -> list[Tensor]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals = ways[one_of(direction, ways, "direction")]
    usual, usual_names = next(iter(modes_of(node.op_type).items()))
    _check_shapes(x, [W, R, B, P], len(reversals), len(GATES[usual]), hidden_size)
    count = len(usual_names) * len(reversals)
    names = [name.capitalize() for name in activations or usual_names * len(reversals)][:count]
    if len(names) != count:
        raise IncompatibleWeightsError(f"it needs {count} activations, got {len(names)}")

    # Within this file, steps are [B, T, ...] and states are [directions, B, H].
    is_batch_major = bool(one_of(layout, (0, 1), "layout"))
    x = x if is_batch_major else permuted(x, [1, 0, 2])
    given = [h0, c0] if node.op_type == "LSTM" else [h0]
    states = [permuted(s, [1, 0, 2]) if s is not None and is_batch_major else s for s in given]
    mode = mode_with(node.op_type, names, len(reversals))
    weights = W, R, B, P
    size = sum(math.prod(w.shape) for w in (W, R))
    shared["copied"] = shared.get("copied", 0) + size
    limits.check(shared["copied"], limits.MAX_REARRANGED, "its RNN nodes have {} weights")
    arrays = [None if weight is None else rearranged_weights(weight) for weight in weights]
    is_stored = all(w is None or a is not None for w, a in zip(weights, arrays, strict=True))
    label = node.name.strip("/").replace("/", ".") or None

    def once(key: Hashable, make: Callable[[], NNOps]) -> NNOps:
        """An RNN that is called twice is exported as two nodes, which cut up the same weights."""
        digests = (a is not None and xxhash.xxh3_128_digest(a.tobytes()) for a in arrays)
        key = key, W.shape, frozenset(_variables(weights)), *digests
        if key not in shared:
            shared[key] = make()
        return shared[key]

    is_plain = clip is None and not input_forget and (node.op_type != "GRU" or linear_before_reset)
    if mode and is_plain and (P is None or (arrays[3] is not None and not arrays[3].any())):
        is_reversed = direction == "reverse"
        rnn: Callable[..., Sequence[Tensor]] = (
            once(mode, lambda: _fused(mode, weights[:3], arrays[:3], label))
            if is_stored
            else functools.partial(_fused_call, mode, weights[:3])
        )
        y, *last = _run(rnn, x, states, lengths, is_reversed)
        y = K.reshape(y, [*K.shape(y)[:2], len(reversals), R.shape[2]])
    else:
        functions = cells.read_activations(names, activation_alpha, activation_beta)
        runs = []
        for i, is_reversed in enumerate(reversals):
            own = tuple(functions[i * len(usual_names) :][: len(usual_names)])
            equations = cells.Equations(
                node.op_type, own, clip, bool(input_forget), bool(linear_before_reset)
            )
            first = [None if state is None else state[i] for state in states]
            if is_stored and equations.fit_a_cell:
                name = f"{label}_backward" if label and i else label
                make = functools.partial(cells.over_cell, equations, _direction(arrays, i), name)
                runs.append(_run(once((equations, i), make), x, first, lengths, is_reversed))
            else:
                step = cells.Step(equations, *_direction(weights, i))
                runs.append(_scanned(step, x, first, lengths, is_reversed))
        outputs, *ends = zip(*runs, strict=True)
        y, last = K.stack(outputs, axis=2), [K.concatenate(each, 0) for each in ends]
    if is_batch_major:
        return [y, *(permuted(state, [1, 0, 2]) for state in last)]
    return [permuted(y, [1, 2, 0, 3]), *last]


def _check_shapes(
    x: Tensor, weights: Weights, directions: int, gates: int, units: int | None
) -> None:
    W, R = weights[:2]
    assert W is not None and R is not None
    if x.ndim != 3 or W.ndim != 3 or R.ndim != 3 or not all((*W.shape, *R.shape)):
        raise ShapeError(f"expects X, W and R of rank 3, got {x.shape}, {W.shape} and {R.shape}")
    units = units or R.shape[2]
    rows = gates * units
    shapes = [(rows, x.shape[2]), (rows, units), (2 * rows,), (3 * units,)]
    for name, weight, shape in zip("WRBP", weights, shapes, strict=True):
        if weight is not None and not compatible(weight.shape, (directions, *shape)):
            raise ShapeError(f"expects {name} of shape {(directions, *shape)}, got {weight.shape}")


def _direction(weights: Sequence[Any], i: int) -> list[Any]:
    return [None if weight is None else weight[i] for weight in weights]


def _variables(weights: Weights) -> list[Variable]:
    nodes = topological_order([weight for weight in weights if weight is not None])
    return [node for node in nodes if isinstance(node, Variable)]


def _run(
    rnn: Callable[..., Sequence[Tensor]],
    x: Tensor,
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    is_reversed: bool,
) -> list[Tensor]:
    y, *last = rnn(K.reverse_sequence(x, lengths) if is_reversed else x, *states, lengths=lengths)
    return [K.reverse_sequence(y, lengths) if is_reversed else y, *last]


def _scanned(
    step: cells.Step,
    x: Tensor,
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    is_reversed: bool,
) -> list[Tensor]:
    zeros = K.zeros([K.shape(x)[0], step.R.shape[1]], x.dtype)
    first = [zeros if s is None else K.broadcast_to(s, K.shape(zeros)) for s in states]
    last, y = K.scan(step, first, step.inputs(x), lengths=lengths, reverse=is_reversed)
    return [y, *(state[None] for state in last)]


def _by_gate(mode: str, weights: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The matrices and the biases, in canonical order."""
    W, R, B = weights
    directions, _, units = R.shape
    gates = layout_of("onnx", mode).gates
    cuts = [slice(i * units, (i + 1) * units) for i in map(gates.index, GATES[mode])]
    matrices = [w[i][cut] for i in range(directions) for w in (W, R) for cut in cuts]
    halves = [] if B is None else [B[:, : len(gates) * units], B[:, len(gates) * units :]]
    return matrices, [half[i][cut] for i in range(directions) for half in halves for cut in cuts]


def _fused(mode: str, weights: Weights, arrays: Sequence[Any], name: str | None) -> CudnnRNN:
    """An op with a variable for each gate, which is frozen if what it was cut from is."""
    (directions, _, features), units = arrays[0].shape, arrays[1].shape[2]
    matrices, biases = _by_gate(mode, arrays)
    options: dict[str, Any] = {"rnn_mode": mode, "is_bidirectional": directions == 2}
    rnn = CudnnRNN(units, matrices, biases or None, return_states=True, name=name, **options)
    rnn(K.placeholder((None, None, features), arrays[0].dtype))
    if not all(variable.trainable for variable in _variables(weights)):
        flags = [None if w is None else rearranged_weights(w, _trainable_flags) for w in weights]
        parts = itertools.chain(*_by_gate(mode, flags))
        for variable, part in zip(rnn.parameters, parts, strict=True):
            variable.trainable = bool(part.any())
    return rnn


def _trainable_flags(variable: Variable) -> np.ndarray:
    return np.full(variable.shape, variable.trainable)


def _fused_call(
    mode: str, weights: Sequence[Any], x: Tensor, *states: Tensor | None, lengths: Tensor | None
) -> Sequence[Tensor]:
    """For weights that the graph computes, which stay expressions."""
    W, R, _ = weights
    directions, _, units = R.shape
    matrices, biases = _by_gate(mode, weights)
    flat = K.params_to_cudnn(matrices, biases or [K.zeros(units, W.dtype)] * len(matrices))
    options: dict[str, Any] = {"rnn_mode": mode, "is_bidirectional": directions == 2}
    options |= zip(("h0", "c0"), states, strict=False)
    x = K.reshape(x, [*K.shape(x)[:2], W.shape[2]])
    return K.cudnn_rnn(x, units, parameters=flat, lengths=lengths, **options)
