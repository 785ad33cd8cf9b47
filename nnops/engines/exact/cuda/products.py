"""The rows for products, convolutions and pooling, and the choice of a product's tiles."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnops.engines.exact.cuda.arrays import SUM_BLOCK, Row, copy, grouped, simplified
from nnops.engines.exact.cuda.launches import Place, Pointer, Recorder, ceil_div
from nnops.errors import EngineError
from nnops.graph import geometry

_MOST_SCRATCH = 12 << 20  # floats, where more would only be quicker
_LONGEST = 2**31 - 1024  # side of a matrix: the kernels count along those in 32 bits
_WINDOWS = 15  # arguments that say where windows lie
_NO_BATCH = (1, 1, 1, *[0] * 6)


class Operand(NamedTuple):
    """A matrix. If it is stored `by_rows`, the elements of a row are neighbours."""

    type: str
    by_rows: bool
    fields: tuple[Pointer, ...]


def dense(at: Place, width: int, stride: int, by_rows: bool = True, *steps: int) -> Operand:
    """`width` elements are neighbours, and `steps` are the strides between a batch's matrices."""
    is_aligned = at.is_aligned and math.gcd(4, width, stride, *steps) == 4
    return Operand(f"Dense<{is_aligned:d}>", by_rows, (at, stride))


def packed(at: Place, columns: int) -> Operand:
    return dense(at, geometry.padded(columns), geometry.padded(columns))


class Chains(NamedTuple):
    """A product's terms. They are cut at each multiple of SUM_BLOCK, or as a table says."""

    depth: int
    number: int
    cuts: Pointer = 0

    @classmethod
    def of(cls, depth: int) -> "Chains":
        return cls(depth, max(1, ceil_div(depth, SUM_BLOCK)))


class Ends(NamedTuple):
    start: Pointer = 0
    bias: Pointer = 0
    relu: int = 0


class Tile(NamedTuple):
    """A block's outputs, the terms that it stages at once, and each thread's outputs."""

    height: int
    width: int
    depth: int
    rows: int
    columns: int
    at_once: int  # blocks on one processor
    rate: float  # multiply-adds in a cycle of a busy processor, as measured on an H100

    @property
    def threads(self) -> int:
        return self.height * self.width // (self.rows * self.columns)

    def shared_bytes(self, adds_chains: bool) -> int:
        slabs = 2 * self.depth * (self.height + self.width + 8)
        return 4 * (slabs + adds_chains * self.height * self.width)

    def blocks(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.height) * ceil_div(columns, self.width)

    def cycles(self, blocks: int, depth: int) -> float:
        """Roughly, for one processor. With few threads it waits for memory."""
        rate = self.rate * min(1, 0.65 + blocks * self.threads / 1024)
        busiest = blocks + (blocks > self.at_once) / 2  # those that wait are not shared evenly
        work = busiest * self.height * self.width * (depth + 16) / rate
        return max(work, 700 * ceil_div(depth, self.depth))


TILES = [
    Tile(128, 128, 16, 8, 8, 2, 95),
    Tile(64, 128, 16, 8, 8, 3, 93),
    Tile(64, 64, 16, 8, 4, 4, 84),
    Tile(32, 64, 32, 4, 4, 4, 74),
    Tile(32, 32, 32, 4, 4, 6, 64),
]


