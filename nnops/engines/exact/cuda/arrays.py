"""The rows that fill, copy, look up and reduce. A row takes the recorder and an instruction's
arguments, which csrc/entries.c lists."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nnops import kernels
from nnops.engines.exact.cuda.launches import THREADS, WARP, Place, Pointer, Recorder, ceil_div

Row = Callable[..., None]

SUM_BLOCK, _STRANDS = 256, 8
_WORDS = {1: "uint8_t", 2: "int16_t", 4: "int32_t", 8: "int64_t"}
_MOST_WARPS = 4096
_LONG_SUM = 2048  # terms, from which it pays to have warps take turns
_MANY_TOTALS = 32  # the same for the totals of a sum's blocks
_FEWEST_GROUPED = 1 << 17  # elements, which leave enough threads if each takes four
_FIRST_RUN = 64  # positions that are sorted before any merge


def simplified(
    layout: Sequence[int], operands: int, kept: int = 0
) -> tuple[list[int], list[list[int]]]:
    """From the rank, the sizes and each operand's strides: as few axes as say the same.

    The last `kept` are left alone, and at least one comes before them.
    """
    rank, *numbers = layout
    found = [numbers[axis::rank] for axis in range(rank)]
    axes: list[list[int]] = []
    for size, *strides in found[: rank - kept]:
        if axes and axes[-1][1:] == [size * stride for stride in strides]:
            axes[-1] = [axes[-1][0] * size, *strides]
        elif size != 1:
            axes.append([size, *strides])
    unit = [1] + [0] * operands
    sizes, *by_operand = map(list, zip(*(axes or [unit]), *found[rank - kept :], strict=True))
    return sizes, by_operand


def grouped(
    sizes: list[int], strides: list[list[int]], arrays: Sequence[Place]
) -> tuple[int, list[int], list[list[int]]]:
    """How many neighbours along the last axis a thread can take, and the layout of such groups.

    Each array must have them side by side and aligned, or else be broadcast along that axis.
    """
    can_group = all(
        not last or (last == 1 and x.is_aligned and math.gcd(4, *others) == 4)
        for x, (*others, last) in zip(arrays, strides, strict=True)
    )
    if not can_group or sizes[-1] % 4 or math.prod(sizes) < _FEWEST_GROUPED:
        return 1, sizes, strides
    return 4, [*sizes[:-1], sizes[-1] // 4], [[*others, 4 * last] for *others, last in strides]


def transfer(r: Recorder, to: Place, source: Place, nbytes: int, is_float: bool = False) -> None:
    """Copy a whole buffer. Floats get the one NaN that results may hold."""
    count = ceil_div(nbytes, 16)
    r.launch("arrays", f"Transfer<{is_float:d}>", count, to, source, count)


def copy(r: Recorder, to: Place, source: Place, itemsize: int, *layout: int) -> None:
    sizes, (target, given) = simplified(layout, 2)
    width = 1
    if given[-1]:  # as the kernel cannot broadcast within a group
        width, sizes, (target, given) = grouped(sizes, [target, given], [to, source])
    count, kernel = math.prod(sizes), f"Copy<{_WORDS[itemsize]}, {width}, {len(sizes)}>"
    r.launch("arrays", kernel, count, to, source, count, *sizes, *target, *given)


def _store(r: Recorder, y: Place, itemsize: int, value: int) -> None:
    r.launch("arrays", f"Count<{_WORDS[itemsize]}>", 1, y, value, 0, 1)


def _arange(r: Recorder, y: Place, count: int) -> None:
    r.launch("arrays", "Count<int64_t>", count, y, 0, 1, count)


def _check_range(r: Recorder, x: Place, count: int, limit: int, error: Any) -> None:
    arguments = r.failure, x, count, limit, r.error_code(error)
    r.launch("arrays", "CheckRange", min(count, 1), *arguments, threads=THREADS)


def _take(r: Recorder, table: Place, chosen: Place, indices: Place, *sizes: int) -> None:
    outer, size, count, width = sizes
    word = math.gcd(8, width, table.offset, chosen.offset)
    arguments = chosen, table, indices, outer, size, count, width // word
    r.launch("arrays", f"Take<{_WORDS[word]}>", outer * count * width // word, *arguments)


def _scatter_add(term: str, itemsize: int, r: Recorder, *arguments: Any) -> None:
    *arrays, outer, size, count, width = arguments
    if strips := count and ceil_div(outer * width // itemsize, WARP):
        classes = 1 << min(size, 4 * count, _MOST_WARPS // strips).bit_length()
        sizes = outer, size, count, width // itemsize, classes
        r.launch("arrays", f"ScatterAdd<{term}>", strips * classes * WARP, *arrays, *sizes)


def _argsort(r: Recorder, y: Place, x: Place, on_integers: int, *sizes: int) -> None:
    descending, rows, terms, count = sizes
    kernel, items = f"Sort<{'int64_t' if on_integers else 'float'}>", rows * terms
    spares = [r.floats(2 * items) for _ in range(2) if terms > _FIRST_RUN]
    runs: Pointer = 0
    span = _FIRST_RUN
    while span < terms:
        spares.reverse()
        r.launch("sorting", kernel, items, spares[0], runs, x, descending, rows, terms, terms, span)
        runs, span = spares[0], 2 * span
    r.launch("sorting", kernel, items, y, runs, x, descending, rows, terms, count, span)


def _random(r: Recorder, y: Place, key: Place, count: int) -> None:
    r.launch("arrays", "Random", ceil_div(count, 4), y, key, count)


def _reduce(r: Recorder, y: Place, x: Place, number: int, on_integers: int, *sizes: int) -> None:
    kind = list(kernels.native.REDUCTIONS)[number]
    outer, terms, inner = sizes
    term = "int64_t" if on_integers else "float"
    if kind in ("max", "min", "argmax"):
        group = WARP if terms >= WARP and (inner == 1 or outer * inner < 1 << 14) else 1
        result = "int64_t" if kind == "argmax" else term
        kernel = f"Extreme<REDUCE_{kind}, {result}, {term}, {group}>"
        r.launch("reductions", kernel, outer * inner * group, y, x, *sizes)
    elif on_integers or "cumsum" in kind or terms <= _STRANDS:  # which then have a term each
        total = "uint64_t" if on_integers else "double"
        kernel = f"RunningSum<REDUCE_{kind.removeprefix('blocked_')}, {term}, {total}, {term}>"
        r.launch("reductions", kernel, outer * inner, y, x, *sizes)
    elif kind == "sum" and terms >= _LONG_SUM and _are_few(r, outer * inner):
        strands = r.floats(2 * outer * _STRANDS * inner)
        _long_strands(r, strands, x, *sizes, count=_STRANDS, term="float", result="double")
        _add_doubles(r, y, strands, outer, _STRANDS, inner)
    elif kind == "sum" or terms <= SUM_BLOCK:
        r.launch("reductions", "Sum<float>", outer * inner * _STRANDS, y, x, *sizes, 1, terms)
    else:
        blocks = ceil_div(terms, SUM_BLOCK)
        totals = r.floats(2 * (count := outer * blocks * inner))
        r.launch(
            "reductions", "Sum<double>", count * _STRANDS, totals, x, *sizes, blocks, SUM_BLOCK
        )
        _add_doubles(r, y, totals, outer, blocks, inner)


def _add_doubles(r: Recorder, y: Place, x: Place, outer: int, terms: int, inner: int) -> None:
    if terms > _MANY_TOTALS and _are_few(r, outer * inner):
        _long_strands(r, y, x, outer, terms, inner, count=1, term="double", result="float")
    else:
        kernel = "RunningSum<REDUCE_sum, float, double, double>"
        r.launch("reductions", kernel, outer * inner, y, x, outer, terms, inner)


def _are_few(r: Recorder, sums: int) -> bool:
    return sums <= WARP * r.device.processors


def _long_strands(
    r: Recorder, y: Place, x: Place, *sizes: int, count: int, term: str, result: str
) -> None:
    outer, _, inner = sizes
    blocks = ceil_div(outer * count * inner, WARP)
    kernel = f"LongStrands<{count}, {result}, {term}>"
    r.launch("reductions", kernel, blocks, y, x, *sizes, threads=THREADS)


ARRAYS: dict[str, Row] = {
    "store": _store,
    "arange": _arange,
    "copy": copy,
    "canonicalize": lambda r, x, count: None,  # `transfer` does it, on each result's way out
    "check_range": _check_range,
    "take": _take,
    "scatter_add": functools.partial(_scatter_add, "float", 4),
    "scatter_add_integers": functools.partial(_scatter_add, "uint64_t", 8),
    "argsort": _argsort,
    "random": _random,
    "reduce": _reduce,
}
