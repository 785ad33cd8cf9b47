"""Float32 arithmetic whose bits depend on neither the CPU, the threads nor the batch.

Internal: a thin wrapper of the C code in `csrc/`. It imports without that code, and `available`
tells. Functions take arrays of any strides and return new ones. docs/arithmetic.md has the rules.
"""

from nnops.kernels.arrays import FUNCTIONS, apply, canonicalize, cumsum, power, softmax, sum_
from nnops.kernels.images import (
    conv,
    conv_transpose,
    max_pool_gradient,
    pack_conv,
    pack_conv_transpose,
    pool,
)
from nnops.kernels.interrupts import Supervisor, stoppable
from nnops.kernels.products import Packed, matmul, pack
from nnops.kernels.recurrent import Stack
from nnops.kernels.runtime import available, ieee_mode, instruction_set

# Files record this. It must change if any result's bits do, and the old rules must stay loadable.
ARITHMETIC_VERSION = 1

__all__ = [
    "ARITHMETIC_VERSION",
    "FUNCTIONS",
    "Packed",
    "Stack",
    "Supervisor",
    "apply",
    "available",
    "canonicalize",
    "conv",
    "conv_transpose",
    "cumsum",
    "ieee_mode",
    "instruction_set",
    "matmul",
    "max_pool_gradient",
    "pack",
    "pack_conv",
    "pack_conv_transpose",
    "pool",
    "power",
    "softmax",
    "stoppable",
    "sum_",
]
