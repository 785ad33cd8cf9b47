"""What every engine provides."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nnops.graph import Program, Tensor


class Executable(Protocol):
    """A compiled `Program`."""

    @property
    def implementation(self) -> dict[str, str]:
        """How it runs, such as `{"device": "cpu", "rnn": "kernel"}`."""

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run one step, and assign the updates only if all of it succeeded.

        `arrays` fit the inputs' shapes and dtypes, but may be strided or read-only. The results
        are writable arrays that share memory with nothing else.
        """


class Engine(Protocol):
    """The `executable` module of an engine's package."""

    def supports(self, node: Tensor) -> bool:
        """Whether it has a row for this node. Any other is decomposed, or else refused."""

    def has_gpu(self) -> bool: ...

    def compile_program(self, program: Program, device: str) -> Executable:
        """`device` is "cpu" or "gpu"."""
