"""Convolution and pooling, in one or two dimensions, with channels last."""

from collections.abc import Sequence
from typing import Any

from nnops.backend import shapes
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, apply, geometry
from nnops.graph.compose import as_float, promote
from nnops.validate import is_integer, one_of, positive, spatial_sizes

__all__ = ["conv", "conv_transpose", "pool"]

Sizes = int | Sequence[int]
Padding = str | int | Sequence[Sizes]

CONV_PADS = ("valid", "same", "causal")
POOL_PADS = ("valid", "same")
POOL_MODES = ("max", "avg")


def spatial_rank(x: Tensor) -> int:
    if x.ndim not in (3, 4):
        raise ShapeError.of_op(
            "expects [batch, steps, channels] or [batch, height, width, channels], "
            f"got shape {x.shape}"
        )
    return x.ndim - 2


def per_axis(value: Sizes, x: Tensor, what: str, low: int = 1) -> tuple[int, ...]:
    sizes, rank = spatial_sizes(value, what, low), spatial_rank(x)
    if isinstance(sizes, int):
        return (sizes,) * rank
    if len(sizes) != rank:
        raise ShapeError.of_op(
            f"expects an input of rank {len(sizes) + 2} for {what}={sizes}, got shape {x.shape}"
        )
    return sizes


def resize_ends(x: Tensor, changes: Sequence[tuple[int, int]]) -> Tensor:
    """Add zeros before and after each spatial axis; a negative count removes cells instead."""
    added = [(max(before, 0), max(after, 0)) for before, after in changes]
    if any(map(any, added)):
        x = shapes.pad(x, [(0, 0), *added, (0, 0)])
    kept = [slice(max(-before, 0) or None, min(after, 0) or None) for before, after in changes]
    return x[(slice(None), *kept)]


def _on_images(primitive: str, x: Tensor, *kernel: Tensor, **attrs: Any) -> Tensor:
    """The primitives are 2-D, so a sequence goes through as an image of one row."""
    if x.ndim == 4:
        return apply(primitive, x, *kernel, **attrs)
    attrs |= {key: (1, *attrs[key]) for key in ("window", "strides", "dilation") if key in attrs}
    return apply(primitive, x[:, None], *(k[None] for k in kernel), **attrs)[:, 0]


def _spans(x: Tensor, kernel: Tensor, dilation: Sequence[int], pad: str) -> list[int]:
    if kernel.ndim != x.ndim or not all(kernel.shape):
        raise ShapeError.of_op(
            f"expects a kernel with {x.ndim} known sizes for shape {x.shape}, got {kernel.shape}"
        )
    if pad == "causal" and x.ndim != 3:
        raise ShapeError.of_op(
            f"expects [batch, steps, channels] for causal padding, got {x.shape}"
        )
    return [geometry.dilated(*pair) for pair in zip(kernel.shape[:-2], dilation, strict=True)]


def as_padding(pad: Any) -> str | int | tuple[tuple[int, int], ...]:
    """A convolution's `pad` in its plain form: a name, one width, or a pair for each axis."""
    if isinstance(pad, str):
        return one_of(pad, CONV_PADS, "pad")
    entries = pad if isinstance(pad, list | tuple) else [pad]
    pairs = [entry if isinstance(entry, list | tuple) else (entry, entry) for entry in entries]
    are_widths = (
        len(pair) == 2 and all(is_integer(n) and 0 <= n < 2**31 for n in pair) for pair in pairs
    )
    if len(pairs) not in (1, 2) or not all(are_widths):
        raise ArgumentError(
            f"pad must be one of {CONV_PADS}, a width, or for each spatial axis a width or "
            f"(before, after); got {pad!r}"
        )
    return int(pad) if is_integer(pad) else tuple((int(a), int(b)) for a, b in pairs)


def pad_widths(pad: int | Sequence[tuple[int, int]], x: Tensor) -> list[tuple[int, int]]:
    """`(before, after)` for each spatial axis of `x`, from widths that `as_padding` gave."""
    rank = spatial_rank(x)
    if isinstance(pad, int):
        return [(pad, pad)] * rank
    if len(pad) != rank:
        raise ShapeError.of_op(
            f"expects an input of rank {len(pad) + 2} for pad={pad}, got shape {x.shape}; "
            "a sequence's two widths are written [(before, after)]"
        )
    return list(pad)


