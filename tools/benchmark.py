"""Time nnops against its peers, and print Markdown tables.

python tools/benchmark.py                    # every suite that needs only a CPU
python tools/benchmark.py rnn conv           # some suites
python tools/benchmark.py steps --only mlp   # the rows whose label has that text
python tools/benchmark.py rnn_training --quick --baseline ../older-checkout
python tools/benchmark.py --chart docs/benchmarks.svg
"""

import argparse
import importlib
import os
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import harness

import nnops

CPU_SUITES = ["rnn", "rnn_training", "steps", "engines", "encoder", "frame", "lengths", "conv"]
CPU_SUITES += ["start", "memory", "scaling", "loop", "files", "distributed"]
CPU_SUITES += ["cells", "ctc", "streams", "fit", "imports"]
SUITES = [*CPU_SUITES, "gpu", "gpu_exact"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(SUITES))
    parser.add_argument("--threads", type=int, default=nnops.settings.current().threads)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each peer gets")
    parser.add_argument("--chart", type=Path, help="also draw the main rows into this file")
    parser.add_argument("--quick", action="store_true", help="skip slow peers and some rows")
    parser.add_argument("--only", default="", metavar="TEXT", help="pick a suite's rows by label")
    parser.add_argument("--baseline", type=Path, help="another built checkout, as one more peer")
    arguments = parser.parse_args()
    baseline = arguments.baseline and arguments.baseline.resolve()
    if baseline and not list(baseline.glob("nnops/kernels/_native*.so")):
        parser.error(f"{baseline} is not a checkout of nnops with its extension built in place")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(SUITES)}")

    nnops.configure(threads=arguments.threads)
    options = harness.Options(
        arguments.threads, arguments.rounds, arguments.quick, arguments.only, baseline
    )
    print(harness.describe_machine(options), flush=True)
    start, tables = time.perf_counter(), []
    for name in arguments.suites or CPU_SUITES:
        for table in importlib.import_module(f"benchmarks.{name}").run(options):
            if table.rows:
                print(f"\n{table}", flush=True)
                tables.append(table)
    if arguments.chart:
        harness.draw_chart(tables, arguments.chart)
    print(f"\nThis run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
