"""The rows for loops and branches. Each is a `Repetition`: a branch runs once, or not at all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import PACKING, Buffer, Call, Repetition, View
from nnops.engines.exact.planner.sharing import Sharing, row_sharing
from nnops.graph import Program, Spec, Tensor, apply, as_tensor, items, make_placeholder
from nnops.graph.compose import cast, size
from nnops.graph.primitives.bodies import sizes_in, stand_in
from nnops.graph.primitives.loops import split_inputs
from nnops.graph.program import bodies_of
from nnops.graph.registry import Attrs
from nnops.graph.sizes import Dim, Size, Symbol, derive, maximum, roots
from nnops.graph.spec import INT64

# Plans a program for the given inputs, whose values the builder has, and gives its outputs.
Planner = Callable[[Builder, Program, Sequence[Tensor]], Sequence[Tensor]]

_ENDLESS = 2**62


class _Body:
    """One repetition, while it is planned."""

    def __init__(self, b: Builder, plan: Planner, call: Call, count: Dim) -> None:
        self._b, self._plan = b, plan
        self.loop = Repetition(Size.unknown(), count, {}, [], call.serial)
        call.add("loop", self.loop)

    def aliased(self, view: View) -> View:
        self.loop.aliases[buffer := Buffer(0)] = view
        return View(buffer, view.dtype, view.sizes, view.strides)

    def run(
        self, body: Program, changing: Sequence[View], captures: Sequence[Tensor]
    ) -> list[View]:
        # The body takes the sizes that it has here, with their identities.
        inputs = [make_placeholder(Spec(view.sizes, view.dtype)) for view in changing]
        inputs += map(stand_in, captures)
        self._b.values.update(zip(inputs, [*changing, *map(self._b.view, captures)], strict=True))
        return list(map(self._b.view, self._plan(self._b, body, inputs)))

    def store(self, target: View, source: View, what: str) -> None:
        self._b.require_shape(what, source.sizes, target.sizes)
        (store := self._b.call()).copy(target, source)
        self.loop.body.append(store)

    def replace(self, carries: Sequence[View], values: Sequence[View]) -> None:
        """Every new carry is complete, and in memory of its own, before the first is replaced."""
        pairs = [(old, new) for old, new in zip(carries, values, strict=True) if old != new]
        fresh = [
            self._b.call().copy_of(x) if x.buffer in self.loop.aliases else x for _, x in pairs
        ]
        self.loop.body += [x.buffer for x in fresh]
        for (old, _), new in zip(pairs, fresh, strict=True):
            self.store(old, new, "a loop's carry")


def _scan(b: Builder, plan: Planner, node: Tensor) -> list[View]:
    count, sequences = node.attrs["carries"], node.attrs["sequences"]
    _measure_results(b, plan, node)
    views, call = list(map(b.view, node.inputs)), b.call()
    for sequence in views[count : count + sequences]:
        message = "a loop has sequences of {} and {} steps"
        b.require_equal(sequence.sizes[0], views[count].sizes[0], message)
    results = list(map(call.copy_of, views[:count]))
    results += [call.new(*spec) for spec in (node.parts or ())[count:]]
    if b.has_threads and (sharing := row_sharing(node)):
        _shared(b, plan, call, node, results, sharing)
    else:
        _steps(b, plan, call, node.attrs, node.inputs, results)
    return results


def _steps(
    b: Builder,
    plan: Planner,
    call: Call,
    attrs: Attrs,
    inputs: Sequence[Tensor],
    results: list[View],
) -> None:
    """A scan into `results`, whose first are the carries and hold their initial values."""
    count = attrs["carries"]
    _, sequences, captures = split_inputs(inputs, count, attrs["sequences"])
    steps = b.view(sequences[0]).sizes[0]
    body = _Body(b, plan, call, steps)
    step = steps - 1 - body.loop.counter if attrs["reverse"] else body.loop.counter
    carries = list(map(body.aliased, results[:count]))
    given = [*carries, *(body.aliased(b.view(x).at(step)) for x in sequences)]
    with b.scope():
        outputs = body.run(attrs["body"], given, captures)
        for whole, y in zip(results[count:], outputs[count:], strict=True):
            body.store(body.aliased(whole.at(step)), y, "a loop's result")
        body.replace(carries, outputs[:count])


def _shared(
    b: Builder, plan: Planner, call: Call, node: Tensor, results: list[View], sharing: Sharing
) -> None:
    """A round for each thread, which is the whole scan on some of the rows."""
    groups = Size.unknown()
    body = _Body(b, plan, call, groups)
    start, stop = (sharing.batch * (body.loop.counter + i) // groups for i in (0, 1))
    rows = maximum(derive("add", stop, -start), 0)

    def part(view: View, axis: int) -> View:
        return body.aliased(view.part(axis, start, rows))

    inputs = list(node.inputs)
    for i, (x, axis) in enumerate(zip(node.inputs, sharing.inputs, strict=True)):
        if axis is not None:
            view = part(b.view(x), axis)
            inputs[i] = make_placeholder(Spec(view.sizes, view.dtype))
            b.values[inputs[i]] = view
    parts, b.has_threads = list(map(part, results, sharing.results)), False
    with b.scope(), _guarded(b, body):
        body.loop.body.append(inner := b.call())
        _steps(b, plan, inner, {**node.attrs, "body": sharing.body}, inputs, parts)
    b.has_threads = True
    in_python = any(x.kernel == "host" for each in b.calls_since(call) for x in each.instructions)
    body.loop.most_threads = 1 if in_python else sharing.most


def _while(b: Builder, plan: Planner, node: Tensor) -> list[View]:
    """The count is endless or zero, and is read again after each step."""

    def limit(goes_on: Tensor) -> Tensor:
        return cast(goes_on, INT64) * _ENDLESS

    program, count = node.attrs["body"], len(node.parts or ())
    steps = _read(b, _planned(b, plan, node.inputs[:1], lambda x: [limit(x)])[0])
    views, call = list(map(b.view, node.inputs)), b.call()
    finals = list(map(call.copy_of, views[:count]))
    body = _Body(b, plan, call, steps)
    carries, counted = list(map(body.aliased, finals)), body.aliased(call.new((), INT64))
    program = Program.of(program.inputs, [*program.outputs, limit(program.outputs[0])])
    with b.scope():
        body.replace([*carries, counted], body.run(program, carries, node.inputs[count:]))
        (last := b.call()).add("load", steps.symbol, counted, INT64.itemsize)
        body.loop.body.append(last)
    return finals


def _cond(b: Builder, plan: Planner, node: Tensor) -> list[View]:
    _measure_results(b, plan, node)
    taken = _read(b, _planned(b, plan, node.inputs[:1], lambda x: [cast(x, INT64)])[0])
    list(map(b.view, node.inputs))  # so that no chain from outside is closed within
    call = b.call()
    results = [call.new(*spec) for spec in node.parts or ()]
    for side, count in ("if_true", taken), ("if_false", 1 - taken):
        body = _Body(b, plan, call, count)
        with b.scope(), _guarded(b, body):
            outputs = body.run(node.attrs[side], [], node.inputs[1:])
            for result, y in zip(results, outputs, strict=True):
                body.store(body.aliased(result), y, "a branch's result")
    return results


@contextmanager
def _guarded(b: Builder, body: _Body) -> Iterator[None]:
    """Keep the calls and checks in a body, though none varies. Only weights are packed outside."""
    b.latest_load = entry = Call(is_pure=False)
    body.loop.body.append(entry)
    yield
    for call in b.calls_since(entry):
        if call.is_packing:
            _released(call, entry)


def _released(call: Call, entry: Call) -> bool:
    """Let `call` leave the body that `entry` starts, if it only moves data of known sizes."""
    if call.serial < entry.serial or call.after is None:
        return call is not entry
    operands = [x for each in call.instructions for x in each.operands]
    views = [x for x in operands if isinstance(x, View)]
    is_free = (
        all(each.kernel in ("copy", *PACKING) for each in call.instructions)
        and not any(isinstance(x, Size) for x in operands)
        and all(x.is_surely_inside for x in views)
        and all(x.buffer.writer in (None, call) or _released(x.buffer.writer, entry) for x in views)
    )
    if is_free:
        call.after = None
    return is_free


def _measure_results(b: Builder, plan: Planner, node: Tensor) -> None:
    """Read the results' sizes. Those that only a body can tell are found by running it for them."""
    given = set(roots([n for x in node.inputs for n in sizes_in(x)]))
    wanted = {
        n.symbol: (position, axis)
        for position, spec in enumerate(node.parts or ())
        for axis, n in enumerate(spec.shape)
        if not given.issuperset(roots([n]))
    }
    carries, sequences = node.attrs.get("carries", 0), node.attrs.get("sequences", 0)

    def sizes_only(body: Program) -> Program:
        shift = node.primitive == "scan"
        sizes = [
            as_tensor(size(body.outputs[i], axis - shift), INT64) for i, axis in wanted.values()
        ]
        return Program.of(body.inputs, [*body.inputs[:carries], *sizes])

    def measured(*inputs: Tensor) -> list[Tensor]:
        first = slice(-1, None) if node.attrs.get("reverse") else slice(1)
        cut = [x[first] if carries <= i < carries + sequences else x for i, x in enumerate(inputs)]
        bodies = {key: sizes_only(body) for key, body in bodies_of(node).items()}
        found = items(apply(node.primitive, *cut, **{**node.attrs, **bodies}))[carries:]
        return [apply("sum", n, axes=(0,), keepdims=False) if n.ndim else n for n in found]

    if wanted:
        for symbol, view in zip(wanted, _planned(b, plan, node.inputs, measured), strict=True):
            _read(b, view, symbol)
    b.load_sizes([n for spec in node.parts or () for n in spec.shape])


def _planned(
    b: Builder, plan: Planner, inputs: Sequence[Tensor], function: Callable[..., list[Tensor]]
) -> list[View]:
    """The results of `function`, which the program does not hold, on nodes that it does."""
    own = list(map(stand_in, inputs))
    b.values.update(zip(own, map(b.view, inputs), strict=True))
    return list(map(b.view, plan(b, Program.of(own, function(*own)), own)))


def _read(b: Builder, scalar: View, symbol: Symbol | None = None) -> Size:
    value = Size.unknown(from_data=True) if symbol is None else Size({(symbol,): 1})
    assert value.symbol
    b.load(value.symbol, scalar)
    return value


CONTROL: dict[str, Callable[[Builder, Planner, Tensor], list[View]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
