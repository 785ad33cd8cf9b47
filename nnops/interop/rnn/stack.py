"""Plain records of an RNN's weights in cuDNN's layout: what every reader gives and writer takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import NamedTuple, Self

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.geometry import GATES

RESET_BEFORE = "applies the reset gate before the recurrent matrix, and cuDNN applies it after"
PEEPHOLES = "it has peephole connections, which cuDNN's LSTM lacks"
PROJECTION = "it has a projection (proj_size, num_proj), which cuDNN's four modes lack"
RUNS_FORWARDS = "go_backwards=False"
NO_FORWARD = "it has a backward direction (bw) but no forward one"

Params = list[np.ndarray]


class Sizes(NamedTuple):
    """The mode and sizes of an RNN, under the names of their hints."""

    rnn_mode: str
    num_layers: int
    bidirectional: bool
    units: int
    input_dim: int | None

    def __str__(self) -> str:
        kind = f"bidirectional {self.rnn_mode}" if self.bidirectional else self.rnn_mode
        inputs = "" if self.input_dim is None else f" on {self.input_dim} inputs"
        return f"{self.num_layers}-layer {kind} of {self.units} units{inputs}"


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
class RNNStack:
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
    names: tuple[str, ...] = ()  # of the source's RNNs, each feeding the next, that it is made of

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

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.mode, len(self.layers), self.directions == 2, self.units, self.input_dim)

    def __str__(self) -> str:
        return str(self.sizes)

    @classmethod
    def from_params(
        cls, mode: str, directions: int, weights: Params, biases: Params, skip_input: bool
    ) -> Self:
        """From an array for each gate, in cuDNN's canonical order. No biases means zeros."""
        gates, units, dtype = len(GATES[mode]), len(weights[0]), weights[0].dtype
        W, b = iter(weights), iter(biases or repeat(np.zeros(units, dtype)))
        skipped, cells = directions if skip_input else 0, []
        for index in range((len(weights) // gates + skipped) // 2):
            sources = repeat(np.eye(units, dtype=dtype)) if index < skipped else W, W, b, b
            cells.append(Cell(*(np.stack(list(islice(source, gates))) for source in sources)))
        layers = [cells[at : at + directions] for at in range(0, len(cells), directions)]
        return cls(mode, layers, skip_input=skip_input)

    def params(self) -> tuple[Params, Params]:
        """The inverse of `from_params`."""
        skipped = self.directions if self.skip_input else 0
        blocks = [[*c.R] if at < skipped else [*c.W, *c.R] for at, c in enumerate(self.cells)]
        weights = [matrix for block in blocks for matrix in block]
        return weights, [bias for cell in self.cells for bias in (*cell.bW, *cell.bR)]

    def assuming(self, *facts: str) -> Self:
        return replace(self, assumed=tuple(dict.fromkeys((*self.assumed, *facts))))

    def initial_state(self, which: str) -> np.ndarray | None:
        """The stored `h0` or `c0` as `[layers*dirs, 1, H]`, or `None` if there is none."""
        rows = [getattr(cell, which) for cell in self.cells]
        if all(row is None for row in rows):
            return None
        zero = np.zeros_like(self.cells[0].bW[0])
        return np.stack([zero if row is None else row for row in rows])[:, None]


@dataclass(frozen=True)
class Candidate:
    """An RNN seen in a file. It is read only if chosen, so one that is refused blocks no other."""

    name: str
    read: Callable[[], RNNStack]
    after: str | None = None  # the RNN whose output sequence is, unchanged, this one's input
    guessed: bool = False  # `after` comes from names and order, since the file has no graph
    ordered: bool = False  # the file lists its RNNs in the order in which the model runs them
    in_graph: bool = False  # the source shows what feeds it, so `after=None` is a fact

    def assuming(self, fact: str) -> "Candidate":
        return replace(self, read=lambda: self.read().assuming(fact))


def refuse_extra(names: Sequence[str]) -> None:
    """Refuse a layer if these tensors of it are left over once cuDNN's equations have theirs."""
    listing = ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")
    if names:
        raise IncompatibleWeightsError(
            f"it also holds {listing}, as a custom cell or layer would, and cuDNN's equations have "
            "no place for that. For the RNN's weights alone, pass a dict of only those"
        )
