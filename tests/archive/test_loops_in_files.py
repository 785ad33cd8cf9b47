"""A loop in a file stays within the archive's limits, however the file was made."""

import random

import numpy as np
import pytest
from fuzz_manifest import attempt, attempt_commands, forge, looping_file, mutate, rewire, split
from support import require_engine

from nnops import ArchiveError
from nnops import backend as K
from nnops import nnet as N
from nnops.archive import limits
from nnops.errors import ArgumentError
from nnops.graph import apply, items

X = np.ones((1, 3, 2), "f4")


@pytest.fixture(autouse=True)
def exact(fresh_settings):
    require_engine("exact")


def endless(x, max_steps):
    return K.while_loop(lambda x: K.sum(x) > 0, K.abs, x, max_steps)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: endless(x, 2**62), "the loops of its witness may compute"),
        (lambda x: K.while_loop(K.any, lambda x: endless(x, 2**15), x, 2**15), "may compute"),
        (
            lambda x: K.scan(lambda h, x: (h + x, None), x, K.broadcast_to(1.0, (1, 2**40)))[0],
            "may compute",
        ),
        (lambda x: endless(x, K.cast(K.sum(x) * 1e17, "int64")), "length depends on data"),
    ],
)
def test_a_witness_cannot_loop_without_end(function, message):
    with pytest.raises(ArchiveError, match=message):
        N.serialize(N.Lambda(function), witness=X)


def test_a_bound_may_follow_the_inputs_size():
    saved = N.serialize(N.Lambda(lambda x: endless(-x, 2 * K.shape(x)[1])), witness=X)
    assert (N.deserialize(saved)(X) == -1).all()


def test_loops_count_in_the_expansion(monkeypatch):
    plain, looping = N.Lambda(K.sin), N.Lambda(lambda x: endless(x, 1))
    looping(plain(X))
    monkeypatch.setattr(limits, "MAX_EXPANSION", 500)
    N.serialize(plain)
    with pytest.raises(ArchiveError, match="expand to"):
        N.serialize(looping)


def test_nesting_is_bounded():
    def nested(depth):
        return K.cond(True, lambda: nested(depth - 1), lambda: 0.0) if depth else K.constant(1.0)

    assert K.eval(nested(12)) == 1
    with pytest.raises(ArgumentError, match="nested at most 12 deep"):
        K.eval(nested(13))


def test_branches_that_share_a_body_cannot_multiply_it():
    y, condition = K.constant(1.0), K.constant(True)
    for _ in range(1000):
        y = K.identity(y)
    for _ in range(12):  # No step says that `y` is outside, so each side holds all of it.
        (y,) = items(apply("branch", condition, y, y, results=1))
    with pytest.raises(ArgumentError, match="share the nodes of their bodies"):
        K.eval(y)


def test_mutated_loops_load_or_are_refused(tmp_path):
    original, rng, loaded = tmp_path / "loops.nnops", random.Random(0), 0
    original.write_bytes(looping_file())
    manifest, tensors = split(original.read_bytes())
    for change in [mutate, rewire] * 10:
        if attempt(data := forge(change(manifest, rng), tensors)):
            attempt_commands(data, original, tmp_path / "mutant.nnops")
            loaded += 1
    assert 0 < loaded < 20
