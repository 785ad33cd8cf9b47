"""Facts that the caller supplies because a file cannot tell them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

from nnops import validate
from nnops.errors import ArgumentError, IncompatibleWeightsError
from nnops.graph.geometry import GATES
from nnops.interop.refusals import HintError
from nnops.interop.rnn.stack import RNNStack, Sizes

# `CudnnRNN`'s own spellings.
_ALIASES = {"num_units": "units", "is_bidirectional": "bidirectional"}


@dataclass(frozen=True)
class Hints:
    """`None` means not given. A hint never overrides the file: a contradiction is refused."""

    prefix: str | Sequence[str] | None = None
    stacked: bool | None = None
    rnn_mode: str | None = None
    forget_bias: float | None = None
    recurrent_activation: str | None = None
    go_backwards: bool | None = None
    units: int | None = None
    input_dim: int | None = None
    num_layers: int | None = None
    bidirectional: bool | None = None
    skip_input: bool | None = None
    target_mode: str | None = None  # not the caller's word, but that of the op being filled

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        values = {_ALIASES.get(name, name): value for name, value in given.items()}
        known = [field.name for field in fields(cls) if field.name != "target_mode"]
        for name, value in values.items():
            if name not in known:
                raise ArgumentError(f"unknown hint {name!r}; the hints are {', '.join(known)}")
            if value is not None:
                _check(name, value)
        return cls(**values)

    @property
    def mode(self) -> str | None:
        return self.rnn_mode or self.target_mode

    def mode_of(self, columns: int, units: int) -> str:
        """The mode of a cell whose gates, side by side, are `columns` wide."""
        if units and columns == units:
            if self.mode in ("rnn_tanh", "rnn_relu"):
                return self.mode
            raise HintError(
                "it is a plain RNN, and the file does not say whether it uses tanh or ReLU. "
                'Pass rnn_mode="rnn_tanh" or rnn_mode="rnn_relu"'
            )
        for mode in ("lstm", "gru"):
            if units and columns == len(GATES[mode]) * units:
                return mode
        raise IncompatibleWeightsError(
            f"expected 1, 3 or 4 gates of {units} units, found {columns} gate values. "
            "A projection or a custom cell has no cuDNN equivalent"
        )

    def applied_to(self, stack: RNNStack) -> RNNStack:
        """`stack`, run backwards if the caller says so. Any other hint must agree with it."""
        if self.go_backwards and not stack.records_direction:
            stack = replace(stack, go_backwards=True)
        self.check([stack])
        return stack

    def check(self, stacks: Sequence[RNNStack]) -> None:
        """Refuse a hint that is true of none of `stacks`."""
        facts = [vars(stack) | stack.sizes._asdict() for stack in stacks]
        for name in (*Sizes._fields, "skip_input", "go_backwards"):
            hint = getattr(self, name)
            if hint is not None and all(own[name] != hint for own in facts):
                listing = " and ".join(map(str, stacks))
                raise HintError(f"the hint {name}={hint!r} contradicts the file's {listing}")


def _check(name: str, value: object) -> None:
    what, expected = f"the hint {name}", None
    if name == "prefix":
        names = value if isinstance(value, list | tuple) else [value]
        if not names or not all(isinstance(item, str) for item in names):
            expected = "a name or a list of names"
    elif name == "recurrent_activation":
        expected = None if isinstance(value, str) else "the name of a Keras activation"
    elif name == "forget_bias":
        expected = None if isinstance(value, Real) and math.isfinite(value) else "a finite number"
    elif name == "rnn_mode":
        validate.one_of(value, GATES, what, match_case=True)
    elif name in ("units", "input_dim", "num_layers"):
        validate.positive(value, what)
    else:
        validate.flag(value, what)
    if expected:
        raise ArgumentError(f"{what} must be {expected}, got {value!r}")
