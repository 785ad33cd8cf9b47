"""Warnings for sequence models that run without an error, and give wrong numbers. One for an op."""

import warnings
from typing import Any

from nnops.graph import Spec, Tensor, make_placeholder
from nnops.graph.mode import context
from nnops.graph.spec import BOOL
from nnops.graph.traversal import tensors_in, topological_order
from nnops.module.mask_tracking import Mask, followed, masks_of
from nnops.module.masks import step_mask_on
from nnops.module.op import Op, place
from nnops.roles import CarriedState, has_roles

_WINDOWS = ("conv", "grouped_conv", "conv_transpose", "pool")


def _may_warn(op: Op) -> bool:
    return not (op._record.has_warned or context().is_trial)


def _warn(op: Op, message: str) -> None:
    warnings.warn(f"{place(op)} {message}", RuntimeWarning, stacklevel=2)
    op._record.has_warned = True


def check_lengths_passed_over(op: Op, X: Any, outputs: Any, lengths: Any) -> None:
    """A container had `lengths`, and `op`, which takes none, made `outputs` from `X`."""
    x, results = tensors_in(X)[0], tensors_in(outputs)
    if x.ndim < 3 or not _may_warn(op):
        return
    if mask := step_mask_on(x):  # Only lengths that the mask knows nothing of can do harm.
        is_resized = results[0].ndim > 2 and results[0].sizes[1] != x.sizes[1]
        is_harmful = is_resized and mask.lengths is not lengths and bool(step_mask_on(results[0]))
    else:
        is_harmful = not masks_of(x) and _mixes_steps(x, results)
    if is_harmful:
        _warn(
            op,
            "mixes or changes steps, but lengths passes over it and reaches later ops unchanged; "
            "put N.Masking() first, or pass step_mask=",
        )


def _mixes_steps(x: Tensor, outputs: list[Tensor]) -> bool:
    found: dict[Tensor, Mask] = {x: Mask(make_placeholder(Spec(x.sizes[:2], BOOL)))}
    for node in topological_order(outputs, {x}):
        source = node.inputs[0] if node.primitive == "item" else node
        for position, operand in enumerate(source.inputs):
            if operand not in found or node.parts is not None or node.primitive == "size":
                continue
            if node.primitive == "update" and position:
                continue
            mask: Any = found[operand]
            is_window = node.primitive in _WINDOWS and not position
            if is_window and _reaches(node, mask.axes[-1]):
                return True
            if not is_window and node.primitive not in ("by_mode", "update"):
                mask = followed(mask, node, position, may_mix=False)
            if not isinstance(mask, Mask):
                return True
            found[node] = mask
    return False


def _reaches(window: Tensor, axis: int) -> bool:
    """Whether a node's windows take in more than one cell along `axis`, or skip some."""
    sizes = window.attrs["window"] if window.primitive == "pool" else window.inputs[1].shape
    return axis in (1, 2) and max(sizes[axis - 1], window.attrs["strides"][axis - 1]) > 1


def check_state_after_window(op: Op, X: Any) -> None:
    """A window before a stateful recurrence forgets its last steps between chunks."""
    if not getattr(op, "stateful", False) or not _may_warn(op):
        return
    if not any(has_roles(p, CarriedState) for p in op._record.params.values()):
        return
    x = tensors_in(X)[0]
    for node in topological_order([x]):
        if node.primitive in _WINDOWS and node.sizes[0] == x.sizes[op._step_axes()[0]]:
            time_axis = 2 if node.inputs[0].shape[1] == 1 else 1  # A sequence is one row of pixels.
            if _reaches(node, time_axis):
                _warn(
                    op,
                    "is stateful, but a convolution or pool before it starts afresh at each call, "
                    "so chunks will not give the whole sequence's outputs; use N.Stream(model)",
                )
                return
