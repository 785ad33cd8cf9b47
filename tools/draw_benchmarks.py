"""Draw docs/benchmarks.svg from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
FASTER, SLOWER, GREY = "#00897b", "#e07b00", "#57606a"
SIZES = [(32, 100, 64, 128), (64, 100, 256, 512), (256, 200, 512, 1024)]
RNNS = [f"{mode} {size}" for mode in ("LSTM", "GRU") for size in SIZES[:2]]
GPU_RNNS = [f"{mode} {size}" for mode in ("LSTM", "GRU") for size in SIZES]
NETS = ["MLP (128, 784)", "ConvNet (64, 28, 28, 1)", "Transformer (16, 64, 128)"]
GPU_NETS = [*NETS, "ConvNet (256, 64, 64, 3)", "Transformer (32, 256, 512)"]
# Each panel's rows, under the headings of their tables.
PANELS = {
    "Inference on two CPU cores": {
        "How fast does an RNN predict?": RNNS,
        "How fast do other models predict?": ["ConvNet (128, 28, 28, 1)"],
        "How fast does an imported model run?": ["MiniLM (8, 128)", "ResNet-50 (1, 3, 224, 224)"],
    },
    "Training on two CPU cores": {
        "How fast does an RNN train?": RNNS,
        "How fast do other models train?": NETS,
    },
    "Training on an H200, without TF32": {
        "How fast does an RNN train on a GPU?": GPU_RNNS,
        "How fast do other models train on a GPU?": GPU_NETS,
    },
}


def speed(page: str, question: str, label: str) -> tuple[float, str]:
    """The ratio and the peer in the last cell of a row."""
    section = page.split(f"### {question}\n")[1].split("\n#")[0]
    ((ratio, peer),) = re.findall(
        rf"^\| {re.escape(label)} \|.*\*\*(.*)x\*\* (.*) \|$", section, re.M
    )
    return float(ratio), re.sub("`(.*)`", r"the \1 engine", peer)


def draw_panel(axes: Axes, title: str, rows: dict[str, tuple[float, str]]) -> None:
    for place, (ratio, peer) in enumerate(rows.values()):
        axes.barh(place, ratio - 1, 0.64, left=1, color=FASTER if ratio >= 1 else SLOWER)
        beside = {"textcoords": "offset points", "va": "center"}
        end = max(ratio, 1), place
        axes.annotate(f"{ratio:.2f}x", end, (5, 0), weight="bold", **beside)
        axes.annotate(peer, end, (39, 0), color=GREY, **beside)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(title, loc="left", weight="bold")
    axes.tick_params(length=0, which="both")
    axes.spines[:].set_visible(False)
    axes.set_facecolor("#f6f8fa")


def draw(page: str) -> Figure:
    found = {
        title: {x: speed(page, question, x) for question, labels in tables.items() for x in labels}
        for title, tables in PANELS.items()
    }
    heights = [len(rows) for rows in found.values()]
    figure = Figure(figsize=(8, 0.25 * sum(heights) + 1.6), layout="constrained")
    panels = figure.subplots(len(found), sharex=True, height_ratios=heights)
    for axes, (title, rows) in zip(panels, found.items(), strict=True):
        draw_panel(axes, title, rows)
    ratios = [ratio for rows in found.values() for ratio, _ in rows.values()]
    ticks = [0.7, 1, 1.5, 2, 3, 5]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(*ratios, 0.7) / 1.1, max(ratios) * 2)
    axes.set_xlabel("Speed of the exact engine over its fastest peer (above 1x, nnops is faster)")
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "nnops"}):
        draw(PAGE.read_text()).savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
