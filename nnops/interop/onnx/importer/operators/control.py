"""Branches and loops. A body comes as a function from its inputs to the list of its outputs."""

from collections.abc import Callable, Sequence

from nnops import backend as K
from nnops.errors import DTypeError, IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor
from nnops.interop.onnx.importer import limits
from nnops.interop.onnx.importer.evaluation import entry, is_known, known_scalar
from nnops.interop.onnx.importer.layout import permuted
from nnops.interop.onnx.importer.operators.common import require
from nnops.interop.onnx.importer.reading import Graph, Node, Value
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.importer.translation import Incomplete, Undecided

Body = Callable[..., list[Tensor]]
State = list[Tensor]


def _scalar(x: Tensor) -> Tensor:
    return K.reshape(x, [])


@operator("If")
def _if(
    condition: Tensor, then_branch: Body, else_branch: Body, node: Node, choice: bool | None
) -> list[Tensor]:
    if (decided := known_scalar(condition)) is not None:
        return then_branch() if decided else else_branch()
    if choice is not None:
        message = (
            f"the model's shapes fit only the {'then' if choice else 'else'} branch of "
            f"{node.name!r}, and this input takes the other"
        )
        outputs = then_branch() if choice else else_branch()
        return require(K.equal(_scalar(condition), choice), message, outputs)
    try:
        return K.cond(_scalar(condition), then_branch, else_branch)
    except (ShapeError, DTypeError):  # The branches differ in rank or type.
        raise Undecided(node) from None
    except Incomplete as failure:
        if failure.only_misfits:
            raise Undecided(node) from None
        raise


@operator("Loop")
def _loop(
    bound: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: Body,
    node: Node,
) -> list[Tensor]:
    """The condition is carried along, in front of the state."""
    if not all(isinstance(x, Tensor) for x in initial):
        raise IncompatibleWeightsError("it carries a sequence")
    graph, count = node.attributes["body"], len(initial)
    steps = None if bound is None else entry(bound, "trip count")
    first = [K.constant(True) if condition is None else _scalar(condition), *initial]

    def step(index: Tensor, state: State) -> tuple[State, State]:
        goes_on, *outputs = body(index, *state)
        return [_scalar(goes_on), *outputs[:count]], outputs[count:]

    # The body's condition counts even if the node has none, as in ONNX Runtime and ONNX Script.
    if not (known_scalar(first[0]) and _keeps_going(graph)):
        is_open = steps is None or (is_known(steps) and steps >= 2**31 - 1)
        steps, last = K.while_loop(
            lambda carry: carry[1][0],
            lambda carry: (carry[0] + 1, step(*carry)[0]),
            (K.constant(0, "int64"), first),
            limits.MAX_LOOP_STEPS if is_open else K.maximum(steps, 0),
        )
        if is_open:
            message = f"{node.name!r} did not end within {limits.MAX_LOOP_STEPS:,} steps"
            steps, *last = require(~last[0], message, [steps, *last])
        if not any(node.outputs[count:]):
            return last[1:]
        # Results are gathered in a second run, now that their number is known.
    if steps is None:
        raise IncompatibleWeightsError("it never ends")
    if is_known(steps):
        limits.check(steps, limits.MAX_ELEMENTS, "a loop takes {} steps")

    def scanned(state: State, index: Tensor) -> tuple[State, State]:
        state, results = step(index[0], state)
        return state, [y[None] for y in results]

    last, gathered = K.scan(scanned, first, K.arange(steps)[None])
    return [*last[1:], *(y[0] for y in gathered)]


def _keeps_going(body: Graph) -> bool:
    """Whether a loop's body hands on a true condition, as that of a `for` loop does."""
    value: Value | None = body.outputs[0]
    for node in reversed(body.nodes):
        if value and node is value.producer and node.op_type in ("Identity", "Cast"):
            value = node.inputs[0]
    return value is body.inputs[1] or bool(value and value.load and value.load().all())


@operator("Scan", since=9)
def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise IncompatibleWeightsError(f"it scans {num_scan_inputs} of {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    sequences = [
        _moved(K.flip(x, axis) if is_reversed else x, axis, 0)[None]
        for x, axis, is_reversed in _arranged(
            inputs[count:], scan_input_axes, scan_input_directions
        )
    ]

    def step(state: State, slices: State) -> tuple[State, State]:
        outputs = body(*state, *(x[0] for x in slices))
        return outputs[:count], [y[None] for y in outputs[count:]]

    last, gathered = K.scan(step, list(inputs[:count]), sequences)
    results = _arranged([y[0] for y in gathered], scan_output_axes, scan_output_directions)
    return [*last, *(_moved(y[::-1] if back else y, 0, axis) for y, axis, back in results)]


def _arranged(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    y = K.moveaxis(x, source, destination)
    return x if y is x else permuted(x, y.attrs["axes"])
