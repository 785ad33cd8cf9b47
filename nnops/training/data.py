"""Batches from arrays or from any re-iterable, in passes that can be entered at any batch."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import xxhash

from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import compatible
from nnops.module.tables import is_array
from nnops.training.generators import Draws
from nnops.training.notices import warn
from nnops.validate import integer

Batch = tuple[np.ndarray, ...]
Rest = Iterator[Batch] | None  # of a pass, if it has begun
Inputs = Sequence[Tensor] | None  # the step's inputs, if it is a `K.function`


def batching(batch_size: int, n: int, seed: int | None = None) -> Iterator[tuple[int, int]]:
    """The `(start, end)` of each batch of `n` rows, in order or shuffled by `seed`."""
    size, n = integer(batch_size, "batch_size", 1), integer(n, "n")
    bounds = [(start, min(start + size, n)) for start in range(0, n, size)]
    if seed is not None:
        order = np.random.RandomState(integer(seed, "seed", 0, 2**32 - 1)).permutation(len(bounds))
        bounds = [bounds[i] for i in order]
    return iter(bounds)


class Arrays:
    """Columns of equal length. The order of a pass depends only on the seed and its number."""

    def __init__(self, columns: Sequence[Any], size: int, shuffle_level: int, place: str) -> None:
        self.columns = [_indexable(column) for column in columns]
        lengths = [column.shape[0] if len(column.shape) else None for column in self.columns]
        if None in lengths or len(set(lengths)) > 1:
            shapes = ", ".join(str(tuple(column.shape)) for column in self.columns)
            raise ShapeError(f"{place} needs arrays of equal length, got shapes {shapes}")
        self.rows: int = lengths[0] or 0
        if not self.rows:
            raise ArgumentError(f"{place} is empty")
        self.size, self.shuffle_level = size, shuffle_level
        self.batches: int | None = -(-self.rows // size)

    def open(self, number: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Pass `number`, from batch `start` on. Only one batch is read at a time."""
        # RandomState's streams are frozen, so a run resumes alike under any later NumPy.
        random = np.random.RandomState([seed, number])
        firsts = np.arange(0, self.rows, self.size)
        if self.shuffle_level == 1:
            random.shuffle(firsts)
        order = random.permutation(self.rows) if self.shuffle_level == 2 else None
        takers = list(map(_taker, self.columns))
        for first in firsts[start:].tolist():
            rows = slice(first, first + self.size)
            if order is None:
                yield tuple([np.asarray(column[rows]) for column in self.columns])
            else:
                chosen = order[rows]
                yield tuple([take(chosen) for take in takers])

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        """Whether every batch is known to suit `inputs`, but for the precision of its floats."""
        return len(inputs) == len(self.columns) and all(
            isinstance(column, np.ndarray)
            and (column.dtype == tensor.dtype or column.dtype.kind == tensor.dtype.kind == "f")
            and tensor.shape[:1] == (None,)
            and compatible(tensor.shape, column.shape)
            for tensor, column in zip(inputs, self.columns, strict=True)
        )

    def reset(self) -> None:
        """Forget the passes so far."""

    def peek(self, number: int, seed: int) -> Batch:
        """The first batch of pass `number`, which `open` will give again."""
        return next(self.open(number, seed))

    def layout(self) -> dict[str, int]:
        """What must not change between a checkpoint and its resumption."""
        return {"rows": self.rows, "batch_size": self.size, "shuffle_level": self.shuffle_level}

    def get_state(self) -> dict[str, Any]:
        return {}

    def seek(self, state: dict[str, Any], number: int, seed: int, start: int | None) -> Rest:
        """Stand where `number` passes have ended. Return the rest of the next, if it had begun."""
        return None if start is None else self.open(number, seed, start)


