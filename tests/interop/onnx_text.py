"""Small ONNX models written in its text format, and ONNX Runtime's opinion of them."""

import numpy as np
import pytest

from nnops import interop
from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import leaves

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")


def model_of(inputs, body, outputs="float[] y", opset=19, functions="", **stored):
    """A tuple in `stored` is the shape of random weights."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    rng = np.random.default_rng(0)
    for name, value in stored.items():
        array = rng.uniform(-1, 1, value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def assert_agrees(model, *calls, op=None):
    """Each call is an array or a tuple of them."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(model.SerializeToString(), options)
    op = op or interop.import_model(model)
    for call in calls:
        arrays = call if isinstance(call, tuple) else (call,)
        names = [port.name for port in session.get_inputs()]
        expected = session.run(None, dict(zip(names, arrays, strict=True)))
        for found, wanted in zip(leaves(op(*arrays)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return op


def refusal(source, **options):
    with pytest.raises(IncompatibleWeightsError) as caught:
        interop.import_model(source, **options)
    return str(caught.value)
