"""From a new process to a saved model's first output, and to a new model's first training step."""

import compileall
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness, processes
from benchmarks.harness import Options, Table, Times, take_turns
from nnops import interop
from nnops import nnet as N

SHAPE, UNITS = (25, 12, 8), 18
INPUT = f"import numpy as np; x = np.ones({SHAPE}, 'float32'); y = np.arange(len(x)) % 10"
FIRST_OUTPUT = {
    "nnops": "from nnops import nnet as N; N.deserialize('rnn.nnops')(x)",
    "Keras": "import keras; keras.saving.load_model('rnn.keras')(x).numpy()",
    "ONNX Runtime": "import onnxruntime as o; o.InferenceSession('rnn.onnx').run(None, {'x': x})",
}
# The last layer starts at zero, so that each must print a loss of log(10).
FIRST_STEP = {
    "nnops": f"""
from nnops import backend as K, nnet as N
model = N.Sequence([N.LSTM({UNITS}, return_sequences=False), N.Dense(10, W_init=0.0)])
X, Y = K.placeholder((None, *x.shape[1:])), K.placeholder((None,), "int64")
loss = K.losses.sparse_softmax_cross_entropy(Y, model(X))
step = K.function([X, Y], loss, K.optimizers.Adam().minimize(loss), training=True, engine="exact")
print(step(x, y))
""",
    "Keras": f"""
import keras
from keras import layers
model = keras.Sequential([layers.LSTM({UNITS}), layers.Dense(10, kernel_initializer="zeros")])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
print(model.train_on_batch(x, y))
""",
    "PyTorch": f"""
import torch
from torch import nn
lstm, head = nn.LSTM(x.shape[2], {UNITS}, batch_first=True), nn.Linear({UNITS}, 10)
nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
loss = nn.functional.cross_entropy(head(lstm(torch.tensor(x))[0][:, -1]), torch.tensor(y))
loss.backward(), optimizer.step()
print(loss.item())
""",
}


def run(options: Options) -> Iterator[Table]:
    compileall.compile_dir(processes.CHECKOUT / "nnops", quiet=1)  # as pip does when it installs
    table = Table("How soon does a new process give a result?", "Result, ms")
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder), options)
        table.compare("A saved model's first output", time_programs(FIRST_OUTPUT, folder, options))
        table.compare("A new model's first step", time_programs(FIRST_STEP, folder, options))
    yield table


def time_programs(programs: dict[str, str], folder: str, options: Options) -> Times:
    environment = processes.environment(processes.CHECKOUT, options.threads)

    def printed(code: str) -> list[float]:
        command = [sys.executable, "-c", f"{INPUT}\n{code}"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return list(map(float, done.stdout.split()))

    peers = {name: functools.partial(printed, code) for name, code in programs.items()}
    harness.check_agreement(peers, atol=1e-5)
    return take_turns(peers, 1 if options.quick else min(options.rounds, 3), warm_ups=0)


def save_models(folder: Path, options: Options) -> None:
    keras = harness.tensorflow(options.threads).keras
    rnn = N.CudnnRNN(UNITS, rnn_mode="lstm", num_layers=2)
    rnn(np.ones(SHAPE, np.float32))
    N.serialize(rnn, folder / "rnn.nnops")
    (folder / "rnn.onnx").write_bytes(interop.export_onnx(rnn).SerializeToString())
    layers = [keras.layers.LSTM(UNITS, return_sequences=True) for _ in range(2)]
    keras.Sequential([keras.Input(SHAPE[1:]), *layers]).save(folder / "rnn.keras")
