"""Which mask a tensor has, found by following its axes back through the graph's primitives.

So a mask passes any code that keeps the time axis, and no trace or file needs to hold it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nnops import backend as K
from nnops.graph import PRIMITIVES, Tensor, apply
from nnops.graph.mode import changed
from nnops.graph.primitives.regions import REGIONS, split_region
from nnops.graph.registry import label
from nnops.graph.sizes import Dim
from nnops.graph.traversal import post_order

Sizes = tuple[Dim, ...]

_KEY = "_nnops_masks"
_SAME_VALUES = ("identity", "update", "cast", "stop_gradient", "debug_print")
_ENDING = ("gradients", "loop_step")
_REARRANGING = ("reshape", "index", "transpose", "concatenate", "pad")
# A result of these that lacks the time axis sums it up, and needs no mask.
_REDUCING = ("sum", "max", "min", "argmax", "matmul")
_RECURRING = ("attention", "rnn", "masked_rnn")


@dataclass(frozen=True, eq=False)
class Mask:
    """`real [B, T]` lies along `axes` of a tensor. Once those are merged it is `[B*T]`, on one."""

    real: Tensor
    axes: tuple[int, ...] = (0, 1)
    lengths: Tensor | None = None  # those that it was made from
    is_zeroed: bool = False  # whether the tensor is known to be zero where it is masked
    moved_by: str | None = None  # the op that put it on these axes
    unmerged: "tuple[Mask, Sizes] | None" = None  # what it was, and the sizes that were merged

    def spread(self, rank: int) -> Tensor:
        """`real`, ready to broadcast against the tensor."""
        real = self.real if list(self.axes) == sorted(self.axes) else self.real.T
        return real[tuple(slice(None) if axis in self.axes else None for axis in range(rank))]


@dataclass(frozen=True, eq=False)
class Lost:
    """A mask that no longer fits. It fits again if `sizes` come back before the op ends."""

    mask: Mask
    sizes: Sizes | None
    primitive: str
    by: str | None = None  # the op


Masks = tuple[Mask | Lost, ...]


def marked(x: Tensor, masks: Iterable[Mask | Lost]) -> Tensor:
    """`x` with exactly these masks."""
    result = K.identity(x, x.name if x.inputs else None)
    vars(result)[_KEY] = tuple(masks)
    return result


def masks_of(x: Tensor) -> Masks:
    def open_inputs(node: Tensor) -> Sequence[Tensor]:
        return [source for source in node.inputs if source.inputs and _KEY not in vars(source)]

    if x.inputs and _KEY not in vars(x):
        for node in post_order([x], open_inputs):
            vars(node)[_KEY] = _derived(node)
    return _known(x)


def _known(x: Tensor) -> Masks:
    return vars(x).get(_KEY, ())


def _derived(node: Tensor) -> Masks:
    source = node.inputs[0] if node.primitive == "item" else node
    if source.primitive in REGIONS:
        return () if node is source else _of_region(node, source)
    if not node.ndim or source.primitive in _ENDING or not any(map(_known, source.inputs)):
        return ()
    if node.primitive == "loop_carry":
        return _after_loop(node.inputs[0])
    if node.primitive in _SAME_VALUES:
        return _known(node.inputs[0])
    if node.primitive == "by_mode":
        return _by_mode(*node.inputs)
    found = [
        _regained(mask, node) if isinstance(mask, Lost) else followed(mask, node, position)
        for position, x in enumerate(source.inputs)
        for mask in _known(x)
    ]
    return _joined([mask for mask in found if mask is not None])


def _joined(found: Sequence[Mask | Lost]) -> Masks:
    """One mask for each set of axes: a step is real where it is in every operand."""
    by_axes: dict[tuple[int, ...], Mask] = {}
    for mask in found:
        if isinstance(mask, Mask):
            first = by_axes.setdefault(mask.axes, mask)
            if first.real is not mask.real:
                by_axes[mask.axes] = replace(first, real=first.real & mask.real)
    has_steps = any(len(axes) == 2 for axes in by_axes)
    lost = [] if has_steps else [mask for mask in found if isinstance(mask, Lost)]
    return (*by_axes.values(), *lost[:1])


def _by_mode(training: Tensor, deploying: Tensor) -> Masks:
    sides = [
        {mask.axes: mask for mask in _known(x) if isinstance(mask, Mask)}
        for x in (training, deploying)
    ]
    found: list[Mask] = []
    for axes, mask in (sides[1] | sides[0]).items():
        a, b = (
            side[axes].real if axes in side else K.ones([K.shape(x)[i] for i in axes], "bool")
            for side, x in zip(sides, (training, deploying), strict=True)
        )
        with changed(training=None):  # The op that asks may have pinned a mode.
            real = a if a is b else apply("by_mode", a, b)
        found.append(replace(mask, real=real, is_zeroed=False))
    lost = [mask for x in (training, deploying) for mask in _known(x) if isinstance(mask, Lost)]
    return _joined([*(mask for mask in found if not lost or len(mask.axes) == 1), *lost])


def _after_loop(x: Tensor) -> Masks:
    return tuple(replace(m, is_zeroed=False) if isinstance(m, Mask) else m for m in _known(x))


def _of_region(item: Tensor, end: Tensor) -> Masks:
    """A carry keeps the masks that it starts with, and stacked results take the sequences'."""
    region, position = split_region(end.primitive, end.inputs, **end.attrs), item.attrs["position"]
    if end.primitive == "branch":
        sides = region.outputs[position :: len(region.outputs) // 2]
        found = [mask for side in sides for mask in _after_loop(side)]
        steps = [mask for mask in found if isinstance(mask, Mask) and len(mask.axes) == 2]
        if any(mask.real is not steps[0].real for mask in steps):
            return (Lost(steps[0], None, "cond"),)
        return _joined(found)

    is_carry = position < len(region.carries)
    found = list(_known(region.carries[position]) if is_carry else ())
    for sequence in (step.inputs[0] for step in region.steps):
        for mask in _known(sequence):
            if isinstance(mask, Lost):
                found += [] if is_carry else [replace(mask, sizes=None)]
            elif min(axes := tuple(axis - is_carry for axis in mask.axes)) >= 0 and all(
                item.sizes[new : new + 1] == (sequence.sizes[old],)
                for new, old in zip(axes, mask.axes, strict=True)
            ):
                found.append(_placed(mask, axes))
    return _joined(found)


def _regained(lost: Lost, node: Tensor) -> Mask | Lost:
    """Code may pad and crop, or split heads off the batch, and end with the steps that it had."""
    if lost.sizes is None or _reorders(node):
        return replace(lost, sizes=None)
    fits = node.sizes[: len(lost.sizes)] == lost.sizes and not may_be_features(lost.mask, node)
    if fits and node.primitive in _REARRANGING:
        return _placed(lost.mask, tuple(range(len(lost.sizes))))
    return lost


def may_be_features(mask: Mask, x: Tensor) -> bool:
    """Whether `x` may be `[B, features]`, with as many features as `mask` has steps by chance."""
    return len(mask.axes) == x.ndim == 2 and x.dtype.kind == "f" and x.shape[1] is not None


def _reorders(node: Tensor) -> bool:
    steps = [entry[2] or 1 for entry in node.attrs.get("entries", ()) if isinstance(entry, tuple)]
    return node.primitive in ("take", "argsort") or min(steps, default=1) < 0


def _placed(mask: Mask, axes: tuple[int, ...]) -> Mask:
    moved_by = mask.moved_by if axes == mask.axes else None
    return replace(mask, axes=axes, is_zeroed=False, moved_by=moved_by)


def followed(mask: Mask, node: Tensor, position: int, may_mix: bool = True) -> Mask | Lost | None:
    """What becomes of the mask of `node`'s input at `position`. `None` if it has done its work.

    With `may_mix`, it also passes a primitive such as `cumsum`, which only keeps the axis's size.
    """
    source = node.inputs[0] if node.primitive == "item" else node
    x, name = source.inputs[position], source.primitive
    if name == "reshape":
        if mask.unmerged and mask.axes == (0,):
            before, merged_sizes = mask.unmerged
            if node.sizes[: len(merged_sizes)] == merged_sizes:
                return _placed(before, before.axes)
        axes = _reshaped_axes(mask.axes, x.sizes, node.sizes)
        if None in axes and (merged := _merged(mask, x, node)):
            return merged
    else:
        axes = _cut_axes(mask.axes, node, source, position)
    is_key = name == "attention" and position > 0
    if may_mix and not (name in _REARRANGING + _REDUCING or is_key or _reorders(source)):
        is_like = node.ndim == x.ndim or node.ndim > 2
        same = [i for i in mask.axes if is_like and node.sizes[i : i + 1] == (x.sizes[i],)]
        axes = [
            i if at is None and i in same else at for i, at in zip(mask.axes, axes, strict=True)
        ]
    if len(found := tuple(dict.fromkeys(at for at in axes if at is not None))) == len(axes):
        pairs = zip(mask.axes, found, strict=True)
        if any(x.shape[i] == 1 and node.shape[at] != 1 for i, at in pairs):
            mask = replace(
                mask, real=K.broadcast_to(mask.real, [K.shape(node)[at] for at in found])
            )
        return _placed(mask, found)
    # A Dense over the time axis does not sum it up: it makes new steps.
    makes_steps = name == "matmul" and not position and source.inputs[1].ndim == 2
    if (name in _REDUCING + _RECURRING and not makes_steps) or _picks_one(node, x, mask.axes):
        return None
    sizes = None if _reorders(source) else tuple(x.sizes[i] for i in mask.axes)
    return Lost(mask, sizes, label(source))


def _picks_one(node: Tensor, x: Tensor, axes: Sequence[int]) -> bool:
    entries = [entry for entry in node.attrs.get("entries", ()) if entry is not None]
    if node.primitive == "index":
        return any(isinstance(entries[axis], int) for axis in axes)
    return node.primitive == "take" and node.ndim < x.ndim


def _cut_axes(axes: Sequence[int], node: Tensor, source: Tensor, position: int) -> list[int | None]:
    """Where the primitive's `rows` rule puts each axis, if it treats its entries one by one."""
    rule = PRIMITIVES[source.primitive].rows
    signature = rule(source, *source.inputs, **source.attrs) if rule else None
    if signature is None:
        return [None] * len(axes)
    given = signature.inputs[position]
    made = list(signature.results[node.attrs["position"] if source is not node else 0])
    labels = [given[axis] for axis in axes]
    return [made.index(name) if name is not None and name in made else None for name in labels]


def _reshaped_axes(axes: Sequence[int], before: Sizes, after: Sizes) -> list[int | None]:
    """An axis survives if it keeps its size, and the number of elements before it."""
    free = {i: (math.prod(after[:i]), size) for i, size in enumerate(after)}
    found: dict[int, int | None] = {}
    for axis in sorted(axes):
        wanted = (math.prod(before[:axis]), before[axis])
        found[axis] = next((i for i in free if free[i] == wanted and i not in found.values()), None)
    return [found[axis] for axis in axes]


def _merged(mask: Mask, x: Tensor, node: Tensor) -> Mask | None:
    """`[B, T, ...]` as `[B*T, ...]` has a mask of rows, until it is split up again."""
    for count in range(max(mask.axes) + 1, x.ndim + 1):
        if node.sizes[:1] == (math.prod(x.sizes[:count]),):
            real = K.flatten(K.broadcast_to(mask.spread(count), K.shape(x)[:count]))
            return Mask(marked(real, ()), (0,), unmerged=(mask, x.sizes[:count]))
    return None
