"""Checks of arguments. Each returns the value in its plain form, or raises an `ArgumentError`.

`what` names the argument in the message. Files supply arguments too, so none is trusted.
"""

import math
import numbers
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeGuard

import numpy as np

from nnops.errors import ArgumentError

MAX_RANK = 32
_MAX_SIZE = 2**31 - 1


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_axis(value: object) -> TypeGuard[int]:
    return is_integer(value) and -MAX_RANK <= value < MAX_RANK


def integer(value: object, what: str, low: int = 0, high: float = math.inf) -> int:
    if not is_integer(value) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ArgumentError(f"{what} must be an integer {bounds}, got {value!r}")
    return int(value)


def positive(value: object, what: str) -> int:
    if not is_integer(value) or value < 1:
        raise ArgumentError(f"{what} must be a positive integer, got {value!r}")
    return int(value)


def number(value: Any, what: str, low: float = 0.0, high: float = math.inf) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    plain = float(value) if isinstance(value, np.floating) else value  # float32 would overflow
    if not is_real or not low <= plain <= min(high, sys.float_info.max):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ArgumentError(f"{what} must be a finite number {bounds}, got {value!r}")
    return float(value)


def below(value: object, what: str, limit: float = math.inf) -> float:
    """A number of at least 0 that stays short of `limit`, as a decay rate does of 1."""
    value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(value, int | float | np.number) or not 0 <= value < limit:
        raise ArgumentError(f"{what} must be a number from 0 up to {limit}, got {value!r}")
    return float(value)


def dropout_level(value: object) -> float:
    if not isinstance(value, int | float | np.floating) or not 0 <= value < 1:
        raise ArgumentError(f"a dropout level is at least 0 and below 1, got {value!r}")
    return float(value)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{what} must be True or False, got {value!r}")
    return bool(value)


def one_of(value: object, choices: Collection[str], what: str, match_case: bool = False) -> str:
    if isinstance(value, str) and (word := value if match_case else value.lower()) in choices:
        return word
    raise ArgumentError(f"{what} must be one of {tuple(choices)}, got {value!r}")


def seed(value: object) -> int | None:
    if value is None:
        return None
    if not is_integer(value) or not 0 <= value < 2**63:
        raise ArgumentError(f"seed must be None or an integer of at least 0, got {value!r}")
    return int(value)


def axes(value: object, what: str) -> int | tuple[int, ...]:
    """One axis, or several distinct ones."""
    if is_axis(value):
        return int(value)
    listed = value if isinstance(value, list | tuple) else ()
    if not listed or not all(map(is_axis, listed)) or len(set(listed)) != len(listed):
        raise ArgumentError(f"{what} must be an axis or a list of distinct axes, got {value!r}")
    return tuple(map(int, listed))


def spatial_sizes(value: Any, what: str, low: int = 1) -> int | tuple[int, ...]:
    """One whole number for all spatial axes, or one for each."""
    is_listed = isinstance(value, list | tuple)
    sizes = value if is_listed else [value]
    if len(sizes) not in (1, 2) or not all(is_integer(n) and low <= n <= _MAX_SIZE for n in sizes):
        bound = f" of at least {low}" if low >= 0 else ""
        raise ArgumentError(
            f"{what} must be an integer{bound}, or one for each spatial axis, got {value!r}"
        )
    return tuple(map(int, sizes)) if is_listed else int(value)


def entries(
    value: object, is_entry: Callable[[Any], bool], what: str, kinds: str
) -> tuple[Any, ...]:
    """One entry for each axis of a tensor."""
    if isinstance(value, list | tuple) and len(value) <= MAX_RANK and all(map(is_entry, value)):
        return tuple(int(entry) if is_integer(entry) else entry for entry in value)
    raise ArgumentError(f"{what} must list, for each axis, {kinds}; got {value!r}")
