"""Naming a step's outputs, and combining them over a pass."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnops.backend import portable
from nnops.backend.functions import Function
from nnops.errors import DTypeError
from nnops.graph import Tensor
from nnops.graph.traversal import leaves
from nnops.training.scalars import Formula, Formulas

Results = dict[str, Any]


def output_values(outputs: Any) -> list[Any]:
    """A step's outputs in order, without the `None` that an optimizer's step leaves among them."""
    return [leaf for leaf in leaves(outputs) if leaf is not None]


def output_names(outputs: Any) -> list[str]:
    """A distinct name for each output: its key, its tensor's name, or `output_<position>`."""
    values = output_values(outputs)
    given: Iterable[Any] = (leaf.name if isinstance(leaf, Tensor) else None for leaf in values)
    if isinstance(outputs, Mapping):
        keys = [key for key, value in outputs.items() for _ in output_values(value)]
        given = keys if len(set(keys)) == len(keys) else given
    names: list[str] = []
    for position, name in enumerate(given):
        name = f"output_{position}" if name is None else str(name)
        names.append(f"{name}_{position}" if name in names else name)
    return names


def named_outputs(function: Function) -> dict[str, Tensor]:
    return dict(zip(output_names(function._structure), function.outputs, strict=True))


def formulas(function: Function) -> dict[str, Formula]:
    """For each output whose mean over rows would depend on the batch size, its formula."""
    find = Formulas(function).over_batches
    return {name: found for name, x in named_outputs(function).items() if (found := find(x))}


def is_confusion_matrix(name: str, value: Any) -> bool:
    """Whether `value`, an array or a tensor, is a square of counts."""
    shape: Sequence[int | None] = getattr(value, "shape", ())
    is_square = len(shape) == 2 and shape[0] == shape[1]
    return is_square and (value.dtype.kind in "iu" or "confusion" in name.lower())


def scalars(results: Results) -> dict[str, float]:
    return {name: float(value) for name, value in results.items() if np.ndim(value) == 0}


def checked_result(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{name!r} is averaged, so it must hold numbers, got {value!r}")
    return array


def is_finite(value: Any) -> bool:
    if getattr(value, "ndim", 0):
        return bool(np.isfinite(value).all())
    return math.isfinite(value)


class Totals:
    """Means over rows, so a short batch counts for less. Confusion matrices are summed.

    An output with a fixed shape is averaged element by element; any other becomes one number.
    One that has a formula, such as a masked loss, is computed from the totals of its parts.
    """

    def __init__(self, tensors: Mapping[str, Tensor], formulas: Mapping[str, Formula]) -> None:
        self._tensors, self._formulas = tensors, formulas
        self.parts = {name: formula.no_totals() for name, formula in formulas.items()}
        self.rows: float = 0
        self.weighted: Results = {}
        self.counts: Results = {}

    def add(self, results: Results, rows: float, parts: Mapping[Tensor, Any]) -> None:
        self.rows += rows
        for name, totals in self.parts.items():
            self._formulas[name].add(totals, parts, rows)
        weighted = self.weighted
        for name, value in results.items():
            if not getattr(value, "ndim", 0):
                weighted[name] = weighted.get(name, 0.0) + float(value) * rows
            elif is_confusion_matrix(name, self._tensors.get(name, value)):
                self.counts[name] = self.counts.get(name, np.int64(0)) + value
            elif name in self._tensors and None not in self._tensors[name].shape:
                weighted[name] = weighted.get(name, 0.0) + value.astype(np.float64) * rows
            else:
                mean = portable.total(np.ravel(value)) / value.size
                weighted[name] = weighted.get(name, 0.0) + float(mean) * rows

    def so_far(self, names: Sequence[str]) -> Results:
        """Without the outputs that rank all the rows, which is too slow for a progress bar."""
        slow = [name for name, formula in self._formulas.items() if formula.joins_rows]
        return self.results([name for name in names if name not in slow])

    def results(self, names: Sequence[str]) -> Results:
        found = {name: total / self.rows for name, total in self.weighted.items()} | self.counts
        for name in self.parts.keys() & names if self.rows else ():
            found[name] = self._formulas[name](self.parts[name], self.rows)
        return {name: found.get(name, math.nan) for name in names}

    def get_state(self) -> dict[str, Any]:
        parts = {name: list(map(copy.copy, totals)) for name, totals in self.parts.items()}
        totals = {"weighted": dict(self.weighted), "counts": dict(self.counts), "parts": parts}
        return {"rows": self.rows, **totals}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
        self.weighted, self.counts = dict(state["weighted"]), dict(state["counts"])
        if self.rows:  # A pass whose parts were not kept is averaged over its rows.
            saved = state.get("parts", {})
            known = [k for k, new in self.parts.items() if len(saved.get(k, ())) == len(new)]
            self.parts = {name: list(map(copy.copy, saved[name])) for name in known}
