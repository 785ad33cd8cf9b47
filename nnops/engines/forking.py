"""A forked process lacks its parent's threads, so a framework's thread pool would wait for ever."""

import os
import sys

from nnops.errors import EngineError

_inherited: set[str] = set()  # the frameworks that had started when this process was forked


def _note_frameworks() -> None:
    eager = sys.modules.get("tensorflow.python.eager.context")
    if getattr(eager and eager.context_safe(), "_context_handle", None) is not None:
        _inherited.add("tensorflow")
    if "torch" in sys.modules:
        _inherited.add("torch")
        if "nnops.engines.torch.storage" in sys.modules:  # even reading a variable would hang
            limit_torch()


def limit_torch() -> None:
    """PyTorch can go on with one thread, as in its own workers."""
    if has_lost_threads("torch"):
        sys.modules["torch"].set_num_threads(1)


def has_lost_threads(framework: str) -> bool:
    return framework in _inherited


def check_tensorflow() -> None:
    if has_lost_threads("tensorflow"):
        raise EngineError(
            "TensorFlow had already started when this process was forked, and would hang here. "
            'Start workers with multiprocessing\'s "spawn" method, or use engine="exact"'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_frameworks)
