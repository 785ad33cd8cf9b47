"""Turning a user's code into traces, which load and train where the code does not exist."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nnops import backend as K
from nnops.backend.functions import peek
from nnops.errors import ArgumentError, NNOpsError, ShapeError, UnsavableError
from nnops.graph import Spec, Tensor, Variable, as_tensor, lower, make_placeholder
from nnops.graph.mode import is_training, pin
from nnops.graph.spec import covers
from nnops.graph.traversal import leaves, map_leaves, map_tensors, tensors_in
from nnops.ops import calling, structure
from nnops.ops.trace import Apply, Call, Ref, Trace, fill

if TYPE_CHECKING:
    from nnops.ops.base import NNOps

Graph = tuple[list[Tensor], Any]  # inputs, and the outputs made from them

# Which axes of a shape to leave unknown, most general first: all, all but the features, batch
# and time, batch alone, time alone.
_FREE_AXES: tuple[Callable[[int, int], bool], ...] = (
    lambda axis, rank: True,
    lambda axis, rank: axis < max(rank - 1, 1),
    lambda axis, rank: axis == 0 or (axis == 1 and rank > 2),
    lambda axis, rank: axis == 0,
    lambda axis, rank: axis == 1 and rank > 2,
)


def _template(arguments: list[Any]) -> list[Any]:
    """`[args, kwargs]` with numbered `Ref`s for tensors, and the keywords in one order."""
    numbers = iter(range(len(tensors_in(arguments))))
    return map_tensors(lambda _: Ref(next(numbers)), _ordered(arguments))


def _outline(arguments: list[Any]) -> str:
    """A call's structure and plain values."""
    return repr(map_leaves(lambda x: Ref if isinstance(x, Tensor | Ref) else x, arguments))


def _ordered(arguments: list[Any]) -> list[Any]:
    return [list(arguments[0]), dict(sorted(arguments[1].items()))]


def _converts(given: np.dtype, traced: np.dtype) -> bool:
    both_wide = given.kind == traced.kind == "i" and traced.itemsize >= 4
    return given == traced or both_wide or (given.kind in "iu" and traced.kind == "f")


@dataclass(eq=False)
class Variant:
    """One way in which the code was called, traced in each mode."""

    arguments: list[Any]
    training: Trace
    deploying: Trace

    def accepts(self, arguments: list[Any], exact: bool = True) -> bool:
        return self.inputs_from(self.arguments, _ordered(arguments), exact) is not None

    def inputs_from(self, form: list[Any], call: list[Any], exact: bool) -> list[Tensor] | None:
        """The traces' inputs, if `call` fits `form`, which is one spelling of `self.arguments`."""
        if _outline(call) != _outline(form):
            return None
        positions = [leaf.index for leaf in leaves(form) if isinstance(leaf, Ref)]
        given = dict(zip(positions, tensors_in(call), strict=True))
        inputs = [given[position] for position in range(len(given))]
        fits = all(
            covers(spec.shape, x.shape)
            and (x.dtype == spec.dtype if exact else _converts(x.dtype, spec.dtype))
            for spec, x in zip(self.deploying.inputs, inputs, strict=True)
        )
        return inputs if fits else None

    def signature(self) -> list[Any]:
        """The call's `[args, kwargs]`, with placeholders."""
        return fill(self.arguments, self.deploying.placeholders())


def _describe(arguments: list[Any]) -> str:
    args, kwargs = map_tensors(lambda x: f"{x.dtype}{list(x.shape)}", arguments)
    return f"({', '.join([*map(str, args), *(f'{key}={value}' for key, value in kwargs.items())])})"


