"""Saving and loading 512 MiB of weights, against bare safetensors and Keras. It needs Linux."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from benchmarks import harness
from nnops import backend as K
from nnops import nnet as N

LAYERS, WIDTH = 8, 4096
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4

# The peak of a whole new process, Python and NumPy included. `ru_maxrss` would count its parent's.
PEAK = """
import re, sys
from nnops import nnet as N
model = N.deserialize(sys.argv[1])
for path in sys.argv[2:]:
    N.serialize(model, path, override=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _peak(*paths: Path) -> str:
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *paths]))
    return f"{harness.factor(peak / MODEL_BYTES)} the weights"


def _keras_model(keras: Any, weights: list[np.ndarray]) -> Any:
    layers = [keras.layers.Dense(WIDTH, kernel_initializer="zeros") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.set_weights(weights)
    return model


def run(options: harness.Options) -> list[harness.Table]:
    rng = np.random.default_rng(0)
    model = N.Sequence(
        [N.Dense(WIDTH, lambda shape: rng.random(shape, np.float32)) for _ in range(LAYERS)]
    )
    model(K.placeholder((None, WIDTH)))
    arrays = {str(i): variable.read() for i, variable in enumerate(model.variables)}
    keras = harness.tensorflow(options.threads).keras
    peer = _keras_model(keras, list(arrays.values()))

    table = harness.Table("How fast is saving and loading?", "512 MiB, ms")
    memory = harness.Table("How much memory do saving and loading take?", "512 MiB")
    with tempfile.TemporaryDirectory() as folder:
        ours, bare, theirs = (Path(folder, f"m.{end}") for end in ("nnops", "safetensors", "keras"))
        saves = {
            "nnops": lambda: N.serialize(model, ours, override=True),
            "safetensors": lambda: (safetensors.numpy.save_file(arrays, bare), _sync(bare)),
            "Keras": lambda: (peer.save(theirs), _sync(theirs)),
        }
        loads = {
            "nnops": lambda: N.deserialize(ours),
            "safetensors": lambda: safetensors.numpy.load_file(bare),
            "Keras": lambda: keras.models.load_model(theirs),
        }
        for label, peers, paths in (("Save", saves, (ours, ours)), ("Load", loads, (ours,))):
            table.compare(label, harness.take_turns(peers, options.rounds, warm_ups=1))
            memory.add(label, {"Peak memory of the process": _peak(*paths)})
    return [table, memory]
