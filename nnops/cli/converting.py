"""`nnops convert`: `nnops.interop`, from one file to another."""

import os
from dataclasses import dataclass
from pathlib import Path

from nnops import interop
from nnops.archive import serialize
from nnops.archive.source import is_archive
from nnops.cli import assignments
from nnops.cli.loading import load_op, silenced
from nnops.cli.terminal import brief
from nnops.errors import ArchiveExistsError, ArgumentError
from nnops.files import as_path
from nnops.interop.refusals import HintError
from nnops.interop.rnn import Hints
from nnops.interop.rnn.native import rnns_in
from nnops.interop.sources import FRAMEWORKS
from nnops.ops import NNOps

_WHOLE_MODEL = {"onnx": interop.export_onnx, "saved_model": interop.export_saved_model}
_TARGETS = list(dict.fromkeys(["nnops", *_WHOLE_MODEL, *FRAMEWORKS]))
_BY_SUFFIX = {
    ".nnops": "nnops",
    ".onnx": "onnx",
    **dict.fromkeys((".pt", ".pth", ".safetensors"), "torch"),
    **dict.fromkeys((".keras", ".h5", ".hdf5"), "keras"),
    ".npy": "cudnn",
}


@dataclass(frozen=True)
class Target:
    path: Path
    name: str
    override: bool
    signature: dict[str, bool]

    @classmethod
    def of(cls, path: Path, name: str | None, override: bool, **signature: bool) -> "Target":
        """The checked target, before any work is spent on the source."""
        path, name = as_path(path), name or _BY_SUFFIX.get(path.suffix.lower())
        if name not in _TARGETS:
            fault = f"{name!r} is no target" if name else f"the suffix of {path} names no target"
            raise ArgumentError(f"{fault}; --to takes {', '.join(_TARGETS)}")
        if any(signature.values()) and name not in _WHOLE_MODEL:
            raise ArgumentError(
                f"--lengths, --step-mask and --states are for onnx and saved_model, not {name}"
            )
        index = Path(f"{path}.index")  # a tf1 checkpoint's path is a prefix
        if not override and (path.exists() or (name == "tf1" and index.exists())):
            raise ArchiveExistsError(f"{path} exists; pass --override to replace it")
        return cls(path, name, override, signature)

    def check_apart_from(self, source: Path) -> None:
        """A conversion may keep only a part of its source, and so never replaces it."""
        if os.path.realpath(as_path(source)) == os.path.realpath(self.path):
            raise ArgumentError(f"{self.path} is given twice; DST needs a path of its own")

    def summary(self, op: NNOps, is_imported: bool) -> str:
        if is_imported:
            content = f"the source's RNN alone, a {rnns_in(op)[0].read()}"
            content += ". `nnops import` takes a whole ONNX or Keras model"
        elif self.name in ("nnops", *_WHOLE_MODEL):
            content = f"all of {brief(op.name)}"
        else:
            content = f"only the RNN weights of {brief(op.name)}"
        return f"Wrote {self.path} ({self.name}): {content}."

    def write(self, op: NNOps, allow_pickle: bool) -> None:
        with silenced():
            if self.name == "nnops":
                serialize(op, self.path, override=self.override, allow_pickle=allow_pickle)
            elif self.name in _WHOLE_MODEL:
                _WHOLE_MODEL[self.name](op, self.path, **self.signature)
            else:
                interop.export_rnn(op, self.name, self.path)


def is_foreign(path: Path, framework: str | None) -> bool:
    return framework != "nnops" and (framework is not None or not is_archive(as_path(path)))


def read(
    path: Path, framework: str | None, hints: list[str], place: str | None, allow_pickle: bool
) -> NNOps:
    path = as_path(path)
    if not is_foreign(path, framework):
        if hints:
            raise ArgumentError(f"{path} is an nnops file, so it needs no --hint")
        return load_op(path, place, allow_pickle)
    if place is not None:
        raise ArgumentError("--op is for nnops files; choose an RNN with --hint prefix=NAME")
    given = assignments.hints(hints)
    Hints.parse(given)  # so that a hint cannot be mistaken for another argument
    try:
        return interop.import_rnn(path, framework, **given)
    except HintError as error:
        error.add_note("Here, write --hint NAME=VALUE for a hint, and --from FRAMEWORK for source.")
        raise
