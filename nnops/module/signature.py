"""What a call of an op's code may pass after the input."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import MethodType
from typing import Any

Arguments = list[Any]  # of one call: `[args, kwargs]`, where `args[0]` is the input

BATCH_KEYWORDS = ("h0", "c0", "lengths")
# These hold data, so `None` means "not given". Elsewhere a list of numbers is a setting.
DATA_KEYWORDS = (*BATCH_KEYWORDS, "inner_lengths", "step_mask")


@dataclass(eq=False)
class Signature:
    keywords: Collection[str] = ()
    any_keyword: bool = False
    positional: tuple[str, ...] = ()  # a name that cannot be a keyword starts with `/`
    defaults: tuple[tuple[str, Any], ...] = ()  # those that are plain data

    def accepts(self, keyword: str) -> bool:
        return self.any_keyword or keyword in self.keywords

    def by_name(self, arguments: Arguments) -> Arguments:
        """One spelling for equal calls: by keyword where possible, and without default values."""
        (first, *rest), kwargs = arguments
        placed = dict(zip(self.positional, rest, strict=False))
        if placed.keys() & kwargs.keys():
            return [[first, *rest], dict(kwargs)]  # An argument is given twice, so nothing fits.
        usual = {key: repr(value) for key, value in self.defaults}
        named = {k: v for k, v in (placed | kwargs).items() if repr(v) != usual.get(k)}
        return ordered([[first, *rest[len(placed) :]], named])


def signature_of(function: Callable[..., Any]) -> Signature:
    if isinstance(function, Signature):  # a loaded function, which states its own
        return function
    return _of_method(function.__func__) if inspect.ismethod(function) else _inspected(function)


@functools.lru_cache(maxsize=512)
def _of_method(function: Callable[..., Any]) -> Signature:
    return _inspected(MethodType(function, object))


def _inspected(function: Callable[..., Any]) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return Signature()
    named = {f"/{p.name}" if p.kind is p.POSITIONAL_ONLY else p.name: p for p in parameters}
    return Signature(
        [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)],
        any(p.kind is p.VAR_KEYWORD for p in parameters),
        tuple(name for name, p in named.items() if p.kind <= p.POSITIONAL_OR_KEYWORD),
        tuple((name, p.default) for name, p in named.items() if _is_plain(p.default)),
    )


def _is_plain(value: object) -> bool:
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def ordered(arguments: Arguments) -> Arguments:
    return [list(arguments[0]), dict(sorted(arguments[1].items()))]


def gathered(X: Any, others: tuple[Any, ...], layout: Any) -> Any:
    """Inputs that come one after another, or as a dict in any order, arranged as in `layout`."""
    is_listed = isinstance(layout, list | tuple)
    if others or (is_listed and len(layout) == 1 and not isinstance(X, list | tuple)):
        return [X, *others]
    if isinstance(X, dict) and isinstance(layout, dict) and X.keys() == layout.keys():
        return {key: X[key] for key in layout}
    return X
