"""Calling an op on tensors: building it, resolving the mode, and saying where an error arose."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, NNOpsError, ShapeError
from nnops.graph import Tensor, Variable, apply, make_placeholder
from nnops.graph.mode import changed, context, pin, pinned_mode
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.graph.variable import next_serial
from nnops.module import cautions, masks, structure
from nnops.module.functions import function_name
from nnops.module.mask_tracking import masks_of
from nnops.module.op import Op, place, type_name
from nnops.module.penalties import weight_penalties
from nnops.module.registry import is_built_in
from nnops.module.signature import Arguments, Signature, signature_of
from nnops.module.state import own_stream
from nnops.module.trace import Call, Origin, Trace, reached_by, steps_between

Penalties = dict[int, tuple[Op, Tensor]]  # by the id of the op whose output is penalised
Graph = tuple[list[Tensor], Any]  # inputs, and the outputs made from them

_SIGNATURES_KEPT = 32
# Inputs that shape a graph by more than their own shape and dtype.
_SEEN_THROUGH = ("constant", "variable", "size")

building = threading.RLock()


class ModesDiffer(ShapeError):
    """One graph cannot serve both modes."""


@dataclass
class Frame:
    """The op being applied, inside its callers."""

    op: Op
    parent: "Frame | None"
    penalties: Penalties = field(default_factory=dict)

    def stream(self, seed: int | None) -> Variable:
        return own_stream(self.op, seed)

    def place(self) -> str:
        if self.parent is None:
            return place(self.op)
        labels, frame = [], self
        while frame.parent is not None:
            labels.append(structure.label(frame.parent.op, frame.op))
            frame = frame.parent
        return f"{'/'.join([frame.op.name, *reversed(labels)])} ({type_name(self.op)})"


class PastCall(NamedTuple):
    """The graph that a user's code gave, for a save to check that it still gives it."""

    arguments: Arguments
    training: bool | None
    trace: Trace
    revision: int


def _frame() -> Frame | None:
    return cast(Frame | None, context().caller)


def inside_op() -> bool:
    return context().caller is not None


def trial() -> AbstractContextManager[None]:
    """Calls made inside are not remembered as ways in which an op is used."""
    return changed(is_trial=True)


@contextmanager
def entered(op: Op, training: bool | None = None) -> Iterator[Frame]:
    frame = Frame(op, _frame())
    try:
        with building, pin(training, caller=frame):
            yield frame
    except Exception as error:
        _add_place(error, frame)
        raise


def _add_place(error: Exception, frame: Frame) -> None:
    if hasattr(error, "nnops_place"):
        return
    where = error.nnops_place = frame.place()  # type: ignore[attr-defined]
    if isinstance(error, NNOpsError):
        error.args = (f"{where}{' ' if error.lacks_subject else ': '}{error}",)
    else:
        error.add_note(f"in {where}")


def stand_ins(value: Any) -> Any:
    """`value` with a placeholder for each tensor, so that keeping it keeps no graph alive."""
    return map_tensors(lambda tensor: make_placeholder(tensor.spec), value)


def runs_user_code(op: Op) -> bool:
    target = op._call_target()
    if getattr(target, "__self__", None) is op:
        return not is_built_in(op)
    return not (isinstance(target, Signature) or function_name(target))


def _takes_mode(op: Op) -> bool:
    return "training" in signature_of(op._call_target()).keywords


def replay(trace: Trace, inputs: Sequence[Tensor]) -> Any:
    """`trace`'s outputs for new inputs, with its ops called again."""

    def call_again(step: Call, arguments: Arguments) -> list[Tensor]:
        results = tensors_in(call(step.op, arguments[0], arguments[1], step.training))
        if len(results) != len(step.results):
            raise ShapeError.of_op(
                f"expects {len(step.results)} results from {step.op.name}, got {len(results)}"
            )
        return results

    return trace.run(inputs, call_again)


def try_out(op: Op, arguments: Arguments, training: bool | None) -> Graph:
    """The graph that `op` gives for a trial call."""
    with trial():
        return tensors_in(arguments), evaluate(op, arguments[0], arguments[1], training)[0]


def call(op: Op, args: Sequence[Any], kwargs: dict[str, Any], training: bool | None) -> Any:
    """Apply `op`, and mark its results so that a trace can find this call again."""
    outer = _frame()
    outputs, penalties = evaluate(op, args, kwargs, training)
    for owner, term in penalties.values():
        if outer is None:
            owner._record.activity = term
        else:
            _add_penalty(outer.penalties, owner, term)
    made = Call(op, [list(args), kwargs], training, [x.spec for x in tensors_in(outputs)])
    positions = iter(range(len(made.results)))

    def marked(tensor: Tensor) -> Tensor:
        result = K.identity(tensor, tensor.name if tensor.inputs else None)
        result.origin = Origin(made, next(positions))
        return result

    return map_tensors(marked, outputs)


