"""Train a Conv-GRU with CTC to read lines of handwritten digits, then stream it.

A line is several of scikit-learn's 8x8 digits side by side, read one column of pixels at a time.
Nothing tells the model where a digit starts. The data is the UCI "Optical Recognition of
Handwritten Digits" set (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

BLANK, MOST_DIGITS, BATCH_SIZE = 10, 6, 32


def make_lines(
    images: np.ndarray, digits: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Columns `[count, T, 8]`, labels `[count, L]`, and the real length of each."""
    picks = [rng.integers(len(images), size=rng.integers(2, MOST_DIGITS + 1)) for _ in range(count)]
    lines = [
        np.concatenate([np.pad(images[i].T, [(0, rng.integers(1, 4)), (0, 0)]) for i in pick])
        for pick in picks
    ]
    return *training.pad_sequences(lines), *training.pad_sequences([digits[pick] for pick in picks])


def decoded(logits: np.ndarray) -> list[int]:
    labels, lengths = K.eval(K.ctc_greedy_decode(logits, blank=BLANK))
    return labels[0, : lengths[0]].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/recogniser.nnops"))
    parser.add_argument("--quick", action="store_true", help="less training")
    options = parser.parse_args()
    steps = 400 if options.quick else 1000
    nnops.configure(seed=1, engine="exact")
    rng, data = np.random.default_rng(1), load_digits()
    images, digits, split = data.images.astype(np.float32) / 16, data.target, 1500

    model = N.Sequence(
        [
            N.Masking(),
            N.Conv(64, 8, pad="causal", b_init=None),
            N.BatchNorm(activation="relu"),
            N.Conv(64, 3, strides=2, pad="causal", activation="relu"),
            N.GRU(48),
            N.Dropout(0.2),
            N.Dense(BLANK + 1),
        ]
    )
    columns, labels = K.placeholder((None, None, 8)), K.placeholder((None, None), "int64")
    widths, counts = K.placeholder((None,), "int64"), K.placeholder((None,), "int64")
    logits = model(columns, lengths=widths)
    loss = K.losses.ctc(labels, logits, counts, K.sum(N.mask_of(logits), 1), blank=BLANK)
    optimizer = K.optimizers.Adam(K.schedules.warmup_cosine(0.02, steps // 20, steps), clipnorm=5)
    inputs = [columns, widths, labels, counts]
    train = K.function(inputs, loss, optimizer.minimize(loss), training=True)
    bar = training.Progbar(steps, name="training")
    for _ in range(steps):
        bar.add(1, {"loss": train(*make_lines(images[:split], digits[:split], BATCH_SIZE, rng))})
    options.output.parent.mkdir(parents=True, exist_ok=True)
    N.serialize(model, options.output, override=True)

    # The saved model is fed a few columns at a time, and gives the bits of the whole line.
    stream, right, same = N.Stream(N.deserialize(options.output)), 0, 0
    held_out = make_lines(images[split:], digits[split:], 100, rng)
    for line, width, label, count in zip(*held_out, strict=True):
        line, cuts = line[None, :width], np.sort(rng.integers(width, size=5))
        stream.reset_states()
        heard = np.concatenate([stream(chunk) for chunk in np.split(line, cuts, axis=1)], axis=1)
        right += decoded(heard) == label[:count].tolist()
        same += np.array_equal(heard, model(line))
    print(f"Of 100 lines of unseen digits, {right} were read with no mistake.")
    print(f"Streamed, {same} had the bits of the whole line.")


if __name__ == "__main__":
    main()
