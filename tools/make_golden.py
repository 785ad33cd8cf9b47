"""Write the golden files that pin the format, in tests/data/golden, with their digests.

python tools/make_golden.py    # adds those that are missing

A golden file stands for the files that users already have, so it is never rewritten. For a new op
or format, add a case and run this.
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training
from nnops.archive import container
from nnops.graph import apply, items
from nnops.graph.traversal import leaves

TESTS = Path(__file__).resolve().parent.parent / "tests"
GOLDEN = TESTS / "data" / "golden"
DIGESTS = GOLDEN / "digests.json"

ROWS = np.arange(24, dtype=np.float32).reshape(8, 3) / 8 - 1.25
PLAIN_DATA = {
    "numbers": [0, -(2**63), 2**70, 0.1, -0.0, 1e-320, float("inf"), np.float32(0.1), np.uint64(7)],
    "text": ["", "é\n\U0001f642", b"\0\xff"],
    (1, None): ({3}, frozenset("a"), {"$dict": True}, np.dtype("int16")),
    "arrays": [np.arange(3).astype(dtype) for dtype in container.DTYPES.values()],
    "odd arrays": [np.array([["é", "bc"]]), np.array(2.5), np.zeros((0, 2), np.float32)],
}


def sha256(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def output_digests(saved: Any) -> dict[str, str]:
    """Of a loaded file's op on its input: outside training, in it, and its variables afterwards."""
    if not isinstance(saved, dict) or "input" not in saved:
        return {}
    call = partial(saved["op"], saved["input"], **saved.get("keywords", {}))
    return {
        "deploying": sha256(leaves(call(training=False))),
        "training": sha256(leaves(call(training=True))),
        "variables": sha256(K.get_value(saved["op"].variables)),
    }


def _with_input(op: N.NNOps, x: Any, keywords: Any = None, **others: Any) -> bytes:
    op(x, **(keywords or {}))  # which leaves a stateful op with a state to save
    saved = {"op": op, "input": x, "keywords": keywords or {}, **others}
    return N.serialize(saved, witness=None if keywords else x)


class Tally(K.role.State):
    """A user's role."""