def conv(
    x: Any,
    kernel: Any,
    strides: Sizes = 1,
    pad: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate sequences or images with a kernel, giving `[B, *new_space, out]`.

    Args:
        x: `[B, steps, in]` or `[B, height, width, in]`.
        kernel: `[*window, in / groups, out]`.
        strides: One for all spatial axes, or one for each. So is `dilation`.
        pad: `"valid"`, `"same"` (an odd cell goes after) or, for sequences, `"causal"`. It may also
            be one width of zeros, or for each spatial axis a width or `(before, after)`.
        groups: The channels and the filters are cut into this many runs, and each filter sees only
            the channels of its own run.
    """
    x, kernel = promote(x, kernel, floats=True)
    strides, dilation = per_axis(strides, x, "strides"), per_axis(dilation, x, "dilation")
    padding, groups = as_padding(pad), positive(groups, "groups")
    if not isinstance(padding, str):
        x, padding = resize_ends(x, pad_widths(padding, x)), "valid"
    spans = _spans(x, kernel, dilation, padding)
    if padding == "causal":
        x, padding = resize_ends(x, [(spans[0] - 1, 0)]), "valid"
    attrs = {"strides": strides, "padding": padding, "dilation": dilation}
    if groups > 1:
        return _on_images("grouped_conv", x, kernel, groups=groups, **attrs)
    return _on_images("conv", x, kernel, **attrs)


def conv_transpose(
    x: Any,
    kernel: Any,
    strides: Sizes = 1,
    pad: str = "valid",
    dilation: Sizes = 1,
    output_padding: Sizes | None = None,
) -> Tensor:
    """The gradient of `conv` for its input, which upsamples to `[B, *new_space, out]`.

    Args:
        x: `[B, steps, in]` or `[B, height, width, in]`.
        kernel: `[*window, out, in]`.
        pad: `"valid"`, `"same"` or, for sequences, `"causal"`.
        output_padding: `conv` maps `stride` different sizes to each one. This picks among them,
            from 0 for the smallest to `stride - 1`. With `None`, `n` cells become `n * stride`,
            plus `max(span - stride, 0)` for `"valid"`, where `span` is the dilated window's size.
    """
    x, kernel = promote(x, kernel, floats=True)
    strides, dilation = per_axis(strides, x, "strides"), per_axis(dilation, x, "dilation")
    pad = one_of(pad, CONV_PADS, "pad")
    spans = _spans(x, kernel, dilation, pad)
    attrs = {"strides": strides, "dilation": dilation, "size": (None, None)}
    if output_padding is None and pad != "causal":
        return _on_images("conv_transpose", x, kernel, padding=pad, **attrs)

    chosen = strides[0] - 1 if output_padding is None else output_padding
    extras, changes = per_axis(chosen, x, "output_padding", low=0), []
    for extra, span, stride in zip(extras, spans, strides, strict=True):
        if extra >= stride:
            raise ArgumentError(f"output_padding {chosen} must be below the strides {strides}")
        size = extra + (span if pad == "valid" else 1)  # of the output for one input cell
        before = (
            span - 1 if pad == "causal" else geometry.window_padding(size, span, stride, pad)[0]
        )
        changes.append((-before, before + size - max(span, stride)))
    return resize_ends(_on_images("conv_transpose", x, kernel, padding="valid", **attrs), changes)


def pool(
    x: Any,
    pool_size: Sizes = 2,
    strides: Sizes | None = None,
    pad: str = "valid",
    mode: str = "max",
) -> Tensor:
    """The `"max"` or `"avg"` of each window, giving `[B, *new_space, channels]`.

    Args:
        x: `[B, steps, channels]` or `[B, height, width, channels]`.
        pool_size: One for all spatial axes, or one for each.
        strides: `None` is `pool_size`.
        pad: `"valid"` or `"same"`. Padding counts in neither the maximum nor the average.
    """
    x = as_float(x)
    window = per_axis(pool_size, x, "pool_size")
    strides = window if strides is None else per_axis(strides, x, "strides")
    pad, mode = one_of(pad, POOL_PADS, "pad"), one_of(mode, POOL_MODES, "mode")
    return _on_images("pool", x, window=window, strides=strides, padding=pad, mode=mode)
