"""What every suite shares: fair timing, Markdown tables and the chart."""

import functools
import importlib.metadata
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from nnops import kernels

Call = Callable[[], Any]
Times = dict[str, float]

TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.03  # lets the previous peer's threads stop spinning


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
    """Rows of text. `bars` maps a label to each peer's seconds, for the rows worth a chart."""

    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    note: str = ""
    bars: dict[str, Times] = field(default_factory=dict)

    def add(self, *cells: str) -> None:
        self.rows.append(cells)

    def compare(self, label: str, times: Times) -> None:
        """Add each peer's time, and nnops's speed over the others. This sets the columns."""
        others = [name for name in times if name != "nnops"]
        self.columns = ["ms", *times, *(f"speed over {name}" for name in others)]
        gains = [factor(times[name] / times["nnops"]) for name in others]
        self.add(label, *map(ms, times.values()), *gains)

    def __str__(self) -> str:
        rule = ["---", *["---:"] * (len(self.columns) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (self.columns, rule, *self.rows)]
        return "\n\n".join(filter(None, [f"### {self.title}", "\n".join(lines), self.note]))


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


def ms(seconds: float) -> str:
    """Milliseconds, to three figures or the nearest one."""
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def factor(ratio: float) -> str:
    return f"{ratio:.2f}x"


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
    # Its threads spin during a run as usual, but not on into the next peer's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def describe_machine(options: Options) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    isa = kernels.instruction_set() if kernels.available() else "no kernel"
    installed = {(d.name or "").lower(): d.version for d in importlib.metadata.distributions()}
    packages = ("numpy", "tensorflow", "keras", "torch", "onnxruntime")
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    return (
        f"{found[1] if found else platform.machine()} ({isa}), {options.threads} threads; "
        f"Python {platform.python_version()}, {versions}. Times are medians."
    )


def draw_chart(tables: Sequence[Table], path: Path) -> None:
    """A panel for each table with `bars`: every peer's time, as a multiple of nnops's."""
    import matplotlib
    from matplotlib.figure import Figure

    charted = [table for table in tables if table.bars]
    if not charted:
        raise SystemExit("none of these suites has rows for a chart")
    heights = [sum(len(times) + 1 for times in table.bars.values()) + 2 for table in charted]
    figure = Figure(figsize=(8, 0.17 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(charted), squeeze=False, height_ratios=heights)[:, 0]
    for panel, table in zip(panels, charted, strict=True):
        top, middles = 0, []
        for times in table.bars.values():
            bars = panel.barh(
                range(top, top + len(times)),
                [seconds / times["nnops"] for seconds in times.values()],
                color=["#1f6feb" if name == "nnops" else "#afb8c1" for name in times],
            )
            labels = [f"{name}, {ms(seconds)} ms" for name, seconds in times.items()]
            panel.bar_label(bars, labels, padding=3, fontsize=8)
            middles.append(top + (len(times) - 1) / 2)
            top += len(times) + 1
        panel.set_yticks(middles, list(table.bars), fontsize=8)
        panel.set_title(table.title, loc="left", fontsize=10, fontweight="bold")
        panel.margins(x=0.3, y=0.02)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("time as a multiple of nnops's (shorter is faster)")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnops"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})
