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
from benchmarks.harness import Options, Table, Times, factor, ms, take_turns
from nnops import nnet as N

SHAPE, UNITS = (25, 12, 8), 18
INPUT = f"import numpy as np; x = np.ones({SHAPE}, 'float32')"
FIRST_OUTPUT = {
    "nnops": f"{INPUT}; from nnops import nnet as N; N.deserialize('rnn.nnops')(x)",
    "Keras": f"{INPUT}; import keras; keras.saving.load_model('rnn.keras')(x).numpy()",
}
# The last layer starts at zero, so that both must print a loss of log(10).
FIRST_STEP = {
    "nnops": """
import numpy as np
from nnops import backend as K, nnet as N
model = N.Sequence([N.{nnops}, N.Dense(10, W_init=0.0)])
x, y = K.placeholder((None, *{shape}[1:])), K.placeholder((None,), "int64")
loss = K.losses.sparse_softmax_cross_entropy(y, model(x))
step = K.function([x, y], loss, K.optimizers.Adam().minimize(loss), training=True, engine="exact")
print(step(np.ones({shape}, "float32"), np.arange({shape}[0]) % 10))
""",
    "Keras": """
import keras, numpy as np
from keras import layers
model = keras.Sequential([layers.{keras}, layers.Dense(10, kernel_initializer="zeros")])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
print(model.train_on_batch(np.ones({shape}, "float32"), np.arange({shape}[0]) % 10))
""",
}
MODELS = {
    "MLP (128, 784), 256": {
        "shape": (128, 784),
        "nnops": "Dense(256, activation='relu')",
        "keras": "Dense(256, activation='relu')",
    },
    "LSTM (25, 12, 8), 18": {
        "shape": SHAPE,
        "nnops": "LSTM(18, return_sequences=False)",
        "keras": "LSTM(18)",
    },
}


def run(options: Options) -> Iterator[Table]:
    compileall.compile_dir(processes.CHECKOUT / "nnops", quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as folder:
        table = Table("New process to first training step", [])
        for label, model in MODELS.items():
            programs = {name: code.format(**model) for name, code in FIRST_STEP.items()}
            add_row(table, label, time_programs(programs, folder, options))
        yield table
        if not options.quick:
            table = Table("New process to first output", [])
            save_models(Path(folder), options)
            times = time_programs(FIRST_OUTPUT, folder, options)
            add_row(table, f"2-layer LSTM {(*SHAPE, UNITS)}", times)
            yield table


def add_row(table: Table, label: str, times: Times) -> None:
    table.columns = ["ms", *times, "speed over Keras"]
    table.add(label, *map(ms, times.values()), factor(times["Keras"] / times["nnops"]))


def time_programs(programs: dict[str, str], folder: str, options: Options) -> Times:
    environment = processes.environment(processes.CHECKOUT, options.threads)

    def printed(code: str) -> list[float]:
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return list(map(float, done.stdout.split()))

    peers = {name: functools.partial(printed, code) for name, code in programs.items()}
    harness.check_agreement(peers, atol=1e-5)
    peers["importing NumPy and safetensors"] = lambda: printed("import numpy, safetensors.numpy")
    return take_turns(peers, 1 if options.quick else min(options.rounds, 3), warm_ups=0)


def save_models(folder: Path, options: Options) -> None:
    keras = harness.tensorflow(options.threads).keras
    rnn = N.CudnnRNN(UNITS, rnn_mode="lstm", num_layers=2)
    rnn(np.ones(SHAPE, np.float32))
    N.serialize(rnn, folder / "rnn.nnops")
    layers = [keras.layers.LSTM(UNITS, return_sequences=True) for _ in range(2)]
    keras.Sequential([keras.Input(SHAPE[1:]), *layers]).save(folder / "rnn.keras")
