"""Time and peak memory of an LSTM at ten times the length. Memory is read from Linux's /proc."""

from collections.abc import Iterator

from benchmarks import processes
from benchmarks.harness import Call, Options, Table, factor, ms, take_turns
from benchmarks.rnn_peers import Case, Size

BATCH, INPUTS, UNITS = 32, 64, 128
# At 500 steps most arrays reuse freed memory. From 2,500 they take fresh pages at each call.
SHORT_LENGTHS = 500, 2500


def run(options: Options) -> Iterator[Table]:
    columns = ["", "steps", "ms", "growth", "MB", "growth"]
    table = Table(f"Ten times the length, LSTM ({BATCH}, time, {INPUTS}, {UNITS})", columns)
    for label, training in [("inference", False), ("forward and backward", True)]:
        for length in SHORT_LENGTHS:
            table.add(label, *growth((length, 10 * length), training, options))
    output = BATCH * 5000 * UNITS * 4 / 1e6
    table.note = (
        f"Memory is the rise in a process's peak. At 5,000 steps the output is {output:.0f} MB."
    )
    yield table


def growth(lengths: tuple[int, int], training: bool, options: Options) -> list[str]:
    calls = {str(time): make_call(time, training, options.threads) for time in lengths}
    short, long = take_turns(calls, options.rounds).values()
    with processes.process(options.threads) as ask:
        small, large = ask(peak_bytes, lengths, training, options.threads)
    return [
        f"{lengths[0]:,} to {lengths[1]:,}",
        *(f"{ms(short)} to {ms(long)}", factor(long / short)),
        *(f"{small / 1e6:,.0f} to {large / 1e6:,.0f}", factor(large / small)),
    ]


def make_call(time: int, training: bool, threads: int) -> Call:
    case = Case("lstm", Size(BATCH, time, INPUTS, UNITS), threads)
    return case.nnops_train(adam=False) if training else case.nnops_infer()


def peak_bytes(lengths: tuple[int, int], training: bool, threads: int) -> list[int]:
    """How far a call at each length raises the peak of this process, which must be new."""
    warm_up, *calls = [make_call(time, training, threads) for time in (1, *lengths)]
    warm_up()
    before, rises = processes.memory("VmRSS"), []
    for call in calls:
        call()
        rises.append(processes.memory("VmHWM") - before)
    return rises
