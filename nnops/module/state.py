"""An op's random stream, and its carried state. Roles mark both, so a trace needs no code."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from nnops import backend as K
from nnops.backend.random import stream_start
from nnops.errors import ArgumentError, OutOfRangeError
from nnops.graph import Variable
from nnops.module.op import Op
from nnops.module.parameters import Config
from nnops.roles import CarriedState, RandomState, SharedState, has_roles


def own_stream(op: Op, seed: int | None = None) -> Variable:
    """The variable behind `op`'s random draws, made at first use."""
    config = Config(op)
    if "random_state" not in config:
        config.create_params(
            lambda _: stream_start(seed), (2,), "random_state", roles=RandomState, dtype="int64"
        )
    return cast(Variable, config["random_state"])


def reset(variables: list[Variable], rows: ArrayLike | None, place: str) -> None:
    """Reset every carried state among `variables`, or none if `rows` does not fit one."""
    states = [variable for variable in variables if has_roles(variable, CarriedState)]
    if rows is not None and (shared := [s.name for s in states if has_roles(s, SharedState)]):
        raise ArgumentError(
            f"{place} can only reset all its rows together, since they share {shared[0]}; "
            "give each sequence a state of its own with Stream.step"
        )
    K.set_value(states, [_after_reset(state, rows, place) for state in states])


def _after_reset(state: Variable, rows: ArrayLike | None, place: str) -> np.ndarray:
    start = state.initial if isinstance(state.initial, int | float) else 0
    if rows is None:  # An axis of unknown size empties, so that any batch size may follow.
        return np.full([size or 0 for size in state.shape], start, state.dtype)
    value = K.get_value(state)
    by_row = np.atleast_1d(value).swapaxes(0, state.shape.index(None) if None in state.shape else 0)
    try:
        if len(by_row) and np.size(rows):
            by_row[np.asarray(rows)] = start
    except IndexError:
        raise OutOfRangeError(
            f"{place} carries {len(by_row)} rows, and cannot reset rows {rows!r}"
        ) from None
    return value
