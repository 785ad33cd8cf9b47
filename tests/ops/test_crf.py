"""The CRF against an enumeration of all paths."""

import itertools

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import nnet as N
from nnops.errors import DTypeError, ShapeError

# Whole; padded at the end, in front and in the middle; one step; none.
REAL = np.array([[1] * 4, [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 1], [0, 0, 1, 0], [0] * 4], bool)
SCORES, TAGS = randn(6, 4, 3), np.random.default_rng(0).integers(0, 3, (6, 4))


def built():
    (crf := N.CRF(3))(SCORES)
    K.set_value(crf.parameters, [randn(*p.shape, seed=i + 1) for i, p in enumerate(crf.parameters)])
    return crf


def enumerated(crf, tags):
    """The best paths, the loss, and its gradients: each term's expected count less the true one."""
    terms = [x.astype(float) for x in (SCORES, *K.get_value(crf.parameters))]
    best, loss, slopes = np.zeros_like(tags), 0, [np.zeros_like(x) for x in terms]
    for row in np.flatnonzero(REAL.any(1)):
        steps = np.flatnonzero(REAL[row])
        paths = list(itertools.product(range(3), repeat=len(steps)))
        places = [[(row, steps, p), (p[:-1], p[1:]), p[0], p[-1]] for p in map(np.array, paths)]
        totals = np.array(
            [sum(x[at].sum() for x, at in zip(terms, own, strict=True)) for own in places]
        )
        chances = np.exp(totals) / np.exp(totals).sum()
        best[row, steps], true = paths[totals.argmax()], paths.index(tuple(tags[row, steps]))
        loss -= np.log(chances[true]) / len(tags)
        chances[true] -= 1
        for own, share in zip(places, chances / len(tags), strict=True):
            for slope, at in zip(slopes, own, strict=True):
                np.add.at(slope, at, share)
    return [best, loss, *slopes]


def results(crf, tags):
    inputs = K.placeholder((None, None, 3)), K.placeholder((None, None), "int32")
    scores = N.Masking()(inputs[0], step_mask=REAL)
    loss = crf.loss(scores, inputs[1])
    run = K.function(inputs, [crf(scores), loss, *K.gradients(loss, [inputs[0], *crf.parameters])])
    return run(np.where(REAL[..., None], SCORES, np.nan), np.where(REAL, tags, -100))


def test_it_matches_enumeration_wherever_the_padding_lies(engine):
    crf = built()
    for ours, theirs in zip(results(crf, TAGS), enumerated(crf, TAGS), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_minus_infinity_forbids_a_transition_and_a_start():
    require_engine("exact")
    crf = built()
    K.set_value(crf.transitions, np.where([0, 0, 1], -np.inf, K.get_value(crf.transitions)))
    K.set_value(crf.start, [0, 1, -np.inf])
    for ours, theirs in zip(results(crf, TAGS % 2), enumerated(crf, TAGS % 2), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)
    assert results(crf, TAGS * 0 + 2)[1] == np.inf


def test_a_given_mask_and_a_loaded_op_give_the_same_loss():
    require_engine("exact")
    crf = built()
    loaded = N.deserialize(N.serialize(crf))
    assert_same_bits(K.eval(loaded.loss(SCORES, TAGS, REAL)), results(crf, TAGS)[1])
    whole = K.eval(crf.loss(SCORES[:1], TAGS[:1]))
    assert_same_bits(whole, K.eval(crf.loss(SCORES[:1], TAGS[:1], REAL[:1])))


def test_a_saved_model_finds_a_mask_that_its_graph_was_built_without():
    require_engine("exact")
    crf, inputs = built(), [K.placeholder((None, None, 3)), K.placeholder((None, None), "int64")]
    loaded = N.deserialize(N.serialize(N.Model(inputs, crf.loss(*inputs))))
    assert_same_bits(loaded([SCORES, TAGS], step_mask=REAL), results(crf, TAGS)[1])


def test_transposed_tags_are_refused_as_it_runs(engine):
    inputs = [K.placeholder((None, None, 3)), K.placeholder((None, None), "int64")]
    with pytest.raises(ShapeError, match="tagger"):
        K.function(inputs, N.CRF(3, name="tagger").loss(*inputs))(SCORES, TAGS.T)


def test_errors_name_the_op():
    crf = N.CRF(3, name="tagger")
    with pytest.raises(ShapeError, match=r"tagger.* put Dense\(3\) before it"):
        crf.loss(randn(6, 4, 5), TAGS)
    with pytest.raises(ShapeError, match="tagger expects tags from 0 to 2"):
        K.eval(crf.loss(SCORES, TAGS + 1))
    with pytest.raises(ShapeError, match=r"tagger.* expects tags of shape \(6, 4\)"):
        crf.loss(SCORES, TAGS[:, :3])
    with pytest.raises(ShapeError, match="tagger.* expects a step_mask of shape"):
        crf.loss(SCORES, TAGS, REAL.T)
    with pytest.raises(DTypeError, match="tagger.* expects integer tags"):
        crf.loss(SCORES, TAGS * 1.0)
