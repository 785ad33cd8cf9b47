"""The matrix product."""

import math

from nnops.errors import ShapeError
from nnops.graph.compose import reshaped, sizes_of, transpose
from nnops.graph.primitives.checks import FLOAT, shared_dtype
from nnops.graph.registry import Backward, Gradients, Labels, Signature, define
from nnops.graph.spec import Spec, broadcast_sizes, compatible
from nnops.graph.tensor import Tensor


def _matmul(a: Tensor, b: Tensor) -> Spec:
    if min(a.ndim, b.ndim) < 2 or not compatible(a.shape[-1:], b.shape[-2:-1]):
        raise ShapeError(f"cannot multiply shapes {a.shape} and {b.shape}")
    batch = broadcast_sizes(a.sizes[:-2], b.sizes[:-2])
    return Spec((*batch, a.sizes[-2], b.sizes[-1]), shared_dtype(FLOAT, a, b))


def _matmul_rows(node: Tensor, a: Tensor, b: Tensor) -> Signature:
    def labels(x: Tensor, *last: str) -> Labels:
        return [*range(2 - x.ndim, 0), *last]

    return Signature([labels(a, "i", "k"), labels(b, "k", "j")], [labels(node, "i", "j")])


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def _as_matrix(x: Tensor) -> Tensor:
    *rows, columns = sizes_of(x)
    return x if x.ndim == 2 else reshaped(x, [-1 if x.shape[-1] else math.prod(rows), columns])


def summed_product(a: Tensor, b: Tensor) -> Tensor:
    """`[K, N]` from `a [..., K]` and `b [..., N]`, as one product over all their leading axes."""
    return _as_matrix(a).T @ _as_matrix(b)


def _matmul_gradient(back: Backward, a: Tensor, b: Tensor) -> Gradients:
    dy = back.dy
    return dy @ _swapped(b), summed_product(a, dy) if b.ndim == 2 else _swapped(a) @ dy


# Both sides have rank 2 or more, and leading axes broadcast.
define("matmul", _matmul, rows=_matmul_rows, gradient=_matmul_gradient, is_costly=True)
