"""Calling an op on tensors: building it, resolving the mode, and saying where an error arose."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nnops import backend as K
from nnops.backend.random import default_stream, stream_start
from nnops.errors import ArgumentError, DTypeError, NNOpsError, ShapeError
from nnops.graph import Tensor, Variable, apply, make_placeholder
from nnops.graph.mode import pin, pinned_mode, watch_questions
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.graph.variable import next_serial
from nnops.ops import structure
from nnops.ops.record import is_built_in
from nnops.ops.trace import Call, Origin, Trace, steps_between
from nnops.roles import RandomState

if TYPE_CHECKING:
    from nnops.ops.base import NNOps

Penalties = dict[int, tuple["NNOps", Tensor]]  # by the id of the op whose output is penalised

BATCH_KEYWORDS = ("h0", "c0", "lengths")
# Under other names, a list of numbers is a setting.
DATA_KEYWORDS = (*BATCH_KEYWORDS, "inner_lengths")

_SIGNATURES_KEPT = 32
# Inputs that shape a graph by more than their own shape and dtype.
_SEEN_THROUGH = ("constant", "variable", "size")

building = threading.RLock()


class ModesDiffer(ShapeError):
    """One graph cannot serve both modes."""


@dataclass
class Frame:
    """The op being applied, inside its callers."""

    op: "NNOps"
    parent: "Frame | None"
    penalties: Penalties = field(default_factory=dict)

    def place(self) -> str:
        if self.parent is None:
            return self.op._place()
        labels, frame = [], self
        while frame.parent is not None:
            labels.append(structure.label(frame.parent.op, frame.op))
            frame = frame.parent
        return f"{'/'.join([frame.op.name, *reversed(labels)])} ({self.op._type_name})"


@dataclass(frozen=True, eq=False)
class PastCall:
    """The graph that a user's code gave, for a save to check that it still gives it."""

    arguments: list[Any]
    training: bool | None
    trace: Trace
    revision: int


_frame: ContextVar[Frame | None] = ContextVar("frame", default=None)
_rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)


def inside_op() -> bool:
    return _frame.get() is not None


@contextmanager
def rehearsal() -> Iterator[None]:
    """Calls made inside are not remembered as ways in which an op is used."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


@contextmanager
def entered(op: "NNOps") -> Iterator[Frame]:
    frame = Frame(op, _frame.get())
    token = _frame.set(frame)
    try:
        with building, default_stream(functools.partial(own_stream, op)):
            yield frame
    except Exception as error:
        _add_place(error, frame)
        raise
    finally:
        _frame.reset(token)


def _add_place(error: Exception, frame: Frame) -> None:
    if hasattr(error, "nnops_place"):
        return
    place = error.nnops_place = frame.place()  # type: ignore[attr-defined]
    if isinstance(error, NNOpsError):
        continues = str(error).startswith(
            ("expects ", "needs ", "has ", "takes ", "was ", "makes ")
        )
        error.args = (f"{place}{' ' if continues else ': '}{error}",)
    else:
        error.add_note(f"in {place}")


def own_stream(op: "NNOps", seed: int | None = None) -> Variable:
    """The variable behind `op`'s random draws, made at first use."""
    if "random_state" not in op._record.params:
        op.config.create_params(
            lambda _: stream_start(seed), (2,), "random_state", roles=RandomState, dtype="int64"
        )
    return op._record.params["random_state"]  # type: ignore[return-value]


def stand_ins(value: Any) -> Any:
    """`value` with a placeholder for each tensor, so that keeping it keeps no graph alive."""
    return map_tensors(lambda tensor: make_placeholder(tensor.spec), value)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after the input."""
    try:
        return list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return []


def gathered(X: Any, others: tuple[Any, ...], layout: Any) -> Any:
    """Inputs that come one after another, or as a dict in any order, arranged as in `layout`."""
    is_listed = isinstance(layout, list | tuple)
    if others or (is_listed and len(layout) == 1 and not isinstance(X, list | tuple)):
        return [X, *others]
    if isinstance(X, dict) and isinstance(layout, dict) and X.keys() == layout.keys():
        return {key: X[key] for key in layout}
    return X


def keywords_of(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """The names that `function` takes after its input, and whether it takes any other too."""
    parameters = parameters_of(function)
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def call(op: "NNOps", args: Any, kwargs: dict[str, Any], training: bool | None) -> Any:
    """Apply `op`, and mark its results so that a trace can find this call again."""
    outer = _frame.get()
    outputs, penalties = evaluate(op, args, kwargs, training)
    if outer is None:
        for owner, term in penalties.values():
            owner._record.activity = term
    else:
        for owner, term in penalties.values():
            _add_penalty(outer.penalties, owner, term)
    made = Call(op, [list(args), kwargs], training, [x.spec for x in tensors_in(outputs)])
    positions = iter(range(len(made.results)))

    def marked(tensor: Tensor) -> Tensor:
        result = K.identity(tensor, tensor.name if tensor.inputs else None)
        result.origin = Origin(made, next(positions))
        return result

    return map_tensors(marked, outputs)


def evaluate(
    op: "NNOps", args: Any, kwargs: dict[str, Any], training: bool | None
) -> tuple[Any, Penalties]:
    """`op`'s outputs, and the activity penalties of it and of the ops that it called."""
    record = op._record
    with entered(op) as frame, pin(training):
        if unknown := [keyword for keyword in kwargs if not op._accepts(keyword)]:
            raise ArgumentError(f"takes no keyword {unknown[0]!r}")
        if not op._takes_many() and not isinstance(args[0], Tensor):
            raise DTypeError(
                f"expects one tensor, got a {type(args[0]).__name__} of {len(args[0])}"
            )
        if record.input is None:
            build(op, stand_ins(args[0]))
        try:
            outputs = _in_both_modes(frame, args, kwargs)
        except Exception:
            if record.output is None and not record.params and is_built_in(op):
                record.input = None  # Nothing was made for this input, so the next one counts.
            raise
        if record.output is None:
            record.output = stand_ins(outputs)
        if op._runs_user_code() and not _rehearsing.get():
            remember(op, stand_ins([list(args), kwargs]))
            _keep_graph(op, [list(args), kwargs], outputs)
        if op.activity_regularizer is not None:
            first = tensors_in(outputs)[0]
            rows = K.maximum(op._batch_size(first), 1)
            _add_penalty(frame.penalties, op, op.activity_regularizer(first) / rows)
    return outputs, frame.penalties


