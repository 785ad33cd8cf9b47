"""`Normalize`, against scikit-learn's scaler."""

import numpy as np
import pytest
from support import assert_same_bits, randn

import nnops
from nnops import nnet as N
from nnops import training

TABLE = randn(90_000, 3) * [1, 50, 0] + [1e4, -3, 0.1]  # more than one chunk
SEQUENCES = np.split(TABLE[:100], [3, 40, 41])
PADDED, LENGTHS = training.pad_sequences(SEQUENCES, np.nan)


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (lambda: [TABLE], None),
        (lambda: [TABLE.reshape(-1, 10, 3)], None),
        (lambda: [pytest.importorskip("pandas").DataFrame(TABLE)], None),
        (lambda: [iter(np.split(TABLE, [1, 500]))], None),
        (lambda: [SEQUENCES], 100),
        (lambda: [PADDED, LENGTHS], 100),
    ],
)
def test_adapt_matches_scikit_learn(arguments, rows):
    scaler = pytest.importorskip("sklearn.preprocessing").StandardScaler().fit(TABLE[:rows])
    op = N.Normalize().adapt(*arguments())
    np.testing.assert_allclose(op.mean.numpy(), scaler.mean_, rtol=1e-7)
    np.testing.assert_allclose(op.deviation.numpy(), scaler.scale_, rtol=1e-7)
    np.testing.assert_allclose(op(TABLE[None, :9])[0], scaler.transform(TABLE[:9]), atol=2e-3)
    assert not op.parameters


@pytest.mark.parametrize("columns", [1, [1]])
def test_the_transpose_undoes_it_and_follows_a_later_adapt(columns):
    scale, x = N.Normalize(), randn(4, 6)
    model = N.Sequence([N.Dense(6), scale.T])  # a forecast of six steps
    scale.adapt(TABLE[:5, columns])
    model(x)
    scale.adapt(TABLE[:, columns])
    expected = model[0](x) * TABLE[:, 1].std() + TABLE[:, 1].mean()
    np.testing.assert_allclose(model(x), expected, rtol=1e-5, atol=1e-5)
    assert_same_bits(N.deserialize(N.serialize(model))(x), model(x))


def test_bad_data_changes_nothing():
    op = N.Normalize().adapt(TABLE[:9])
    before = op(TABLE[:2])
    for data, message in [
        (PADDED, "NaN in row 0, step 3"),
        (TABLE[:, :2], "3 features"),
        ([], "empty"),
    ]:
        with pytest.raises(nnops.NNOpsError, match=message):
            op.adapt(data)
    assert_same_bits(op(TABLE[:2]), before)
    with pytest.raises(nnops.ShapeError, match="expects 3 input features"):
        op(TABLE[:, :1])
