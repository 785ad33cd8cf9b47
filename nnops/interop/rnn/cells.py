"""Weights in cuDNN's layout as one of the built-in cells, for equations that cuDNN lacks."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from nnops import backend as K
from nnops.interop.rnn.stack import Cell
from nnops.ops import GRUCell, LSTMCell, NNOps, SimpleCell

_BY_GATES: dict[int, Callable[..., NNOps]] = {4: LSTMCell, 3: GRUCell, 1: SimpleCell}


def cell_op(cell: Cell, has_bias: bool, dtype: DTypeLike, **options: Any) -> NNOps:
    """`options` go to the op. With `reset_after`, a GRU keeps its two biases apart."""
    W, R = (matrices.reshape(-1, matrices.shape[2]).T for matrices in (cell.W, cell.R))
    is_paired = options.get("reset_after", False)
    b = (cell.bW if is_paired else cell.bW + cell.bR).ravel() if has_bias else None
    op = _BY_GATES[len(cell.W)](len(R), W_init=W, R_init=R, b_init=b, **options)
    if is_paired and has_bias:  # It takes no initializer for the second.
        op(*(K.placeholder((None, len(matrix)), dtype) for matrix in (W, R)))
        K.set_value(op.b_R, cell.bR.ravel())
    return op
