"""Builds the C kernel. The package's metadata is in setup.cfg."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

SOURCES = Path("nnops/kernels/csrc")

# These come after the user's CFLAGS. The first two keep the bits portable; the next two only let
# the compiler vectorise, and change no result.
FLAGS = [
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-schedule-insns",  # on Arm, GCC would spill the product's accumulators
    "-Wno-ignored-optimization-argument",  # Clang has no use for that flag
    "-O3",
    "-g0",
    "-std=gnu11",
    "-fvisibility=hidden",
    "-pthread",
]
ZIG_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}


class BuildWithZig(build_ext):
    """For Windows, where pyproject.toml has pip fetch the Clang that comes with Zig.

    MSVC has no vector extensions, and would ignore the flags on which the bits depend.
    """

    def build_extension(self, extension: Extension) -> None:
        if self.plat_name not in ZIG_TARGETS:
            raise PlatformError(f"the kernel cannot be built for {self.plat_name}")
        target = Path(self.get_ext_fullpath(extension.name))
        built = Path(self.build_temp, target.name)  # the linker leaves other files beside it
        for file in built, target:
            file.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGETS[self.plat_name]]
        command += [*extension.extra_compile_args, *extension.sources]
        command += [f"-I{folder}" for folder in self.include_dirs]
        command += [f"-L{folder}" for folder in self.library_dirs if Path(folder).is_dir()]
        if subprocess.run([*command, "-lpython3", "-shared", "-s", "-o", built]).returncode:
            raise CompileError("`python -m ziglang cc` failed")
        self.copy_file(str(built), str(target))


kernel = Extension(
    "nnops.kernels._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # with no compiler, nnops still installs and runs on TensorFlow
)

if __name__ == "__main__":
    setup(
        ext_modules=[kernel],
        cmdclass={"build_ext": BuildWithZig} if sys.platform == "win32" else {},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
