"""Other builds of the same source: under a sanitizer, for Arm and macOS, and with no compiler."""

import os
import platform
import shutil
import sys
import sysconfig
import zipfile

import pytest
from kernel_builds import PINNED, SOURCES, STRICT, build_driver, require, run, setup_script, zig
from support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_random_odd_shapes_are_clean_under_address_sanitizer(tmp_path):
    driver = build_driver(tmp_path / "driver", ["cc"], "-Og", "-fsanitize=address")
    for isa, threads in [("generic", "2"), ("avx2", "1"), ("avx2", "7"), ("avx512", "3")]:
        assert run(driver, isa, threads).split() == PINNED
    for threads in ("1", "3"):
        assert set(PINNED).isdisjoint(run(driver, "avx2", threads, "interrupt").split())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates Arm on x86-64")
@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_arm_gives_the_same_bits(tmp_path, name):
    require("qemu-aarch64")
    compiler = zig("aarch64-linux-musl") if name == "clang" else ["aarch64-linux-gnu-gcc"]
    driver = build_driver(tmp_path / "driver", compiler, "-O2", "-static", *STRICT)
    assert run("qemu-aarch64", driver, "generic", "2").split() == PINNED


def test_the_module_compiles_and_links_for_macos_on_arm(tmp_path):
    """With this Python's headers, of which the stable ABI's part is the same there."""
    flags = [*setup_script()["FLAGS"], *STRICT, "-isystem", sysconfig.get_path("include")]
    flags += ["-shared", "-undefined", "dynamic_lookup", "-o", tmp_path / "module.so"]
    run(*zig("aarch64-macos"), *flags, *SOURCES.glob("*.c"))
    built = (tmp_path / "module.so").read_bytes()
    assert built.startswith(bytes.fromhex("cffaedfe 0c000001")) and b"_PyInit__native" in built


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
        nnops.engines.choosing._FRAMEWORKS = ()  # as in the small install
        try:
            K.eval(K.variable(1.0) + 2)
        except nnops.MissingPackageError as error:
            print(error)
    """
    printed = run_python(script, cwd=site, quick_start=True, PYTHONPATH=str(site))
    *engines, warning, refusal, with_no_framework = printed.splitlines()
    assert engines == ["tensorflow loop"] * 2
    assert "without its C kernel" in warning
    assert "needs the C kernel" in refusal
    assert "C kernel, which is missing" in with_no_framework and "checkout" in with_no_framework
