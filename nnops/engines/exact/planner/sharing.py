"""Whether each thread can take some of a scan's rows through all of its steps.

A step is too short for threads to share its kernels well. No bit depends on how rows are grouped.
"""

import math
from typing import NamedTuple

from nnops.graph import Program, Spec, Tensor, apply, make_placeholder
from nnops.graph.passes.rows import Rows
from nnops.graph.primitives.bodies import inlined, sizes_in, stand_in
from nnops.graph.sizes import Dim, Size, maximum, minimum, roots

_FEWEST_ROWS = 2  # for a thread
_LEAST_WORK = 400_000  # multiply-adds for a thread; about ten microseconds
_ELEMENT_WORK = 4
_MOST_WEIGHTS = 2**19  # Past this they leave the cache, and threads had better share columns.


class Sharing(NamedTuple):
    batch: Size
    most: Dim  # threads that are worth having
    body: Program  # which reads the number of rows from its carry, not from a capture
    inputs: list[int | None]  # where each of the scan's inputs has the rows
    results: list[int]


def row_sharing(scan: Tensor) -> Sharing | None:
    body, carries = scan.attrs["body"], scan.attrs["carries"]
    stepped = range(carries, carries + scan.attrs["sequences"])
    batch = scan.inputs[0].sizes[0] if carries and scan.inputs[0].ndim else None
    if not isinstance(batch, Size) or batch.symbol is None:
        return None
    weights = sum(x.shape.num_elements() or 0 for x in scan.inputs[stepped.stop :])
    if weights > _MOST_WEIGHTS or any(x.primitive == "random" for x in body.all_nodes()):
        return None

    own = [
        make_placeholder(Spec(x.sizes[i in stepped :], x.dtype))
        if i < stepped.stop
        else stand_in(x)
        for i, x in enumerate(scan.inputs)
    ]
    given, axes = list(own), [x.sizes.index(batch) if batch in x.sizes else None for x in own]
    for i, (x, axis) in enumerate(zip(own, axes, strict=True)):
        others = [n for at, n in enumerate(sizes_in(x)) if at != axis]
        if others == [batch] and x.spec == ((), "int64"):
            given[i] = apply("size", own[0], axis=0)
        elif not set(roots(others)).isdisjoint(roots([batch])):
            return None
    body = Program.of(own, inlined(body, given))
    rows = Rows(body, axes)
    if rows.obstacle is not None or rows.own_rows:
        return None
    results = [rows.axis[y] for y in rows.program.outputs]
    if results[:carries] != axes[:carries]:
        return None

    elements = sum(math.prod(filter(None, x.shape)) for x in body.nodes if x.inputs)
    work = batch * scan.inputs[carries].sizes[0] * (weights + _ELEMENT_WORK * elements)
    return Sharing(
        batch,
        maximum(minimum(batch // _FEWEST_ROWS, work // _LEAST_WORK), 1),
        body,
        [None if axis is None else axis + (i in stepped) for i, axis in enumerate(axes)],
        [axis + (i >= carries) for i, axis in enumerate(results)],
    )
