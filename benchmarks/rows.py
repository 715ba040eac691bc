"""What a section of the benchmark is given, and the rows that it gives back."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Row = dict[str, Any]  # by heading. One with a "table" goes in a table of that name, after its section's own


class Options(NamedTuple):
    device: str
    cases: str = ""
    torch_compile: bool = False
    ggml: Path | None = None
    models: tuple[Path, ...] = ()

    def wants(self, case: str) -> bool:
        return bool(re.search(self.cases, case))


class Target(NamedTuple):
    text: str
    met: bool | None  # neither, if the peer that it speaks of was not measured


def at_least(speed: float | None, least: float, of: str) -> Target:
    return Target(f"{least:.3g}× {of}", None if speed is None else speed >= least)


def speed_over(theirs: float | None, ours: float | None) -> float | None:
    """From two times."""
    return theirs / ours if theirs and ours else None


class Notes:
    """What went wrong in a row. A fault is ours, and fails the run. A peer's failure only leaves a gap."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.gaps: list[str] = []

    def attempt(self, name: str, function: Callable[[], T], *, ours: bool = False) -> T | None:
        try:
            return function()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            (self.faults if ours else self.gaps).append(f"{name} not measured: {reason}")
            return None


def verdict(targets: list[Target], notes: Notes | None = None) -> Row:
    """A row's last cells. It has a verdict only if it has a target."""
    notes = notes or Notes()
    outcomes = {target.met for target in targets}
    met = "" if not targets else "no" if False in outcomes or notes.faults else "" if None in outcomes else "yes"
    text = "; ".join(target.text for target in targets)
    return {"target": text, "met": met, "faults": "; ".join(notes.faults), "notes": "; ".join(notes.gaps)}
