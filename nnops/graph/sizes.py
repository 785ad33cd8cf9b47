"""Unknown sizes with identities.

A `Size` is a polynomial in symbols, so `B * T` and `T * B` are known to be equal, and to be
multiples of `B`. What no polynomial can say, such as `T // 2`, is a symbol of its own, and the
same expression gives the same symbol. A size that was computed from an unknown one stays a `Size`
even if its symbols cancel, so that users and files see `None` wherever they always have.
"""

import itertools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

Monomial = tuple["Symbol", ...]

_MOST_FACTORS = 32  # in a polynomial; repeated squaring would otherwise fill the memory
_serials = itertools.count()
_derived: "weakref.WeakValueDictionary[Hashable, Symbol]" = weakref.WeakValueDictionary()


class Symbol:
    """An unknown integer: a root, or `operation` of two `operands`."""

    def __init__(
        self,
        operation: str | None = None,
        operands: tuple["Dim", ...] = (),
        *,
        is_batch: bool = False,
        from_data: bool = False,
    ) -> None:
        self.serial, self.operation, self.operands = next(_serials), operation, operands
        unknown = [operand for operand in operands if isinstance(operand, Size)]
        self.is_batch = is_batch
        self.uses_batch: bool = is_batch or any(size.uses_batch for size in unknown)
        self.from_data: bool = from_data or any(size.from_data for size in unknown)
        test = any if operation == "maximum" else all
        self.is_natural: bool = not from_data and (
            operation == "broadcast" or test(map(is_natural, operands))
        )


class Size:
    """An integer that is known only once the graph runs."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}

    @classmethod
    def unknown(cls, *, is_batch: bool = False, from_data: bool = False) -> "Size":
        """A size unlike any other: an axis's, or with `from_data` a tensor's value."""
        return cls({(Symbol(is_batch=is_batch, from_data=from_data),): 1})

    @property
    def symbol(self) -> Symbol | None:
        """The symbol that this is, if it is nothing more."""
        first = next(iter(self.terms), ())
        return first[0] if len(first) == 1 and self.terms == {first: 1} else None

    @property
    def uses_batch(self) -> bool:
        return any(symbol.uses_batch for monomial in self.terms for symbol in monomial)

    @property
    def from_data(self) -> bool:
        return any(symbol.from_data for monomial in self.terms for symbol in monomial)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and self.terms == _terms(other)

    def __hash__(self) -> int:
        constant = _constant(self)
        return hash(frozenset(self.terms.items()) if constant is None else constant)

    def __add__(self, other: "Dim") -> "Size":
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _bounded(terms, "add", self, other)

    def __mul__(self, other: "Dim") -> "Size":
        terms: dict[Monomial, int] = {}
        for (a, m), (b, n) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(a + b, key=lambda symbol: symbol.serial))
            terms[monomial] = terms.get(monomial, 0) + m * n
        return _bounded(terms, "multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return Size({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: "Dim") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Size":
        return _quotient(self, other) or derive("floor_divide", self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return derive("floor_divide", other, self)

    def __mod__(self, other: "Dim") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __repr__(self) -> str:
        return "None"


Dim = int | Size


def known(size: Dim | None) -> int | None:
    return None if isinstance(size, Size) else size


def is_natural(size: Dim) -> bool:
    """Whether `size` is sure not to be negative."""
    return all(
        factor > 0 and all(symbol.is_natural for symbol in monomial)
        for monomial, factor in _terms(size).items()
    )


def counts_rows(size: Dim) -> bool:
    """Whether `size` is a multiple of the batch size that a row analysis has marked."""
    terms = _terms(size)
    return bool(terms) and all(any(symbol.is_batch for symbol in monomial) for monomial in terms)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("maximum", max, a, b, a - b)


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("minimum", min, a, b, b - a)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two axes broadcast to, if they can. What meets the batch must fit it."""
    if isinstance(a, int) and isinstance(b, int):
        return b if a == 1 else a
    for one, other in (a, b), (b, a):
        if isinstance(one, int):
            return other if one == 1 else one
    for one, other in (a, b), (b, a):
        if one == other or other == 1 or counts_rows(one) or _absorbs(one, other):
            return one
    return derive("broadcast", *sorted((a, b), key=_key))


def derive(operation: str, *operands: Dim) -> Size:
    key = operation, *map(_key, operands)
    return Size({(_derived.setdefault(key, Symbol(operation, operands)),): 1})


def symbols_in_order(sizes: Iterable[Dim], skipped: Container[Any] = ()) -> list[Symbol]:
    """The symbols that `sizes` are computed from, each after its operands."""
    found: dict[Symbol, None] = {}
    pending = list(sizes)
    while pending:
        for monomial in _terms(pending.pop()):
            for symbol in monomial:
                if symbol not in found and symbol not in skipped:
                    found[symbol] = None
                    pending += symbol.operands
    return sorted(found, key=lambda symbol: symbol.serial)


def roots(sizes: Iterable[Dim]) -> list[Symbol]:
    return [symbol for symbol in symbols_in_order(sizes) if not symbol.operation]


def _terms(size: Dim) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _constant(size: Dim) -> int | None:
    terms = _terms(size)
    return None if any(terms) else terms.get((), 0)


def _key(size: Dim) -> tuple[Any, ...]:
    """Equal for equal sizes, without keeping their symbols alive."""
    terms = _terms(size).items()
    return tuple(sorted((tuple(s.serial for s in monomial), factor) for monomial, factor in terms))


def _bounded(terms: Mapping[Monomial, int], operation: str, *operands: Dim) -> Size:
    is_small = sum(map(len, terms)) <= _MOST_FACTORS and all(abs(n) < 2**63 for n in terms.values())
    return Size(terms) if is_small else derive(operation, *operands)


def _quotient(size: Size, divisor: Dim) -> Size | None:
    """`size // divisor`, if the divisor is one term that goes into every unknown one."""
    if len(_terms(divisor)) != 1:
        return None
    ((symbols, scale),) = _terms(divisor).items()
    terms = {}
    for monomial, factor in size.terms.items():
        left = list(monomial)
        for symbol in symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        if monomial and factor % scale:
            return None
        terms[tuple(left)] = factor // scale
    return Size(terms)


def _extreme(name: str, choose: Callable[[int, int], int], a: Dim, b: Dim, lead: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return choose(a, b)
    if is_natural(lead) or is_natural(-lead):
        return Size(_terms(a if is_natural(lead) else b))
    return derive(name, *sorted((a, b), key=_key))


def _absorbs(size: Dim, other: Dim) -> bool:
    symbol = size.symbol if isinstance(size, Size) else None
    return symbol is not None and symbol.operation == "broadcast" and other in symbol.operands
