"""Draw a model's tokens a second in vLLM, beside its dense kernels, Marlin and Machete, from published results."""

import argparse
import csv
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import RESULTS

ENGINES = {  # each one's label and colour
    "dense": ("dense bf16", "#444444"),
    "Marlin": ("Marlin", "#888888"),
    "Machete": ("Machete", "#bbbbbb"),
    "u4": ("quantplan", "#0072b2"),
    "u4 with s8": ("quantplan, with s8", "#009e73"),
}


def draw(rows: list[dict[str, str]]) -> Figure:
    speeds = {tuple(row["case"].rsplit(", ", 1)): float(row["tokens/s"]) for row in rows}
    workloads = dict.fromkeys(workload for workload, _ in speeds)
    labels, colours = zip(*ENGINES.values(), strict=True)
    figure = Figure((11, 2.8), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(workloads), sharey=True), workloads, strict=True):
        own = [speeds[workload, engine] for engine in ENGINES]
        axes.bar_label(axes.barh(labels, own, color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=workload, xticks=[], xlim=(0, 1.3 * max(own)), ylim=(len(own) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Tokens a second in vLLM, for Llama-8B's sizes in u4")
    figure.supxlabel(f"{rows[0]['machine']}, {rows[0]['date']}", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("chart", type=Path, help="such as docs/speed.svg")
    parser.add_argument("--results", type=Path, default=RESULTS / "h200", metavar="FOLDER", help="a card's results")
    given = parser.parse_args()
    if not (file := given.results / "vllm.csv").exists():
        parser.error(f"there is no {file}: publish a run of that section first")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw([*csv.DictReader(file.read_text(encoding="utf-8").splitlines())]).savefig(given.chart)


if __name__ == "__main__":
    main()
