"""LSTM and GRU layers on the CPU. Sizes are (batch, time, inputs, units)."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

import numpy as np

from benchmarks import harness, processes
from benchmarks.harness import Options, Peers, Table, Times, factor, ms, take_turns
from benchmarks.rnn_peers import Case, Size
from nnops import backend as K

MAIN = [Size(32, 100, 64, 128), Size(64, 100, 256, 512)]
ODD = [Size(31, 100, 67, 131), Size(61, 100, 250, 499)]
STREAM = [Size(1, 100, 64, 128)]


def run(options: Options) -> Iterator[Table]:
    if not options.quick:
        harness.tensorflow(options.threads)
    yield inference("RNN inference", MAIN, options)
    yield inference("RNN inference, odd sizes", ODD, options)
    yield inference("RNN inference, one stream", STREAM, options)


def with_matmul_rate(peers: Peers, rounds: int, warm_ups: int) -> tuple[Times, float]:
    """The peers' times, and the FLOP/s of PyTorch or the kernel, if faster, on a large product.

    The products take their turns too, since a machine's speed drifts during a run.
    """
    import torch

    a = np.random.default_rng(0).standard_normal((1536, 1536), np.float32)
    tensor, x = torch.from_numpy(a), K.placeholder(a.shape)
    product = K.function(x, K.matmul(x, K.variable(a)), engine="exact")
    products = {"mm": lambda: tensor @ tensor, "kernel mm": lambda: product(a)}
    times = take_turns({**peers, **products}, rounds, warm_ups)
    return times, 2 * len(a) ** 3 / min(map(times.pop, products))


def share(flops: float, seconds: float, rate: float) -> str:
    return f"{flops / seconds / rate:.0%} of {rate / 1e9:.0f}"


def cases(sizes: Sequence[Size], options: Options) -> list[Case]:
    modes = ("lstm", "gru")
    return options.chosen(Case(mode, size, options.threads) for mode in modes for size in sizes)


def add_row(table: Table, label: str, times: Times, over: Times, used: str) -> Times:
    """Add the times, and nnops's speed over each of `over`. Gives those ratios."""
    gains = {name: seconds / times["nnops"] for name, seconds in over.items()}
    table.columns = ["ms", *times, *(f"over {name}" for name in over), "share of matmul GFLOP/s"]
    table.add(label, *map(ms, times.values()), *map(factor, gains.values()), used)
    return gains


def mean_gains(rows: Sequence[Times]) -> str:
    means = {name: geometric_mean(row[name] for row in rows) for name in (rows or [{}])[0]}
    return f"Geometric mean: {', '.join(f'{factor(v)} over {k}' for k, v in means.items())}."


def inference(title: str, sizes: Sequence[Size], options: Options) -> Table:
    table, gains = Table(title, []), []
    with processes.baseline(options) as baseline:
        for case in cases(sizes, options):
            peers = {"nnops": case.nnops_infer(), "ONNX Runtime": case.onnx_infer()}
            if not options.quick:
                peers |= {"PyTorch": case.torch_infer(), "Keras": case.keras_infer()}
            peers |= baseline(Case.nnops_infer, case)
            harness.check_agreement(peers, atol=1e-4)
            times, rate = with_matmul_rate(peers, options.rounds, 1)
            over = {name: times[name] for name in ("ONNX Runtime", "baseline") if name in times}
            used = share(case.forward_flops, times["nnops"], rate)
            gains.append(add_row(table, case.label, times, over, used))
            if sizes is MAIN:
                table.bars[case.label] = times
    table.note = mean_gains(gains)
    return table