class Product(NamedTuple):
    """`a @ b`, for each matrix of a `batch` of three axes. Only `live_rows` count, if given."""

    a: Operand
    b: Operand
    rows: int
    columns: int
    chains: Chains
    live_rows: Pointer = 0
    batch: Sequence[int] = _NO_BATCH

    @property
    def size(self) -> int:
        return math.prod(self.batch[:3]) * self.rows * self.columns

    def into(self, r: Recorder, c: Place, ends: Ends = Ends()) -> None:  # noqa: B008
        """Record it, in one pass or with the chains side by side, whichever should be quicker."""
        number = self.chains.number
        most = min(number, _MOST_SCRATCH // max(self.size, 1))  # chains that there is room for
        folding = 4000 + number * self.size * 4 / r.device.processors / 16
        if most < 2 or self._best(r, 0)[0] <= self._best(r, most)[0] * number / most + folding:
            self._launch(r, c, range(0), ends)
        else:
            with r.scratch():
                self._in_rounds(r, c, ends, most)

    def _in_rounds(self, r: Recorder, c: Place, ends: Ends, room: int) -> None:
        """After the first round of chains, the first of `room` results is the total so far."""
        number, results = self.chains.number, r.floats(room * self.size)
        sizes = math.prod(self.batch[:3]) * self.rows, self.columns, self.live_rows
        done, kept = 0, 0
        while done < number:
            apart = range(done, min(done + room - kept, number))
            self._launch(r, results + 4 * kept * self.size, apart, Ends())
            if apart.stop == number:
                fold(r, c, results, kept + len(apart), *sizes, ends)
            else:
                fold(r, results, results, kept + len(apart), *sizes, Ends(ends.start))
            done, kept, ends = apart.stop, 1, ends._replace(start=0)

    def chains_into(self, r: Recorder, results: Place) -> None:
        """Leave each chain's result apart, for the caller to add up."""
        self._launch(r, results, range(self.chains.number), Ends())

    def _best(self, r: Recorder, apart: int) -> tuple[float, Tile]:
        def cycles(tile: Tile) -> float:
            depth = ceil_div(self.chains.depth, self.chains.number if apart else 1)
            return tile.cycles(ceil_div(self._blocks(tile, apart), r.device.processors), depth)

        fitting = (tile for tile in TILES if tile.shared_bytes(True) <= r.device.shared_bytes)
        return min((cycles(tile), tile) for tile in fitting)

    def _blocks(self, tile: Tile, apart: int) -> int:
        return (apart or 1) * math.prod(self.batch[:3]) * tile.blocks(self.rows, self.columns)

    def _launch(self, r: Recorder, c: Place, apart: range, ends: Ends) -> None:
        """Compute the chains that are `apart`, or if there are none, the whole product."""
        _, tile = self._best(r, len(apart))
        a, b, blocks = self.a, self.b, self._blocks(tile, len(apart))
        if blocks and (longest := max(self.rows, self.columns, self.chains.depth)) > _LONGEST:
            raise EngineError(f"a matrix on the GPU must have sides below 2**31, got {longest}")
        is_aligned = c.is_aligned and self.columns % 4 == 0
        options = a.type, int(a.by_rows), b.type, int(b.by_rows), int(is_aligned), *tile[:-1]
        r.launch(
            "images" if "Patches" in a.type else "product",
            f"Product<{', '.join(map(str, options))}>",
            blocks,
            *(c, *a.fields, *b.fields, self.rows, self.columns, self.live_rows, *self.chains),
            *(apart[0] if apart else -1, *ends, math.prod(self.batch[:3]), *self.batch),
            threads=tile.threads,
            shared_bytes=tile.shared_bytes(self.chains.number > 1 and not apart),
        )


def fold(
    r: Recorder,
    c: Place,
    results: Place,
    chains: int,
    rows: int,
    columns: int,
    live_rows: Pointer = 0,
    ends: Ends = Ends(),  # noqa: B008
) -> None:
    width, *_ = grouped([rows, columns], [[columns, 1]], [c])
    arguments = c, results, chains, rows, columns, live_rows, *ends
    r.launch("product", f"Fold<{width}>", rows * columns // width, *arguments)


def _matrix(matrix: Sequence[Any], *steps: int) -> Operand:
    at, rows, columns, stride, is_transposed = matrix
    return dense(at, rows if is_transposed else columns, stride, not is_transposed, *steps)


def _pack(r: Recorder, to: Place, *matrix: Any) -> None:
    """Here a packed matrix is stored by rows, with each row padded."""
    at, rows, columns, stride, is_transposed = matrix
    strides = (1, stride) if is_transposed else (stride, 1)
    copy(r, to, at, 4, 2, rows, columns, geometry.padded(columns), 1, *strides)


def _matmul(r: Recorder, c: Place, b: Place, columns: int, *rest: Any) -> None:
    *a, bias, relu = rest
    product = Product(_matrix(a), packed(b, columns), a[1], columns, Chains.of(a[2]))
    product.into(r, c, Ends(0, bias, relu))


def _batched_matmul(r: Recorder, c: Place, *rest: Any) -> None:
    (a, *a_form), (b, *b_form) = rest[:5], rest[5:10]
    sizes, (a_steps, b_steps) = simplified(rest[10:], 2)
    inner = [*[1, 1, *sizes][-3:], *[0, 0, *a_steps][-3:], *[0, 0, *b_steps][-3:]]
    for index in itertools.product(*map(range, sizes[:-3])) if all(sizes) else ():
        left, right = (
            _matrix([at + 4 * sum(map(operator.mul, index, steps)), *form], *steps)
            for at, form, steps in [(a, a_form, a_steps), (b, b_form, b_steps)]
        )
        product = Product(left, right, a_form[0], b_form[1], Chains.of(a_form[1]), 0, inner)
        product.into(r, c)
        c += 4 * product.size


class _Windows(NamedTuple):
    batch: int
    channels: int
    filters: int
    height: int
    down: int
    taps_down: int
    y_stride: int
    y_dilation: int
    y_pad: int
    width: int
    across: int
    taps_across: int
    x_stride: int
    x_dilation: int
    x_pad: int

    @property
    def number(self) -> int:
        return self.batch * self.down * self.across

    @property
    def terms(self) -> int:
        return self.taps_down * self.taps_across * self.channels

    @property
    def values(self) -> int:
        return self.batch * self.height * self.width * self.channels

    def group(self, *arrays: Pointer) -> int:
        """The channels that a thread can load or store at once."""
        are_aligned = all(x.is_aligned for x in arrays if isinstance(x, Place))
        return 4 if are_aligned and self.channels % 4 == 0 else 1

    def patches(self, images: Place, by_rows: bool) -> Operand:
        is_aligned = self.group(images) == 4
        # With no channels there is no term, but the kernel still divides by their number.
        fields = images, *self._replace(channels=self.channels or 1)
        return Operand(f"Patches<{is_aligned:d}>", by_rows, fields)


def _conv(r: Recorder, features: Place, images: Place, kernel: Place, *rest: Any) -> None:
    w, b = _Windows(*rest[:_WINDOWS]), packed(kernel, rest[2])
    product = Product(w.patches(images, True), b, w.number, w.filters, Chains.of(w.terms))
    product.into(r, features, Ends(0, *rest[_WINDOWS:]))


def _conv_pool(r: Recorder, pooled: Place, images: Place, kernel: Place, *rest: Any) -> None:
    conv, pooling = rest[: _WINDOWS + 2], rest[_WINDOWS + 2 :]
    _conv(r, features := r.floats(_Windows(*pooling[:-1]).values), images, kernel, *conv)
    _pool(r, pooled, features, *pooling)


def _conv_transpose(r: Recorder, images: Place, features: Place, kernel: Place, *rest: int) -> None:
    whole = _Windows(*rest)
    each = max(1, _MOST_SCRATCH // (whole.down * whole.across * whole.terms + 1))
    for first in range(0, whole.batch if whole.values else 0, each):
        w = whole._replace(batch=min(each, whole.batch - first))
        with r.scratch():
            a, shares = dense(features, w.filters, w.filters), r.floats(w.number * w.terms)
            product = Product(a, packed(kernel, w.terms), w.number, w.terms, Chains.of(w.filters))
            product.into(r, shares)
            _spread(r, "TapShare", w, images, shares)
        images, features = images + 4 * w.values, features + 4 * w.number * w.filters


def _conv_kernel_gradient(r: Recorder, y: Place, images: Place, dy: Place, *rest: int) -> None:
    w = _Windows(*rest)
    a = w._replace(down=w.down or 1, across=w.across or 1).patches(images, False)
    b = dense(dy, w.filters, w.filters)
    Product(a, b, w.terms, w.filters, Chains.of(w.number)).into(r, y)


def _depthwise(r: Recorder, *arguments: Any) -> None:
    *given, bias, relu = arguments
    w = _Windows(*given[3:])
    r.launch("images", "Depthwise", w.number * w.channels, *given, *Ends(0, bias, relu))


def _depthwise_input_gradient(r: Recorder, *arguments: Any) -> None:
    r.launch("images", "DepthwiseInputGradient", _Windows(*arguments[3:]).values, *arguments)


def _depthwise_kernel_gradient(r: Recorder, y: Place, images: Place, dy: Place, *rest: int) -> None:
    w = _Windows(*rest)
    chains = Chains.of(w.number).number
    results = r.floats(count := chains * w.terms)
    r.launch("images", "DepthwiseBlocks", count, results, images, dy, *w, count)
    fold(r, y, results, chains, 1, w.terms)


def _pool(r: Recorder, features: Place, images: Place, *rest: int) -> None:
    w = _Windows(*rest[:-1])
    width = w.group(features, images)
    r.launch("images", f"Pool<{width}>", w.number * w.channels // width, features, images, *rest)


def _pool_gradient(r: Recorder, *arguments: Any) -> None:
    _spread(r, "PoolShare", _Windows(*arguments[4:]), *arguments[:4])


def _spread(r: Recorder, share: str, w: _Windows, *arrays: Pointer) -> None:
    width = w.group(*arrays)
    r.launch("images", f"Spread<{share}, {width}>", w.values // width, *arrays, *w)


PRODUCTS: dict[str, Row] = {
    "pack": _pack,
    "matmul": _matmul,
    "batched_matmul": _batched_matmul,
    "conv": _conv,
    "conv_pool": _conv_pool,
    "conv_transpose": _conv_transpose,
    "conv_kernel_gradient": _conv_kernel_gradient,
    "depthwise": _depthwise,
    "depthwise_input_gradient": _depthwise_input_gradient,
    "depthwise_kernel_gradient": _depthwise_kernel_gradient,
    "pool": _pool,
    "pool_gradient": _pool_gradient,
}
