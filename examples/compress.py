"""Compress a file with an LSTM that learns as it reads.

    python examples/compress.py pack README.md readme.lstm
    NNOPS=gpu python examples/compress.py pack README.md same.lstm
    NNOPS=threads=1 NNOPS_ISA=generic python examples/compress.py unpack readme.lstm readme.md

The model gives each next byte a probability, and an arithmetic coder spends fewer bits on likelier
bytes. No weights are stored: unpacking trains the same model again on the bytes as they come out.
One different bit in one weight would garble all that follows, so this needs the `exact` engine.
"""

import argparse
import lzma
import struct
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nnops
from nnops import backend as K
from nnops import kernels
from nnops import nnet as N

MODEL_VERSION = 1  # a change to the model or the coder needs a new one
VERSIONS = (MODEL_VERSION, kernels.ARITHMETIC_VERSION, kernels.TRAINING_VERSION)
MAGIC = b"NNLZ"
HEADER = struct.Struct("<3BQI")  # the versions, and the original's size and CRC-32

PARTS = 16  # the file is cut into this many, which make the rows of a batch
WINDOW = 8  # bytes of each part between two training steps
UNITS = 128
CONTEXTS = (2, 3, 4, 6, 10, 20)  # lengths at which to look for an earlier match
NO_GUESS = 256


class Matches:
    """For each length in `CONTEXTS`, the byte that followed when that context last occurred."""

    def __init__(self) -> None:
        factors = np.random.RandomState(0).randint(2**64, size=(max(CONTEXTS), 1), dtype=np.uint64)
        self.factors = factors * (np.arange(len(factors))[::-1, None] < CONTEXTS)
        self.recent = np.zeros((PARTS, len(factors)), np.uint64)
        self.table = np.zeros(2**24, np.int32)  # 16 more bits of the hash, above the byte
        self.slots = self.checks = np.zeros((PARTS, len(CONTEXTS)), np.int64)

    def advance(self, column: np.ndarray) -> np.ndarray:
        """Take each part's next byte, and give the guesses at the one after."""
        self.table[self.slots.ravel()] = (self.checks << 8 | column[:, None]).ravel()
        self.recent[:, :-1], self.recent[:, -1] = self.recent[:, 1:], column
        hashes = ((self.recent + 1) @ self.factors >> 24).astype(np.int64)
        self.slots, self.checks = hashes >> 16, hashes & 0xFFFF
        found = self.table[self.slots]
        return np.where(found >> 8 == self.checks, found & 255, NO_GUESS)


def build() -> tuple[K.Function, K.Function]:
    """`predict(clues, h, c)` gives the bytes' counts and the next state. `learn` takes a step."""
    nnops.configure(engine="exact", floatX="float32", seed=0)
    clues = K.placeholder((PARTS, None, 1 + len(CONTEXTS)), "int64")  # the last byte, the guesses
    h, c = K.placeholder((1, PARTS, UNITS)), K.placeholder((1, PARTS, UNITS))
    guesses = clues[..., 1:]
    agreement = K.equal(guesses[..., None], guesses[..., None, :]) & (guesses[..., None] < NO_GUESS)
    embedded = N.Embedding(257, 16, K.initializers.uniform(-1, 1))(clues)
    features = [K.flatten(embedded, 3), K.flatten(K.cast(agreement, "float32"), 3)]
    y, *state = N.LSTM(UNITS, return_states=True)(K.concatenate(features, -1), h0=h, c0=c)
    # The LSTM scores every byte, and also says how far to trust each guess.
    trust = N.Dense(len(CONTEXTS), b_init=1.0)(y)
    votes = K.matmul(trust[..., None, :], K.one_hot(guesses, 257)[..., :256])[..., 0, :]
    logits = N.Dense(256)(y) + votes
    counts = K.cast(K.softmax(logits[:, 0]) * 2**22, "int64") + 1

    targets = K.placeholder((PARTS, None), "int64")
    loss = K.losses.sparse_softmax_cross_entropy(targets, logits)
    steps = K.variable(0.0)
    optimizer = K.optimizers.Adam(0.02 / K.sqrt(1 + steps / 50), beta1=0.5, clipnorm=1.0)
    updates = [*optimizer.minimize(loss), (steps, steps + 1)]
    learn = K.function([clues, h, c, targets], [], updates, training=True)
    return K.function([clues, h, c], [counts, *state]), learn


