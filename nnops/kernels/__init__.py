"""Float32 arithmetic whose bits depend on neither the CPU, the threads nor the batch.

Internal: the C code in `csrc/`, which runs the exact engine's plans. This package imports without
that code, and `available` tells. docs/arithmetic.md has the rules.
"""

from nnops.kernels.interrupts import Supervisor, stoppable
from nnops.kernels.runtime import aligned_copy, available, instruction_set, native

# Files record this. It must change if any result's bits do, and the old rules must stay loadable.
ARITHMETIC_VERSION = 1
# Checkpoints record this. It must change if the bits of any gradient or update do.
TRAINING_VERSION = 1
HOW_TO_GET = (
    "Install a C compiler and reinstall nnops to get it, or, if Python started in a checkout that "
    "hides the installed nnops, start it elsewhere"
)

__all__ = [
    "ARITHMETIC_VERSION",
    "HOW_TO_GET",
    "TRAINING_VERSION",
    "Supervisor",
    "aligned_copy",
    "available",
    "instruction_set",
    "native",
    "stoppable",
]
