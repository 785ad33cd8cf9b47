"""The `nnops` command. Its options are the public interface; see docs/reference/cli.md."""

import io
import sys
import warnings
from collections.abc import Sequence

from nnops.cli import terminal
from nnops.cli.commands import app
from nnops.errors import NNOpsError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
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
