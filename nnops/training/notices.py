"""Warnings about a run. They arise deep inside the loop, so they name no line of the caller's."""

import warnings


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    warnings.warn(message, category, stacklevel=2)
