import warnings

import pytest
from support import randn, require_engine

from nnops import backend as K
from nnops import kernels, training
from nnops import nnet as N


def train(path, epochs):
    X, Y = K.placeholder((None, 3)), K.placeholder((None, 2))
    data, loss = (randn(8, 3), randn(8, 2)), K.losses.mean_squared_error
    options = {"epochs": epochs, "checkpoint": path, "resume": True, "verbose": 0}
    return training.train(X, Y, N.Dense(2)(X), data, objectives=loss, **options).loop


def test_resuming_on_exact_warns_only_under_another_version(tmp_path, monkeypatch):
    require_engine("exact")
    train(tmp_path / "run", 1)
    with warnings.catch_warnings(action="error"):
        train(tmp_path / "run", 2)
    old = kernels.TRAINING_VERSION
    monkeypatch.setattr(kernels, "TRAINING_VERSION", old + 1)
    with pytest.warns(RuntimeWarning, match=f"under version {old}, .* uses version {old + 1}"):
        assert train(tmp_path / "run", 3).step == 3


def test_resuming_on_exact_from_another_engine_warns(tmp_path):
    require_engine("torch")
    train(tmp_path / "run", 1)
    require_engine("exact")
    with pytest.warns(RuntimeWarning, match="trained on another engine"):
        train(tmp_path / "run", 2)
