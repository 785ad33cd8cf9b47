"""Record what a release promises, for tests/promises to hold later ones to.

PYTHONPATH=RELEASE python tools/record_release.py RELEASE tests/data/release1

RELEASE is a built checkout of that release, below a folder named site-packages, so that dill takes
it for an installed package. Its public signatures go into surface.json, and the modules that define
them into homes.json. What it saves, the digests of what that computes, and its manual's examples go
into saved.tar.xz. A record stands for what users already have, so it is never rewritten.
"""

import io
import json
import pickle
import re
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from make_golden import ROWS, Primitives, Tally, output_digests, sha256, training_loop

import nnops
from nnops import backend as K
from nnops import nnet as N

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
STEPS = ROWS.reshape(2, 4, 3)


class Scaled(N.LSTM):
    """A subclass of a built-in op, which pickles name by its module."""

    def _apply(self, X: Any, scale: float = 1.0, **states: Any) -> Any:
        return super()._apply(X, **states) * scale


def load(name: str, data: bytes) -> Any:
    if name.endswith(".nnops"):
        return N.deserialize(data, allow_pickle=True)
    return pickle.loads(data)  # which also reads what dill wrote


def behaviour(saved: dict[str, Any]) -> dict[str, str]:
    """Digests of what a loaded dict computes and holds."""
    if "op" in saved and not saved["op"].is_built:
        saved["op"](saved["input"], **saved.get("keywords", {}))
        for variable in saved["op"].variables:  # so that no random draw of NumPy's counts
            value = K.get_value(variable)
            ramp = np.arange(value.size).reshape(value.shape) % 5
            K.set_value(variable, ramp / 8 if value.dtype.kind == "f" else ramp > 0)
    found = output_digests(saved) if "op" in saved else {}
    if "op" in saved:
        found["structure"] = saved["op"].summary()
        found["losses"] = sha256([K.eval(x) for x in saved["op"].losses])
    if "tensors" in saved:
        found["tensors"] = sha256(K.function(saved["x"], saved["tensors"])(ROWS))
        found["function"] = sha256(saved["function"](ROWS))
    for key, variables in saved.get("variables", {}).items():
        variables = getattr(variables, "variables", variables)
        labels = [(v.name, v.trainable, [role.__name__ for role in v.roles]) for v in variables]
        found[key] = f"{labels} {sha256(K.get_value(variables))}"
    return found | {"data": repr(saved.get("data"))}


def _called(op: N.NNOps, x: Any, **keywords: Any) -> dict[str, Any]:
    op(x, **keywords)
    return {"op": op, "input": x, "keywords": keywords}


def _reloaded(saved: Any) -> Any:
    return N.deserialize(N.serialize(saved))


