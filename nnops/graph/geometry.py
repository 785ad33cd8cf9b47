"""Size arithmetic that shape rules and engines share: windows, and cuDNN's parameter layout."""

from collections.abc import Sequence
from typing import Any, TypeVar

from nnops.errors import ShapeError
from nnops.graph.sizes import Dim, maximum

Pair = tuple[int, int]
Length = TypeVar("Length", int, Dim)

GATES = {
    "lstm": ("i", "f", "g", "o"),
    "gru": ("r", "z", "n"),
    "rnn_tanh": ("h",),
    "rnn_relu": ("h",),
}


def dilated(window: int, dilation: int) -> int:
    return (window - 1) * dilation + 1


def spans(kernel_shape: Sequence[Any], dilation: Sequence[int]) -> list[int]:
    """How many cells a kernel covers, down and across."""
    return list(map(dilated, kernel_shape[:2], dilation))


def window_count(size: Length, span: int, stride: int, padding: str) -> Length:
    """How many windows that each cover `span` cells fit along an axis."""
    if padding == "same":
        return (size + (stride - 1)) // stride
    if isinstance(size, int) and size < span:
        raise ShapeError(f"a window of {span} does not fit an axis of size {size} without padding")
    return (size - span) // stride + 1


def window_padding(size: Length, span: int, stride: int, padding: str) -> tuple[Length, Length]:
    """The cells added before and after an axis. An odd one goes after, as in TensorFlow."""
    covered = (window_count(size, span, stride, "same") - 1) * stride + span
    total: Any = maximum(covered - size, 0) if padding == "same" else 0
    return total // 2, total - total // 2


def windows(
    size: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: str,
    dilation: Sequence[int] = (1, 1),
) -> tuple[list[int], list[tuple[int, int, int, int]]]:
    """How many windows fit down and across an image, and for each axis where they lie.

    That is their taps, stride and dilation, and the padding before them.
    """
    counts, axes = [], []
    for pixels, length, stride, spacing in zip(size, taps, strides, dilation, strict=True):
        span = dilated(length, spacing)
        counts.append(window_count(pixels, span, stride, padding))
        before, _ = window_padding(pixels, span, stride, padding)
        axes.append((length, stride, spacing, before))
    return counts, axes


def transposed_size(count: Length, span: int, stride: int, padding: str) -> Length:
    """A transposed convolution's default output size along an axis, as in Keras."""
    return count * stride + (max(span - stride, 0) if padding == "valid" else 0)


def transposed_sizes(
    counts: Sequence[Any], spans: Sequence[int], *, size: Sequence[Any], strides: Pair, padding: str
) -> list[Any]:
    """The height and width that `conv_transpose` gives."""
    sizes = []
    for count, span, wanted, stride in zip(counts, spans, size, strides, strict=True):
        needed = count if wanted is None else window_count(wanted, span, stride, padding)
        if isinstance(count, int) and count != needed:
            raise ShapeError(f"needs {needed} steps for an output of {wanted}, got {count}")
        sizes.append(wanted or transposed_size(count, span, stride, padding))
    return sizes


def padded(columns: Length) -> Length:
    """To a whole number of the kernel's panels, which are a cache line of floats wide."""
    return (columns + 15) // 16 * 16


def rnn_input_widths(input_dim: int, units: int, layers: int, directions: int) -> list[int]:
    """The input width of each layer and direction, in canonical order."""
    return [input_dim] * directions + [directions * units] * ((layers - 1) * directions)


def rnn_params_size(gates: int, input_dim: int, units: int, layers: int, directions: int) -> int:
    """The length of cuDNN's flat buffer."""
    inputs = input_dim + (layers - 1) * directions * units
    return directions * gates * units * (inputs + layers * (units + 2))


def rnn_blocks(
    gates: int, input_dim: int, units: int, layers: int, directions: int
) -> list[tuple[int, ...]]:
    """The flat buffer as consecutive blocks, with the gates of each stacked on axis 0.

    First come `W [gates*H, in]` and `R [gates*H, H]` for each layer and direction, then
    `bW [gates*H]` and `bR [gates*H]` for each.
    """
    widths = rnn_input_widths(input_dim, units, layers, directions)
    matrices: list[tuple[int, ...]] = [(gates * units, n) for w in widths for n in (w, units)]
    return matrices + [(gates * units,)] * len(matrices)
