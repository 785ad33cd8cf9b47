"""Graphs that reach every rule in docs/arithmetic.md. Run as a script, it prints their digests."""

import hashlib
import json
import math

import numpy as np

from nnops import backend as K
from nnops.graph import apply, geometry, items

SPECIAL = np.array(
    [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2.5, 88.5, 100, 3e9, 3e38, np.inf, np.nan], "f4"
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "relu")
DENORMAL = np.float32(1e-39)
BINARY = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "floor_divide",
    "mod",
    "maximum",
    "minimum",
)


def words(count, name):
    """The same on every machine and NumPy version."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * count), "<u4")


def noise(*shape, scale=1.0):
    steps = (words(math.prod(shape), str(shape)) >> 8).astype("f4") - 2**23
    return K.variable((steps * (scale / 2**23)).reshape(shape))


def elementwise():
    anything = K.variable(np.concatenate([SPECIAL, words(20_000, "bits").view("<f4")]))
    x = K.concatenate([anything, noise(20_000, scale=4), noise(9_999, scale=110)])
    for name in (*FUNCTIONS, "sqrt", "floor", "round", "sign", "abs", "negative"):
        yield name, [apply(name, x)]
    special = K.variable(SPECIAL)
    for name in BINARY:
        yield name, [apply(name, x, x[::-1]), apply(name, special[:, None], special)]
    yield "cast", [K.cast(x, dtype) for dtype in ("bool", "uint8", "int32", "int64")]


def reductions():
    x, special = noise(7, 301, 67, scale=9), K.variable(SPECIAL)
    pairs = K.stack([special[:, None] + -0.0 * K.ones((26,)), special * K.ones((26, 1))], axis=2)
    every = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]
    yield "sum", [K.sum(tensor, axes) for tensor in (x, x * DENORMAL, pairs) for axes in every]
    yield "cumsum", [K.cumsum(tensor, axis) for tensor in (x, pairs) for axis in (1, 2)]
    yield "extremes", [f(tensor, 2) for f in (K.max, K.min, K.argmax) for tensor in (x, pairs)]
    for name in ("softmax", "log_softmax"):
        yield name, [apply(name, tensor) for tensor in (x, x * 20, pairs)]


def products():
    a, b = noise(37, 1101), noise(1101, 83)
    yield "matmul", [a @ b, (a * DENORMAL)[:2] @ b, noise(3, 1, 5, 7) @ noise(2, 7, 19)]
    yield "dense", [K.relu(noise(9, 33) @ noise(33, 21) + noise(21))]
    image, kernel = noise(3, 11, 9, 45), noise(3, 2, 45, 19)
    for padding, strides, dilation in [("same", (2, 1), (1, 2)), ("valid", (1, 3), (1, 1))]:
        attrs = {"padding": padding, "strides": strides}
        features = apply("conv", image, kernel, dilation=dilation, **attrs)
        back = apply("conv_transpose", features, kernel, dilation=dilation, size=(11, 9), **attrs)
        pools = [apply("pool", image, window=(3, 2), mode=m, **attrs) for m in ("max", "avg")]
        yield f"conv {padding}", [features]
        yield f"conv_transpose {padding}", [back]
        yield f"pool {padding}", pools


def recurrences():
    for mode, gates in geometry.GATES.items():
        outputs = []
        for batch, time, inputs, units, layers in [(19, 9, 5, 37, 2), (2, 3, 259, 261, 1)]:
            params = noise(
                geometry.rnn_params_size(len(gates), inputs, units, layers, 2), scale=0.2
            )
            h0 = noise(2 * layers, batch, units)
            states = [h0, h0 * 2] if mode == "lstm" else [h0]
            lengths = K.constant(np.arange(2, batch + 2) % (time + 1))
            attrs = {"mode": mode, "units": units, "layers": layers, "bidirectional": True}
            x = noise(batch, time, inputs, scale=3)
            outputs += items(apply("rnn", x, params, *states, lengths, **attrs))
        yield mode, outputs


def draws():
    yield "random", [draw((5, 999), seed=7) for draw in (K.random_uniform, K.random_normal)]


def digests():
    found = {}
    for family in (elementwise, reductions, products, recurrences, draws):
        for name, tensors in family():
            arrays = K.eval(tensors, engine="exact")
            found[name] = hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps(digests(), indent=2))
