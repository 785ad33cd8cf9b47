"""A chunk through a stream, early in a sequence and late in it, against ONNX Runtime."""

import tracemalloc
from collections.abc import Iterator

import numpy as np

from benchmarks import harness
from benchmarks.harness import Call, Options, Table, factor, ms
from nnops import interop
from nnops import nnet as N

FEATURES, LATE = 40, 20_000


def recogniser() -> N.NNOps:
    convolutions = [N.Conv(64, 5, stride, "causal", activation="relu") for stride in (1, 2)]
    model = N.Sequence([*convolutions, N.GRU(128), N.Dense(29)])
    model(np.zeros((1, 8, FEATURES), np.float32))
    return model


def run(options: Options) -> Iterator[Table]:
    columns = ["frames", "ms, early", "ms, late", "bytes kept", "speed over ONNX Runtime"]
    table = Table("A chunk through two causal convolutions, a GRU and a Dense", columns)
    table.note = (
        f"Late is after {LATE:,} chunks. Bytes kept is the growth of the heap over the last "
        "tenth of them. ONNX Runtime runs the exported stream."
    )
    model = recogniser()
    for frames in 2, 16:
        chunk = np.random.default_rng(0).standard_normal((1, frames, FEATURES), np.float32)
        early, late = N.Stream(model), N.Stream(model)
        peers = {"nnops": lambda s=early, x=chunk: s(x), "onnx": exported(early, chunk, options)}
        harness.check_agreement(peers, calls=5, atol=1e-4)
        kept = bytes_kept(late, chunk)
        times = harness.take_turns({**peers, "late": lambda s=late, x=chunk: s(x)}, options.rounds)
        gain = factor(times["onnx"] / times["nnops"])
        table.add(str(frames), ms(times["nnops"]), ms(times["late"]), f"{kept:,}", gain)
    yield table


def bytes_kept(stream: N.Stream, chunk: np.ndarray) -> int:
    for count in range(LATE):
        if count == LATE * 9 // 10:
            tracemalloc.start()
        stream(chunk)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


def exported(stream: N.Stream, chunk: np.ndarray, options: Options) -> Call:
    stream.step(chunk)
    session = harness.onnx_session(interop.export_onnx(stream).SerializeToString(), options.threads)
    names = [output.name.removesuffix("_next") for output in session.get_outputs()[1:]]
    feed = {"x": chunk}

    def call() -> np.ndarray:
        y, *state = session.run(None, feed)
        feed.update(zip(names, state, strict=True))
        return y

    return call