@dataclass(eq=False)
class TracedFunction:
    """Stands in for a user's code. It refuses a call that none of its traces covers."""

    variants: list[Variant]
    keywords: list[str]
    any_keyword: bool
    positional: tuple[str, ...] = ()  # the names of the arguments that may follow the input
    defaults: tuple[tuple[str, Any], ...] = ()  # those that are plain data
    gathers: bool = False  # whether several inputs are one list, as they are for a `Model`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _ordered([args, kwargs])
        named = self._by_name(arguments)
        for key in set(calling.DATA_KEYWORDS) & named[1].keys():
            if isinstance(named[1][key], list | tuple) and not tensors_in(named[1][key]):
                named[1][key] = as_tensor(named[1][key])
        options = [(variant, variant.arguments, arguments) for variant in self.variants]
        options += [(variant, self._by_name(variant.arguments), named) for variant in self.variants]
        for exact in (True, False):
            for variant, form, call in options:
                if (inputs := variant.inputs_from(form, call, exact)) is not None:
                    is_modal = variant.training is not variant.deploying
                    trace = variant.training if is_modal and is_training() else variant.deploying
                    pairs = zip(inputs, trace.inputs, strict=True)
                    return trace.replay([K.cast(x, spec.dtype) for x, spec in pairs])
        same_form = any(_outline(form) == _outline(call) for _, form, call in options)
        covered = " or ".join(_describe(variant.signature()) for variant in self.variants)
        raise (ShapeError if same_form else ArgumentError)(
            f"was saved as a trace for {covered}, got {_describe(arguments)}; "
            "call it that way before saving, or load it with classes="
        )

    def _by_name(self, arguments: list[Any]) -> list[Any]:
        """One spelling for equal calls: by keyword where possible, and without default values."""
        (first, *rest), kwargs = arguments
        placed = dict(zip(self.positional, rest, strict=False))
        if placed.keys() & kwargs.keys():
            return [[first, *rest], dict(kwargs)]  # An argument is given twice, so nothing fits.
        usual = {key: repr(value) for key, value in self.defaults}
        named = {k: v for k, v in (placed | kwargs).items() if repr(v) != usual.get(k)}
        return _ordered([[first, *rest[len(placed) :]], named])

    def __repr__(self) -> str:
        return "<traced function>"


def trace_code(op: "NNOps") -> TracedFunction:
    """Trace `op`'s code for each way in which it has been called."""
    if not op._record.signatures:
        raise UnsavableError("it has never been called, so it cannot be traced; call it once first")
    revision = structure.revision(op)
    past_calls = [past for past in op._record.past_calls.values() if past.revision == revision]
    variants: list[Variant] = []
    for arguments in list(op._record.signatures.values()):
        if not any(variant.accepts(arguments) for variant in variants):
            variants.append(_most_general(op, _ordered(arguments)))
    if not all(_repeats(op, past) for past in past_calls):
        op._record.revision += 1  # Calls on arrays compile again, and so agree with the trace.
        warnings.warn(
            f"{op._place()} reads a Python value that has changed since it was called. What is "
            "saved, and the op from now on, use the new value, so earlier outputs and functions "
            "differ; keep the value in a variable or an attribute of the op",
            RuntimeWarning,
            stacklevel=2,
        )
    named, takes_any = op._keywords()
    return TracedFunction(variants, sorted(named - {"training"}), takes_any, *_parameters(op))


def _parameters(op: "NNOps") -> tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]:
    """The names that `op`'s code takes by position after its input, and its plain defaults."""
    positional, defaults = [], []
    for p in calling.parameters_of(op._call_target()):
        name = f"/{p.name}" if p.kind is inspect.Parameter.POSITIONAL_ONLY else p.name
        if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
            positional.append(name)
        if _is_plain(p.default):
            defaults.append((name, p.default))
    return tuple(positional), tuple(defaults)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _repeats(op: "NNOps", past: calling.PastCall) -> bool:
    if _is_opaque(past.trace):
        return True
    args, kwargs = fresh = calling.stand_ins(past.arguments)
    with calling.rehearsal():
        outputs, _ = calling.evaluate(op, args, kwargs, past.training)
    return same_trace(past.trace, Trace.of(tensors_in(fresh), outputs))


def _is_opaque(trace: Trace) -> bool:
    """Such traces never compare equal, and a file refuses them by name."""
    return any(isinstance(step, Apply) and step.primitive == "opaque" for step in trace.steps)


def retrace(op: "NNOps", variant: Variant) -> Variant:
    """Trace `op` for exactly the call that `variant` describes."""
    with calling.rehearsal():
        return _trace_modes(op, variant.signature())


def same_variant(a: Variant, b: Variant) -> bool:
    return same_trace(a.training, b.training) and same_trace(a.deploying, b.deploying)


def _trace_modes(op: "NNOps", arguments: list[Any]) -> Variant:
    traces = []
    for mode in (True, False):
        args, kwargs = fresh = calling.stand_ins(arguments)
        with calling.entered(op), pin(mode):
            traces.append(Trace.of(tensors_in(fresh), calling.run_code(op, args, kwargs)))
    return Variant(_template(arguments), traces[0], traces[0 if same_trace(*traces) else 1])


