"""What release 1 saved loads whole and gives the same bits, and its manual's examples still run."""

import json
import pickle
import re
import sys
import tarfile
import types

import pytest
from make_golden import ROWS, sha256, training_loop
from record_release import behaviour, load
from support import DATA, ROOT, require_engine

from nnops import nnet as N

with tarfile.open(DATA / "release1" / "saved.tar.xz") as archive:
    SAVED = {member.name: archive.extractfile(member).read() for member in archive}
RECORD = json.loads(SAVED.pop("record.json"))


def loaded(name):
    require_engine("exact")
    if ".dill" in name:
        pytest.importorskip("dill")
        holds_code = name.endswith(".nnops") or b"_create_code" in SAVED[name]
        if holds_code and list(sys.version_info[:2]) != RECORD["python"]:
            pytest.skip("it holds the bytecode of another Python")
    return load(name, SAVED[name])


@pytest.mark.parametrize("name", SAVED)
def test_it_loads_and_gives_the_recorded_bits(name):
    assert behaviour(loaded(name)) == RECORD["behaviour"][name]


@pytest.mark.parametrize("name", [name for name in SAVED if name.endswith(".pickle")])
def test_what_was_unpickled_saves_again(name):
    saved, expected = loaded(name), RECORD["behaviour"][name]
    if name.replace(".pickle", ".nnops") in SAVED:
        assert behaviour(N.deserialize(N.serialize(saved))).get("deploying") == expected.get(
            "deploying"
        )
    assert behaviour(pickle.loads(pickle.dumps(saved))) == expected


@pytest.mark.parametrize("name", [n for n in SAVED if re.fullmatch(r"(?!checkpoint)\w+\.nnops", n)])
def test_a_model_that_uses_nothing_new_is_written_as_release_1_wrote_it(name):
    assert N.serialize(loaded(name)) == SAVED[name]


def test_a_run_resumes_from_the_checkpoint(tmp_path):
    require_engine("tensorflow")
    (tmp_path / "run").write_bytes(SAVED["checkpoint.nnops"])
    loop, op = training_loop(tmp_path / "run", epochs=2)
    loop.run(resume=True)
    require_engine("exact")
    assert sha256([op(ROWS)]) == RECORD["behaviour"]["checkpoint.nnops"]["deploying"]


def rewritten_pages():
    """The others still hold their examples word for word, and the manual's own test runs them."""
    for page, examples in RECORD["examples"].items():
        text = (ROOT / page).read_text() if (ROOT / page).exists() else ""
        if not all(f"```python\n{example}```" in text for example in examples):
            yield page


@pytest.mark.parametrize("page", list(rewritten_pages()))
def test_examples_that_the_manual_has_dropped_still_run(page, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    try:
        for example in RECORD["examples"][page]:
            exec(compile(example, f"release 1's {page}", "exec"), vars(module))
    except ImportError as error:
        if not re.search(r"\b(torch|onnx|onnxruntime|h5py|matplotlib|sklearn)\b", str(error)):
            raise
        pytest.skip(str(error))
