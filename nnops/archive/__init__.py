"""Saving and loading: one safetensors file with a checksummed JSON manifest."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from nnops.archive import destination, manifest
from nnops.archive.reader import Reader, checked_chunks
from nnops.archive.source import Source
from nnops.archive.writer import Writer
from nnops.backend.updates import checked_variable
from nnops.errors import ArchiveError, ArgumentError, DTypeError
from nnops.files import as_path
from nnops.graph import Variable
from nnops.graph.traversal import leaves
from nnops.module import NNOps
from nnops.module.op import extras_of

__all__ = ["serialize", "deserialize"]


def serialize(
    nnops: Any,
    path: Any = None,
    save_variables: bool = True,
    variables: Iterable[Variable] = (),
    binary_output: bool = True,
    override: bool = False,
    allow_pickle: bool = False,
    witness: Any = None,
) -> Any:
    """Save an op, or lists and dicts of ops, optimizers, variables, arrays and plain data.

    `path` is a path, which is returned, or an open binary file; with `None` the bytes are returned.
    `variables` are extra ones to keep. `save_variables=False` keeps the structure only.
    `binary_output=False` writes a folder: the same file, and a readable copy of its manifest.
    `witness` is a sample input, stored with the digest of its output for `nnops verify`. With
    keywords, it is a dict such as `{"X": x, "lengths": lengths}`.
    """
    listed = [variables] if isinstance(variables, Variable) else variables
    extras = [checked_variable(variable, "variables=") for variable in listed or ()]
    target = None if path is None or hasattr(path, "write") else as_path(path)
    if target is not None:
        destination.check_target(target, not binary_output, override)
    elif not binary_output:
        raise ArgumentError("binary_output=False writes a folder, so it needs a path")

    writer = Writer(save_variables, allow_pickle)
    try:
        text = manifest.dumps(writer.describe(nnops, extras, witness))
    except RecursionError:
        raise ArchiveError(
            "cannot save a value that contains itself or nests this deeply"
        ) from None
    chunks = checked_chunks(text, writer.tensors)

    if path is None:
        return b"".join(chunks)
    if target is None:
        destination.write_stream(path, chunks)
    elif binary_output:
        destination.write_file(target, chunks, override)
    else:
        destination.write_folder(target, chunks, text, override)
    return path


def deserialize(
    path_or_data: Any,
    force_restore_vars: bool = True,
    allow_pickle: bool = False,
    classes: type[NNOps] | Iterable[type[NNOps]] = (),
    return_variables: bool = False,
) -> Any:
    """Load what `serialize` saved, from a path, bytes or an open binary file.

    With `force_restore_vars`, every value has been read and checked on return; otherwise each is
    at its first use. `classes` are your own op classes, to get back in place of their traces.
    `return_variables=True` gives `(what was saved, the extra variables)`.
    """
    known = list(classes) if isinstance(classes, Iterable) else [classes]
    for cls in known:
        if not (isinstance(cls, type) and issubclass(cls, NNOps)):
            raise DTypeError(f"classes= takes subclasses of NNOps, got {cls!r}")
    with ExitStack() as opened:
        source = opened.enter_context(Source(path_or_data))
        with source.blamed():
            saved = Reader(source, allow_pickle, known).read(force_restore_vars)
        if not force_restore_vars:
            opened.pop_all()  # its variables keep it open, until the last is read or freed
    for op in leaves(saved.root) if saved.extras else ():
        if isinstance(op, NNOps):
            extras_of(op)[:] = saved.extras
    return (saved.root, saved.extras) if return_variables else saved.root
