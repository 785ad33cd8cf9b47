"""Inference of LSTM and GRU layers. Sizes are (batch, time, inputs, units)."""

from collections.abc import Iterator

from benchmarks import harness, processes
from benchmarks.harness import Options, Table
from benchmarks.rnn_peers import Case, Size

SIZES = [Size(32, 100, 64, 128), Size(31, 100, 67, 131), Size(64, 100, 256, 512)]
ONE_ROW = Size(1, 100, 64, 128)


def cases(sizes: list[Size], options: Options) -> list[Case]:
    modes = ("lstm", "gru")
    return options.chosen(Case(mode, size, options.threads) for mode in modes for size in sizes)


def run(options: Options) -> Iterator[Table]:
    if not options.quick:
        harness.tensorflow(options.threads)
    table = Table("How fast does an RNN predict?", "Call, ms")
    with processes.baseline(options) as baseline:
        for case in cases([ONE_ROW, *SIZES], options):
            peers = {"nnops": case.nnops_infer(), "ONNX Runtime": case.onnx_infer()}
            if not options.quick:
                peers |= {"PyTorch": case.torch_infer(), "Keras": case.keras_infer()}
            peers |= baseline(Case.nnops_infer, case)
            harness.check_agreement(peers, atol=1e-4)
            table.compare(case.label, harness.take_turns(peers, 2 * options.rounds, warm_ups=1))
    yield table
