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
import pkgutil
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import benchmarks
from benchmarks import harness

import nnops


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    modules = {name: importlib.import_module(f"benchmarks.{name}") for name in names}
    suites = {name: module for name, module in modules.items() if hasattr(module, "run")}

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(suites))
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
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(suites)}")

    nnops.configure(threads=arguments.threads)
    options = harness.Options(
        arguments.threads, arguments.rounds, arguments.quick, arguments.only, baseline
    )
    chosen = arguments.suites or [n for n, s in suites.items() if getattr(s, "DEFAULT", True)]
    print(harness.describe_machine(options), flush=True)
    start, tables = time.perf_counter(), []
    for name in chosen:
        for table in suites[name].run(options):
            if table.rows:
                print(f"\n{table}", flush=True)
                tables.append(table)
    if arguments.chart:
        harness.draw_chart(tables, arguments.chart)
    print(f"\nThis run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
