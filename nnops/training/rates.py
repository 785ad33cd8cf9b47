"""The learning rate: what it is computed from, and which value a resumed run takes."""

import math
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from nnops.backend.functions import Function
from nnops.graph import Tensor, Variable, topological_order
from nnops.graph.traversal import post_order
from nnops.roles import BatchNormStatistic, CarriedState, LearningRate, Parameter, has_roles
from nnops.training.notices import warn

# Where this process's runs left each rate. To find it still there is no request for a change.
_left: weakref.WeakKeyDictionary[Variable, bytes] = weakref.WeakKeyDictionary()


class Rates:
    """The `variables` that the learning rates of `steps`, and the other `rates`, are made from."""

    def __init__(self, steps: Sequence[Function], rates: Iterable[Tensor]) -> None:
        updates: dict[Tensor, Tensor] = {v: new for step in steps for v, new in step.updates}
        nodes = topological_order(updates.values())
        updates = {x.inputs[1]: x.inputs[2] for x in nodes if x.primitive == "update"} | updates
        rates = [*rates, *(node for node in nodes if has_roles(node, LearningRate))]

        def sources(node: Tensor) -> Sequence[Tensor]:
            return [updates[node]] if node in updates and not _is_model(node) else node.inputs

        found = post_order(rates, sources)
        self.variables = {x for x in found if isinstance(x, Variable) and not _is_model(x)}
        # A counter is no setting: the step moves it.
        self._asked = {
            v: v.read()
            for v in self.variables
            if v.read().size == 1 and (v not in updates or has_roles(v, LearningRate))
        }

    def get_state(self, variables: Sequence[Variable]) -> list[np.ndarray | bool]:
        """For each variable, the value that the script asked for, or whether a rate uses it."""
        return [self._asked.get(v, v in self.variables) for v in variables]

    def resume(self, variable: Variable, saved: Variable, asked_before: object) -> None:
        """Let a rate that the script has changed since the checkpoint win over the saved one."""
        if (asked := self._asked.get(variable)) is None:
            return
        if not isinstance(asked_before, np.ndarray):  # an old checkpoint has only first values
            is_new = None not in (saved.initial, variable.initial)
            asked_before = asked
            if is_new and saved.initial != variable.initial:
                asked_before = np.array(saved.initial, asked.dtype)
        if _left.get(variable) == asked.tobytes():
            self._asked[variable] = asked_before
        elif asked != asked_before and asked != variable.read():
            warn(
                f"the learning rate {variable.name} started at {asked_before.item():g} and is "
                f"{variable.read().item():g} in the checkpoint; the run goes on with the new "
                f"value, {asked.item():g}"
            )
            variable.write(asked)

    def leave(self) -> None:
        """Note where the run has left the rates that it changed."""
        for variable, asked in self._asked.items():
            if variable.read() != asked:
                _left[variable] = variable.read().tobytes()


def _is_model(node: Tensor) -> bool:
    """A rate may depend on the loss, and a rollback must still restore the model."""
    is_array = node.dtype.kind == "f" and math.prod(size or 2 for size in node.shape) > 1
    return is_array or has_roles(node, (Parameter, BatchNormStatistic, CarriedState))
