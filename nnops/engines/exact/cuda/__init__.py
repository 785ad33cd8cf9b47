"""The exact engine on an NVIDIA GPU: a second way to run the planner's plans, with the same bits.

For each set of input shapes, a plan is recorded as kernel launches and replayed as CUDA graphs.
"""

import functools

import numpy as np

from nnops import kernels
from nnops.engines.base import Executable
from nnops.errors import EngineError
from nnops.graph import Program


@functools.cache
def obstacle() -> str | None:
    """Why no card can be used, if that is so."""
    if not kernels.available():
        return "this install lacks the C kernel"
    try:
        from nnops.kernels.cuda.device import first_device

        first_device()
    except ImportError:
        return (
            "the exact engine needs `pip install cuda-bindings nvidia-cuda-nvrtc`, the cuda extra"
        )
    except (RuntimeError, MemoryError) as error:  # the first is also for a missing library
        return str(error).partition("\n")[0]
    return None


def refused_dtype(program: Program) -> np.dtype | None:
    dtypes = (node.dtype for node in program.all_nodes())
    return next((dtype for dtype in dtypes if dtype.kind == "f" and dtype != np.float32), None)


def compile_program(program: Program) -> Executable:
    from nnops.engines.exact.cuda.executable import GpuFunction
    from nnops.kernels.cuda.device import first_device

    if (dtype := refused_dtype(program)) is not None:
        raise EngineError(
            f"the exact engine computes in float32 on a GPU, got {dtype}; "
            'cast to float32, or use device="cpu" or engine="torch"'
        )
    return GpuFunction(program, first_device())
