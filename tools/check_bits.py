"""Check that the installed nnops loads, predicts, trains, saves and resumes to the pinned bits.

python tools/check_bits.py

It needs only NumPy and xxhash, so it suits the small install, and a system that is new to nnops.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
from make_golden import DIGESTS, GOLDEN, TESTS, output_digests

import nnops
from nnops import kernels, training
from nnops import nnet as N

CASES = TESTS / "exact"
sys.path.append(str(CASES))
import digest_cases  # noqa: E402
import training_cases  # noqa: E402

README_CRC = 0xB18750DE
TRAINED = json.loads((CASES / "training_digests.json").read_text())
DIED = 9
DIE_IN_MID_RUN = f"""
import os, sys, training_cases
from nnops import training
die = training.LambdaCallback(batch_end=lambda task: task.step == 14 and os._exit({DIED}))
training_cases.digest("loop", checkpoint=sys.argv[1], callbacks=[die])
"""


def expect(what: str, found: dict, pinned: dict) -> None:
    if differing := [name for name in pinned if found.get(name) != pinned[name]]:
        sys.exit(f"FAILED: {what}: {', '.join(differing)}")
    print(f"OK: {what} ({len(pinned)})", flush=True)


def check_fit(folder: Path) -> None:
    """The README's example, which starts from the default seed."""
    x = np.random.default_rng(0).random((512, 20, 8))
    model = N.Sequence([N.LSTM(32, return_sequences=False), N.Dropout(0.1), N.Dense(1)])
    found = {}
    training.fit(model, x, x[:, -1, 0], loss="mse", epochs=3, engine="exact")
    for name in "saved", "saved over a file that was loaded":
        N.serialize(model, folder / "model.nnops", override=True)
        model = N.deserialize(folder / "model.nnops")
        found[name] = zlib.crc32(model(x))
    expect("fit, save and load", found, dict.fromkeys(found, README_CRC))


def check_golden_files() -> None:
    pinned = {name: entry["outputs"] for name, entry in json.loads(DIGESTS.read_text()).items()}
    found = {name: output_digests(N.deserialize(GOLDEN / f"{name}.nnops")) for name in pinned}
    expect("golden files", found, pinned)


def check_resuming(folder: Path) -> None:
    path, steps = folder / "run", []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    first = subprocess.run([sys.executable, "-P", "-c", DIE_IN_MID_RUN, path], env=environment)
    count = training.LambdaCallback(batch_end=lambda t: steps.append(t.step), task_name="train")
    digest = training_cases.digest("loop", checkpoint=path, resume=True, callbacks=[count])
    found = {"exit status": first.returncode, "first step": steps[0], "bits": digest}
    pinned = {"exit status": DIED, "first step": 13, "bits": TRAINED["loop"]}
    expect("a run that dies and resumes", found, pinned)


def main(folder: Path) -> None:
    if not kernels.available():
        sys.exit("FAILED: nnops was installed without its C kernel")
    threads = nnops.settings.current().threads
    print(f"{platform.platform()}, {kernels.instruction_set()}, {threads} threads", flush=True)
    check_fit(folder)
    check_golden_files()
    nnops.configure(engine="exact")
    expect(
        "arithmetic", digest_cases.digests(), json.loads((CASES / "digests_v1.json").read_text())
    )
    warnings.simplefilter("ignore", RuntimeWarning)  # some of these models are odd on purpose
    expect("training", training_cases.digests(), TRAINED)
    check_resuming(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
