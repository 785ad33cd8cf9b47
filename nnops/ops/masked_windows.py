"""Windows along a time axis that has a step mask.

A row ends at its last real step, and is given the windows and the padding that it would have
alone. The masked steps before that end keep their places, and are zeros.
"""

import math
from collections.abc import Sequence

from nnops import backend as K
from nnops.graph import Tensor
from nnops.graph.compose import checked
from nnops.graph.mode import context
from nnops.graph.primitives.masked import real_steps, take_steps

Widths = tuple[int, int]


def along_steps(mask: Tensor, x: Tensor) -> Tensor:
    """`mask [B, T]`, ready to broadcast against `x [B, T, ...]`."""
    return mask[(..., *[None] * (x.ndim - 2))]


def _extent(mask: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, 1]` each: the first real step, and the one after the last. With none, `T` and 0."""
    start = K.sum(K.equal(K.cumsum(mask, 1), 0), 1, keepdims=True)
    return start, K.sum(K.cumsum(mask, 1, reverse=True) > 0, 1, keepdims=True)


def _any_within(mask: Tensor, span: int, stride: int) -> Tensor:
    return K.pool(K.cast(mask, "float32")[..., None], span, stride)[..., 0] > 0


def _without_gaps(mask: Tensor) -> Tensor:
    """`mask`. Computing it is an error if a masked step lies between two real ones."""
    has_ended = K.cumsum(~mask & (K.cumsum(mask, 1) > 0), 1) > 0
    caller = context().caller
    assert caller
    message = (
        f"{caller.place()} got a real step after masked ones, which its stream took for the end of "
        'the row; reset the stream first, or use pad="causal" to mask steps in the middle'
    )
    return checked(K.cast(mask, "int64"), ~(mask & has_ended), message) > 0


def window_mask(mask: Tensor, span: int, stride: int, pad: str | Widths) -> Tensor:
    """Which windows of `span` steps are real."""
    if pad == "same" and stride == 1:
        return mask
    if pad == "same":  # One window more, so that even an empty axis has one.
        return _any_within(K.pad(mask, [(0, 0), (0, 2 * stride - 1)]), stride, stride)[:, :-1]
    before, after = {"valid": (0, 0), "causal": (span - 1, 0)}[pad] if isinstance(pad, str) else pad
    if before + after == span - 1:
        return mask[:, ::stride]
    if context().is_streamed and before < span and not after:
        # Only a gap makes the rule below depend on later steps.
        return ~_any_within(~_without_gaps(mask), span - before, stride)
    # A window lies within its row and that row's own padding, and not wholly on masked steps.
    start, end = _extent(mask)
    steps = K.arange(K.shape(mask)[1] + before + after)
    inside = (steps >= start) & (steps < end + before + after) & (end > 0)
    is_border = inside & ((steps < start + before) | (steps >= end + before))
    real = K.pad(mask, [(0, 0), (before, after)]) | is_border
    return _any_within(real, span, stride) & ~_any_within(~inside, span, stride)


def stretched_mask(mask: Tensor, factor: int, y: Tensor) -> Tensor:
    """The mask of `y`, which has `factor` steps for each one, and a few more or less at the end."""
    if y.sizes[1] == mask.sizes[1] * factor:  # Then no row's end matters, so it streams.
        return K.repeat(mask, factor, 1)
    time, steps, end = K.shape(mask)[1], K.arange(K.shape(y)[1]), _extent(mask)[1] * factor
    repeated = K.take(K.pad(mask, [(0, 0), (0, 1)]), K.minimum(steps // factor, time), axis=1)
    return (repeated | (steps >= end)) & (steps < end + K.shape(y)[1] - time * factor) & (end > 0)


def own_same_padding(parts: Sequence[Tensor], mask: Tensor, span: int, stride: int) -> list[Tensor]:
    """`parts` with each row moved so that `"same"` pads it as its own length asks.

    They then give one window too many, at the end. With a stride of 1 nothing needs to move.
    """
    excess = span - 1 - (_extent(mask)[1] + stride - 1) % stride  # the cells that pad each row
    shift = K.maximum(excess, 0) // 2 - max(span - stride, 0) // 2
    windows = (K.shape(mask)[1] + stride - 1) // stride + 1
    source = K.arange(windows * stride) + stride - shift
    return [
        take_steps(K.pad(x, [(0, 0), (stride, 2 * stride), *[(0, 0)] * (x.ndim - 2)]), source)
        for x in parts
    ]


def pooled(
    x: Tensor, mask: Tensor, window: Sequence[int], strides: Sequence[int], pad: str, mode: str
) -> tuple[Tensor, Tensor]:
    """Pooling that leaves masked steps out, and its mask."""
    span, stride = window[0], strides[0]
    real = window_mask(mask, span, stride, pad)
    if pad == "causal":
        return causally_pooled(x, span, stride, mode, mask), real
    if pad == "valid":
        return _pool_real(x, along_steps(mask, x), window, strides, mode), real

    time = K.shape(x)[1]
    x, mask = own_same_padding([x, mask], mask, span, stride)
    before = max(span - stride, 0) // 2
    if mode == "max":
        x = K.where(along_steps(mask, x), x, -math.inf)
        y = K.pool(x, window, strides, "same")[:, :-1]
    else:
        starts = K.arange((time + stride - 1) // stride) * stride
        cells, widths = starts[:, None] + K.arange(span), [(0, 0), (before, span)]
        x = K.take(K.pad(x, widths + [(0, 0)] * (x.ndim - 2)), cells, axis=1)
        y = _real_average(x, K.take(K.pad(mask, widths), cells, axis=1), window, strides)
    is_seen = K.pool(K.cast(mask, "float32")[..., None], span, stride, "same")[:, :-1, 0] > 0
    return y, real & is_seen


def _pool_real(
    x: Tensor, real: Tensor, window: Sequence[int], strides: Sequence[int], mode: str
) -> Tensor:
    """`"valid"` pooling over the `real` steps. `x` is zero at the others."""
    if mode == "max":
        return K.pool(K.where(real, x, -math.inf), window, strides)
    across = [1] * (len(window) - 1)
    share = K.pool(K.cast(real, x.dtype), [window[0], *across], [strides[0], *across], mode="avg")
    return K.pool(x, window, strides, mode="avg") / K.where(share > 0, share, 1)


def causally_pooled(x: Tensor, span: int, stride: int, mode: str, mask: Tensor | None) -> Tensor:
    """Each window ends at its step. What lies before the first step does not count."""
    (batch, time, channels), widths = K.shape(x), [(0, 0), (span - 1, 0), (0, 0)]
    if mode == "max":
        x = x if mask is None else K.where(mask[..., None], x, -math.inf)
        before = K.full((batch, span - 1, channels), -math.inf, x.dtype)
        return K.pool(K.concatenate([before, x], axis=1), span, stride)
    real = K.ones((batch, time, 1), x.dtype) if mask is None else K.cast(mask, x.dtype)[..., None]
    return _pool_real(K.pad(x, widths), K.pad(real, widths), [span], [stride], mode)


def _real_average(
    cells: Tensor, real: Tensor, window: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """The average of the `real [B, S, span]` among `cells [B, S, span, ...]`.

    An average is rounded once, so scaling it would change its bits. Each count has its own pool.
    """
    batch, steps, span, *rest = K.shape(cells)
    order, _, counts = real_steps(K.reshape(real, (batch * steps, span)))
    cells = take_steps(K.reshape(cells, (batch * steps, span, *rest)), order)
    y = None
    for count in range(1, span + 1):
        mean = K.pool(cells[:, :count], (count, *window[1:]), (count, *strides[1:]), "same", "avg")
        y = mean if y is None else K.where(along_steps(counts[:, None] >= count, mean), mean, y)
    return K.reshape(y, (batch, steps, *K.shape(y)[2:]))
