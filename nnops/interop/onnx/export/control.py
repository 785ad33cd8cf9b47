"""Loops and branches as ONNX's `Loop` and `If`. A body reads its captures from the outer graph."""

from collections.abc import Callable, Sequence

import numpy as np

from nnops.graph import Program, Spec, Tensor
from nnops.graph.primitives.loops import size_sources, split_inputs
from nnops.graph.spec import BOOL, INT64
from nnops.interop.onnx.export.builder import Builder

# The names of a body's outputs, from those of its inputs.
Run = Callable[[Program, Sequence[str]], list[str]]

_COUNTER, _CONDITION = Spec((), INT64), Spec((), BOOL)


def _specs(tensors: Sequence[Tensor]) -> list[Spec]:
    return [x.spec for x in tensors]


def _scan(b: Builder, run: Run, node: Tensor, *inputs: str) -> list[str]:
    """A `Loop`, since ONNX Runtime's `Scan` takes no empty sequence."""
    body, count, reverse = (node.attrs[key] for key in ("body", "carries", "reverse"))
    first, stepped, captures = split_inputs(inputs, count, node.attrs["sequences"])
    steps = b.op("Squeeze", b.size(stepped[0], 0), [0])

    def step(counter: str, goes_on: str, *carries: str) -> list[str]:
        at = b.op("Sub", np.int64(-1), counter) if reverse else counter
        return [
            goes_on,
            *run(body, [*carries, *(b.op("Gather", x, at) for x in stepped), *captures]),
        ]

    given = [_COUNTER, _CONDITION, *_specs(body.inputs[:count])]
    graph = b.subgraph(step, given, [_CONDITION, *_specs(body.outputs)])
    found = b.ops("Loop", len(body.outputs), steps, np.True_, *first, body=graph)
    for i, sources in enumerate(size_sources(node), count):
        if reverse:
            found[i] = b.op("Slice", found[i], [-1], [-(2**63)], [0], [-1])
        # After no step at all, a runtime cannot know a result's other sizes.
        shape = [
            [n] if isinstance(n, int) else b.size(*(inputs[n[0]], n[1]) if n else (found[i], axis))
            for axis, n in enumerate(sources)
        ]
        found[i] = b.op("Reshape", found[i], b.op("Concat", *shape, axis=0), allowzero=1)
    return found


def _while(b: Builder, run: Run, node: Tensor, *inputs: str) -> list[str]:
    body, count = node.attrs["body"], len(node.attrs["body"].outputs)

    def step(counter: str, goes_on: str, *carries: str) -> list[str]:
        new = run(body, [*carries, *inputs[count:]])
        return [new[0], *new]

    given = [_COUNTER, _CONDITION, *_specs(body.inputs[:count])]
    graph = b.subgraph(step, given, [_CONDITION, *_specs(body.outputs)])
    return b.ops("Loop", count, "", inputs[0], *inputs[:count], body=graph)


def _cond(b: Builder, run: Run, node: Tensor, condition: str, *captures: str) -> list[str]:
    def side(body: Program) -> object:
        return b.subgraph(lambda: run(body, captures), [], _specs(body.outputs))

    sides = {
        "then_branch": side(node.attrs["if_true"]),
        "else_branch": side(node.attrs["if_false"]),
    }
    return b.ops("If", len(node.parts or ()), condition, **sides)


CONTROL: dict[str, Callable[..., list[str]]] = {"scan": _scan, "while": _while, "cond": _cond}
