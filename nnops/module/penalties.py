"""An op's regularizers. Names and roles decide what each covers, so a trace needs no code."""

from typing import Any

from nnops.backend import regularizers
from nnops.backend.rnn_params import slot_kind
from nnops.errors import ArgumentError
from nnops.graph import Tensor
from nnops.module.functions import as_op
from nnops.module.op import Op, Penalty
from nnops.module.registry import is_built_in
from nnops.roles import Bias, NormScale, NormShift, Weight, has_roles

Regularizer = str | Penalty | None
REGULARIZERS = ("W_regularizer", "R_regularizer", "b_regularizer", "activity_regularizer")


def regularize(op: Op, **by_kind: Regularizer) -> None:
    """Set `op.W_regularizer` from `W`, and so on."""
    for kind, value in by_kind.items():
        setattr(op, f"{kind}_regularizer", as_regularizer(value))


def as_regularizer(value: Any) -> Penalty | None:
    if value is None or isinstance(value, regularizers.L1L2):
        return value
    if isinstance(value, str):
        if value not in ("l1", "l2", "l1_l2"):
            raise ArgumentError(f"unknown regularizer {value!r}; the names are l1, l2 and l1_l2")
        return getattr(regularizers, value)()
    if type(value).__module__.startswith("keras.") and type(value).__name__ in ("L1", "L2", "L1L2"):
        return regularizers.L1L2(**value.get_config())
    return as_op(value)


def _kind(op: Op, name: str, parameter: Tensor) -> str | None:
    if (kind := slot_kind(name)) is not None:
        return kind
    if name == "R" and (is_built_in(op) or op.R_regularizer):  # a cell's recurrent weights
        return "R"
    if has_roles(parameter, (Weight, NormScale)):
        return "W"
    return "b" if has_roles(parameter, (Bias, NormShift)) else None


def weight_penalties(op: Op) -> list[Tensor]:
    """One term for each of `op`'s own weight regularizers that has a parameter to act on."""
    found = []
    for kind in "WRb":
        if (penalty := getattr(op, f"{kind}_regularizer")) is not None:
            terms = [
                penalty(p) for name, p in op._record.params.items() if _kind(op, name, p) == kind
            ]
            found += [sum(terms[1:], terms[0])] if terms else []
    return found
