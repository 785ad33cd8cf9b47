"""With only NumPy and xxhash, the exact engine does its work, and the rest names its package."""

import json
import subprocess
import sys
from importlib import metadata

import pytest
from support import DATA, ROOT, require_engine

SETUP = f"""
import os, warnings
import numpy as np
import nnops
from nnops import backend as K, interop, nnet as N, training

data, x = {str(DATA)!r}, np.ones((4, 3, 2), "f4")
model = N.GRU(2, return_sequences=False)
model(x)
warnings.simplefilter("error")

def fit(**options):
    training.fit(model, x, x[:, 0], loss="mse", verbose=0, **options)

def join():
    workers = '"cluster": {{"worker": ["localhost:1", "localhost:2"]}}'
    os.environ["TF_CONFIG"] = '{{%s, "task": {{"type": "worker", "index": 0}}}}' % workers
    training.join_cluster()

def weights(name):
    interop.import_rnn(f"{{data}}/foreign/{{name}}")

def outcome(code):
    try:
        exec(code)
    except Exception as error:
        return [type(error).__name__, str(error)]
"""
NEEDS = {
    "K.eval(K.variable(1.0) + 1, engine='tensorflow')": "tensorflow",
    "K.eval(K.variable(1.0) + 1, engine='torch')": "torch",
    "K.as_tf_variable(model.variables)": "tensorflow",
    "N.serialize(range(3), 'pickled.nnops', allow_pickle=True)": "dill",
    "fit(engine='tensorflow')": "tensorflow",
    "fit(callbacks=[training.TensorBoard()])": "tensorboard",
    "fit(callbacks=[training.EpochSummary(save_path='plot.png')])": "matplotlib",
    "interop.import_model(data + '/onnx_models/dynamo_encoder.onnx')": "onnx",
    "interop.import_model(data + '/keras2/core.h5')": "h5py",
    "interop.import_model(data + '/keras2/attention.keras')": "h5py",
    "weights('keras3_gru_2bi_h7/model.keras')": "h5py",
    "weights('onnx_gru_1uni_h9/model.onnx')": "onnx",
    "weights('tf1_cudnn_gru_2bi_h8/model.ckpt')": "tensorflow",
    "weights('torch_gru_3uni_h5/model.pt')": "torch",
    "interop.load_rnn_weights(model, data + '/checkpoint_v1.nnops')": "safetensors",
    "interop.export_rnn(model, 'torch', 'w.safetensors')": "safetensors",
    "interop.export_rnn(model, 'torch', 'w.pt')": "torch",
    "interop.export_rnn(model, 'keras', 'w.keras')": "h5py",
    "interop.export_rnn(model, 'keras', 'w.weights.h5')": "h5py",
    "interop.export_rnn(model, 'keras_cudnn', 'w.h5')": "h5py",
    "interop.export_rnn(model, 'tf1', 'w.ckpt')": "tensorflow",
    "interop.export_rnn(model, 'onnx', 'w.onnx')": "onnx",
    "interop.export_onnx(model)": "onnx",
    "interop.export_saved_model(model, 'saved')": "tensorflow",
    "interop.as_keras_layer(model)": "tensorflow",
    "interop.compare(model, data + '/onnx_models/dynamo_encoder.onnx', x)": "onnx",
    "join()": "tensorflow",
}
WORKS = [
    "[getattr(m, name) for m in (nnops, K, N, training, interop) for name in m.__all__]",
    "model.summary()",
    "fit(callbacks=[training.EpochSummary()], checkpoint='run')",
    "training.fit(model, x, x[:, 0], loss='mse', verbose=4)",
    "training.evaluate(model, x, x[:, 0], loss='mse'); training.predict(model, x)",
    "list(training.Progbar(range(3)))",
    "K.eval(K.gradients(K.exp(v := K.variable(1.0, dtype='float64')), v))",
    "N.load_weights(model, N.state_dict(model))",
    "interop.export_rnn(model, 'cudnn', 'w.npy'); weights('cntk_lstm_1uni_h3/params.npz')",
    "interop.import_rnn(interop.export_rnn(model, 'torch'))",
    "assert interop.compare(model, model, x)",
]


@pytest.fixture
def small_python(tmp_path):
    """Runs a Python that finds nothing but its standard library, nnops, NumPy and xxhash."""
    require_engine("exact")
    site = tmp_path / "site"
    site.mkdir()
    (site / "nnops").symlink_to(ROOT / "nnops")
    for package in map(metadata.distribution, ("numpy", "xxhash")):
        for folder in {file.parts[0] for file in package.files} - {".."}:
            (site / folder).symlink_to(package.locate_file(folder))

    def run(*arguments, status=0):
        command, environment = [sys.executable, "-S", *arguments], {"PYTHONPATH": str(site)}
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr[-4000:]
        return done

    return run


def outcomes(small_python, codes):
    script = f"{SETUP}\nimport json; print(json.dumps([outcome(code) for code in {list(codes)}]))"
    printed = small_python("-c", script).stdout.splitlines()[-1]
    return dict(zip(codes, json.loads(printed), strict=True))


def test_what_needs_an_absent_package_names_it(small_python):
    for code, outcome in outcomes(small_python, NEEDS).items():
        assert outcome and outcome[0] == "MissingPackageError", (code, outcome)
        assert f"`pip install {NEEDS[code]}`" in outcome[1], code


def test_the_rest_needs_none(small_python):
    assert outcomes(small_python, WORKS) == dict.fromkeys(WORKS)


def test_a_gpu_is_passed_over_with_a_warning_that_names_its_packages(small_python):
    [(kind, message)] = outcomes(
        small_python, ["nnops.configure(device='gpu', engine='exact'); model(x)"]
    ).values()
    assert kind == "FallbackWarning" and "pip install cuda-bindings nvidia-cuda-nvrtc" in message


def test_the_command_names_its_packages(small_python):
    assert "`pip install rich typer`" in small_python("-m", "nnops", "--help", status=2).stderr


@pytest.mark.slow
def test_it_loads_trains_saves_and_resumes_to_the_pinned_bits(small_python):
    printed = small_python(ROOT / "tools" / "check_bits.py").stdout
    assert printed.count("OK: ") == 5 and "train epoch 3/3" in printed
