"""The opt-in path through dill, for what is neither data nor a trace."""

import importlib
import io
import platform
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from nnops.errors import ArchiveError, UnsavableError, import_optional
from nnops.graph import Variable
from nnops.module import NNOps


def interpreter() -> str:
    """Pickled functions hold bytecode, which another version of Python may crash on."""
    return f"{platform.python_implementation()} {sys.version_info.major}.{sys.version_info.minor}"


def dumps(value: Any, refer: Callable[[Any], Any]) -> np.ndarray:
    """`value`'s bytes. Ops and variables inside it go through `refer`, so they stay shared."""
    dill = import_optional("dill", "allow_pickle=True")

    class Pickler(dill.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, item: Any) -> Any:
            # dill would copy a module that is not installed, as in a checkout, with all its state.
            name = item.__name__ if isinstance(item, ModuleType) else ""
            is_ours = name.partition(".")[0] == "nnops"
            return (importlib.import_module, (name,)) if is_ours else NotImplemented

        def persistent_id(self, item: Any) -> Any:
            is_shared = isinstance(item, Variable | NNOps) and item is not value
            return refer(item) if is_shared else None

    stream = io.BytesIO()
    try:
        Pickler(stream, protocol=4, recurse=True).dump(value)
    except ArchiveError:
        raise
    except Exception as error:
        raise UnsavableError(f"dill cannot pickle it either ({error})") from error
    return np.frombuffer(stream.getvalue(), np.uint8)


def loads(data: np.ndarray, fetch: Callable[[Any], Any]) -> Any:
    dill = import_optional("dill", "allow_pickle=True")

    class Unpickler(dill.Unpickler):  # type: ignore[name-defined]
        def persistent_load(self, reference: Any) -> Any:
            return fetch(reference)

    return Unpickler(io.BytesIO(data.tobytes())).load()
