"""The library's exceptions. Each derives from `NNOpsError` and from the fitting built-in."""

import importlib
from types import ModuleType
from typing import Self

__all__ = [
    "ArchiveError",
    "ArchiveExistsError",
    "ArchiveNotFoundError",
    "ArchiveWriteError",
    "ArgumentError",
    "ClusterError",
    "DTypeError",
    "EngineError",
    "FallbackWarning",
    "IncompatibleWeightsError",
    "MissingPackageError",
    "NNOpsError",
    "NoGradientError",
    "OutOfRangeError",
    "ShapeError",
    "UnsavableError",
    "UnsupportedError",
]


class NNOpsError(Exception):
    """The base of every error that nnops raises on purpose."""

    lacks_subject = False

    @classmethod
    def of_op(cls, predicate: str) -> Self:
        """Make an error whose message goes on from an op's name, as "expects 3 features" does.

        Raise it in an op's `_apply` or `_initialize`. The call puts the op's name in front.
        """
        error = cls(predicate)
        error.lacks_subject = True
        return error


class ArgumentError(NNOpsError, ValueError):
    """An argument or setting has a value that cannot be used, or a placeholder is not fed."""


class ShapeError(NNOpsError, ValueError):
    """A tensor or array has the wrong rank or size.

    Args:
        *args: The message.
        primitive: Set by an engine, which knows no ops: the primitive that met a bad index or
            length.
        size: Set with `primitive`: the size of the axis.
    """

    def __init__(self, *args: object, primitive: str | None = None, size: int | None = None):
        super().__init__(*([f"{primitive}: {args[0]}"] if primitive else args))
        self.reason, self.primitive, self.size = args[0] if args else "", primitive, size

    def blame(self, place: str) -> None:
        """Name the op at `place` in the message, where an engine named only the primitive."""
        if self.primitive:
            self.args, self.primitive = (f"{place}: {self.reason}",), None


class OutOfRangeError(ShapeError, IndexError):
    """An index lies outside its axis."""


class DTypeError(NNOpsError, TypeError):
    """A value has the wrong type or element type."""


class UnsupportedError(NNOpsError, AttributeError):
    """An op lacks an optional member, such as `op.T` where there is no transpose."""


class EngineError(NNOpsError, RuntimeError):
    """An engine cannot run a graph, or failed while running it."""


class NoGradientError(EngineError, LookupError):
    """A gradient would have to pass through a function that has none.

    Args:
        primitive: The function's name.
        place: The op that called it, if that is known.
    """

    def __init__(self, primitive: str, place: str | None = None):
        super().__init__(primitive, place)
        self.primitive, self.place = primitive, place

    def __str__(self) -> str:
        reason = f"{self.primitive} has no gradient; use K.stop_gradient on its result, or avoid it"
        return f"{self.place}: {reason}" if self.place else reason


class ClusterError(NNOpsError, RuntimeError):
    """Workers that train together cannot meet, disagree, or have lost one of their number."""


class MissingPackageError(NNOpsError, ImportError):
    """A feature needs a package that is not installed. The message says how to install it."""


class ArchiveError(NNOpsError, ValueError):
    """A file cannot be read or written, or is damaged."""


class ArchiveNotFoundError(ArchiveError, FileNotFoundError):
    """There is no file at the path."""


class ArchiveExistsError(ArchiveError, FileExistsError):
    """Saving would replace something that must be kept."""


class ArchiveWriteError(ArchiveError, OSError):
    """The operating system refused a step of the save."""


class UnsavableError(ArchiveError, TypeError):
    """An object cannot be stored without running code at load."""


class IncompatibleWeightsError(NNOpsError, ValueError):
    """Another framework's weights cannot be converted."""


class FallbackWarning(RuntimeWarning):
    """nnops runs on a slower or less exact path than the one asked for."""


def import_optional(module: str, purpose: str, extra: str | None = None) -> ModuleType:
    """Import `module`, or say what `purpose` needs and which extra provides it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        remedy = f"`pip install {package}`"
        if extra:
            remedy += f', or the `{extra}` extra: `pip install ".[{extra}]"` in the nnops checkout'
        raise MissingPackageError(f"{purpose} needs {package}. Install it with {remedy}") from None
