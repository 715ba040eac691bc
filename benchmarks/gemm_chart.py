"""Draw the 4-bit GEMMs' speed over dense against m, with its target, from the published geometric means."""

import argparse
import csv
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.gemm.targets import four_bit_mean
from benchmarks.report import RESULTS

CURVES = {  # the rows' format, the column, and the style
    "NF4": ("NF4", "mean", {"color": "#0072b2", "marker": "."}),
    "Q4_0": ("Q4_0", "mean", {"color": "#009e73", "marker": "."}),
    "Q4_K": ("Q4_K", "mean", {"color": "#d55e00", "marker": "."}),
    "bitsandbytes, NF4": ("NF4", "bitsandbytes", {"color": "#555555", "linewidth": 1}),
    "torch, int4": ("NF4", "torch int4", {"color": "#aaaaaa", "linewidth": 1}),
}


def draw(rows: list[dict[str, str]], card: str) -> Figure:
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=0.6)
    for label, (format, column, style) in CURVES.items():
        if curve := {int(row["m"]): float(row[column]) for row in rows if format in row["case"] and row.get(column)}:
            axes.plot(curve.keys(), curve.values(), label=label, **style)
    tokens = sorted({int(row["m"]) for row in rows})
    if four_bit_mean(card, 1):
        axes.plot(tokens, [four_bit_mean(card, m) for m in tokens], "k--", linewidth=1, label="target")
    ticks = [2**power for power in range(tokens[-1].bit_length())]
    axes.set(xlabel="tokens (m)", xscale="log", ylabel="speed over dense bf16 cuBLAS", ylim=(0, None))
    axes.set_title(f"Geometric mean over four shapes\n{rows[0]['machine']}, {rows[0]['date']}", fontsize="medium")
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_chart", description=__doc__)
    parser.add_argument("chart", type=Path, help="such as docs/gemm.svg")
    parser.add_argument("--results", type=Path, default=RESULTS / "h100", metavar="FOLDER", help="a card's results")
    given = parser.parse_args()
    if not (means := given.results / "gemm-bf16-means.csv").exists():
        parser.error(f"there is no {means}: publish a run of the gemm-bf16 section first")
    figure = draw([*csv.DictReader(means.read_text(encoding="utf-8").splitlines())], given.results.name.upper())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(given.chart)


if __name__ == "__main__":
    main()
