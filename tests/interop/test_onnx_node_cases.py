"""Every node test of the `onnx` package is right or refused, and nearly all in scope are right."""

import pytest
from support import require_engine

from nnops.errors import IncompatibleWeightsError

pytest.importorskip("onnx")

import onnx_node_cases as cases


@pytest.mark.slow
def test_node_tests_are_right_or_refused():
    require_engine("exact")
    everything, refused, wrong = cases.collect(), {}, {}
    for case in everything:
        try:
            cases.check(case)
        except IncompatibleWeightsError as error:
            assert "malformed" not in str(error) and "damaged" not in str(error), case.name
            refused[case.name] = str(error)
        except AssertionError as error:
            wrong[case.name] = str(error)
    assert wrong == {}
    in_scope = [case.name for case in everything if cases.is_in_scope(case)]
    missed = {name: refused[name] for name in in_scope if name in refused}
    assert len(in_scope) > 800 and len(missed) <= 0.02 * len(in_scope), missed
