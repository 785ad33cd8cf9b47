"""Helpers that several test modules share."""

import ctypes.util
import functools
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import nnops
from nnops import kernels

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
ENGINES = ("exact", "tensorflow", "torch")
TRAINING_ENGINES = ENGINES
# Halves TensorFlow's start in a child process: it imports Keras, SciPy and matplotlib if it can.
QUICK_START = "import gc, sys; gc.set_threshold(200_000); sys.modules['keras'] = None; "


def require_engine(name):
    if name != "exact":
        pytest.importorskip(name)
    elif not kernels.available():
        pytest.skip("the C kernel is not built")
    nnops.configure(engine=name)
    return name


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    assert a.tobytes() == b.tobytes(), f"{np.sum(a != b)} of {a.size} elements differ"


def flush_denormals():
    """Put this thread's floating-point unit in the mode that some libraries leave it in."""
    libm, environment = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    word, bits = (7, 0x8040) if platform.machine() == "x86_64" else (0, 1 << 24)
    libm.fegetenv(environment)
    environment[word] |= bits
    libm.fesetenv(environment)
    assert np.float32(1e-30) * np.float32(1e-10) == 0


def script_arguments(path):
    """Python's arguments to run the script at `path`, which needs no Keras."""
    return ["-c", f"{QUICK_START}import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"]


def run_python(code, *args, cwd=None, quick_start=False, **env):
    """Run `code` in a new process that can import nnops, and return what it printed."""
    code = (f"{QUICK_START}\n" if quick_start else "") + textwrap.dedent(code)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, **env},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@functools.cache
def cudnn_cases():
    """The cases that real cuDNN computed, as `{name: {array name: array}}`."""
    cases = {}
    with np.load(DATA / "cudnn_cases.npz") as arrays:
        for key in arrays.files:
            name, array = key.split("/")
            cases.setdefault(name, {})[array] = arrays[key]
    return cases
