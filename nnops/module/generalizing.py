"""Finding, by trial, which sizes of a call may be left unknown.

A user's code may fail on an unknown size, or mean something else, as `X.shape[1] or 1` does.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from nnops.backend.functions import peek
from nnops.graph import Spec, Tensor, lower, make_placeholder
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.module import calling, structure
from nnops.module.calling import Graph
from nnops.module.op import Op
from nnops.module.signature import Arguments
from nnops.module.trace import Trace

Result = TypeVar("Result")
FreeAxes = Callable[[Tensor], Container[int]]


def most_general(
    attempt: Callable[[Arguments], Result | None], candidates: Iterable[Arguments]
) -> Result | None:
    """The first result that `attempt` gives. If there is none, the caller uses the real sizes."""
    for candidate in candidates:
        with suppress(Exception):  # The code needs a size. A real fault shows with the real sizes.
            if (result := attempt(candidate)) is not None:
                return result
    return None


def loosened(arguments: Arguments, free_axes: FreeAxes) -> Arguments:
    def hidden(x: Tensor) -> Tensor:
        shape = [None if axis in free_axes(x) else size for axis, size in enumerate(x.shape)]
        return make_placeholder(Spec(shape, x.dtype))

    return map_tensors(hidden, arguments)


def loosenings(arguments: Arguments, choices: Iterable[FreeAxes]) -> Iterator[Arguments]:
    """The call with each choice of axes unknown, if that gives a new one."""
    tried = {repr(arguments)}
    for candidate in (loosened(arguments, free_axes) for free_axes in choices):
        if repr(candidate) not in tried:
            tried.add(repr(candidate))
            yield candidate


def keeps_meaning(
    op: Op, general: Arguments, specific: Arguments, modes: Iterable[bool] = (True, False)
) -> bool:
    """Whether `op` computes the same for both calls: step by step, or else on a sample."""
    if not any(map(calling.runs_user_code, structure.walk(op))):
        return True
    for mode in modes:
        wide, narrow = (calling.try_out(op, call, mode) for call in (general, specific))
        steps, expected = (_lowered(graph, narrow[0], mode) for graph in (wide, narrow))
        if not (steps.same_as(expected) or same_bits(wide, narrow, mode)):
            return False
    return True


def _lowered(graph: Graph, sized: list[Tensor], training: bool) -> Trace:
    """The primitives that `graph` comes down to once its inputs have the sizes of `sized`."""
    program = lower(graph[0], tensors_in(graph[1]), training=training)
    return Trace.of(sized, calling.replay(Trace.of(program.inputs, program.results), sized))


def same_bits(general: Graph, specific: Graph, training: bool) -> bool:
    """Whether two graphs agree on a sample that fits the second."""
    generator, samples = np.random.default_rng(0), []
    for x in specific[0]:
        shape = [2 if size is None else size for size in x.shape]
        is_float = x.dtype.kind == "f"
        drawn = generator.normal(size=shape) if is_float else generator.integers(0, 2, shape)
        samples.append(np.asarray(drawn, x.dtype))
    a, b = (peek(x, tensors_in(y), samples, training)[1] for x, y in (general, specific))
    return [(x.shape, x.tobytes()) for x in a] == [(x.shape, x.tobytes()) for x in b]
