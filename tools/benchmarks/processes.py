"""Peers in a process of their own: to run another checkout of nnops, or to measure memory.

Run as a script, this file is that process. It answers pickled calls until its input ends.
"""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nnops
from benchmarks import harness
from benchmarks.harness import Options, Peer, SelfTimed

CHECKOUT = Path(nnops.__file__).parents[1]
_peers: list[Peer] = []


def environment(checkout: Path, threads: int) -> dict[str, str]:
    """For a process that imports nnops from `checkout`, and the benchmarks from here."""
    path = os.pathsep.join(map(str, [checkout, Path(__file__).resolve().parents[1]]))
    return {**os.environ, "PYTHONPATH": path, "NNOPS": f"threads={threads}"}


@contextmanager
def process(threads: int, checkout: Path = CHECKOUT) -> Iterator[Callable[..., Any]]:
    """Gives `ask(function, *arguments)`, which makes that call in one new process."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=checkout,
        env=environment(checkout, threads),
    ) as child:

        def ask(function: Callable[..., Any], *arguments: Any) -> Any:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            if not child.stdout.peek(1):
                raise SystemExit(f"the process that runs {checkout} failed; its error is above")
            return pickle.load(child.stdout)

        yield ask


@contextmanager
def baseline(options: Options) -> Iterator[Callable[..., dict[str, Peer]]]:
    """Gives a function that makes the peer `make(*arguments)` on the baseline, if there is one."""
    if options.baseline is None:
        yield lambda make, *arguments: {}
        return
    with process(options.threads, options.baseline) as ask:

        def peer(make: Callable[..., Peer], *arguments: Any) -> dict[str, Peer]:
            ask(_make, make, arguments)
            return {"baseline": SelfTimed(lambda: ask(_call), lambda: ask(_turn))}

        yield peer


def _make(make: Callable[..., Peer], arguments: tuple[Any, ...]) -> None:
    _peers[:] = [make(*arguments)]


def _call() -> Any:
    return _peers[0]()


def _turn() -> list[float]:
    return harness.turn(_peers[0])


def memory(key: str) -> int:
    """Bytes of this process, from Linux's /proc: `VmRSS` now, or `VmHWM` at its peak."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
