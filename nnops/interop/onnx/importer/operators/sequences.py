"""Lists of tensors whose length is known at import, as PyTorch writes `split` and `unbind`.

A sequence is a tuple here, and none is left in the imported graph.
"""

from nnops import backend as K
from nnops.errors import OutOfRangeError
from nnops.graph import Tensor
from nnops.graph.spec import as_axis
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import entries, number
from nnops.interop.onnx.importer.operators.common import at
from nnops.interop.onnx.importer.operators.shapes import pieces
from nnops.interop.onnx.importer.table import operator

Tensors = tuple[Tensor, ...]


@operator("SequenceConstruct")
def _construct(*tensors: Tensor) -> Tensors:
    return tensors


@operator("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis = as_axis(axis, x.ndim)
    if split is not None and split.ndim:
        return tuple(pieces(x, axis, entries(split, "split")))
    each = 1 if split is None else number(split, "split")
    starts = range(0, number([K.shape(x)[axis]], "axis's size"), each)
    limits.check(len(starts), limits.MAX_TAPS, "a sequence has {} tensors")
    is_dropped = split is None and not keepdims
    return tuple(at(x, axis, i if is_dropped else slice(i, i + each)) for i in starts)


@operator("SequenceAt")
def _at(sequence: Tensors, position: Tensor) -> Tensor:
    if not -len(sequence) <= (index := number(position, "position")) < len(sequence):
        raise OutOfRangeError(f"{index} is out of range for a sequence of {len(sequence)}")
    return sequence[index]


@operator("SequenceLength")
def _length(sequence: Tensors) -> Tensor:
    return K.constant(len(sequence), "int64")


@operator("ConcatFromSequence")
def _concat(sequence: Tensors, axis: int, new_axis: int = 0) -> Tensor:
    return (K.stack if new_axis else K.concatenate)(sequence, axis)
