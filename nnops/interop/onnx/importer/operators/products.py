"""Matrix products."""

from nnops import backend as K
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.interop.onnx.importer.table import operator


@operator("MatMul", widens=True)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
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
    y = _scaled(_matmul(a, b.T if transB else b), alpha)
    return K.cast(y if c is None or not beta else y + _scaled(c, beta), a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.kind == "f":
        return x * factor
    return x * int(factor) if factor.is_integer() else K.cast(x, "float64") * factor


@operator("Einsum", widens=True)
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return K.cast(K.einsum(equation.replace(" ", ""), *operands), operands[0].dtype)
