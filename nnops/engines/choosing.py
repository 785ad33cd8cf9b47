"""Choosing an engine for a program. Each engine imports its framework only when it is chosen."""

import functools
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from nnops import kernels, settings
from nnops.engines import forking
from nnops.engines.base import Engine, Executable
from nnops.engines.exact import cuda
from nnops.errors import EngineError, FallbackWarning, MissingPackageError, import_optional
from nnops.graph import Program
from nnops.graph.passes.decomposition import decompose, unsupported
from nnops.graph.passes.gradients import has_gradients, translate
from nnops.graph.registry import label

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_FRAMEWORKS = {"tensorflow": None, "torch": "torch"}  # engine -> the extra that installs it


def compile_program(program: Program, engine: str, device: str) -> tuple[str, Executable]:
    """The name of the engine that `engine` means for this program, and the compiled program."""
    name, device = choose_engine(program, engine, device)
    return name, _compile(program, name, device)


def choose_engine(program: Program, engine: str, device: str) -> tuple[str, str]:
    """The engine and the device that will run this program."""
    if device == "gpu":
        for name in _able_on_gpu(program) if engine == "auto" else [engine]:
            if _load(name).has_gpu():
                return name, "cpu" if name == "exact" and _stays_on_cpu(program) else "gpu"
        reason = f" ({cuda.obstacle()})" if engine == "exact" else ""
        _warn_once(f"a GPU was asked for, but none is usable here{reason}; running on the CPU")
    return _choose_for_cpu(program) if engine == "auto" else engine, "cpu"


def kernel_available() -> bool:
    """Whether the C kernel was built. If not, one warning says what is lost."""
    if not kernels.available():
        _warn_once(
            "nnops was installed without its C kernel, so everything runs on TensorFlow: outputs "
            "are not bit-identical across machines, thread counts or batches, start-up takes "
            f"seconds and RNNs are slower. {kernels.HOW_TO_GET}"
        )
    return kernels.available()


def _compile(program: Program, name: str, device: str) -> Executable:
    engine = _load(name)
    translated = translate(program, engine.supports)
    if lacking := unsupported(translated, engine.supports):
        place = getattr(lacking[0].attrs.get("call"), "place", None)
        what = f"{label(lacking[0])}, in {place}" if place else label(lacking[0])
        raise EngineError(f'the {name} engine cannot run {what}; use engine="tensorflow" or "auto"')
    executable = engine.compile_program(translated, device)
    if program.find("rnn") and len(translated.find("scan")) > len(program.find("scan")):
        if device == "cpu" and name == "tensorflow":
            kernel_available()
        fused = executable.implementation.get("rnn")
        executable.implementation["rnn"] = ", ".join(sorted({"loop", fused or "loop"}))
    return executable


def _can_run(name: str, program: Program) -> bool:
    supports = _load(name).supports
    lacking = unsupported(decompose(program, supports), supports)
    return all(node.primitive == "gradients" for node in lacking)


def _choose_for_cpu(program: Program) -> str:
    is_float32 = all(node.dtype.kind != "f" or node.dtype == "float32" for node in program.nodes)
    prefers_exact = is_float32 and not has_gradients(program)
    if prefers_exact and _can_run("exact", program) and kernel_available():
        return "exact"
    if framework := next(_able_frameworks(program), None):
        return framework
    problem = "this function needs tensorflow: `pip install tensorflow`"
    if _can_run("exact", program):
        if kernel_available():
            return "exact"
        problem += f". Or it can run on the C kernel, which is missing. {kernels.HOW_TO_GET}"
    raise MissingPackageError(problem)


def _stays_on_cpu(program: Program) -> bool:
    """Release 1 ran any dtype on `exact`, without gradients, so that must not be refused."""
    if (dtype := cuda.refused_dtype(program)) is None or has_gradients(program):
        return False
    _warn_once(f"the exact engine computes in float32 on a GPU, got {dtype}; running on the CPU")
    return True


def _able_on_gpu(program: Program) -> Iterator[str]:
    yield from _able_frameworks(program)
    if cuda.refused_dtype(program) is None and _can_run("exact", program):
        yield "exact"


def _able_frameworks(program: Program) -> Iterator[str]:
    installed = filter(importlib.util.find_spec, _FRAMEWORKS)
    return (name for name in installed if _can_run(name, program))


def _load(name: str) -> Engine:
    if name == "tensorflow":
        forking.check_tensorflow()
    if name in _FRAMEWORKS:
        with _quiet_start() if name == "tensorflow" else nullcontext():
            import_optional(name, f"the {name} engine", _FRAMEWORKS[name])
    if name == "torch":
        forking.limit_torch()
    return importlib.import_module(f"nnops.engines.{name}.executable")


@contextmanager
def _quiet_start() -> Iterator[None]:
    """If nnops is the one to import TensorFlow, spare the user its notes on CPUs and drivers."""
    if "tensorflow" in sys.modules or _LOG_LEVEL in os.environ:
        yield
        return
    # With no GPU wanted, even "CUDA failed to start" is noise. Real failures are exceptions.
    os.environ[_LOG_LEVEL] = "1" if settings.current().device == "gpu" else "3"
    try:
        yield
    finally:
        os.environ.pop(_LOG_LEVEL, None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