def build(op: "NNOps", first_input: Any) -> None:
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
        op._weight_penalties()  # shows a regularizer that is a user's function what it will get


def _add_penalty(penalties: Penalties, op: "NNOps", term: Tensor) -> None:
    penalties[id(op)] = (op, penalties[id(op)][1] + term if id(op) in penalties else term)


def remember(op: "NNOps", arguments: list[Any]) -> None:
    signatures = op._record.signatures
    signatures[repr(arguments)] = arguments
    if len(signatures) > _SIGNATURES_KEPT:
        del signatures[list(signatures)[1]]  # the oldest but the one that built it


def _keep_graph(op: "NNOps", arguments: list[Any], outputs: Any) -> None:
    """Keep the first graph for each kind of call since `op` was last edited."""
    inputs = tensors_in(arguments)
    if len(set(inputs)) < len(inputs) or any(x.primitive in _SEEN_THROUGH for x in inputs):
        return  # Placeholders would not give this graph again.
    record, revision = op._record, structure.revision(op)
    kept = {key: past for key, past in record.past_calls.items() if past.revision == revision}
    signature = stand_ins(arguments)
    key = repr((signature, pinned_mode()))
    if key not in kept and len(kept) < _SIGNATURES_KEPT:
        with suppress(ArgumentError):  # It uses an outside placeholder, which a save refuses.
            kept[key] = PastCall(signature, pinned_mode(), Trace.of(inputs, outputs), revision)
    record.past_calls = kept


def _in_both_modes(frame: Frame, args: Any, kwargs: dict[str, Any]) -> Any:
    """Code that branches on the mode in Python is run for each, so either can be compiled."""
    if pinned_mode() is not None:
        return run_code(frame.op, args, kwargs)
    if not frame.op._takes_mode():
        with watch_questions() as questions:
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
        raise ModesDiffer(
            f"needs one kind of result in both modes, got {forms[0]} in training and {forms[1]} "
            "otherwise; pin one with training="
        )
    frame.penalties = {}
    for key, (owner, _) in {**penalties[0], **penalties[1]}.items():
        trained, otherwise = (found[key][1] if key in found else 0.0 for found in penalties)
        frame.penalties[key] = (owner, K.in_training(trained, otherwise))
    deployed = iter(tensors_in(results[1]))
    return map_tensors(lambda tensor: apply("by_mode", tensor, next(deployed)), results[0])


def run_code(op: "NNOps", args: Any, kwargs: dict[str, Any]) -> Any:
    """`_apply` itself, given the pinned mode if it asks for it."""
    started = next_serial()
    mode = {"training": pinned_mode()} if op._takes_mode() else {}
    outputs = op._apply(*args, **{**kwargs, **mode})
    if not tensors_in(outputs):
        raise DTypeError(f"needs to return tensors, got {type(outputs).__name__}")
    if op._runs_user_code():
        adopt(op, steps_between(tensors_in([list(args), kwargs]), outputs), started)
    return outputs


def adopt(op: "NNOps", steps: list[Any], started: float = float("inf")) -> None:
    """Make the ops and variables that `op`'s code reached part of `op`."""
    record = op._record
    known = {id(item) for item in (op, *structure.children(op), *structure.own_variables(op))}
    reached = [step for step in steps if isinstance(step, Call | Variable)]
    strangers: list[Any] = [step.op if isinstance(step, Call) else step for step in reached]
    if all(id(stranger) in known for stranger in strangers):
        return
    known |= {id(item) for item in (*structure.walk(op), *structure.all_variables(op))}
    for stranger in strangers:
        if id(stranger) in known:
            continue
        known.add(id(stranger))
        is_variable = isinstance(stranger, Variable)
        if (stranger if is_variable else stranger._record).serial < started:
            (record.attached if is_variable else record.called).append(stranger)
        elif is_variable or stranger.variables:
            raise ArgumentError(
                f"makes {stranger!r} anew at each call, so its outputs would not repeat; "
                "make variables, and ops that hold them, in __init__ or _initialize"
            )
