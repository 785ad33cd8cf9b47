"""Every op's gradients on `exact`, against what PyTorch's autograd makes of its forward pass."""

import functools

import numpy as np
import pytest
from cases import CASES
from support import randn, require_engine

from nnops import backend as K
from nnops.graph import Variable, constant_value, lower
from nnops.graph.passes.decomposition import decompose
from nnops.graph.traversal import leaves

torch = pytest.importorskip("torch")

from nnops.engines.torch.table import TABLE  # noqa: E402


def leaf(array):
    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


def with_autograd(program, inputs):
    values = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        if node.inputs:
            more = {"device": "cpu"} if node.primitive == "arange" else {}
            if node.primitive == "scan":
                body = functools.partial(outputs_of, node.attrs["body"])
                more = {"body": body, "sizes": [], "dtypes": []}  # which only an empty scan reads
            operands = [values[x] for x in node.inputs]
            values[node] = TABLE[node.primitive](*operands, **{**node.attrs, **more})
        elif node not in values:
            values[node] = leaf(node.read() if isinstance(node, Variable) else constant_value(node))
    return values


def outputs_of(program, inputs):
    values = with_autograd(program, inputs)
    return [values[y] for y in program.outputs]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op(case):
    require_engine("exact")
    op, x, training = case.build(), case.input(), not case.random
    X = K.placeholder([None if i in case.free else n for i, n in enumerate(x.shape)], x.dtype)
    outputs = leaves(op(X, **case.keywords(x)))
    shapes = [y.shape for y in case.run(op, x)]
    op.reset_states()
    loss = sum(K.sum(y * randn(*shape)) for y, shape in zip(outputs, shapes, strict=True))

    program = decompose(lower([X], [loss], training=training), lambda x: x.primitive in TABLE)
    values = with_autograd(program, [leaf(x)])
    values[program.outputs[0]].backward()
    wrt = {p: p for p in op.parameters} | ({} if case.ids else {X: program.inputs[0]})
    found = K.eval(K.gradients(loss, list(wrt)), {X: x}, training=training)
    for ours, node in zip(found, wrt.values(), strict=True):
        gradient = values[node].grad if node in values else None
        theirs = np.zeros_like(ours) if gradient is None else gradient.numpy()
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
