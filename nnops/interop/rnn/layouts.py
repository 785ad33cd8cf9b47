"""How each framework lays out one cell. The same row of the table reads and writes it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.geometry import GATES
from nnops.interop.rnn.stack import Cell

Matrices = Literal["rows", "columns", "reshaped"]
Biases = Literal["summed", "paired", "joined"]


@dataclass(frozen=True)
class Layout:
    """One cell as a kernel, a recurrent kernel and a bias.

    `gates` is their order, in cuDNN's letters. `matrices` says how the gates' `[H, in]` matrices
    are joined: as `rows` of `[G*H, in]`, transposed as `columns` of `[in, G*H]`, or each
    `reshaped` to `[in, H]` and set side by side. `biases` says whether the input and recurrent
    biases are `summed` to `[G*H]`, `paired` as `[2, G*H]` or `joined` as `[2*G*H]`.
    """

    gates: str
    matrices: Matrices
    biases: Biases

    def decode(
        self, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray | None = None
    ) -> Cell:
        """Check the arrays' shapes and give cuDNN's form of them. No bias means zeros."""
        count = len(self.gates)
        width_axis = 1 if self.matrices == "rows" else 0
        if kernel.ndim != 2 or recurrent.ndim != 2 or not kernel.size or not recurrent.size:
            raise IncompatibleWeightsError(
                f"expected two matrices, found shapes {kernel.shape} and {recurrent.shape}"
            )
        units = recurrent.shape[width_axis]
        if bias is None:
            bias = np.zeros(self._bias_shape(units), kernel.dtype)
        if (
            kernel.shape[1 - width_axis] != count * units
            or recurrent.shape[1 - width_axis] != count * units
            or bias.shape != self._bias_shape(units)
        ):
            raise IncompatibleWeightsError(
                f"a kernel {kernel.shape}, recurrent kernel {recurrent.shape} and bias "
                f"{bias.shape} do not make a cell of {count} gates and {units} units"
            )
        if self.biases == "summed":
            bias = np.stack([bias, np.zeros_like(bias)])
        bW, bR = bias.reshape(2, count, units)
        order = [self.gates.index(gate) for gate in self._canonical_gates()]
        return Cell(self._split(kernel)[order], self._split(recurrent)[order], bW[order], bR[order])

    def encode(self, cell: Cell) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse of `decode`."""
        order = [self._canonical_gates().index(gate) for gate in self.gates]
        pair = np.stack([cell.bW[order], cell.bR[order]])
        bias = pair.sum(axis=0) if self.biases == "summed" else pair
        shape = self._bias_shape(cell.R.shape[1])
        return self._join(cell.W[order]), self._join(cell.R[order]), bias.reshape(shape)

    def _canonical_gates(self) -> tuple[str, ...]:
        return next(gates for gates in GATES.values() if len(gates) == len(self.gates))

    def _bias_shape(self, units: int) -> tuple[int, ...]:
        size = len(self.gates) * units
        return {"summed": (size,), "paired": (2, size), "joined": (2 * size,)}[self.biases]

    def _split(self, matrix: np.ndarray) -> np.ndarray:
        if self.matrices == "reshaped":
            blocks = np.stack(np.hsplit(matrix, len(self.gates)))
            return blocks.reshape(len(self.gates), -1, len(matrix))
        rows = matrix if self.matrices == "rows" else matrix.T
        return rows.reshape(len(self.gates), -1, rows.shape[1])

    def _join(self, gates: np.ndarray) -> np.ndarray:
        if self.matrices == "reshaped":
            return np.hstack([gate.reshape(gate.shape[::-1]) for gate in gates])
        rows = gates.reshape(-1, gates.shape[2])
        return np.ascontiguousarray(rows if self.matrices == "rows" else rows.T)


# Each framework's gates for an LSTM, a GRU and a plain RNN. CNTK's GRU block and Keras's CuDNN
# layer for a plain RNN are absent: the one is another model, and the other never existed.
_LAYOUTS: dict[str, tuple[tuple[str, ...], Matrices, Biases]] = {
    "torch": (("ifgo", "rzn", "h"), "rows", "paired"),
    "onnx": (("iofg", "zrn", "h"), "rows", "joined"),
    "keras": (("ifgo", "zrn", "h"), "columns", "summed"),
    "keras_cudnn": (("ifgo", "zrn"), "reshaped", "joined"),
    "tf1": (("igfo", "rzn", "h"), "columns", "summed"),
    "cntk": (("igfo", "h"), "columns", "summed"),
}


def layout(framework: str, mode: str) -> Layout:
    """The layout of a `mode` cell in `framework`."""
    orders, matrices, biases = _LAYOUTS[framework]
    if mode == "gru" and biases == "summed":
        biases = "paired"  # the reset gate scales one of the two
    for gates in orders:
        if len(gates) == len(GATES[mode]):
            return Layout(gates, matrices, biases)
    raise IncompatibleWeightsError(f"{framework} has no cell with the equations of cuDNN's {mode}")
