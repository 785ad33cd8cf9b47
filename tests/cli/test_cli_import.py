import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, randn

from nnops import nnet as N
from nnops.cli import importing

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")
pytest.importorskip("onnxruntime")


def write(inputs, body):
    text = f'<ir_version: 10, opset_import: ["": 19]> g ({inputs}) => (float[] y) {{ {body} }}'
    onnx.save(parser.parse_model(text), "m.onnx")


@pytest.mark.parametrize("name", ["script_tagger", "dynamo_mobile"])
def test_import_stores_a_witness_and_compares(nnops_command, name):
    shutil.copy(DATA / "onnx_models" / f"{name}.onnx", "m.onnx")
    assert "largest difference from ONNX Runtime is" in nnops_command("import m.onnx m.nnops").out
    assert "reproduces the saved bits" in nnops_command("verify m.nnops").out
    assert "pass --override" in nnops_command("import m.onnx m.nnops", 2).err
    report = nnops_command("import m.onnx m.nnops --override --json").json
    assert report["comparison"]["largest_difference"] < 1e-5
    assert "given twice" in nnops_command("import m.nnops m.nnops --override", 2).err


def test_options_fix_inputs_and_give_the_witness(nnops_command):
    write("float[] x, int64[1] axes", "y = ReduceSum(x, axes)")
    assert "--input-shape NAME=SIZES" in nnops_command("import m.onnx m.nnops", 2).err
    assert (
        "--constant NAME=VALUE" in nnops_command("import m.onnx m.nnops --input-shape x=2", 2).err
    )
    assert "written like" in nnops_command("import m.onnx m.nnops --input-shape x=a", 2).err
    assert not Path("m.nnops").exists()
    np.save("x.npy", x := randn(5, 3))
    line = "import m.onnx m.nnops --input-shape x=?,3 --constant axes=[1] --sample x.npy --json"
    report = nnops_command(line).json
    assert report["witness"] == [[5, 3]] and report["comparison"]["close"]
    np.testing.assert_allclose(N.deserialize("m.nnops")(x), x.sum(1, keepdims=True), atol=1e-6)


def test_a_refusal_keeps_its_names_and_gives_options_only_where_they_help(nnops_command):
    write("float[N] x", "y = NonZero(x)")
    shutil.move("m.onnx", name := "weights=override=True.onnx")
    message = nnops_command(f"import {name} m.nnops", 2).err
    assert f"Cannot import {name}:" in message and "--" not in message
    assert "--weights FILE" in nnops_command(f"import {name} m.nnops --weights w.h5", 2).err

    layers = [{"class_name": "ReLU", "config": {"name": "relu"}}]
    Path("m.json").write_text(json.dumps({"class_name": "Sequential", "config": layers}))
    first, note = nnops_command("import m.json m.nnops", 2).err.splitlines()
    assert first.endswith("Pass input_shapes={'input': (None, ...)}") and "--input-shape" in note


def test_a_model_that_runs_on_no_made_up_input_gets_no_witness(nnops_command):
    write("float[N] x", "s = Constant<value_ints=[7, 11]>() y = Reshape(x, s)")
    assert "no witness" in nnops_command("import m.onnx m.nnops").err
    assert N.deserialize("m.nnops")(randn(77)).shape == (7, 11)


def test_a_difference_from_the_runtime_fails_the_command(nnops_command, monkeypatch):
    write("float[N] x", "y = Relu(x)")
    monkeypatch.setattr(importing, "run_onnx", lambda path, inputs: [inputs["x"] + 0.5])
    assert "5.00e-01" in nnops_command("import m.onnx m.nnops", 1).out
    assert not Path("m.nnops").exists()
    Path("m.nnops").write_text("kept")
    assert not nnops_command("import m.onnx m.nnops --override --json", 1).json["ok"]
    assert Path("m.nnops").read_text() == "kept"
