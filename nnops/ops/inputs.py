"""Checks of a layer's input. The call puts the op's place in front of each message."""

from nnops import backend as K
from nnops.backend.shapes import with_sizes
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.module import NNOps, first_input
from nnops.module.registry import is_built_in


def check_input(X: Tensor, rank: int | None = None, features: int | None = None) -> None:
    """Check the input's rank (by default, that it has an axis) and its last axis."""
    if X.ndim != rank if rank is not None else not X.ndim:
        raise ShapeError.of_op(
            f"expects an input of rank {rank or '1 or more'}, got shape {X.shape}"
        )
    if features is not None and X.shape[-1] not in (features, None):
        raise ShapeError.of_op(f"expects {features} input features, got shape {X.shape}")


def input_features(op: NNOps, rank: int | None = None) -> int:
    """The size of the last axis of the input that built `op`, which must be known."""
    check_input(first_input(op), rank)
    if not op.input_shape[-1]:
        raise ShapeError.of_op(f"needs a known, non-empty last axis, got shape {op.input_shape}")
    return op.input_shape[-1]


def with_known_sizes(op: NNOps, X: Tensor, sizes: dict[int, int]) -> Tensor:
    """`X`, whose unknown axes must prove to have `sizes`, and so do not broadcast."""
    unknown = {axis: size for axis, size in sizes.items() if X.shape[axis] is None}
    if is_built_in(op) or not unknown:
        return with_sizes(X, unknown)
    # A subclass must trace as its files do, though one reshape checks only the sizes' product.
    return K.reshape(X, [unknown.get(axis, size) for axis, size in enumerate(K.shape(X))])