def read_through(size: int, code: Callable[[int, np.ndarray], int]) -> None:
    """The loop that both directions share. `code(position, bounds)` gives the byte that is there.

    Byte `b` owns the share of the coder's range from `bounds[b]` to `bounds[b + 1]`.
    """
    (predict, learn), matches = build(), Matches()
    length = -(-size // PARTS)
    clues = np.zeros((PARTS, WINDOW, 1 + len(CONTEXTS)), np.int64)
    targets, bounds = np.zeros((PARTS, WINDOW), np.int64), np.zeros((PARTS, 257), np.int64)
    start = state = [np.zeros((1, PARTS, UNITS), np.float32)] * 2
    column = np.zeros(PARTS, np.int64)
    for step in range(length):
        t = step % WINDOW
        clues[:, t, 0], clues[:, t, 1:] = column, matches.advance(column)
        counts, *state = predict(clues[:, t : t + 1], *state)
        np.cumsum(counts, axis=1, out=bounds[:, 1:])
        for part, position in enumerate(range(step, size, length)):
            column[part] = code(position, bounds[part])
        targets[:, t] = column
        if t == WINDOW - 1:
            learn(clues, *start, targets)
            start = state


# The coder narrows an interval within [0, 1), and the output is a number inside the last one.
# Only the interval's lowest 48 bits are held; the bytes above those have been written or read.
FULL, REFILL_BELOW = 1 << 48, 1 << 40


def encode(data: bytes) -> bytes:
    output, low, width = bytearray(), 0, FULL

    def code(position: int, bounds: np.ndarray) -> int:
        nonlocal low, width
        byte, unit = data[position], width // bounds.item(256)
        low += unit * bounds.item(byte)
        width = unit * (bounds.item(byte + 1) - bounds.item(byte))
        carry, low = divmod(low, FULL)
        last = len(output)
        while carry:
            last -= 1
            carry, output[last] = divmod(output[last] + 1, 256)
        while width < REFILL_BELOW:
            output.append(low >> 40)
            low, width = (low << 8) % FULL, width << 8
        return byte

    read_through(len(data), code)
    return bytes(output) + low.to_bytes(6)


def decode(coded: bytes, size: int) -> bytes:
    data, rest = bytearray(size), iter(coded[6:])
    offset, width = int.from_bytes(coded[:6]), FULL  # the number, less the interval's low end

    def code(position: int, bounds: np.ndarray) -> int:
        nonlocal offset, width
        unit = width // bounds.item(256)
        byte = int(bounds.searchsorted(offset // unit, "right")) - 1
        if byte > 255:
            raise ValueError("it decodes to other bytes than were packed")
        offset -= unit * bounds.item(byte)
        width = unit * (bounds.item(byte + 1) - bounds.item(byte))
        while width < REFILL_BELOW:
            offset, width = offset << 8 | next(rest, 0), width << 8
        data[position] = byte
        return byte

    read_through(size, code)
    return bytes(data)


def pack(data: bytes) -> bytes:
    body = HEADER.pack(*VERSIONS, len(data), zlib.crc32(data)) + encode(data)
    return MAGIC + zlib.crc32(body).to_bytes(4) + body


def unpack(packed: bytes) -> bytes:
    magic, checksum, body = packed[:4], packed[4:8], packed[8:]
    if magic != MAGIC:
        raise ValueError("it was not packed by this program")
    if len(body) < HEADER.size or zlib.crc32(body).to_bytes(4) != checksum:
        raise ValueError("it is damaged or cut short")
    *versions, size, original_checksum = HEADER.unpack_from(body)
    if tuple(versions) != VERSIONS:
        raise ValueError(
            f"its versions of the model, arithmetic and training are {tuple(versions)}, and here "
            f"they are {VERSIONS}; use the release of nnops that packed it"
        )
    data = decode(body[HEADER.size :], size)
    if zlib.crc32(data) != original_checksum:
        raise ValueError("it decodes to other bytes than were packed")
    return data


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["pack", "unpack"])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, help="a new file")
    options = parser.parse_args()
    if options.target.exists() or not options.target.parent.is_dir():
        parser.error(f"{options.target} must be a new file in a folder that exists")

    start = time.perf_counter()
    try:
        given = options.source.read_bytes()
        result = pack(given) if options.command == "pack" else unpack(given)
        with options.target.open("xb") as file:
            file.write(result)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot {options.command} {options.source}: {error}")
    seconds, settings = time.perf_counter() - start, nnops.settings.current()
    cpu = f"{kernels.instruction_set()}, threads={settings.threads}"
    where = "gpu" if settings.device == "gpu" else cpu
    print(f"{len(given):,} bytes became {len(result):,} in {seconds:.1f} s ({where})")
    if options.command == "pack":
        print(f"xz -9e gives {len(lzma.compress(given, preset=9 | lzma.PRESET_EXTREME)):,}")


if __name__ == "__main__":
    main()
