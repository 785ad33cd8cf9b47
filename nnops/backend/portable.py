"""Float64 mathematics outside the graph, with the same bits on every platform.

The system's `log`, LAPACK's QR and whatever a C compiler may fuse all round differently from one
machine to the next. This uses only single operations that IEEE 754 defines exactly.
"""

import decimal
import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np

_PAIRS_AT_ONCE = 8192  # which keeps the work in the cache
_SMALL_BLOCK = 16
_PIECES = 3


def _rounded(native: np.ufunc, formula: Callable[..., Decimal]) -> Callable[..., float]:
    """A function of numbers, computed in decimal. NumPy gives only zeros, infinities and NaN."""

    def function(*values: float) -> float:
        with np.errstate(all="ignore"):
            result = float(native(*map(float, values)))
        if not all(x and math.isfinite(x) for x in (result, *values)):
            return result
        exact = [Decimal.from_float(float(value)) for value in values]
        digits = 40 + max(0, -exact[0].adjusted())  # 1 + x must keep the digits of a small x
        with decimal.localcontext(decimal.Context(digits, decimal.ROUND_HALF_EVEN, traps=[])):
            return float(formula(*exact))

    return function


exp = _rounded(np.exp, lambda x: x.exp())
expm1 = _rounded(np.expm1, lambda x: x.exp() - 1)
log = _rounded(np.log, lambda x: x.ln())
log1p = _rounded(np.log1p, lambda x: (1 + x).ln())
power = _rounded(np.power, lambda x, y: x**y)


def total(x: np.ndarray) -> np.ndarray:
    """The sums along the last axis, each made by adding the upper half onto the lower."""
    x, size = x.astype(np.float64), x.shape[-1]
    while size > 1:
        half = (size + 1) // 2
        x[..., : size - half] += x[..., half:size]
        size = half
    return x[..., :1].sum(-1)


def standard_normal(generator: np.random.RandomState, count: int) -> np.ndarray:
    """What `generator.standard_normal` draws by the polar method, but for the last bits."""
    values, done = np.empty(count + 1), 0
    if (state := generator.get_state(legacy=False))["has_gauss"]:  # left by an odd count
        values[0], done = state["gauss"], 1
    while done < count:
        pairs = min((count - done + 1) // 2, _PAIRS_AT_ONCE)
        x, y = (2 * generator.random_sample((pairs, 2)) - 1).T
        square = x * x + y * y
        inside = np.flatnonzero((square > 0) & (square < 1))
        square, end = square[inside], done + 2 * len(inside)
        scale = np.sqrt(-2 * _array_log(square) / square)
        values[done:end:2], values[done + 1 : end : 2] = scale * y[inside], scale * x[inside]
        done = end
    spare = {"has_gauss": done - count, "gauss": values[count] if done > count else 0.0}
    generator.set_state({**generator.get_state(legacy=False), **spare})
    return values[:count]


def _array_log(x: np.ndarray) -> np.ndarray:
    """`log(m * 2**e)` is `2 atanh((m - 1) / (m + 1)) + e log 2`, a short series for `m` near 1."""
    exponent = np.frexp(x * math.sqrt(0.5))[1]
    m = np.ldexp(x, -exponent)
    s = (m - 1) / (m + 1)
    square, series = s * s, np.zeros_like(s)
    for n in range(21, 0, -2):
        series *= square
        series += 2 / n
    return s * series + exponent * 0.6931471805599453


def orthonormalize(rows: np.ndarray) -> None:
    """Gram-Schmidt, in place: each row loses its share of the rows above it, and gets length 1."""
    if len(rows) > _SMALL_BLOCK:
        upper, lower = np.array_split(rows, 2)
        orthonormalize(upper)
        lower -= product(product(lower, upper.T), upper)
        orthonormalize(lower)
        return
    for i, row in enumerate(rows):
        dots = total(rows[i:] * row)
        rows[i + 1 :] -= (dots[1:, None] / dots[0]) * row
        row /= math.sqrt(dots[0])


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, from pieces with so few bits that BLAS rounds nothing, in whatever order it adds."""
    bits = (53 - len(b).bit_length()) // 2
    left, right = _pieces(a, bits), _pieces(b, bits)
    result = np.zeros((len(a), b.shape[1]))
    for level in reversed(range(_PIECES)):
        for i in range(level + 1):
            result += left[i] @ right[level - i]
    return result


def _pieces(x: np.ndarray, bits: int) -> list[np.ndarray]:
    """Arrays that add up to `x`. Each is a power of two times integers of at most `bits` bits."""
    exponent, pieces = math.frexp(np.abs(x).max())[1], []
    for _ in range(_PIECES):
        exponent -= bits
        shift = math.ldexp(1.5, exponent + 52)  # adding it rounds to a multiple of 2**exponent
        pieces.append(x + shift - shift)
        x = x - pieces[-1]
    return pieces
