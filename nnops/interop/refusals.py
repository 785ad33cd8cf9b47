"""The errors and the warning that conversions of every format share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from nnops.errors import IncompatibleWeightsError, NNOpsError


class ConversionWarning(UserWarning):
    """A conversion assumed a fact that the source lacks, or left out one that the target lacks.

    `warnings.simplefilter("error", interop.ConversionWarning)` turns each into an error.
    """


class HintError(IncompatibleWeightsError):
    """A refusal that names a hint or another argument: one would overcome it, or one is wrong."""


@contextmanager
def naming_source(source: object) -> Iterator[None]:
    """Name the source in each refusal, and make any parser's failure one."""
    label = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    try:
        yield
    except IncompatibleWeightsError as error:
        raise type(error)(f"Cannot import {label}: {error}") from error.__cause__
    except (NNOpsError, PermissionError, Warning):
        raise
    except Exception as error:  # each parser has exception types of its own for a damaged file
        raise IncompatibleWeightsError(
            f"Cannot import {label}: it is damaged or not laid out as expected "
            f"({type(error).__name__}: {error})"
        ) from error


def refuse(cause: str, error: type[Exception] = IncompatibleWeightsError) -> NoReturn:
    """Stands for the reading of something that is already known to be refused."""
    raise error(cause)


def oversized(name: str, size: int) -> IncompatibleWeightsError:
    return IncompatibleWeightsError(
        f"{name!r} declares a size of {size:,} bytes, more than the file holds; it is damaged"
    )


def holds_code(what: str) -> IncompatibleWeightsError:
    return IncompatibleWeightsError(
        f"it holds {what}, and loading that could run code. If you trust the file, load it "
        "yourself and pass the model or its dict of arrays"
    )
