"""Writing a kernel for each fused chain, from the table of links that csrc/fused.h describes.

A chain with no reduction has a thread for each element, or for each four. Any other has a warp for
each row, and computes what each reduction needs in a pass of its own, so a row may have any length.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nnops import kernels
from nnops.engines.exact.cuda.arrays import grouped, simplified
from nnops.engines.exact.cuda.launches import WARP, Recorder
from nnops.engines.exact.failures import division_by_zero
from nnops.engines.exact.planner.fusion import ROW_SUMS, SOFTMAXES

_DIVISIONS = ("int_floor_divide", "int_mod")


class Link(NamedTuple):
    operation: str
    type: str
    per_row: bool
    output: int
    operands: tuple[int, ...]

    @property
    def stored_as(self) -> str:
        return {"float32": "float", "boolean": "uint8_t"}.get(self.type, f"{self.type}_t")

    @property
    def reads(self) -> tuple[int, ...]:
        return () if self.operation == "load" else self.operands


@functools.cache
def _read_links(table: tuple[tuple[Any, ...], ...]) -> tuple[Link, ...]:
    operations, types = list(kernels.native.OPERATIONS), list(kernels.native.TYPES)
    return tuple(
        Link(operations[code], types[kind], per_row, output, tuple(x for x in operands if x >= 0))
        for code, kind, per_row, _, output, *operands in table
    )


def fused(r: Recorder, table: np.ndarray, *arguments: Any) -> None:
    links = _read_links(tuple(map(tuple, table.tolist())))
    _, _, _, keeps_rows, input_count, output_count, *rest = arguments
    inputs, rest = rest[:input_count], rest[input_count:]
    outputs, layout = rest[:output_count], rest[output_count:]
    sizes, strides = simplified(layout, input_count, kept=keeps_rows)
    group = 1
    if not keeps_rows and all(y.is_aligned for y in outputs):
        group, sizes, strides = grouped(sizes, strides, inputs)
    in_groups = tuple(group > 1 and each[-1] != 0 for each in strides)
    items = math.prod(sizes[:-1]) * WARP if keeps_rows else math.prod(sizes)
    may_fail = any(link.operation in _DIVISIONS for link in links)
    failure = (r.failure, r.error_code(division_by_zero)) if may_fail else (0, 0)
    width = [sizes.pop(), *(each.pop() for each in strides)] if keeps_rows else []
    numbers = *width, math.prod(sizes), *sizes, *(n for each in strides for n in each)
    code = _definition(links, len(sizes), keeps_rows, group, in_groups)
    r.launch(code, "Chain", items, *outputs, *failure, *inputs, *numbers, written=output_count + 1)


@functools.cache
def _definition(
    links: tuple[Link, ...], rank: int, keeps_rows: bool, group: int, in_groups: tuple[bool, ...]
) -> str:
    """A thread computes a `group` of neighbours. An input not `in_groups` has one value for all."""
    loads = [link for link in links if link.operation == "load"]
    stores = sorted((link for link in links if link.output >= 0), key=lambda link: link.output)
    writer = _Writer(links, keeps_rows, in_groups)
    lines = [
        '#include "chains.cuh"',
        f"struct Chain : MemoryBound {{ static constexpr int WIDTH = {group};",
        *(f"{link.stored_as} *y{link.output};" for link in stores),
        "Failure *failure; int64_t error;",
        *(f"const {link.stored_as} *x{link.operands[0]};" for link in loads),
        f"int64_t width, steps[{len(loads)}];" if keeps_rows else "",
        f"int64_t count; Layout<{rank}, {len(loads)}> layout;",
        "INLINE void run() const {",
        f"EACH_GROUP(item, count, {'WARP' if keeps_rows else 1}) {{",
        f"int64_t at[{len(loads)}]; layout.locate(item, at);",
        *(writer.by_rows() if keeps_rows else writer.by_elements()),
        "}}};",
    ]
    return "\n".join(lines)


class _Writer:
    """Link `n` is the variable `vn`. Within a row or a group, `i` is the column."""

    def __init__(
        self, links: tuple[Link, ...], keeps_rows: bool, in_groups: tuple[bool, ...]
    ) -> None:
        self._links, self._keeps_rows, self._in_groups = links, keeps_rows, in_groups
        self._outputs = [n for n, link in enumerate(links) if link.output >= 0]

    def by_elements(self) -> Iterator[str]:
        for link in self._links:
            if link.operation == "load" and self._in_groups[x := link.operands[0]]:
                yield f"const auto in{x} = Group<WIDTH, {link.stored_as}>::at(x{x} + at[{x}]);"
        outputs = {n: self._links[n] for n in self._outputs}
        yield from (f"Group<WIDTH, {link.stored_as}> out{n};" for n, link in outputs.items())
        yield "EACH_IN_GROUP(i) {"
        yield from map(self._computed, range(len(self._links)))
        yield from (f"out{n}.x[i] = {self._result(n)};" for n in outputs)
        yield "}"
        yield from (
            f"((decltype(out{n}) *)y{y.output})[item] = out{n};" for n, y in outputs.items()
        )

    def by_rows(self) -> Iterator[str]:
        for n, link in enumerate(self._links):
            if link.operation in (*ROW_SUMS, *SOFTMAXES):
                (x,) = link.operands
                term = f"[&](int64_t i) {{ {self._within_row([x])} return v{x}; }}"
                if link.operation in ROW_SUMS:
                    yield f"const float v{n} = row_{link.operation}(width, {term});"
                else:
                    yield f"const Softmax row{n}(width, {term});"
            elif link.per_row:
                yield self._computed(n)
        full = [n for n in self._outputs if not self._links[n].per_row]
        yield from (
            f"if (!lane()) {self._stored(n, 'item')}" for n in self._outputs if n not in full
        )
        yield f"for (int64_t i = lane(); i < width; i += WARP) {{ {self._within_row(full)}"
        yield from (self._stored(n, "item * width + i") for n in full)
        yield "}"

    def _within_row(self, wanted: Iterable[int]) -> str:
        needed = set(wanted)
        for n, link in reversed(list(enumerate(self._links))):
            if n in needed and not link.per_row:
                needed.update(link.reads)
        return "\n".join(self._computed(n) for n in sorted(needed) if not self._links[n].per_row)

    def _computed(self, n: int) -> str:
        link = self._links[n]
        operands = [f"v{x}" for x in link.reads]
        if link.operation == "load":
            value = self._loaded(link)
        elif link.operation in ("store", "expand"):
            value = operands[0]
        elif link.operation in SOFTMAXES:
            value = f"row{n}.{link.operation}({operands[0]})"
        else:
            if link.operation in _DIVISIONS:
                operands[1] = f"divisor({operands[1]}, failure, error)"
            value = f"apply<DO_{link.operation}, TYPE_{link.type}>({', '.join(operands)})"
        return f"const {'integer' if 'int' in link.type else 'float'} v{n} = {value};"

    def _loaded(self, link: Link) -> str:
        (x,) = link.operands
        column = f" + i * steps[{x}]" if self._keeps_rows and not link.per_row else ""
        value = f"in{x}.x[i]" if self._in_groups[x] else f"x{x}[at[{x}]{column}]"
        return f"from_boolean({value})" if link.type == "boolean" else value

    def _stored(self, n: int, index: str) -> str:
        return f"y{self._links[n].output}[{index}] = {self._result(n)};"

    def _result(self, n: int) -> str:
        return f"to_boolean(v{n})" if self._links[n].type == "boolean" else f"v{n}"
