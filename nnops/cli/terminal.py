"""Printing. Names come from files, so nothing printed is ever read as markup or as a control."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from nnops.errors import IncompatibleWeightsError
from nnops.module.summary import printable

Report = dict[str, Any]  # what `--json` prints

FAILED, TROUBLE = 1, 2  # the exit statuses: a check said no; the command could not do its work

_LONGEST_CELL = 200


def brief(value: object, length: int = _LONGEST_CELL) -> str:
    text = str(value)
    return printable(text if len(text) <= length else f"{text[: length - 3]}...")


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    print(f"nnops: {printable(line)}", file=sys.stderr)


def explanation(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return f"there is not enough memory{f' ({error})' if str(error) else ''}"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def complain(error: BaseException) -> None:
    text = explanation(error)
    first, *rest = text.split("\n") if isinstance(error, IncompatibleWeightsError) else [text]
    note(f"error: {first}")
    # Indented, so that a name with a newline cannot pass for a message.
    for line in (*rest, *getattr(error, "__notes__", ())):
        print(f"  {printable(line)}", file=sys.stderr)


def emit(report: Report) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    if not power or count >= 2**70:
        return f"{count:,} B"
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> None:
    """The last `numbers` columns are set to the right."""
    first_number = len(headings) - numbers
    columns = [
        Column(heading, justify="right" if i >= first_number else "left", overflow="fold")
        for i, heading in enumerate(headings)
    ]
    grid = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        grid.add_row(*(Text(brief(cell)) for cell in row))
    # A pipe has no width, and its reader wants one line for each row.
    Console(width=None if sys.stdout.isatty() else len(headings) * 10 * _LONGEST_CELL).print(grid)
