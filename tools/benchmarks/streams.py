"""A frame through a stateful GRU, and a chunk through a stream, against ONNX Runtime."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import harness, models, processes
from benchmarks.harness import Call, Options, Table, factor
from benchmarks.models import Net
from nnops import interop
from nnops import nnet as N

FEATURES, LATE = 40, 20_000
GRUS = [Net("stream", (1, 1, FEATURES), (units,)) for units in (32, 75, 128)]


def recogniser() -> N.NNOps:
    convolutions = [N.Conv(64, 5, stride, "causal", activation="relu") for stride in (1, 2)]
    model = N.Sequence([*convolutions, N.GRU(128), N.Dense(29)])
    model(np.zeros((1, 8, FEATURES), np.float32))
    return model


def run(options: Options) -> Iterator[Table]:
    from benchmarks import torch_models

    table = Table("How fast is one step of a stream?", "Call, ms")
    with processes.baseline(options) as baseline:
        for net in options.chosen(GRUS):
            peers = {
                "nnops": models.inference(net),
                "ONNX Runtime": torch_models.onnx_stream(net, options.threads),
                **baseline(models.inference, net),
            }
            harness.check_agreement(peers, calls=5, atol=1e-5)
            times = harness.take_turns(peers, 2 * options.rounds)
            table.compare(f"GRU of {net.sizes[0]} units, 1 frame", times)

    aged, model = Table("Does a stream slow down or grow?", f"After {LATE:,} chunks"), recogniser()
    for frames in 2, 16:
        label = f"Recogniser, {frames} frames"
        chunk = np.random.default_rng(0).standard_normal((1, frames, FEATURES), np.float32)
        early, late = N.Stream(model), N.Stream(model)
        peers = {"nnops": partial(early, chunk), "ONNX Runtime": exported(early, chunk, options)}
        harness.check_agreement(peers, calls=5, atol=1e-4)
        kept = bytes_kept(late, chunk)
        times = harness.take_turns({**peers, "late": partial(late, chunk)}, 2 * options.rounds)
        slowing = f"{factor(times.pop('late') / times['nnops'])} a newer stream's"
        table.compare(label, times)
        aged.add(label, {"Time of a call": slowing, "Growth of the heap, bytes": f"{kept:,}"})
    yield from (table, aged)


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
