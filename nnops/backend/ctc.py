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


def as_wide_float(x: Any) -> Tensor:
    """In floats with enough digits for a long sum of logarithms."""
    x = as_float(x)
    return cast(x, "float32") if x.dtype == "float16" else x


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
    lengths = S.with_sizes(lengths, {0: rows})
    return checked(lengths, (lengths >= 0) & (lengths <= steps), message)


def _integers(place: str, name: str, value: Any, shape: tuple[int | None, ...]) -> Tensor:
    x = as_tensor(value)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{place} expects integer {name}, got {x.dtype}")
    if not compatible(x.shape, shape):
        raise ShapeError(f"{place} expects {name} of shape {tuple(shape)}, got {x.shape}")
    return cast(x, INT64)


def _frames(place: str, logits: Any, lengths: Any, blank: int) -> _Frames:
    logits = as_wide_float(logits)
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


def _shifted(x: Tensor, first: float) -> Tensor:
    """`x [B, n]`, moved on by one entry."""
    rows, _ = sizes = S.shape(x)
    return S.reshape(S.concatenate([S.full((rows, 1), first, x.dtype), x], 1)[:, :-1], sizes)


def _checked_labels(labels: Any, lengths: Any, frames: _Frames) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, padded with one blank or more, their lengths, and which are repeats."""
    rows, _, classes = S.shape(frames.logits)
    labels = _integers("ctc", "labels", labels, (frames.logits.shape[0], None))
    labels, width = S.with_sizes(labels, {0: rows}), S.shape(labels)[1]
    lengths = _lengths("ctc", "label_lengths", lengths, labels)
    labels, real = S.pad(labels, [(0, 0), (0, 1)]), S.arange(width + 1) < lengths[:, None]
    is_class = (labels >= 0) & (labels < classes) & E.not_equal(labels, frames.blank)
    message = "ctc: each label within label_lengths must be a class other than the blank"
    labels = checked(E.where(real, labels, frames.blank), is_class | ~real, message)
    repeats = E.equal(labels, _shifted(labels, -1)) & real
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
    real = frames.real[:, :, None]
    logs = R.log_softmax(E.where(real, frames.logits, 0))
    classes = S.concatenate([S.full((S.shape(labels)[0], 1), frames.blank, INT64), labels], 1)
    chosen = S.take_along_axis(logs, classes[:, None], 2)
    # A padded step is a certain blank, which changes no probability. That is cheaper than a mask.
    emissions = E.where(real, chosen[..., :1], 0), E.where(real, chosen[..., 1:], -math.inf)

    # Entry i of `symbols` is the log-probability of being at symbol i, and of `gaps` that of being
    # in the blanks before it.
    def arriving(gaps: Tensor, symbols: Tensor) -> Tensor:
        return E.logaddexp(gaps, _shifted(symbols, -math.inf))

    def step(carry: list[Tensor], emitted: list[Tensor]) -> tuple[list[Tensor], None]:
        (gaps, symbols), arrived = carry, arriving(*carry)
        entering = E.where(repeats, gaps, arrived)  # A repeated symbol needs a blank first.
        return [arrived + emitted[0], E.logaddexp(symbols, entering) + emitted[1]], None

    nowhere = S.full(S.shape(labels), -math.inf, logs.dtype)
    last, _ = scan(step, [_shifted(nowhere, 0), nowhere], emissions)
    losses = -S.take_along_axis(arriving(*last), lengths[:, None], 1)[:, 0]
    return E.where(E.isinf(losses), math.inf, losses)  # An impossible row has no gradient.


def ctc_greedy_decode(
    logits: Any, logit_lengths: Any = None, blank: int = 0
) -> tuple[Tensor, Tensor]:
    """Take each step's best class, merge repeats, and then drop blanks.

    Args:
        logits: `[B, T, classes]`.
        logit_lengths: Integers `[B]`, or `None` for whole rows.
        blank: The blank's class. -1 is the last.

    Returns:
        int64 labels `[B, T]`, which are -1 after each row's end, and their lengths `[B]`.
    """
    frames = _frames("ctc_greedy_decode", logits, logit_lengths, blank)
    best = R.argmax(frames.logits, 2)
    is_new = E.not_equal(best, _shifted(best, -1))
    is_kept = is_new & E.not_equal(best, frames.blank) & frames.real
    labels = S.take_along_axis(E.where(is_kept, best, -1), argsort(~is_kept), 1)
    return labels, R.sum(is_kept, 1)
