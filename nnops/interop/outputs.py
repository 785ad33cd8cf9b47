"""Writing an export so that a failure leaves whatever was at its path."""

from functools import partial
from pathlib import Path

from nnops import files
from nnops.errors import ArchiveExistsError

_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def _check(new: Path, old: Path) -> None:
    if not (new.is_dir() and old.is_dir()):
        files.check_file(new, old)
    elif not {item.name for item in old.iterdir()} <= _SAVED_MODEL:
        raise ArchiveExistsError(f"{old} holds more than a SavedModel; choose another path")


replacing = partial(files.replacing, check=_check)
