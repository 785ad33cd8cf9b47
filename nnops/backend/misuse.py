"""Warnings for steps that run without an error, and train badly."""

import warnings
import weakref
from collections.abc import Sequence

import numpy as np

from nnops import engines, kernels
from nnops.backend.measures import measure_of
from nnops.errors import ArgumentError
from nnops.graph import Tensor, Update, Variable, constant_value, lower
from nnops.graph.traversal import topological_order
from nnops.roles import BatchNormStatistic, OptimizerState, RandomState, has_roles

_KEEPS_VALUES = ("identity", "cast", "reshape", "transpose", "index", "take", "by_mode", "update")

_reported: weakref.WeakSet[Tensor] = weakref.WeakSet()


def _warn_once(culprit: Tensor, message: str) -> None:
    if culprit not in _reported:
        _reported.add(culprit)
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _is_guarded(x: Tensor) -> bool:
    """Whether `x` only keeps its first input off 0 or 1, as one does before taking a logarithm."""
    is_shifted = x.primitive in ("maximum", "minimum", "add")
    return is_shifted and x.inputs[1].primitive == "constant" and not x.inputs[1].ndim


def zeroes_padding(x: Tensor) -> bool:
    """Whether `x` is its second input under a step mask."""
    if x.primitive != "where" or (other := constant_value(x.inputs[2])) is None:
        return False
    return not other.any() and (x.inputs[0].shape[-1:] == (1,) or x.dtype.kind == "i")


def check_logits(loss: str, logits: Tensor) -> None:
    """Warn if `logits` are probabilities already."""
    while logits.primitive in _KEEPS_VALUES or _is_guarded(logits) or zeroes_padding(logits):
        logits = logits.inputs[logits.primitive == "where"]
    if logits.primitive in ("softmax", "sigmoid"):
        _warn_once(
            logits,
            f"{loss} takes logits, but is given the output of a {logits.primitive}, so the model "
            f"will learn badly; give it the values from before the {logits.primitive}",
        )


class TargetCheck:
    """Warns of a batch whose targets a cross-entropy among `roots` is not meant for."""

    def __init__(self, inputs: Sequence[Tensor], roots: Sequence[Tensor], training: bool) -> None:
        self._flags = {
            node: measure.bad_targets
            for node in _nodes_between(inputs, roots)
            if (measure := measure_of(node)) and measure.bad_targets is not None
            if node not in _reported and _needs_only(inputs, measure.bad_targets)
        }
        if self._flags:
            program = lower(inputs, list(self._flags.values()), training=training)
            engine = "exact" if kernels.available() else "auto"
            self._run = engines.compile_program(program, engine, "cpu")[1]

    def __bool__(self) -> bool:
        return bool(self._flags)

    def __call__(self, arrays: Sequence[np.ndarray]) -> None:
        for loss, is_bad in zip(self._flags, self._run(arrays) if self else (), strict=True):
            if is_bad:
                _warn_once(
                    loss,
                    f"the targets of {loss.name} are not a probability distribution: it expects "
                    "values from 0 to 1, which for a softmax sum to 1 in each row. Rescale them, "
                    "or use sigmoid_cross_entropy for several labels a row, or mean_squared_error "
                    "for regression",
                )


def _nodes_between(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    fed = set(inputs)
    return [x for x in topological_order(outputs, fed) if x not in fed]


def _needs_only(inputs: Sequence[Tensor], tensor: Tensor) -> bool:
    """Whether a batch alone decides `tensor`, so that computing it runs no model."""
    return not any(
        isinstance(node, Variable) or node.primitive in ("placeholder", "opaque")
        for node in _nodes_between(inputs, [tensor])
    )


def _check_mode(inputs: Sequence[Tensor], updates: Sequence[Update], training: bool) -> None:
    """Warn of an optimizer's step that leaves dropout or batch normalisation switched off."""
    steps = [new for variable, new in updates if has_roles(variable, OptimizerState)]
    if training or not steps:
        return
    try:
        programs = [lower(inputs, [], updates, training=mode) for mode in (True, False)]
    except ArgumentError:  # only the other mode needs some placeholder, so this one is meant
        return
    on, off = ({variable for variable, _ in program.updates} for program in programs)
    if any(has_roles(variable, (RandomState, BatchNormStatistic)) for variable in on - off):
        _warn_once(
            steps[0],
            "an optimizer's step is compiled in inference mode, so its dropout is off and its "
            "batch normalisation does not follow the data; pass training=True to K.function or "
            "K.eval. If that is meant, call the model with training=False",
        )


def review(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    updates: Sequence[Update],
    training: bool,
    arrays: Sequence[np.ndarray],
) -> None:
    """Both checks, for a function and its first batch."""
    _check_mode(inputs, updates, training)
    TargetCheck(inputs, [*outputs, *(new for _, new in updates)], training)(arrays)
