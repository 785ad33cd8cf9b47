"""PyTorch's `.pt` files, through its safe loader.

A checkpoint often holds NumPy values too. Their pickles name NumPy's own constructors, which trust
their arguments, so the loader is given passive stand-ins under those names.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from nnops.errors import import_optional
from nnops.interop.arrays import Arrays, Budget, from_mapping
from nnops.interop.refusals import holds_code


class _PickledDType:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _PickledArray:
    def __init__(self, *blank: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self._is_fortran, self._bytes = state[-4:]

    def numpy(self) -> np.ndarray:
        flat = np.frombuffer(self._bytes, self.dtype.code)
        return flat.reshape(self.shape, order="F" if self._is_fortran else "C")


_STAND_INS = {
    "numpy.dtype": _PickledDType,
    "numpy.ndarray": _PickledArray,
    **{f"numpy.{core}.multiarray._reconstruct": _PickledArray for core in ("core", "_core")},
    # A scalar is never a weight, so it is left blank.
    **{f"numpy.{core}.multiarray.scalar": _PickledArray for core in ("core", "_core")},
    "builtins.bytes": lambda: b"",  # the data of an empty array
}


def from_torch_file(path: Path) -> Arrays:
    torch = import_optional("torch", "Reading a PyTorch .pt file", "torch")
    if zipfile.is_zipfile(path):
        budget = Budget(path.stat().st_size)
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                budget.spend(member.filename, member.file_size)
                if member.filename.endswith("/constants.pkl"):
                    raise holds_code("a TorchScript program")
    loader = torch.serialization
    allowed = loader.get_safe_globals()  # by the program, which may have listed NumPy's own
    loader.clear_safe_globals()
    try:
        loader.add_safe_globals([entry for entry in allowed if _name(entry) not in _STAND_INS])
        loader.add_safe_globals([(value, name) for name, value in _STAND_INS.items()])
        # An open file, since `torch.load` would pick a format by the suffix of a path.
        with path.open("rb") as file:
            return from_mapping(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise holds_code(
            "what PyTorch's safe loader does not take (objects other than tensors and NumPy "
            "values, or a pickle_protocol above 3)"
        ) from error
    finally:
        loader.clear_safe_globals()
        loader.add_safe_globals(allowed)


def _name(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
