"""Products of tensors, and attention."""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops.backend import elementwise as E
from nnops.backend import random
from nnops.backend import reductions as R
from nnops.backend.reductions import dot
from nnops.backend.shapes import arange, broadcast_to, lookup, reshape, shape, squeeze, with_sizes
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, apply, as_tensor
from nnops.graph.compose import cast, matmul, promote, transpose
from nnops.graph.primitives.attention import attend
from nnops.graph.spec import BOOL, as_axis, compatible
from nnops.validate import dropout_level, flag, integer, is_integer

__all__ = ["matmul", "dot", "einsum", "tensordot", "attention"]

Labels = Sequence[Hashable]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those under `...` count back from -1."""

    x: Tensor
    labels: Labels

    def arranged(self, labels: Labels) -> Tensor:
        """With its axes in that order, and an axis of size 1 for each label that it lacks."""
        x = transpose(self.x, [self.labels.index(a) for a in labels if a in self.labels])
        return x[tuple(slice(None) if label in self.labels else None for label in labels)]

    def sizes(self, labels: Labels) -> list[Any]:
        return [shape(self.x)[self.labels.index(label)] for label in labels]

    def summed_to(self, kept: Collection[Hashable]) -> "_Labelled":
        axes = [i for i, label in enumerate(self.labels) if label not in kept]
        return _Labelled(R.sum(self.x, axes), [label for label in self.labels if label in kept])


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    *,
    scale: Any = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention, `softmax(scale * q kᵀ) v`.

    A query that sees no key gives zeros. NaN or an infinity in a key or value reaches only the
    queries that see it; with a mask or `causal`, it makes their whole output NaN.

    Time and memory grow with `Tq * Tk`. The backward pass computes the attention weights again, a
    head at a time, so a model holds those of only one layer at once. With `dropout` it keeps those
    of every layer.

    Args:
        q: `[B, heads, Tq, size]`. All three inputs may leave out the axis of heads.
        k: `[B, heads, Tk, size]`. `k` and `v` may have one head for all of `q`'s.
        v: `[B, heads, Tk, value_size]`.
        mask: Booleans that broadcast to `[B, heads, Tq, Tk]`, true where a query sees a key. For
            padded keys, pass `real[:, None, None]`.
        causal: Query `i` sees only the keys up to `i + Tk - Tq`, so the last query lines up with
            the last key. A few new queries against all the keys so far then have the bits of the
            whole sequence, which is how attention streams.
        scale: `None` is `1 / sqrt(size)`.
        dropout: The level of dropout on the attention weights, in training.

    Returns:
        `[B, heads, Tq, value_size]`.
    """
    q, k, v = promote(q, k, v, floats=True)
    if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
        raise ShapeError(
            "attention expects q, k and v of shape [batch, heads, time, size], or all with no "
            f"heads; got {q.shape}, {k.shape} and {v.shape}"
        )
    scale = E.rsqrt(cast(shape(q)[-1], q.dtype)) if scale is None else cast(scale, q.dtype)
    inputs = [q * scale, k, v]
    if mask is not None:
        if (mask := as_tensor(mask)).dtype != BOOL:
            raise DTypeError(
                f"attention expects a boolean mask, true where a key is seen; got {mask.dtype}"
            )
        inputs.append(mask[(None,) * (q.ndim - mask.ndim)])
    inputs, causal = [x if q.ndim == 4 else x[:, None] for x in inputs], flag(causal, "causal")
    y = apply("attention", *inputs, causal=causal)
    if dropout_level(dropout):
        drop = functools.partial(random.dropout, level=dropout)
        y = random.in_training(attend(*inputs, causal=causal, on_weights=drop), y)
    return y if q.ndim == 4 else y[:, 0]


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's `einsum`, with subscripts such as `"bij,bjk->bik"`. Integers stay integers.

    The operands are multiplied from left to right, so their order decides the cost.
    """
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentError(
            f'einsum takes subscripts such as "ij,jk->ik" and then tensors, got {subscripts!r}'
        )
    tensors = promote(*operands)
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(tensors):
        raise ArgumentError(f"einsum: {subscripts!r} has {len(terms)} operands, got {len(tensors)}")
    labelled = [_labelled(term, x) for term, x in zip(terms, tensors, strict=True)]
    counts = Counter(label for operand in labelled for label in operand.labels)
    dotted = sorted(label for label in counts if isinstance(label, int))
    single = sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str))
    before, dots, after = _parts(wanted if arrow else "..." + "".join(single))
    result = [*before, *dotted, *after]
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise ArgumentError(
            f"einsum: each letter of the result must come once, and from an operand: {subscripts!r}"
        )
    if dotted and not dots:
        raise ArgumentError(f"einsum: the result of {subscripts!r} needs a '...' too")
    return _contracted(f"einsum {subscripts!r}", labelled, result)


def _parts(term: str) -> tuple[str, ...]:
    if not (found := _TERM.fullmatch(term)):
        raise ArgumentError(f"einsum: a term has letters and at most one '...', got {term!r}")
    return found.groups("")


def _labelled(term: str, x: Tensor) -> _Labelled:
    before, dots, after = _parts(term)
    unnamed = x.ndim - len(before + after)
    if unnamed < 0 or (unnamed and not dots):
        raise ShapeError(f"einsum: {term!r} needs a letter for each axis of shape {x.shape}")
    return _Labelled(x, [*before, *range(-unnamed, 0), *after])


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """NumPy's `tensordot`: the sum of products over some axes of `a` and `b`.

    Args:
        axes: A count, for that many last axes of `a` and first axes of `b`; or a list of axes for
            each. The result has the other axes of `a`, and then those of `b`.
    """
    a, b = promote(a, b)
    if is_integer(axes):
        count = integer(axes, "tensordot's axes", high=min(a.ndim, b.ndim))
        axes = range(-count, 0), range(count)
    listed = [np.ravel(side).tolist() for side in axes] if np.iterable(axes) else []
    if len(listed) != 2 or not all(
        len(set(side)) == len(side) == len(listed[0]) for side in listed
    ):
        raise ArgumentError(f"tensordot takes a count, or two equally long lists, got {axes!r}")
    pairs = {as_axis(j, b.ndim): as_axis(i, a.ndim) for i, j in zip(*listed, strict=True)}
    if not compatible([a.shape[i] for i in pairs.values()], [b.shape[j] for j in pairs]):
        raise ShapeError(f"tensordot: shapes {a.shape} and {b.shape} differ on the axes {listed}")
    # Unlike `einsum`'s, these axes do not broadcast.
    b = with_sizes(b, {j: shape(a)[i] for j, i in pairs.items() if a.sizes[i] != b.sizes[j]})
    left, right = list(range(a.ndim)), [pairs.get(j, a.ndim + j) for j in range(b.ndim)]
    result = [label for label in left + right if label not in pairs.values()]
    return _contracted("tensordot", [_Labelled(a, left), _Labelled(b, right)], result)


def _contracted(place: str, operands: Sequence[_Labelled], result: Labels) -> Tensor:
    dtype = operands[0].x.dtype
    first, *rest = _unbroadcast(place, [_diagonal(place, operand) for operand in operands])
    for i, other in enumerate(rest):
        needed = {*result, *(label for later in rest[i + 1 :] for label in later.labels)}
        first = first.summed_to({*needed, *other.labels})
        first = _product(first, other.summed_to({*needed, *first.labels}), needed)
    return cast(first.summed_to(result).arranged(result), dtype)


def _diagonal(place: str, operand: _Labelled) -> _Labelled:
    """With only the entries whose positions agree along axes of one label."""
    x, labels = operand
    pair = next(((labels.index(a), j) for j, a in enumerate(labels) if labels.index(a) < j), None)
    if pair is None:
        return operand
    if not compatible([x.shape[pair[0]]], [x.shape[pair[1]]]):
        raise ShapeError(f"{place}: {labels[pair[0]]!r} has two sizes in shape {x.shape}")
    others = [axis for axis in range(x.ndim) if axis not in pair]
    *sizes, n, _ = shape(x := transpose(x, [*others, *pair]))
    entries = lookup(reshape(x, [*sizes, n * n]), arange(n) * (n + 1), -1)
    return _diagonal(place, _Labelled(entries, [labels[axis] for axis in (*others, pair[0])]))


def _unbroadcast(place: str, operands: Sequence[_Labelled]) -> list[_Labelled]:
    """Without the axes of size 1 that stand against a longer one."""
    long: dict[Hashable, int | None] = {}
    for x, labels in operands:
        for label, n in zip(labels, x.shape, strict=True):
            if n != 1 and not compatible([n], [long.get(label)]):
                shapes = " and ".join(str(operand.x.shape) for operand in operands)
                name = repr(label if isinstance(label, str) else "...")
                raise ShapeError(f"{place}: {name} has sizes {long[label]} and {n} in {shapes}")
            if n != 1 and long.get(label) is None:
                long[label] = n
    found = []
    for x, labels in operands:
        axes = [i for i, label in enumerate(labels) if x.shape[i] == 1 and label in long]
        kept = [label for i, label in enumerate(labels) if i not in axes]
        found.append(_Labelled(squeeze(x, axes) if axes else x, kept))
    return found


def _product(a: _Labelled, b: _Labelled, needed: Collection[Hashable]) -> _Labelled:
    """As one matrix product, which sums over the shared labels that are not `needed`."""
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [s for s in shared if s in needed], [s for s in shared if s not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    labels = [*batch, *rows, *columns]
    if not inner or a.x.dtype.kind != "f":
        every = [*labels, *inner]
        return _Labelled(a.arranged(every) * b.arranged(every), every).summed_to(labels)
    left, right = a.arranged([*batch, *rows, *inner]), b.arranged([*batch, *inner, *columns])
    summed = right.shape[len(batch) :][: len(inner)] + left.shape[-len(inner) :]
    if len(inner) > 1 and None in summed:
        # Once they are merged, axes of 2 and 3 would pass for axes of 3 and 2.
        right = broadcast_to(right, [*b.sizes(batch), *a.sizes(inner), *b.sizes(columns)])
    left = _merged(left, len(batch), len(rows)) if batch or not rows else left
    left = _merged(left, left.ndim - len(inner), len(inner))
    right = _merged(_merged(right, len(batch), len(inner)), len(batch) + 1, len(columns))
    product = matmul(left, right)
    if len(columns) != 1 or not rows or (batch and len(rows) > 1):
        leading = shape(product)[: len(batch)]
        product = reshape(product, [*leading, *a.sizes(rows), *b.sizes(columns)])
    return _Labelled(product, labels)


def _merged(x: Tensor, first: int, count: int) -> Tensor:
    """With `count` axes from `first` on as one."""
    if count == 1:
        return x
    sizes, end = shape(x), first + count
    return reshape(x, [*sizes[:first], math.prod(sizes[first:end]), *sizes[end:]])
