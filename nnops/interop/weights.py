"""Plain records of an RNN's weights in cuDNN's layout: what every reader gives and writer takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.geometry import GATES

RESET_BEFORE = "applies the reset gate before the recurrent matrix, and cuDNN applies it after"
PEEPHOLES = "it has peephole connections, which cuDNN's LSTM lacks"
PROJECTION = "it has a projection (proj_size, num_proj), which cuDNN's four modes lack"
RUNS_FORWARDS = "go_backwards=False"


class ConversionWarning(UserWarning):
    """A conversion assumed a fact that the file lacks, or left out one that it cannot hold."""


@dataclass(frozen=True)
class Cell:
    """One direction of one layer, with its `G` gates in cuDNN's order."""

    W: np.ndarray  # [G, H, in]
    R: np.ndarray  # [G, H, H]
    bW: np.ndarray  # [G, H]
    bR: np.ndarray  # [G, H]
    h0: np.ndarray | None = None  # [H], where the state does not start at zero
    c0: np.ndarray | None = None


@dataclass(frozen=True)
class Stack:
    """What one `CudnnRNN` holds: cells by layer, then direction, and how they are run."""

    mode: str
    layers: Sequence[Sequence[Cell]]
    go_backwards: bool = False
    records_direction: bool = False  # so `go_backwards=False` is a fact, not a default
    return_sequences: bool = True
    stateful: bool = False
    skip_input: bool = False  # the first layer's `W` are then identity matrices
    dropout: float = 0.0
    merge_mode: str | None = "concat"
    records_merge: bool = True  # otherwise `merge_mode` is only a default
    assumed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for depth, layer in enumerate(self.layers):
            inputs = self.output_dim if depth else self.input_dim
            expected = [(len(GATES[self.mode]), self.units, inputs)] * self.directions
            found = [cell.W.shape for cell in layer]
            if found != expected:
                raise IncompatibleWeightsError(
                    f"layer {depth} does not fit a cuDNN stack: expected directions of "
                    f"(gates, units, inputs) {expected}, found {found}"
                )

    @property
    def cells(self) -> list[Cell]:
        return [cell for layer in self.layers for cell in layer]

    @property
    def units(self) -> int:
        return self.layers[0][0].W.shape[1]

    @property
    def input_dim(self) -> int:
        return self.layers[0][0].W.shape[2]

    @property
    def directions(self) -> int:
        return len(self.layers[0])

    @property
    def output_dim(self) -> int:
        return self.directions * self.units

    def __str__(self) -> str:
        return describe(self.mode, len(self.layers), self.directions, self.input_dim, self.units)

    def assuming(self, *facts: str) -> "Stack":
        return replace(self, assumed=tuple(dict.fromkeys((*self.assumed, *facts))))

    def initial_state(self, which: str) -> np.ndarray | None:
        """The stored `h0` or `c0` as `[layers*dirs, 1, H]`, or `None` if there is none."""
        rows = [getattr(cell, which) for cell in self.cells]
        if all(row is None for row in rows):
            return None
        zero = np.zeros_like(self.cells[0].bW[0])
        return np.stack([zero if row is None else row for row in rows])[:, None]


@dataclass(frozen=True)
class Found:
    """An RNN seen in a file. It is read only if chosen, so one that is refused blocks no other."""

    name: str
    read: Callable[[], Stack]
    after: str | None = None  # the RNN whose output sequence is, unchanged, this one's input
    guessed: bool = False  # `after` comes from names and order, since the file has no graph
    ordered: bool = False  # the file lists its RNNs in the order in which the model runs them
    in_graph: bool = False  # the source shows what feeds it, so `after=None` is a fact

    def assuming(self, fact: str) -> "Found":
        return replace(self, read=lambda: self.read().assuming(fact))


def describe(mode: str, layers: int, directions: int, input_dim: int | None, units: int) -> str:
    kind = f"bidirectional {mode}" if directions == 2 else mode
    inputs = "" if input_dim is None else f" on {input_dim} inputs"
    return f"{layers}-layer {kind} of {units} units{inputs}"


def unaccounted(names: Sequence[str]) -> str:
    """Why a layer that holds more tensors than cuDNN's equations use is refused."""
    listing = ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")
    return (
        f"it also holds {listing}, as a custom cell or layer would, and cuDNN's equations have no "
        "place for that. For the RNN's weights alone, pass a dict of only those"
    )


def refusal(cause: str) -> Callable[[], Stack]:
    """The `read` of an RNN that is already known to have no cuDNN equivalent."""

    def read() -> Stack:
        raise IncompatibleWeightsError(cause)

    return read
