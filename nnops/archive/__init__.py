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
    """Save ops, and whatever goes with them, as one file.

    Args:
        nnops: An op, or lists, tuples and dicts of ops, variables, optimizers, arrays and plain
            data.
        path: A path or an open binary file. In a path, `~` is expanded, a symbolic link is
            followed, and missing folders are made. With `None`, the file's bytes are returned.
        save_variables: With `False`, only the structure is saved. Each loaded variable is then
            drawn afresh at its first use, from the number or built-in initializer that it started
            from. Failing that, a weight is Glorot uniform, and any other variable is zero.
        variables: Extra variables to save, always with their values.
        binary_output: With `False`, `path` becomes a folder that holds the same file and a readable
            copy of its manifest.
        override: Replace what is at `path`. Whatever else lies in a folder is never deleted. A file
            and a folder can replace each other only on Linux, where that is atomic.
        allow_pickle: Store with `dill` what can be neither traced nor saved as data. Such a file
            runs code when it is loaded.
        witness: A sample input for the first op, which is stored with the digest of its output for
            `nnops verify`. With keywords, it is a dict such as `{"X": x, "lengths": lengths}`.

    Returns:
        `path`, or the bytes if that is `None`.

    Raises:
        ArchiveExistsError: The path is taken.
        ArchiveWriteError: The operating system refused a step of the save.
        UnsavableError: Something needs `allow_pickle=True`.
        ArchiveError: The file would be past the format's limits, or would not load.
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
    """Load what `serialize` saved, in the same structure.

    A loaded op can be called, trained, extended and saved again. Each load makes new variables, so
    two loads of one file are independent models.

    Args:
        path_or_data: The path of a file or folder, bytes, or an open binary file, which is read to
            its end.
        force_restore_vars: Read and check every value before returning. With `False`, each is read
            and checked at its first use.
        allow_pickle: Load a file that holds pickled objects. That runs code from the file, so allow
            it only for one that you trust.
        classes: Your own op classes, matched by name, to get back in place of their traces.
        return_variables: Return `(what was saved, the extra variables)`.

    Raises:
        ArchiveNotFoundError: There is no such file.
        ArchiveError: The file is damaged, is not an nnops file, needs a newer release, or is past
            the format's limits.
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
