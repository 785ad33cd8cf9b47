"""What a tensor and an op offer at a prompt or in a notebook."""

from xml.etree import ElementTree

import numpy as np
import pytest
from support import randn

import nnops
from nnops import backend as K
from nnops import nnet as N


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape((2, 12)),
        lambda x: x.reshape(-1),
        lambda x: x.sum(),
        lambda x: x.mean(axis=(0, 2), keepdims=True),
        lambda x: x.max(1),
        lambda x: x.min(axis=-1),
        lambda x: x.astype("int32"),
    ],
)
def test_methods_match_numpy(use):
    x = randn(2, 3, 4) * 5
    np.testing.assert_allclose(use(K.variable(x)).numpy(), use(x), rtol=1e-5, strict=True)


def test_only_numpy_and_item_compute():
    w, x = K.variable([1.0, 2.0]), K.placeholder((None, 2), name="x")
    total = (w * 2).sum()
    assert total.item() == 6 and type(total.item()) is float
    w.numpy()[:] = 0
    K.set_value(w, w.numpy() + 1)
    assert total.item() == 10 and repr(total) == "<sum () float32>"
    assert x.reshape(K.shape(x)[0], 1, 2).shape == x[:, None].shape
    with pytest.raises(nnops.ArgumentError, match="'x'"):
        (x + w).numpy()
    with pytest.raises(nnops.ShapeError, match="one element"):
        w.item()


def test_a_notebook_shows_a_table_and_one_summary(capsys):
    model = N.Sequence([N.Dense(3, name="a<b")])
    model(randn(1, 2))
    page = ElementTree.fromstring(f"<div>{model._repr_html_()}</div>")
    assert [row[0].text.strip() for row in page.iter("tr")] == ["Op", "Sequence", "a<b"]
    text = model.summary()
    assert capsys.readouterr().out == f"{text}\n" and "9 parameters" in text and not repr(text)
