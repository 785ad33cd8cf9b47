"""The nodes that the kernel hands back to Python."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnops.engines.exact.plain import PLAIN
from nnops.engines.exact.planner.arrays import Row
from nnops.engines.exact.planner.builder import Builder
from nnops.engines.exact.planner.calls import View
from nnops.errors import NNOpsError, OutOfRangeError, ShapeError
from nnops.graph import Tensor
from nnops.graph.primitives.control import debug_print

_WIDE_AND_NARROW = (np.dtype(np.float64), np.dtype(np.float16))
_EXCHANGING: dict[str, Row] = {
    "ordered_all_reduce": lambda *inputs, call, **_: call(*inputs),
    "debug_print": debug_print,
}
ON_HOST: dict[str, Row] = {**PLAIN, **_EXCHANGING}


def runs_in_kernel(node: Tensor) -> bool:
    has_dtypes = not any(x.dtype in _WIDE_AND_NARROW for x in (node, *node.inputs))
    return has_dtypes and node.primitive not in _EXCHANGING


def on_host(b: Builder, node: Tensor) -> View | list[View]:
    """Python computes in the dtypes that the kernel lacks, prints, and talks to other workers."""
    inputs, call = list(map(b.contiguous, node.inputs)), b.call()
    outputs = [call.new(*spec) for spec in node.parts or [(node.sizes, node.dtype)]]
    b.require_natural(node.sizes)
    row = functools.partial(ON_HOST[node.primitive], **node.attrs)
    kinds = [(x.ndim, x.dtype) for x in node.inputs]
    callback = functools.partial(_call_numpy, row, kinds, [y.dtype for y in outputs])
    sizes = [size for view in inputs for size in view.sizes]
    arrays = [n for view in (*inputs, *outputs) for n in (view, view.count * view.dtype.itemsize)]
    call.is_pure = node.primitive not in _EXCHANGING
    call.add("host", callback, len(sizes), len(inputs), *sizes, *arrays)
    return outputs if node.parts else outputs[0]


def _call_numpy(
    row: Row, kinds: Sequence[tuple[int, np.dtype]], dtypes: Sequence[np.dtype], *given: Any
) -> list[np.ndarray]:
    sizes, contents = iter(given), given[len(given) - len(kinds) :]
    arrays = [
        np.frombuffer(content, dtype).reshape([next(sizes) for _ in range(rank)])
        for content, (rank, dtype) in zip(contents, kinds, strict=True)
    ]
    try:
        with np.errstate(all="ignore"):
            found = row(*arrays)
    except NNOpsError:
        raise
    except (IndexError, ValueError) as error:
        raise (OutOfRangeError if isinstance(error, IndexError) else ShapeError)(
            str(error)
        ) from error
    return list(map(np.asarray, found if isinstance(found, list) else [found], dtypes))
