"""What the conformance suite knows of an op, and how it runs one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnops import backend as K
from nnops import nnet as N
from nnops.graph.traversal import leaves
from nnops.roles import BatchNormStatistic, BatchNormVariance, has_roles


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], N.NNOps]
    shape: tuple[int, ...]  # of the input, batch first
    free: tuple[int, ...] = (0,)  # the input's axes that may have any size
    ids: int = 0  # if not 0, the input is integers below this
    ragged: bool = False  # called with `lengths`
    batch_axis: int = 0  # of the input
    result_axes: tuple[int, ...] = ()  # each result's batch axis, if not 0
    random: bool = False  # in training
    ignores_masks: bool = False  # it has a time axis, but its code is outside the padding contract

    def input(self, seed=0, shape=None):
        rng, shape = np.random.default_rng(seed), self.shape if shape is None else shape
        if self.ids:
            return rng.integers(0, self.ids, shape).astype(np.int32)
        return rng.standard_normal(shape).astype(np.float32)

    def keywords(self, x):
        """The call's other arguments for the input `x`: full, empty and partial rows in turn."""
        if not self.ragged:
            return {}
        batch, time = x.shape[self.batch_axis], x.shape[1 - self.batch_axis]
        return {"lengths": np.resize([time, time // 2, 0, 1], batch).astype(np.int32)}

    def build(self):
        """The op, built, with no parameter or statistic left at a constant that hides faults."""
        op, x, rng = self.make(), self.input(), np.random.default_rng(1)
        op(x, **self.keywords(x))
        op.reset_states()
        for variable in op.variables:
            if has_roles(variable, (K.role.Parameter, BatchNormStatistic)):
                low = 0.5 if has_roles(variable, BatchNormVariance) else -0.7
                K.set_value(variable, rng.uniform(low, 0.7, variable.shape))
        return op

    def run(self, op, x, training=None):
        """The results for `x` as a flat list, from a fresh recurrent state."""
        op.reset_states()
        return leaves(op(x, **self.keywords(x), training=training))

    def result_axis(self, position):
        return self.result_axes[position] if self.result_axes else 0


ROWS, STEPS, IMAGE = (4, 3), (4, 5, 3), (4, 7, 6, 2)
TIME, SPACE = (0, 1), (0, 1, 2)
