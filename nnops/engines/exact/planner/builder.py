"""What the rows share while a program is planned: each node's value, and the checks on sizes."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnops.engines.exact.planner.calls import Call, Check, View
from nnops.engines.exact.planner.fusion import Fuser
from nnops.errors import NNOpsError, ShapeError
from nnops.graph import Tensor, apply, constant_value, sizes
from nnops.graph.sizes import Dim, Size, Symbol
from nnops.graph.spec import INT64


class Builder:
    def __init__(self, has_threads: bool = False) -> None:
        self.has_threads = has_threads  # whether a loop's rows may be shared among a CPU's
        self.values: dict[Tensor, Any] = {}  # a view, or a list of them for several results
        self.fuser = Fuser(self.view, self.call)
        self.checks: dict[Hashable, Check] = {}
        self.readers: Counter[Tensor] = Counter()  # of each node's elements
        self.shared: dict[Hashable, Any] = {}  # whatever rows keep for each other
        self.latest_load: Call | None = None
        self._available: set[Symbol] = set()
        self._calls: list[Call] = []
        self._holders: dict[Symbol, Tensor] = {}  # of the sizes that are data, until they are read

    def call(self) -> Call:
        self._calls.append(Call(self.latest_load))
        return self._calls[-1]

    def calls_since(self, call: Call) -> list[Call]:
        return list(itertools.takewhile(lambda x: x.serial > call.serial, reversed(self._calls)))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For a body. What relies on a size that it reads is not there for the calls after it."""
        latest, available, shared = self.latest_load, set(self._available), dict(self.shared)
        yield
        if self.latest_load is not latest:
            self.latest_load, self._available, self.shared = latest, available, shared

    def close(self) -> None:
        """Break the reference cycles, which would keep variables and constants from being freed."""
        for part in (*self._calls, self.fuser, self):
            vars(part).clear()

    def view(self, node: Tensor) -> View:
        if node in self.fuser.chain_of:
            return self.fuser.stored(node)
        if node not in self.values and (array := constant_value(node)) is not None:
            self.values[node] = View.of(array)
        return self.values[node]

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def contiguous(self, x: Tensor | View) -> View:
        view = x if isinstance(x, View) else self.view(x)
        return view if view.is_contiguous else self.once(view, lambda: self.call().copy_of(view))

    def reshaped(self, view: View, shape: Sequence[Dim]) -> View:
        found = view.reshaped(shape) or self.contiguous(view).reshaped(shape)
        assert found
        return found

    def integers(self, x: Tensor) -> View:
        """`x` as contiguous int64, where no other thread can change it after it is checked."""
        if x.dtype != INT64:
            self.fuser.add(x := apply("cast", x, dtype="int64"))
        view = self.view(x)
        is_own = view.buffer.writer or view.buffer.constant is not None
        return self.contiguous(view) if is_own else self.call().copy_of(view)

    def broadcast(self, view: View, shape: Sequence[Dim]) -> View:
        strides: list[Dim] = [0] * (len(shape) - len(view.sizes))
        for have, stride, want in zip(view.sizes, view.strides, shape[len(strides) :], strict=True):
            if have != want and have != 1:
                fitted = sizes.derive("broadcast", have, want)
                self.require_equal(fitted, want, "cannot broadcast an axis of {} to {}")
                stride *= sizes.minimum(sizes.maximum(have - 1, 0), 1)
            strides.append(0 if have == 1 else stride)
        return view.arranged(shape, strides)

    def require_equal(self, a: Dim, b: Dim, message: str) -> None:
        if a != b:
            self._require("require_equal", a, b, message, ShapeError)

    def require_at_least(
        self, a: Dim, b: Dim, message: str, kind: type[NNOpsError] = ShapeError
    ) -> None:
        if not sizes.is_natural(a - b):
            self._require("require_at_least", a, b, message, kind)

    def require_natural(self, shape: Sequence[Dim]) -> None:
        for size in shape:
            self.require_at_least(size, 0, "a size cannot be negative, got {}")

    def require_shape(self, what: str, have: Sequence[Dim], want: Sequence[Dim]) -> None:
        for axis, (a, b) in enumerate(zip(have, want, strict=True)):
            self.require_equal(a, b, f"{what} has size {{}} on axis {axis}, and needs {{}}")

    def _require(self, name: str, a: Dim, b: Dim, message: str, kind: type[NNOpsError]) -> None:
        error = functools.partial(_error, kind, message)
        after = self.latest_load
        self.checks.setdefault((name, a, b, after), Check(name, a, b, error, after))

    def note_holder(self, node: Tensor) -> None:
        """Remember where a size that is data can be read, if `node` is the first to hold it."""
        size = node.symbolic.item() if node.symbolic is not None and not node.ndim else None
        if isinstance(size, Size) and (symbol := size.symbol) and symbol.from_data:
            self._holders.setdefault(symbol, node)

    def load_sizes(self, wanted: Sequence[Dim]) -> None:
        """Have the program read from its tensors whatever these sizes depend on."""
        for symbol in sizes.symbols_in_order(wanted, self._available):
            self._available.add(symbol)
            if symbol.from_data and not symbol.operation:
                self.load(symbol, self.view(self._holders[symbol]))

    def load(self, symbol: Symbol, holder: View) -> None:
        self._available.add(symbol)
        self.latest_load = self.call()
        self.latest_load.add("load", symbol, holder, holder.dtype.itemsize)


def _error(kind: type[NNOpsError], message: str, *values: int) -> NNOpsError:
    return kind(message.format(*values))
