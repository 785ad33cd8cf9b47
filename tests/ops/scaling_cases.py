"""Conformance cases for the scaling ops."""

from op_case import ROWS, STEPS, TIME, Case

from nnops import nnet as N


def there_and_back():
    scale = N.Normalize([1.0, -2.0, 0.5], [2.0, 0.25, 3.0])
    return N.Sequence([scale, N.Dense(3), scale.T])


CASES = [
    Case("normalize", lambda: N.Normalize([1.0, -2.0, 0.5], [2.0, 0.25, 3.0]), STEPS, TIME),
    Case("normalize_and_undo", there_and_back, ROWS),
]
