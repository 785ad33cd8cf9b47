"""The op that runs any cell along the time axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops import backend as K
from nnops import validate
from nnops.backend.control import real_steps
from nnops.backend.rnn import reverse_real
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Spec, Tensor, apply, as_tensor
from nnops.graph.spec import compatible, floatx
from nnops.graph.traversal import leaves, map_tensors, tensors_in, topological_order
from nnops.module import NNOps, Regularizer, built_in, first_input, regularize, type_name
from nnops.module.parameters import create_state
from nnops.module.signature import Signature, signature_of
from nnops.module.state import own_stream
from nnops.ops.recurrent import Recurrent
from nnops.roles import CarriedState

StateSize = int | Sequence[int | Sequence[int]]

_MOST_STATES = 1024
_ENDS = "_nnops_state_ends"


class StateEnds(NamedTuple):
    """One state of one call, before the first step and after the last."""

    name: str
    first: Tensor
    last: Tensor


def _noted(result: Tensor, ends: list[StateEnds]) -> Tensor:
    vars(noted := K.identity(result))[_ENDS] = ends
    return noted


def cell_states(outputs: Sequence[Tensor]) -> list[StateEnds]:
    """The states of every call of an `RNN` that `outputs` depend on."""
    found = (ends for node in topological_order(outputs) for ends in vars(node).get(_ENDS, ()))
    return list({id(ends): ends for ends in found}.values())


@built_in()
class RNN(Recurrent):
    """Run a cell at each step of a sequence: `[B, T, ...] -> [B, T, *cell_output]`.

    Use it for equations that `CudnnRNN` lacks. It is called in the same way, as
    `rnn(X, h0=None, c0=None, lengths=None)`, with states `[1, B, H]`. For a cell with more than two
    states, pass the first ones as `states=[...]`. Any other keyword, such as a `memory` to attend
    to, goes to the cell at every step.

    Args:
        cell: An `LSTMCell`, `GRUCell` or `SimpleCell`, or any op that has a `state_size` and whose
            `_apply(X, state)` gives `(y, state)`.
        return_sequences: With `False`, `y` is the cell's output at each row's last real step.
        return_states: Return `(y, *states)`, with the final states.
        go_backwards: Reverse each row's real steps first. The outputs come in the order in which
            they were computed.
        stateful: Start each call from the final states of the call before.
        state_size: The width of the state, or a tuple with a width or a shape for each of several
            states. `None` takes the cell's.
        recurrent_dropout: The level of a dropout mask that is drawn once for each sequence, and
            passed to the cell as `recurrent_mask`. `None` takes the cell's level.
    """

    def __init__(
        self,
        cell: NNOps,
        return_sequences: bool = True,
        return_states: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        name: str | None = None,
        *,
        state_size: StateSize | None = None,
        recurrent_dropout: float | None = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, activity=activity_regularizer)
        if not isinstance(cell, NNOps):
            raise DTypeError(f"RNN needs an op as its cell, such as N.LSTMCell(64), got {cell!r}")
        self.cell = cell
        self._configure(return_sequences, return_states, go_backwards, stateful)
        # These two are kept here, since a cell that is loaded without its class lacks them.
        self.state_size = _checked_size(cell, state_size)
        takes_mask = "recurrent_mask" in cell._keywords().keywords
        if recurrent_dropout is None:
            recurrent_dropout = getattr(cell, "recurrent_dropout", 0.0) if takes_mask else 0.0
        self.recurrent_dropout = validate.dropout_level(recurrent_dropout)
        if self.recurrent_dropout and not takes_mask:
            raise ArgumentError("recurrent_dropout needs a cell whose _apply takes recurrent_mask")

    def _state_names(self) -> list[str]:
        return list(self._state_shapes())

    def _state_shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = self.state_size if isinstance(self.state_size, tuple) else [self.state_size]
        names = ["h", "c", *(f"s{i}" for i in range(2, len(sizes)))]
        return {k: n if isinstance(n, tuple) else (n,) for k, n in zip(names, sizes, strict=False)}

    def _state_dtype(self) -> np.dtype:
        return dtype if (dtype := first_input(self).dtype).kind == "f" else floatx()

    def _keywords(self) -> Signature:
        taken, state = self.cell._keywords(), signature_of(self.cell._call_target()).positional[:1]
        passed = set(taken.keywords) - {*state, "recurrent_mask"}
        return Signature(passed.union(super()._keywords().keywords), taken.any_keyword)

    def _initialize(self) -> None:
        for name, shape in self._state_shapes().items() if self.stateful else ():
            spec = Spec((1, None, *shape), self._state_dtype())
            create_state(self, f"carried_{name}", spec, CarriedState)
        if self.recurrent_dropout:
            own_stream(self)

    def _apply(
        self,
        X: Tensor,
        h0: Any = None,
        c0: Any = None,
        lengths: Any = None,
        *,
        step_mask: Tensor | None = None,
        states: Sequence[Any] | None = None,
        **keywords: Any,
    ) -> Any:
        if X.ndim < 2 + (X.dtype.kind == "f"):
            raise ShapeError.of_op(f"expects [batch, time, features], got shape {X.shape}")
        starts = self._first_states(X, h0, c0, states)
        first = [state[0] for state in starts]
        if self.recurrent_dropout:
            keywords["recurrent_mask"] = K.dropout(K.ones_like(first[0]), self.recurrent_dropout)
        real = real_steps(X, lengths, step_mask)
        if self.go_backwards:
            X = X[:, ::-1] if real is None else reverse_real(X, real)
        y, last = self._run(X, first, real, keywords)
        last = [state[None] for state in last]
        ends = list(map(StateEnds, self._state_shapes(), starts, last))
        results = map_tensors(lambda x: _noted(x, ends), (y, *last) if self.return_states else y)
        if not self.stateful:
            return results
        updates = list(zip(self._carried(), last, strict=True))
        return map_tensors(lambda result: K.with_updates(result, updates), results)

    def _run(
        self, X: Tensor, first: list[Tensor], real: Tensor | None, keywords: dict[str, Any]
    ) -> tuple[Any, list[Tensor]]:
        """The outputs, or those of the last real step, and the final states."""

        def step(states: list[Tensor], x: Tensor) -> tuple[list[Tensor], Any]:
            state = tuple(states) if isinstance(self.state_size, tuple) else states[0]
            return self._checked_step(self.cell(x, state, **keywords), states)

        if self.return_sequences:
            last, ys = K.scan(step, first, X, step_mask=real)
            return ys, last
        # The output is carried too. A step that never runs shows its shape.
        batch, _, *features = K.shape(X)
        tried, y = step(first, K.zeros((batch, *features), X.dtype))
        if isinstance(y, Tensor) and _source(y) is _source(tried[0]):
            last, _ = K.scan(lambda old, x: (step(old, x)[0], None), first, X, step_mask=real)
            return last[0], last
        zeros = map_tensors(lambda x: K.zeros((batch, *K.shape(x)[1:]), x.dtype), y)
        (last, y), _ = K.scan(
            lambda old, x: (step(old[0], x), None), (first, zeros), X, step_mask=real
        )
        return y, last

    def _checked_step(self, found: Any, old: list[Tensor]) -> tuple[list[Tensor], Any]:
        cell = type_name(self.cell)
        if not isinstance(found, tuple | list) or len(found) != 2 or not tensors_in(found[0]):
            raise DTypeError.of_op(f"needs {cell} to return (y, state), got {found!r}")
        new = leaves(found[1])
        fit = len(new) == len(old) and all(
            isinstance(a, Tensor) and a.dtype == b.dtype and compatible(a.shape, b.shape)
            for a, b in zip(new, old, strict=True)
        )
        if not fit:
            given, got = (map_tensors(lambda x: f"{x.dtype}{list(x.shape)}", s) for s in (old, new))
            is_recast = [x.shape for x in tensors_in(new)] == [x.shape for x in old]
            raise (DTypeError if is_recast else ShapeError).of_op(
                f"needs {cell} to keep the shape and dtype of its state, {', '.join(given)} by its "
                f"state_size, got {', '.join(map(str, got))}"
            )
        return new, found[0]

    def _first_states(self, X: Tensor, h0: Any, c0: Any, states: Any) -> list[Tensor]:
        shapes = self._state_shapes()
        if states is None and (c0 is None or len(shapes) > 1):
            states = [h0, c0, *[None] * len(shapes)][: len(shapes)]
        elif h0 is not None or c0 is not None:
            reason = "its cell has one state" if states is None else "it got states="
            raise ArgumentError.of_op(f"takes no {'h0' if c0 is None else 'c0'}, since {reason}")
        if not isinstance(states, list | tuple) or len(states) != len(shapes):
            raise ArgumentError.of_op(f"expects states= as a list of {len(shapes)}")
        first = [self._broadcast(*pair, X) for pair in zip(shapes, states, strict=True)]
        for i, kept in enumerate(self._carried() if self.stateful else ()):
            first[i] = apply("carry", kept, first[i], axis=1) if states[i] is None else first[i]
        return first

    def _broadcast(self, name: str, given: Any, X: Tensor) -> Tensor:
        state = as_tensor(0.0 if given is None else given, self._state_dtype())
        shape, rows = self._state_shapes()[name], X.shape[0]
        accepted = [(), *((*lead, *shape) for lead in [(1, rows), (rows,), (1, 1), (1,)])]
        if not any(compatible(state.shape, option) for option in accepted):
            raise ShapeError.of_op(
                f"expects {name}0 of shape {accepted[1]} (or a number, {accepted[2]}, or a batch "
                f"of 1), got {state.shape}"
            )
        return K.identity(K.broadcast_to(state, (1, K.shape(X)[0], *shape)))


def _checked_size(cell: NNOps, given: StateSize | None) -> Any:
    size = getattr(cell, "state_size", None) if given is None else given
    if size is None:
        raise ArgumentError(
            f"RNN needs {type_name(cell)} to have a state_size: the width of its state, or a tuple "
            "of widths. Set it in the cell's __init__"
        )

    def checked(entry: Any, depth: int) -> Any:
        if depth and isinstance(entry, list | tuple) and 0 < len(entry) <= _MOST_STATES:
            return tuple(checked(part, depth - 1) for part in entry)
        return validate.positive(entry, "state_size")

    return checked(size, 2)


def _source(x: Tensor) -> Tensor:
    while x.primitive == "identity":
        x = x.inputs[0]
    return x
