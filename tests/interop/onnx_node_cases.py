"""The `onnx` package's own tests of each operator, run through `import_model`."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from nnops import interop
from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import leaves

OPERATORS = set((Path(__file__).parents[1] / "data" / "onnx_operators.txt").read_text().split())
DTYPES = {1, 2, 3, 5, 6, 7, 9, 10, 11}  # ONNX's numbers for those that nnops has


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        return collect_testcases(None)


def _nodes(graph):
    for node in graph.node:
        yield node
        for item in node.attribute:
            yield from _nodes(item.g) if item.HasField("g") else ()


def is_in_scope(case):
    graph = case.model.graph
    types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return types <= DTYPES and {node.op_type for node in _nodes(graph)} <= OPERATORS


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _imported(model, arrays):
    """The model and its inputs. Those that have to be are fixed: the integers, then the rest."""
    later = list(arrays)[1:]
    integers = [name for name in later if getattr(arrays[name], "dtype", None) in ("i4", "i8")]
    for fixed in [], integers, later:
        try:
            op = interop.import_model(model, constants={name: arrays[name] for name in fixed})
            return op, [np.asarray(x) for name, x in arrays.items() if name not in fixed]
        except IncompatibleWeightsError as error:
            if "constants=" not in str(error) or fixed is later:
                raise


def check(case):
    """Raises `IncompatibleWeightsError` if the case is refused, and another error if wrong."""
    for inputs, expected in case.data_sets:
        names = [port.name for port in case.model.graph.input]
        op, fed = _imported(case.model, dict(zip(names, map(_array, inputs), strict=True)))
        for found, wanted in zip(leaves(op(*fed)), map(_array, expected), strict=True):
            wanted = np.asarray(wanted)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(found, wanted)
