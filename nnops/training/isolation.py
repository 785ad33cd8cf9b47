"""Keeping validation and evaluation from changing what training learns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnops.backend.functions import Function
from nnops.graph import Variable
from nnops.module import state as carried
from nnops.roles import BatchNormStatistic, CarriedState, RandomState, has_roles
from nnops.training import generators
from nnops.training.state import State


class Isolation:
    """A task's own copy of the state that merely running a model changes.

    That is the state that RNNs carry, which starts afresh at each pass, and the random streams,
    moving statistics and global generators that the task shares with training.
    """

    def __init__(self, func: object, state: State, trained: Sequence[Variable]) -> None:
        shared = {v for v in trained if has_roles(v, (RandomState, BatchNormStatistic))}
        if isinstance(func, Function) and func.training is not None:
            shared &= {variable for variable, _ in func.program().updates}
        self._state = state
        self._carried = [v for v in state.variables if has_roles(v, CarriedState)]
        self._own = {*shared, *self._carried}
        self._last_shape: tuple[int, ...] = ()
        self.paused: dict[str, Any] | None = None  # the state of a pass that was interrupted

    @contextmanager
    def entered(self, is_new_pass: bool) -> Iterator[None]:
        outside, paused = self._read(), None if is_new_pass else self.paused
        with generators.forked(paused["generators"] if paused else {}):
            try:
                self._last_shape = tuple(paused["shape"]) if paused else ()
                if paused:
                    self._state.write(paused["values"])
                elif is_new_pass:
                    carried.reset(self._carried, None, "validation")
                yield
                self.paused = {
                    "values": self._read(),
                    "generators": generators.get_states(),
                    "shape": self._last_shape,
                }
            finally:
                self._state.write(outside)

    def fit(self, batch: Sequence[np.ndarray]) -> None:
        """Give the carried state as many rows as `batch`, which continues the first of them."""
        before, self._last_shape = self._last_shape, batch[0].shape
        if before == self._last_shape or len(before) != batch[0].ndim:
            return
        for state in (v for v in self._carried if None in v.shape):
            axis = state.shape.index(None)
            old = state.read().shape[axis]
            batch_axis = before.index(old) if old in before else 0
            new = old * batch[0].shape[batch_axis] // max(before[batch_axis], 1)
            if old and new != old:
                state.write(state.read().take(range(new), axis, mode="clip"))
                carried.reset([state], np.arange(old, new), "validation")

    def _read(self) -> list[np.ndarray | None]:
        return [v.read() if v in self._own else None for v in self._state.variables]
