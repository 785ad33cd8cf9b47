"""The linear-chain conditional random field."""

import math
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.backend.ctc import as_wide_float
from nnops.backend.shapes import lookup, with_sizes
from nnops.errors import DTypeError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.compose import checked
from nnops.graph.spec import compatible
from nnops.module import Init, NNOps, Regularizer, built_in, check_init, first_input, regularize
from nnops.roles import Bias, Weight

_FORBIDDEN = -1e30  # stands for a score of -inf, whose differences would be NaN


@built_in()
class CRF(NNOps):
    """A linear-chain conditional random field: `scores [B, T, num_tags] -> tags [B, T]`.

    A call gives the best path of tags, as int64. `crf(scores, tags=tags)` gives each row's
    `-log p(tags)` instead, `[B]`. To train it, use its `loss`, or `training.fit(..., loss="crf")`.

    A path's score is the sum of each step's score for its tag, `transitions[tag, next_tag]` for
    each pair of neighbours, `start[first_tag]` and `end[last_tag]`. Set any of those to `-inf` to
    forbid it. Masked steps get tag 0 and are left out, so a transition joins the real steps on
    either side of a gap.

    Args:
        W_init: The initializer of `transitions [num_tags, num_tags]`, by default uniform between
            -0.05 and 0.05. `start` and `end` are `[num_tags]`, and begin at zero.
    """

    def __init__(
        self,
        num_tags: int,
        name: str | None = None,
        *,
        W_init: Init = K.initializers.uniform,
        W_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer)
        self.num_tags = validate.positive(num_tags, "num_tags")
        self.W_init = check_init(W_init, "W_init")

    def _initialize(self) -> None:
        self._check(first_input(self))
        self.config.create_params(self.W_init, (self.num_tags,) * 2, "transitions", roles=Weight)
        for name in ("start", "end"):
            self.config.create_params(0.0, self.num_tags, name, roles=Bias)

    def _check(self, scores: Tensor) -> None:
        if not compatible(scores.shape, (None, None, self.num_tags)):
            raise ShapeError.of_op(
                f"expects scores of shape [batch, time, {self.num_tags}], got {scores.shape}; "
                f"put Dense({self.num_tags}) before it"
            )

    def _terms(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        self._check(scores)
        scores = K.reshape(scores, (*K.shape(scores)[:2], self.num_tags))
        return _finite(scores), _finite(self.transitions), _finite(self.start), _finite(self.end)

    def _apply(self, X: Tensor, step_mask: Tensor | None = None, tags: Any = None) -> Tensor:
        terms = self._terms(X)
        if tags is None:
            return _best_paths(*terms, step_mask)
        return _negative_log_likelihoods(*terms, self._checked_tags(tags, X, step_mask), step_mask)

    def _checked_tags(self, tags: Any, scores: Tensor, real: Tensor | None) -> Tensor:
        if (tags := as_tensor(tags)).dtype.kind not in "iu":
            raise DTypeError.of_op(f"expects integer tags, got {tags.dtype}")
        if not compatible(tags.shape, scores.shape[:2]):
            raise ShapeError.of_op(f"expects tags of shape {scores.shape[:2]}, got {tags.shape}")
        tags = K.cast(with_sizes(tags, dict(enumerate(K.shape(scores)[:2]))), "int64")
        tags = tags if real is None else K.where(real, tags, 0)
        message = f"{self.name} expects tags from 0 to {self.num_tags - 1} at real steps"
        return checked(tags, (tags >= 0) & (tags < self.num_tags), message)

    def loss(self, scores: Any, tags: Any, step_mask: Any = None) -> Tensor:
        """The mean over the rows of `-log p(tags)`, as a scalar tensor.

        Args:
            scores: `[B, T, num_tags]`.
            tags: Integers `[B, T]`. At masked steps they may have any value.
            step_mask: Booleans `[B, T]`. `None` means the mask that flows with `scores`, if any.
        """
        if not self.is_built:  # so that its output shape is that of the tags
            self(as_tensor(scores))
        # As a call, it finds the mask again when a saved trace is replayed.
        losses = self(as_tensor(scores), step_mask=step_mask, tags=as_tensor(tags))
        return K.losses.compute_weighted_loss(losses, name="crf_loss")


def _finite(scores: Tensor) -> Tensor:
    return K.maximum(as_wide_float(scores), _FORBIDDEN)


def _before_any_step(scores: Tensor) -> list[Tensor]:
    """A score for each tag, and whether the row has had a real step."""
    rows, _, count = K.shape(scores)
    return [K.zeros((rows, count), scores.dtype), K.zeros((rows, 1), "bool")]


def _best_paths(
    scores: Tensor, transitions: Tensor, start: Tensor, end: Tensor, real: Tensor | None
) -> Tensor:
    def ahead(carry: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        best, has_begun = carry
        ways = best[:, :, None] + transitions
        best = K.where(has_begun, K.max(ways, 1), start) + x
        return [best, K.ones_like(has_begun)], K.argmax(ways, 1)

    def back(tag: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        return K.sum(sources * K.one_hot(tag, scores.shape[2], "int64"), 1), tag

    (best, _), sources = K.scan(ahead, _before_any_step(scores), scores, step_mask=real)
    last = K.argmax(best + end, 1)
    return K.scan(back, last, sources, step_mask=real, reverse=True)[1]


def _negative_log_likelihoods(
    scores: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    tags: Tensor,
    real: Tensor | None,
) -> Tensor:
    count = scores.shape[2]

    def step(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        totals, has_begun, previous = carry
        totals = K.where(has_begun, K.logsumexp(totals[:, :, None] + transitions, 1), start) + x[0]
        # Keeping the totals near zero keeps their digits, however long the row.
        shift = K.stop_gradient(K.max(totals, 1))
        return [totals - shift[:, None], K.ones_like(has_begun), x[1]], [shift, previous]

    first = [*_before_any_step(scores), K.full(K.shape(scores)[:1], count, "int64")]
    (totals, has_begun, last), (shifts, previous) = K.scan(
        step, first, [scores, tags], step_mask=real
    )
    moves = K.flatten(K.concatenate([transitions, start[None]]))  # "Tag" `count` is the start.
    emitted = K.sum(scores * K.one_hot(tags, count, scores.dtype), 2)
    own = emitted + lookup(moves, previous * count + tags)
    steps = shifts - own if real is None else K.where(real, shifts - own, 0)
    ending = K.logsumexp(totals + end, 1) - lookup(K.pad(end, (0, 1)), last)
    losses = K.sum(steps, 1) + K.where(has_begun[:, 0], ending, 0)
    return K.where(losses > -_FORBIDDEN / 2, math.inf, losses)
