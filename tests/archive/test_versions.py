"""Ops can gain arguments and change, while old files load and new ones say what they need."""

import dataclasses
import inspect
import json
import pickle

import numpy as np
import pytest
from fuzz_manifest import split
from make_golden import DIGESTS, GOLDEN, ROWS, Primitives, output_digests
from support import DATA, assert_same_bits, require_engine

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops.archive.writer import OPTIMIZERS
from nnops.graph import PRIMITIVES
from nnops.module import built_in
from nnops.module.registry import BUILT_IN, BuiltIn


def built(op):
    op(ROWS)
    return op


@pytest.fixture
def later(monkeypatch):
    """A later release's ops go in the registry until `monkeypatch` is undone."""
    require_engine("exact")
    monkeypatch.setitem(BUILT_IN, "Dense", BUILT_IN["Dense"])


@pytest.fixture
def dense_with_gain(later, monkeypatch):
    """`N.Dense` itself gains an argument."""
    init, apply = N.Dense.__init__, N.Dense._apply

    def __init__(self, *args, gain=1.0, **kwargs):
        init(self, *args, **kwargs)
        self.gain = gain

    signature = inspect.signature(init)
    added = inspect.Parameter("gain", inspect.Parameter.KEYWORD_ONLY, default=1.0)
    __init__.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr("nnops.graph.arguments._signature", lambda c: inspect.signature(c.__init__))
    monkeypatch.setattr(N.Dense, "__init__", __init__)
    monkeypatch.setattr(N.Dense, "_apply", lambda self, X: apply(self, X) * self.gain)
    built_in(added={"gain": 1.0})(N.Dense)


def test_an_added_argument_is_left_out_while_it_has_its_default(request):
    class Subclass(N.Dense):
        pass

    def saved():
        op = built(N.Dense(2, 0.5))
        return N.serialize(op), op.get_config(), split(N.serialize(built(Subclass(2, 0.5))))[0]

    before = saved()
    request.getfixturevalue("dense_with_gain")
    after = saved()
    assert after[:2] == before[:2]
    assert after[2]["objects"][-1]["config"] == before[2]["objects"][-1]["config"]


def test_old_files_and_pickles_get_the_default(request):
    y = (op := N.Dense(2))(ROWS)
    data = pickle.dumps(op)
    request.getfixturevalue("dense_with_gain")
    recorded = json.loads(DIGESTS.read_text())["dense"]["outputs"]
    assert output_digests(N.deserialize(GOLDEN / "dense.nnops")) == recorded
    assert_same_bits((twin := pickle.loads(data))(ROWS), y)
    twin.gain = 2.0
    assert_same_bits(N.deserialize(N.serialize(twin))(ROWS), y * 2)


def test_an_argument_that_is_used_is_kept_and_an_older_reader_names_it(
    dense_with_gain, monkeypatch
):
    y = (op := N.Dense(2, 0.5, gain=3.0))(ROWS)
    data = N.serialize(N.Sequence([op]))
    assert_same_bits(N.deserialize(data)(ROWS), y)
    assert_same_bits(N.from_config(op.get_config())(ROWS), y)
    monkeypatch.undo()
    with pytest.raises(nnops.ArchiveError, match="needs the feature 'Dense.gain'.*upgrade nnops"):
        N.deserialize(data)


def test_older_versions_are_upgraded_in_turn_and_a_newer_one_is_refused(later, monkeypatch):
    y = (old := N.Dense(2, np.arange(6).reshape(3, 2), 1.0))(ROWS)
    data, config = N.serialize(old), N.Dense(2, 0.5).get_config()

    def rename_units(arguments, params):
        kept = {"units": arguments["num_units"], "name": arguments["name"]}
        arguments.clear()
        arguments.update(kept)

    def rename_kernel(arguments, params):
        arguments["width"] = arguments.pop("units")
        if params:
            params["kernel"] = params.pop("W")

    @built_in(upgrades=[rename_units, rename_kernel])
    class Dense(N.NNOps):
        def __init__(self, width, name=None):
            super().__init__(name)
            self.width = width

        def _initialize(self):
            self.config.create_params(0.0, (self.input_shape[-1], self.width), "kernel")
            self.config.create_params(0.0, self.width, "b")

        def _apply(self, X):
            return K.dot(X, self.kernel) + self.b

    new = N.deserialize(data)
    assert type(new) is Dense and N.from_config(config).width == 2
    data, config = N.serialize(new), new.get_config()
    assert_same_bits(N.deserialize(data)(ROWS), y)
    assert N.from_config(config).width == 2
    monkeypatch.undo()
    with pytest.raises(nnops.ArchiveError, match="version 3 of the op 'Dense'; upgrade nnops"):
        N.deserialize(data)
    with pytest.raises(nnops.ArgumentError, match="version 3 of the op 'Dense'; upgrade nnops"):
        N.from_config(config)


