"""What every call does about `step_mask`: start it, give it to the op, and hand it on.

A masked step is zero in an op's input and in its output. So whatever the padding held reaches
neither a real step nor a gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nnops import backend as K
from nnops.backend.rnn import checked_lengths
from nnops.backend.shapes import with_sizes
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Spec, Tensor, apply, as_tensor, make_placeholder
from nnops.graph.mode import Caller
from nnops.graph.spec import BOOL, compatible
from nnops.graph.traversal import map_tensors, tensors_in, with_tensors
from nnops.module.mask_tracking import Lost, Mask, Masks, marked, masks_of, may_be_features
from nnops.module.op import Op
from nnops.module.registry import is_built_in
from nnops.module.signature import Arguments, signature_of

_REMEDY = "give it a new one with step_mask= or N.Masking, or end the mask with N.Unmask"


def takes_mask(op: Op) -> bool:
    return "step_mask" in signature_of(op._call_target()).keywords


def step_mask_on(x: Tensor, axes: tuple[int, ...] = (0, 1)) -> Mask | None:
    """The mask that `x` has on these axes, if any."""
    return next((m for m in masks_of(x) if isinstance(m, Mask) and m.axes == axes), None)


def needed_mask(x: Tensor, axes: tuple[int, ...] = (0, 1)) -> Tensor | None:
    """The `[B, T]` mask of `x`, for code that cannot do without it. `None` if it never had one."""
    if mask := step_mask_on(x, axes):
        return mask.real
    for other in masks_of(x) if x.ndim > 2 else ():
        if isinstance(other, Lost):
            cause = other.by or f"{other.primitive!r} in the code before it"
            raise ShapeError.of_op(
                f"needs the step mask, which {cause} made meaningless by changing the time axis; "
                + _REMEDY
            )
        if len(other.axes) == 2:
            raise ShapeError.of_op(
                f"needs the step mask with batch and time on axes {axes}, but "
                f"{other.moved_by or 'the code before it'} left them on {other.axes}; " + _REMEDY
            )
    return None


def checked_mask(mask: Any, x: Tensor, axes: tuple[int, ...] = (0, 1)) -> Tensor:
    """`mask` as booleans that have the batch size and the length of `x`."""
    real = as_tensor(mask)
    if x.ndim < 2:
        raise ShapeError.of_op(f"expects [batch, time, ...] with a step_mask, got shape {x.shape}")
    if not compatible(real.shape, wanted := tuple(x.shape[axis] for axis in axes)):
        raise ShapeError.of_op(
            f"expects a step_mask of shape [batch, time], {wanted} for an input of shape "
            f"{x.shape}, got {real.shape}"
        )
    real = real if real.dtype == BOOL else K.not_equal(real, 0)
    if real.sizes != tuple(x.sizes[axis] for axis in axes):
        real = with_sizes(real, dict(enumerate(K.shape(x)[axis] for axis in axes)))
    return marked(real, ()) if masks_of(real) else real


def lengths_mask(lengths: Any, batch: Any, time: Any) -> Tensor:
    """`[batch, time]`, true for each row's first `lengths` steps."""
    lengths = checked_lengths(lengths, K.zeros((batch, time), BOOL))
    ends = apply("take", K.arange(time + 1), lengths, axis=0)  # refuses one that is out of range
    return K.arange(time) < K.reshape(ends, (batch, 1))


def within_lengths(mask: Tensor | None, lengths: Any) -> Tensor | None:
    """For a call that has both a mask and `lengths`: the steps that are real by both."""
    if mask is None or lengths is None:
        return mask
    return mask & lengths_mask(lengths, *K.shape(mask))


def with_mask(x: Tensor, mask: Any, axes: tuple[int, ...] = (0, 1), lengths: Any = None) -> Tensor:
    """`x` with `mask`, or with none, in place of its own. No trace keeps this; `Masking` does."""
    rows = [m for m in masks_of(x) if isinstance(m, Mask) and len(m.axes) == 1]
    steps = [] if mask is None else [Mask(checked_mask(mask, x, axes), axes, lengths)]
    return marked(x, [*steps, *rows])


def _zeroed(x: Tensor, masks: Masks) -> Tensor:
    if x.dtype == BOOL:  # It may be a mask itself, of the other sense.
        return marked(x, masks)
    for mask in masks:
        if isinstance(mask, Mask) and not mask.is_zeroed:
            x = apply("where", mask.spread(x.ndim), x, as_tensor(0, x.dtype))
    return marked(x, [replace(m, is_zeroed=True) if isinstance(m, Mask) else m for m in masks])


def _named(masks: Masks, place: str | None) -> Masks:
    """What an op has done to a mask is final, and is that op's doing."""
    return tuple(
        replace(mask, sizes=None, by=mask.by or place)
        if isinstance(mask, Lost)
        else replace(mask, moved_by=mask.moved_by or place)
        for mask in masks
    )


def _started(op: Op, X: Any, given: Any, lengths: Any) -> Any:
    """The input with the call's `step_mask`: one for all its sequences, or one for each input."""
    inputs, axes = tensors_in(X), op._step_axes()
    if isinstance(given, dict) and isinstance(X, dict) and given.keys() <= X.keys():
        each = [given.get(key) for key in X for _ in tensors_in(X[key])]
    elif isinstance(given, list | tuple):
        each = list(given)
    elif isinstance(given, Tensor):
        is_sequence = [x.ndim > 2 or (x.ndim == 2 and x.dtype.kind != "f") for x in inputs]
        is_sequence[0] |= not any(is_sequence)
        each = [given if flag else None for flag in is_sequence]
    else:
        raise DTypeError.of_op(f"expects a step_mask of booleans [batch, time], got {given!r}")
    if len(each) != len(inputs):
        raise ArgumentError.of_op(
            f"expects one step_mask, or one for each of its {len(inputs)} inputs, got {len(each)}"
        )

    def masked(x: Tensor, mask: Any) -> Tensor:
        return with_mask(x, within_lengths(checked_mask(mask, x, axes), lengths), axes, lengths)

    pairs = zip(inputs, each, strict=True)
    return with_tensors(X, [x if mask is None else masked(x, mask) for x, mask in pairs])


