"""A run's figures as Markdown tables, each row beside its target."""

from collections.abc import Iterable
from itertools import groupby
from math import prod
from statistics import median
from typing import Any

from benchmarks.case import GPU_SHAPE

Row = dict[str, Any]
COPY_BYTES = 4 * prod(GPU_SHAPE)  # bf16, read and written


def report(run: dict[str, Any]) -> str:
    parts, every = [run["machine"]], run["throughput"]
    if run["device"] != "cpu":  # the copy comes first in each turn, when the driver may still be clearing freed memory
        every = [row | {"copy": min(one["copy"] for one in every)} for row in every]
    for family, group in groupby(every, lambda row: row["family"]):
        rows = list(group)
        table = _cpu_table(rows) if run["device"] == "cpu" else _gpu_table(rows)
        parts.append(f"### {family}\n\nThe copy took {_us(median(row['copy'] for row in rows))} µs.\n\n{table}")
    if steps := run["decode step"]:
        rows = [[str(r["tokens"]), _us(r["dense"]), _us(r["time"]), f"{r['dense'] / r['time']:.2f}×"] for r in steps]
        parts.append(f"### Decode step\n\n{_table(['Tokens', 'Dense µs', 'NF4 µs', 'Speed-up'], rows)}")
    if run["overhead"]:
        rows = [
            [r["name"], _us(r["time"]), _us(r["limit"]), _verdict(r["time"] > (r["limit"] or 1e99))]
            for r in run["overhead"]
        ]
        parts.append(f"### Host time\n\n{_table(['Call', 'µs', 'Target', 'Met'], rows)}")
    return "\n\n".join(parts)


def _gpu_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        share = row["bytes"] / row["time"] / (COPY_BYTES / row["copy"])
        missed = share < (row["target"] or 0) or _wrong_or_behind(row)
        return [f"{share:.0%}", _targets(row, f"{row['target']:.0%}" if row["target"] else ""), _verdict(missed)]

    return _throughput_table(rows, ["Of copy bandwidth", "Target", "Met"], map(cells, rows))


def _cpu_table(rows: list[Row]) -> str:
    times = {row["name"]: row["time"] for row in rows}

    def cells(row: Row) -> list[str]:
        in_f32 = row["name"].replace(" bf16", " f32").replace(" f16", " f32")
        target, limit = f"{row['target']}×" if row["target"] else "", (row["target"] or 1e99) * row["copy"]
        if row["target"] and in_f32 != row["name"] and in_f32 in times:
            target, limit = "f32's time", times[in_f32]
        return [
            f"{row['time'] / row['copy']:.2f}×",
            _targets(row, target),
            _verdict(row["time"] > limit or _wrong_or_behind(row)),
        ]

    return _throughput_table(rows, ["Of the copy's time", "Target", "Met"], map(cells, rows))


def _throughput_table(rows: list[Row], headings: list[str], cells: Iterable[list[str]]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers"]))
    lines = [
        [row["name"], _us(row["time"]), *(_us(row["peers"].get(peer)) for peer in peers), *more]
        for row, more in zip(rows, cells, strict=True)
    ]
    return _table(["Case", "µs", *peers, *headings], lines)


def _targets(row: Row, of_copy: str) -> str:
    """The target beside the copy, and the most time beside each peer that has one."""
    margins = [(peer, margin) for peer, margin in row["margins"].items() if peer == "any" or peer in row["peers"]]
    return "; ".join(filter(None, [of_copy, *(f"{margin:.3g}× {peer}" for peer, margin in margins)]))


def _wrong_or_behind(row: Row) -> bool:
    margins = row["margins"]
    return not row["right"] or any(
        row["time"] > time * margins.get(peer, margins.get("any", 1e99)) for peer, time in row["peers"].items()
    )


def _us(time: float | None) -> str:
    return "" if time is None else f"{time:,.{1 if time < 100 else 0}f}"


def _verdict(missed: bool) -> str:
    return "**no**" if missed else "yes"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))