def evaluate(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], training: bool | None
) -> tuple[Any, Penalties]:
    """`op`'s outputs, and the activity penalties of it and of the ops that it called."""
    record = op._record
    with entered(op, training) as frame:
        if unknown := [k for k in kwargs if k != "step_mask" and not op._keywords().accepts(k)]:
            raise ArgumentError.of_op(f"takes no keyword {unknown[0]!r}")
        if not isinstance(args[0], Tensor) and not op._takes_many():
            raise DTypeError.of_op(
                f"expects one tensor, got a {type(args[0]).__name__} of {len(args[0])}"
            )
        args, kwargs = masks.prepared(op, args, kwargs, frame.parent)
        if record.input is None:
            build(op, stand_ins(args[0]))
        try:
            outputs = _in_both_modes(frame, args, kwargs)
        except Exception:
            if record.output is None and not record.params and is_built_in(op):
                record.input = None  # Nothing was made for this input, so the next one counts.
            raise
        outputs = masks.handed_on(op, args[0], outputs, frame)
        cautions.check_state_after_window(op, args[0])
        if record.output is None:
            record.output = stand_ins(outputs)
        if runs_user_code(op) and not context().is_trial:
            remember(op, stand_ins([list(args), kwargs]))
            _keep_graph(op, [list(args), kwargs], outputs)
        if op.activity_regularizer is not None:
            first = tensors_in(outputs)[0]
            rows = K.maximum(K.shape(first)[op._output_layout().batch_axis] if first.ndim else 1, 1)
            _add_penalty(frame.penalties, op, op.activity_regularizer(first) / rows)
    return outputs, frame.penalties


def build(op: Op, first_input: Any) -> None:
    """Run `_initialize`. If it fails, the op stays unbuilt."""
    record = op._record
    params, record.input, started = dict(record.params), first_input, next_serial()
    try:
        op._initialize()
    except BaseException:
        record.params, record.input = params, None
        raise
    if record.saved_params is None:
        for child in () if record.trainable else structure.children(op):
            if child._record.serial > started:
                child.trainable = False
        weight_penalties(op)  # shows a regularizer that is a user's function what it will get


def mark_built(op: Op, inputs: Any, outputs: Any) -> None:
    """For an op that is made from a graph, and so never has a first call."""
    op._record.input, op._record.output = stand_ins([inputs, outputs])


def _add_penalty(penalties: Penalties, op: Op, term: Tensor) -> None:
    penalties[id(op)] = (op, penalties[id(op)][1] + term if id(op) in penalties else term)


def remember(op: Op, arguments: Arguments) -> None:
    signatures = op._record.signatures
    signatures[repr(arguments)] = arguments
    if len(signatures) > _SIGNATURES_KEPT:
        del signatures[list(signatures)[1]]  # the oldest but the one that built it


def _keep_graph(op: Op, arguments: Arguments, outputs: Any) -> None:
    """Keep the first graph for each kind of call since `op` was last edited."""
    inputs = tensors_in(arguments)
    if len(set(inputs)) < len(inputs) or any(x.primitive in _SEEN_THROUGH for x in inputs):
        return  # Placeholders would not give this graph again.
    if any(map(masks_of, inputs)):
        return  # Nor do they have masks.
    record, revision = op._record, structure.revision(op)
    kept = {key: past for key, past in record.past_calls.items() if past.revision == revision}
    signature = stand_ins(arguments)
    key = repr((signature, pinned_mode()))
    if key not in kept and len(kept) < _SIGNATURES_KEPT:
        with suppress(ArgumentError):  # It uses an outside placeholder, which a save refuses.
            kept[key] = PastCall(signature, pinned_mode(), Trace.of(inputs, outputs), revision)
    record.past_calls = kept


def _in_both_modes(frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Code that branches on the mode in Python is run for each, so either can be compiled."""
    if pinned_mode() is not None:
        return run_code(frame.op, args, kwargs)
    if not _takes_mode(frame.op):
        questions: list[bool] = []
        with changed(questions=questions):
            outputs = run_code(frame.op, args, kwargs)
        if not questions:
            return outputs

    results, penalties = [], []
    for mode in (True, False):
        frame.penalties = {}
        with pin(mode):
            results.append(run_code(frame.op, args, kwargs))
        penalties.append(frame.penalties)
    forms = [map_tensors(lambda x: f"{x.dtype} of rank {x.ndim}", result) for result in results]
    if forms[0] != forms[1]:
        raise ModesDiffer.of_op(
            f"needs one kind of result in both modes, got {forms[0]} in training and {forms[1]} "
            "otherwise; pin one with training="
        )
    frame.penalties = {}
    for key, (owner, _) in {**penalties[0], **penalties[1]}.items():
        trained, otherwise = (found[key][1] if key in found else 0.0 for found in penalties)
        frame.penalties[key] = (owner, K.in_training(trained, otherwise))
    deployed = iter(tensors_in(results[1]))
    return map_tensors(lambda tensor: apply("by_mode", tensor, next(deployed)), results[0])


def run_code(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`_apply` itself, given the pinned mode if it asks for it."""
    started = next_serial()
    mode = {"training": pinned_mode()} if _takes_mode(op) else {}
    is_live = not isinstance(op._call_target(), Signature)
    no_mask = {"step_mask": None} if is_live and masks.takes_mask(op) else {}
    outputs = op._apply(*args, **{**no_mask, **kwargs, **mode})
    if not tensors_in(outputs):
        raise DTypeError.of_op(f"needs to return tensors, got {type(outputs).__name__}")
    if runs_user_code(op):
        steps = steps_between(tensors_in([list(args), kwargs]), outputs)
        structure.adopt(op, reached_by(steps), started)
    return outputs
