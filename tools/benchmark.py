"""Time nnops against its peers, and print the tables of docs/benchmarks.md.

python tools/benchmark.py                    # every suite that needs only a CPU
python tools/benchmark.py rnn steps          # some suites
python tools/benchmark.py steps --only mlp   # the rows whose label has that text
python tools/benchmark.py rnn_training --quick --baseline ../older-checkout

That page gives each table's method, under the same heading.
"""

import argparse
import importlib
import os
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import harness

import nnops

CPU_SUITES = [
    *("rnn", "inference", "imports", "streams", "rnn_training", "steps", "cells", "ctc"),
    *("fit", "distributed", "lengths", "start", "files", "memory", "scaling"),
]
SUITES = [*CPU_SUITES, "gpu"]
RUN_WHOLE = {"cells", "fit", "distributed", "start", "files", "scaling"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(SUITES))
    parser.add_argument("--threads", type=int, default=nnops.settings.current().threads)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each peer gets")
    parser.add_argument("--quick", action="store_true", help="skip slow peers and some rows")
    parser.add_argument("--only", default="", metavar="TEXT", help="pick a suite's rows by label")
    parser.add_argument("--baseline", type=Path, help="another built checkout, as one more column")
    arguments = parser.parse_args()
    baseline = arguments.baseline and arguments.baseline.resolve()
    if baseline and not list(baseline.glob("nnops/kernels/_native*.so")):
        parser.error(f"{baseline} is not a checkout of nnops with its extension built in place")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    suites = arguments.suites or CPU_SUITES
    if arguments.only and (whole := RUN_WHOLE.intersection(suites)):
        parser.error(f"--only cannot pick rows of {', '.join(sorted(whole))}; name other suites")

    nnops.configure(threads=arguments.threads)
    options = harness.Options(
        arguments.threads, arguments.rounds, arguments.quick, arguments.only, baseline
    )
    print(harness.describe_machine(options), flush=True)
    start = time.perf_counter()
    for name in suites:
        for table in importlib.import_module(f"benchmarks.{name}").run(options):
            if table.rows:
                print(f"\n{table}", flush=True)
    print(f"\nThis run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
