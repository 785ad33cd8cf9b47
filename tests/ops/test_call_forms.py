"""A loaded op takes each argument by position or by keyword, as the original does."""

import pickle

import numpy as np
import pytest
from fuzz_manifest import forge, split
from op_samples import Streaming, X, reloaded
from support import assert_same_bits

import nnops
from nnops import backend as K
from nnops import nnet as N

A, B, LENGTHS = X[::-1], X * X, np.array([6, 1, 0, 3])


def mix(X, b, a=None, scale=2.0, *rest, shift=0):
    return (X - b if a is None else X - b / (a + 9)) * scale + shift + sum(rest)


class Mix(N.NNOps):
    def _apply(self, X, b, a=None, scale=2.0, *rest, shift=0):
        return mix(X, b, a, scale, *rest, shift=shift)


# The calls in each list mean the same.
SPELLINGS = [
    [((B,), {}), ((), {"b": B}), ((B, None, 2.0), {"shift": 0}), ((), {"scale": 2.0, "b": B})],
    [((B, A), {}), ((B,), {"a": A}), ((), {"a": A, "b": B})],
    [((B, None, 3), {"shift": A}), ((), {"shift": A, "scale": 3, "b": B})],
    [((B, A, 2.0, A), {}), ((B, A, 2.0, A), {"shift": 0})],
]


@pytest.mark.parametrize("make", [Mix, lambda: N.Lambda(mix)])
@pytest.mark.parametrize("calls", SPELLINGS)
def test_any_spelling_of_a_saved_call_is_taken(make, calls):
    for args, kwargs in calls:
        op = make()
        expected = op(X, *args, **kwargs)
        twin = pickle.loads(pickle.dumps(reloaded(reloaded(op))))
        for args, kwargs in calls:
            assert_same_bits(twin(X, *args, **kwargs), expected)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((B,), {"b": B}), ((B, None, 2), {}), ((), {"a": B}), ((B, None, 2.0, 0), {}), ((), {})],
)
def test_a_call_that_means_something_else_is_refused(args, kwargs):
    (op := Mix())(X, B)
    with pytest.raises(nnops.ArgumentError, match="saved as a trace"):
        reloaded(op)(X, *args, **kwargs)


def test_a_positional_only_argument_is_not_a_keyword():
    op = N.Lambda(lambda x, b=1, /, **more: x * b + more.get("b", 0))
    y = op(X, 3)
    assert_same_bits(reloaded(op)(X, 3), y)
    with pytest.raises(nnops.ArgumentError, match="saved as a trace"):
        reloaded(op)(X, b=3)


def test_a_container_gives_by_keyword_what_was_saved_by_position():
    op = Streaming(2)
    y = op(X, None, None, LENGTHS)
    op.reset_states()
    assert_same_bits(N.Sequence([reloaded(op)])(X, lengths=LENGTHS), y)
    assert_same_bits(reloaded(op)(X, None, None, LENGTHS.tolist()), y)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_subclass_of_model_takes_its_inputs_as_a_model_does(by_name):
    class Gap(N.Model):
        def __init__(self):
            a, b = K.placeholder((None, 6, 3)), K.placeholder((None, 6, 3))
            super().__init__({"a": a, "b": b} if by_name else [a, b], a - b)

    args = [{"b": B, "a": A}] if by_name else [A, B]
    (op := Gap())(*args)
    assert_same_bits(reloaded(reloaded(op))(*args), A - B)


def test_a_file_without_parameters_takes_only_what_was_saved():
    y = (op := Mix())(X, B)
    manifest, tensors = split(N.serialize(op))
    for key in ("positional", "defaults"):
        del manifest["objects"][-1]["code"]["$traced"][key]
    twin = N.deserialize(forge(manifest, tensors))
    assert_same_bits(twin(X, B), y)
    with pytest.raises(nnops.ArgumentError, match="saved as a trace"):
        twin(X, b=B)


def test_repeated_calls_on_a_list_of_arrays_read_each_list_afresh():
    a, b = K.placeholder((None, 2)), K.placeholder((None, 2))
    difference, x = N.Model([a, b], a - b), np.ones((3, 2), np.float32)
    for scale in (1, 2, 3):
        assert (difference([x, x * scale]) == 1 - scale).all()
    assert difference([x, x.astype(np.float64)]).dtype == np.float32
    assert difference([x[:1], x[:1]]).shape == (1, 2)
