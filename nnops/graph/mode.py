"""The training flag, and all else that holds while one thread builds the graph of an op call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from nnops.graph.variable import Variable


class Caller(Protocol):
    def stream(self, seed: int | None) -> Variable:
        """The random stream of the op that is being applied. A seed starts it."""

    def place(self) -> str:
        """How a message names that op."""


class Context(NamedTuple):
    training: bool | None = None  # the mode that the call has pinned
    questions: list[bool] | None = None  # collects the answers of `is_training` while none is
    caller: Caller | None = None
    is_trial: bool = False  # the call is only tried out, and must leave no trace in any op
    is_streamed: bool = False  # the graph is for a stream, which cannot see where a row ends


_default = False
_context = ContextVar("context", default=Context())  # noqa: B039 (it is immutable)
context = _context.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    token = _context.set(context()._replace(**fields))
    try:
        yield
    finally:
        _context.reset(token)


def set_training(flag: bool) -> None:
    """Set the process's training flag, which `training=None` follows. It starts off."""
    global _default
    _default = bool(flag)


def is_training() -> bool:
    """Whether the enclosing op call is for training or, outside one, the flag is on."""
    training, questions, *_ = context()
    if training is None and questions is not None:
        questions.append(_default)
    return _default if training is None else training


def pinned_mode() -> bool | None:
    return context().training


def pin(training: bool | None, **others: Any) -> AbstractContextManager[None]:
    """Build for one mode only. `None` keeps the enclosing pin. Other fields may change with it."""
    return changed(training=pinned_mode() if training is None else bool(training), **others)
