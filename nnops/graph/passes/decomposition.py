"""Replacing the primitives that an engine or exporter has no row for."""

from collections.abc import Callable

from nnops.graph.program import Program, with_body
from nnops.graph.registry import PRIMITIVES
from nnops.graph.tensor import Tensor

Supports = Callable[[Tensor], bool]


def decompose(program: Program, supports: Supports) -> Program:
    """`program` with each unsupported node decomposed, as far as the records allow."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | list[Tensor] | None:
        parts = PRIMITIVES[node.primitive].decompose if node in pending else None
        if parts:
            return parts(*inputs, **node.attrs)
        return with_body(node, inputs, lambda body: decompose(body, supports))

    while pending := {
        node for node in unsupported(program, supports) if PRIMITIVES[node.primitive].decompose
    }:
        program = program.rewritten(rule)
    return program


def unsupported(program: Program, supports: Supports) -> list[Tensor]:
    return [node for node in program.all_nodes() if node.inputs and not supports(node)]
