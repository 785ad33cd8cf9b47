"""Making up an input for a model of which only the shapes and dtypes are known."""

import math
from collections.abc import Sequence

import numpy as np

from nnops.errors import NNOpsError, ShapeError
from nnops.graph import Spec, make_placeholder, topological_order
from nnops.graph.traversal import leaves
from nnops.ops import Model

_ROWS = 2
_SIZES = (8, 32, 224, 2, 1, 1024, 16000)  # text, small and large images, frames, audio
_MAX_INPUT_ELEMENTS = 2**24
_MAX_ELEMENTS = 2**28  # of any tensor on the way, since a file's sizes are not to be trusted


def made_up(model: Model) -> list[np.ndarray]:
    """The first input that `model` runs on. Each input's first open axis counts as its rows."""
    specs, failures = [x.spec for x in leaves(model.inputs)], []
    candidates = ([_closed(spec, size) for spec in specs] for size in _SIZES)
    for closed in dict.fromkeys(map(tuple, candidates)):
        try:
            _check_sizes(model, closed)
            model(*(sample := list(map(_filled, closed))), training=False)
        except NNOpsError as error:
            failures.append(error)
        else:
            return sample
    raise failures[0]


def _closed(spec: Spec, size: int) -> Spec:
    sizes = [size if n is None else n for n in spec.shape]
    if None in spec.shape:
        sizes[spec.shape.index(None)] = _ROWS
    return Spec(tuple(sizes), spec.dtype)


def _check_sizes(model: Model, specs: Sequence[Spec]) -> None:
    inputs = list(map(make_placeholder, specs))
    between = topological_order(leaves(model(*inputs, training=False)))
    for tensors, limit in (inputs, _MAX_INPUT_ELEMENTS), (between, _MAX_ELEMENTS):
        for x in tensors:
            if x.primitive != "variable" and math.prod(filter(None, x.shape)) > limit:
                raise ShapeError(f"a tensor of shape {x.shape} is too large to try")


def _filled(spec: Spec) -> np.ndarray:
    """Integers are zeros and ones, which serve as ids, masks and lengths alike."""
    values = np.random.default_rng(0).random(spec.shape)
    if spec.dtype.kind != "f":
        values = np.round(values) if values.ndim > 1 else np.ones(spec.shape)
        values[(..., slice(1)) if values.ndim else ...] = 1
    return values.astype(spec.dtype)
