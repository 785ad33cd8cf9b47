"""Containers that run an op along the time axis."""

import copy
from typing import Any

from nnops import backend as K
from nnops import validate
from nnops.backend.rnn import reverse_real
from nnops.backend.shapes import with_sizes
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.spec import compatible
from nnops.graph.traversal import map_tensors, tensors_in
from nnops.module import OutputLayout, arguments_of, built_in, masks, structure, type_name
from nnops.module.registry import is_built_in
from nnops.module.signature import BATCH_KEYWORDS, DATA_KEYWORDS, Signature
from nnops.ops.branches import checked_merge, merge
from nnops.ops.containers import Branch, Container, as_one_op
from nnops.ops.inputs import check_input


@built_in()
class TimeDistributed(Container):
    """Apply `op` to every step: `[B, T, ...]` goes through it as `[B*T, ...]`.

    With an RNN inside, it runs over each inner sequence of `[B, T, S, features]`, such as the
    letters of each word. A call's `lengths`, `h0` and `c0` describe the outer sequence, and are not
    passed on. The RNN inside takes its lengths from the keyword `inner_lengths [B, T]`, and returns
    its states as `[layers*dirs, B, T, H]`.
    """

    def __init__(self, op: Branch, name: str | None = None) -> None:
        super().__init__(name)
        self.op = as_one_op(op)

    def _keywords(self) -> Signature:
        taken = super()._keywords()
        inner = {"inner_lengths"} if "lengths" in taken.keywords else set()
        return Signature(set(taken.keywords).difference(DATA_KEYWORDS) | inner, taken.any_keyword)

    def _takes_many(self) -> bool:
        return self.op._takes_many()

    def _apply(self, X: Any, inner_lengths: Any = None, **kwargs: Any) -> Any:
        first = tensors_in(X)[0]

        def folded(x: Tensor, what: str = "an input") -> Tensor:
            if x.ndim < 2 or not compatible(x.shape[:2], first.shape[:2]):
                raise ShapeError.of_op(
                    f"expects {what} that starts with [batch, time], {first.shape[:2]}, "
                    f"got {x.shape}"
                )
            # A subclass goes without this check, since it must trace as its files do.
            if is_built_in(self) and x.sizes[:2] != first.sizes[:2]:
                x = with_sizes(x, dict(enumerate(K.shape(first)[:2])))
            batch, time, *rest = K.shape(x)
            return K.reshape(x, (batch * time, *rest))

        def unfolded(y: Tensor, axis: int = 0) -> Tensor:
            if y.ndim <= axis or y.shape[axis] not in (None, tensors_in(rows)[0].shape[0]):
                raise ShapeError.of_op(f"needs its op to keep the batch axis, got shape {y.shape}")
            sizes = K.shape(y)
            return K.reshape(y, (*sizes[:axis], *K.shape(first)[:2], *sizes[axis + 1 :]))

        kwargs = {key: value for key, value in kwargs.items() if key not in BATCH_KEYWORDS}
        if inner_lengths is not None:
            kwargs["lengths"] = folded(as_tensor(inner_lengths), "inner_lengths")
        rows = map_tensors(folded, X)
        outputs = self._run(self.op, rows, kwargs)
        if count := self.op._output_layout().states:
            states = [unfolded(state, axis=1) for state in outputs[-count:]]
            return (*map(unfolded, outputs[:-count]), *states)
        return map_tensors(unfolded, outputs)

    def _transpose(self) -> "TimeDistributed":
        return TimeDistributed(self.op.T)


