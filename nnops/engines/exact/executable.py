"""Running a planned program on the variables' present values."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops import kernels, settings
from nnops.engines.base import Executable
from nnops.engines.exact import cuda
from nnops.engines.exact.encoding import encode
from nnops.engines.exact.planner.plan import Plan, planned
from nnops.engines.exact.planner.translation import supports
from nnops.errors import EngineError
from nnops.graph import Program, Variable, variable

__all__ = ["compile_program", "has_gpu", "supports"]


def has_gpu() -> bool:
    return not cuda.obstacle()


def compile_program(program: Program, device: str) -> Executable:
    if not kernels.available():
        raise EngineError(
            "the exact engine needs the C kernel, which this install lacks. "
            f'{kernels.HOW_TO_GET}. Or use engine="auto"'
        )
    return cuda.compile_program(program) if device == "gpu" else PlannedFunction(program)


class Storage:
    """The value of a variable that a step assigns. The C code writes to it, or replaces it."""

    def __init__(self, value: np.ndarray) -> None:
        self.box: list[np.ndarray] = [kernels.aligned_copy(value)]

    def read(self) -> np.ndarray:
        return self.box[0].copy()

    def write(self, value: np.ndarray) -> None:
        self.box[0] = kernels.aligned_copy(value)


class Cache:
    """Values that depend only on some variables, kept until one of those changes."""

    def __init__(self, plan: Plan) -> None:
        self._variables, self._run = list(plan.variables), encode(plan).run
        self._entry: tuple[list[np.ndarray], list[np.ndarray]] | None = None

    def read(self) -> list[np.ndarray]:
        # A variable gives the same array object until its value changes.
        arrays, entry = [v.read() for v in self._variables], self._entry
        if entry is None or not all(map(operator.is_, arrays, entry[0])):
            entry = self._entry = None  # free the stale values first
            entry = self._entry = arrays, self._run([], arrays, settings.current().threads)
        return entry[1]


class PlannedFunction:
    def __init__(self, program: Program) -> None:
        with planned(program, has_threads=True) as plan:
            self._run, self._variables = encode(plan).run, list(plan.variables)
            self._caches = list(map(Cache, plan.caches))
        self._assigned = {v: v.storage("exact", Storage) for v, _ in program.updates}
        self._sources = program.variables
        self._held: tuple[int, list[Any]] = -1, []  # as of so many changes to any variable
        self.implementation = {"device": "cpu"}
        if program.find("rnn"):
            self.implementation["rnn"] = "kernel"

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        threads = settings.current().threads
        if not self._assigned:
            return self._run(list(arrays), self._present(), threads)
        with variable.lock:  # so that no other thread reads a value while it is being written
            held = self._present()
            # Said beforehand, so that Ctrl-C at any point leaves no variable with a stale copy.
            self._announce(held)
            try:
                return self._run(list(arrays), held, threads)
            finally:
                self._announce(held)  # for a signal handler that has read meanwhile

    def _announce(self, held: list[Any]) -> None:
        was_current = self._held[0] == Variable.changes
        for assigned, storage in self._assigned.items():
            assigned.changed_in(storage)
        if was_current:
            self._held = Variable.changes, held

    def _present(self) -> list[Any]:
        """What the program takes after its inputs. That is looked up only after a change."""
        changes, held = self._held
        if changes == Variable.changes:
            return held
        with variable.lock:  # or some values could be from one step, and some from the next
            self._held, own = (-1, []), self._assigned
            for assigned, storage in own.items():
                assigned.refresh(storage)
            held = [own[v].box if v in own else v.read() for v in self._variables]
            held += [array for cache in self._caches for array in cache.read()]
            if not any(v.is_lent for v in self._sources):  # or it could change unannounced
                self._held = Variable.changes, held
            return held
