"""Turning a user's code into traces, which load and train where the code does not exist."""

import itertools
import warnings
from contextlib import suppress

from nnops.errors import UnsavableError
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.module import calling, generalizing, masks, structure
from nnops.module.op import Op, place
from nnops.module.signature import Arguments, ordered, signature_of
from nnops.module.trace import Ref, Trace
from nnops.module.variants import TracedFunction, Variant

# Which axes to leave unknown, most general first: all, all but the features, batch and time, batch
# alone, time alone.
_FREE_AXES: tuple[generalizing.FreeAxes, ...] = (
    lambda x: range(x.ndim),
    lambda x: range(max(x.ndim - 1, 1)),
    lambda x: (0, 1) if x.ndim > 2 else (0,),
    lambda x: (0,),
    lambda x: (1,) if x.ndim > 2 else (),
)


def trace_code(op: Op) -> TracedFunction:
    """Trace `op`'s code for each way in which it has been called."""
    if isinstance(target := op._call_target(), TracedFunction):
        return target
    if not op._record.signatures:
        raise UnsavableError("it has never been called, so it cannot be traced; call it once first")
    revision = structure.revision(op)
    past_calls = [past for past in op._record.past_calls.values() if past.revision == revision]
    variants: list[Variant] = []

    def cover(call: Arguments) -> None:
        if all(v.inputs_from(v.arguments, call, exact=True) is None for v in variants):
            variants.append(_most_general(op, call))

    calls = list(op._record.signatures.values())
    for call in calls:
        cover(ordered(call))
    for call in masks.counterparts(op, calls):
        with suppress(UnsavableError), calling.trial():  # The code may insist on a mask.
            cover(ordered(call))
    if not all(_repeats(op, past) for past in past_calls):
        op._record.revision += 1  # Calls on arrays compile again, and so agree with the trace.
        warnings.warn(
            f"{place(op)} reads a Python value that has changed since it was called. What is "
            "saved, and the op from now on, use the new value, so earlier outputs and functions "
            "differ; keep the value in a variable or an attribute of the op",
            RuntimeWarning,
            stacklevel=2,
        )
    taken, own = op._keywords(), signature_of(target)
    keywords = sorted(set(taken.keywords) - {"training"})
    return TracedFunction(keywords, taken.any_keyword, own.positional, own.defaults, variants)


def first_call(op: Op) -> Arguments:
    """The call that built `op`, on new placeholders. Only a user's op has more than its input."""
    record, code = op._record, op._call_target()
    args, kwargs = next(iter(record.signatures.values()), ([record.input], {}))
    if record.type_name is not None and isinstance(code, TracedFunction) and code.variants:
        args, kwargs = code.variants[0].signature()
        args = [record.input, *args[1:]]  # Its traces are general, so start from real sizes.
    return calling.stand_ins([list(args), dict(kwargs)])


def traces_as(op: Op, variant: Variant) -> bool:
    """Whether `op`'s code gives `variant`'s traces for that very call."""
    with calling.trial():
        again = _trace_modes(op, variant.signature())
    return again.training.same_as(variant.training) and again.deploying.same_as(variant.deploying)


def _repeats(op: Op, past: calling.PastCall) -> bool:
    if past.trace.is_opaque:
        return True
    inputs, outputs = calling.try_out(op, calling.stand_ins(past.arguments), past.training)
    return past.trace.same_as(Trace.of(inputs, outputs))


def _trace_modes(op: Op, arguments: Arguments) -> Variant:
    traces = []
    for mode in (True, False):
        args, kwargs = fresh = calling.stand_ins(arguments)
        with calling.entered(op, mode):
            traces.append(Trace.of(tensors_in(fresh), calling.run_code(op, args, kwargs)))
    numbers = itertools.count()
    form = map_tensors(lambda _: Ref(next(numbers)), arguments)
    return Variant(form, traces[0], traces[0 if traces[0].same_as(traces[1]) else 1])


def _most_general(op: Op, arguments: Arguments) -> Variant:
    try:
        pinned = _trace_modes(op, arguments)
    except Exception as error:
        raise UnsavableError(f"tracing it failed: {error}") from error
    if not (pinned.training.is_opaque or pinned.deploying.is_opaque or traces_as(op, pinned)):
        raise UnsavableError(
            "its code gives another graph each time; draw with K.random_*, and keep state in "
            "variables"
        )

    def attempt(looser: Arguments) -> Variant | None:
        general = _trace_modes(op, looser)
        return general if all(_agrees(op, general, pinned, m) for m in (True, False)) else None

    with calling.trial():
        candidates = generalizing.loosenings(arguments, _FREE_AXES)
        return generalizing.most_general(attempt, candidates) or pinned


def _agrees(op: Op, wide: Variant, narrow: Variant, training: bool) -> bool:
    general, pinned = (v.training if training else v.deploying for v in (wide, narrow))
    inputs = pinned.placeholders()
    with calling.entered(op, training):
        outputs = calling.replay(general, inputs)
        return Trace.of(inputs, outputs).same_as(pinned) or generalizing.same_bits(
            (inputs, outputs), (inputs, calling.replay(pinned, inputs)), training
        )