@built_in()
class Bidirectional(Container):
    """Run an op over `[B, T, features]` in both directions, and merge the two results.

    The two ops are the attributes `forward` and `backward`. The wrapper itself reverses each row's
    real steps, so neither needs `go_backwards`. Given and returned states are `[layers*2, B, H]`,
    by layer and then direction.

    If `op` has several layers, the two directions meet only at the top. To merge them after every
    layer, put several wrappers in a `Sequence`, or give a `CudnnRNN` `is_bidirectional=True`.

    Args:
        op: A one-way RNN, or any op on sequences.
        merge_mode: One of `Parallel`'s modes. `"concat"` joins the last axes, and `"none"` returns
            both outputs.
        backward: The op for the reversed sequence. `None` means a copy of `op` with its own
            weights.
        time_major: Whether sequences are `[T, B, features]`. `None` takes that from the RNNs
            inside `op`.
    """

    def __init__(
        self,
        op: Branch,
        merge_mode: str | None = "concat",
        backward: Branch | None = None,
        name: str | None = None,
        *,
        time_major: bool | None = None,
    ) -> None:
        super().__init__(name)
        self.merge_mode = checked_merge(merge_mode, "merge_mode")
        self.forward = as_one_op(op)
        if is_built_in(self):
            arguments_of(self)["op"] = self.forward
        self.backward = copy.deepcopy(self.forward) if backward is None else as_one_op(backward)
        if backward is None and self.forward.name != type_name(self.forward):
            self.backward.name += "_backward"
        if time_major is None:
            inside = structure.walk(self.forward)
            time_major = any(getattr(member, "time_major", False) is True for member in inside)
        self.time_major = validate.flag(time_major, "time_major")
        if getattr(self.forward, "is_bidirectional", False) is True:
            raise ArgumentError("Bidirectional needs a one-way op; drop is_bidirectional=True")
        for option in ("go_backwards", "time_major", "return_sequences", "return_states"):
            values = {getattr(way, option, None) for way in (self.forward, self.backward)}
            if len(values - {None}) > 1:
                raise ArgumentError(
                    f"Bidirectional reverses the input itself, and needs one {option} in both ops"
                )

    def _takes_many(self) -> bool:
        return False

    def _output_layout(self) -> OutputLayout:
        return OutputLayout(states=self.forward._output_layout().states)

    def _apply(self, X: Tensor, *, step_mask: Tensor | None = None, **kwargs: Any) -> Any:
        check_input(X, rank=3)
        lengths = kwargs.get("lengths")
        real = masks.within_lengths(step_mask, lengths)
        ahead = self._one_way(0, X, real, kwargs)
        behind = self._one_way(1, self._reversed(X, lengths, real), real, kwargs)
        if len(ahead) != len(behind):
            raise DTypeError.of_op(
                f"needs as many results each way, got {len(ahead)} and {len(behind)}"
            )
        if behind[0].ndim == 3:
            own = masks.needed_mask(behind[0], self._step_axes())
            behind[0] = self._reversed(behind[0], lengths, own)
            if own is not None:
                behind[0] = masks.with_mask(behind[0], own, self._step_axes())
        y = merge([ahead[0], behind[0]], self.merge_mode)
        states = [_interleaved(*pair) for pair in zip(ahead[1:], behind[1:], strict=True)]
        return (*tensors_in(y), *states) if states else y

    def _one_way(
        self, direction: int, X: Tensor, step_mask: Tensor | None, kwargs: dict[str, Any]
    ) -> list[Tensor]:
        own = dict(kwargs)
        for name in ("h0", "c0"):
            if isinstance(state := kwargs.get(name), Tensor) and state.ndim == 3:
                if (state.shape[0] or 0) % 2:
                    raise ShapeError.of_op(
                        f"expects {name} of shape [layers*2, batch, units], got {state.shape}"
                    )
                own[name] = state[direction::2]
        return tensors_in(
            self._run(self.backward if direction else self.forward, X, own, step_mask)
        )

    def _reversed(self, x: Tensor, lengths: Any, step_mask: Tensor | None) -> Tensor:
        x = K.swapaxes(x, 0, 1) if self.time_major else x
        x = K.reverse_sequence(x, lengths) if step_mask is None else reverse_real(x, step_mask)
        return K.swapaxes(x, 0, 1) if self.time_major else x


def _interleaved(forward: Tensor, backward: Tensor) -> Tensor:
    layers, *rest = K.shape(forward)
    return K.reshape(K.stack([forward, backward], axis=1), (layers * 2, *rest))
