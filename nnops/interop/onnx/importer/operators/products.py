"""Matrix products."""

import math

from nnops import backend as K
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.interop.onnx.importer.operators.common import unreshaped
from nnops.interop.onnx.importer.table import operator


def _unflattened(x: Tensor) -> Tensor | None:
    """A matrix that was reshaped from `[T, B, ...]` to `[T * B, K]`, as `[T, B, K]`.

    Exporters flatten a tensor for a product, which would hide its rows and its steps.
    """
    source = unreshaped(x)
    for count in range(2, source.ndim) if x.ndim == 2 else ():
        if math.prod(source.sizes[:count]) == x.sizes[0]:
            return K.reshape(source, [*K.shape(source)[:count], K.shape(x)[1]])
    return None


@operator("MatMul", widens=True)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 2 and (steps := _unflattened(a)) is not None:
        return K.reshape(_matmul(steps, b), [K.shape(a)[0], K.shape(b)[1]])
    if a.dtype.kind == "f":
        return a @ b
    # `K.matmul` works in floats, which would lose an integer's low digits.
    rows, columns = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    return _einsum(a, b, equation=f"...{rows}j,...j{columns}->...{rows}{columns}")


@operator("Gemm", widens=True)
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"expects a matrix as B, got shape {b.shape}")
    a = K.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    rows = _unflattened(a) if c is None or c.ndim < 2 else None
    y = _scaled(_matmul(a if rows is None else rows, b.T if transB else b), alpha)
    y = K.cast(y if c is None or not beta else y + _scaled(c, beta), a.dtype)
    return y if rows is None else K.reshape(y, [K.shape(a)[0], K.shape(y)[-1]])


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.kind == "f":
        return x * factor
    return x * int(factor) if factor.is_integer() else K.cast(x, "float64") * factor


@operator("Einsum", widens=True)
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return K.cast(K.einsum(equation.replace(" ", ""), *operands), operands[0].dtype)
