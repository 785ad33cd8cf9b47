"""A model's graph for a data set."""

from typing import Any

import numpy as np

from nnops import backend as K
from nnops.graph import Tensor
from nnops.graph.traversal import map_leaves, tensors_in, with_tensors
from nnops.module import NNOps, array_calls, calling, generalizing, masks, structure
from nnops.module.op import Op
from nnops.module.signature import Arguments
from nnops.module.variants import TracedFunction
from nnops.ops import mask_of
from nnops.training.datasets import Dataset


class Forward:
    """`outputs`, from the placeholders `X` and `lengths`."""

    def __init__(self, model: NNOps, data: Dataset, keywords: dict[str, Any] | None = None) -> None:
        self._model, self._data, self._keywords = model, data, keywords or {}
        self._is_sequence = [data.is_sequence(column) for column in data.inputs]
        # An array call knows which dtype each input should have.
        empty = map_leaves(lambda column: np.zeros(0, column.dtype), data.x)
        (arrays,), _ = array_calls.normalised(model, [empty], {})
        samples = array_calls.on_placeholders([[arrays], {}])[0][0]
        pairs = zip(data.inputs, tensors_in(samples), strict=True)
        self.X = with_tensors(
            samples, [K.placeholder((None, *c.shape[1:]), x.dtype, "x") for c, x in pairs]
        )
        self.lengths = None if data.lengths is None else K.placeholder((None,), "int64", "lengths")
        if data.stream is not None:
            self.X = self._for_any_length()
        (X,), keywords = self._call(self.X)
        self.outputs = model(X, **keywords)

    def _call(self, X: Any) -> Arguments:
        if self.lengths is None:
            return [[X], self._keywords]
        pairs = list(zip(tensors_in(X), self._is_sequence, strict=True))
        steps = next(K.shape(x)[1] for x, is_sequence in pairs if is_sequence)
        mask = masks.lengths_mask(self.lengths, K.shape(pairs[0][0])[0], steps)
        return [[X], self._keywords | mask_keywords(self._model, self._data, mask, self.lengths)]

    def _for_any_length(self) -> Any:
        """A stream's later batches may have other lengths, if the model can take them."""

        def free_axes(x: Tensor) -> range:
            has_steps = x.dtype.kind != "f" or self._is_sequence[tensors_in(self.X).index(x)]
            return range(max(x.ndim - 1, 2 if has_steps else 1))

        def attempt(general: Arguments) -> Any:
            X = general[0][0]
            calling.try_out(self._model, self._call(X), None)
            return X if generalizing.keeps_meaning(self._model, general, specific) else None

        specific: Arguments = [[self.X], {}]
        found = generalizing.most_general(attempt, generalizing.loosenings(specific, [free_axes]))
        return self.X if found is None else found

    def lengths_of(self, output: Tensor) -> Tensor | None:
        """Each row's steps in `output`, if it has any."""
        if self.has_steps_of_input(output):
            return self.lengths
        return None if (mask := mask_of(output)) is None else K.sum(mask, axis=1)

    def has_steps_of_input(self, output: Tensor) -> bool:
        pairs = zip(tensors_in(self.X), self._is_sequence, strict=True)
        return any(is_sequence and x.sizes[1:2] == output.sizes[1:2] for x, is_sequence in pairs)


def _asks(op: Op) -> bool:
    if isinstance(code := op._call_target(), TracedFunction):  # It was loaded without its class.
        return any("lengths" in variant.arguments[1] for variant in code.variants)
    return calling.runs_user_code(op) and "lengths" in op._keywords().keywords


def mask_keywords(model: NNOps, data: Dataset, mask: Any, lengths: Any) -> dict[str, Any]:
    """How `model` is told of the padding. Users' code that asks for `lengths` gets those too."""
    each = map_leaves(lambda column: mask if data.is_sequence(column) else None, data.x)
    is_asked = model._keywords().accepts("lengths") and any(map(_asks, structure.walk(model)))
    return {"step_mask": each, **({"lengths": lengths} if is_asked else {})}
