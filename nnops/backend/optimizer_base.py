"""From a loss to a step's updates: what every optimizer does around its own rule."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nnops.backend import elementwise as E
from nnops.backend import reductions as R
from nnops.backend.functions import gradients
from nnops.backend.measures import denominator
from nnops.backend.queries import ComputationGraph
from nnops.backend.schedules import Schedule
from nnops.backend.shapes import stack
from nnops.backend.updates import Updates, checked_variable
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Spec, Tensor, Update, Variable, as_tensor
from nnops.graph.arguments import capture
from nnops.graph.compose import cast
from nnops.graph.spec import INT64, as_array, compatible
from nnops.roles import LearningRate, OptimizerState, Role, add_roles, has_roles
from nnops.validate import below, positive

Step = tuple[Tensor, list[Update]]
Rule = Callable[[Variable, Tensor], Step]
Rate = float | Tensor | Schedule
Scales = Mapping[Any, float] | None  # by role, op or variable


def _state(value: np.ndarray, name: str, role: type[Role] = OptimizerState) -> Variable:
    state = Variable(value, Spec(value.shape, value.dtype), name)
    state.initial = value.item(0) if value.size else None  # every element starts the same
    return add_roles(state, role)


def _is_role(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Role)


def _checked_scales(scales: Scales) -> Scales:
    if scales is None:
        return None
    for key in scales if isinstance(scales, Mapping) else [scales]:
        is_op = hasattr(type(key), "variables")
        if key is scales or not (_is_role(key) or is_op or isinstance(key, Variable)):
            raise DTypeError(
                "lr_scales is a dict from roles, ops or variables to factors, such as "
                f"{{K.role.Bias: 2, encoder: 0.1}}; got {key!r}"
            )
    return {key: below(factor, "a factor of lr_scales") for key, factor in scales.items()}


def _covered(key: Any, parameters: Iterable[Variable]) -> set[Variable]:
    if _is_role(key):
        return {parameter for parameter in parameters if has_roles(parameter, key)}
    return set(parameters).intersection([key] if isinstance(key, Variable) else key.variables)


def _learned(parameters: Iterable[Variable]) -> list[Variable]:
    if not (trained := [parameter for parameter in parameters if parameter.is_learned]):
        raise ArgumentError(
            "there is nothing to train: no variable is an unfrozen parameter; "
            "give variables a role such as K.role.Weight, or list them"
        )
    return trained


class Optimizer:
    """The base class, with the arguments and methods that all optimizers share.

    A subclass writes `_rule(lr)`. That returns a function from a parameter and its gradient to the
    parameter's new value and a list of updates for its `slot`s.

    Args:
        lr: The learning rate: a number, a scalar tensor, or a schedule, which is a function of
            `step`.
        clipnorm: Scale all gradients together, so that their global norm is at most this.
        clipvalue: Then clip each element to plus or minus this.
        accumulate: Make one update for this many steps. Each batch's gradient counts by the number
            of terms in its loss, so short or masked batches still equal one large batch. If the
            loss is not one built-in mean, they count alike. Clipping applies to the result. Batches
            left over when a run ends wait in the optimizer.
        lr_scales: A dict from roles, ops or variables to factors of the rate. Where several cover a
            parameter, they multiply.

    Attributes:
        lr (Tensor): The present rate. If a number was given, it is a variable that you can set.
        step (Variable): The number of updates made, which a schedule reads.
    """

    arguments: dict[str, Any]
    # What a pickle from before these arguments means.
    accumulate = 1
    lr_scales: Scales = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer.arguments = capture(cls, args, kwargs)
        return optimizer

    def __init__(
        self,
        lr: Rate = 0.001,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(lr, Tensor) and not callable(lr):
            lr = _state(as_array(below(lr, "lr")), f"{name}/lr", LearningRate)
        self.step = _state(np.zeros((), np.int64), f"{name}/step")
        self.lr: Tensor = lr if isinstance(lr, Tensor) else self._scheduled(lr)
        self.clipnorm = None if clipnorm is None else below(clipnorm, "clipnorm")
        self.clipvalue = None if clipvalue is None else below(clipvalue, "clipvalue")
        self.accumulate = positive(accumulate, "accumulate")
        self.lr_scales = _checked_scales(lr_scales)
        self.slots: dict[Variable, dict[str, Variable]] = {}
        self._norm: Tensor | None = None

    def _scheduled(self, schedule: Schedule) -> Tensor:
        rate = schedule(self.step)
        if not isinstance(rate, Tensor) or rate.ndim:
            raise DTypeError(
                f"a schedule must give a scalar tensor for the step count, got {rate!r}; write it "
                "with K's functions, or take one of K.schedules"
            )
        rate = E.identity(rate, f"{type(self).__name__}/lr")
        # The graph is all that is kept, so that any schedule can be saved.
        self.arguments = {k: rate if v is schedule else v for k, v in self.arguments.items()}
        return rate

    @property
    def norm(self) -> Tensor:
        """A scalar tensor: the global norm of the gradients, before clipping.

        It belongs to the latest `minimize`, `get_updates` or `apply_gradients`.
        """
        if self._norm is None:
            raise ArgumentError(
                "the gradient norm exists once minimize or get_updates has been called"
            )
        return self._norm

    @property
    def variables(self) -> list[Variable]:
        """The optimizer's own state: the learning rate, the step count and every slot."""
        own = [self.lr, self.step, *(v for slots in self.slots.values() for v in slots.values())]
        return [variable for variable in own if isinstance(variable, Variable)]

    def slot(self, parameter: Variable, name: str, initial: float = 0.0) -> Variable:
        """The variable called `name` that this optimizer keeps for `parameter`.

        It has the parameter's shape, and is made at first use, filled with `initial`.
        """
        slots = self.slots.setdefault(parameter, {})
        if name not in slots:
            value = np.full(parameter.shape, initial, parameter.dtype)
            slots[name] = _state(value, f"{type(self).__name__}/{parameter.name}/{name}")
        return slots[name]

    def minimize(
        self, loss: Any, var_list: Sequence[Variable] | None = None, verbose: bool = False
    ) -> list[Update]:
        """The updates of one step that lowers `loss`. Pass them to `K.function`.

        Args:
            var_list: What to train. `None` is every `Parameter` that the loss depends on. Frozen
                variables are always left out.
            verbose: Print the variables that are trained.
        """
        parameters = ComputationGraph(loss).parameters if var_list is None else var_list
        updates = self.get_updates(loss, parameters)
        if verbose:
            trained = [variable for variable, _ in updates if variable.is_learned]
            print(f"{self!r} trains {len(trained)} variables:", *trained, sep="\n  ")
        return updates

    def get_updates(self, loss: Any, parameters: Sequence[Variable]) -> list[Update]:
        """The `(variable, new value)` pairs of one step on the unfrozen `parameters`."""
        listed = [parameters] if isinstance(parameters, Tensor) else parameters
        given = dict.fromkeys(checked_variable(p, "an optimizer") for p in listed)
        trained = _learned(given)
        self._check_scales(given)
        count = denominator(as_tensor(loss)) if self.accumulate > 1 else None
        return self._updates(trained, gradients(loss, trained), count)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> list[Update]:
        """The updates of one step, from your own `(gradient, variable)` pairs."""
        given: dict[Variable, Tensor] = {}
        for gradient, target in grads_and_vars:
            variable = checked_variable(target, "the second of a (gradient, variable) pair")
            if gradient is None or variable in given:
                raise ArgumentError(f"apply_gradients needs exactly one gradient for {variable!r}")
            given[variable] = as_tensor(gradient, variable.dtype)
            if not compatible(shape := given[variable].shape, variable.shape):
                raise ShapeError(f"the gradient of {variable!r} has shape {shape}")
        trained = _learned(given)
        self._check_scales(given)
        return self._updates(trained, [given[variable] for variable in trained], None)

    def _updates(
        self, trained: list[Variable], found: list[Tensor], count: Tensor | None
    ) -> Updates:
        """`count` is how many terms the loss is the mean of, if that is known."""
        if self.accumulate == 1:
            return self._step(trained, found)
        # Each batch counts for as much as it would in one large batch.
        weight = as_tensor(1 if count is None else count, INT64)
        batches, terms = self.slot(self.step, "batches"), self.slot(self.step, "terms")
        sums = {batches: batches + 1, terms: terms + weight}
        means = []
        for parameter, gradient in zip(trained, found, strict=True):
            slot = self.slot(parameter, "accumulated")
            sums[slot] = slot + gradient * weight
            means.append(sums[slot] / E.maximum(sums[terms], 1))
        is_due = sums[batches] >= self.accumulate
        updates = Updates((v, E.where(is_due, new, v)) for v, new in self._step(trained, means))
        updates += [(slot, E.where(is_due, 0, total)) for slot, total in sums.items()]
        return updates

    def _step(self, trained: list[Variable], found: list[Tensor]) -> Updates:
        clipped = self._clip(found)
        rate = add_roles(E.identity(self.lr), LearningRate)  # so that the loop finds its schedule

        @functools.cache
        def rule(dtype: np.dtype, scale: float) -> Rule:
            return self._rule(cast(rate, dtype) if scale == 1 else cast(rate, dtype) * scale)

        scales = [(_covered(key, trained), by) for key, by in (self.lr_scales or {}).items()]
        updates = Updates([(self.step, self.step + 1)])
        for parameter, gradient in zip(trained, clipped, strict=True):
            scale = math.prod(factor for covered, factor in scales if parameter in covered)
            new, slot_updates = rule(parameter.dtype, scale)(parameter, gradient)
            updates += [(parameter, new), *slot_updates]
        return updates

    def _check_scales(self, parameters: Iterable[Variable]) -> None:
        for key in self.lr_scales or ():
            if not _covered(key, parameters):
                message = f"lr_scales has {key!r}, which covers no parameter of this step"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _clip(self, found: list[Tensor]) -> list[Tensor]:
        squares = stack([R.sum(g * g) for g in found])
        self._norm = E.identity(E.sqrt(R.sum(squares)), "gradient_norm")
        if self.clipnorm:
            scale = self.clipnorm / E.maximum(self._norm, self.clipnorm)
            found = [g * cast(scale, g.dtype) for g in found]
        if self.clipvalue:
            found = [E.clip(g, -self.clipvalue, self.clipvalue) for g in found]
        return found

    def _rule(self, lr: Tensor) -> Rule:
        """A function from a parameter and its gradient to its new value and its slots' updates.

        Scalars that all parameters share are computed here, once.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _rule")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_norm": None}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{type(self).__name__}({arguments})"