def _ops(release: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    sys.path.insert(0, str(release / "tests" / "ops"))
    from cases import CASES

    for case in CASES:
        x = case.input()
        yield case.name, _called(case.build(), x, **case.keywords(x))
        if not (op := case.make()).is_built:
            yield f"unbuilt_{case.name}", {"op": op, "input": x, "keywords": case.keywords(x)}
        if case.name in ("subclass", "lambda", "model", "dense_custom_activation", "autoencoder"):
            yield f"loaded_{case.name}", _reloaded(_called(case.build(), x))
    yield "primitives", _called(Primitives(), ROWS)
    yield "loaded_primitives", _reloaded(_called(Primitives(), ROWS))
    yield "built_in_subclass", _called(Scaled(2), STEPS, scale=2.0, lengths=np.array([4, 1]))
    yield "loaded_keywords", _reloaded(_called(Scaled(2), STEPS, scale=2.0))

    a, b = K.placeholder((None, 3)), K.placeholder((None, 3))
    graph = N.Model([a, b], (K.dropout(a) + K.sum(b[:, ::2]), N.Dense(2)(K.reshape(b, (-1, 3)))))
    yield "graph", _called(graph, [ROWS, -ROWS])
    frozen = N.Dense(2, W_regularizer="l2", b_regularizer=lambda b: K.sum(b + 1), name="frozen")
    saved = _called(N.add_trainable_weights(frozen, K.variable(2.0, name="extra")), ROWS)
    frozen.trainable = False
    yield "frozen", saved


def _users_code() -> Iterator[tuple[str, dict[str, Any]]]:
    """What only dill can store: it writes these classes and functions out as bytecode."""

    class Local(N.Dense):
        def __init__(self, units: int, then: Any) -> None:
            super().__init__(units, lambda shape: np.ones(shape), activation=K.tanh)
            self.then = then

        def _apply(self, X: Any, training: bool) -> Any:
            return self.then(super()._apply(X)) + training

    class Bare(N.NNOps):
        def _apply(self, X: Any) -> Any:
            return K.concatenate([K.sigmoid(X), K.mean(X, axis=1, keepdims=True)], axis=1)

    yield "local_base_class", _called(Bare(), ROWS)
    yield "omitted_argument", _reloaded(_called(Local(2, lambda x: -x), ROWS))
    yield "local_class", _called(Local(2, lambda x: K.relu(x) * 2), ROWS)
    yield "unbuilt_local_class", {"op": Local(2, lambda x: -x), "input": ROWS}


def _graph_values() -> Iterator[tuple[str, dict[str, Any]]]:
    op, module, x = N.Dense(2), K.optimizers, K.placeholder((None, 3), name="x")
    loss = K.sum(K.square(op(K.constant(ROWS))))
    optimizers = [module.SGD(momentum=0.9, nesterov=True), module.RMSProp(clipvalue=1.0)]
    optimizers += [module.Adam(clipnorm=1.0), module.AdamW(), module.Adagrad(), module.Adadelta()]
    for optimizer in optimizers:
        K.function([], loss, optimizer.minimize(loss))()
    held = {type(optimizer).__name__: optimizer for optimizer in optimizers}
    yield "optimizers", _called(op, ROWS) | {"variables": held}

    tally = K.variable([1, 2], "int32", "tally", roles=Tally)
    variables = [tally, _reloaded(tally), K.variable(ROWS, name="rows", roles=K.role.Weight)]
    twins = [type("Twin", (K.role.State,), {}) for _ in range(2)]  # so a file gets a stand-in
    variables.append(_reloaded(K.variable(1.0, roles=twins[0])))
    data = [*K.initializers.NAMED.values(), K.initializers.normal(std=0.5, seed=3)]
    yield "values", {"variables": {"plain": variables}, "data": [*data, K.regularizers.l1_l2()]}
    roles = [role for role in map(vars(K.role).get, K.role.__all__) if isinstance(role, type)]
    yield "roles", {"data": [*roles, x.shape, nnops.ShapeError("a message")]}

    y = op(x)
    tensors = [y, y[::2, None] + K.shape(x)[0], K.reshape(x, (-1,)), x > 0, x == 0]
    tensors += [K.cudnn_rnn(x[None], 2, "gru")[0], K.in_training(x, -x), K.zeros_like(x)]
    yield "tensors", {"x": x, "tensors": tensors, "function": K.function(x, tensors[:2])}


def _dumps(release: Path) -> Iterator[tuple[str, bytes]]:
    import dill

    writers = {"nnops": N.serialize, "pickle": pickle.dumps, "dill": dill.dumps}
    for name, saved in (*_ops(release), *_graph_values()):
        for suffix, write in writers.items():
            try:
                yield f"{name}.{suffix}", write(saved)
            except (nnops.NNOpsError, pickle.PicklingError, AttributeError) as error:
                print(f"the release cannot write {name}.{suffix}: {error}"[:120])
    for name, saved in _users_code():
        yield f"{name}.dill", dill.dumps(saved, recurse=True)
        saved["data"] = Fraction(4, 5)
        yield f"{name}.dill.nnops", N.serialize(saved, allow_pickle=True)
    with tempfile.TemporaryDirectory() as folder:
        training_loop(path := Path(folder, "checkpoint"), epochs=2)[0].run()
        yield "checkpoint.nnops", path.read_bytes()


def main(release: Path, folder: Path) -> None:
    from public_surface import homes, surface

    if not Path(nnops.__file__).is_relative_to(release):
        sys.exit(f"this is the nnops of {nnops.__file__}; put {release} on PYTHONPATH")
    folder.mkdir(parents=True)
    lines = [f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in surface().items()]
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "homes.json").write_text(json.dumps(homes(), indent=0) + "\n")

    nnops.configure(seed=1)
    dumps = dict(_dumps(release))
    nnops.configure(engine="exact")
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    record = {
        "python": sys.version_info[:2],
        "behaviour": {name: behaviour(load(name, data)) for name, data in dumps.items()},
        "examples": {str(p.relative_to(release)): EXAMPLE.findall(p.read_text()) for p in pages},
    }
    with tarfile.open(folder / "saved.tar.xz", "w:xz") as archive:
        for name, data in {"record.json": json.dumps(record).encode(), **dumps}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    import record_release  # so that pickles name this module, and not `__main__`

    record_release.main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