def _most_general(op: "NNOps", arguments: list[Any]) -> Variant:
    try:
        pinned = _trace_modes(op, arguments)
    except Exception as error:
        raise UnsavableError(f"tracing it failed: {error}") from error
    with calling.rehearsal():
        _check_repeatable(op, arguments, pinned)
        for loosened in _loosenings(arguments):
            try:
                general = _trace_modes(op, loosened)
            except Exception:  # The code needs one of these sizes.
                continue
            if _agrees(op, general, pinned):
                return general
    return pinned


def _check_repeatable(op: "NNOps", arguments: list[Any], first: Variant) -> None:
    if _is_opaque(first.training) or _is_opaque(first.deploying):
        return
    if not same_variant(first, _trace_modes(op, arguments)):
        raise UnsavableError(
            "its code gives another graph each time; draw with K.random_*, and keep state in "
            "variables"
        )


def _loosenings(arguments: list[Any]) -> Iterator[list[Any]]:
    tried = {repr(arguments)}
    for is_free in _FREE_AXES:

        def loosened(x: Tensor, is_free: Callable[[int, int], bool] = is_free) -> Tensor:
            shape = [None if is_free(axis, x.ndim) else n for axis, n in enumerate(x.shape)]
            return make_placeholder(Spec(shape, x.dtype))

        candidate = map_tensors(loosened, arguments)
        if repr(candidate) not in tried:
            tried.add(repr(candidate))
            yield candidate


def _agrees(op: "NNOps", general: Variant, pinned: Variant) -> bool:
    """Whether hiding sizes left the code's meaning alone; `X.shape[1] or 1` would change it."""
    for mode, wide, narrow in (
        (True, general.training, pinned.training),
        (False, general.deploying, pinned.deploying),
    ):
        inputs = narrow.placeholders()
        try:
            with calling.entered(op), pin(mode):
                outputs = wide.replay(inputs)
                if not same_trace(Trace.of(inputs, outputs), narrow) and not _same_bits(
                    (inputs, outputs), (inputs, narrow.replay(inputs)), mode
                ):
                    return False
        except NNOpsError:
            return False
    return True


def same_meaning(general: Graph, specific: Graph, training: bool) -> bool:
    """Whether two graphs agree on inputs that fit the second: step by step, or else on a sample."""
    return _steps(general, specific[0], training) == _steps(
        specific, specific[0], training
    ) or _same_bits(general, specific, training)


def _steps(graph: Graph, sized: list[Tensor], training: bool) -> list[Any]:
    """The primitives that `graph` comes down to once its inputs have the sizes of `sized`."""
    program = lower(graph[0], tensors_in(graph[1]), training=training)
    results = [*program.outputs, *(new for _, new in program.updates)]
    return _fingerprint(Trace.of(sized, Trace.of(program.inputs, results).replay(sized)))


def _same_bits(general: Graph, specific: Graph, training: bool) -> bool:
    inputs = specific[0]
    generator = np.random.default_rng(0)
    shapes = [[2 if n is None else n for n in x.shape] for x in inputs]
    samples = [
        np.asarray(
            generator.normal(size=shape)
            if x.dtype.kind == "f"
            else generator.integers(0, 2, shape),
            x.dtype,
        )
        for x, shape in zip(inputs, shapes, strict=True)
    ]
    a, b = (peek(x, tensors_in(y), samples, training)[1] for x, y in (general, specific))
    return [(x.shape, x.tobytes()) for x in a] == [(x.shape, x.tobytes()) for x in b]


def same_trace(a: Trace, b: Trace) -> bool:
    return _fingerprint(a) == _fingerprint(b)


def _fingerprint(trace: Trace) -> list[Any]:
    def of_step(step: Any) -> Any:
        if isinstance(step, Variable):
            return id(step)
        if isinstance(step, Tensor):
            return step.spec, step.attrs["value"].tobytes()
        if isinstance(step, Apply):
            return step.primitive, step.inputs, step.attrs
        return _op_fingerprint(step), repr(step.arguments), step.training

    return [*map(of_step, trace.steps), leaves(trace.outputs)]


def _op_fingerprint(call: Call) -> Any:
    # Code may make an op without variables afresh at each call. Any equal one will then do.
    return (
        id(call.op) if call.op.variables else (call.op._type_name, call.op.name, _settings(call.op))
    )


def _settings(op: "NNOps") -> str:
    return repr({k: v for k, v in op._record.arguments.items() if not callable(v) and k != "name"})