class Primitives(N.NNOps):
    """A user's op whose traces hold every primitive that needs no framework."""

    def _initialize(self) -> None:
        self.config.create_params(K.initializers.normal(std=0.5), (2, 2, 1, 1), "kernel")
        self.config.create_params(0.0, (), "calls", roles=Tally)
        self.weights = K.init_rnn(3, 2, num_gates="gru")

    def _apply(self, X: Any) -> Any:
        positive, image = abs(X) + 0.5, K.reshape(X, (1, -1, 3, 1))
        unary = (K.exp, K.expm1, K.tanh, K.sigmoid, K.erf, K.sin, K.cos, K.floor, K.round, K.sign)
        unary += (K.relu, K.identity, K.stop_gradient, K.softmax, K.log_softmax)
        flat = K.params_to_cudnn(*self.weights)
        return [
            *(function(X) for function in unary),
            *(function(positive) for function in (K.log, K.log1p, K.sqrt)),
            *(-X, X - positive, X / positive, X // positive, X % positive, positive**X),
            K.where((X < 0) & ~(X <= -1) | K.equal(X, 0), K.maximum(X, 0.1), K.minimum(X, 0.2)),
            *(function(X, axis=1) for function in (K.sum, K.max, K.min, K.argmax, K.cumsum)),
            K.take(X, K.arange(K.shape(X)[0]), axis=0),
            K.broadcast_to(X[:, None, 1:], (K.shape(X)[0], 2, 2)),
            K.pad(K.dot(X, K.transpose(X)), ((0, 1), (1, 0))),
            K.cast(X * 8, "int32"),
            K.pool(K.conv_transpose(K.conv(image, self.kernel), self.kernel)),
            K.cudnn_rnn(X[None], 2, "gru", parameters=flat)[0],
            K.with_updates(K.dropout(X), [(self.calls, self.calls + 1)]),
        ]


class SequencePrimitives(N.NNOps):
    """Those that came with loops, sorting and attention."""

    def _initialize(self) -> None:
        self.config.create_params(K.initializers.normal(std=0.5), (2, 1, 2), "kernel")
        self.weights = K.init_rnn(2, 2, num_gates="gru")

    def _apply(self, X: Any) -> Any:
        real, lengths = X[..., 0] > -1, K.full(K.shape(X)[:1], 2, "int64")
        flat, labels = K.params_to_cudnn(*self.weights), K.ones((K.shape(X)[0], 1), "int64")
        state = K.zeros((1, K.shape(X)[0], 2))
        attrs = {"mode": "gru", "units": 2, "layers": 1, "bidirectional": False}
        return [
            *K.top_k(X, 1),
            K.scatter_add(X, [0, 0], X[:, 1:], axis=1),
            K.conv(X, self.kernel, groups=2),
            K.attention(X, X, X, causal=True),
            K.logaddexp(X, 0.5),
            K.losses.ctc(labels, X, None, lengths),
            *items(apply("masked_rnn", X, flat, state, real, **attrs)),
            *K.scan(lambda total, x: (total + x, total), X[:, 0], X, lengths=lengths),
            K.cond(K.sum(X) > 1e3, lambda: K.debug_print(X, "large"), lambda: X),
        ]


def _graph() -> bytes:
    """A `Model` keeps the choice of mode in its graph."""
    a, b = K.placeholder((None, 3)), K.placeholder((None, 3))
    return _with_input(N.Model([a, b], (K.dropout(a) + b, N.Dense(2)(b))), [ROWS, -ROWS])


def _named_keys() -> bytes:
    x = K.placeholder((None, 3))
    return _with_input(N.Model(x, N.Dense(2, name="head")(x), keys_by_name=True), ROWS)


def _optimizers() -> bytes:
    op, module = N.Dense(2, W_regularizer=K.regularizers.l2()), K.optimizers
    loss = K.sum(K.square(op(K.constant(ROWS))))
    optimizers = [module.SGD(momentum=0.9, nesterov=True), module.RMSProp(clipvalue=1.0)]
    optimizers += [module.Adam(clipnorm=1.0), module.AdamW(), module.Adagrad(), module.Adadelta()]
    for optimizer in optimizers:
        K.function([], loss, optimizer.minimize(loss))()
    return _with_input(op, ROWS, optimizers=optimizers)


def _optimizer_options() -> bytes:
    op, module = N.Dense(2), K.optimizers
    loss = K.sum(K.square(op(K.constant(ROWS))))
    rate, scales = K.schedules.warmup_cosine(0.1, 1, 5), {K.role.Bias: 2.0}
    inner = module.AdamW(rate, accumulate=2, lr_scales=scales, decay_roles=K.role.Weight)
    step = K.function([], loss, (optimizer := module.EMA(inner)).minimize(loss))
    for _ in range(5):
        step()
    return _with_input(op, ROWS, optimizers=[optimizer])


def training_loop(path: Path, epochs: int) -> tuple[training.MainLoop, N.NNOps]:
    """The run that the golden checkpoint is from, after two epochs."""
    nnops.configure(seed=1)
    # A bias before the normalisation would have a gradient of pure rounding error.
    op = N.Sequence([N.Dense(4, b_init=None), N.BatchNorm(), N.Dense(1)])
    x = K.placeholder((None, 3))
    loss, optimizer = K.mean(K.square(op(x) - K.sum(x, 1, keepdims=True))), K.optimizers.Adam(0.01)
    loop = training.MainLoop(batch_size=4, seed=1, shuffle_level=2, verbose=0)
    loop.set_train_task(K.function(x, loss, optimizer.minimize(loss), training=True), ROWS, epochs)
    loop.set_checkpoint(path, {"op": op, "input": ROWS}, increasing=False)
    return loop, op


def _checkpoint() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        training_loop(path := Path(folder, "checkpoint"), epochs=2)[0].run()
        return path.read_bytes()


def _without_values() -> bytes:
    built = N.Dense(2, K.initializers.constant(0.5), 1.0)
    built(ROWS)
    saved = {"built": built, "unbuilt": N.Dense(3, np.eye(3, dtype=np.float32))}
    return N.serialize(saved, save_variables=False, variables=[K.variable(0.25, name="threshold")])


def _makers() -> Iterator[tuple[str, Callable[[], bytes]]]:
    sys.path.insert(0, str(TESTS / "ops"))
    from cases import CASES
    from fuzz_manifest import Looping

    def of_case(case: Any) -> bytes:
        return _with_input(case.build(), x := case.input(), case.keywords(x))

    yield from ((case.name, partial(of_case, case)) for case in CASES)
    yield "primitives", lambda: _with_input(Primitives(), ROWS)
    yield "sequence_primitives", lambda: _with_input(SequencePrimitives(), ROWS.reshape(4, 3, 2))
    yield "loops", lambda: _with_input(Looping(), ROWS.reshape(4, 3, 2))
    yield "model_by_mode", _graph
    yield "model_keys_by_name", _named_keys
    yield "optimizers", _optimizers
    yield "optimizer_options", _optimizer_options
    yield "checkpoint", _checkpoint
    yield "plain_data", lambda: N.serialize(PLAIN_DATA)
    yield "without_values", _without_values


def main() -> None:
    GOLDEN.mkdir(exist_ok=True)
    digests = json.loads(DIGESTS.read_text()) if DIGESTS.exists() else {}
    for name, make in _makers():
        if name not in digests:
            nnops.configure(seed=1)
            (GOLDEN / f"{name}.nnops").write_bytes(data := make())
            outputs = output_digests(N.deserialize(data))
            digests[name] = {"file": hashlib.sha256(data).hexdigest(), "outputs": outputs}
            DIGESTS.write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")
            print(f"wrote {name}.nnops")


if __name__ == "__main__":
    main()
