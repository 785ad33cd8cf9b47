"""The process's global random generators, which data, a step or a callback may draw from."""

import itertools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from nnops import settings

States = dict[str, Any]  # by the generator's name
Item = TypeVar("Item")

_MAX_JUMPS = 1000  # each takes some kilobytes of a checkpoint


def _get_python() -> tuple[int, np.ndarray, float | None]:
    version, words, gauss = random.getstate()
    return version, np.array(words, np.uint32), gauss


def _set_python(state: tuple[int, np.ndarray, float | None]) -> None:
    random.setstate((state[0], tuple(state[1].tolist()), state[2]))


def _set_torch(state: np.ndarray) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_rng_state(torch.tensor(state, device="cpu"))


_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "nnops": (
        lambda: settings.get_rng().get_state(legacy=False),
        lambda state: settings.get_rng().set_state(state),
    ),
    "numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
    "python": (_get_python, _set_python),
    "torch": (lambda: sys.modules["torch"].get_rng_state().numpy(), _set_torch),
}


def get_states(names: Iterable[str] = _GENERATORS) -> States:
    """PyTorch's is among them only if the program has imported it."""
    usable = (name for name in names if name != "torch" or sys.modules.get("torch"))
    return {name: _GENERATORS[name][0]() for name in usable}


def set_states(states: States) -> None:
    for name, state in states.items():
        _GENERATORS[name][1](state)


def _moved(states: States, other: States) -> States:
    """Those of `states` that are not as in `other`."""
    return {k: v for k, v in states.items() if pickle.dumps(v) != pickle.dumps(other.get(k))}


@contextmanager
def forked(states: States) -> Iterator[None]:
    """Start the block from `states`, and leave no trace of its draws."""
    outside = get_states()
    try:
        set_states(states)
        yield
    finally:
        set_states(outside)


@dataclass
class Draws:
    """Where the generators stood when one pass over some data drew from them.

    `start` is from before its first item. If the step or a callback draws from the same generator
    as the data, `jumps` has the state that a later item found. A pass that is read again with
    these gets the same random numbers.
    """

    start: States = field(default_factory=dict)
    jumps: dict[int, States] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)  # what the first item drew from
    is_repeatable: bool = True

    def follow(self, items: Iterator[Item]) -> Iterator[Item]:
        """`items`, with the states that are on record put back, and the others recorded."""
        set_states(self.start)
        self.start = get_states()
        first = list(itertools.islice(items, 1))
        left = _moved(get_states(self.start), self.start)
        self.used = list(left)
        yield from first
        yield from self._watch(items, left) if left else items
        # Of a pass that has ended, little is kept.
        self.start = _moved(self.start, get_states(self.start.keys() - left.keys()))
        self.is_repeatable, self.jumps = self.is_repeatable and not self.jumps, {}

    def _watch(self, items: Iterator[Item], left: States) -> Iterator[Item]:
        for position in itertools.count(1):
            set_states(self.jumps.get(position, {}))
            before = get_states(left)
            if not (following := list(itertools.islice(items, 1))):
                return
            after = _moved(get_states(left), before)
            jump = _moved({name: before[name] for name in after}, left)
            if jump and len(self.jumps) < _MAX_JUMPS:
                self.jumps[position] = jump
            left |= after
            yield from following
