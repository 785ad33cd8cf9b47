"""Every primitive's first and second derivatives, against finite differences in float64."""

import numpy as np
import pytest
from primitive_cases import CASES
from support import require_engine

from nnops import backend as K

# The first hides its slope on purpose, and a step would push the others across a jump.
NOT_SMOOTH = ("stop_gradient", "random", "less", "equal", "update")
SMOOTH = [
    case
    for case in CASES
    if any(a.dtype.kind == "f" for a in case.arrays) and not case.name.startswith(NOT_SMOOTH)
]


def derivatives(case, dtype, order=2):
    """The inputs, and a loss with its gradients, for each order.

    Each loss is a curved function of the previous order's gradients, or of the outputs at first.
    """
    inputs = case.placeholders(dtype)
    floats = [x for x in inputs if x.dtype.kind == "f"]
    values, found = [K.cast(y, dtype) for y in case.outputs(inputs)], []
    for _ in range(order):
        loss = sum(K.sum(K.sin(y * 0.5 + i + 1)) for i, y in enumerate(values))
        values = K.gradients(loss, floats)
        found.append([loss, *values])
    return inputs, found


@pytest.mark.parametrize("case", SMOOTH, ids=lambda case: case.name)
def test_against_finite_differences(case):
    require_engine("exact")
    run = K.function(*derivatives(case, "float64"))
    arrays = [a.astype(float) if a.dtype.kind == "f" else a for a in case.arrays]
    found, rng = run(*arrays), np.random.default_rng(0)
    for k, i in enumerate(i for i, a in enumerate(arrays) if a.dtype.kind == "f"):
        way = rng.standard_normal(arrays[i].shape)
        up, down = (run(*arrays[:i], arrays[i] + h * way, *arrays[i + 1 :]) for h in (1e-6, -1e-6))
        for order, (_, *gradients) in enumerate(found):
            assert gradients[k].shape == way.shape
            slope = (up[order][0] - down[order][0]) / 2e-6
            assert np.sum(gradients[k] * way) == pytest.approx(slope, rel=1e-5, abs=1e-6)