def _by_keyword(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call with its `step_mask`, and whatever follows that, given by name."""
    names = signature_of(op._call_target()).positional
    if "step_mask" not in names[: len(args) - 1] or len(args) - 1 > len(names):
        return list(args), dict(kwargs)
    first = names.index("step_mask")
    return list(args[: first + 1]), dict(
        zip(names[first:], args[first + 1 :], strict=False), **kwargs
    )


def prepared(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], caller: Caller | None
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that `op`'s code gets. `caller` is the op that calls it."""
    (X, *rest), kwargs = _by_keyword(op, args, kwargs)
    if (given := kwargs.pop("step_mask", None)) is not None:
        X = _started(op, X, given, kwargs.get("lengths") if is_built_in(op) else None)
    if not any(map(masks_of, tensors_in(X))):
        return [X, *rest], kwargs

    place = caller.place() if caller else None
    X = map_tensors(lambda x: _zeroed(x, _named(masks_of(x), place)) if masks_of(x) else x, X)
    first, own = tensors_in(X)[0], signature_of(op._call_target()).keywords
    mask = next((m for m in masks_of(first) if isinstance(m, Mask) and len(m.axes) == 2), None)
    is_needed = op._needs_mask(first.ndim, (mask.axes if mask else op._step_axes())[1])
    if is_needed and "step_mask" not in own:
        _check_override(op)
    # Once loaded, a subclass asks for the mask whether it needs it or not.
    is_given = "step_mask" in own and (is_needed or not is_built_in(op))
    if is_given and (real := needed_mask(first, op._step_axes())) is not None:
        kwargs["step_mask"] = real
    reads_steps = is_built_in(op) and ("lengths" in own or "step_mask" in own)
    if mask and reads_steps and mask.lengths is kwargs.get("lengths"):
        kwargs.pop("lengths", None)  # The mask has followed every stride since, and they have not.
    return [X, *rest], kwargs


def counterparts(op: Op, calls: Iterable[Arguments]) -> Iterator[Arguments]:
    """Each call without its mask, or with one, so that a saved trace takes both.

    Code that a subclass inherits is left out: its file must not need a newer release for that.
    """
    if not takes_mask(op) or getattr(op._call_target(), "__module__", "").startswith("nnops.ops."):
        return
    for args, kwargs in calls:
        others = {key: value for key, value in kwargs.items() if key != "step_mask"}
        if "step_mask" in kwargs:
            yield [args, others]
        elif (x := tensors_in(args)[0]).ndim > 1:
            mask = make_placeholder(Spec([x.shape[axis] for axis in op._step_axes()], BOOL))
            yield [args, others | {"step_mask": mask}]


def _check_override(op: Op) -> None:
    """A subclass that calls the `_apply` of a `Conv` without the mask would count the padding."""
    for base in type(op).__mro__[1:]:
        if "_apply" in vars(base) and "step_mask" in signature_of(vars(base)["_apply"]).keywords:
            raise ArgumentError.of_op(
                f"got a masked input, but its _apply does not take step_mask as {base.__name__}'s "
                "does; add that keyword and pass it on"
            )


def handed_on(op: Op, X: Any, outputs: Any, frame: Caller) -> Any:
    """`op`'s outputs with their masks. `X` is the input that `prepared` gave."""
    first, results = tensors_in(X)[0], tensors_in(outputs)
    if not masks_of(first) and not any(map(masks_of, results)):
        return outputs
    given = [mask for mask in masks_of(first) if isinstance(mask, Mask)]
    lengths = next((mask.lengths for mask in given if mask.lengths is not None), None)
    first_state = len(results) - op._output_layout().states

    def finished(position: int, y: Tensor) -> Tensor:
        masks = masks_of(y)
        if takes_mask(op):
            masks = _kept(first, y) if position < first_state else _rows_only(masks)
        masks = tuple(
            replace(m, lengths=lengths) if isinstance(m, Mask) and m.lengths is None else m
            for m in _named(masks, frame.place())
        )
        return _zeroed(y, masks) if masks or masks_of(y) else y

    return with_tensors(outputs, [finished(*pair) for pair in enumerate(results)])


def _rows_only(masks: Masks) -> Masks:
    return tuple(mask for mask in masks if isinstance(mask, Mask) and len(mask.axes) == 1)


def _kept(x: Tensor, y: Tensor) -> Masks:
    """The masks of a result of an op that took one. However it got there, its shape decides."""
    found = [mask for mask in masks_of(y) if isinstance(mask, Mask)]
    lost = [mask for mask in masks_of(y) if isinstance(mask, Lost)]
    for mask in masks_of(x):
        if isinstance(mask, Lost):
            return masks_of(y)
        if any(len(other.axes) == len(mask.axes) for other in found):
            continue
        fits = all(y.sizes[axis : axis + 1] == (x.sizes[axis],) for axis in mask.axes)
        if fits and not may_be_features(mask, y) and (lost or len(mask.axes) == 1):
            found.append(replace(mask, is_zeroed=False))
        elif len(mask.axes) == 2 and y.ndim > 2:
            return (*found, *lost)
    return tuple(found)
