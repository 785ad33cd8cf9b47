"""Feeding a model a sequence in chunks."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Spec, Tensor, apply, make_placeholder, rewrite, topological_order
from nnops.graph.mode import changed
from nnops.graph.passes.streaming import NotCausal, State, Step, as_step
from nnops.graph.passes.streaming.flows import joined, resized, steps_of
from nnops.graph.sizes import Size
from nnops.graph.spec import BOOL, compatible
from nnops.graph.traversal import map_tensors, tensors_in, with_tensors
from nnops.module import NNOps, built_in, first_input, place, structure, type_name
from nnops.module.calling import mark_built
from nnops.module.parameters import create_state
from nnops.ops.containers import Branch, as_one_op
from nnops.ops.masking import Masking
from nnops.roles import CarriedState, SharedState


@built_in()
class Stream(NNOps):
    """Feed a model a sequence in chunks of any size, using the model's own weights.

    `stream(chunk)` gives the output steps that the chunk completes, which after a stride or a
    `"valid"` window may be none. Joined, they are the model's output for the whole sequence. A
    result with no time axis, such as an RNN's final state, is that of the sequence so far.

    The stream carries its state from call to call, and a file keeps it. Call `reset_states()`
    before the next sequence, or use `step` to hold the state yourself.

    Args:
        op: The model, which always runs in inference mode. One that looks ahead in time is refused
            at the first call.
        axis: The time axis of the chunks. The default suits `[B, T, ...]`.
    """

    def __init__(self, op: Branch, axis: int = 1, name: str | None = None) -> None:
        super().__init__(name)
        self.op = as_one_op(op)
        if not validate.is_integer(axis) or axis < 0:
            raise ArgumentError(f"axis must be the number of the time axis, got {axis!r}")
        self.axis = int(axis)

    def step(self, chunk: Any, state: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """Give `(y, state)` for one chunk, without changing the stream.

        So one stream can serve any number of sequences.

        Args:
            chunk: The next steps of the sequence, `[B, T, ...]` by default.
            state: The dict of arrays that the previous step returned. `None` starts a sequence.
        """
        if not isinstance(state, Mapping | None):
            raise DTypeError(f"expected the state that step gave, got {type(state).__name__}")
        return self(chunk, state=dict(state or {}))

    def _keeps_float64(self) -> bool:
        return True  # A running total has more digits than the chunks.

    def _takes_many(self) -> bool:
        return self.op._takes_many()

    def _initialize(self) -> None:
        step, outputs = self._as_step()
        mark_built(self, with_tensors(first_input(self), step.chunks), outputs)
        create_state(self, "started", Spec((None,), BOOL), CarriedState)
        for name, state in _named(step.states).items():
            shape = [None if i == state.axis else n for i, n in enumerate(state.old.shape)]
            spec = Spec(shape, state.old.dtype)
            create_state(self, name, spec, CarriedState if state.is_per_row else SharedState)

    def _apply(self, X: Any, state: Any = None, step_mask: Any = None) -> Any:
        if step_mask is not None:
            raise ArgumentError.of_op("takes no mask; put N.Masking inside the op that it streams")
        step, layout = self._as_step()
        new = self._fed(step, X)
        states = _named(step.states)
        if state is None:
            rows = K.shape(tensors_in(X)[0])[int(self.axis == 0)]
            started = apply("carry", self.started, K.zeros(rows, BOOL), axis=0)
        else:
            self._check_state(state, states)
        for name, s in states.items():  # A first value may take its sizes from earlier states.
            new = _extended(new, [s.first])
            if state is None:
                new[s.old] = self._resumed(self.config[name], s, new[s.first], started)
            else:
                new[s.old] = K.cast(state.get(name, new[s.first]), s.old.dtype)
        new = _extended(new, [*step.outputs, *(s.new for s in step.states)])
        y = with_tensors(layout, [new[tensor] for tensor in step.outputs])
        ends = {name: new[s.new] for name, s in states.items()}
        if state is not None:
            return y, ends
        updates = [(self.started, started | True), *((self.config[k], ends[k]) for k in ends)]
        return map_tensors(lambda tensor: K.with_updates(tensor, updates), y)

    def _as_step(self) -> tuple[Step, Any]:
        """The step, and the outputs for a whole sequence, whose nesting it shares."""
        sizes = {self.axis: Size.unknown(), int(self.axis == 0): Size.unknown()}

        def whole(x: Tensor) -> Tensor:
            if x.ndim <= max(sizes):
                raise ShapeError.of_op(
                    f"expects chunks with a batch axis and time on axis {self.axis}, got {x.shape}"
                )
            return make_placeholder(Spec([sizes.get(*n) for n in enumerate(x.shape)], x.dtype))

        inputs = map_tensors(whole, first_input(self))
        with changed(is_streamed=True):
            outputs = self.op(inputs, training=False)
        try:
            return as_step(tensors_in(inputs), tensors_in(outputs), self.axis), outputs
        except NotCausal as error:
            culprit = _culprit(tensors_in(inputs), tensors_in(outputs), self.axis)
            raise ArgumentError.of_op(f"cannot stream {culprit}: it {error}") from None

    def _fed(self, step: Step, X: Any) -> dict[Tensor, Tensor]:
        chunks = tensors_in(X)
        wanted, found = ([x.shape for x in side] for side in (step.chunks, chunks))
        if len(wanted) != len(found) or not all(map(compatible, wanted, found)):
            expected, got = (" and ".join(map(str, side)) for side in (wanted, found))
            raise ShapeError.of_op(f"expects chunks of shape {expected}, got {got}")
        return {x: K.cast(chunk, x.dtype) for x, chunk in zip(step.chunks, chunks, strict=True)}

    def _check_state(self, given: Any, states: dict[str, State]) -> None:
        if not isinstance(given, dict) or (given and given.keys() != states.keys()):
            found = list(given) if isinstance(given, dict) else type(given).__name__
            raise ArgumentError.of_op(f"expects a state with the keys {list(states)}, got {found}")
        for name, value in given.items():
            old = states[name].old
            if not isinstance(value, Tensor) or not compatible(value.shape, old.shape):
                raise ShapeError.of_op(f"expects {name} of shape {old.shape}, got {value!r}")

    def _resumed(self, kept: Tensor, state: State, first: Tensor, started: Tensor) -> Tensor:
        """What the last chunk left, or `first` where none has come yet."""
        axis = state.axis
        if state.is_per_row:
            rows = started[(slice(None), *[None] * (first.ndim - 1 - axis))]
            return K.where(rows, apply("carry", kept, first, axis=axis), first)
        # Before the first chunk `kept` is empty, and after it none of `first` is taken.
        # Reading `started` first lets it be the one to report a change of the batch size.
        is_new = 1 - K.minimum(K.shape(self.started)[0] + 0 * K.shape(started)[0], 1)
        unused = steps_of(first, axis, 0, K.shape(first)[axis] * is_new)
        shape = resized(first, axis, K.shape(kept)[axis])
        held = apply("carry", K.reshape(kept, shape), K.zeros(shape, first.dtype), axis=axis)
        both = joined([unused, held], axis)
        return both if state.old.shape[axis] is None else K.reshape(both, K.shape(first))


def _extended(new: dict[Tensor, Tensor], wanted: list[Tensor]) -> dict[Tensor, Tensor]:
    return rewrite(topological_order(wanted, new), given=new)


def _named(states: list[State]) -> dict[str, State]:
    """Files and exported models hold these names, so the order of the states must not change."""
    seen: Counter[str] = Counter()
    named = {}
    for state in states:
        named[f"{state.kind}_{seen[state.kind]}"] = state
        seen[state.kind] += 1
    return named


def _culprit(inputs: list[Tensor], outputs: list[Tensor], axis: int) -> str:
    """The path to the first op call whose result cannot be streamed."""

    def is_refused(y: Tensor) -> bool:
        try:
            as_step(inputs, [y], axis)
        except (NotCausal, ArgumentError) as error:  # The latter: `y` lies in the body of a loop.
            return isinstance(error, NotCausal)
        return False

    marked = [y for y in topological_order(outputs) if y.origin is not None]
    node = next(filter(is_refused, marked), marked[-1])

    def holds(result: Tensor) -> bool:
        given = result.origin.inputs if result.origin else []
        return node in set(topological_order([result])).difference(topological_order(given))

    calls = dict.fromkeys(x.origin.call for x in reversed(marked) if x.origin and holds(x))
    ops = [call.op for call in calls]
    if len(ops) > 1 and isinstance(ops[-1], Masking):  # It hands on the mask that its caller made.
        ops.pop()
    below = [f"{structure.label(a, b)} ({type_name(b)})" for a, b in itertools.pairwise(ops)]
    return "/".join([place(ops[0]), *below])
