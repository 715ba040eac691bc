"""Draw the products' speed against the dense one's, from what `python -m benchmarks cuda --json FILE` saved."""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

Curves = dict[str, dict[int, float]]  # by label, the speed-up at each m

STYLES = {
    "NF4": ("#0072b2", "-"),
    "Q4_0": ("#009e73", "-"),
    "Q4_K": ("#d55e00", "-"),
    "bitsandbytes": ("#555555", "--"),
    "torch int4": ("#999999", ":"),
}


def speed_ups(rows: list[dict[str, Any]]) -> dict[str, Curves]:
    shapes: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["family"] == "gemm" and (found := re.fullmatch(r"(\w+) in bf16, (\d+) × (\d+ × \d+)", row["name"])):
            format, m, shape = found.groups()
            for label, time in {format: row["time"], **row["peers"]}.items():
                if label in STYLES:
                    shapes[shape][label][int(m)] = row["peers"]["dense"] / time
    return shapes


def draw(shapes: dict[str, Curves], machine: str) -> Figure:
    figure = Figure((3 * len(shapes) + 0.5, 3.6), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    ticks = [4**power for power in range(7)]
    for panel, (shape, curves) in zip(panels, shapes.items(), strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        for label, (colour, line) in STYLES.items():
            panel.plot(curves[label].keys(), curves[label].values(), line, color=colour, marker=".", label=label)
        panel.set(title=f"n × k = {shape}", xlabel="tokens (m)", xscale="log")
        panel.set_xticks(ticks, map(str, ticks))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="speed, as a multiple of dense bf16 cuBLAS", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.suptitle(machine, fontsize="medium")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_chart", description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path, help="such as gemm.svg")
    options = parser.parse_args()
    run = json.loads(options.figures.read_text())
    if not (shapes := speed_ups(run["throughput"])):
        parser.error(f"{options.figures} has no bf16 products")
    draw(shapes, run["machine"]).savefig(options.chart)


if __name__ == "__main__":
    main()
