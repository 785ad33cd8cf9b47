"""Gradients of LSTM and GRU layers on the `exact` engine, at the sizes of `rnn.py`."""

from collections.abc import Iterator, Sequence

from benchmarks import harness, processes
from benchmarks.harness import Options, Table
from benchmarks.rnn import MAIN, ODD, add_row, cases, mean_gains, share, with_matmul_rate
from benchmarks.rnn_peers import Case, Size

KERAS = {"Keras graph": False, "Keras XLA": True}


def run(options: Options) -> Iterator[Table]:
    yield training("RNN forward and backward", MAIN, False, options)
    yield training("RNN forward and backward, odd sizes", ODD, False, options)
    if not options.quick:
        yield training("RNN step with Adam", MAIN, True, options)


def training(title: str, sizes: Sequence[Size], adam: bool, options: Options) -> Table:
    table, gains = Table(title, []), []
    with processes.baseline(options) as baseline:
        for case in cases(sizes, options):
            peers = {"nnops": case.nnops_train(adam), "PyTorch": case.torch_train(adam)}
            if not options.quick:
                peers |= {name: case.keras_train(adam, xla) for name, xla in KERAS.items()}
            peers |= baseline(Case.nnops_train, case, adam, "auto")
            harness.check_agreement(peers, rtol=1e-3)
            times, rate = with_matmul_rate(peers, options.rounds, 0)
            over = {name: times[name] for name in ("PyTorch", "baseline") if name in times}
            if not options.quick:
                over["the faster Keras"] = min(times[name] for name in KERAS)
            used = share(case.training_flops, times["nnops"], rate)
            gains.append(add_row(table, case.label, times, over, used))
            if sizes is MAIN and not adam:
                table.bars[case.label] = times
    table.note = mean_gains(gains)
    return table
