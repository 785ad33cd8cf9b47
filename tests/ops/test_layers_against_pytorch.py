"""Grouped convolution, the norms, PReLU and pooling, judged by PyTorch's values and gradients."""

import numpy as np
import pytest
from support import randn, require_engine

from nnops import backend as K
from nnops import nnet as N
from nnops.errors import ArgumentError, ShapeError, UnsupportedError

torch = pytest.importorskip("torch")
F = torch.nn.functional

STEPS, IMAGES = randn(3, 9, 6), randn(2, 7, 5, 6)


def causal_average(x):
    return torch.stack([x[..., max(t - 2, 0) : t + 1].mean(-1) for t in range(0, 9, 2)], -1)


# PyTorch's side gets its channels first, and then our parameters.
LAYERS = {
    "depthwise": (
        lambda: N.Conv(12, 3, 2, [(2, 1)], groups=6),
        STEPS,
        lambda x, W, b: F.conv1d(F.pad(x, (2, 1)), W.permute(2, 1, 0), b, 2, groups=6),
    ),
    "grouped": (
        lambda: N.Conv(4, (3, 2), pad=(1, 2), dilation=(1, 2), groups=2),
        IMAGES,
        lambda x, W, b: F.conv2d(x, W.permute(3, 2, 0, 1), b, 1, (1, 2), (1, 2), 2),
    ),
    "group norm": (lambda: N.GroupNorm(2), IMAGES, lambda x, *p: F.group_norm(x, 2, *p, 1e-3)),
    "instance norm": (lambda: N.GroupNorm(-1), STEPS, lambda x, *p: F.group_norm(x, 6, *p, 1e-3)),
    "rms norm": (N.RMSNorm, STEPS, lambda x, gamma: F.rms_norm(x.mT, [6], gamma, 1e-6).mT),
    "prelu": (N.PReLU, IMAGES, F.prelu),
    "causal max": (
        lambda: N.Pool(3, 2, "causal"),
        STEPS - 3,
        lambda x: F.max_pool1d(F.pad(x, (2, 0), value=-np.inf), 3, 2),
    ),
    "causal average": (lambda: N.Pool(3, 2, "causal", "avg"), STEPS, causal_average),
    "global max": (lambda: N.GlobalPool("max"), IMAGES, lambda x: x.amax((2, 3))),
    "global sum": (lambda: N.GlobalPool("sum"), IMAGES, lambda x: x.sum((2, 3))),
    "global stats": (
        lambda: N.GlobalPool("stats"),
        STEPS,
        lambda x: torch.cat([x.mean(2), x.std(2, correction=0)], 1),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name):
    require_engine("exact")
    make, value, reference = LAYERS[name]
    op, x = make(), K.variable(value)
    y = op(x)
    for seed, parameter in enumerate(op.parameters):
        K.set_value(parameter, randn(*parameter.shape, seed=seed))
    variables, weights = [x, *op.parameters], randn(*y.shape, seed=5)
    found = K.eval([y, *K.gradients(y * weights, variables)])

    given = [torch.tensor(array, requires_grad=True) for array in K.get_value(variables)]
    theirs = reference(given[0].movedim(-1, 1), *given[1:]).movedim(1, -1)
    expected = [theirs.detach(), *torch.autograd.grad(theirs, given, torch.tensor(weights))]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b.numpy(), rtol=1e-4, atol=1e-5, strict=True)


def called(op, *inputs):
    for x in inputs:
        op(x)
    return op


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: N.Conv(4, 3, groups=3), ArgumentError, "groups=3 must divide num_filters"),
        (lambda: N.Conv(4, 3, groups=4)(STEPS), ShapeError, "Conv expects channels that groups=4"),
        (lambda: N.Conv(4, 3, pad=(1, 2))(STEPS), ShapeError, r"\[\(before, after\)\]"),
        (lambda: N.TransposeConv(4, 3, pad=1), ArgumentError, "pad must be one of"),
        (lambda: called(N.Conv(4, 3, pad=1), STEPS).T, UnsupportedError, "no transpose"),
        (lambda: N.GroupNorm(4)(STEPS), ShapeError, "GroupNorm expects .* groups=4 divides"),
        (lambda: N.Pool(pad="causal")(IMAGES), ShapeError, "Pool expects .* causal"),
        (lambda: N.GlobalPool("last")(IMAGES), ShapeError, r"GlobalPool expects \[batch, steps"),
        (lambda: called(N.PReLU(), STEPS, STEPS[..., :1]), ShapeError, "PReLU has slopes"),
    ],
)
def test_what_does_not_fit_is_refused(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
