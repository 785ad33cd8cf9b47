"""Each optimizer is written once, as updates in the graph, and so runs on every engine."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnops.backend import elementwise as E
from nnops.backend import portable
from nnops.backend.optimizer_base import Optimizer, Rate, Rule, Scales, Step
from nnops.backend.state import set_value
from nnops.backend.updates import Updates
from nnops.errors import DTypeError
from nnops.graph import Tensor, Variable, as_tensor
from nnops.graph.compose import cast
from nnops.roles import Role, Roles, as_roles, has_roles
from nnops.validate import below

__all__ = ["Optimizer", "SGD", "RMSProp", "Adam", "AdamW", "Adagrad", "Adadelta", "EMA"]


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
        positional = lr, beta1, beta2, epsilon, clipnorm, clipvalue
        super().__init__(*positional, accumulate=accumulate, lr_scales=lr_scales)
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
