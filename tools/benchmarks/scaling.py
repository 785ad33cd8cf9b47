"""Time and peak memory of an LSTM at ten times the length. Memory is read from Linux's /proc."""

from collections.abc import Iterator

from benchmarks import processes
from benchmarks.harness import Call, Options, Table, ms, take_turns
from benchmarks.rnn_peers import Case, Size

BATCH, INPUTS, UNITS = 32, 64, 128
# At 500 steps most arrays reuse freed memory. From 2,500 they take fresh pages at each call.
SHORT_LENGTHS = 500, 2500


def run(options: Options) -> Iterator[Table]:
    table = Table("How does an RNN scale with the length?", "Work, time steps")
    for work, training in ("Call", False), ("Step", True):
        for length in SHORT_LENGTHS:
            label = f"{work}, {length:,} to {10 * length:,}"
            table.add(label, growth((length, 10 * length), training, options))
    yield table


def growth(lengths: tuple[int, int], training: bool, options: Options) -> dict[str, str]:
    calls = {str(time): make_call(time, training, options.threads) for time in lengths}
    short, long = take_turns(calls, options.rounds, warm_ups=1).values()
    with processes.process(options.threads) as ask:
        small, large = ask(peak_bytes, lengths, training, options.threads)
    return {
        "ms": f"{ms(short)} to {ms(long)}",
        "Growth in time": f"{long / short:.1f}x",
        "MB": f"{small / 1e6:,.0f} to {large / 1e6:,.0f}",
        "Growth in memory": f"{large / small:.1f}x",
    }


def make_call(time: int, training: bool, threads: int) -> Call:
    case = Case("lstm", Size(BATCH, time, INPUTS, UNITS), threads)
    return case.nnops_train("exact") if training else case.nnops_infer()


def peak_bytes(lengths: tuple[int, int], training: bool, threads: int) -> list[int]:
    """How far a call at each length raises the peak of this process, which must be new."""
    warm_up, *calls = [make_call(time, training, threads) for time in (1, *lengths)]
    warm_up()
    before, rises = processes.memory("VmRSS"), []
    for call in calls:
        call()
        rises.append(processes.memory("VmHWM") - before)
    return rises
