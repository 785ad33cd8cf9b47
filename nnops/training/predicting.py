"""`predict`: an op's outputs for many rows, with one batch in memory at a time."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, FallbackWarning, ShapeError
from nnops.graph.traversal import leaves, map_leaves, tensors_in, with_tensors
from nnops.module import NNOps, array_calls, batches, calling, tables
from nnops.module.batches import Cut, Hidden
from nnops.module.signature import DATA_KEYWORDS, Arguments
from nnops.roles import CarriedState, has_roles
from nnops.training import datasets
from nnops.training.data import batches_of
from nnops.training.datasets import Dataset
from nnops.training.forward import Forward, mask_keywords
from nnops.training.sequences import Buckets
from nnops.validate import positive

_REMEDY = "call the model on all the rows at once"


def predict(model: NNOps, x: Any, *, batch_size: int = 256, **keywords: Any) -> Any:
    """What `model(x, **keywords)` gives in inference mode, computed a batch at a time.

    On the `exact` engine the bits are the same too. Only one batch and the result are held in
    memory. A stateful model starts each row afresh, and must have been reset.

    A model in which one row's output depends on another row is refused. If a TensorFlow function
    hides whether it does, all the rows run at once, with a warning.

    Args:
        x: As for `fit`. Of batches `(x, y)` it takes `x`.
        **keywords: Passed to the model. One with an entry for each row, such as `lengths`,
            `step_mask` or `h0`, is cut up with `x`. For a model that `fit` trained with `lengths`,
            pass `step_mask` or a list of sequences, since a call's `lengths` reach only the ops
            that take them.

    Returns:
        Arrays, in the form of the model's outputs. For a list of sequences, an output that has
            steps is a list too, without padding.
    """
    if not isinstance(model, NNOps):
        raise DTypeError(f"predict takes an op, got {model!r}")
    if keywords.pop("training", False):
        raise ArgumentError(f"predict runs in inference mode; for training=True, {_REMEDY}")
    if any(v.read().size for v in _carried(model) if None in v.shape):
        raise ArgumentError(
            f"{model.name} carries the state of earlier rows, and predict starts each row afresh; "
            f"call reset_states() first or, to carry on, {_REMEDY}"
        )
    size = positive(batch_size, "batch_size")
    if isinstance(x, Buckets):
        raise ArgumentError("bucket_batches changes the order of the rows; pass the list itself")
    if datasets.is_stream(x):
        return _for_stream(model, x, keywords)
    lengths = None if model._keywords().accepts("lengths") else keywords.pop("lengths", None)
    data = datasets.from_columns(model, x, None, lengths, "")
    runner = _Runner(model, data, keywords)
    results: list[Any] = []
    for start in range(0, data.rows or 1, size):
        outputs = runner.run(data, rows := slice(start, start + size))
        if isinstance(runner.cut, Hidden):
            if data.rows > size:
                message = f"predict runs all the rows of {model.name} at once: {runner.cut.reason}"
                warnings.warn(message, FallbackWarning, stacklevel=2)
                outputs = runner.run(data, slice(None))
            return with_tensors(runner.outputs, [y for y, _ in outputs])
        results = results or [_room(y, axis, data.rows) for y, axis in outputs]
        for result, (y, axis) in zip(results, outputs, strict=True):
            result[(*[slice(None)] * axis, rows) if axis else rows] = y
    return with_tensors(runner.outputs, results)


def _room(y: Any, axis: int, rows: int) -> Any:
    if isinstance(y, list):
        return [None] * rows
    return np.empty((*y.shape[:axis], rows, *y.shape[axis + 1 :]), y.dtype)


def _carried(model: NNOps) -> list[K.Variable]:
    return [variable for variable in model.variables if has_roles(variable, CarriedState)]


def _for_stream(model: NNOps, stream: Any, keywords: dict[str, Any]) -> Any:
    runner, found = None, []
    for batch in batches_of(stream):
        data = datasets.from_batch(model, batch, "")
        runner = runner or _Runner(model, replace(data, stream=stream), keywords)
        found.append(runner.run(data, slice(None)))
    if runner is None:
        raise ArgumentError("x is empty")
    return with_tensors(runner.outputs, map(_joined, zip(*found, strict=True)))


def _joined(parts: tuple[tuple[Any, int], ...]) -> Any:
    values, axis = [y for y, _ in parts], parts[0][1]
    if isinstance(values[0], list) or (not axis and len({y.shape[1:] for y in values}) > 1):
        return [row for y in values for row in y]
    return np.concatenate(values, axis)


class _Runner:
    """Runs batches of a data set. At the first it finds whether the model keeps rows apart."""

    def __init__(self, model: NNOps, data: Dataset, keywords: dict[str, Any]) -> None:
        data.check_order(model)
        self._model, self._carried = model, _carried(model)
        self._keywords = {name: _as_data(name, value) for name, value in keywords.items()}
        self._axes = dict(_axes_of_rows(self._keywords, data.rows if data.stream is None else None))
        if data.lengths is not None and self._keywords.get("step_mask") is not None:
            raise ArgumentError("x has lengths, which make its mask; leave out step_mask=")
        self.outputs: Any = None  # as placeholders
        self.cut: Cut | Hidden | None = None
        self._lengths_of: Callable[..., list[np.ndarray | None]] | None = None

    def run(self, data: Dataset, rows: slice) -> list[tuple[Any, int]]:
        """Each output, with the axis of its rows."""
        X, keywords = map_leaves(lambda column: np.asarray(column[rows]), data.x), {}
        for name, value in self._keywords.items():
            index = (*[slice(None)] * self._axes.get(name, 0), rows)
            keywords[name] = map_leaves(_indexer(index), value) if name in self._axes else value
        if data.lengths is not None:
            leader = next(
                x for x, c in zip(leaves(X), data.inputs, strict=True) if data.is_sequence(c)
            )
            mask = tables.real_steps(leader, data.lengths[rows])
            keywords |= mask_keywords(self._model, data, mask, data.lengths[rows])
        (X,), keywords = arguments = array_calls.normalised(self._model, [X], keywords)
        results = self._model(X, **keywords, training=False)
        if self.cut is None:
            self._analyse(data, array_calls.on_placeholders(arguments), results)
        if self._carried:  # the next rows are other sequences, and do not continue these
            self._model.reset_states()
        if isinstance(self.cut, Cut) and self.cut.check:
            self.cut.check([x for x in leaves(arguments) if isinstance(x, np.ndarray)])

        outputs, count = leaves(results), len(leaves(X)[0])
        axes = self.cut.outputs if isinstance(self.cut, Cut) else [0] * len(outputs)
        axes = axes or [batches.axis_of_rows(y, count, 0, _REMEDY) for y in outputs]
        if self._lengths_of is not None and data.lengths is not None:
            found = self._lengths_of(*leaves(X), data.lengths[rows])
            outputs = list(map(_without_padding, outputs, found))
        return list(zip(outputs, axes, strict=True))

    def _analyse(self, data: Dataset, arguments: Arguments, results: Any) -> None:
        model, ((X,), keywords) = self._model, arguments
        self.outputs = map_leaves(lambda y: K.placeholder(y.shape, y.dtype), results)
        self._carried = _carried(model)
        if self._carried:
            model.reset_states()
        axes = dict.fromkeys(keywords.keys() - self._keywords.keys(), 0) | self._axes
        call = batches.SampleCall(model, X, keywords, axes, _REMEDY)
        self.cut = batches.find_cut(call, [0])
        if data.is_ragged:
            own = {name: call.resized_keywords(None)[name] for name in self._keywords}
            with calling.trial():
                forward = Forward(model, data, own)
            lengths = list(map(forward.lengths_of, tensors_in(forward.outputs)))
            self._lengths_of = K.function([forward.X, forward.lengths], lengths, training=False)


def _indexer(index: tuple[slice, ...]) -> Callable[[Any], Any]:
    return lambda array: None if array is None else np.asarray(array[index])


def _without_padding(y: np.ndarray, lengths: np.ndarray | None) -> Any:
    return y if lengths is None else [row[:n].copy() for row, n in zip(y, lengths, strict=True)]


def _as_data(name: str, value: Any) -> Any:
    is_listed = name in DATA_KEYWORDS and isinstance(value, list | tuple)
    if is_listed and not any(getattr(item, "ndim", 0) > 1 for item in value):
        return np.asarray(value)
    return tables.as_column(value, name) if getattr(value, "shape", ()) else value


def _axes_of_rows(keywords: dict[str, Any], rows: int | None) -> Iterator[tuple[str, int]]:
    """The keywords that have an entry for each row. An RNN's states have theirs on axis 1."""
    for name, value in keywords.items():
        shapes = [leaf.shape for leaf in leaves(value) if tables.is_array(leaf)]
        axis = int(name in ("h0", "c0") and all(len(shape) == 3 for shape in shapes))
        if shapes and all(shape[axis : axis + 1] == (rows,) for shape in shapes):
            yield name, axis
        elif shapes and name in ("lengths", "step_mask"):
            expected = "belongs in each batch" if rows is None else f"needs {rows} rows, as x has"
            raise ShapeError(f"{name} {expected}, got shape {shapes[0]}")
