"""Dot-product attention. Every engine and export runs its decomposition."""

import functools
import math
from collections.abc import Callable

from nnops.errors import ShapeError
from nnops.graph.backward import kept, pull_through
from nnops.graph.build import apply, apply_sized
from nnops.graph.compose import arange, as_tensor, cast, size, sizes_of, transpose
from nnops.graph.primitives.checks import FLOAT, LOGICAL, expect_shape, flag, shared_dtype
from nnops.graph.primitives.loops import Loop
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.spec import Spec, compatible
from nnops.graph.tensor import Tensor


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool
) -> Spec:
    expect_shape("queries", q, (None,) * 4)
    for what, x, last in ("keys", k, (None, q.shape[3])), ("values", v, (*k.shape[2:3], None)):
        if x.ndim != 4 or not compatible(x.shape[2:], last) or not _spreads(x.shape[:2], q.shape):
            raise ShapeError(f"expects {what} of shape {(*q.shape[:2], *last)}, got {x.shape}")
    if mask is not None:
        shared_dtype(LOGICAL, mask)
        scores = (*q.shape[:3], k.shape[2])
        if mask.ndim != 4 or not _spreads(mask.shape, scores):
            raise ShapeError(f"expects a mask that broadcasts to {scores}, got {mask.shape}")
    return Spec((*q.sizes[:3], v.sizes[3]), shared_dtype(FLOAT, q, k, v))


def _spreads(shape: tuple[int | None, ...], onto: tuple[int | None, ...]) -> bool:
    return all(n == 1 or compatible([n], [m]) for n, m in zip(shape, onto, strict=False))


def _attention_rows(node: Tensor, *inputs: Tensor, causal: bool) -> Signature:
    labels = [0, 1, None, None]
    return Signature([labels] * len(inputs), [labels])


def _fitted(x: Tensor, sizes: list[int | Tensor]) -> Tensor:
    """`x` with these sizes, and their identities, wherever it is not known to have size 1."""
    wanted = [1 if own == 1 else n for own, n in zip(x.shape, sizes, strict=True)]
    return apply_sized("broadcast_to", x, wanted)


def _count(flags: Tensor) -> Tensor:
    return apply("sum", cast(flags, "float32"), axes=(3,), keepdims=True)


def _split_off_faults(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with zeros for NaN and infinities, and `[B, heads, 1, T]`: whether a step had any."""
    is_finite = apply("abs", x) < math.inf
    return kept(is_finite, x), transpose(_count(~is_finite) > 0, (0, 1, 3, 2))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool,
    on_weights: Callable[[Tensor], Tensor] = lambda weights: weights,
) -> Tensor:
    """`attention`, from other primitives."""
    batch, heads, queries, _ = sizes_of(q)
    sizes = [batch, heads, queries, keys := size(k, 2)]
    k, v = (_fitted(x, [batch, heads, *sizes_of(x)[2:]]) for x in (k, v))
    visible = None if mask is None else _fitted(mask, sizes)
    if causal:
        ahead, own = arange(keys), arange(queries)
        past = _fitted((ahead <= (own + (keys - queries))[:, None])[None, None], sizes)
        visible = past if visible is None else visible & past
    if visible is None:
        return on_weights(apply("softmax", q @ transpose(k, (0, 1, 3, 2)))) @ v + 0

    # A weight of zero would not stop a NaN in a product. So the NaN moves to its key's scores.
    (k, bad_key), (v, bad_value) = _split_off_faults(k), _split_off_faults(v)
    faults = kept(bad_key | _fitted(bad_value, sizes), as_tensor(math.nan, q.dtype))
    sees_any = _count(visible) > 0
    scores = kept(sees_any, q) @ transpose(k, (0, 1, 3, 2)) + faults
    hidden = kept(sees_any, as_tensor(-math.inf, q.dtype))
    weights = apply("softmax", apply("where", visible, scores, hidden))
    return kept(sees_any, on_weights(weights) @ v) + 0  # -0 could become +0 with a hidden key


def _attention_gradient(back: Backward, *inputs: Tensor, causal: bool) -> Gradients:
    """The weights are computed again, so that none are kept. Going a head at a time keeps them
    small, unless the heads share something that needs a gradient."""
    parts, wanted = functools.partial(attend, causal=causal), back.wanted
    heads = inputs[0].shape[1]
    if heads in (None, 1) or any(x.shape[1] != heads for x in inputs[:3]):
        return pull_through(parts, inputs, [back.dy], wanted)
    loop = Loop()

    def head(x: Tensor) -> Tensor:
        x = _fitted(x, [size(x, 0), size(back.dy, 1), *sizes_of(x)[2:]])
        return x if x.shape[1] == 1 else loop.step(transpose(x, (1, 0, 2, 3)))[:, None]

    found = pull_through(parts, list(map(head, inputs)), [head(back.dy)], wanted)
    stacked = iter(loop.close([], [dx[:, 0] for dx in found if dx is not None])[1])
    return [None if dx is None else transpose(next(stacked), (1, 0, 2, 3)) for dx in found]


# (q, k, v[, mask]) -> softmax(q kᵀ) v, on [batch, heads, steps, size]. The others may have one row
# or one head for all of `q`'s. A query sees a key if the mask, which broadcasts to the scores, is
# true; and with `causal`, query i sees only the keys up to i + Tk - Tq. With none it gives zeros.
define(
    "attention",
    _attention,
    attrs={"causal": flag},
    rows=_attention_rows,
    decompose=attend,
    gradient=_attention_gradient,
    is_costly=True,
)
