"""Running compilers on the kernel's sources, and running what they make."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

# What driver.c prints under version 1 of the arithmetic, and under version 1 of training.
PINNED = ["a44d20a0319a466b", "dd975a02a0954cb5"]
SOURCES = ROOT / "nnops" / "kernels" / "csrc"
BINDINGS = ("module", "call", "plan")  # these need Python's headers
STRICT = ["-Wall", "-Werror"]
# GCC on Windows spills AVX registers with aligned moves, to a stack that it does not align.
MINGW = ["x86_64-w64-mingw32-gcc", "-Wa,-muse-unaligned-vector-move"]


def run(*command, **options):
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def zig(target):
    pytest.importorskip("ziglang")
    return [sys.executable, "-m", "ziglang", "cc", "-target", target]


def setup_script():
    pytest.importorskip("setuptools")
    return runpy.run_path(str(ROOT / "setup.py"))


def build_driver(path, compiler, *flags):
    require(compiler[0])
    sources = [source for source in SOURCES.glob("*.c") if source.stem not in BINDINGS]
    sources.append(Path(__file__).with_name("driver.c"))
    run(*compiler, *setup_script()["FLAGS"], *flags, f"-I{SOURCES}", *sources, "-lm", "-o", path)
    return path
