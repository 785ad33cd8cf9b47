"""Connectionist temporal classification: the likelihood of labels, and the greedy decoder."""

import math
from typing import Any, NamedTuple

from nnops.backend import elementwise as E
from nnops.backend import reductions as R
from nnops.backend import shapes as S
from nnops.backend.control import scan
from nnops.backend.sorting import argsort
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import as_float, cast, checked
from nnops.graph.spec import INT64, compatible
from nnops.validate import is_integer

IMPOSSIBLE = -1e30  # stands for a logarithm of -inf, whose differences would be NaN
_NEGLIGIBLE = -60.0  # a smaller exponent changes no sum, and would only make slow denormals


def as_wide_float(x: Tensor) -> Tensor:
    """In floats that can hold `IMPOSSIBLE`."""
    return cast(x, "float32") if x.dtype == "float16" else as_float(x)


def or_infinity(losses: Tensor) -> Tensor:
    """Infinity for each loss that includes something `IMPOSSIBLE`."""
    return E.where(losses > -IMPOSSIBLE / 2, math.inf, losses)


class _Frames(NamedTuple):
    logits: Tensor
    lengths: Tensor
    real: Tensor
    blank: int | Tensor


def _lengths(place: str, name: str, lengths: Any, padded: Tensor) -> Tensor:
    rows, steps = S.shape(padded)[:2]
    if lengths is None:
        return S.full([rows], steps, INT64)
    lengths = _integers(place, name, lengths, padded.shape[:1])
    message = f"{place}: {name} must be from 0 to the padded length"
    lengths = S.with_sizes(lengths, [rows])
    return checked(lengths, (lengths >= 0) & (lengths <= steps), message)


def _integers(place: str, name: str, value: Any, shape: tuple[int | None, ...]) -> Tensor:
    x = as_tensor(value)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{place} expects integer {name}, got {x.dtype}")
    if not compatible(x.shape, shape):
        raise ShapeError(f"{place} expects {name} of shape {tuple(shape)}, got {x.shape}")
    return cast(x, INT64)


def _frames(place: str, logits: Any, lengths: Any, blank: int) -> _Frames:
    logits = as_wide_float(as_tensor(logits))
    if logits.ndim != 3:
        raise ShapeError(
            f"{place} expects logits of shape [batch, time, classes], got {logits.shape}"
        )
    _, steps, classes = S.shape(logits)
    limit = logits.shape[2] or math.inf
    if not is_integer(blank) or not -limit <= blank < limit:
        raise ArgumentError(f"{place}: blank must be one of the {limit} classes, got {blank!r}")
    lengths = _lengths(place, "logit_lengths", lengths, logits)
    index = int(blank) + classes if blank < 0 else int(blank)
    return _Frames(logits, lengths, S.arange(steps) < lengths[:, None], index)


def _shifted(x: Tensor, fill: float) -> Tensor:
    """`x [B, n]` after one more entry."""
    return S.concatenate([S.full((S.shape(x)[0], 1), fill, x.dtype), x], 1)


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    is_first = a > b  # One comparison picks both, which keeps the gradient right at a tie.
    high, low = E.where(is_first, a, b), E.where(is_first, b, a)
    return high + E.log1p(E.exp(E.maximum(low - high, _NEGLIGIBLE)))


def _checked_labels(labels: Any, lengths: Any, frames: _Frames) -> tuple[Tensor, Tensor, Tensor]:
    """The labels with blanks for padding, their lengths, and which repeat the one before."""
    rows, _, classes = S.shape(frames.logits)
    labels = _integers("ctc", "labels", labels, (frames.logits.shape[0], None))
    labels = S.with_sizes(labels, [rows, width := S.shape(labels)[1]])
    lengths = _lengths("ctc", "label_lengths", lengths, labels)
    real = S.arange(width) < lengths[:, None]
    is_class = (labels >= 0) & (labels < classes) & E.not_equal(labels, frames.blank)
    message = "ctc: each label within label_lengths must be a class other than the blank"
    labels = checked(E.where(real, labels, frames.blank), is_class | ~real, message)
    repeats = E.equal(labels, _shifted(labels, -1)[:, :-1]) & real
    message = (
        "ctc: a label is longer than its logits allow. It needs a step for each symbol, and one "
        "more between equal neighbours; drop that row, or give the model smaller strides"
    )
    return labels, checked(lengths, lengths + R.sum(repeats, 1) <= frames.lengths, message), repeats


def negative_log_likelihoods(
    labels: Any, logits: Any, label_lengths: Any, logit_lengths: Any, blank: int
) -> Tensor:
    """For each row, `-log` of the probability of all alignments that collapse to its label."""
    frames = _frames("ctc", logits, logit_lengths, blank)
    labels, lengths, repeats = _checked_labels(labels, label_lengths, frames)
    rows, width = S.shape(labels)
    logs = R.log_softmax(E.where(frames.real[:, :, None], frames.logits, 0))
    classes = S.concatenate([S.full((rows, 1), frames.blank, INT64), labels], 1)
    chosen = E.maximum(S.take_along_axis(logs, classes[:, None], 2), IMPOSSIBLE)

    # Entry i of `symbols` is the log-probability of being at symbol i, and of `gaps` that of being
    # in the blanks before it. The last gap follows the last symbol.
    def step(carry: list[Tensor], frame: Tensor) -> tuple[list[Tensor], None]:
        gaps, symbols = carry
        arrived = _log_add(gaps, _shifted(symbols, IMPOSSIBLE))
        entering = E.where(repeats, gaps[:, :-1], arrived[:, :-1])  # A repeat needs a blank first.
        return [arrived + frame[:, :1], _log_add(symbols, entering) + frame[:, 1:]], None

    nowhere = S.full((rows, width), IMPOSSIBLE, logs.dtype)
    first = [_shifted(nowhere, 0), nowhere]
    (gaps, symbols), _ = scan(step, first, chosen, step_mask=frames.real)
    ends = _log_add(gaps, _shifted(symbols, IMPOSSIBLE))
    return or_infinity(-S.take_along_axis(ends, lengths[:, None], 1)[:, 0])


def ctc_greedy_decode(
    logits: Any, logit_lengths: Any = None, blank: int = 0
) -> tuple[Tensor, Tensor]:
    """Each step's best class, with repeats merged and then blanks dropped.

    Gives int64 labels `[B, T]`, which are -1 after each row's end, and their lengths `[B]`.
    """
    frames = _frames("ctc_greedy_decode", logits, logit_lengths, blank)
    best = R.argmax(frames.logits, 2)
    is_new = E.not_equal(best, _shifted(best, -1)[:, :-1])
    is_kept = is_new & E.not_equal(best, frames.blank) & frames.real
    labels = S.take_along_axis(E.where(is_kept, best, -1), argsort(~is_kept), 1)
    return labels, R.sum(is_kept, 1)