class Stream:
    """A re-iterable of batches. A digest of each pass tells how to get back to a place in it."""

    def __init__(self, source: Any, inputs: Inputs, place: str) -> None:
        self.source, self._inputs, self._place = source, inputs, place
        self.batches: int | None = _length(source)
        if self.batches == 0:
            raise ArgumentError(f"{place} is empty")
        self.reset()

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return False

    def reset(self) -> None:
        self._digests: list[str] = []
        self._digest = xxhash.xxh3_64()
        self._draws: dict[int, Draws] = {}  # of each pass that has been opened
        self._unread: Iterator[Batch] | None = None

    def peek(self, number: int, seed: int) -> Batch:
        batches = self.open(number, seed)
        batch = next(batches)
        self._unread = itertools.chain([batch], batches)
        return batch

    def open(self, number: int, seed: int) -> Iterator[Batch]:
        unread, self._unread = self._unread, None
        return unread or self._read(number)

    def _items(self, number: int) -> Iterator[Any]:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(number)
        yield from batches_of(self.source)

    def _read(self, number: int) -> Iterator[Batch]:
        self._digest.reset()
        seen = 0
        for item in self._draws.setdefault(number, Draws()).follow(self._items(number)):
            batch = tuple(map(np.asarray, _columns(item, self._inputs, self._place)))
            for array in batch:
                if array.dtype.kind in "biuf":
                    self._digest.update(np.ascontiguousarray(array).reshape(-1).data)
            if not batch or (batch[0].ndim and not len(batch[0])):
                continue
            seen += 1
            yield batch
        if not seen:
            cause = "is empty" if not number else "gave no batches when it was read again"
            raise ArgumentError(f"{self._place} {cause}")
        self.batches = seen
        self._digests[number:] = [self._digest.hexdigest()]

    def layout(self) -> dict[str, int]:
        return {}

    def get_state(self) -> dict[str, Any]:
        digests = {"passes": list(self._digests), "so_far": self._digest.hexdigest()}
        draws = {number: asdict(draws) for number, draws in self._draws.items()}
        return {"batches": self.batches, **digests, "draws": draws}

    def seek(self, state: dict[str, Any], number: int, seed: int, start: int | None) -> Rest:
        """Data that reshuffles itself is read through again, without training, to catch up."""
        digests, is_same = state["passes"], True
        self._draws = {i: Draws(**copy.deepcopy(d)) for i, d in state.get("draws", {}).items()}
        is_steady = isinstance(self.source, list | tuple) or len(set(digests)) == 1 < len(digests)
        if not is_steady and not hasattr(self.source, "set_epoch"):
            is_same = sum(not self._replay(i, digest) for i, digest in enumerate(digests)) == 0
        elif number and self._draws.get(0, Draws()).used:
            next(self._read(0))  # a loader with persistent workers draws their seed only once
        self._digests, self.batches = list(digests), state["batches"]
        if start is None and not number and (self._draws or "draws" not in state):
            self.peek(number, seed)  # as the run had done before its first checkpoint
        rest = None if start is None else self.open(number, seed)
        if rest is not None and start:
            skipped = sum(1 for _ in itertools.islice(rest, start))
            is_same &= skipped == start and self._digest.hexdigest() == state["so_far"]
        if not is_same:
            warn(
                f"{self._place} does not repeat the batches it gave before the checkpoint, so the "
                "run goes on but will not match an unbroken one; seed its shuffling"
            )
        return rest

    def _replay(self, number: int, digest: str) -> bool:
        """Read a pass again, and tell whether it is as it was, as far as can be known."""
        for _ in self._read(number):
            pass
        return self._digests[number] == digest or not self._draws[number].is_repeatable


def as_batches(
    data: Any, inputs: Inputs, size: int, shuffle_level: int, place: str
) -> Arrays | Stream:
    if isinstance(data, Mapping):
        data = tuple(_columns(data, inputs, place))
    if isinstance(data, tuple) and any(map(is_array, data)):
        data = tuple(_flattened(data))  # such as `([x1, x2], y)`
    if is_array(data):
        return Arrays([data], size, shuffle_level, place)
    if isinstance(data, list | tuple) and data and _are_columns(data, inputs):
        return Arrays(data, size, shuffle_level, place)
    if isinstance(data, str | bytes | Tensor) or not gives_batches(data):
        raise DTypeError(
            f"{place} must be arrays, a tf.data.Dataset or a re-iterable of batches, "
            f"got {type(data).__name__}"
        )
    return Stream(data, inputs, place)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def gives_batches(source: object) -> bool:
    return _is_iterable(source) or callable(source)


def batches_of(source: Any) -> Iterator[Any]:
    return iter(source if _is_iterable(source) else source())


def _holds_numbers(value: object) -> bool:
    """Whether `value` is a nested list of plain numbers."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float | np.generic | range | list)


def _are_columns(items: Sequence[Any], inputs: Inputs) -> bool:
    """A tuple of arrays is columns. So is a list of them, unless the step takes only one input."""
    if isinstance(items, list) and inputs is not None and len(inputs) == 1 < len(items):
        return not all(is_array(item) or isinstance(item, list | tuple | dict) for item in items)
    return all(is_array(item) or _holds_numbers(item) for item in items)


def _columns(batch: Any, inputs: Inputs, place: str) -> list[Any]:
    """The arrays of a batch, in the order of the step's inputs."""
    if not isinstance(batch, Mapping):
        return _flattened(batch)
    if inputs is None:
        return list(batch.values())
    keys = [tensor if tensor in batch else tensor.name for tensor in inputs]
    if not all(key in batch for key in keys):
        names = [tensor.name for tensor in inputs]
        raise ArgumentError(f"{place} has the keys {list(batch)}, but the inputs are named {names}")
    return [batch[key] for key in keys]


def _flattened(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        batch = tuple(batch.values())
    if isinstance(batch, tuple) or (isinstance(batch, list) and not _holds_numbers(batch)):
        return [array for item in batch for array in _flattened(item)]
    return [batch]


def _indexable(column: Any) -> Any:
    """Arrays on disk (memory maps, HDF5, Zarr) stay there. Frames and tensors become arrays."""
    in_memory = not is_array(column) or hasattr(column, "to_numpy") or hasattr(column, "numpy")
    return np.asarray(column) if in_memory else column


def _taker(column: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A function from the numbers of some rows to those rows."""
    if isinstance(column, np.ndarray):
        array = np.asarray(column)
        # `take` is the quicker, but would copy the whole of a view such as windows.
        return partial(array.take, axis=0) if array.flags.c_contiguous else array.__getitem__

    def take(rows: np.ndarray) -> np.ndarray:
        ascending, back = np.unique(rows, return_inverse=True)  # HDF5 reads rows in order only
        return np.asarray(column[ascending])[back]

    return take


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:  # also what a tf.data.Dataset of unknown size raises
        return None
