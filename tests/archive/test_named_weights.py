"""`state_dict` and `load_weights`."""

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops import nnet as N

X = randn(2, 5, 4)


class Blocks(N.NNOps):
    def __init__(self, units):
        super().__init__()
        self.blocks = [N.Sequence([N.Dense(4), N.BatchNorm(), N.Dropout(0.1)]) for _ in range(2)]
        self.heads = {"main": N.Dense(units)}

    def _apply(self, X):
        return self.heads["main"](self.blocks[1](self.blocks[0](X)))


def built(op):
    op(X)
    return op


def tied():
    dense = built(N.Dense(4))
    return N.Sequence([dense.T, N.Dense(4), dense])


def as_graph():
    x = K.placeholder((None, 5, 4))
    return N.Model(x, N.Bidirectional(N.LSTM(2))(N.Dense(3)(x)) * K.variable(2.0))


@pytest.mark.parametrize("make", [lambda: Blocks(3), tied, as_graph])
@pytest.mark.parametrize("form", [N.state_dict, N.serialize, lambda op: op])
def test_keys_are_the_files_and_restore_the_op(make, form):
    source, op = built(make()), built(make())
    values, stored = N.state_dict(source), safetensors.numpy.load(N.serialize(source))
    assert len(values) == len(source.variables)
    for key, value in values.items():
        assert_same_bits(value, stored[key])
    assert N.load_weights(op, form(source)) == (list(values), [], [], [])
    assert_same_bits(op(X, training=True), source(X, training=True))


def test_nothing_is_assigned_unless_all_fits(tmp_path):
    source, op = built(Blocks(3)), built(Blocks(2))
    before, path = op(X), N.serialize({"model": source, "epoch": 3}, tmp_path / "source")
    with pytest.raises(nnops.IncompatibleWeightsError, match=r"heads/main/W .*\(4, 3\).*strict"):
        N.load_weights(op, path)
    assert_same_bits(op(X), before)

    values = N.state_dict(source) | {"extra": np.ones(1), "blocks/0/ops/0/W": "text"}
    del values["blocks/0/ops/0/b"]
    result = N.load_weights(op, values, strict=False)
    assert (result.missing, result.unexpected) == (["blocks/0/ops/0/b"], ["extra"])
    assert result.mismatched == ["blocks/0/ops/0/W", "heads/main/W", "heads/main/b"]
    assert_same_bits(op.blocks[1](X), source.blocks[1](X))


def test_values_are_copies_and_need_a_built_op():
    op = built(N.Dense(2))
    N.state_dict(op)["b"] += 1
    assert not op.b.numpy().any()
    with pytest.raises(nnops.ArgumentError, match="to be built"):
        N.load_weights(N.Dense(2), op)
    with pytest.raises(nnops.ArgumentError, match="2 ops"):
        N.load_weights(op, N.serialize([op, op.T]))
