"""Primitives that compute nothing themselves: modes, assignments and gradients."""

from typing import TypeVar

from nnops.errors import DTypeError, ShapeError
from nnops.graph.mode import pinned_mode
from nnops.graph.primitives.checks import (
    ANY,
    FLOAT,
    expect_shape,
    natural,
    shared_dtype,
)
from nnops.graph.registry import Signature, define
from nnops.graph.sizes import known
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor
from nnops.graph.variable import Variable

Value = TypeVar("Value")


def _by_mode(training: Tensor, deploying: Tensor) -> Spec:
    if training.ndim != deploying.ndim:
        raise ShapeError(
            f"needs one rank in both modes, got {training.shape} and {deploying.shape}"
        )
    pairs = zip(training.sizes, deploying.sizes, strict=True)
    common = [m if m == n and known(m) == known(n) else None for m, n in pairs]
    return Spec(common, shared_dtype(ANY, training, deploying))


def _pinned_branch(node: Tensor) -> Tensor | None:
    training = pinned_mode()
    return None if training is None else node.inputs[0 if training else 1]


# (in training, otherwise). Lowering removes it.
define("by_mode", _by_mode, simplify=_pinned_branch)


def _update(value: Tensor, variable: Tensor, new: Tensor) -> Spec:
    if not isinstance(variable, Variable):
        raise DTypeError(f"can only assign to a variable, got {variable!r}")
    expect_shape(f"a value for {variable!r}", new, variable.shape)
    shared_dtype(ANY, variable, new)
    return Spec(value.sizes, value.dtype)


# `value`, assigning on the way. Lowering removes it.
define("update", _update)


def debug_print(x: Value, *, text: str) -> Value:
    """The primitive itself, for the engines whose values are arrays."""
    print(*[f"{text}:"][: bool(text)], x, flush=True)
    return x


# `x`, printed on the way. Where nothing can print, as in an ONNX model, it is just `x`.
define(
    "debug_print",
    lambda x, **_: Spec(x.sizes, x.dtype),
    attrs={"text": lambda text: isinstance(text, str)},
    rows=lambda node, x, **_: Signature([range(x.ndim)], [range(x.ndim)]),
    decompose=lambda x, **_: x,
    gradient=lambda back, x, **_: [back.dy],
)


def _gradients(loss: Tensor, *wrt: Tensor) -> list[Spec]:
    expect_shape("a loss", loss, ())
    return [Spec(x.sizes, shared_dtype(FLOAT, x)) for x in (loss, *wrt)][1:]


# A dense gradient for each of `wrt`; zeros where the loss does not depend on it.
# The gradient pass removes it.
define("gradients", _gradients)


def _item(results: Tensor, *, position: int) -> Spec:
    if results.parts is None or position >= len(results.parts):
        raise ShapeError(f"{results!r} has no result {position}")
    return results.parts[position]


define("item", _item, attrs={"position": natural})
