"""Any graph as an op."""

import functools
from dataclasses import replace
from typing import Any, Self

from nnops import backend as K
from nnops import validate
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import compatible
from nnops.graph.traversal import leaves, map_tensors
from nnops.module import NNOps, arguments_of, built_in, calling, structure
from nnops.module.parts import Parts
from nnops.module.signature import gathered
from nnops.module.trace import Call, Ref, Trace, fill, reached_by


@built_in(added={"keys_by_name": False})
class Model(NNOps):
    """Any graph of tensors as an op.

    The ops that were called between the inputs and the outputs become its children, and calling the
    model calls them again. Pass several inputs as one list or dict, or one after another.

    Args:
        inputs: A tensor, usually a placeholder, or a list or dict of them. Later inputs must fit
            their shapes.
        outputs: A tensor, or a list or dict of them. A call's result has the same structure.
        keys_by_name: In `state_dict` and in a file, key the weights by the names of the ops and
            variables that have one, not by their positions.
    """

    def __init__(
        self, inputs: Any, outputs: Any, name: str | None = None, *, keys_by_name: bool = False
    ) -> None:
        fed = leaves(inputs)
        if not fed or not all(isinstance(x, Tensor) for x in (*fed, *leaves(outputs))):
            raise DTypeError("a Model's inputs and outputs must be tensors")
        if len(set(fed)) != len(fed):
            raise ArgumentError("a Model's inputs must be distinct tensors")
        try:
            graph = Trace.of(fed, outputs)
        except ArgumentError as error:
            raise ArgumentError(f"{name or 'Model'} {error}") from None
        layout = map_tensors(lambda tensor: Ref(fed.index(tensor)), inputs)
        self._adopt(layout, graph, name, keys_by_name)
        calling.mark_built(self, inputs, outputs)
        vars(self)["_symbolic"] = (inputs, outputs)

    def _adopt(
        self, layout: Any, graph: Trace, name: str | None, keys_by_name: bool = False
    ) -> None:
        if self._is_described_by_graph():
            arguments_of(self).clear()
            arguments_of(self).update(
                layout=layout, graph=graph, name=name, keys_by_name=keys_by_name
            )
        super().__init__(name)
        self.layout, self.graph = layout, graph
        self.keys_by_name = validate.flag(keys_by_name, "keys_by_name")
        structure.adopt(self, reached_by(graph.steps))

    @classmethod
    def _is_described_by_graph(cls) -> bool:
        """A subclass with its own `__init__` is described by that one's arguments instead."""
        return cls.__init__ is Model.__init__

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        if not cls._is_described_by_graph():
            return super()._from_arguments(arguments)
        model = cls.__new__(cls)
        model._adopt(**arguments)
        if leaves(model.layout) != [Ref(i) for i in range(len(model.graph.inputs))]:
            raise ArgumentError("a Model's layout must list each of its graph's inputs in order")
        return model

    @functools.cached_property
    def _symbolic(self) -> tuple[Any, Any]:
        fed = self.graph.placeholders()
        return fill(self.layout, fed), calling.replay(self.graph, fed)

    @property
    def inputs(self) -> Any:
        """The graph's input tensors, in the structure that they were given in."""
        return self._symbolic[0]

    @property
    def outputs(self) -> Any:
        """The tensors that are computed from `inputs`, in the structure that they were given in."""
        return self._symbolic[1]

    def __call__(self, X: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return super().__call__(gathered(X, args, self.layout), training=training, **kwargs)

    def _takes_many(self) -> bool:
        return not isinstance(self.layout, Ref)

    def _apply(self, X: Any) -> Any:
        given, specs = leaves(X), self.graph.inputs
        names = [list(x) if isinstance(x, dict) else None for x in (X, self.layout)]
        if len(given) != len(specs) or (names[0] is not None and names[0] != names[1]):
            raise ArgumentError.of_op(
                f"takes {names[1] or len(specs)} inputs, got {names[0] or len(given)}"
            )
        for position, (x, spec) in enumerate(zip(given, specs, strict=True)):
            if not compatible(x.shape, spec.shape):
                raise ShapeError.of_op(
                    f"expects input {position} of shape {spec.shape}, got {x.shape}"
                )
            if x.dtype.kind == "f" and spec.dtype.kind != "f":
                raise DTypeError.of_op(f"expects input {position} of {spec.dtype}, got {x.dtype}")
        inputs = [K.cast(x, spec.dtype) for x, spec in zip(given, specs, strict=True)]
        return calling.replay(self.graph, inputs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_symbolic", None)  # a deep graph would exhaust pickle's recursion
        return state

    def __repr__(self) -> str:
        return f"Model({self.input_shape} -> {self.output_shape}, {len(self.children)} ops)"


def use_saved_parts(model: Model, saved: Parts) -> None:
    """Make the graph use a file's ops and variables for those that `__init__` just made."""
    own = Parts.of(model)
    swaps: dict[int, Any] = {id(x): saved.slots.get(path, x) for path, x in own.slots.items()}
    swaps |= zip(map(id, own.called), saved.called, strict=False)
    swaps |= zip(map(id, own.attached), saved.attached, strict=False)
    model.graph.steps = [
        replace(s, op=swaps.get(id(s.op), s.op)) if isinstance(s, Call) else swaps.get(id(s), s)
        for s in model.graph.steps
    ]
    vars(model).pop("_symbolic", None)
