"""The few things that workers tell each other outside a step."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from nnops.errors import ArgumentError, ClusterError
from nnops.graph import Variable

if TYPE_CHECKING:
    from nnops.engines.tensorflow.collectives import Collectives


class ShardsError(ArgumentError):
    """Every worker raises it at the same point, so none is left waiting."""


def digest(items: Iterable[object]) -> int:
    """64 bits for workers to compare: of each array's shape and bytes, and each other's `repr`."""
    state = xxhash.xxh3_64()
    for item in items:
        if isinstance(item, np.ndarray):
            state.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        state.update(repr(item.shape if isinstance(item, np.ndarray) else item).encode())
    return state.intdigest()


class Channel:
    """One worker's line to the others. All must make the same calls in the same order."""

    def __init__(self, team: "Collectives | None", timeout: float) -> None:
        self.team, self.timeout = team, timeout
        self.rank, self.size = (team.rank, team.size) if team else (0, 1)
        self.split_batches = 0

    def all_gather(self, step: str, common: int = 0, remedy: str = "", value: int = 0) -> list[int]:
        """Every worker's `value`, once all have reached `step` with the same `common`.

        Each exchange starts with this message of fixed size, so workers that have drifted apart
        get an error where they would otherwise wait for each other.
        """
        table = np.zeros((self.size, 3), np.uint64)
        table[self.rank] = np.array([digest([step]), common, value], np.uint64)
        table = self._sum(table.view(np.int64).ravel()).view(np.uint64).reshape(table.shape)
        if others := np.flatnonzero(table[:, 0] != table[self.rank, 0]).tolist():
            raise ClusterError(
                f"worker {self.rank} has come to {step}, but workers {others} have not; "
                "all must run the same script on data of the same length"
            )
        if others := np.flatnonzero(table[:, 1] != table[0, 1]).tolist():
            raise ClusterError(f"workers {others} differ from the chief at {step}; {remedy}")
        return table[:, 2].tolist()

    def broadcast(self, step: str, data: bytes, source: int = 0) -> bytes:
        """The `data` of worker `source`. The others add zeros, so every bit arrives as it was."""
        length = self.all_gather(step, value=len(data))[source]
        words = np.zeros(-(-length // 8), np.int64)
        if self.rank == source:
            words.view(np.uint8)[:length] = np.frombuffer(data, np.uint8)
        return self._sum(words).view(np.uint8)[:length].tobytes() if length else b""

    def broadcast_arrays(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The arrays that the chief passes."""
        buffer = io.BytesIO()
        for array in arrays if self.rank == 0 else ():
            np.save(buffer, array)
        buffer = io.BytesIO(self.broadcast("sharing the chief's values", buffer.getvalue()))
        return arrays if self.rank == 0 else [np.load(buffer) for _ in arrays]

    def broadcast_variables(self, variables: Sequence[Variable]) -> None:
        """Give every worker the chief's values."""
        values = self.broadcast_arrays([variable.read() for variable in variables])
        for variable, value in () if self.rank == 0 else zip(variables, values, strict=True):
            variable.write(variable.checked(value))

    def _sum(self, vector: np.ndarray) -> np.ndarray:
        if self.team is None:
            return vector
        with self.guarded():
            return self.team.sum_array(vector)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Explain a lost worker, and let no failure of this one leave the others waiting."""
        try:
            yield
        except (ClusterError, ShardsError):
            raise
        except BaseException as error:
            if self.team is None:
                raise
            from nnops.engines.tensorflow.collectives import lost_contact

            if (reason := lost_contact(error)) is None:
                self.team.abort(f"worker {self.rank} failed with {error!r}")
                raise
            raise ClusterError(
                f"worker {self.rank} stops, because another worker has failed or been silent for "
                f"{self.timeout:g} s. Start all workers again to resume from the last checkpoint. "
                f"TensorFlow says: {reason}"
            ) from None
