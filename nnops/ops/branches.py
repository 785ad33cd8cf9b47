"""Containers that send their input down several paths."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import compatible
from nnops.module import Activation, OpLike, as_activation, built_in, calling
from nnops.ops.containers import Branch, Container, as_one_op, as_ops

_MERGES = ("concat", "sum", "mean", "product", "max", "none")
_KERAS_MERGES = {"ave": "mean", "mul": "product"}


def checked_merge(mode: object, what: str) -> str:
    mode = _KERAS_MERGES.get(mode, mode) if isinstance(mode, str) else mode
    return "none" if mode is None else validate.one_of(mode, _MERGES, what)


def merge(parts: Sequence[Any], mode: str, axis: int = -1) -> Any:
    """`parts` as one tensor, or as a tuple for `"none"`. Shapes must match: none is broadcast."""
    if mode == "none":
        return tuple(parts)
    if not all(isinstance(part, Tensor) for part in parts):
        raise DTypeError.of_op(f"needs one tensor from each branch to merge by {mode}, got {parts}")
    if mode == "concat":
        return K.concatenate(parts, axis)
    if not all(compatible(part.shape, parts[0].shape) for part in parts):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise ShapeError.of_op(
            f"needs one shape from all its branches to merge by {mode}, got {shapes}"
        )
    merged = functools.reduce({"product": K.multiply, "max": K.maximum}.get(mode, K.add), parts)
    return merged / len(parts) if mode == "mean" else merged


@built_in()
class Parallel(Container):
    """Run several ops side by side, and merge their results.

    Every op gets the same input. If the input is a list, each op gets its own entry.

    Args:
        mode: `"concat"` joins the results along `axis`. `"sum"`, `"mean"`, `"product"` and `"max"`
            combine results of equal shape. `"none"`, or `None`, returns them as a tuple. Keras's
            `"ave"` and `"mul"` work too.
    """

    def __init__(
        self,
        ops: Iterable[OpLike],
        mode: str | None = "concat",
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.ops = as_ops(ops)
        self.mode = checked_merge(mode, "mode")
        if not self.ops:
            raise ArgumentError("Parallel needs at least one op")
        if not validate.is_axis(axis):
            raise ArgumentError(f"axis must be one axis, got {axis!r}")
        self.axis = int(axis)

    def _apply(self, X: Any, **kwargs: Any) -> Any:
        inputs = X if isinstance(X, list | tuple) else [X] * len(self.ops)
        if len(inputs) != len(self.ops):
            raise ArgumentError.of_op(
                f"takes one input, or one for each of its {len(self.ops)} ops, got {len(inputs)}"
            )
        results = [self._run(op, x, kwargs) for op, x in zip(self.ops, inputs, strict=True)]
        return merge(results, self.mode, self.axis)


@built_in()
class Residual(Container):
    """A skip connection: `activation(op(X) + shortcut(X))`. The two shapes must be equal.

    Args:
        op: The main path. A list stands for a `Sequence`.
        shortcut: The op on the skip path. `None` means `X` itself.
    """

    def __init__(
        self,
        op: Branch,
        shortcut: Branch | None = None,
        activation: Activation = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.op = as_one_op(op)
        self.shortcut = None if shortcut is None else as_one_op(shortcut)
        self.activation = as_activation(activation)

    def _apply(self, X: Tensor, **kwargs: Any) -> Tensor:
        y = self._run(self.op, X, kwargs)
        skipped = X if self.shortcut is None else self._run(self.shortcut, X, kwargs)
        return self.activation(merge([y, skipped], "sum"))

    def _takes_many(self) -> bool:
        return False

    def _transpose(self) -> "Residual":
        return Residual(
            self.op.T, None if self.shortcut is None else self.shortcut.T, self.activation
        )


@built_in()
class Switcher(Container):
    """Run one op in training, and another otherwise.

    The first call builds both. If their results differ in rank or dtype, a call on tensors must fix
    the mode with `training=`.

    Args:
        training: The op for training. `None` passes the input through.
        deploying: The op for inference. `None` passes the input through.
    """

    def __init__(
        self, training: Branch | None, deploying: Branch | None, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.training = as_one_op(K.linear if training is None else training)
        self.deploying = as_one_op(K.linear if deploying is None else deploying)

    def _apply(self, X: Any, *, training: bool, **kwargs: Any) -> Any:
        chosen, other = (self.training, self.deploying)[:: 1 if training else -1]
        outputs = self._run(chosen, X, kwargs)
        if other.output_shape is None:
            calling.evaluate(other, [X], self._taken_by(other, kwargs), not training)
        return outputs

    def _takes_many(self) -> bool:
        return self.training._takes_many() and self.deploying._takes_many()

    def _transpose(self) -> "Switcher":
        return Switcher(self.training.T, self.deploying.T)
