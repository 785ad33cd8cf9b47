"""Conformance cases for `Stream`."""

from op_case import STEPS, TIME, Case

from nnops import nnet as N

CASES = [
    Case(
        "stream",
        lambda: N.Stream([N.Conv(3, 3, pad="causal"), N.Residual([N.GRU(3)]), N.Dense(2)]),
        STEPS,
        TIME,
    ),
    Case(
        "stream_strided",
        lambda: N.Stream([N.Conv(3, 3, 2, "causal"), N.LSTM(2, return_sequences=False)]),
        STEPS,
        TIME,
    ),
]
