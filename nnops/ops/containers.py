"""Ops that run other ops."""

from collections.abc import Iterable, Iterator
from typing import Any

from nnops import validate
from nnops.errors import DTypeError
from nnops.graph import Tensor
from nnops.graph.traversal import map_tensors
from nnops.module import (
    NNOps,
    OpLike,
    OutputLayout,
    as_op,
    built_in,
    cautions,
    structure,
    type_name,
)
from nnops.module.signature import Signature

Branch = OpLike | list[Any] | tuple[Any, ...]  # a list stands for a `Sequence`


class Container(NNOps):
    """An op that passes each keyword on to the children that take it."""

    def _keywords(self) -> Signature:
        if not type(self)._apply.__module__.startswith("nnops.ops."):
            return super()._keywords()  # a subclass with an `_apply` of its own
        found = [child._keywords() for child in self.children]
        named = {keyword for taken in found for keyword in taken.keywords}
        named -= {"training", "step_mask"}  # These reach the children by themselves.
        named |= {"step_mask"}.intersection(super()._keywords().keywords)
        return Signature(named, any(taken.any_keyword for taken in found))

    def _takes_many(self) -> bool:
        return True

    def _step_axes(self) -> tuple[int, int]:
        first = [] if hasattr(self, "time_major") else self.children[:1]
        return first[0]._step_axes() if first else super()._step_axes()

    @staticmethod
    def _taken_by(op: NNOps, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in kwargs.items() if op._keywords().accepts(key)}

    def _run(
        self, op: NNOps, X: Any, kwargs: dict[str, Any], step_mask: Tensor | None = None
    ) -> Any:
        taken = self._taken_by(op, kwargs)
        y = op(X, **taken) if step_mask is None else op(X, **taken, step_mask=step_mask)
        if kwargs.get("lengths") is not None and "lengths" not in taken:
            cautions.check_lengths_passed_over(op, X, y, kwargs["lengths"])
        return y


def as_ops(ops: Iterable[OpLike] | OpLike) -> tuple[NNOps, ...]:
    if isinstance(ops, str) or not (isinstance(ops, Iterable) or callable(ops)):
        raise DTypeError(f"expected a list of ops and functions, got {ops!r}")
    return tuple(map(as_op, [ops] if callable(ops) else ops))


def as_one_op(value: Branch) -> NNOps:
    """An op or a function as an op, and a list of them as a `Sequence`."""
    return Sequence(value) if isinstance(value, list | tuple) else as_op(value)


@built_in()
class Sequence(Container):
    """Run ops one after another.

    It can be iterated over, and has a length. An index or an op's name gives that op, and a slice
    gives a `Sequence` that shares those ops.

    Args:
        ops: Ops, functions of a tensor, or activations' names.
        debug: Print each op's input and output shapes while the graph is built.
    """

    def __init__(self, ops: Iterable[OpLike], debug: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.ops = as_ops(ops)
        self.debug = validate.flag(debug, "debug")

    def _apply(self, X: Any, **kwargs: Any) -> Any:
        for op in self.ops:
            before, X = X, self._run(op, X, kwargs)
            if self.debug:
                given, made = map_tensors(lambda tensor: tuple(tensor.shape), [before, X])
                print(
                    f"{self.name}/{structure.label(self, op)} ({type_name(op)}): {given} -> {made}"
                )
        return X

    def _takes_many(self) -> bool:
        return not self.ops or self.ops[0]._takes_many()

    def _output_layout(self) -> OutputLayout:
        return OutputLayout(states=self.ops[-1]._output_layout().states if self.ops else 0)

    def _transpose(self) -> "Sequence":
        return Sequence([op.T for op in reversed(self.ops)], self.debug)

    def __len__(self) -> int:
        return len(self.ops)

    def __iter__(self) -> Iterator[NNOps]:
        return iter(self.ops)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return Sequence(self.ops[index], self.debug, self.name)
        if not isinstance(index, str):
            return self.ops[index]
        named = [op for op in self.ops if op.name == index]
        if len(named) != 1:
            raise KeyError(f"{self.name} has {len(named)} ops named {index!r}")
        return named[0]
