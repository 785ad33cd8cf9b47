"""The `optimizer` and `checkpoint` arguments of `fit` and `train`."""

from collections.abc import Mapping
from typing import Any

from nnops import backend as K
from nnops.backend.optimizers import Optimizer
from nnops.errors import ArgumentError
from nnops.training.checkpoints import PathLike

Checkpoint = PathLike | Mapping[str, Any]  # a path, or the arguments of `set_checkpoint`


def checkpoint_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint) if isinstance(checkpoint, Mapping) else {"path": checkpoint}


def as_optimizer(optimizer: object, options: Mapping[str, Any] | None = None) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        if options:
            raise ArgumentError(
                "optz_kwargs go with an optimizer's name, not with one already made"
            )
        return optimizer
    names = (name for name in K.optimizers.__all__ if name not in ("Optimizer", "EMA"))
    known = {name.lower(): getattr(K.optimizers, name) for name in names}
    kind = known.get(optimizer.lower()) if isinstance(optimizer, str) else optimizer
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise ArgumentError(
            f"unknown optimizer {optimizer!r}; pass an Optimizer or one of {list(known)}"
        )
    options = {"lr" if key == "learning_rate" else key: v for key, v in (options or {}).items()}
    try:
        return kind(**options)
    except TypeError as error:
        raise ArgumentError(f"optz_kwargs do not fit {kind.__name__}: {error}") from None
