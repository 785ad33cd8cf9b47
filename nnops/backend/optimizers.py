"""Optimizers, written once as graph updates. Their state is held in variables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from nnops.backend import elementwise as E
from nnops.backend import portable
from nnops.backend import reductions as R
from nnops.backend.functions import gradients
from nnops.backend.queries import ComputationGraph
from nnops.backend.shapes import stack
from nnops.backend.updates import Updates, checked_variable
from nnops.errors import ArgumentError
from nnops.graph import Spec, Tensor, Update, Variable, as_tensor
from nnops.graph.arguments import capture
from nnops.graph.compose import cast
from nnops.graph.spec import as_array
from nnops.roles import LearningRate, OptimizerState, Role, add_roles
from nnops.validate import below

__all__ = ["Optimizer", "SGD", "RMSProp", "Adam", "AdamW", "Adagrad", "Adadelta"]

Step = tuple[Tensor, list[Update]]
Rule = Callable[[Variable, Tensor], Step]


def _state(value: np.ndarray, name: str, role: type[Role] = OptimizerState) -> Variable:
    state = Variable(value, Spec(value.shape, value.dtype), name)
    state.initial = value.item(0) if value.size else None  # every element starts the same
    return add_roles(state, role)


class Optimizer:
    """The base class. A subclass writes `_rule`, and keeps per-parameter state in `slot`s.

    `lr` is a number, which becomes the variable `self.lr`, or a tensor. `clipnorm` scales all
    gradients together so that their global norm is at most that; `clipvalue` then clips each
    element. `self.step` counts the updates made.
    """

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer.arguments = capture(cls, args, kwargs)
        return optimizer

    def __init__(
        self, lr: Any = 0.001, clipnorm: float | None = None, clipvalue: float | None = None
    ) -> None:
        name = type(self).__name__
        if not isinstance(lr, Tensor):
            lr = _state(as_array(below(lr, "lr")), f"{name}/lr", LearningRate)
        self.lr: Tensor = lr
        self.step = _state(np.zeros((), np.int64), f"{name}/step")
        self.clipnorm = None if clipnorm is None else below(clipnorm, "clipnorm")
        self.clipvalue = None if clipvalue is None else below(clipvalue, "clipvalue")
        self.slots: dict[Variable, dict[str, Variable]] = {}
        self._norm: Tensor | None = None

    @property
    def norm(self) -> Tensor:
        """The global norm of the latest `get_updates`' gradients, before clipping."""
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
        """The state called `name` that this optimizer keeps for `parameter`."""
        slots = self.slots.setdefault(parameter, {})
        if name not in slots:
            value = np.full(parameter.shape, initial, parameter.dtype)
            slots[name] = _state(value, f"{type(self).__name__}/{parameter.name}/{name}")
        return slots[name]

    def minimize(
        self, loss: Any, var_list: Sequence[Variable] | None = None, verbose: bool = False
    ) -> list[Update]:
        """The updates of one step. By default it trains every parameter that `loss` depends on."""
        parameters = ComputationGraph(loss).parameters if var_list is None else var_list
        updates = self.get_updates(loss, parameters)
        if verbose:
            trained = [variable for variable, _ in updates if variable.is_learned]
            print(f"{self!r} trains {len(trained)} variables:", *trained, sep="\n  ")
        return updates

    def get_updates(self, loss: Any, parameters: Sequence[Variable]) -> list[Update]:
        """`(variable, new value)` pairs for one step. Frozen parameters are left out."""
        listed = [parameters] if isinstance(parameters, Tensor) else parameters
        given = dict.fromkeys(checked_variable(p, "an optimizer") for p in listed)
        trained = [parameter for parameter in given if parameter.is_learned]
        if not trained:
            raise ArgumentError(
                "there is nothing to train: no variable is an unfrozen parameter; "
                "give variables a role such as K.role.Weight, or list them"
            )
        clipped = self._clip(gradients(loss, trained))
        rate = add_roles(E.identity(self.lr), LearningRate)  # so that the loop finds its schedule
        rules = functools.cache(lambda dtype: self._rule(cast(rate, dtype)))
        updates = Updates([(self.step, self.step + 1)])
        for parameter, gradient in zip(trained, clipped, strict=True):
            new, slot_updates = rules(parameter.dtype)(parameter, gradient)
            updates += [(parameter, new), *slot_updates]
        return updates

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
    """`v = momentum*v + g`; `w -= lr*v`, or `w -= lr*(g + momentum*v)` with `nesterov`."""

    def __init__(
        self,
        lr: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue)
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
    """`s = rho*s + (1-rho)*g**2`; `w -= lr*g / (sqrt(s) + epsilon)`."""

    def __init__(
        self,
        lr: Any = 0.001,
        rho: float = 0.9,
        epsilon: float = 1e-8,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue)
        self.rho, self.epsilon = below(rho, "rho", 1), below(epsilon, "epsilon")

    def _rule(self, lr: Tensor) -> Rule:
        rho, rest, epsilon = _scalars(lr, self.rho, 1 - self.rho, self.epsilon)

        def rule(w: Variable, g: Tensor) -> Step:
            slot = self.slot(w, "square")
            s = slot * rho + g * g * rest
            return w - g * lr / (E.sqrt(s) + epsilon), [(slot, s)]

        return rule


class Adam(Optimizer):
    """Moving means `m` of `g` and `v` of `g**2`, unbiased; `w -= lr*m / (sqrt(v) + epsilon)`."""

    def __init__(
        self,
        lr: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue)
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
    """Adam, with `w -= lr*weight_decay*w` applied apart from the gradient."""

    def __init__(
        self,
        lr: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, beta1, beta2, epsilon, clipnorm, clipvalue)
        self.weight_decay = below(weight_decay, "weight_decay")

    def _rule(self, lr: Tensor) -> Rule:
        adam, decay = super()._rule(lr), lr * self.weight_decay

        def rule(w: Variable, g: Tensor) -> Step:
            new, slot_updates = adam(w, g)
            return new - w * decay, slot_updates

        return rule


class Adagrad(Optimizer):
    """`s += g**2`; `w -= lr*g / (sqrt(s) + epsilon)`."""

    def __init__(
        self,
        lr: Any = 0.01,
        epsilon: float = 1e-10,
        initial_accumulator: float = 0.0,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue)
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
    """`w -= lr*d` with `d = g*sqrt(u + eps) / sqrt(s + eps)`; `s` averages `g**2`, `u` `d**2`."""

    def __init__(
        self,
        lr: Any = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        super().__init__(lr, clipnorm, clipvalue)
        self.rho, self.epsilon = below(rho, "rho", 1), below(epsilon, "epsilon")

    def _rule(self, lr: Tensor) -> Rule:
        rho, rest, epsilon = _scalars(lr, self.rho, 1 - self.rho, self.epsilon)

        def rule(w: Variable, g: Tensor) -> Step:
            square, delta = self.slot(w, "square"), self.slot(w, "delta")
            s = square * rho + g * g * rest
            d = g * E.sqrt(delta + epsilon) / E.sqrt(s + epsilon)
            return w - d * lr, [(square, s), (delta, delta * rho + d * d * rest)]

        return rule
