"""Penalties for an op's `W_regularizer` and the like.

Any function from a tensor to a scalar works there too.
"""

import math
from dataclasses import dataclass
from typing import Any

from nnops.backend import reductions as R
from nnops.errors import ArgumentError
from nnops.graph import Tensor
from nnops.graph.compose import as_float

__all__ = ["L1L2", "l1", "l2", "l1_l2"]


@dataclass(frozen=True)
class L1L2:
    """A penalty. Called on a tensor `x`, it gives the scalar `l1 * sum(|x|) + l2 * sum(x**2)`."""

    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for key in ("l1", "l2"):
            if not 0 <= (value := float(getattr(self, key))) < math.inf:
                raise ArgumentError(f"{key} must be finite and at least 0, got {value}")
            object.__setattr__(self, key, value)

    def __call__(self, x: Any) -> Tensor:
        x = as_float(x)
        if not self.l1:
            return self.l2 * R.sum(x * x)
        penalty = self.l1 * R.sum(abs(x))
        return penalty + self.l2 * R.sum(x * x) if self.l2 else penalty


def l1(l1: float = 0.01) -> L1L2:
    """The penalty `l1 * sum(|x|)`."""
    return L1L2(l1=l1)


def l2(l2: float = 0.01) -> L1L2:
    """The penalty `l2 * sum(x**2)`."""
    return L1L2(l2=l2)


def l1_l2(l1: float = 0.01, l2: float = 0.01) -> L1L2:
    """The penalty `l1 * sum(|x|) + l2 * sum(x**2)`."""
    return L1L2(l1, l2)
