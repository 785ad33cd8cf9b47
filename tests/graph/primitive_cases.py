"""At least one case for each primitive, with its value from NumPy, SciPy or cuDNN."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support import cudnn_cases, randn

from nnops import backend as K
from nnops.graph import apply, items
from nnops.graph.primitives.loops import Loop


@dataclass
class Case:
    name: str
    build: Callable  # tensors -> a tensor or a list of them
    expected: Callable  # arrays -> the same
    arrays: tuple
    known_axes: int = 0  # so many last axes of each input have known sizes

    def placeholders(self, dtype="float32"):
        return [
            K.placeholder(
                [n if a.ndim - i <= self.known_axes else None for i, n in enumerate(a.shape)],
                dtype if a.dtype.kind == "f" else a.dtype,
            )
            for a in self.arrays
        ]

    def outputs(self, inputs):
        found = self.build(*inputs)
        return found if isinstance(found, list) else [found]

    def check(self, found):
        wanted = self.expected(
            *(a.astype(float) if a.dtype.kind == "f" else a for a in self.arrays)
        )
        for ours, theirs in zip(
            found, wanted if isinstance(wanted, list) else [wanted], strict=True
        ):
            theirs = np.asarray(theirs)
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
            assert ours.dtype.kind == "f" or np.array_equal(ours, theirs)
            np.testing.assert_allclose(
                ours, theirs, rtol=3e-5, atol=3e-5 if self.known_axes else 1e-6
            )


CASES = []


def case(name, expected, *arrays, build=None, known_axes=0, **attrs):
    primitive = name.split()[0]
    build = build or (lambda *inputs: apply(primitive, *inputs, **attrs))
    CASES.append(Case(name, build, expected, tuple(map(np.asarray, arrays)), known_axes))


X, ROW, COLUMN = randn(3, 4), randn(4, seed=1), randn(3, 1, seed=2)
CUBE, IMAGE = randn(2, 3, 4, seed=3), randn(2, 7, 6, 3, seed=4)
POSITIVE = abs(X) + 0.5
WHOLE, DIVISOR = np.array([[7, -7, 0], [-(2**31), 5, -2]], "i4"), np.array([3, 2, -4], "i4")

for name in ("exp", "expm1", "tanh", "sin", "cos", "floor", "negative", "abs", "sign"):
    case(name, getattr(np, name), X)
for name in ("log", "log1p", "sqrt"):
    case(name, getattr(np, name), POSITIVE)
case(
    "expm1 near zero",
    lambda x: np.expm1(x * 1e-9) * 1e9,
    X,
    build=lambda x: K.expm1(x * 1e-9) * 1e9,
)
case(
    "log1p near zero",
    lambda x: np.log1p(x * 1e-9) * 1e9,
    X,
    build=lambda x: K.log1p(x * 1e-9) * 1e9,
)
case("round", np.rint, X * 3)
case("sigmoid", lambda x: 1 / (1 + np.exp(-x)), X)
case("erf", np.vectorize(math.erf), X)
case("relu", lambda x: np.maximum(x, 0), X)
case("relu of integers", lambda x: np.maximum(x, 0), WHOLE)
case("identity", lambda x: x, X)
case("stop_gradient", lambda x: x, X)
for name in ("add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"):
    case(name, getattr(np, name), X, ROW)
    case(f"{name} of a column and a row", getattr(np, name), COLUMN, ROW[None])
for name in ("floor_divide", "mod", "maximum", "minimum"):
    case(f"{name} of integers", getattr(np, name), WHOLE, DIVISOR)
for dtype in ("int32", "int64"):
    limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)[:, None]
    for name in ("floor_divide", "mod"):
        operands = (
            limits + np.array([[1], [0]], dtype),
            np.array([3, -3, 1, -1, *limits[:, 0]], dtype),
        )
        case(f"{name} at the limits of {dtype}", getattr(np, name), *operands)
case("logaddexp", np.logaddexp, X * 40, ROW)
case("logaddexp of equals", np.logaddexp, X, X)
case("power", np.power, POSITIVE, ROW)
case("multiply by itself", np.square, X, build=lambda x: x * x)
for name in ("less", "less_equal", "equal"):
    case(name, getattr(np, name), X.round(), ROW.round())
case("and", np.logical_and, X > 0, ROW > 0)
case("or", np.logical_or, X > 0, ROW > 0)
case("not", np.logical_not, X > 0)
case("where", np.where, COLUMN > 0, X, ROW)
case("cast to integers", lambda x: x.astype("i4"), X * 3, dtype="int32")
case("cast to booleans", lambda x: x != 0, WHOLE, dtype="bool")
case("cast to floats", lambda x: x.astype(float), DIVISOR, dtype="float32")

for name in ("sum", "max", "min"):
    reduce = getattr(np, name)
    case(name, lambda x, f=reduce: f(x, (0, 2)), CUBE, axes=(0, 2), keepdims=False)
    case(f"{name} kept", lambda x, f=reduce: f(x, 1, keepdims=True), CUBE, axes=(1,), keepdims=True)
case("argmax", lambda x: x.argmax(1), CUBE, axis=1)
TIES = np.array([[2, np.nan, -0.0, np.inf, 0, 2, -np.inf, -np.nan, -0.0, -3]], "f4")
for name, keys in (
    ("floats", TIES),
    ("integers", np.array([[4, 6, 2, 5, 2, 4, -128, 6, 2, 1]], "i1")),
):
    rising, falling = [6, 9, 2, 4, 8, 0, 5, 3, 1, 7], [1, 7, 3, 0, 5, 2, 4, 8, 9, 6]
    case(
        f"argsort of {name}", lambda x, y=rising: np.array([y]), keys, descending=False, count=None
    )
    case(
        f"argsort of {name}, falling",
        lambda x, y=falling: np.array([y[:7]]),
        keys,
        descending=True,
        count=7,
    )
case("cumsum", lambda x: x.cumsum(1), CUBE, axis=1)
case("cumsum reversed", lambda x: x[:, ::-1].cumsum(1)[:, ::-1], CUBE, axis=1, reverse=True)
case("softmax", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), CUBE)
case("log_softmax", lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)), CUBE)

case("size", lambda x: x.shape[1], X, axis=1)
case("arange", np.arange, np.int64(5))
case("arange of nothing", np.arange, np.int64(-2))
case("reshape", lambda x, n: x.reshape(n, -1, 2), CUBE, np.int64(3), shape=(None, -1, 2))
case(
    "broadcast_to",
    lambda x, n: np.broadcast_to(x, (2, 3, n)),
    COLUMN,
    np.int64(5),
    shape=(2, 3, None),
)
case("transpose", lambda x: x.transpose(2, 0, 1), CUBE, axes=(2, 0, 1))
case("concatenate", lambda *parts: np.concatenate(parts, 1), X, COLUMN, X + 1, axis=1)
case(
    "concatenate around an unknown size",
    lambda *parts: np.concatenate(parts * 2),
    *(X, ROW[None]),
    build=lambda x, row: K.concatenate(
        [K.reshape(x, X.shape), row, K.reshape(x, X.shape), K.reshape(row, (1, 4))], 0
    ),
)
case(
    "index",
    lambda x: x[-1, None, 1:, ::-2],
    CUBE,
    entries=(-1, None, (1, None, None), (None, None, -2)),
)
for name, parts in {
    "that splits an axis": [np.s_[..., 1:3], np.s_[..., 3:], np.s_[..., 0]],
    "that leaves a gap": [np.s_[..., 2:], np.s_[..., :1]],
    "that overlaps": [np.s_[..., :2], np.s_[..., 1:3]],
    "that interleaves": [np.s_[..., ::2], np.s_[..., 1::2]],
}.items():

    def cut(x, parts=parts):
        return [x * 2, *(x[part] for part in parts)]

    case(f"index {name}", cut, CUBE, build=cut, known_axes=1)
case("take", lambda x, at: x[:, at], CUBE, [[2, 0], [2, 2]], axis=1)
case(
    "scatter_add",
    lambda x, at, updates: x + np.einsum("aijc,ijb->abc", updates, np.eye(3)[at]),
    *(CUBE, [[2, 0], [2, 2]], randn(2, 2, 2, 4)),
    axis=1,
)
case(
    "scatter_add of integers",
    lambda x, at, updates: x + np.bincount(at, updates, 4).astype(int),
    *([5, 0, -1, 2**40], [2, 0, 2], [7, -3, 1]),
    axis=0,
)
case("checked", lambda x, holds: x, WHOLE, WHOLE < 8, message="too large")
case("pad", lambda x: np.pad(x, ((1, 0), (2, 3))), X, widths=((1, 0), (2, 3)))

case("matmul", np.matmul, X, X.T + 1)
case("matmul of a batch", np.matmul, CUBE, X.T)
case("matmul broadcast", np.matmul, randn(2, 1, 3, 4), randn(3, 4, 2, seed=1))


def attended(q, k, v, mask=True, causal=False):
    visible = mask & np.tri(3, 5, 2 if causal else 5, bool)
    weights = np.exp(q @ k.swapaxes(2, 3)) * visible
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


QKV = randn(2, 2, 3, 4), randn(2, 2, 5, 4, seed=1), randn(2, 1, 5, 2, seed=2)
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 1, 1]], bool)[:, None, None]
case("attention", attended, *QKV, causal=False, known_axes=1)
case("attention by heads", attended, *QKV[:2], QKV[1] / 2, SEEN, causal=False, known_axes=3)
case("attention causal", functools.partial(attended, causal=True), *QKV, SEEN, causal=True)


def windows(x, spans, strides, pads, fill=0.0):
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, spans, (1, 2))[:, :: strides[0], :: strides[1]]


def convolve(x, kernel, pads):
    """With strides (2, 1) and dilation (1, 2)."""
    return np.einsum("bhwiyx,yxio->bhwo", windows(x, (3, 3), (2, 1), pads)[..., ::2], kernel)


def convolve_transposed(y, kernel, pads):
    """As the adjoint of `convolve`, whose matrix is found from each single pixel."""
    pixels = np.eye(IMAGE[0].size).reshape(-1, *IMAGE.shape[1:])
    return np.einsum("bhwo,phwo->bp", y, convolve(pixels, kernel, pads)).reshape(IMAGE.shape)


KERNEL = randn(3, 2, 3, 4, seed=5)
for padding, pads in ("valid", [(0, 0), (0, 0)]), ("same", [(1, 1), (1, 1)]):
    attrs = {"strides": (2, 1), "padding": padding, "dilation": (1, 2)}

    def with_known_kernel(primitive, attrs=attrs, **more):
        return lambda x, k: apply(primitive, x, K.reshape(k, KERNEL.shape), **attrs, **more)

    case(
        f"conv {padding}",
        lambda x, k, pads=pads: convolve(x, k, pads),
        *(IMAGE, KERNEL),
        build=with_known_kernel("conv"),
        known_axes=1,
    )
    case(
        f"conv_transpose {padding}",
        lambda y, k, pads=pads: convolve_transposed(y, k, pads),
        *(convolve(IMAGE, KERNEL, pads).astype("f4") / 4, KERNEL),
        build=with_known_kernel("conv_transpose", size=(7, 6)),
        known_axes=1,
    )
    for kind, inputs in ("depthwise", 1), ("in pairs", 2):
        kernel = randn(3, 2, inputs, 8, seed=6)
        # The same as a full kernel that is zero between the groups.
        within = np.arange(4)[:, None] // inputs == np.arange(8) // (2 * inputs)
        case(
            f"grouped_conv {kind} {padding}",
            lambda x, k, pads=pads, within=within: convolve(
                x, np.tile(k, (4 // k.shape[2], 1)) * within, pads
            ),
            *(randn(2, 7, 6, 4, seed=7), kernel),
            build=lambda x, k, shape=kernel.shape, attrs=attrs: apply(
                "grouped_conv", x, K.reshape(k, shape), groups=4 // shape[2], **attrs
            ),
            known_axes=1,
        )
    for mode, reduce in ("max", np.nanmax), ("avg", np.nanmean):
        case(
            f"pool {mode} {padding}",
            lambda x, f=reduce, pads=pads: f(windows(x, (3, 3), (2, 1), pads, np.nan), (4, 5)),
            IMAGE,
            **{"window": (3, 3), "strides": (2, 1), "padding": padding, "mode": mode},
        )

for name in ("lstm-2-bi-ragged", "gru-1-uni-full"):
    (mode, layers, ways, _), given = name.split("-"), cudnn_cases()[name]
    attrs = {"mode": mode, "layers": int(layers), "units": given["h"].shape[2]}
    case(
        f"rnn {name}",
        lambda *_, given=given: [given[key] for key in ("y", "h", "c") if key in given],
        *(given[key] for key in ("x", "params", "h0", "c0", "lengths") if key in given),
        build=lambda *inputs, attrs=attrs | {"bidirectional": ways == "bi"}: items(
            apply("rnn", *inputs, **attrs)
        ),
        known_axes=1,
    )


def padded_in_front(x):
    lengths = RAGGED["lengths"]
    return np.stack([np.roll(row, -length, 0) for row, length in zip(x, lengths, strict=True)])


RAGGED = cudnn_cases()["lstm-2-bi-ragged"]
case(
    "masked_rnn",
    lambda *_: [padded_in_front(RAGGED["y"]), RAGGED["h"], RAGGED["c"]],
    padded_in_front(RAGGED["x"]),
    *(RAGGED[key] for key in ("params", "h0", "c0")),
    padded_in_front(np.arange(RAGGED["x"].shape[1]) < RAGGED["lengths"][:, None]),
    build=lambda *inputs: items(
        apply(
            "masked_rnn",
            *inputs,
            mode="lstm",
            layers=2,
            units=RAGGED["h"].shape[2],
            bidirectional=True,
        )
    ),
    known_axes=1,
)


def looped(reverse, first, xs, tokens, weights, scale):
    """Two carries, one of integers, and captures that are multiplied, broadcast and indexed."""
    loop = Loop(reverse)
    h, count, x = loop.carry(first), loop.carry(K.constant(0, "int64")), loop.step(xs)
    new = K.tanh(h @ weights + x * scale) + apply("take", weights, loop.step(tokens), axis=0)
    finals, stacked = loop.close([new, count + 1], [new * h, count])
    return [*finals, *stacked]


def unrolled(reverse, h, xs, tokens, weights, scale):
    products, counts = np.zeros((len(xs), *h.shape)), np.zeros(len(xs), int)
    for count, t in enumerate(range(len(xs))[:: -1 if reverse else 1]):
        h, old = np.tanh(h @ weights + xs[t] * scale) + weights[tokens[t]], h
        products[t], counts[t] = h * old, count
    return [h, len(xs), products, counts]


for name, reverse, steps in (
    ("forwards", False, 2),
    ("backwards", True, 2),
    ("of nothing", False, 0),
):
    case(
        f"scan {name}",
        functools.partial(unrolled, reverse),
        *(X, CUBE[:steps], np.array([[3, 0, 3], [1, 3, 2]])[:steps], randn(4, 4, seed=6) / 2, ROW),
        build=functools.partial(looped, reverse),
        known_axes=int(reverse),
    )


def running(xs, row, lengths):
    return list(K.scan(lambda h, x: (K.tanh(h + x), h * row), xs[:, 0], xs, lengths=lengths))


def running_in_numpy(xs, row, lengths):
    hs, ys = xs[:, 0].copy(), np.zeros_like(xs)
    for i, length in enumerate(lengths):
        for t in range(length):
            hs[i], ys[i, t] = np.tanh(hs[i] + xs[i, t]), hs[i] * row
    return [hs, ys]


case("loop", running_in_numpy, CUBE, ROW, [3, 1], build=running)
case(
    "while_loop",
    lambda x, row, n: np.sin(np.sin(x * row) * row),
    *(X, ROW, 2),
    build=lambda x, row, n: K.while_loop(
        lambda c: c[0] < n, lambda c: (c[0] + 1, K.sin(c[1] * row)), (0, x), max_steps=5
    )[1],
)
for name, is_taken in ("taken", True), ("skipped", False):
    case(
        f"branch {name}",
        lambda x, row, p: np.sin(x * row) if p else np.exp(x[:2]),
        *(X, ROW, is_taken),
        build=lambda x, row, p: K.cond(p, lambda: K.sin(x * row), lambda: K.exp(x[:2])),
    )
case("debug_print", lambda x: x, X, text="x")
case("carry kept", lambda kept, fresh: kept, X, X + 1, axis=0)
case("carry fresh", lambda kept, fresh: fresh, X[:0], X + 1, axis=0)


def moments(draw):
    """The mean and the variance of many draws, to one decimal."""
    return lambda x: (lambda d: K.round(K.stack([K.mean(d), K.var(d)]), 1))(
        draw((K.shape(x)[0], 20000))
    )


case("random uniform", lambda x: [np.array([0.5, 0.1])], X, build=moments(K.random_uniform))
case("random normal", lambda x: [np.array([0.0, 1.0])], X, build=moments(K.random_normal))
case("by_mode", lambda a, b: b, X, X + 1)
case("update", lambda x: x, X, build=lambda x: K.with_updates(x, {(n := K.variable(0)): n + 1}))

# These have no value that every engine and ONNX could give.
NOT_PORTABLE = {"gradients", "opaque"}
