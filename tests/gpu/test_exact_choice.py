"""When the exact engine takes the card, and what it says when it cannot. No GPU is needed."""

import functools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import require_engine, run_python

import nnops
from nnops import backend as K
from nnops.engines import choosing
from nnops.engines.exact import cuda
from nnops.errors import EngineError, FallbackWarning

driver = pytest.importorskip("cuda.bindings.driver")
pytest.importorskip("nvidia.cu13")


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    require_engine("exact")
    monkeypatch.setattr(choosing, "_warn_once", functools.cache(choosing._warn_once.__wrapped__))
    nnops.configure(device="gpu")


@pytest.fixture
def usable_card(monkeypatch):
    monkeypatch.setattr(cuda, "obstacle", lambda: None)


def only_warning(dtype="float32"):
    """Of two functions, which must both run on the CPU."""
    x = K.placeholder((), dtype)
    with warnings.catch_warnings(record=True, action="always") as caught:
        functions = [K.function([x], x * n) for n in (2, 3)]
        assert [function(1.5) for function in functions] == [3, 4.5]
    assert [function.implementation["device"] for function in functions] == ["cpu", "cpu"]
    (warning,) = caught
    assert warning.category is FallbackWarning
    return str(warning.message)


@pytest.mark.parametrize("lacking", ["card", "extra"])
def test_with_no_card_or_no_extra_the_cpu_runs_after_one_warning(lacking):
    """Where there is no driver either, the first case is that one."""
    script = """
        import sys, warnings
        if sys.argv[1] == "extra":
            sys.modules["cuda"] = None
        from nnops import backend as K
        with warnings.catch_warnings(record=True, action="always") as caught:
            print([K.eval(K.constant(2.0) * n).item() for n in (1, 2)], len(caught))
        print(caught[0].message)
    """
    printed = run_python(script, lacking, NNOPS="gpu,engine=exact", CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("[2.0, 4.0] 1\na GPU was asked for")
    assert ("pip install" in printed) == (lacking == "extra")


def missing_library(flags):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ({"cuInit": missing_library}, "NVIDIA's driver is not installed"),
        ({"cuInit": lambda flags: (driver.CUresult.CUDA_ERROR_NO_DEVICE,)}, "CUDA_ERROR_NO_DEVICE"),
        ({"cuDeviceGetAttribute": lambda *_: (0, 6)}, "the Card has compute capability 6.6, below"),
        ({"cuDriverGetVersion": lambda: (0, 12040)}, "driver is too old for CUDA 13"),
    ],
    ids=["no driver", "no card", "old card", "old driver"],
)
def test_the_warning_says_what_is_in_the_way(monkeypatch, answers, reason):
    from nnops.kernels.cuda import device

    fine = {"cuInit": 0, "cuDeviceGet": 0, "cuDeviceGetName": b"Card\0", "cuDeviceGetAttribute": 8}
    for name, answer in fine.items():
        monkeypatch.setattr(driver, name, lambda *_, answer=answer: (0, answer))
    for name, function in answers.items():
        monkeypatch.setattr(driver, name, function)
    monkeypatch.setattr(device, "first_device", device.Device)
    monkeypatch.setattr(cuda, "obstacle", cuda.obstacle.__wrapped__)
    nnops.configure(engine="exact")
    assert reason in only_warning()


@pytest.mark.parametrize(
    ("frameworks", "dtype", "chosen"),
    [
        ({}, "float32", ("exact", "gpu")),
        ({"tensorflow": False, "torch": False}, "float32", ("exact", "gpu")),
        ({"tensorflow": False, "torch": True}, "float32", ("torch", "gpu")),
        ({"torch": False}, "float64", ("torch", "cpu")),
    ],
)
@pytest.mark.filterwarnings("ignore:a GPU was asked for")
def test_auto_takes_exact_where_no_framework_can_use_the_card(
    monkeypatch, usable_card, frameworks, dtype, chosen
):
    load = choosing._load
    engines = {name: SimpleNamespace(has_gpu=has.__bool__) for name, has in frameworks.items()}
    monkeypatch.setattr(choosing, "_able_frameworks", lambda program: iter(frameworks))
    monkeypatch.setattr(choosing, "_load", lambda name: engines.get(name) or load(name))
    x = K.placeholder((3,), dtype)
    program = K.function([x], K.gradients(x * x, x)).program()
    assert choosing.choose_engine(program, "auto", "gpu") == chosen


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_floats_still_run_as_in_release_1_and_are_named(usable_card, dtype):
    nnops.configure(engine="exact")
    assert f"float32 on a GPU, got {dtype}; running on the CPU" in only_warning(dtype)


def test_gradients_in_float64_are_refused_by_name(usable_card):
    x = K.variable(np.ones(2), dtype="float64")
    with pytest.raises(EngineError, match="float32 on a GPU, got float64"):
        K.eval(K.gradients(x * x, x), engine="exact")
