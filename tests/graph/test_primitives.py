"""Every primitive, on every engine and through ONNX."""

import dataclasses

import numpy as np
import pytest
from primitive_cases import CASES, NOT_PORTABLE

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.graph import PRIMITIVES, topological_order

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_every_primitive_has_a_case():
    outputs = [y for case in CASES for y in case.outputs(case.placeholders())]
    stored = {name for name, record in PRIMITIVES.items() if not record.is_internal}
    assert stored - {node.primitive for node in topological_order(outputs)} == NOT_PORTABLE


@each_case
def test_on_each_engine(engine, case):
    inputs = case.placeholders()
    case.check(K.function(inputs, case.outputs(inputs))(*case.arrays))


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if not PRIMITIVES[c.name.split()[0]].is_internal],
    ids=lambda c: c.name,
)
def test_through_onnx(case):
    runtime = pytest.importorskip("onnxruntime")
    inputs = case.placeholders()
    model = interop.export_onnx(N.Model(inputs, case.outputs(inputs)))
    session = runtime.InferenceSession(model.SerializeToString())
    names = [port.name for port in session.get_inputs()]
    found = session.run(None, dict(zip(names, case.arrays, strict=True)))
    case.check(found[: len(case.outputs(inputs))])


@pytest.mark.parametrize(
    "case", [c for c in CASES if PRIMITIVES[c.name.split()[0]].decompose], ids=lambda c: c.name
)
def test_an_engine_with_no_row_uses_the_decomposition(monkeypatch, case):
    from nnops.engines.exact import executable

    primitive, supports = case.name.split()[0], executable.supports
    asked = []

    def all_but_it(node):
        asked.append(node.primitive)
        return node.primitive != primitive and supports(node)

    monkeypatch.setattr(executable, "supports", all_but_it)
    inputs = case.placeholders()
    case.check(K.function(inputs, case.outputs(inputs), engine="exact")(*case.arrays))
    assert primitive in asked


def test_a_later_attribute_is_stored_only_when_it_is_used():
    record = PRIMITIVES["cumsum"]
    assert record.stored_attrs({"axis": 0, "reverse": False}) == {"axis": 0}
    assert record.stored_attrs({"axis": 0, "reverse": True}) == {"axis": 0, "reverse": True}
    assert record.upgrade(1, {"axis": 0}) == {"axis": 0, "reverse": False}


def test_upgrades_run_in_order_from_the_stored_version():
    steps = [lambda a: {"at": a["dim"]}, lambda a: {"axis": a["at"]}]
    record = dataclasses.replace(PRIMITIVES["cumsum"], upgrades=steps)
    assert record.version == 3
    for version, stored in enumerate([{"dim": 1}, {"at": 1}, {"axis": 1}], start=1):
        assert record.upgrade(version, stored) == {"axis": 1, "reverse": False}


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 3, 4, 5)])
def test_an_array_index_is_numpys_or_refused(shape):
    x, i = np.arange(np.prod(shape), dtype="f4").reshape(shape), np.array([1, 0, 1])
    accepted = 0
    for index in [
        *(np.s_[:, 0, ..., i], np.s_[:, i, ..., 0], np.s_[0, ..., i], np.s_[:, 0, None, i]),
        *(
            np.s_[:, 0, i],
            np.s_[..., i, 0],
            np.s_[:, ..., 0, i],
            np.s_[i, ...],
            np.s_[None, i],
            np.s_[(0, ..., i, *[slice(None)] * (len(shape) - 2))],
        ),
    ]:
        try:
            found = K.constant(x)[index]
        except ValueError:
            continue
        accepted += 1
        np.testing.assert_array_equal(K.eval(found), x[index], strict=True)
    assert accepted == 6
