"""Every contract, over every public op."""

import copy
import functools
import json
import pickle

import numpy as np
import pytest
from cases import CASES, Gate
from support import assert_same_bits, require_engine, run_python

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops.graph.spec import covers
from nnops.graph.traversal import leaves
from nnops.module import structure
from nnops.module.registry import BUILT_IN

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def assert_all_same_bits(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)


def assert_all_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def graph(case, op, free=()):
    """`op` on placeholders whose `free` axes are unknown: the inputs and the flat results."""
    shape = [None if axis in free else size for axis, size in enumerate(case.shape)]
    x = K.placeholder(shape, "int32" if case.ids else None)
    keywords = {"lengths": K.placeholder([shape[case.batch_axis]], "int32")} if case.ragged else {}
    return [x, *keywords.values()], leaves(op(x, **keywords))


def feed(case, x):
    return [x, *case.keywords(x).values()]


def other_input(case):
    """An input with another size on each axis that may vary."""
    return case.input(2, [n + 3 if i in case.free else n for i, n in enumerate(case.shape)])


def on_exact(case, op, x, training=False):
    engine = nnops.settings.current().engine
    require_engine("exact")
    results = case.run(op, x, training)
    nnops.configure(engine=engine)
    op.reset_states()
    return results


def test_every_public_op_has_a_case():
    public = {
        v for v in map(vars(N).get, N.__all__) if isinstance(v, type) and issubclass(v, N.NNOps)
    }
    covered = {type(op) for case in CASES for op in structure.walk(case.make())}
    cells = {cls for cls in public if hasattr(cls, "state_size")}  # These run inside an `RNN`.
    assert public - {N.NNOps} - cells <= {type(case.make()) for case in CASES}
    assert {entry.cls for entry in BUILT_IN.values()} <= covered
    assert len({case.name for case in CASES}) == len(CASES)


@every_case
def test_static_shapes_are_the_real_ones(case):
    op, x = case.make(), case.input()
    inputs, outputs = graph(case, op)
    for training in (False, True):
        results = K.function(inputs, outputs, training=training)(*feed(case, x))
        assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in outputs]


@every_case
def test_an_op_built_on_unknown_axes_takes_any_size(case):
    require_engine("exact")
    op = case.make()
    inputs, outputs = graph(case, op, {case.batch_axis, *case.free})
    function = K.function(inputs, outputs)
    for x in (case.input(), other_input(case)):
        op.reset_states()
        results = function(*feed(case, x))
        assert all(covers(y.shape, real.shape) for y, real in zip(outputs, results, strict=True))
        op.reset_states()
        keywords = {key: K.constant(value) for key, value in case.keywords(x).items()}
        assert_all_same_bits(results, K.eval(leaves(op(K.constant(x), **keywords))))


@every_case
def test_engines_agree_at_any_size_and_on_an_empty_batch(case, engine):
    op = case.build()
    function = K.function(*graph(case, op, {case.batch_axis, *case.free}))
    for x in (case.input(), other_input(case)):
        expected = on_exact(case, op, x)
        assert_all_close(function(*feed(case, x)), expected)
    op.reset_states()
    empty = x.take([], case.batch_axis)
    expected = [y.take([], case.result_axis(i)) for i, y in enumerate(expected)]
    assert_all_same_bits(function(*feed(case, empty)), expected)


@every_case
def test_training_on_an_empty_batch_spoils_no_variable(case):
    op = case.build()
    case.run(op, case.input().take([], case.batch_axis), training=True)
    assert all(np.isfinite(value).all() for value in K.get_value(op.variables))


def weighted_sum(outputs):
    rng = np.random.default_rng(3)
    return sum(K.sum(y * rng.standard_normal(y.shape).astype(np.float32)) for y in outputs)


@functools.cache
def finite_differences(case):
    """In float64: the loss, a direction for the input and each parameter, and each slope."""
    before = nnops.settings.current()
    require_engine("exact")
    source = case.build()
    nnops.configure(floatX="float64", device="cpu")
    op, rng, step = case.build(), np.random.default_rng(4), 1e-6
    K.set_value(op.variables, K.get_value(source.variables))
    x = K.variable(case.input())
    loss = K.function(
        [], weighted_sum(leaves(op(x, **case.keywords(case.input())))), training=not case.random
    )
    variables = [x, *op.variables]
    start = K.get_value(variables)

    def loss_after(variable, change):
        K.set_value(variables, start)
        K.set_value(variable, K.get_value(variable) + change)
        return loss()

    targets = op.parameters if case.ids else [x, *op.parameters]
    directions = [rng.standard_normal(target.shape) for target in targets]
    slopes = [
        (loss_after(target, step * way) - loss_after(target, -step * way)) / (2 * step)
        for target, way in zip(targets, directions, strict=True)
    ]
    value = loss_after(x, 0)
    nnops.configure(floatX=before.floatX, engine=before.engine, device=before.device)
    return value, directions, slopes


