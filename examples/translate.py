"""Translate English number words into digits, with an encoder, a decoder and attention.

The beam search is part of the model, so the saved file translates with none of this code.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import nnops
from nnops import backend as K
from nnops import nnet as N

ONES = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
ONES += " sixteen seventeen eighteen nineteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = ["", *ONES.split(), *TENS.split(), "hundred", "thousand"]  # 0 is padding
END, SYMBOLS = 10, 11  # A target is digits, then END, which also starts the decoder.
MOST_WORDS, MOST_SYMBOLS, BEAM, BATCH_SIZE = 9, 7, 4, 64


def spelled(number: int) -> list[str]:
    for unit, word in (1000, "thousand"), (100, "hundred"):
        if number >= unit:
            return [*spelled(number // unit), word, *spelled(number % unit)]
    if number >= 20:
        return [TENS.split()[number // 10 - 2], *spelled(number % 10)]
    return [WORDS[number]] if number else []


def encoded(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sources = np.zeros((len(numbers), MOST_WORDS), np.int64)
    targets = np.full((len(numbers), MOST_SYMBOLS), END)
    for source, target, number in zip(sources, targets, numbers, strict=True):
        source[: len(spelled(number))] = list(map(WORDS.index, spelled(number)))
        target[: len(str(number))] = list(map(int, str(number)))
    return sources, targets


class Decoder(N.NNOps):
    """One step: from the last symbol and a look at the source to scores for the next."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.state_size = units
        self.embed, self.attend = N.Embedding(SYMBOLS, units), N.Attention("additive")
        self.cell, self.score = N.GRUCell(units, layer_norm=True), N.Dense(SYMBOLS)

    def _apply(self, X: K.Tensor, state: K.Tensor, memory: K.Tensor, real: K.Tensor) -> Any:
        context = self.attend(state, memory, memory_mask=real)
        y, state = self.cell(K.concatenate([self.embed(X), context], axis=-1), state)
        return self.score(y), state


class Translator(N.NNOps):
    """Given `targets`, the scores of their symbols. Otherwise the best translation."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.embed = N.Embedding(len(WORDS), units, mask_zero=True)
        self.encode = N.Bidirectional(N.GRU(units), "sum")
        self.decode = N.RNN(Decoder(units))

    def _apply(self, X: K.Tensor, targets: K.Tensor | None = None) -> K.Tensor:
        memory, real = N.Unmask()(self.encode(self.embed(X))), X > 0
        if targets is None:
            return self._search(K.repeat(memory, BEAM, axis=0), K.repeat(real, BEAM, axis=0))
        previous = K.concatenate([K.ones_like(targets[:, :1]) * END, targets[:, :-1]], axis=1)
        return self.decode(previous, h0=memory[:, 0], memory=memory, real=real)

    def _search(self, memory: K.Tensor, real: K.Tensor) -> K.Tensor:
        """Each source has `BEAM` rows in `memory`, one for each translation under way."""
        rows = K.shape(memory)[0] // BEAM
        only_end = np.where(np.arange(SYMBOLS) == END, 0, -np.inf)

        def extend(beam: dict[str, K.Tensor]) -> dict[str, K.Tensor]:
            last = K.flatten(beam["last"])
            logits, state = self.decode.cell(last, beam["state"], memory=memory, real=real)
            gains = K.reshape(K.log_softmax(logits), (rows, BEAM, SYMBOLS))
            totals = beam["scores"][..., None] + K.where(beam["done"][..., None], only_end, gains)
            scores, best = K.top_k(K.reshape(totals, (rows, BEAM * SYMBOLS)), BEAM)
            parents, last = best // SYMBOLS + BEAM * K.arange(rows)[:, None], best % SYMBOLS
            is_next = K.arange(MOST_SYMBOLS) == beam["step"]
            symbols = K.where(is_next, last[..., None], beam["symbols"][parents])
            return {
                "step": beam["step"] + 1,
                "scores": scores,
                "last": last,
                "done": last == END,
                "state": state[K.flatten(parents)],
                "symbols": K.reshape(symbols, (rows * BEAM, MOST_SYMBOLS)),
            }

        start = {
            "step": 0,
            "scores": K.zeros((rows, 1)) + np.where(np.arange(BEAM), -np.inf, 0),
            "last": K.zeros((rows, BEAM), "int64") + END,
            "done": K.zeros((rows, BEAM), "bool"),
            "state": memory[:, 0],
            "symbols": K.zeros((rows * BEAM, MOST_SYMBOLS), "int64") + END,
        }
        beam = K.while_loop(lambda beam: ~K.all(beam["done"]), extend, start, MOST_SYMBOLS)
        return beam["symbols"][::BEAM]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="numbers below 1,000, in seconds")
    parser.add_argument("--output", type=Path, default=Path("translator.nnops"))
    arguments = parser.parse_args()
    digits, units, steps = (3, 24, 250) if arguments.quick else (6, 64, 1500)
    nnops.configure(engine="exact", seed=0)
    rng = np.random.default_rng(0)
    numbers = np.unique((10 ** rng.uniform(0, digits, 100_000)).astype(int))
    unseen, seen = np.split(rng.permutation(numbers), [200])

    model = Translator(units)
    sources, targets = (K.placeholder((None, None), "int64") for _ in range(2))
    loss = K.losses.sparse_softmax_cross_entropy(targets, model(sources, targets))
    optimizer = K.optimizers.Adam(K.schedules.warmup_cosine(0.01, 20, steps))
    updates = optimizer.get_updates(loss, model.parameters)
    train = K.function([sources, targets], loss, updates, training=True)
    for step in range(1, steps + 1):
        cost = train(*encoded(rng.choice(seen, BATCH_SIZE)))
        if step % (steps // 5) == 0:
            print(f"step {step}: loss {cost:.4f}")

    model(sources)  # A file holds each way in which the model has been called.
    N.serialize(model, arguments.output, override=True)
    words, expected = encoded(unseen)
    found = N.deserialize(arguments.output)(words)
    for number, symbols in zip(unseen[:3], found, strict=False):
        print(*spelled(number), "->", "".join(map(str, symbols[symbols != END])))
    print(f"{np.mean((found == expected).all(axis=1)):.1%} of unseen numbers are right")


if __name__ == "__main__":
    main()
