"""A BiLSTM-CRF tagger that finds the words in text whose spaces are gone.

Each letter is tagged as a word's beginning, middle or end, or as a word by itself. The text is the
language reference that Python ships for `help()`, under the Python Software Foundation License.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from nnops import backend as K
from nnops import nnet as N
from nnops import training

BEGIN, MIDDLE, END, ALONE = range(4)


def phrases() -> list[list[str]]:
    text = " ".join(" ".join(topics.values()).lower().split())
    found = dict.fromkeys(re.findall(r"\b[a-z]+(?: [a-z]+){2,9}\b", text))  # each only once
    return [phrase.split() for phrase in found]


def letters(words: list[str]) -> np.ndarray:
    """From 1 to 26, which leaves 0 for the padding."""
    return np.array([ord(letter) - ord("a") + 1 for letter in "".join(words)])


def tags(words: list[str]) -> np.ndarray:
    each = [[BEGIN, *[MIDDLE] * (len(w) - 2), END] if len(w) > 1 else [ALONE] for w in words]
    return np.concatenate(each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/tagger.nnops"))
    parser.add_argument("--quick", action="store_true", help="a small model on a little text")
    options = parser.parse_args()
    count, units, epochs = (1200, 32, 3) if options.quick else (None, 128, 8)
    data = phrases()[:count]
    test, train = data[::10], [words for i, words in enumerate(data) if i % 10]

    embedding = N.Embedding(27, 32, K.initializers.normal(std=1.0), mask_zero=True)
    model = N.Sequence([embedding, N.Bidirectional(N.LSTM(units)), N.Dense(4), N.CRF(4)])
    training.fit(
        model,
        list(map(letters, train)),
        list(map(tags, train)),
        loss="crf",
        optimizer=K.optimizers.Adam(lr=0.01, clipnorm=5.0),
        epochs=epochs,
        engine="exact",
    )
    N.serialize(model, options.output, override=True)

    padded, _ = training.pad_sequences(list(map(letters, test)))
    wanted, _ = training.pad_sequences(list(map(tags, test)))
    found = N.deserialize(options.output)(padded)
    print(f"Tags that are right, on unseen phrases: {np.mean((found == wanted)[padded > 0]):.3f}")
    for words, row in zip(test[-5:], found[-5:], strict=True):
        pairs = zip("".join(words), row, strict=False)
        print("".join(letter + " " * (tag in (END, ALONE)) for letter, tag in pairs))


if __name__ == "__main__":
    main()