@every_case
def test_gradients_match_finite_differences(case, training_engine):
    expected, directions, slopes = finite_differences(case)
    op = case.build()
    inputs, outputs = graph(case, op)
    loss = weighted_sum(outputs)
    gradients = K.gradients(loss, op.parameters if case.ids else [inputs[0], *op.parameters])
    step = K.function(inputs, [loss, *gradients], training=not case.random)
    value, *found = step(*feed(case, case.input()))
    np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4)
    found = [np.sum(gradient * way) for gradient, way in zip(found, directions, strict=True)]
    np.testing.assert_allclose(found, slopes, rtol=1e-4, atol=1e-4)


@every_case
def test_exact_bits_depend_on_neither_batch_nor_threads(case):
    require_engine("exact")
    op, rows = case.build(), 67
    x = case.input(shape=[rows if i == case.batch_axis else n for i, n in enumerate(case.shape)])
    nnops.configure(threads=1)
    whole = case.run(op, x)
    for threads in (2, 5):
        nnops.configure(threads=threads)
        assert_all_same_bits(case.run(op, x), whole)
    for chosen in ([0], [rows - 1], [9, 2, 30], list(range(1, 34))):
        op.reset_states()
        keywords = {key: value[chosen] for key, value in case.keywords(x).items()}
        expected = [y.take(chosen, case.result_axis(i)) for i, y in enumerate(whole)]
        assert_all_same_bits(leaves(op(x.take(chosen, case.batch_axis), **keywords)), expected)


@every_case
def test_a_config_round_trips_through_json(case):
    op, x = case.build(), case.input()
    text = json.dumps(op.get_config(), allow_nan=False)
    twin = N.from_config(json.loads(text), classes=[Gate])
    assert type(twin) is type(op) and set(twin.variables).isdisjoint(op.variables)
    case.run(twin, x)
    assert json.dumps(twin.get_config()) == text
    K.set_value(twin.variables, K.get_value(op.variables))
    assert_all_same_bits(case.run(twin, x), case.run(op, x))


def through_dill(op):
    dill = pytest.importorskip("dill")
    return dill.loads(dill.dumps(op))


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda op: pickle.loads(pickle.dumps(op)),
    "dill": through_dill,
    "archive": lambda op: N.deserialize(N.serialize(op)),
}


@every_case
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_at_the_third_call_gives_the_same_fourth(case, copier):
    op, x = case.build(), case.input()
    keywords = case.keywords(x)
    for seed in range(3):
        op(case.input(seed), **keywords, training=True)
    twin = COPIERS[copier](op)
    assert set(twin.variables).isdisjoint(op.variables)
    assert [(v.spec, v.roles) for v in twin.variables] == [(v.spec, v.roles) for v in op.variables]
    for training in (True, False):
        found, expected = (leaves(f(x, **keywords, training=training)) for f in (twin, op))
        assert_all_same_bits(found, expected)


@every_case
def test_a_first_call_in_inference_makes_every_variable(case):
    op, x = case.make(), case.input()
    case.run(op, x, training=False)
    before = op.variables
    case.run(op, x, training=True)
    assert op.variables == before


@every_case
def test_a_loaded_op_saves_to_the_same_bytes(case):
    data = N.serialize(case.build())
    assert N.serialize(N.deserialize(data)) == data


def test_another_process_gives_the_same_bits(tmp_path):
    require_engine("exact")
    expected = {}
    for case in CASES:
        op = case.build()
        calls = [(x, case.keywords(x)) for x in (case.input(), other_input(case))]
        N.serialize([op, calls], tmp_path / f"{case.name}.nnops")
        expected[case.name] = [
            case.run(op, x, training) for x, _ in calls for training in (False, True)
        ]
    code = """
        import pathlib, sys
        from nnops import nnet as N
        from nnops.graph.traversal import leaves

        found = {}
        for path in pathlib.Path().glob("*.nnops"):
            op, calls = N.deserialize(path)
            for x, keywords in calls:
                for training in (False, True):
                    op.reset_states()
                    y = leaves(op(x, **keywords, training=training))
                    found.setdefault(path.stem, []).append(y)
        N.serialize(found, "found")
        assert not {"cases", "tensorflow", "torch"} & set(sys.modules)
    """
    run_python(code, cwd=tmp_path, NNOPS="seed=1,threads=3", NNOPS_ISA="generic")
    found = N.deserialize(tmp_path / "found")
    differing = [
        name
        for name, results in expected.items()
        if [y.tobytes() for y in leaves(results)] != [y.tobytes() for y in leaves(found[name])]
    ]
    assert not differing


@every_case
def test_onnx_runtime_agrees(case):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    from nnops.interop import export_onnx

    op = case.build()
    shape = [None if i in {case.batch_axis, *case.free} else n for i, n in enumerate(case.shape)]
    model = export_onnx(op, input_shape=shape, lengths=case.ragged)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [entry.name for entry in session.get_inputs()]
    for x in (case.input(), other_input(case)):
        expected = case.run(op, x)
        found = session.run(None, dict(zip(names, feed(case, x), strict=True)))
        assert_all_close(found[: len(expected)], expected)
