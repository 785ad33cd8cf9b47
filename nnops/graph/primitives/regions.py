"""Loops and branches as users build them and as files hold them.

A region's body lies in the graph like any other nodes, so traces, freezing and the limits of a file
need not know of it. One node ends the region. Its last inputs are the tensors from outside that the
body reads, which tells where the body begins. Lowering makes each body a closed program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnops.errors import DTypeError, ShapeError
from nnops.graph.primitives.branches import either, expect_condition
from nnops.graph.primitives.checks import (
    INTEGER,
    at_least,
    expect_shape,
    flag,
    natural,
    shared_dtype,
)
from nnops.graph.primitives.loops import expect_same_carries, step_count
from nnops.graph.registry import define
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor

MARKERS = ("loop_carry", "loop_step")


class Region(NamedTuple):
    """The inputs of a node that ends a region, told apart."""

    operands: Sequence[Tensor]  # what decides whether, or how often, the body runs
    carries: Sequence[Tensor]
    steps: Sequence[Tensor]
    outputs: Sequence[Tensor]  # of the body, or of one branch and then the other
    outside: Sequence[Tensor]


# How many operands, carries, steps and outputs each kind of region has.
REGIONS: dict[str, Callable[..., tuple[int, int, int, int]]] = {
    "loop": lambda carries, sequences, results, **_: (0, carries, sequences, carries + results),
    "while_loop": lambda carries: (1, carries, 0, carries),
    "branch": lambda results: (1, 0, 0, 2 * results),
}


def split_region(primitive: str, inputs: Sequence[Tensor], **attrs: Any) -> Region:
    counts, groups = REGIONS[primitive](**attrs), []
    if sum(counts) > len(inputs):
        raise ShapeError(f"takes at least {sum(counts)} inputs, got {len(inputs)}")
    for count in counts:
        groups.append(inputs[:count])
        inputs = inputs[count:]
    return Region(groups[0], groups[1], groups[2], groups[3], inputs)


def _final_carries(region: Region) -> list[Spec]:
    for marker, nodes in zip(MARKERS, (region.carries, region.steps), strict=True):
        if any(x.primitive != marker for x in nodes) or len(set(nodes)) < len(nodes):
            raise DTypeError(f"needs a {marker} node of its own for each such input")
    return expect_same_carries(region.carries, region.outputs)


def _step(sequence: Tensor) -> Spec:
    if not sequence.ndim:
        raise ShapeError("expects a sequence, got a scalar")
    return Spec(sequence.sizes[1:], sequence.dtype)


# Inside a loop: the carry that starts as the input, and one step along the input's axis 0.
define("loop_carry", lambda initial: Spec(initial.sizes, initial.dtype))
define("loop_step", _step)


def _loop(*inputs: Tensor, **attrs: Any) -> list[Spec]:
    region = split_region("loop", inputs, **attrs)
    finals, sequences = _final_carries(region), [x.inputs[0] for x in region.steps]
    if known := [x.shape[0] for x in sequences if x.shape[0] is not None]:
        step_count(known)
    time = sequences[0].sizes[0]
    return [*finals, *(Spec((time, *y.sizes), y.dtype) for y in region.outputs[len(finals) :])]


# (*carries, *steps, *new carries, *results, *outside) -> (*final carries, *stacked results).
define(
    "loop",
    _loop,
    attrs={"carries": natural, "sequences": at_least(1), "results": natural, "reverse": flag},
)


def _while_loop(*inputs: Tensor, carries: int) -> list[Spec]:
    region = split_region("while_loop", inputs, carries=carries)
    expect_shape("max_steps", region.operands[0], ())
    shared_dtype(INTEGER, region.operands[0])
    expect_condition(region.carries[0])
    return _final_carries(region)


# (max_steps, *carries, *new carries, *outside) -> final carries. It runs while the first holds.
define("while_loop", _while_loop, attrs={"carries": at_least(1)})


def _branch(*inputs: Tensor, results: int) -> list[Spec]:
    region = split_region("branch", inputs, results=results)
    expect_condition(region.operands[0])
    sides = [Spec(y.sizes, y.dtype) for y in region.outputs]
    return list(map(either, sides[:results], sides[results:]))


# (condition, *results if true, *results if false, *outside) -> the results of one side.
define("branch", _branch, attrs={"results": at_least(1)})
