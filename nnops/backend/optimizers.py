"""Each optimizer is written once, as updates in the graph, and so runs on every engine."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from nnops.backend import elementwise as E
from nnops.backend import portable
from nnops.backend import reductions as R
from nnops.backend.functions import gradients
from nnops.backend.measures import denominator
from nnops.backend.queries import ComputationGraph
from nnops.backend.schedules import Schedule
from nnops.backend.shapes import stack
from nnops.backend.state import set_value
from nnops.backend.updates import Updates, checked_variable
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Spec, Tensor, Update, Variable, as_tensor
from nnops.graph.arguments import capture
from nnops.graph.compose import cast
from nnops.graph.spec import INT64, as_array, compatible
from nnops.roles import LearningRate, OptimizerState, Role, Roles, add_roles, as_roles, has_roles
from nnops.validate import below, positive

__all__ = ["Optimizer", "SGD", "RMSProp", "Adam", "AdamW", "Adagrad", "Adadelta", "EMA"]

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


def _scalars(like: Tensor, *values: float) -> list[Tensor]:
    return [as_tensor(value, like.dtype) for value in values]


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    `v = momentum*v + g`, and then `w -= lr*v`. With `nesterov`, `w -= lr*(g + momentum*v)`.
    """

    def __init__(
        self,
        lr: Rate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue, accumulate=accumulate, lr_scales=lr_scales)
        self.momentum, self.nesterov = below(momentum, "momentum", 1), bool(nesterov)

    def _rule(self, lr: Tensor) -> Rule:
        (momentum,) = _scalars(lr, self.momentum)

        def rule(w: Variable, g: Tensor) -> Step:
            if not self.momentum:
                return w - g * lr, []
            slot = self.slot(w, "velocity")
            v = slot * momentum + g
            return w - (g + v * momentum if self.nesterov else v) * lr, [(slot, v)]

        return rule


class RMSProp(Optimizer):
    """Divides each gradient by the root of its moving mean square.

    `s = rho*s + (1-rho)*g**2`, and then `w -= lr*g / (sqrt(s) + epsilon)`.
    """

    def __init__(
        self,
        lr: Rate = 0.001,
        rho: float = 0.9,
        epsilon: float = 1e-8,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue, accumulate=accumulate, lr_scales=lr_scales)
        self.rho, self.epsilon = below(rho, "rho", 1), below(epsilon, "epsilon")

    def _rule(self, lr: Tensor) -> Rule:
        rho, rest, epsilon = _scalars(lr, self.rho, 1 - self.rho, self.epsilon)

        def rule(w: Variable, g: Tensor) -> Step:
            slot = self.slot(w, "square")
            s = slot * rho + g * g * rest
            return w - g * lr / (E.sqrt(s) + epsilon), [(slot, s)]

        return rule


class Adam(Optimizer):
    """Steps by the moving mean of each gradient, over the root of its moving mean square.

    `m` averages `g` with the decay `beta1`, and `v` averages `g**2` with `beta2`. After both are
    corrected for their bias, `w -= lr*m / (sqrt(v) + epsilon)`.
    """

    def __init__(
        self,
        lr: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue, accumulate=accumulate, lr_scales=lr_scales)
        self.beta1, self.beta2 = below(beta1, "beta1", 1), below(beta2, "beta2", 1)
        self.epsilon = below(epsilon, "epsilon")

    def _rule(self, lr: Tensor) -> Rule:
        betas = (self.beta1, self.beta2)
        beta1, beta2, rest1, rest2 = _scalars(lr, *betas, *(1 - beta for beta in betas))
        steps = cast(self.step + 1, lr.dtype)
        # 1 - beta**t, in the form that stays accurate in float32 when beta is near 1.
        bias1, bias2 = (-E.expm1(steps * portable.log(b)) for b in betas)
        rate, epsilon = lr * E.sqrt(bias2) / bias1, E.sqrt(bias2) * self.epsilon

        def rule(w: Variable, g: Tensor) -> Step:
            mean, square = self.slot(w, "mean"), self.slot(w, "square")
            m, v = mean * beta1 + g * rest1, square * beta2 + g * g * rest2
            return w - m * rate / (E.sqrt(v) + epsilon), [(mean, m), (square, v)]

        return rule