def test_an_optimizer_can_gain_an_argument(monkeypatch):
    class SGD(K.optimizers.SGD):
        def __init__(self, lr, momentum, nesterov, clipnorm, clipvalue, every=1):
            super().__init__(lr, momentum, nesterov, clipnorm, clipvalue)
            self.every = every

    arguments = {"lr": 0.1, "momentum": 0.5, "nesterov": False, "clipnorm": 1, "clipvalue": 1}
    before = N.serialize(K.optimizers.SGD(**arguments))
    with monkeypatch.context() as patch:
        patch.setitem(OPTIMIZERS, "SGD", BuiltIn(SGD, added={"every": 1}))
        assert N.serialize(N.deserialize(before)) == before
        data = N.serialize(SGD(**arguments, every=4))
        assert N.deserialize(data).every == 4
    with pytest.raises(nnops.ArchiveError, match="needs the feature 'SGD.every'"):
        N.deserialize(data)


def test_a_primitives_later_attribute_is_stored_and_required_only_when_it_is_used(monkeypatch):
    def saved(**options):
        data = N.serialize(built(N.Lambda(lambda x: K.cumsum(x, 1, **options))))
        manifest = split(data)[0]
        (variant,) = manifest["objects"][0]["config"]["func"]["$traced"]["variants"]
        return data, manifest["requires"], variant["deploying"]["steps"][0]["attrs"]

    assert saved()[1:] == (["traces"], {"axis": 1})
    data, *stored = saved(reverse=True)
    assert stored == [["cumsum.reverse", "traces"], {"axis": 1, "reverse": True}]
    assert_same_bits(N.deserialize(data)(ROWS), ROWS[:, ::-1].cumsum(1)[:, ::-1])
    monkeypatch.setitem(
        PRIMITIVES, "cumsum", dataclasses.replace(PRIMITIVES["cumsum"], defaults={})
    )
    with pytest.raises(nnops.ArchiveError, match="needs the feature 'cumsum.reverse'"):
        N.deserialize(data)


def test_a_class_still_matches_a_trace_from_before_an_attribute_was_added():
    saved = N.deserialize(GOLDEN / "primitives.nnops", classes=[Primitives])
    assert type(saved["op"]) is Primitives


def test_an_older_version_of_a_primitive_is_upgraded(monkeypatch):
    op = built(N.Lambda(lambda x: K.cumsum(x, 1)))
    data, config = N.serialize(op), op.get_config()
    turned = [lambda attrs: {"axis": 1 - attrs["axis"]}]  # as if axes had counted the other way
    record = dataclasses.replace(PRIMITIVES["cumsum"], upgrades=turned)
    with monkeypatch.context() as patch:
        patch.setitem(PRIMITIVES, "cumsum", record)
        for _ in range(2):  # The second time, they are already of the new version.
            for op in (N.from_config(config), N.deserialize(data)):
                assert_same_bits(op(ROWS), ROWS.cumsum(0))
            data, config = N.serialize(op), op.get_config()
    for load, newer in (N.deserialize, data), (N.from_config, config):
        with pytest.raises(nnops.ArchiveError, match="version 2 of the primitive 'cumsum'"):
            load(newer)


def test_every_argument_since_release_1_is_declared_as_added():
    released = json.loads((DATA / "release1" / "surface.json").read_text())
    for module, table in ("nnet", BUILT_IN), ("backend.optimizers", OPTIMIZERS):
        for name, entry in table.items():
            if old := released.get(f"nnops.{module}.{name}"):
                new = set(inspect.signature(entry.cls.__init__).parameters)
                assert new - {p.strip("*").partition("=")[0] for p in old} <= set(entry.added)


def test_an_op_has_every_upgrade_of_the_op_that_it_extends():
    """Or a new version of `CudnnRNN` would read an old `LSTM`'s values with their new meaning."""
    entries = BUILT_IN.values()
    pairs = [(op, base) for op in entries for base in entries if base.cls in op.cls.__mro__[1:]]
    assert pairs
    for op, base in pairs:
        assert set(op.upgrades) >= set(base.upgrades), op.cls
