"""The errors that a plan raises alike on a CPU and on a GPU."""

from nnops.errors import EngineError, ShapeError


def division_by_zero(*_: int) -> EngineError:
    return EngineError("integer division by zero")


def cannot_broadcast(a: int, b: int) -> ShapeError:
    return ShapeError(f"cannot broadcast axes of sizes {a} and {b}")