class AdamW(Adam):
    """Adam, with the decay `w -= lr*weight_decay*w` applied apart from the gradient.

    Args:
        decay_roles: Only parameters of these roles decay, such as `K.role.Weight`. With `None`, all
            do.
    """

    decay_roles: tuple[type[Role], ...] | None = None

    def __init__(
        self,
        lr: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
        decay_roles: Roles | None = None,
    ) -> None:
        super().__init__(
            lr,
            beta1,
            beta2,
            epsilon,
            clipnorm,
            clipvalue,
            accumulate=accumulate,
            lr_scales=lr_scales,
        )
        self.weight_decay = below(weight_decay, "weight_decay")
        self.decay_roles = None if decay_roles is None else as_roles(decay_roles)

    def _rule(self, lr: Tensor) -> Rule:
        adam, decay = super()._rule(lr), lr * self.weight_decay

        def rule(w: Variable, g: Tensor) -> Step:
            new, slot_updates = adam(w, g)
            decays = self.decay_roles is None or has_roles(w, self.decay_roles)
            return new - w * decay if decays else new, slot_updates

        return rule


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far.

    `s += g**2`, starting from `initial_accumulator`, and then `w -= lr*g / (sqrt(s) + epsilon)`.
    """

    def __init__(
        self,
        lr: Rate = 0.01,
        epsilon: float = 1e-10,
        initial_accumulator: float = 0.0,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue, accumulate=accumulate, lr_scales=lr_scales)
        self.epsilon = below(epsilon, "epsilon")
        self.initial_accumulator = below(initial_accumulator, "initial_accumulator")

    def _rule(self, lr: Tensor) -> Rule:
        (epsilon,) = _scalars(lr, self.epsilon)

        def rule(w: Variable, g: Tensor) -> Step:
            slot = self.slot(w, "square", self.initial_accumulator)
            s = slot + g * g
            return w - g * lr / (E.sqrt(s) + epsilon), [(slot, s)]

        return rule


class Adadelta(Optimizer):
    """Scales each gradient by the size of recent steps, over that of recent gradients.

    `w -= lr*d`, with `d = g*sqrt(u + epsilon) / sqrt(s + epsilon)`. `s` averages `g**2` and `u`
    averages `d**2`, both with the decay `rho`.
    """

    def __init__(
        self,
        lr: Rate = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        *,
        accumulate: int = 1,
        lr_scales: Scales = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue, accumulate=accumulate, lr_scales=lr_scales)
        self.rho, self.epsilon = below(rho, "rho", 1), below(epsilon, "epsilon")

    def _rule(self, lr: Tensor) -> Rule:
        rho, rest, epsilon = _scalars(lr, self.rho, 1 - self.rho, self.epsilon)

        def rule(w: Variable, g: Tensor) -> Step:
            square, delta = self.slot(w, "square"), self.slot(w, "delta")
            s = square * rho + g * g * rest
            d = g * E.sqrt(delta + epsilon) / E.sqrt(s + epsilon)
            return w - d * lr, [(square, s), (delta, delta * rho + d * d * rest)]

        return rule


class EMA(Optimizer):
    """Another optimizer, and a moving average of each parameter that it trains.

    After each update `average = decay*average + (1-decay)*w`, and the first sets it to `w`.
    `training.fit` validates the averages, and leaves them in the model and in the last checkpoint.
    In any other loop, use `apply` or `applied`.
    """

    def __init__(self, optimizer: Optimizer, decay: float = 0.99) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(
                f"EMA wraps an optimizer, as in EMA(Adam(), decay=0.99); got {optimizer!r}"
            )
        self.optimizer, self.decay = optimizer, below(decay, "decay", 1)
        self.lr, self.step, self.slots = optimizer.lr, optimizer.step, {}
        self.accumulate, self.lr_scales = optimizer.accumulate, optimizer.lr_scales

    @property
    def norm(self) -> Tensor:
        """That of the wrapped optimizer."""
        return self.optimizer.norm

    @property
    def averages(self) -> dict[Variable, Variable]:
        """The variable that holds each trained parameter's average."""
        return {parameter: slots["average"] for parameter, slots in self.slots.items()}

    @property
    def variables(self) -> list[Variable]:
        """The wrapped optimizer's state, and the averages."""
        return [*self.optimizer.variables, *self.averages.values()]

    def _updates(
        self, trained: list[Variable], found: list[Tensor], count: Tensor | None
    ) -> Updates:
        updates = self.optimizer._updates(trained, found, count)
        new = dict(updates)
        is_update = new[self.step] > self.step
        for w in trained:
            if w not in self.slots:
                self.slot(w, "average").write(w.read())
            average = self.slot(w, "average")
            moved = E.where(self.step > 0, average + (new[w] - average) * (1 - self.decay), new[w])
            updates.append((average, E.where(is_update, moved, average)))
        return updates

    def apply(self) -> None:
        """Set each parameter to its average. Before the first update it does nothing."""
        if self.step.read():
            set_value(list(self.averages), list(self.averages.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which the parameters hold their averages. They get their own values back."""
        own = [parameter.read() for parameter in self.slots]
        self.apply()
        try:
            yield
        finally:
            set_value(list(self.slots), own)
