"""What every suite shares: fair timing and Markdown tables."""

import functools
import importlib.metadata
import platform
import re
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from nnops import kernels

Call = Callable[[], Any]
Times = dict[str, float]

SPEED = "Speed"
TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.15  # the previous peer's threads may spin on: ONNX Runtime's for 50 ms
_PACKAGES = {
    "numpy": "NumPy",
    "tensorflow": "TensorFlow",
    "keras": "Keras",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
}


@dataclass(frozen=True)
class SelfTimed:
    """A peer that takes its own turn, and gives the seconds of each call in it."""

    call: Call
    turn: Callable[[], list[float]]

    def __call__(self) -> Any:
        return self.call()


Peer = Call | SelfTimed
Peers = Mapping[str, Peer]


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


Row = TypeVar("Row", bound=Labelled)


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    quick: bool = False
    only: str = ""
    baseline: Path | None = None

    def chosen(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if self.only.lower() in row.label.lower()]


@dataclass
class Table:
    """The answer to one question. `corner` heads the labels of the rows."""

    question: str
    corner: str
    rows: dict[str, Mapping[str, str]] = field(default_factory=dict)

    def add(self, label: str, cells: Mapping[str, str]) -> None:
        self.rows[label] = cells

    def compare(self, label: str, times: Times, own: Collection[str] = ()) -> None:
        """Add the times, and the first one's speed over the fastest of those that are not `own`."""
        first, *others = times
        peer = min((name for name in others if name not in (*own, "baseline")), key=times.get)
        speed = f"**{factor(times[peer] / times[first])}** {peer}"
        self.add(label, {name: ms(each) for name, each in times.items()} | {SPEED: speed})

    def __str__(self) -> str:
        names = dict.fromkeys(name for cells in self.rows.values() for name in cells)
        columns = sorted(names, key=SPEED.__eq__)
        lines = [
            [self.corner, *columns],
            ["---", *("---" if name == SPEED else "---:" for name in columns)],
            *(
                [label, *(row.get(name, "") for name in columns)]
                for label, row in self.rows.items()
            ),
        ]
        return "\n".join([f"### {self.question}\n", *(f"| {' | '.join(x)} |" for x in lines)])


def check_agreement(peers: Peers, calls: int = 1, rtol: float = 0, atol: float = 0) -> None:
    """The first `calls` results of every peer must be those of the first peer."""
    (_, wanted), *others = [(name, [call() for _ in range(calls)]) for name, call in peers.items()]
    for name, found in others:
        np.testing.assert_allclose(found, wanted, rtol, atol, err_msg=f"{name} disagrees")


def turn(peer: Peer) -> list[float]:
    """The seconds of each call in one turn."""
    if isinstance(peer, SelfTimed):
        return peer.turn()
    samples, deadline = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < deadline:
        peer()
        samples.append(time.perf_counter() - start)
    return samples


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def take_turns(peers: Peers, rounds: int, warm_ups: int = 2) -> Times:
    """Each peer's median seconds per call. They alternate, so a noisy spell hits them all alike."""
    for call in peers.values():
        for _ in range(warm_ups):
            call()
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, call in peers.items():
            time.sleep(PAUSE_SECONDS)
            samples[name] += turn(call)
    return {name: statistics.median(times) for name, times in samples.items()}


def ms(duration: float) -> str:
    """Seconds as milliseconds, to three figures or the nearest one."""
    return f"{duration * 1e3:,.0f}" if duration >= 0.09995 else f"{duration * 1e3:#.3g}"


def factor(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


@functools.cache
def tensorflow(threads: int) -> Any:
    """TensorFlow, limited to `threads`. Call this before anything runs on it."""
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # a suite traces many small functions, which it warns of
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return tf


def onnx_session(model: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def describe_machine(options: Options) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    isa = kernels.instruction_set() if kernels.available() else "no kernel"
    installed = {(d.name or "").lower(): d.version for d in importlib.metadata.distributions()}
    versions = [f"{name} {installed[key]}" for key, name in _PACKAGES.items() if key in installed]
    return (
        f"Measured on {found[1] if found else platform.machine()} ({isa}) with "
        f"`--threads {options.threads} --rounds {options.rounds}`, and with "
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )
