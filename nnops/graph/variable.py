"""Variables: graph nodes that hold a value, on the host and on any engine that took it over."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from nnops.errors import ShapeError
from nnops.graph.spec import Spec, as_array, compatible, frozen
from nnops.graph.tensor import Tensor
from nnops.roles import State, has_roles


class Storage(Protocol):
    """An engine's copy of a variable's value."""

    def read(self) -> np.ndarray:
        """The value, in memory that nothing will write to again."""

    def write(self, value: np.ndarray) -> None:
        """Take a copy of `value`."""


AnyStorage = TypeVar("AnyStorage", bound=Storage)
Loader = Callable[[], np.ndarray]

_alive: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()
next_serial = itertools.count().__next__  # orders things by when they were made


def lock_across_forks() -> "threading.RLock":
    """A lock that `fork` waits for, since no thread of the child would ever release it."""
    made = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=made.acquire, after_in_parent=made.release, after_in_child=made.release
        )
    return made


lock = lock_across_forks()


class Variable(Tensor):
    """A tensor with a value that lasts between calls. Make one with `K.variable`.

    Read it with `numpy()` or `K.get_value`, and assign it with `K.set_value` or a function's
    `updates`. An axis of unknown size, as in an RNN's carried state, may change its size with each
    assignment.

    Attributes:
        trainable (bool): Set it to `False` to freeze the variable, so that optimizers skip it.
        roles (tuple): What the variable is for; see `K.role`.
    """

    changes: ClassVar[int] = (
        0  # counts assignments to any variable, so that no change is cheap to see
    )

    __slots__ = (
        "_current",
        "_host",
        "_lent",
        "_loader",
        "_storages",
        "initial",
        "serial",
        "trainable",
    )

    def __init__(self, value: np.ndarray | Loader, spec: Spec, name: str | None = None) -> None:
        # `value` is an array that the variable may keep, or a function that reads one at first use.
        super().__init__("variable", (), None, spec, name)
        self.trainable = True
        self.initial: Any = None  # the number or named initializer that it started from, if any
        self.serial = next_serial()
        self._loader = value if callable(value) else None
        self._host = None if callable(value) else frozen(value)
        self._storages: dict[Hashable, Storage] = {}
        self._current: tuple[Storage, ...] = ()  # the storages that hold the latest value
        self._lent: Storage | None = None
        with lock:
            _alive[self.serial] = self

    @property
    def is_learned(self) -> bool:
        """Whether an optimizer may change it: a float that is neither frozen nor state."""
        return self.trainable and self.dtype.kind == "f" and not has_roles(self, State)

    @property
    def is_loaded(self) -> bool:
        """Whether the value is in memory, and no longer waits to be read from a file or drawn."""
        return self._loader is None

    @property
    def is_lent(self) -> bool:
        """Whether outside code may assign to it, as after `K.as_tf_variable`."""
        return self._lent is not None

    def read(self) -> np.ndarray:
        """The value, read-only. It is the same array object until the value changes."""
        host = self._host
        if host is not None and self._lent is None:
            return host
        with lock:
            if self._loader is not None:
                self._host, self._loader = frozen(self._loader()), None
            if self._host is None:
                self._host = frozen(self._current[0].read())
            elif self._lent is not None:
                latest = self._lent.read()
                if latest.shape != self._host.shape or latest.tobytes() != self._host.tobytes():
                    self._host, self._current = frozen(latest), (self._lent,)
            return self._host

    def numpy(self) -> np.ndarray:
        """A copy of the value."""
        return np.array(self.read())

    def checked(self, value: Any) -> np.ndarray:
        """A private copy of `value` in this variable's dtype, if its shape fits."""
        array = as_array(value, self.dtype, f"the value for {self!r}")
        if not compatible(self.shape, array.shape):
            raise ShapeError(f"{self!r} cannot take a value of shape {array.shape}")
        return np.array(array, order="C")

    def write(self, array: np.ndarray) -> None:
        """Keep `array`, which must fit and which nothing else may write to, as the value."""
        with lock:
            self._host, self._loader, self._current = frozen(array), None, ()
            Variable.changes += 1
            if self._lent is not None:
                self._lent.write(self._host)
                self._current = (self._lent,)

    def storage(self, key: Hashable, create: Callable[[np.ndarray], AnyStorage]) -> AnyStorage:
        """The engine's copy filed under `key`, made from the value at first use.

        An engine calls this once, `refresh` before each step, and `changed_in` after a step that
        assigned to its copy.
        """
        with lock:
            if key not in self._storages:
                self._storages[key] = create(self.read())
                self._current += (self._storages[key],)
            return self._storages[key]  # type: ignore[return-value]

    def refresh(self, storage: Storage) -> None:
        """Bring `storage` up to date."""
        if storage in self._current and (self._lent is None or self._lent is storage):
            return
        with lock:
            value = self.read()
            if storage not in self._current:
                storage.write(value)
                self._current += (storage,)

    def changed_in(self, storage: Storage) -> None:
        """Record that `storage` alone now holds the latest value."""
        with lock:
            self._current, self._host = (storage,), None
            Variable.changes += 1
            if self._lent is not None and self._lent is not storage:
                self.write(storage.read())

    def lend(self, storage: Storage) -> None:
        """Let outside code assign to `storage` unannounced. Every later read looks there."""
        with lock:
            self.refresh(storage)
            self._lent = storage
            Variable.changes += 1

    def __repr__(self) -> str:
        return f"<variable {self.name!r} {tuple(self.shape)} {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"roles": self.roles, "trainable": self.trainable, "initial": self.initial}
        return Variable, (self.read(), self.spec, self.name), (None, state)


def alive_variables() -> list[Variable]:
    """Every variable that has not been freed, oldest first."""
    with lock:
        return list(_alive.values())
