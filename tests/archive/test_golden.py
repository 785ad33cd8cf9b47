"""Files of format 1 load, and give the bits that they gave on the day they were written."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from fuzz_manifest import split
from make_golden import DIGESTS, GOLDEN, PLAIN_DATA, ROWS, output_digests, training_loop
from support import ROOT, assert_same_bits, require_engine

from nnops import backend as K
from nnops import cli
from nnops import nnet as N
from nnops.archive.writer import OPTIMIZERS
from nnops.graph import PRIMITIVES
from nnops.graph.arguments import defaults
from nnops.module.registry import BUILT_IN
from nnops.roles import BUILT_IN as ROLES

STORED = {name: record for name, record in PRIMITIVES.items() if not record.is_internal}
RECORDED = json.loads(DIGESTS.read_text())


def load(name, **options):
    return N.deserialize(GOLDEN / f"{name}.nnops", **options)


@pytest.mark.parametrize("name", RECORDED)
def test_outputs_and_witnesses(name):
    require_engine("exact")
    path = GOLDEN / f"{name}.nnops"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == RECORDED[name]["file"]
    assert output_digests(load(name)) == RECORDED[name]["outputs"]
    assert cli.main(["verify", str(path)]) == 0


def test_they_cover_every_op_optimizer_and_primitive():
    manifests = [split(path.read_bytes())[0] for path in GOLDEN.glob("*.nnops")]
    objects = [entry for manifest in manifests for entry in manifest["objects"]]
    assert {entry.get("type") for entry in objects} >= {*BUILT_IN, *OPTIMIZERS}
    missing = set(STORED).difference(*(manifest["primitives"] for manifest in manifests))
    # No file holds the first, the next needs a framework, and only a built-in op makes the last.
    assert missing == {"opaque", "gradients", "carry"}


def test_the_specification_names_all_that_a_file_can():
    text = (ROOT / "docs" / "format.md").read_text()
    attributes = [key for name, p in STORED.items() if name != "opaque" for key in p.attrs]
    options = [key for entry in OPTIMIZERS.values() for key in defaults(entry.cls)]
    names = [
        *BUILT_IN,
        *OPTIMIZERS,
        *STORED,
        *ROLES,
        *K.initializers.NAMED,
        *attributes,
        *options,
    ]
    manifests = [split(path.read_bytes())[0] for path in GOLDEN.glob("*.nnops")]
    for manifest in manifests:
        names += manifest
        names += [key for entry in manifest["objects"] for key in entry]
        names += [key for e in manifest["objects"] if e["kind"] == "op" for key in e["config"]]
    assert sorted({name for name in names if f"`{name}`" not in text}) == []


def test_plain_data():
    assert repr(load("plain_data")) == repr(PLAIN_DATA)


def test_ops_without_values():
    saved, (threshold,) = load("without_values", return_variables=True)
    assert K.get_value(threshold) == 0.25
    assert_same_bits(saved["built"](ROWS), np.tile(ROWS.sum(1, keepdims=True) * 0.5 + 1, 2))
    assert_same_bits(saved["unbuilt"](ROWS), ROWS)


def test_optimizers_keep_their_settings_and_state():
    saved = load("optimizers")
    sgd, rmsprop, adam, *_ = optimizers = saved["optimizers"]
    assert (sgd.momentum, sgd.nesterov, rmsprop.clipvalue, adam.clipnorm) == (0.9, True, 1, 1)
    for optimizer in optimizers:
        assert K.get_value(optimizer.step) == 1 and list(optimizer.slots) == saved["op"].variables
        assert all(value.any() for value in K.get_value(optimizer.variables))


def test_training_resumes_from_the_checkpoint(tmp_path):
    require_engine("tensorflow")
    shutil.copy(GOLDEN / "checkpoint.nnops", tmp_path / "resumed")
    whole, expected = training_loop(tmp_path / "whole", epochs=4)
    resumed, found = training_loop(tmp_path / "resumed", epochs=4)
    K.set_value(found[0].W, np.zeros((3, 4)))  # so that starting afresh cannot pass
    whole.run(), resumed.run(resume=True)
    # The first half was trained on another machine.
    np.testing.assert_allclose(found(ROWS), expected(ROWS), atol=1e-4)
