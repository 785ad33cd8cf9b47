"""No op may make data-parallel workers gather their rows. tests/distributed checks the numbers."""

import warnings
from types import SimpleNamespace

import pytest
from cases import CASES

import nnops
from nnops import backend as K
from nnops.graph.passes.partition import partition
from nnops.graph.traversal import leaves

TEAM = SimpleNamespace(rank=1, size=2, all_sum=print)  # nothing is run


@pytest.mark.parametrize("case", [c for c in CASES if not c.batch_axis], ids=lambda c: c.name)
def test_training_needs_only_sums_over_the_workers(case):
    sample = case.input()
    x = K.placeholder(
        [None if i in case.free else n for i, n in enumerate(case.shape)], sample.dtype
    )
    keywords = {name: K.placeholder((None,), "int32") for name in case.keywords(sample)}
    op = case.make()
    loss = sum([K.mean(y * y) for y in leaves(op(x, **keywords))] + op.losses)
    gradients = K.gradients(loss, op.parameters if case.ids else [x, *op.parameters])
    program = K.function([x, *keywords.values()], gradients, training=True).program()
    with warnings.catch_warnings():
        warnings.simplefilter("error", nnops.FallbackWarning)
        split = partition(program, TEAM)
    assert [y.spec for y in split.outputs] == [y.spec for y in program.outputs]
