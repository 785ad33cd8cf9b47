"""PyTorch's process-wide switches, set for the length of a step and then put back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from nnops import cpus, settings
from nnops.engines import forking

_PRODUCTS = ("matmul", "conv", "rnn")
# The public `torch.backends.mkldnn.fp32_precision` writes the generic switch, not the backend's.
_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter


@contextmanager
def overridden(*switches: tuple[object, str, object]) -> Iterator[None]:
    """Hold each `(owner, attribute, value)`. One that already has its value is not touched."""
    with ExitStack() as stack:
        for owner, name, value in switches:
            if (old := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, old)
                setattr(owner, name, value)
        yield


@contextmanager
def arithmetic(device: torch.device, tf32: bool) -> Iterator[None]:
    """Repeatable arithmetic at the chosen precision, whatever the caller has set for PyTorch."""
    with (
        _repeatable_cuda(tf32) if device.type == "cuda" else _repeatable_cpu(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def on_default_stream(device: torch.device) -> AbstractContextManager[object]:
    """One stream orders all work on variables, so a step need not wait for its assignments."""
    if device.type != "cuda":
        return nullcontext()
    return torch.cuda.stream(torch.cuda.default_stream(device))


@contextmanager
def _repeatable_cuda(tf32: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    switches = (cudnn, "enabled", True), (cudnn, "deterministic", True), (cudnn, "benchmark", False)
    with overridden(*switches), _precision("cuda", "tf32" if tf32 else "ieee"):
        yield


@contextmanager
def _repeatable_cpu() -> Iterator[None]:
    threads, old = settings.current().threads, torch.get_num_threads()
    if threads == settings.Settings().threads:  # PyTorch's own count stands, within the quota
        threads = min(old, cpus.quota() or old)
    # `torch.set_float32_matmul_precision` also reaches CPUs that have bfloat16 or TF32.
    with _precision("mkldnn", "ieee"), ExitStack() as stack:
        threads = 1 if forking.has_lost_threads("torch") else threads
        if threads != old:
            stack.callback(torch.set_num_threads, old)
            torch.set_num_threads(threads)
        yield


@contextmanager
def _precision(backend: str, wanted: str) -> Iterator[None]:
    """Hold the float32 precision of a backend's products.

    An op's switch inherits from its backend's, and that from the generic one. Reading one gives
    the inherited value, and writing that back would cut the link. So the backend's is set first,
    and an op that does not follow it is known to have a value of its own.
    """
    with ExitStack() as stack:
        found = {_get_precision(backend, op).replace("none", "ieee") for op in _PRODUCTS}
        if found != {wanted}:
            stack.callback(_set_precision, backend, "all", _own_precision(backend))
            _set_precision(backend, "all", wanted)
            for op in _PRODUCTS:
                if (own := _get_precision(backend, op)) != wanted:
                    stack.callback(_set_precision, backend, op, own)
                    _set_precision(backend, op, wanted)
        yield


def _own_precision(backend: str) -> str:
    with overridden((torch.backends, "fp32_precision", "none")):
        return _get_precision(backend, "all")
