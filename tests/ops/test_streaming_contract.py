"""Every op with a time axis streams to the bits of the whole sequence, unless it looks ahead."""

import numpy as np
import pytest
from cases import CASES
from support import assert_same_bits, require_engine

from nnops import nnet as N
from nnops.errors import ArgumentError
from nnops.graph.traversal import leaves

STEPS, CUTS = 12, [0, 1, 2, 2, 5, 6]
SEQUENCES = [c for c in CASES if {0, 1} <= set(c.free) and not c.name.startswith("stream")]


def starts_alike(op, x, axis):
    """Whether the start of each result is decided by the start of the sequence."""
    op.reset_states()
    whole = leaves(op(x))
    for steps in range(5, STEPS):
        op.reset_states()
        for part, y in zip(leaves(op(x.take(range(steps), axis))), whole, strict=True):
            if not np.array_equal(part, y[tuple(map(slice, part.shape))]):
                return False
    return True


@pytest.mark.parametrize("case", SEQUENCES, ids=lambda case: case.name)
def test_an_op_streams_or_is_refused_by_name(case):
    require_engine("exact")
    op, axis = case.build(), 1 - case.batch_axis
    x = case.input(shape=[STEPS if i == axis else n for i, n in enumerate(case.shape)])
    stream = N.Stream(op, axis)
    try:
        chunks = [leaves(stream(chunk)) for chunk in np.split(x, CUTS, axis)]
    except ArgumentError as error:
        refusal = str(error)
    else:
        op.reset_states()
        for parts, y in zip(zip(*chunks, strict=True), leaves(op(x)), strict=True):
            along = [i for i, n in enumerate(parts[0].shape) if n != y.shape[i]]
            assert_same_bits(np.concatenate(parts, *along) if along else parts[-1], y)
        return
    assert f"cannot stream {op.name}" in refusal
    assert not starts_alike(op, x, axis)
