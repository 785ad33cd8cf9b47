"""The examples' quick modes, on IDX files that the test writes."""

import gzip
import importlib
import re
import struct
import sys

import numpy as np
import pytest
from support import ROOT

from nnops import nnet as N

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def idx_folder(tmp_path_factory):
    """Noise, with a bright row whose place is the class."""
    folder, random = tmp_path_factory.mktemp("idx"), np.random.RandomState(0)
    for prefix, count, ending in (("train", 1200, ".gz"), ("t10k", 100, "")):
        classes = random.randint(4, size=count).astype(np.uint8)
        images = random.randint(60, size=(count, 8, 8)).astype(np.uint8)
        images[np.arange(count), 2 * classes] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", classes)):
            data = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            with (gzip.open if ending else open)(
                folder / f"{prefix}-{name}-ubyte{ending}", "wb"
            ) as f:
                f.write(data + array.tobytes())
    return folder


@pytest.fixture
def example(monkeypatch, capfd, quick_engine):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", *map(str, arguments)])
        assert not importlib.import_module(name).main()
        return capfd.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "name"), [([], "cnn"), (["--rnn"], "gru")])
def test_image_classifier(example, idx_folder, tmp_path, flags, name):
    printed = example("image_classifier", "--data", idx_folder, "--output", tmp_path, *flags)
    accuracy = float(re.search(r"Test accuracy: (.*)", printed)[1])
    assert accuracy > 0.9 and "gradient_norm" in printed and "confusion_matrix" in printed
    images, classes = sys.modules["image_classifier"].read_split(idx_folder, "t10k", None)
    logits = N.deserialize(tmp_path / f"{name}.nnops.2")(images)
    assert np.mean(logits.argmax(1) == classes) == pytest.approx(accuracy)


@pytest.mark.parametrize("loss", ["ce", "log", "mse", "huber"])
def test_vae(example, idx_folder, tmp_path, loss):
    image = pytest.importorskip("matplotlib.image")
    printed = example("vae", "--data", idx_folder, "--loss", loss, "--output", tmp_path / "v.png")
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first
    picture = image.imread(tmp_path / "v.png")[..., 0]
    assert picture.shape == (64, 64) and not np.array_equal(picture[:8, :8], picture[8:16, :8])


def test_char_lm(example, tmp_path):
    (tmp_path / "text").write_text("The café is open. " * 2200, "utf-8")
    arguments = ["--text", tmp_path / "text", "--output", tmp_path / "lm", "--temperature", 0]
    assert "The café is open. " * 5 in example("char_lm", *arguments)
    assert N.deserialize(tmp_path / "lm")["vocabulary"] == sorted(set("The café is open."))
    assert len(sys.modules["char_lm"].python_reference()) > 100_000


def test_forecast(example, tmp_path):
    for package in ("pandas", "statsmodels", "matplotlib"):
        pytest.importorskip(package)
    printed = example("forecast", "--output", tmp_path / "out")
    errors = dict(re.findall(r"Test error of (.*): (\S+)", printed))
    assert min(errors, key=lambda name: float(errors[name])) == "model" and len(errors) == 3
    assert (tmp_path / "out" / "forecast.png").stat().st_size
    sea = sys.modules["statsmodels"].__path__[0] + "/datasets/elnino/elnino.csv"
    latest = np.loadtxt(sea, delimiter=",", skiprows=1)[-2:, 1:].reshape(1, 24, 1)
    degrees = N.deserialize(tmp_path / "out" / "forecast.nnops")(latest)
    assert str(degrees.round(2)) in printed and degrees.min() > 20 and degrees.max() < 29
