"""Loading the one op that a command works on."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path

from nnops.archive.reader import Reader, holds_pickle
from nnops.archive.source import Source
from nnops.cli.outline import joined
from nnops.errors import ArgumentError
from nnops.module import NNOps, type_name


def silenced() -> AbstractContextManager[io.StringIO]:
    """A `Sequence` saved with `debug=True` would print the file's names into the report."""
    return redirect_stdout(io.StringIO())


def load_op(path: Path, place: str | None, allow_pickle: bool) -> NNOps:
    """The op at `place`, or the only one, with the values that it was saved with."""
    with Source(path) as source:
        if holds_pickle(source.manifest) and not allow_pickle:
            raise ArgumentError(
                f"{path} holds pickled code, which runs when loaded; "
                "pass --allow-pickle if you trust it"
            )
        with source.blamed(), silenced():
            root = Reader(source, allow_pickle).read(force=True).root
        if "structure_only" in source.manifest["requires"]:
            raise ArgumentError(f"{path} holds a structure only: it was saved without its values")
    ops = dict(_ops_in(root, ""))
    if not ops:
        raise ArgumentError(f"{path} holds no op")
    if place is None and len(set(map(id, ops.values()))) == 1:
        place = next(iter(ops))
    if place not in ops:
        fault = f"holds {len(ops)} ops" if place is None else f"holds no op at {place!r}"
        choices = ", ".join(f"{at!r} ({type_name(op)})" for at, op in list(ops.items())[:20])
        remedy = "it is one op, so drop --op" if root is ops.get("") else f"--op takes {choices}"
        raise ArgumentError(f"{path} {fault}; {remedy}")
    if not ops[place].is_built:
        raise ArgumentError(f"{path} holds an op that was never called, so it has no weights")
    return ops[place]


def _ops_in(value: object, place: str) -> Iterator[tuple[str, NNOps]]:
    if isinstance(value, NNOps):
        yield place, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _ops_in(item, joined(place, key))
