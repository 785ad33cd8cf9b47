"""Adam steps of LSTM and GRU layers, at the sizes of `rnn.py`."""

from collections.abc import Iterator

from benchmarks import harness, processes
from benchmarks.harness import Options, Table
from benchmarks.rnn import SIZES, cases
from benchmarks.rnn_peers import Case

KERAS = {"Keras": False, "Keras with XLA": True}


def run(options: Options) -> Iterator[Table]:
    engines = () if options.quick else ("tensorflow",)
    if engines:
        harness.tensorflow(options.threads)
    table = Table("How fast does an RNN train?", "Step, ms")
    with processes.baseline(options) as baseline:
        for case in cases(SIZES, options):
            own = {f"`{name}`": case.nnops_train(name) for name in ("exact", *engines)}
            peers = {**own, "PyTorch": case.torch_train()}
            if not options.quick:
                peers |= {name: case.keras_train(xla) for name, xla in KERAS.items()}
            peers |= baseline(Case.nnops_train, case, "exact")
            harness.check_agreement(peers, rtol=1e-3)
            table.compare(case.label, harness.take_turns(peers, options.rounds, warm_ups=0), own)
    yield table
