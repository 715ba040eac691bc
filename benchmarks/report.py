"""Print a saved run, or publish its complete sections as CSV files, which replace those sections' alone."""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.rows import Row
from benchmarks.sections import Run

RESULTS = Path(__file__).with_name("results")
_LAST = "target", "met", "faults", "notes"


def tables(run: Run) -> str:
    every = {table: rows for name in run["sections"] for table, rows in _tables_of(run, name).items()}
    return "\n\n".join(_markdown(table, every[table]) for table in sorted(every, key=lambda one: "means" in one))


def summary(run: Run) -> str:
    def counts(name: str, section: dict[str, Any]) -> Row:
        met = [row["met"] for row in section["rows"]]
        return {"section": name, "rows": len(met), "targets met": met.count("yes"), "missed": met.count("no")}

    return _markdown(f"{run.get('machine')}, {run['date']}", [counts(*each) for each in run["sections"].items()])


def faults(run: Run) -> list[str]:
    """Sections that failed, and results of ours that were wrong or did not come."""
    sections = run["sections"].items()
    failed = [f"{name}: {section['failure']}" for name, section in sections if "failure" in section]
    return failed + [f"{row['case']}: {row['faults']}" for _, one in sections for row in one["rows"] if row["faults"]]


def publish(run: Run, results: Path = RESULTS) -> list[Path]:
    """The files written. A section that failed, or ran only some of its cases, keeps its old ones."""
    written = []
    for name in [name for name, section in run["sections"].items() if "seconds" in section and not run["cases"]]:
        for table, rows in _tables_of(run, name).items():
            path = results / run["card"] / f"{table}.csv"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                lines = [row | {"machine": run["machine"], "date": run["date"]} for row in rows]
                csv.writer(file, lineterminator="\n").writerows(_cells(lines))
            written.append(path)
    return written


def _tables_of(run: Run, name: str) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in run["sections"][name]["rows"]:
        found[f"{name}-{row['table']}" if "table" in row else name].append(row)
    return found


def _cells(rows: list[Row]) -> list[list[str]]:
    """The headings and then each row, without the columns that are empty."""
    used = {heading: None for row in rows for heading, value in row.items() if value not in (None, "")}
    last = [heading for heading in (*_LAST, "machine", "date") if heading in used]
    headings = [heading for heading in used if heading not in (*last, "table")] + last
    return [headings, *([_text(row.get(heading)) for heading in headings] for row in rows)]


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)


def _markdown(title: str, rows: list[Row]) -> str:
    headings, *lines = _cells(rows)
    return f"### {title}\n\n{tabulate(lines, headings, 'github', disable_numparse=True)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("figures", type=Path, help="what `python -m benchmarks --json` saved")
    parser.add_argument("--publish", action="store_true", help="write to benchmarks/results")
    given = parser.parse_args()
    run = json.loads(given.figures.read_text())
    if not given.publish:
        print(tables(run), summary(run), sep="\n\n")
    elif written := publish(run):
        print(*written, sep="\n")
    else:
        parser.error(f"{given.figures} has no complete section")


if __name__ == "__main__":
    main()
