"""Draw what a model gains over the dense one, and what its 4-bit GEMMs do, from a card's published results."""

import argparse
import csv
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.gemm.targets import four_bit_mean
from benchmarks.report import RESULTS

Rows = list[dict[str, str]]

TABLES = "model", "gemm-bf16-means", "gemm-peers-means"
COLOURS = {"NF4": "#0072b2", "u4": "#009e73", "Q4_K": "#d55e00"}
GREY = "#999999"


def draw_model(axes: Axes, rows: Rows) -> None:
    rows = sorted(rows, key=lambda row: "graph" not in row["case"])
    ours = [float(row["speed over dense"]) for row in rows]
    theirs = [float(row["dense ms"]) / float(row["bitsandbytes ms"]) for row in rows]
    for shift, label, speeds, colour in (-0.2, "quantplan", ours, COLOURS["NF4"]), (0.2, "bitsandbytes", theirs, GREY):
        bars = axes.barh([place + shift for place in range(len(rows))], speeds, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize="small")
    axes.set_yticks(range(len(rows)), [row["case"].replace(" under a CUDA graph", ", CUDA graph") for row in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(title="A Llama of 8B's sizes in NF4", xlabel="speed over the dense bf16 model", xlim=(0, 1.25 * max(ours)))


def draw_gemms(axes: Axes, means: Rows, peers: Rows, card: str) -> None:
    def curve(format: str, column: str) -> tuple[list[int], list[float]]:
        own = [row for row in means if row["case"].split()[0] == format]
        return [int(row["m"]) for row in own], [float(row[column]) for row in own]

    for format, colour in COLOURS.items():
        axes.plot(*curve(format, "mean"), label=format, color=colour, marker=".")
    for peer, style in (("Marlin", "-"), ("Humming", ":")):
        speeds = [float(row["over dense"]) / float(row[f"over {peer}"]) for row in peers]
        axes.plot([int(row["m"]) for row in peers], speeds, style, label=f"{peer}, u4", color="#444444", linewidth=1)
    tokens, speeds = curve("NF4", "bitsandbytes")
    axes.plot(tokens, speeds, label="bitsandbytes, NF4", color=GREY, linewidth=1)
    axes.plot(tokens, [four_bit_mean(card, m) for m in tokens], "k--", linewidth=1, label="target")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title="GEMMs, as the mean over four shapes", xlabel="tokens", xscale="log", ylim=(0, None))
    axes.set_ylabel("speed over dense bf16 cuBLAS")
    ticks = [4**power for power in range(tokens[-1].bit_length() // 2)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())


def draw(model: Rows, means: Rows, peers: Rows, card: str) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 4))
    draw_model(left, model)
    draw_gemms(right, means, peers, card)
    for axes, corner in (left, "lower right"), (right, "upper right"):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc=corner, markerfirst=False, fontsize="small")
    figure.supxlabel(f"{model[0]['machine']}, {model[0]['date']}", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("chart", type=Path, help="such as docs/speed.svg")
    parser.add_argument("--results", type=Path, default=RESULTS / "h100", metavar="FOLDER", help="a card's results")
    given = parser.parse_args()
    files = [given.results / f"{table}.csv" for table in TABLES]
    if missing := [str(file) for file in files if not file.exists()]:
        parser.error(f"there is no {missing[0]}: publish a run of that section first")
    model, means, peers = ([*csv.DictReader(file.read_text(encoding="utf-8").splitlines())] for file in files)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(model, means, peers, given.results.name.upper()).savefig(given.chart)


if __name__ == "__main__":
    main()
