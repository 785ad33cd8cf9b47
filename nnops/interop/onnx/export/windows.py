"""Convolution and pooling in ONNX, which puts channels first and pads differently."""

from collections.abc import Sequence

import numpy as np

from nnops.graph import Tensor, geometry
from nnops.interop.onnx.export.builder import Builder


def conv(b: Builder, node: Tensor, x: str, kernel: str) -> str:
    x, spans = _channels_first(b, x), _spans(node)
    pads = _static_pads(node, spans)
    if pads is None:
        x = b.op("Pad", x, _dynamic_pads(b, node, x, spans))
    geometry_ = {"strides": node.attrs["strides"], "dilations": node.attrs["dilation"]}
    geometry_["group"] = node.attrs.get("groups")
    return _channels_last(b, b.op("Conv", x, _kernel(b, kernel), pads=pads, **geometry_))


def conv_transpose(b: Builder, node: Tensor, x: str, kernel: str) -> str:
    padding, strides = node.attrs["padding"], node.attrs["strides"]
    before, excess = [], []
    for span, stride, size in zip(_spans(node), strides, node.attrs["size"], strict=True):
        # The margins of the default size are the same for every input, so any count will do.
        size = size or geometry.transposed_size(1, span, stride, padding)
        before.append(geometry.window_padding(size, span, stride, padding)[0])
        full = (geometry.window_count(size, span, stride, padding) - 1) * stride + span
        excess.append(full - before[-1] - size)
    y = b.op(
        "ConvTranspose",
        _channels_first(b, x),
        _kernel(b, kernel),
        strides=strides,
        dilations=node.attrs["dilation"],
        pads=[*before, *(max(cells, 0) for cells in excess)],
        output_padding=[max(-cells, 0) for cells in excess],
    )
    return _channels_last(b, y)


def pool(b: Builder, node: Tensor, x: str) -> str:
    op_type = "MaxPool" if node.attrs["mode"] == "max" else "AveragePool"
    window = {"kernel_shape": node.attrs["window"], "strides": node.attrs["strides"]}
    x, pads = _channels_first(b, x), _static_pads(node, node.attrs["window"])
    if pads is not None:
        return _channels_last(b, b.op(op_type, x, pads=pads, **window))
    widths = _dynamic_pads(b, node, x, node.attrs["window"])
    if op_type == "MaxPool":
        padded = b.op("Pad", x, widths, np.array(-np.inf, node.dtype))
        return _channels_last(b, b.op(op_type, padded, **window))
    ones = b.op("Expand", np.ones((1, 1, 1, 1), node.dtype), b.op("Shape", x, start=2))
    mean, share = (b.op(op_type, b.op("Pad", cells, widths), **window) for cells in (x, ones))
    return _channels_last(b, b.op("Div", mean, share))


def _static_pads(node: Tensor, spans: Sequence[int]) -> list[int] | None:
    """ONNX's `pads`, or `None` where they depend on a size that is not yet known."""
    padding, strides, pairs = node.attrs["padding"], node.attrs["strides"], []
    for size, span, stride in zip(node.inputs[0].shape[1:3], spans, strides, strict=True):
        if size is None and padding == "same" and stride > 1:
            return None
        pairs.append(geometry.window_padding(size or span, span, stride, padding))
    return [pair[side] for side in (0, 1) for pair in pairs]


def _dynamic_pads(b: Builder, node: Tensor, x: str, spans: Sequence[int]) -> str:
    # Not `auto_pad`: ONNX Runtime refuses it with dilation, and crops when stride exceeds span.
    last = b.op("Mod", b.op("Sub", b.op("Shape", x, start=2), [1]), node.attrs["strides"])
    total = b.op("Max", b.op("Sub", [span - 1 for span in spans], last), [0])
    before = b.op("Div", total, [2])
    return b.op("Concat", [0, 0], before, [0, 0], b.op("Sub", total, before), axis=0)


def _spans(node: Tensor) -> list[int]:
    return geometry.spans(node.inputs[1].shape, node.attrs["dilation"])


def _kernel(b: Builder, kernel: str) -> str:
    return b.op("Transpose", kernel, perm=(3, 2, 0, 1))


def _channels_first(b: Builder, x: str) -> str:
    return b.op("Transpose", x, perm=(0, 3, 1, 2))


def _channels_last(b: Builder, x: str) -> str:
    return b.op("Transpose", x, perm=(0, 2, 3, 1))
