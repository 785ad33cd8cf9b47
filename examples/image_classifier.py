"""Classify images in IDX files with a convolutional net, or with convolution and then a GRU.

The default data is Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), as Debian's
dataset-fashion-mnist installs it. The model is chosen on images held out of the training set, and
the test set is read once, at the end. Stop the run at any moment, and carry on with --resume.
"""

import argparse
import gzip
import importlib.util
import sys
from pathlib import Path

import numpy as np

from nnops import backend as K
from nnops import nnet as N
from nnops import training

FASHION = Path("/usr/share/datasets/fashion-mnist")
FASHION_CLASSES = [
    *("top", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "boot"),
]
VALIDATION_SHARE = 1 / 12
PEAK_RATE, WARM_UP = 0.004, 0.15


def read_idx(folder: Path, name: str) -> np.ndarray:
    """An IDX file of bytes, gzipped or not: a rank, big-endian sizes, and then the values."""
    path = next((p for p in (folder / name, folder / f"{name}.gz") if p.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has no {name}; install dataset-fashion-mnist, or pass --data")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if data[:3] != b"\0\0\x08":
        sys.exit(f"{path} is not an IDX file of unsigned bytes")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_split(folder: Path, prefix: str, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder, f"{prefix}-images-idx3-ubyte")
    return images[:limit], read_idx(folder, f"{prefix}-labels-idx1-ubyte")[:limit]


def convolution(filters: int, momentum: float) -> N.Sequence:
    # Pooling first leaves the normalisation a quarter of the work.
    norm = N.BatchNorm(activation="relu", momentum=momentum)
    return N.Sequence([N.Conv(filters, 3, pad="same", b_init=None), N.Pool(2), norm])


def make_model(classes: int, rnn: bool, momentum: float) -> N.Sequence:
    """From bytes `[batch, rows, columns]` to logits."""
    if rnn:
        body = [
            N.Flatten(outdim=3),  # the GRU reads one row of the feature maps at each step
            N.Dropout(0.2),
            N.CudnnRNN(128, rnn_mode="gru", num_layers=2, dropout=0.2, return_sequences=False),
        ]
    else:
        body = [
            convolution(64, momentum),
            N.Flatten(),
            N.Dropout(0.3),
            N.Dense(256, b_init=None),
            N.BatchNorm(activation="relu", momentum=momentum),
            N.Dropout(0.3),
        ]
    scale = N.Lambda(lambda pixels: K.cast(pixels, "float32")[..., None] / 255)
    return N.Sequence([scale, convolution(32, momentum), *body, N.Dense(classes)])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder laid out as MNIST's")
    parser.add_argument("--rnn", action="store_true", help="one convolution and a two-layer GRU")
    parser.add_argument("--epochs", type=int, help="by default 10, or 4 with --rnn")
    parser.add_argument("--output", type=Path, default=Path("out"), help="a folder")
    parser.add_argument("--resume", action="store_true", help="carry on from the last checkpoint")
    parser.add_argument("--quick", action="store_true", help="two epochs of 1,200 images")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    epochs = options.epochs or (2 if options.quick else 4 if options.rnn else 10)
    limit, batch_size = (1200, 32) if options.quick else (None, 128)
    images, classes = read_split(options.data, "train", limit)
    held_out = round(len(images) * VALIDATION_SHARE)
    labels = FASHION_CLASSES if options.data == FASHION else list(range(int(classes.max()) + 1))

    # A quick run has too few steps for slow batch-norm averages to settle.
    model = make_model(len(labels), options.rnn, momentum=0.8 if options.quick else 0.99)
    X = K.placeholder((None, *images.shape[1:]), "uint8", name="images")
    y = K.placeholder((None,), "int64", name="classes")
    logits = model(X)
    loss = K.identity(K.losses.sparse_softmax_cross_entropy(y, logits), name="loss")
    accuracy = K.metrics.categorical_accuracy(y, logits, name="accuracy")
    confusion = K.metrics.confusion_matrix(y, logits, labels)
    steps = epochs * -(-(len(images) - held_out) // batch_size)
    schedule = K.schedules.warmup_cosine(PEAK_RATE, round(WARM_UP * steps), steps)
    # One step ahead, so that the first update's rate is above 0.
    optimizer = K.optimizers.AdamW(lambda step: schedule(step + 1), weight_decay=0.05, clipnorm=5.0)
    updates = optimizer.minimize(loss)
    step = K.function([X, y], [loss, accuracy, optimizer.norm], updates, training=True)
    score = K.function([X, y], [loss, accuracy, confusion], training=False)

    name = "gru" if options.rnn else "cnn"
    picture = options.output / f"{name}.png" if importlib.util.find_spec("matplotlib") else None
    loop = training.MainLoop(batch_size, seed=1, shuffle_level=2, labels=labels)
    loop.set_train_task(step, (images[:-held_out], classes[:-held_out]), epoch=epochs)
    loop.set_valid_task(score, (images[-held_out:], classes[-held_out:]))
    loop.set_eval_task(score, read_split(options.data, "t10k", limit), name="test")
    loop.set_checkpoint(options.output / f"{name}.nnops", model, max_checkpoint=3)
    loop.set_callbacks(
        training.NaNDetector(patience=3),
        training.EarlyStopPatience("valid", accuracy, patience=4),
        training.CheckpointEpoch("train"),
        training.EpochSummary(save_path=picture, log=False),
    )
    loop.run(resume=options.resume)
    if loop.stop_reason == "interrupted":
        sys.exit("Carry on with --resume")
    print(f"Test accuracy: {loop.history['test']['accuracy'][0]:.4f}")


if __name__ == "__main__":
    main()
