"""Primitives by which the shards of a batch, and the workers that hold them, combine results."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from nnops.graph.build import apply, apply_sized, as_size, items, make_constant
from nnops.graph.compose import size, sizes_of
from nnops.graph.primitives.checks import flag, natural, naturals
from nnops.graph.registry import Backward, Gradients, define
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor


def all_reduce(call: Callable[..., Any], *parts: Tensor) -> list[Tensor]:
    return items(apply("all_reduce", *parts, call=call))


# Each of the inputs, which share a dtype, summed over the shards in any order. Where each worker
# has one shard, `call` does that on TensorFlow's tensors.
define(
    "all_reduce",
    lambda *parts, call: [Spec(part.sizes, part.dtype) for part in parts],
    attrs={"call": callable},
    is_internal=True,
)


def _all_reduced_gradient(back: Backward, total: Tensor, part: Tensor, **attrs: Any) -> Gradients:
    if attrs["is_uniform"]:
        return None, back.dy * attrs["shards"]
    return None, apply("all_reduced", *all_reduce(attrs["call"], back.dy), back.dy, **attrs)


# `total`, which is `part` summed over the shards, such that `part` gets its gradient summed too.
# `is_uniform` promises that this gradient is the same in all of them, so that nothing need be sent.
define(
    "all_reduced",
    lambda total, part, **_: Spec(part.sizes, total.dtype),
    attrs={"call": callable, "shards": natural, "is_uniform": flag},
    decompose=lambda total, part, **_: total,
    gradient=_all_reduced_gradient,
    is_internal=True,
)


def _ordered_all_reduce(
    turn: Tensor, *terms: Tensor, counts: Sequence[int], call: Callable[..., Any]
) -> list[Spec]:
    firsts = [terms[start] for start in accumulate(counts[:-1], initial=0)]
    return [Spec(x.sizes, x.dtype) for x in (turn, *firsts)]


# (turn, *terms) -> (turn, *totals). The terms come in runs of `counts`, one run for each total,
# which adds all workers' terms one by one in order of rank. `call` does that on NumPy arrays.
# Each such node takes the `turn` of the one before, so that all workers run them in one order.
define(
    "ordered_all_reduce",
    _ordered_all_reduce,
    attrs={"counts": naturals, "call": callable},
    is_internal=True,
)


def _placed(part: Tensor, start: Tensor, length: Tensor, *, axis: int) -> Spec:
    return Spec([as_size(length) if i == axis else n for i, n in enumerate(part.sizes)], part.dtype)


def among_zeros(part: Tensor, start: Tensor, length: Tensor, *, axis: int) -> Tensor:
    # Adding -0 changes no number, whereas adding +0 would change a -0.
    zero, sizes = make_constant(np.array(-0.0).astype(part.dtype)), sizes_of(part)
    before, after = (
        apply_sized("broadcast_to", zero, [*sizes[:axis], count, *sizes[axis + 1 :]])
        for count in (start, length - start - size(part, axis))
    )
    return apply("concatenate", before, part, after, axis=axis)


# Zeros that are `length` long on `axis`, and hold `part` from `start` on. Its sum over the shards
# gathers their rows.
define("placed", _placed, attrs={"axis": natural}, decompose=among_zeros, is_internal=True)
