"""Compiling a kernel with NVRTC, which needs no GPU, and keeping the result on disk."""

import functools
import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from nnops import files
from nnops.errors import EngineError, FallbackWarning
from nnops.kernels.runtime import native

_HERE = Path(__file__).parent
_SHARED_WITH_THE_CPU = ("activations", "elementary", "equations", "integers", "operations")
# The first four give IEEE arithmetic, with no operations contracted.
_OPTIONS = (
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),
    *("--std=c++20", "--device-int128", "--device-as-default-execution-space"),
)


class Source(NamedTuple):
    """A kernel, which is a struct of `words` arguments: its type, and the code that defines it."""

    code: str
    type: str
    words: int

    @property
    def name(self) -> str:
        return f"run_{self.type.partition('<')[0]}"

    @property
    def text(self) -> str:
        return f"{self.code}\nKERNEL({self.name}, {self.words}, {self.type})\n"


def machine_code(source: Source, architecture: int) -> bytes:
    """The kernel's code for cards of one compute capability, such as 90."""
    key = hashlib.sha256(f"{_fingerprint()} {architecture} {source.text}".encode()).hexdigest()
    path = _cache_folder() / f"{key}.kernel"
    with suppress(OSError):
        digest, _, code = path.read_bytes().partition(b"\n")
        if digest == _digest(code):  # the driver crashes on damaged code
            return code
    code = compiled(source, architecture)
    try:
        files.write(path, [_digest(code), b"\n", code])
    except OSError:
        message = f"cannot keep GPU kernels in {path.parent}, so each process compiles them again"
        warnings.warn(f"{message}; set XDG_CACHE_HOME to a writable folder", FallbackWarning, 1)
    return code


def compiled(source: Source, architecture: int) -> bytes:
    names, texts = ([x.encode() for x in xs] for xs in zip(*_headers().items(), strict=True))
    options = [x.encode() for x in (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")]
    program = _result(
        nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_result(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise EngineError(f"cannot compile {source.type} for the GPU: {log[:-1].decode()}")
        code = bytes(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise EngineError(f"NVRTC failed with {returned[0].name}")
    return returned[-1]


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nnops", "cuda")


@functools.cache
def _headers() -> dict[str, str]:
    shared = (_HERE.parent / "csrc" / "vector" / f"{name}.h" for name in _SHARED_WITH_THE_CPU)
    paths = [*sorted(_HERE.glob("src/*.cuh")), *shared]
    enums = {
        "Operation": {f"DO_{name}": n for name, n in native.OPERATIONS.items()},
        "Type": {f"TYPE_{name}": n for name, n in native.TYPES.items()},
        "Reduction": {f"REDUCE_{name}": n for name, n in native.REDUCTIONS.items()},
        "Mode": {name.upper(): n for name, n in native.MODES.items()},
    }
    declared = "".join(
        f"enum {title} {{{', '.join(f'{name} = {n}' for name, n in members.items())}}};\n"
        for title, members in enums.items()
    )
    return {"enums.h": declared} | {path.name: path.read_text("utf-8") for path in paths}


@functools.cache
def _fingerprint() -> str:
    return hashlib.sha256(repr((version(), _OPTIONS, _headers())).encode()).hexdigest()
