"""Which regularizer covers which parameter. Names and roles decide, so a trace needs no code."""

from nnops.backend.rnn_params import slot_kind
from nnops.graph import Tensor
from nnops.module.op import Op
from nnops.roles import Bias, NormScale, NormShift, Weight, has_roles


def _kind(name: str, parameter: Tensor) -> str | None:
    if (kind := slot_kind(name)) is not None:
        return kind
    if has_roles(parameter, (Weight, NormScale)):
        return "W"
    return "b" if has_roles(parameter, (Bias, NormShift)) else None


def weight_penalties(op: Op) -> list[Tensor]:
    """One term for each of `op`'s own weight regularizers that has a parameter to act on."""
    found = []
    for kind in "WRb":
        if (penalty := getattr(op, f"{kind}_regularizer")) is not None:
            terms = [penalty(p) for name, p in op._record.params.items() if _kind(name, p) == kind]
            found += [sum(terms[1:], terms[0])] if terms else []
    return found
