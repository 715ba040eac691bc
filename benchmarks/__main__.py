"""Measure quantplan beside the copy, torch eager and torch.compile, and print Markdown tables."""

import argparse
import json
import os
import re
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from rich.console import Console
from rich.progress import track

from benchmarks import decode_step, overhead, throughput
from benchmarks.report import report


def describe_machine(device: str) -> str:
    cpu = f"{len(os.sched_getaffinity(0))} {get_host_cpu_name()} cores"
    hardware = cpu if device == "cpu" else f"{torch.cuda.get_device_name()} with {cpu}"
    return f"{hardware}, torch {torch.__version__}, {date.today()}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help='only cases whose family and name match, or "host", or "decode step"',
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes most of the time"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures")
    options = parser.parse_args()

    run = {"device": options.device, "machine": describe_machine(options.device)}
    run |= {"overhead": [], "decode step": [], "throughput": []}

    def record(section: str, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            run[section].append(row)
            if options.json:
                options.json.write_text(json.dumps(run))

    if re.search(options.only, "host"):
        record("overhead", overhead.measure(options.device))
    if re.search(options.only, "decode step") and options.device == "cuda":
        record("decode step", decode_step.measure())
        torch.cuda.empty_cache()
    rows = throughput.measure(
        options.device, options.only, compile_=options.device == "cuda" and not options.no_compile
    )
    total = len(throughput.cases(options.device, options.only))
    record("throughput", track(rows, "Timing", total, auto_refresh=False, console=Console(stderr=True)))
    print(report(run))
    if wrong := [row["name"] for row in run["throughput"] if not row["right"]]:
        raise SystemExit(f"Wrong results: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
