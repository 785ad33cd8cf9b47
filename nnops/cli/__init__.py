"""The `nnops` command. Its options are the public interface; see docs/reference/cli.md."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from nnops.errors import NNOpsError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if absent := [package for package in ("rich", "typer") if not find_spec(package)]:
        remedy = f"Install with `pip install {' '.join(absent)}`"
        print(f"nnops: error: the command needs {' and '.join(absent)}. {remedy}", file=sys.stderr)
        return 2
    from nnops.cli import terminal
    from nnops.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit its encoding
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
        try:
            app(arguments, prog_name="nnops")
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except (NNOpsError, OSError, MemoryError) as error:
            terminal.complain(error)
            return terminal.TROUBLE
    return 0
