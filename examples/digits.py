"""Train an RNN on handwritten digits and save it. Other processes then reproduce every bit.

One loads the file and computes the same outputs. Another trains from the seed, with a different
thread count and instruction set, and writes the same file. That one needs the `exact` engine, so it
is left out if `NNOPS` asks for another engine, a GPU or float64.

The 8x8 images are the UCI set by E. Alpaydin and C. Kaynak that scikit-learn ships. The RNN reads
each one row by row.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nnops
from nnops import backend as K
from nnops import kernels
from nnops import nnet as N

MIN_ACCURACY = 0.95
BATCH_SIZE = 64


def train(path: Path, epochs: int) -> float:
    """Train and save a model, and return its accuracy on held-out images."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        digits.images / 16, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )

    model = N.Sequence(
        [
            N.CudnnRNN(32, rnn_mode="gru", is_bidirectional=True, return_sequences=False),
            N.Dense(10),
        ]
    )
    X, labels = K.placeholder((None, 8, 8)), K.placeholder((None,), "int64")
    loss = K.losses.sparse_softmax_cross_entropy(labels, model(X))
    optimizer = K.optimizers.Adam(lr=0.03, clipnorm=1.0)
    step = K.function([X, labels], loss, optimizer.minimize(loss), training=True)

    print("Training on", step.implementation)
    for epoch in range(1, epochs + 1):
        order = K.get_rng().permutation(len(x_train))
        batches = np.array_split(order, len(order) // BATCH_SIZE)
        mean_loss = np.mean([step(x_train[rows], y_train[rows]) for rows in batches])
        K.set_value(optimizer.lr, K.get_value(optimizer.lr) * 0.8)
        if epoch % 2 == 0:
            print(f"epoch {epoch:2}: loss {mean_loss:.4f}")

    logits = model(x_test)
    accuracy = float(np.mean(logits.argmax(axis=1) == y_test))
    print(f"Accuracy on {len(y_test)} held-out images: {accuracy:.1%}")
    N.serialize({"model": model, "images": x_test, "logits": logits}, path, override=True)
    print(f"Saved {path} ({path.stat().st_size:,} bytes)")
    return accuracy


def check(path: Path) -> bool:
    """Knowing only the file, run the model again and compare every bit."""
    saved = N.deserialize(path)
    logits = saved["model"](saved["images"])
    if logits.tobytes() != saved["logits"].tobytes():
        difference = abs(logits - saved["logits"]).max()
        print(f"Loaded in another process: outputs differ by up to {difference:.2g}")
        return False
    print(f"Loaded in another process: all {logits.size:,} outputs are identical, bit for bit")
    return True


def train_again(path: Path, epochs: int) -> bool:
    """Train from the seed in a process that stands for another machine, and compare the files."""
    settings = nnops.settings.current()
    threads = 2 if settings.threads == 1 else 1
    isa = "avx2" if kernels.instruction_set() == "avx512" else "generic"
    print(f"Training again in a process with threads={threads} and NNOPS_ISA={isa}", flush=True)
    env = {**os.environ, "NNOPS": f"seed={settings.seed},threads={threads}", "NNOPS_ISA": isa}
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, path.name)
        command = [sys.executable, __file__, "--alone", f"--epochs={epochs}", f"--output={other}"]
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
        is_same = other.read_bytes() == path.read_bytes()
    print(f"Its file is {'identical, bit for bit' if is_same else 'different'}")
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/digits.nnops"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--check", type=Path, metavar="FILE", help="only check a saved file")
    parser.add_argument("--alone", action="store_true", help="only train and save")
    options = parser.parse_args()
    if options.check:
        return 0 if check(options.check) else 1

    start, settings = time.perf_counter(), nnops.settings.current()
    is_exact = settings.engine in ("auto", "exact") and settings.device == "cpu"
    if is_portable := is_exact and settings.floatX == "float32" and kernels.available():
        nnops.configure(engine="exact")
        print(f"This process has threads={settings.threads} and {kernels.instruction_set()}")
    accuracy = train(options.output, options.epochs)
    if options.alone:
        return 0
    sys.stdout.flush()
    is_same = not subprocess.run([sys.executable, __file__, "--check", options.output]).returncode
    if is_portable:
        is_same &= train_again(options.output, options.epochs)
    print(f"Took {time.perf_counter() - start:.1f} s")
    if accuracy < MIN_ACCURACY:
        print(f"The accuracy is below {MIN_ACCURACY:.0%}")
    return int(not is_same or accuracy < MIN_ACCURACY)


if __name__ == "__main__":
    sys.exit(main())
