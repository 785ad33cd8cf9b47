"""Whether each thread can take some of a scan's rows through all of its steps.

A step is too short for threads to share its kernels well. No bit depends on how rows are grouped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnops.graph import Program, Spec, Tensor, apply, make_placeholder
from nnops.graph.passes.rows import Rows
from nnops.graph.primitives.bodies import inlined, sizes_in, stand_in
from nnops.graph.program import bodies_of
from nnops.graph.sizes import Dim, Size, maximum, minimum, roots

_FEWEST_ROWS = 2  # for a thread
_LEAST_WORK = 400_000  # multiply-adds for a thread; about ten microseconds
_ELEMENT_WORK = 4
_MOST_WEIGHTS = 2**19  # Past this they leave the cache, and threads had better share columns.


class Sharing(NamedTuple):
    batch: Dim
    most: Dim  # threads that are worth having
    body: Program  # which reads the number of rows from its carry, not from a capture
    inputs: list[int | None]  # where each of the scan's inputs has the rows
    results: list[int]


def row_sharing(scan: Tensor) -> Sharing | None:
    body, carries = scan.attrs["body"], scan.attrs["carries"]
    captured = carries + scan.attrs["sequences"]
    if not carries or not scan.inputs[0].ndim:
        return None
    batch, steps = scan.inputs[0].sizes[0], scan.inputs[carries].sizes[0]
    weights = sum(x.shape.num_elements() or 0 for x in scan.inputs[captured:])
    elements = sum(math.prod(filter(None, x.shape[1:])) for x in body.nodes if x.inputs)
    work = batch * steps * (weights + _ELEMENT_WORK * elements)
    most = maximum(minimum(batch // _FEWEST_ROWS, work // _LEAST_WORK), 1)
    if most == 1 or weights > _MOST_WEIGHTS or any(_needs_all(x, batch) for x in body.all_nodes()):
        return None

    own = [make_placeholder(Spec(x.sizes, x.dtype)) for x in scan.inputs[:carries]]
    own += [make_placeholder(Spec(x.sizes[1:], x.dtype)) for x in scan.inputs[carries:captured]]
    own += map(stand_in, scan.inputs[captured:])
    axes = [x.sizes.index(batch) if batch in x.sizes else None for x in own]
    given = [_with_own_count(x, axis, own[0]) for x, axis in zip(own, axes, strict=True)]
    if any(x is None for x in given):
        return None
    body = Program.of(own, inlined(body, [x for x in given if x is not None]))
    guesses = [axes]
    if isinstance(batch, int):  # which may also be the size of some weights
        guesses.append([*axes[:captured], *[None] * len(own[captured:])])
    for guess in guesses:
        if (results := _result_axes(body, guess)) and results[:carries] == guess[:carries]:
            inputs = [
                n if n is None else n + (carries <= i < captured) for i, n in enumerate(guess)
            ]
            return Sharing(
                batch, most, body, inputs, [n + (i >= carries) for i, n in enumerate(results)]
            )
    return None


def _needs_all(node: Tensor, batch: Dim) -> bool:
    """Random numbers depend on their position, and a node may spell out a known batch size."""
    is_fixed = isinstance(batch, int) and (batch in node.attrs.get("shape", ()) or bodies_of(node))
    return bool(is_fixed) or node.primitive == "random"


def _with_own_count(x: Tensor, axis: int | None, carry: Tensor) -> Tensor | None:
    """What a thread takes for the input `x`. None if that depends on the batch's size otherwise."""
    batch, others = carry.sizes[0], [n for at, n in enumerate(sizes_in(x)) if at != axis]
    if isinstance(batch, Size) and others == [batch] and x.spec == ((), "int64"):
        return apply("size", carry, axis=0)
    return x if set(roots(others)).isdisjoint(roots([batch])) else None


def _result_axes(body: Program, axes: Sequence[int | None]) -> list[int]:
    """Where each output has the rows. The list is empty unless they all keep them apart."""
    rows = Rows(body, axes)
    is_apart = rows.obstacle is None and not rows.own_rows
    return [rows.axis[y] for y in rows.program.outputs] if is_apart else []
