"""An `Initializer` around a user's function is that function, whatever its name."""

import copy
import pickle

import numpy as np
import pytest

from nnops import backend as K
from nnops import nnet as N
from nnops.errors import UnsavableError


def normal(shape, value=0.0):
    return np.full(shape, value)


def filled(shape, value=0.0):
    return np.full(shape, value)


def through_a_file(op):
    return N.deserialize(N.serialize(op, allow_pickle=True), allow_pickle=True)


def through_a_pickle(op):
    return pickle.loads(pickle.dumps(op))


@pytest.mark.parametrize("draw", [normal, filled])
@pytest.mark.parametrize("copied", [copy.deepcopy, through_a_pickle, through_a_file])
def test_a_copy_of_an_unbuilt_op_draws_from_it(draw, copied):
    op = N.Dense(1, W_init=K.initializers.Initializer(draw, value=7.0))
    assert copied(op)(np.ones((1, 1))).item() == 7


@pytest.mark.parametrize("draw", [normal, filled])
def test_only_a_built_op_saves_without_pickle(draw):
    op = N.Dense(1, W_init=K.initializers.Initializer(draw, value=7.0))
    with pytest.raises(UnsavableError, match="W_init"):
        N.serialize(op)
    op(np.ones((1, 1)))
    assert N.deserialize(N.serialize(op))(np.ones((1, 1))).item() == 7


def test_it_is_not_the_built_in_of_its_name():
    assert K.initializers.Initializer(normal) != K.initializers.normal
