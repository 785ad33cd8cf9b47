"""What follows, for a step's output, from the losses and metrics that it is computed from.

An output such as `masked_loss + 0.1 * penalty` is a short formula of scalars. Reading it tells
which way is better, and how to get its value over many batches.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from nnops.backend import portable
from nnops.backend.functions import Function
from nnops.backend.measures import Mode, measure_of, quotient, totals_of
from nnops.graph import Tensor
from nnops.graph.build import apply
from nnops.graph.traversal import post_order, topological_order

Value = float | np.ndarray

_UNCHANGED = ("identity", "cast", "stop_gradient", "update", "by_mode")
_RISING = ("exp", "expm1", "log", "log1p", "sqrt")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "negative", "abs")
_CHOICES = ("maximum", "minimum", "where", "equal", "less", "less_equal")
_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in (*_RISING, *_ARITHMETIC, *_CHOICES)},
    **{
        name: np.vectorize(getattr(portable, name), [float])
        for name in ("exp", "expm1", "log", "log1p", "power")
    },
    **dict.fromkeys(_UNCHANGED, lambda value: value),
    "not": np.logical_not,
}

Part = tuple[Tensor, Literal["sum", "mean", "join"]]  # and how its batches are combined


def fed_nodes(roots: Iterable[Tensor], inputs: Sequence[Tensor]) -> set[Tensor]:
    """The nodes behind `roots` that depend on the batch."""
    fed = set(inputs)
    for node in topological_order(roots, fed):
        if not fed.isdisjoint(node.inputs):
            fed.add(node)
    return fed


class Formulas:
    """The scalar arithmetic that ends in a function's outputs."""

    def __init__(self, function: Function) -> None:
        self._inputs, self._training = set(function.inputs), function.training
        self._fed = fed_nodes(function.outputs, function.inputs)
        shapes = [tensor.shape for tensor in function.inputs if tensor.ndim]
        self._batch_size = shapes[0][0] if shapes else None
        self._is_ragged = any(None in shape[1:] for shape in shapes)
        self._quotients: dict[Tensor, Sequence[Tensor]] = {}

    def _is_summary(self, node: Tensor) -> bool:
        """Whether `node` is seen to have no rows, as a number or a count for each class."""
        return not node.ndim or (self._batch_size is None and None not in node.shape)

    def _operands(self, node: Tensor) -> Sequence[Tensor]:
        """What `node` is a formula of. Anything else is a leaf."""
        if not self._is_summary(node) or node.primitive not in _FORMULAS or node in self._inputs:
            return ()
        if node.primitive == "by_mode":
            return () if self._training is None else [node.inputs[0 if self._training else 1]]
        if node.primitive == "cast" and node.dtype.kind != "f":
            return ()
        return node.inputs[:1] if node.primitive == "update" else node.inputs

    # Which way is better

    def mode(self, output: Tensor) -> Mode | None:
        """`"min"` or `"max"`, if every loss and metric in `output` pulls the same way."""
        signs: dict[Tensor, int | None] = {}  # 1 is "min", and 0 is a node that the batch spares
        for node in post_order([output], self._operands):
            if (measure := measure_of(node)) and measure.mode:
                signs[node] = 1 if measure.mode == "min" else -1
            else:
                signs[node] = self._sign(node, signs) if node in self._fed else 0
        return "min" if signs[output] == 1 else "max" if signs[output] == -1 else None

    def _sign(self, node: Tensor, signs: Mapping[Tensor, int | None]) -> int | None:
        kind, operands = node.primitive, self._operands(node)
        factors: Sequence[int | None] = [None] * len(operands)
        if kind in (*_UNCHANGED, *_RISING, "add", "maximum", "minimum"):
            factors = [1] * len(operands)
        elif kind in ("subtract", "negative"):
            factors = [1, -1][-len(operands) :]
        elif kind in ("multiply", "divide") and operands:
            values = (0 if x.ndim else x.attrs.get("value", 0) for x in operands)
            first, second = (int(np.sign(value)) or None for value in values)
            factors = [second, first if kind == "multiply" else first and -first]
        pulls = {
            (sign := signs[operand]) and factor and sign * factor
            for operand, factor in zip(operands, factors, strict=False)
        } - {0}
        return pulls.pop() if len(pulls) == 1 else None

    def is_loss(self, output: Tensor, loss: Tensor | None) -> bool:
        """Whether `output` is `loss`, or else a `compute_weighted_loss`, under another name."""
        found = [self._aliases(output), self._aliases(loss) if loss is not None else []]
        return any(node in found[1] or measure_of(node) for node in found[0])

    def _aliases(self, node: Tensor) -> list[Tensor]:
        return post_order([node], lambda x: self._operands(x) if x.primitive in _UNCHANGED else ())

    # The value over many batches

    def _count_axes(self, node: Tensor) -> list[int] | None:
        """The axes whose sizes `node` multiplies, if it is such a product."""
        if node.primitive in ("size", "constant") and not node.ndim:
            return [node.attrs["axis"]] if node.primitive == "size" else []
        if node.primitive not in ("multiply", "cast"):
            return None
        found = []
        for operand in reversed(node.inputs):
            if (axes := self._count_axes(operand)) is None:
                return None
            found += axes
        return found

    def _is_total(self, node: Tensor) -> bool:
        """Whether `node` adds up over batches: a sum over their rows, or a count of them."""
        if node.primitive == "sum":
            has_rows = self._batch_size in node.inputs[0].shape
            return node in self._fed and has_rows and self._is_summary(node)
        return (self._count_axes(node) or []).count(0) == 1

    def _terms(self, node: Tensor) -> Sequence[Tensor]:
        if node not in self._fed or totals_of(node):
            return ()
        if self._is_total(node):
            return self._as_quotient(node)
        if node.primitive == "sum" and self._is_summary(node.inputs[0]):
            return node.inputs
        return self._operands(node)

    def _as_quotient(self, total: Tensor) -> Sequence[Tensor]:
        """`sum(a) / b`, if `total` is `sum(a / b)` and `b` is made of totals."""
        if total not in self._quotients:
            self._quotients[total] = ()
            if total.primitive == "sum" and (split := self._split(total.inputs[0])):
                ratio = apply("sum", split[0], **total.attrs) / split[1]
                self._fed |= fed_nodes([ratio], list(self._inputs))
                self._quotients[total] = [ratio]
        return self._quotients[total]

    def _split(self, node: Tensor, depth: int = 4) -> tuple[Tensor, Tensor] | None:
        """A product such as `errors * (mask / mean(mask))`, as a numerator and one number."""
        if node.primitive == "divide" and node.inputs[0].ndim and not node.inputs[1].ndim:
            return (node.inputs[0], node.inputs[1]) if self._totals_in(node.inputs[1]) else None
        if node.primitive == "multiply" and depth:
            for factor, other in (node.inputs, node.inputs[::-1]):
                if split := self._split(factor, depth - 1):
                    return split[0] * other, split[1]
        return None

    def _denominator(self, node: Tensor) -> Tensor | None:
        """`b`, if `node` is `a / b` or `a * (1 / b)`, and both are made of totals."""
        terms = self._terms(node)
        if node.primitive not in ("divide", "multiply") or not terms:
            return None
        if node.primitive == "multiply":
            inverses = (x for x in terms if x.primitive == "divide")
            below = next((x.inputs[1] for x in inverses if x.inputs[0] not in self._fed), None)
        else:
            below = terms[1]
        return below if below is not None and all(map(self._totals_in, terms)) else None

    def _totals_in(self, node: Tensor) -> list[Tensor]:
        """The totals that `node` is computed from, if the batch enters it in no other way."""
        leaves = [x for x in post_order([node], self._terms) if x in self._fed]
        found = [x for x in leaves if not self._terms(x)]
        return found if all(totals_of(x) or self._is_total(x) for x in found) else []

    def over_batches(self, output: Tensor) -> "Formula | None":
        """How to compute `output` for many batches together, if its mean over rows is not that.

        It is not where a mean's denominator is more than the number of rows. A built-in loss or
        metric declares its own, and a quotient of sums over the batch shows it.
        """
        summed: set[Tensor] = set()
        expanded: set[Tensor] = set()
        denominators: list[Tensor] = []
        are_means = True
        for node in post_order([output], self._terms):
            terms = self._terms(node)
            if (measure := measure_of(node)) and measure.totals:
                denominators += measure.totals[1:]
                are_means &= measure.formula is quotient
            elif (divisor := self._denominator(node)) is not None:
                summed.update(self._totals_in(node))
                expanded.update(x for x in post_order([node], self._terms) if self._terms(x))
                below = self._totals_in(divisor)
                denominators += [total for x in below for total in totals_of(x) or [x]]
            if any(term in expanded or totals_of(term) for term in terms):
                expanded.add(node)
        counts = [self._count_axes(denominator) for denominator in denominators]
        if are_means and None not in counts and not (self._is_ragged and any(counts)):
            return None
        operands = {node: self._terms(node) for node in expanded}
        return Formula(output, operands, summed)


