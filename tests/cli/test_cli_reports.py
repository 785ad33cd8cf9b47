"""`inspect`, `verify` and `diff`, and what every command shares."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from docs_hook import on_page_markdown
from fuzz_manifest import GOLDEN, forge, split
from support import ROOT, randn, run_python

import nnops
from nnops import backend as K
from nnops import nnet as N

X = randn(3, 5, 4)


def built(units=2, **options):
    nnops.configure(seed=1)
    model = N.Sequence([N.GRU(6, name="encoder"), N.Dense(units, **options)], name="tagger")
    model(X)
    return model


def spoil_last_byte(name):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_help_and_version(nnops_command):
    assert nnops_command("--version").out == f"nnops {nnops.__version__}\n"
    page = on_page_markdown((ROOT / "docs" / "reference" / "cli.md").read_text())
    commands = re.findall(r"^  (\w+)  ", nnops_command("--help").out, re.MULTILINE)
    assert commands == ["inspect", "verify", "run", "diff", "import", "convert"]
    for command in commands:
        words = nnops_command(f"{command} --help").out.split()
        assert "--json" in words and "".join(words) in "".join(page.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "No such command"),
        ("inspect", "Missing argument"),
        ("inspect absent", "no such file"),
        ("inspect .", "holds no model.nnops"),
        ("inspect notes", "not an nnops file"),
        ("inspect m --diagram dot --json", "either"),
        ("verify absent", "no such file"),
        ("diff m notes", "not an nnops file"),
    ],
)
def test_a_mistake_gets_one_message(nnops_command, line, message):
    N.serialize(built(), "m")
    Path("notes").write_text("nothing to see here")
    result = nnops_command(line, status=2)
    assert message in result.err and not result.out


def test_as_a_process_it_needs_no_framework_and_shows_no_traceback(nnops_command):
    N.serialize(built(), "m", witness=X)
    np.save("x.npy", X)
    code = """
        import sys
        from nnops.cli import main
        lines = "inspect m", "verify m", "run m x.npy -o y.npy", "diff m m", "convert m w.npy"
        print([main(line.split()) for line in lines], {"tensorflow", "torch"} & sys.modules.keys())
    """
    assert run_python(code).splitlines()[-1] == "[0, 0, 0, 0, 0] set()"
    for setting, message in (("", "no such file"), ("fast", "unknown word 'fast'")):
        done = subprocess.run(
            [sys.executable, "-m", "nnops", "inspect", "absent"],
            env={**os.environ, "PYTHONPATH": str(ROOT), "NNOPS": setting},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_inspect_reads_the_header_alone(nnops_command):
    model = built()
    model[0].trainable = False
    saved = {"model": N.Sequence([model, model[1].T, model[1]]), "vocab": {"a": 1}, "mean": X[0, 0]}
    saved["model"](X)
    N.serialize(saved, "m")
    spoil_last_byte("m")
    report = nnops_command("inspect m --json").json
    count = sum(np.prod(v.shape) for v in saved["model"].parameters)
    assert report["parameters"] == sum(op["parameters"] for op in report["ops"]) == count == 236
    assert report["trainable_parameters"] == 20 and report["bytes"] == os.path.getsize("m")
    assert [(op["place"], op["type"], op["shared"]) for op in report["ops"]] == [
        ("model", "Sequence", False),
        ("model/ops/0", "Sequence", False),
        ("model/ops/0/ops/0", "GRU", False),
        ("model/ops/0/ops/1", "Dense", False),
        ("model/ops/1", "Dense", True),
        ("model/ops/2", "Dense", True),
    ]
    assert not report["pickled_code"] and not report["witness"]
    text = nnops_command("inspect m --variables").out
    assert re.search(
        r"encoder +GRU \(frozen\) +\(None, 5, 4\) +\(None, 5, 6\) +Weight, Bias +216", text
    )
    assert re.search(r"ops/1/W +Dense/W +\(6, 2\) +float32 +Weight +48 B", text)
    assert re.search(r"vocab +dict of 1 *\nmean +float32 array \(4,\)", text)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.nnops")), ids=lambda path: path.stem)
def test_every_golden_file_is_shown_drawn_and_equal_to_itself(nnops_command, path):
    Path("m").write_bytes(path.read_bytes())
    text = nnops_command("inspect m").out
    assert ("Checkpoint" in text) == (path.stem == "checkpoint")
    assert ("Structure only" in text) == (path.stem == "without_values")
    assert ("-->" in nnops_command("inspect m --diagram mermaid").out) == (
        path.stem != "plain_data"
    )
    assert nnops_command("diff m m --json").json["differences"] == []


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("tripped",)


def test_pickled_code_is_reported_and_never_run_unasked(nnops_command):
    pytest.importorskip("dill")
    N.serialize([built(), Tripwire()], "m", allow_pickle=True, witness=X)
    N.serialize([built(), Tripwire()], "bare", allow_pickle=True)
    np.save("x.npy", X)
    assert nnops_command("inspect m --json").json["pickled_code"]
    assert "Pickled code: YES" in nnops_command("inspect m").out
    assert "not loaded" in nnops_command("verify bare").out
    nnops_command("diff m bare", status=1)
    for line in ("verify m", "run m x.npy -o y.npy", "convert m w.npy"):
        assert "--allow-pickle" in nnops_command(line, status=2).err
    assert not Path("tripped").exists()
    assert nnops_command("verify m --allow-pickle --json").json["witness"]["reproduced"]
    assert Path("tripped").exists()


def test_a_diagram_follows_the_data(nnops_command):
    x, shared = K.placeholder((None, 4)), N.Dense(4, name="shared")
    branches = N.Parallel([N.Dense(2, name="left"), N.Dense(2, name="right")])
    N.serialize(N.Model(x, N.Residual(shared)(K.exp(branches(x))) * x), "m")
    for language, node, edge in (
        ("mermaid", r'(n\d+)\["(\w+)', r"(n\d+) --> (n\d+)"),
        ("dot", r'(n\d+) \[label="(\w+)', r"(n\d+) -> (n\d+)"),
    ):
        text = nnops_command(f"inspect m --diagram {language}").out
        names = dict(re.findall(node, text))
        assert {f"{names[a]}>{names[b]}" for a, b in re.findall(edge, text)} == {
            *("input>left", "input>right", "left>concat", "right>concat", "concat>shared"),
            *("shared>sum", "concat>sum", "sum>multiply", "input>multiply", "multiply>output"),
        }


def test_names_stay_plain_text(nnops_command):
    name = '\x1b[2J\n[red]:x:"]<b>`\\N;\u202e'
    role = type(name, (K.role.Weight,), {})
    model = N.Sequence([N.Dense(2, name=name)], debug=True, name=name)
    model(X)
    K.role.add_roles(model[0].W, role)
    N.serialize({name: model, "other": name}, "m", witness=X)
    N.serialize({name: 1, "other": 1}, "other")
    np.save("x.npy", X)
    np.save("wrong.npy", X[..., :3])
    lines = {"inspect m --variables": 0, "inspect m --json": 0, "verify m": 0, "diff m other": 1}
    lines |= {"run m x.npy -o y.npy": 0, "run m wrong.npy -o y.npy": 2, "convert m w.npy": 2}
    for line, status in lines.items():
        result = nnops_command(line, status)
        assert (result.out + result.err).replace("\n", "").isprintable()
        assert not re.search(r"^\[red", result.out + result.err, re.MULTILINE)
    assert "\\x1b[2J\\n[red]:x:" in nnops_command("inspect m").out
    assert nnops_command("inspect m --json").json["ops"][0]["name"] == name
    for language in ("mermaid", "dot"):
        text = nnops_command(f"inspect m --diagram {language}").out
        assert text.isascii() and not re.search(r"\[red|<b>|`|\\N|:x:|\x1b", text)
        assert all(line.count('"') in (0, 2) for line in text.splitlines())


def test_verify(nnops_command):
    N.serialize(built(), "bare")
    assert "Witness: none" in nnops_command("verify bare").out
    spoil_last_byte("bare")
    assert "does not match its checksum" in nnops_command("verify bare", status=1).err
    assert not nnops_command("verify bare --json", status=1).json["ok"]

    N.serialize({"step": 3, "model": built()}, "folder", binary_output=False, witness=X)
    assert "reproduces the saved bits" in nnops_command("verify folder").out
    manifest, tensors = split(N.serialize(built(), witness=X))
    manifest["objects"][-2]["config"]["activation"] = {"$function": "tanh"}
    Path("other").write_bytes(forge(manifest, tensors))
    assert "OTHER bits" in nnops_command("verify other", status=1).out
    del manifest["objects"][-2]["params"]["$dict"][0]
    Path("invalid").write_bytes(forge(manifest, tensors))
    assert nnops_command("verify invalid --json", status=1).json["loads"] is False


def test_a_witness_of_several_inputs_and_of_a_carried_state(nnops_command):
    a, b = K.placeholder((None, 5, 4)), K.placeholder((None, 5, 4))
    model = N.Model({"a": a, "b": b}, N.LSTM(2, stateful=True, return_states=True)(a - b))
    model({"a": X, "b": -X})
    N.serialize(model, "m", witness={"a": X, "b": X.astype("f8") / 2})
    assert nnops_command("verify m --json").json["witness"]["reproduced"]


def differences(nnops_command, a, b):
    N.serialize(a, "a", override=True), N.serialize(b, "b", override=True)
    found = nnops_command("diff a b --json", status=1).json["differences"]
    assert all(item["place"] in nnops_command("diff a b", status=1).out for item in found)
    return {item.pop("place"): tuple(item.values()) for item in found}


def test_diff(nnops_command):
    changed = built(activation="relu")
    K.set_value(changed[1].b, [-0.0, 0.25])
    assert differences(nnops_command, built(), changed) == {
        "ops/1/b": ("values", "float32[2]", "float32[2]", 2, 2, 0.25),
        "ops/1/activation": ("changed", 'function "linear"', 'function "relu"'),
    }
    assert differences(nnops_command, built(), built(3))["ops/1/num_units"] == ("changed", "2", "3")
    dense = N.Dense(1)
    a, b = N.Sequence([dense, dense]), N.Sequence([dense, N.Dense(1), N.Flatten()])
    assert differences(nnops_command, a, b) == {
        "ops/1": ("changed", "shared with ops/0", "its own"),
        "ops/2": ("added", None, "Flatten"),
    }
    a, b = {"x": np.zeros(1), "n": 1, "": 0}, {"x": np.full(1, np.nan), "n": 1.0}
    assert differences(nnops_command, a, b) == {
        "x": ("values", "float64[1]", "float64[1]", 1, 1, None),
        "n": ("changed", "1", "1.0"),
        "~2": ("removed", "0", None),
    }
    a, b = N.Lambda(lambda x: x + 1), N.Lambda(lambda x: x - 1)
    a(X), b(X)
    assert list(differences(nnops_command, a, b).values()) == [("changed", "'add'", "'subtract'")]
    spoil_last_byte("b")
    assert "checksum" in nnops_command("diff b b", status=2).err


def test_diff_says_which_file_has_the_witness(nnops_command):
    N.serialize(built(), "with", witness=X)
    N.serialize(built(), "without")
    assert "- (witness): only in the first file" in nnops_command("diff with without", 1).out
    assert "+ (witness): only in the second file" in nnops_command("diff without with", 1).out
