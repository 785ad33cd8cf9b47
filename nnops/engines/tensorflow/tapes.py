"""The nodes whose gradients need more than their inputs and results: a tape."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nnops.errors import EngineError, NoGradientError
from nnops.graph import Spec


class Taped(list[tf.Tensor]):
    """A node's results, with what its backward node needs to know of how they came about."""

    def __init__(self, results: Iterable[tf.Tensor], tape: Any) -> None:
        super().__init__(results)
        self.tape = tape


def may_vary(call: Callable[..., Any], specs: Sequence[Spec]) -> bool:
    """Whether `call` has state, as TensorFlow's random functions do."""
    signature = [tf.TensorSpec(list(spec.shape), spec.dtype) for spec in specs]
    graph = tf.function(call, autograph=False).get_concrete_function(*signature).graph
    return any(op.op_def.is_stateful and op.type != "Assert" for op in graph.get_operations())


def opaque(
    *inputs: tf.Tensor,
    call: Callable[..., Any],
    is_taped: bool,
    label: str,
    is_rerun: bool = False,
    **_: Any,
) -> Any:
    if is_rerun and may_vary(call, [Spec(x.shape, np.dtype(x.dtype.name)) for x in inputs]):
        raise EngineError(
            f"a gradient would run {label} again inside its loop or branch, and get other random "
            "numbers; draw with K.random_uniform, K.random_normal or K.dropout there"
        )
    if not is_taped:
        return call(*inputs)
    sources = _own(inputs)
    return Taped(_own(call(*sources)), (sources, getattr(call, "place", None)))


def opaque_gradient(
    forward: Taped,
    *rest: tf.Tensor,
    label: str,
    given: Sequence[int],
    wanted: Sequence[int],
    **_: Any,
) -> Taped:
    (sources, place), upstream = forward.tape, _own(rest[: len(given)])
    try:
        found = tf.gradients(
            [forward[i] for i in given],
            [sources[i] for i in wanted],
            upstream,
            stop_gradients=[x for x in sources if x is not None],
            unconnected_gradients="zero",
        )
    except LookupError as error:
        raise NoGradientError(label, place) from error
    return Taped(_own(found), ([None, *upstream, *sources], place))


def _own(tensors: Iterable[Any]) -> list[tf.Tensor]:
    """Each as a dense tensor of its own, even if it is given twice or computed from another."""
    return [tf.identity(tf.convert_to_tensor(x)) for x in tensors]