class Formula:
    """One output, as a function of `parts` that each batch adds to."""

    def __init__(
        self, output: Tensor, operands: Mapping[Tensor, Sequence[Tensor]], summed: set[Tensor]
    ) -> None:
        self._operands, self._summed = operands, summed
        self._nodes = post_order([output], lambda node: operands.get(node, ()))
        self.parts = list(dict.fromkeys(part for x in self._nodes for part in self._parts_of(x)))
        self.joins_rows = any(how == "join" for _, how in self.parts)

    def _parts_of(self, node: Tensor) -> list[Part]:
        if node in self._operands or node.primitive == "constant":
            return []
        if (measure := measure_of(node)) and measure.totals:
            return [(total, "join" if measure.joins_rows else "sum") for total in measure.totals]
        return [(node, "sum" if node in self._summed else "mean")]

    def no_totals(self) -> list[Any]:
        return [[] if how == "join" else 0.0 for _, how in self.parts]

    def add(self, totals: list[Any], batch: Mapping[Tensor, Any], rows: float) -> None:
        for i, (tensor, how) in enumerate(self.parts):
            if how == "join":
                totals[i].append(np.array(batch[tensor]))
            else:
                totals[i] = totals[i] + as_value(batch[tensor]) * (1 if how == "sum" else rows)

    def __call__(self, totals: Sequence[Any], rows: float) -> Value:
        given = {
            part: as_value(np.concatenate(total)) if part[1] == "join" else total
            for part, total in zip(self.parts, totals, strict=True)
        }
        values: dict[Tensor, Value] = {}
        with np.errstate(all="ignore"):
            for node in self._nodes:
                own = [given[p] / (rows if p[1] == "mean" else 1) for p in self._parts_of(node)]
                if (measure := measure_of(node)) and measure.totals:
                    values[node] = as_value(measure.formula(*own))
                elif node in self._operands:
                    operands = [values[operand] for operand in self._operands[node]]
                    values[node] = as_value(_evaluate(node, operands))
                else:
                    values[node] = own[0] if own else as_value(node.attrs["value"])
        return values[self._nodes[-1]]


def _evaluate(node: Tensor, operands: Sequence[Value]) -> Value:
    if node.primitive != "sum":
        return _FORMULAS[node.primitive](*operands)
    if np.shape(operands[0]) == node.shape:  # it stands for a quotient
        return operands[0]
    axes = node.attrs["axes"]
    summed = np.moveaxis(np.asarray(operands[0]), axes, range(len(axes)))
    return portable.total(np.moveaxis(summed.reshape(-1, *node.shape), 0, -1))


def as_value(value: Value) -> Value:
    return np.asarray(value, np.float64) if getattr(value, "ndim", 0) else float(value)
