"""Every primitive's derivatives: against finite differences in float64, and on every engine."""

import functools

import numpy as np
import pytest
from primitive_cases import CASES
from support import require_engine

from nnops import backend as K
from nnops.graph import PRIMITIVES, lower
from nnops.graph.backward import constant_gradient
from nnops.graph.passes.gradients import expand

# The first hides its slope on purpose, and a step would push the others across a jump.
NOT_SMOOTH = ("stop_gradient", "random", "less", "equal", "update", "argsort")
SMOOTH = {
    case.name: case
    for case in CASES
    if any(a.dtype.kind == "f" for a in case.arrays) and not case.name.startswith(NOT_SMOOTH)
}


def derivatives(case, dtype, orders):
    """The inputs, and a loss with its gradients for each order.

    Each loss is a curved function of the previous order's gradients, or of the outputs at first.
    """
    inputs = case.placeholders(dtype)
    floats = [x for x in inputs if x.dtype.kind == "f"]
    values, found = [K.cast(y, dtype) for y in case.outputs(inputs)], []
    for _ in range(orders):
        loss = sum(K.sum(K.sin(y * 0.25 + i + 1)) for i, y in enumerate(values))
        values = K.gradients(loss, floats)
        found.append([loss, *values])
    return inputs, found


@functools.cache
def reference(name):
    """A function on `exact`, its arguments, and its results.

    A third derivative is the second one of the backward primitives.
    """
    case = SMOOTH[name]
    orders = 2 if name.startswith(("rnn", "masked_rnn", "scan")) else 3
    run = K.function(*derivatives(case, "float64", orders), engine="exact")
    arrays = [a.astype(float) if a.dtype.kind == "f" else a for a in case.arrays]
    return run, arrays, run(*arrays)


def test_every_rule_has_a_case():
    met = set()
    for case in SMOOTH.values():
        inputs, found = derivatives(case, "float32", 1)
        met |= {node.primitive for node in expand(lower(inputs, found[0], training=False)).nodes}
    ruled = {name for name, p in PRIMITIVES.items() if p.gradient not in (None, constant_gradient)}
    internal = {name for name, p in PRIMITIVES.items() if p.is_internal}
    # Lowering removes the first, and a decomposition makes the next. The
    # rest need TensorFlow, or several workers.
    assert (ruled | internal) - met == {
        *("identity", "depthwise", "taped_rnn", "taped_rnn_gradient"),
        *("opaque", "opaque_gradient", "all_reduced"),
        *("all_reduce", "ordered_all_reduce", "placed"),
    }


@pytest.mark.parametrize("name", SMOOTH)
def test_against_finite_differences(name):
    require_engine("exact")
    (run, arrays, found), rng = reference(name), np.random.default_rng(0)
    for k, i in enumerate(i for i, a in enumerate(arrays) if a.dtype.kind == "f"):
        way = rng.standard_normal(arrays[i].shape)
        up, down = (run(*arrays[:i], arrays[i] + h * way, *arrays[i + 1 :]) for h in (1e-6, -1e-6))
        for order, (_, *gradients) in enumerate(found):
            assert gradients[k].shape == way.shape
            slope = (up[order][0] - down[order][0]) / 2e-6
            assert np.sum(gradients[k] * way) == pytest.approx(slope, rel=1e-5, abs=1e-6)


def check_in_one_function(names, dtype, orders, tolerance):
    built = [derivatives(SMOOTH[name], dtype, orders) for name in names]
    run = K.function([inputs for inputs, _ in built], [found for _, found in built])
    results = run(*(array for name in names for array in SMOOTH[name].arrays))
    for name, found in zip(names, results, strict=True):
        for ours, theirs in zip(found, reference(name)[2], strict=False):
            for a, b in zip(ours, theirs, strict=True):
                assert a.shape == b.shape, name
                np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=name)


def test_each_engine_in_float32(engine):
    require_engine("exact"), require_engine(engine)
    check_in_one_function(list(SMOOTH), "float32", 1, 1e-4)


def test_each_engine_to_second_order_in_float64(engine):
    require_engine("exact"), require_engine(engine)
    names = ["conv same", "pool max valid", "pool avg same", "relu", "softmax", "scan backwards"]
    check_in_one_function(names, "float64", 2, 1e-9)


def test_the_backward_primitives_decompositions(monkeypatch):
    from nnops.engines.exact import executable

    require_engine("exact")
    names = [
        name
        for name in SMOOTH
        if name.startswith(("conv", "grouped", "pool", "index", "pad", "concat"))
    ]
    list(map(reference, names))
    supports = executable.supports

    def fewer(node):
        record = PRIMITIVES[node.primitive]
        return supports(node) and not (record.is_internal and record.decompose)

    monkeypatch.setattr(executable, "supports", fewer)
    check_in_one_function(names, "float64", 2, 1e-9)
