"""The steps of `steps.py` on the other two engines."""

from collections.abc import Iterator

from benchmarks import harness, steps
from benchmarks.harness import Options, Table


def run(options: Options) -> Iterator[Table]:
    harness.tensorflow(options.threads)
    nets = steps.MAIN if options.quick else steps.MAIN + steps.ODD
    for engine in ("tensorflow", "torch"):
        yield steps.compare(f"A step with Adam on `{engine}`", nets, engine, engine, options)
