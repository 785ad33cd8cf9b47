"""Checkpoint files: numbering, rotation, and finding the newest that is whole.

A run knows its own files by their checksums, which each checkpoint hands on to the next. It
deletes or overwrites no other.
"""

import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnops import files
from nnops.archive import container, manifest, records
from nnops.archive.source import Source, is_archive
from nnops.backend.updates import checked_variable
from nnops.errors import ArchiveError, ArchiveExistsError
from nnops.files import as_path
from nnops.graph import Variable
from nnops.graph.traversal import map_leaves
from nnops.training import locking
from nnops.training.notices import warn
from nnops.validate import integer

VERSION = 1  # of the record's layout, which docs/format.md describes

PathLike = str | os.PathLike[str]
Record = dict[str, Any]


class Checkpoints:
    """Where a loop's records go: numbered files, one file, or (without a path) memory."""

    def __init__(
        self,
        path: PathLike | None = None,
        obj: object = None,
        variables: Variable | Iterable[Variable] = (),
        increasing: bool = True,
        max_checkpoint: int | None = -1,
        save_history: PathLike | bool | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self.path = None if path is None else as_path(path)
        listed = [variables] if isinstance(variables, Variable) else variables or ()
        self.obj, self.extras = obj, [checked_variable(v, "variables=") for v in listed]
        self.increasing, self.allow_pickle = bool(increasing), allow_pickle
        self.limit = integer(-1 if max_checkpoint is None else max_checkpoint, "max_checkpoint", -1)
        if save_history is True:
            save_history = self.path is not None and f"{self.path}.history.json"
        self.history_path = as_path(save_history) if save_history else None
        self.latest: Path | None = None
        self._in_memory: Record | None = None
        self._bests: list[dict[str, Any]] = []  # the number, monitor and score of files to keep
        self._own: dict[int, str | None] = {}  # the checksums of this run's files, by number

    @property
    def is_one_file(self) -> bool:
        return self.path is not None and not self.increasing

    def locked(self) -> AbstractContextManager[None]:
        """Refuse a second live run on the path, or a history file that holds something else."""
        if self.history_path is not None and not _is_free_for_history(self.history_path):
            raise ArchiveExistsError(
                f"{self.history_path} is not a training history, so it is kept; move it, or give "
                "save_history another path"
            )
        if self.path is None:
            return nullcontext()
        numbered = self.path.parent.resolve() / self.path.name
        return locking.locked(numbered if self.increasing else self.path.resolve())

    def load(self) -> Record | None:
        """The newest record that is whole, or `None` if none was ever saved."""
        if self.path is None:
            return self._in_memory
        skipped = []
        for number, file in reversed(self._entries().items()):
            if not file.is_file():
                continue
            if (found := _manifest(file)) and "training" not in found:
                skipped.append(f"{file} is a saved model, not a checkpoint")
                continue
            try:
                record = records.read(file, self.allow_pickle)
            except ArchiveError as error:
                if found and _is_whole(file, found):
                    raise  # going back to an older one would lose work
                skipped.append(str(error))
                continue
            if (version := record.get("version")) != VERSION:
                raise ArchiveError(
                    f"cannot resume from {file}: its training record has version {version}, "
                    f"and this nnops reads {VERSION}; upgrade nnops"
                )
            for reason in skipped:
                warn(f"{reason}; resuming from {file}")
            self.latest, self._bests = file, record["bests"]
            self._own = self._files_of(record, number)
            return record
        if skipped:
            raise ArchiveError(
                f"no checkpoint at {self.path} is whole ({skipped[0]}); "
                "use another path, or pass resume=False to start afresh"
            )
        if self.path.is_file() and "training" in (_manifest(self.path) or {}):
            warn(
                f"{self.path} is itself a checkpoint, but this run looks for {self.path}.0, .1 "
                "and so on, and starts afresh; to resume, give the path without its number, or "
                "increasing=False for a run that keeps one file"
            )
        return None

    def _files_of(self, record: Record, number: int) -> dict[int, str | None]:
        """The files of the run that wrote `record`, which was found under `number`."""
        own = dict(record.get("earlier", ()))
        if self.is_one_file or record.get("number", number) == number:  # else it is a copy
            own[number] = _checksum(self._name(number))
        if "earlier" not in record and self.limit > 0:  # release 1 listed none
            for older in (n for n in reversed(self._entries()) if n < number):
                with suppress(ArchiveError):
                    other = records.read(self._name(older), self.allow_pickle)
                    if _leads_to(other, record):
                        own[older] = _checksum(self._name(older))
                        if not other["train"]["step"]:
                            break
        return own

    def start_afresh(self) -> None:
        """Disown all that is there. An earlier run's one file will be set aside."""
        self._bests, self._own = [], {}
        file = self.path
        if file is not None and self.is_one_file and file.is_file() and file.stat().st_size:
            found = _manifest(file)
            if not ("training" in found if found else is_archive(file)):
                raise ArchiveExistsError(
                    f"{file} is not a checkpoint, so it is kept; move it, or use another path"
                )

    def save(self, record: Record, is_best: bool) -> None:
        """Write the next checkpoint, and only then delete those that are no longer wanted."""
        if self.path is None:
            copies = [Variable(v.read(), v.spec, v.name) for v in record["variables"]]
            self._in_memory = record | {"variables": copies}
            return
        number = max(self._entries(), default=-1) + 1 if self.increasing else 0
        file = self._name(number)
        if file.is_dir():
            raise ArchiveExistsError(f"{file} is a folder; a checkpoint needs a file's path")
        if file.is_file() and file.stat().st_size and not self._is_own(number):
            _set_aside(file.resolve())
        bests = self._bests
        if is_best and self.increasing:
            monitor, score = record["best"]["monitor"], record["best"]["score"]
            bests = [b for b in bests if b["monitor"] != monitor or b["score"] < score]
            bests.append({"number": number, "monitor": monitor, "score": score})
        earlier = {n: checksum for n, checksum in self._own.items() if n != number}
        record = record | {"version": VERSION, "bests": bests, "number": number, "earlier": earlier}
        shown = record["variables"] if self.obj is None else self.obj
        records.write(file, shown, self.extras, record, self.allow_pickle)
        self.latest, self._bests, self._own[number] = file, bests, _checksum(file)
        self._rotate(number)

    def _is_own(self, number: int) -> bool:
        checksum = self._own.get(number)
        return checksum is not None and checksum == _checksum(self._name(number))

    def _rotate(self, newest: int) -> None:
        assert self.path is not None
        name = re.escape(self.path.name) + (r"\.\d+" if self.increasing else "")
        for leftover in self.path.parent.glob(".*.tmp"):  # of a save that was killed
            if re.fullmatch(rf"\.{name}\.\w{{16}}\.tmp", leftover.name):
                leftover.unlink(missing_ok=True)
        if not self.increasing or self.limit <= 0:
            return
        self._own = {number: self._own[number] for number in self._own if self._is_own(number)}
        kept = {newest, *(best["number"] for best in self._bests)} & self._own.keys()
        for number in sorted(self._own.keys() - kept, reverse=True):
            if len(kept) < self.limit:
                kept.add(number)
            else:
                self._name(number).unlink(missing_ok=True)
                del self._own[number]

    def save_history(self, history: dict[str, Any]) -> None:
        if self.history_path is not None:
            text = json.dumps(map_leaves(_as_json, history), indent=1) + "\n"
            files.write(self.history_path, [text.encode()])

    def _name(self, number: int) -> Path:
        return Path(f"{self.path}.{number}" if self.increasing else f"{self.path}")

    def _entries(self) -> dict[int, Path]:
        """All that has a checkpoint's name, oldest first."""
        assert self.path is not None
        numbers = files.numbers_after(self.path) if self.increasing else [0]
        return {number: self._name(number) for number in numbers}


def _manifest(file: Path) -> dict[str, Any] | None:
    """The manifest of an nnops file of any format, if it matches its checksum."""
    with files.refusals(f"read {file}"), file.open("rb") as stream:
        try:
            text = container.read_header(stream.read).manifest
        except ArchiveError:
            return None
    return json.loads(text) if text == manifest.sealed(text.partition(b",")[2]) else None


def _checksum(file: Path) -> str | None:
    """What tells this file from any other, unless it is cut short or no nnops file."""
    with suppress(ArchiveError), Source(file) as source:
        return str(source.manifest["checksum"])
    return None


def _is_whole(file: Path, found: dict[str, Any]) -> bool:
    with suppress(ArchiveError), Source(file) as source:
        return all(source.tensor(key) is not None for key in source.layout)
    return bool(found["format"] > manifest.FORMAT)


def _set_aside(file: Path) -> None:
    names = (Path(f"{file}.previous{n or ''}") for n in range(2**31))
    with files.refusals(f"set {file} aside"):
        file.rename(next(name for name in names if not os.path.lexists(name)))


def _leads_to(old: Record | None, new: Record) -> bool:
    """Whether `old` is an earlier record of the same run as `new`, both of release 1."""
    if not old or old.get("version") != VERSION or "earlier" in old:
        return False
    a, b = ([r["seed"], [(v.name, v.spec) for v in r["variables"]]] for r in (old, new))
    histories = [
        (values, new[task]["history"].get(name, [])[: len(values)])
        for task in ("train", "valid")
        if old[task] and new[task]
        for name, values in old[task]["history"].items()
    ]
    is_before = old["train"]["step"] <= new["train"]["step"]
    return a == b and is_before and all(np.array_equal(*pair, equal_nan=True) for pair in histories)


def _is_free_for_history(file: Path) -> bool:
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return True
    with suppress(OSError, ValueError, AttributeError):
        tasks = json.loads(file.read_bytes()).values()
        return all(isinstance(values, list) for task in tasks for values in task.values())
    return False


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return map_leaves(_as_json, value.tolist())
    return value if math.isfinite(value) else None
