"""Other builds of the same source: under sanitizers, for Arm, and with no compiler at all."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, run_python

# What driver.c prints under version 1 of the arithmetic, and under version 1 of training.
PINNED = "a44d20a0319a466b"
PINNED_TRAINING = "dd975a02a0954cb5"
SOURCES = ROOT / "nnops" / "kernels" / "csrc"
BINDINGS = ("module", "call", "plan", "program", "entries", "arena")  # the driver needs none


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.strip()


def build_driver(folder, compiler, *flags):
    pytest.importorskip("setuptools")
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    sources = [path for path in SOURCES.glob("*.c") if path.stem not in BINDINGS]
    sources.append(Path(__file__).with_name("driver.c"))
    release = runpy.run_path(str(ROOT / "setup.py"))["FLAGS"]
    run(compiler, *release, *flags, f"-I{SOURCES}", *sources, "-lm", "-o", folder / "driver")
    return folder / "driver"


def test_random_odd_shapes_are_clean_under_address_sanitizer(tmp_path):
    driver = build_driver(tmp_path, "cc", "-Og", "-fsanitize=address")
    for isa, threads in [("generic", "2"), ("avx2", "1"), ("avx2", "7"), ("avx512", "3")]:
        assert run(driver, isa, threads).split() == [PINNED, PINNED_TRAINING]
    for threads in ("1", "3"):
        assert {PINNED, PINNED_TRAINING}.isdisjoint(
            run(driver, "avx2", threads, "interrupt").split()
        )


def test_arm_gives_the_same_bits(tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64 on x86-64")
    driver = build_driver(tmp_path, "aarch64-linux-gnu-gcc", "-O2", "-static", "-Wall", "-Werror")
    assert run("qemu-aarch64", driver, "generic", "2").split() == [PINNED, PINNED_TRAINING]


def test_an_install_without_a_compiler_runs_on_tensorflow_and_warns_once(tmp_path):
    pytest.importorskip("setuptools")
    pytest.importorskip("tensorflow")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "nnops", source / "nnops", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    run(sys.executable, "-c", build, cwd=source, env={**os.environ, "CC": str(tmp_path / "none")})
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)

    script = """
        import sys, warnings
        import numpy as np
        # An editable install would otherwise find the checkout's kernel.
        sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import nnops
        from nnops import backend as K

        x = K.placeholder((None, 4, 3))
        y = K.cudnn_rnn(x, 5, "gru")[0]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in K.function(x, y), K.function(x, K.gradients(y, x)):
                assert function(np.ones((2, 4, 3))).any()
                print(function.engine, function.implementation["rnn"])
        print(*(w.message for w in caught if w.category is nnops.FallbackWarning), sep="\\n")
        try:
            K.eval(K.variable(1.0) + 1, engine="exact")
        except nnops.EngineError as error:
            print(error)
    """
    printed = run_python(script, cwd=site, quick_start=True, PYTHONPATH=str(site))
    *engines, warning, refusal = printed.splitlines()
    assert engines == ["tensorflow loop"] * 2
    assert "without its C kernel" in warning
    assert "needs the C kernel" in refusal
