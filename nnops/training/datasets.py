"""The data of `fit`, `evaluate` and `predict`, told apart into inputs, targets and lengths."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.traversal import leaves, map_leaves, tensors_in, with_tensors
from nnops.module import NNOps, first_input, structure, tables, type_name
from nnops.module.tables import Column, Sequences
from nnops.training import generators
from nnops.training.data import batches_of, gives_batches
from nnops.training.targets import checked_weights

Names = dict[str, list[Any] | None]  # the columns of each input or target that was a DataFrame

# Those that each model was last fitted on, in this process.
_fitted_names: weakref.WeakKeyDictionary[NNOps, Names] = weakref.WeakKeyDictionary()


class Part:
    """Some consecutive rows of a column, which stay where they are."""

    def __init__(self, column: Column, rows: range) -> None:
        self._column, self._rows = column, rows
        self.shape, self.dtype = (len(rows), *column.shape[1:]), column.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return self._column[self._rows[rows].start : self._rows[rows].stop]
        return self._column[rows + self._rows.start]


def _part(column: Column, rows: range) -> Column:
    if isinstance(column, Sequences):
        return Sequences(column.items[rows.start : rows.stop], "the data", column.shape[1])
    return column[rows.start : rows.stop] if isinstance(column, np.ndarray) else Part(column, rows)


@dataclass
class Dataset:
    """`x` and `y` are each a column, or a list or dict of them. Of a stream, its first batch."""

    prefix: str  # how messages tell its `x` from another's
    x: Any
    y: Any
    lengths: np.ndarray | None
    names: Names
    weights: np.ndarray | None = None
    stream: Any = None
    keys: list[str] | None = None  # of `columns`, in a stream of dicts
    first_row: int = 0  # in what the user gave

    @property
    def inputs(self) -> list[Column]:
        return leaves(self.x)

    @property
    def columns(self) -> list[Column]:
        """In the order of a batch's arrays."""
        return [c for c in leaves([self.x, self.y, self.lengths, self.weights]) if c is not None]

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Sequences) for column in self.inputs)

    @property
    def rows(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def data(self) -> Any:
        """What `MainLoop` takes."""
        return tuple(self.columns) if self.stream is None else self.stream

    def with_weights(self, weights: Any) -> Self:
        if self.stream is not None:
            raise ArgumentError("sample_weights go with arrays, not with an iterable of batches")
        column = checked_weights(weights, "sample_weights", np.dtype("float64"))
        if column.shape != (self.rows,):
            raise ShapeError(
                f"sample_weights needs one for each of {self.rows} rows, got shape {column.shape}"
            )
        return replace(self, weights=column)

    def split(self, share: float) -> tuple[Self, Self]:
        """The first rows, and the last `share` of them."""
        if self.stream is not None:
            raise ArgumentError(
                "a share of an iterable of batches cannot be held out; give valid= data of its own"
            )
        held_out = round(self.rows * share) if 0 < share < 1 else 0
        if not 0 < held_out < self.rows:
            raise ArgumentError(
                f"valid={share} of {self.rows} rows leaves none to validate or to train on; give a "
                "share between 0 and 1, or data"
            )
        rows = range(self.rows)
        return self._rows(rows[:-held_out]), replace(self._rows(rows[-held_out:]), weights=None)

    def _rows(self, rows: range) -> Self:
        fields = {name: getattr(self, name) for name in ("x", "y", "lengths", "weights")}
        cut = map_leaves(lambda c: None if c is None else _part(c, rows), fields)
        return replace(self, **cut, first_row=rows.start)

    def check_inputs(self, model: NNOps) -> None:
        """Refuse NaN and infinities outside the padding."""
        masks_nan = any(map(_masks_nan, structure.walk(model)))
        for key, column in labelled_leaves(self.x, "x"):
            what, names = self.prefix + key, self.names[key]
            for rows, array in tables.chunks(column) if column.dtype.kind == "f" else ():
                is_real = None
                if self.lengths is not None and self.is_sequence(column):
                    is_real = tables.real_steps(array, self.lengths[rows])
                if masks_nan and array.ndim > 1:
                    is_kept = ~np.isnan(array).all(tuple(range(2, array.ndim)))
                    is_real = is_kept if is_real is None else is_real & is_kept
                tables.check_finite(array, what, names, self.first_row + rows.start, is_real)

    def is_sequence(self, column: Column) -> bool:
        """Whether the input `column` has the steps that `lengths` count."""
        leader = _leader(self.x)
        # A row of floats is features, even if they are as many as the steps.
        has_steps = len(column.shape) > 2 or column.dtype.kind != "f" or column.shape[-1] is None
        is_alike = has_steps and column.shape[1:2] == leader.shape[1:2]
        return self.lengths is not None and (column is leader or is_alike)

    def check_alike(self, other: "Dataset") -> None:
        for key, ours in self.names.items():
            if ours and (theirs := other.names.get(key)) and ours != theirs:
                raise ArgumentError(
                    f"{key} has the columns {ours}, and {other.prefix}{key} has {theirs}; give "
                    "both the same ones, in the same order"
                )

    def remember_order(self, model: NNOps) -> None:
        _fitted_names[model] = self.names

    def check_order(self, model: NNOps) -> None:
        """Refuse the columns that `model` was fitted on, in another order."""
        for key, fitted in _fitted_names.get(model, {}).items():
            if fitted and (now := self.names.get(key)) != fitted and set(now or ()) == set(fitted):
                raise ArgumentError(
                    f"{key} has the columns {now}, and the model was fitted on {fitted}; put them "
                    "in that order"
                )


def _masks_nan(op: Any) -> bool:
    return type_name(op) == "Masking" and op.value != op.value


def labelled_leaves(value: Any, what: str) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{what}[{key!r}]", item) for key, item in items]
    return [(what, value)]


def is_stream(x: Any) -> bool:
    """Whether `x` is batches, as a `tf.data.Dataset`, a `DataLoader` or a list of tuples is."""
    if isinstance(x, list):
        is_batch = (isinstance(item, tuple | Mapping) and _holds_arrays(item) for item in x)
        return bool(x) and all(is_batch)
    is_other = isinstance(x, tuple | Mapping | str | bytes | range | Tensor) or tables.is_array(x)
    return not is_other and gives_batches(x)


def _holds_arrays(value: Any) -> bool:
    return any(getattr(leaf, "ndim", 0) for leaf in leaves(_plain(value)))


def _plain(value: Any) -> Any:
    """A named tuple as a list, and any mapping as a dict."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def read(model: NNOps, x: Any, y: Any, lengths: Any, prefix: str = "") -> Dataset:
    """Data with targets. If `y` is `None`, they are in `x`."""
    if not isinstance(model, NNOps):
        raise DTypeError(
            f"the model must be an op, got {model!r}; N.Model(inputs, outputs) makes one of a graph"
        )
    if is_stream(x) or (y is None and _is_list_of_batches(x)):
        if y is not None or lengths is not None:
            raise ArgumentError(
                "x is an iterable of batches, so y and lengths belong in them: (x, y) or "
                "(x, y, lengths)"
            )
        stream, batch = _peeked(x, f"{prefix}x")
        dataset = replace(from_batch(model, batch, prefix), stream=stream)
    elif y is None:
        dataset = from_batch(model, x, prefix, lengths, is_whole=True)
    else:
        dataset = from_columns(model, x, y, lengths, prefix)
    if dataset.y is None:
        raise ArgumentError(
            f"{prefix}x comes with no targets; pass y (which is x for an autoencoder), or pairs "
            "(x, y)"
        )
    if not dataset.rows and dataset.stream is None:
        raise ArgumentError(f"{prefix}x is empty")
    return dataset


def _is_list_of_batches(x: Any) -> bool:
    """Such as `list(loader)`, whose batches are lists."""
    return isinstance(x, list) and all(isinstance(b, list) and len(b) in (2, 3) for b in x)


def _peeked(source: Any, what: str) -> tuple[Any, Any]:
    """`source`, as good as unread, and its first batch."""
    with generators.forked({}):
        items = batches_of(source)
        first = list(itertools.islice(items, 1))
    if not first:
        raise ArgumentError(f"{what} is empty")
    return itertools.chain(first, items) if isinstance(source, Iterator) else source, first[0]


def from_batch(
    model: NNOps, batch: Any, prefix: str, lengths: Any = None, is_whole: bool = False
) -> Dataset:
    """`x`, `(x, y)` or `(x, y, lengths)`. A built model's inputs need no tuple of their own."""
    parts, built, keys = _plain(batch), first_input(model), None
    if isinstance(parts, dict):
        names = [key for key in parts if key != "lengths"]
        inputs = list(built) if isinstance(built, dict) and set(built) <= set(names) else []
        keys = inputs or names[: len(tensors_in(built)) or 1]
        rest = {key: parts[key] for key in names if key not in keys}
        x = {key: parts[key] for key in keys} if inputs else _one_or_all(parts[k] for k in keys)
        y = rest if len(rest) > 1 else next(iter(rest.values()), None)
        keys, lengths = [*keys, *rest, "lengths"], parts.get("lengths", lengths)
        return replace(from_columns(model, x, y, lengths, prefix), keys=None if is_whole else keys)
    if not isinstance(parts, list) or (isinstance(batch, list) and not _holds_arrays(batch)):
        parts = [parts]
    if (count := len(tensors_in(built))) > 1 and not isinstance(parts[0], tuple | list | Mapping):
        parts = [tuple(parts[:count]), *parts[count:]]
    if len(parts) > 3 or (len(parts) == 3 and (lengths is not None or not _are_lengths(parts[2]))):
        raise ArgumentError(
            f"{prefix}x without y must hold (x, y) or (x, y, lengths), got {len(parts)} parts; "
            "pass y, or put several inputs or targets in a tuple of their own"
        )
    x, y, given = (*parts, None, None)[:3]
    if not is_whole and getattr(y, "shape", None) == ():
        raise ShapeError(
            f"{prefix}x gives single examples, and batches are needed; use its batch method, or a "
            "DataLoader"
        )
    if not is_whole:  # A batch is padded already, so a list in it has several arrays.
        x, y = (tuple(v) if isinstance(v, list) and _holds_arrays(v) else v for v in (x, y))
    return from_columns(model, x, y, lengths if given is None else given, prefix)


def _one_or_all(values: Iterable[Any]) -> Any:
    listed = tuple(values)
    return listed[0] if len(listed) == 1 else listed


def _are_lengths(value: Any) -> bool:
    return np.ndim(value) == 1 and np.asarray(value).dtype.kind in "iu"


def from_columns(model: NNOps, x: Any, y: Any, lengths: Any, prefix: str) -> Dataset:
    names: Names = {}

    def columns(value: Any, key: str, is_several: bool) -> Any:
        if not is_several:
            names[key] = tables.column_names(value)
            return tables.as_column(value, prefix + key)
        if not (found := [columns(v, k, False) for k, v in labelled_leaves(_plain(value), key)]):
            raise ArgumentError(f"{prefix}{key} is empty")
        return dict(zip(value, found, strict=True)) if isinstance(value, Mapping) else found

    built = first_input(model)
    if is_several := isinstance(x, tuple | Mapping) or _lists_inputs(model, x, y):
        x, is_several = _arranged(_plain(x), built, prefix), not isinstance(built, Tensor)
    x = columns(x, "x", is_several)
    rows = leaves(x)[0].shape[0]
    if y is not None:
        y = columns(y, "y", isinstance(y, tuple | Mapping) or _lists_columns(y, rows))
    labelled = [*labelled_leaves(x, f"{prefix}x"), *labelled_leaves(y, f"{prefix}y")]
    for what, column in labelled:
        if column is not None and column.shape[0] != rows:
            raise ShapeError(
                f"{labelled[0][0]} has {rows} rows, and {what} has {column.shape[0]}; each needs "
                "one for each example"
            )
    return Dataset(prefix, x, y, _lengths(x, lengths, prefix), names)


def _lists_columns(value: Any, rows: int) -> bool:
    """Whether `value` is a list of several columns of `rows` rows, and not of the rows."""
    if not isinstance(value, list) or not 0 < len(value) != rows:
        return False
    return all(isinstance(item, list) or getattr(item, "shape", ()) for item in value) and all(
        len(item) == rows for item in value
    )


def _lists_inputs(model: NNOps, x: Any, y: Any) -> bool:
    if model.is_built or not model._takes_many():
        return isinstance(x, list) and isinstance(first_input(model), list | tuple | dict)
    target = next(iter(y.values())) if isinstance(y, Mapping) and y else y
    target = target[0] if isinstance(target, tuple) and target else target
    return hasattr(target, "__len__") and _lists_columns(x, len(target))


def _arranged(x: list[Any] | dict[Any, Any], built: Any, prefix: str) -> Any:
    """Several inputs, in the list or dict that the model was built for."""
    if built is None:
        return x
    wanted = list(built) if isinstance(built, dict) else len(tensors_in(built))
    if isinstance(x, dict) and isinstance(built, dict) and x.keys() == built.keys():
        return {key: x[key] for key in built}
    if isinstance(x, dict) or len(x) != len(tensors_in(built)):
        found = list(x) if isinstance(x, dict) else len(x)
        raise ArgumentError(
            f"the model takes {wanted} input(s), and {prefix}x has {found}; a tuple or dict holds "
            "several inputs, and a list holds rows"
        )
    return x[0] if isinstance(built, Tensor) else _plain(with_tensors(built, x))


def _leader(x: Any) -> Column:
    """The input that `lengths` are of: the first list of sequences, or the first with most axes."""
    return max(leaves(x), key=lambda column: (isinstance(column, Sequences), len(column.shape)))


def _lengths(x: Any, given: Any, prefix: str) -> np.ndarray | None:
    if given is not None:
        return tables.checked_lengths(given, _leader(x), f"{prefix}x")
    found: Sequence[np.ndarray] = [c.lengths for c in leaves(x) if isinstance(c, Sequences)]
    if not all(np.array_equal(lengths, found[0]) for lengths in found):
        raise ShapeError(
            f"the inputs in {prefix}x have sequences of different lengths, and there is one mask; "
            "pad each with pad_sequences, and give its ops their own mask with N.Masking"
        )
    return found[0] if found else None
