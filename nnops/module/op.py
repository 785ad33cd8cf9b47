"""What an op declares, and what the library keeps about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nnops.errors import UnsupportedError
from nnops.graph import Tensor, Variable
from nnops.graph.arguments import construct
from nnops.graph.variable import next_serial
from nnops.module.registry import is_built_in
from nnops.module.signature import Arguments, Signature, signature_of

Penalty = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Record:
    """Kept apart from a subclass's own attributes. Only this package reads it."""

    arguments: dict[str, Any]
    params: dict[str, Tensor] = field(default_factory=dict)
    attached: list[Variable] = field(default_factory=list)  # made elsewhere, but part of the op
    called: list["Op"] = field(default_factory=list)  # reached by its code, not by an attribute
    extras: list[Variable] = field(default_factory=list)  # saved beside it, and kept alive by it
    trainable: bool = True
    # The first call's input and output, with a placeholder for each tensor. None until built.
    input: Any = None
    output: Any = None
    signatures: dict[str, Arguments] = field(default_factory=dict)  # the calls of a user's code
    # If it was loaded without its class: that class's name, and what its attributes held, by path.
    type_name: str | None = None
    slots: dict[str, "Op | Variable"] | None = None

    # None of the rest is part of the op's identity, so no copy takes it.
    saved_params: dict[str, Tensor] | None = None  # while loading, where parameters come from
    activity: Tensor | None = None  # the penalty on the latest symbolic output
    compiled: list[Any] = field(default_factory=list)
    past_calls: dict[str, Any] = field(default_factory=dict)
    transposed: Any = None
    has_warned: bool = False  # see `cautions.py`
    revision: int = 0
    serial: int = field(default_factory=next_serial)

    def __getstate__(self) -> dict[str, Any]:
        caches: dict[str, Any] = {"compiled": [], "past_calls": {}, "has_warned": False}
        return vars(self) | caches | {"activity": None, "transposed": None, "serial": -1}


class OutputLayout(NamedTuple):
    batch_axis: int = 0  # of the first output
    states: int = 0  # how many of the last outputs are recurrent states, with the batch on axis 1


class Op:
    """The hooks that the library calls. Users write the first three; the rest have fit defaults."""

    _record: Record
    name: str
    trainable: bool
    W_regularizer: Penalty | None = None
    R_regularizer: Penalty | None = None
    b_regularizer: Penalty | None = None
    activity_regularizer: Penalty | None = None

    def _initialize(self) -> None:
        """Make the parameters, with `self.config.create_params`."""

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type_name(self)} must define _apply")

    def _transpose(self) -> "Op":
        """The transpose of this op, which is built."""
        raise UnsupportedError(f"{place(self)} has no transpose")

    def _call_target(self) -> Callable[..., Any]:
        """The function whose parameters a call fills."""
        return self._apply

    def _keywords(self) -> Signature:
        """The keywords that a call takes. A container adds those that it passes on."""
        return signature_of(self._call_target())

    def _keeps_float64(self) -> bool:
        """Whether float64 arrays beside the input stay so, whatever the op was built for."""
        return False

    def _takes_many(self) -> bool:
        """Whether the input may be a list of tensors."""
        return not is_built_in(self)

    def _output_layout(self) -> OutputLayout:
        return OutputLayout()

    def _step_axes(self) -> tuple[int, int]:
        """Where the input has its batch and time axes."""
        return (1, 0) if getattr(self, "time_major", False) is True else (0, 1)

    def _needs_mask(self, rank: int, time_axis: int) -> bool:
        """Whether an `_apply` that takes `step_mask` has a use for it on such an input."""
        return True

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return construct(cls, arguments)

    def _try_out(self, arguments: Arguments, training: bool) -> None:
        """Not a hook: it lets the files that `calling.py` builds on make a trial call."""
        raise NotImplementedError

    @property
    def is_built(self) -> bool:
        """Whether the op has been called, and so has made its parameters."""
        return self._record.input is not None


def type_name(op: Op) -> str:
    return op._record.type_name or type(op).__name__


def place(op: Op) -> str:
    """How a message names `op`."""
    return op.name if op.name == type_name(op) else f"{op.name} ({type_name(op)})"


def first_input(op: Op) -> Any:
    """The input that built `op`, with a placeholder for each tensor, or `None`."""
    return op._record.input


def first_output(op: Op) -> Any:
    return op._record.output


def arguments_of(op: Op) -> dict[str, Any]:
    """The constructor's arguments. It is the op's own dict, which a constructor may complete."""
    return op._record.arguments


def extras_of(op: Op) -> list[Variable]:
    """The op's own list of the variables that were saved beside it."""
    return op._record.extras
