"""Windows builds, under Wine.

The tests of the whole package need a Windows CPython with its headers, Microsoft's ucrtbase.dll
(Wine's lacks functions that NumPy calls), NumPy, xxhash, rich and pytest.
NNOPS_WINDOWS_PYTHON names its folder, and .ci/run shows how to make one.
"""

import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from kernel_builds import MINGW, PINNED, STRICT, build_driver, require, run, setup_script
from support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    require("wine")
    environment = os.environ | {
        "WINEPREFIX": str(tmp_path_factory.mktemp("wine")),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,mscoree,mshtml=d",  # and open no dialogs
        "PYTHONPATH": ".",
    }
    # One server for all the runs. Its services would hold the pipes of the run that started them.
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
    try:
        subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, **quiet)
        yield functools.partial(run, "wine", env=environment)
    finally:
        subprocess.run(["wineserver", "--kill"], **quiet)


@pytest.fixture(scope="module")
def windows_python(wine, tmp_path_factory):
    """Runs it in a copy of the checkout, whose kernel is built by setup.py's step for Windows."""
    if "NNOPS_WINDOWS_PYTHON" not in os.environ:
        pytest.skip("NNOPS_WINDOWS_PYTHON is not set")
    pytest.importorskip("ziglang")
    setuptools = pytest.importorskip("setuptools")
    home, copy = Path(os.environ["NNOPS_WINDOWS_PYTHON"]).resolve(), tmp_path_factory.mktemp("copy")
    for name in "nnops", "tests", "tools":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", copy)

    with contextlib.chdir(ROOT):
        kernel = (script := setup_script())["kernel"]
        kernel.extra_compile_args += STRICT
        step = script["BuildWithZig"](setuptools.Distribution({"ext_modules": [kernel]}))
        step.ensure_finalized()
        step.plat_name, step.build_temp, step.build_lib = "win-amd64", copy / "build", str(copy)
        step.include_dirs, step.library_dirs = [home / "include"], [home / "libs"]
        step.build_extension(kernel)
    Path(step.get_ext_fullpath(kernel.name)).rename(copy / "nnops" / "kernels" / "_native.pyd")
    return functools.partial(wine, home / "python.exe", cwd=copy)


def test_mingw_gives_the_same_bits(wine, tmp_path):
    driver = build_driver(tmp_path / "driver.exe", MINGW, *STRICT)
    for isa in "generic", "avx2", "avx512":
        for threads in "1", "2", "7":
            assert wine(driver, isa, threads).split() == PINNED
    assert set(PINNED).isdisjoint(wine(driver, "avx2", "3", "interrupt").split())


@pytest.mark.parametrize("isa, threads", [("generic", 2), ("avx512", 7)])
def test_the_package_loads_trains_saves_and_resumes_to_the_pinned_bits(
    windows_python, isa, threads
):
    settings = {"NNOPS": f"threads={threads}", "NNOPS_ISA": isa}
    printed = windows_python("tools/check_bits.py", env=windows_python.keywords["env"] | settings)
    assert printed.startswith("Windows") and printed.count("OK: ") == 5


def test_the_tests_of_the_kernel_files_locks_and_signals_pass(windows_python):
    chosen = ["tests/kernels", "tests/test_files.py", "tests/training/test_locks_and_signals.py"]
    assert " passed" in windows_python("-m", "pytest", "-q", "-m", "not slow", *chosen)
