"""Functions of padded sequences."""

from typing import Any

from nnops.backend import reductions as R
from nnops.backend.ctc import ctc_greedy_decode
from nnops.backend.shapes import arange, flatten, pad
from nnops.errors import ArgumentError, DTypeError
from nnops.graph import Tensor, as_tensor
from nnops.validate import is_integer

__all__ = ["sequence_mask", "ctc_greedy_decode"]


def sequence_mask(lengths: Any, steps: Any = None) -> Tensor:
    """Booleans `[..., steps]` that are true before each of the integer `lengths [...]`.

    `steps` is an integer or a scalar tensor. `None` is the longest length.
    """
    lengths = as_tensor(lengths)
    if lengths.dtype.kind not in "iu":
        raise DTypeError(f"sequence_mask expects integer lengths, got {lengths.dtype}")
    if steps is None:
        steps = R.max(pad(flatten(lengths), (1, 0)))
    is_count = isinstance(steps, Tensor) and not steps.ndim and steps.dtype.kind in "iu"
    if not is_count and not (is_integer(steps) and steps >= 0):
        raise ArgumentError(
            f"sequence_mask expects a number of steps, got {steps!r}; "
            "K.shape(x)[1] gives that of an unknown axis"
        )
    return arange(steps) < lengths[..., None]
