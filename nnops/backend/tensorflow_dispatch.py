"""Lets TensorFlow's own functions take our tensors. All use of its dispatcher is in this file.

A TensorFlow function that fails to convert an argument asks the global dispatchers before it
raises. Ours answers with primitives where `tensorflow_functions` has them, else an opaque node.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nnops.errors import DTypeError, ShapeError
from nnops.graph import Spec, Tensor, apply, items
from nnops.graph.mode import context
from nnops.graph.spec import as_dtype
from nnops.graph.traversal import map_leaves, map_tensors, tensors_in


def register_if_imported() -> None:
    if "tensorflow.python.util.dispatch" in sys.modules:
        _register()


@functools.cache
def _register() -> None:
    from tensorflow.python.util import dispatch

    class Dispatcher(dispatch.GlobalOpDispatcher):
        def handle(
            self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
        ) -> Any:
            if not tensors_in([list(args), kwargs]):
                return self.NOT_SUPPORTED
            from nnops.backend.tensorflow_functions import as_primitives

            result = as_primitives(op, args, kwargs)
            return _opaque(op, list(args), kwargs) if result is None else result

    Dispatcher().register()


class _Slot:
    """Where a tensor goes among a call's arguments."""


class _Call:
    """A TensorFlow function with all its arguments but the tensors. It pickles by name."""

    def __init__(self, op: Callable[..., Any], template: list[Any]) -> None:
        self.op, self.template = op, template
        self.label = f"tf.{next(iter(getattr(op, '_tf_api_names', ())), op.__name__)}"
        caller: Any = context().caller
        self.place: str | None = caller and caller.place()  # to blame, if it has no gradient

    @property
    def leaves_first_axis_unpadded(self) -> bool:
        """For `tf.pad`, whether its widths are data that say so."""
        args, kwargs = self.template
        widths = args[1] if len(args) > 1 else kwargs["paddings"]
        return widths is not _Slot and all(n is not _Slot and n == 0 for n in widths[0])

    def _structured(self, *values: Any) -> Any:
        remaining = iter(values)
        args, kwargs = map_leaves(
            lambda leaf: next(remaining) if leaf is _Slot else leaf, self.template
        )
        return self.op(*args, **kwargs)

    def __call__(self, *values: Any) -> list[Any]:
        return sys.modules["tensorflow"].nest.flatten(self._structured(*values))

    def traced(self, specs: Sequence[Spec]) -> Any:
        import tensorflow as tf

        signature = [tf.TensorSpec(list(spec.shape), spec.dtype) for spec in specs]
        try:
            traced = tf.function(self._structured, autograph=False).get_concrete_function(
                *signature
            )
        except ValueError as error:
            raise ShapeError(f"{self.label}: {error}") from error
        if traced.variables:
            raise DTypeError(f"{self.label} was given a tf.Variable; make one with K.variable")
        return traced.structured_outputs

    def infer(self, specs: Sequence[Spec]) -> list[Spec]:
        import tensorflow as tf

        results = tf.nest.flatten(self.traced(specs))
        if any(not tf.is_tensor(result) or result.shape.rank is None for result in results):
            raise DTypeError(f"{self.label} must return tensors of known rank to be in a graph")
        return [Spec(result.shape.as_list(), as_dtype(result.dtype)) for result in results]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_call, (self.op.__module__, self.op.__name__, self.template)


def _unpickle_call(module: str, name: str, template: list[Any]) -> _Call:
    return _Call(getattr(importlib.import_module(module), name), template)


def _opaque(op: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    import tensorflow as tf

    inputs = tensors_in([args, kwargs])
    call = _Call(op, map_tensors(lambda _: _Slot, [args, kwargs]))
    node = apply("opaque", *inputs, label=call.label, call=call, infer=call.infer)
    return tf.nest.pack_sequence_as(call.traced([tensor.spec for tensor in inputs]), items(node))


def install() -> None:
    Tensor.on_tensorflow_use = staticmethod(register_if_imported)
