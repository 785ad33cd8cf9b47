"""The padding contract, over every op that has a time axis."""

import numpy as np
import pytest
from cases import CASES
from support import assert_same_bits, require_engine

from nnops import backend as K
from nnops import nnet as N
from nnops.graph.traversal import leaves
from nnops.roles import BatchNormStatistic, has_roles

PADDED = [
    case
    for case in CASES
    if 1 - case.batch_axis in case.free and len(case.shape) > 2 - bool(case.ids)
    if not case.ignores_masks and not isinstance(case.make(), N.Stream)
]
every_case = pytest.mark.parametrize("case", PADDED, ids=lambda case: case.name)

STEPS = 11
AT_THE_END = np.arange(STEPS) < np.array([[11], [8], [5], [4]])
ANYWHERE = np.array([list(row) for row in ("00011111111", "11001110110", "0" * 11, "01111100000")])
ANYWHERE = ANYWHERE == "1"


def batch(case, mask, filler):
    """An input with `filler` at the masked steps."""
    sizes = mask.shape[::-1] if case.batch_axis else mask.shape
    x = case.input(shape=(*sizes, *case.shape[2:]))
    x[~(mask.T if case.batch_axis else mask)] = filler
    return x


def spoiler(case):
    return -1 if case.ids else np.nan


def masked_graph(case, op):
    x = K.placeholder((None, None, *case.shape[2:]), "int32" if case.ids else None)
    mask = K.placeholder((None, None), "bool")
    return [x, mask], leaves(op(x, step_mask=mask))


@every_case
def test_a_row_padded_at_the_end_has_the_bits_of_that_row_alone(case):
    require_engine("exact")
    op, x = case.build(), batch(case, AT_THE_END, spoiler(case))
    together = leaves(op(x, step_mask=AT_THE_END))
    for row, length in enumerate(AT_THE_END.sum(axis=1)):
        op.reset_states()
        own = x.take([row], case.batch_axis).take(range(length), 1 - case.batch_axis)
        for position, (y, alone) in enumerate(zip(together, leaves(op(own)), strict=True)):
            y = y.take([row], case.result_axis(position)).copy()
            real = tuple(map(slice, alone.shape))
            assert_same_bits(y[real], alone)
            y[real] = 0
            assert not y.any()


@every_case
def test_padding_anywhere_reaches_no_output_gradient_or_statistic(case):
    require_engine("exact")
    op = case.build()
    inputs, outputs = masked_graph(case, op)
    floats = [y for y in outputs if y.dtype.kind == "f"]
    targets = op.parameters if case.ids else [inputs[0], *op.parameters]
    gradients = K.gradients(sum(K.sum(K.sin(y)) for y in floats), targets) if floats else []
    step = K.function(inputs, [*outputs, *gradients], training=True)
    start, found = K.get_value(op.variables), []
    statistics = [v for v in op.variables if has_roles(v, BatchNormStatistic)]
    for filler in (spoiler(case), 1):
        K.set_value(op.variables, start)
        found.append(step(batch(case, ANYWHERE, filler), ANYWHERE) + K.get_value(statistics))
    for spoiled, clean in zip(*found, strict=True):
        assert np.isfinite(spoiled).all()
        assert_same_bits(spoiled, clean)


@every_case
def test_an_op_that_never_saw_a_mask_takes_one_after_loading(case):
    require_engine("exact")
    op, x = case.build(), batch(case, ANYWHERE, spoiler(case))
    op(case.input())
    op.reset_states()
    twin = N.deserialize(N.serialize(op))
    for a, b in zip(*(leaves(f(x, step_mask=ANYWHERE)) for f in (twin, op)), strict=True):
        assert_same_bits(a, b)


@every_case
def test_onnx_runtime_agrees_on_a_masked_batch(case):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    from nnops.interop import export_onnx

    op, x = case.make(), batch(case, ANYWHERE, spoiler(case))
    expected = leaves(op(x, step_mask=ANYWHERE))
    op.reset_states()
    model = export_onnx(op, input_shape=(None, None, *case.shape[2:]), step_mask=True)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    found = session.run(None, {"x": x, "step_mask": ANYWHERE})
    for a, b in zip(found, expected, strict=False):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)
