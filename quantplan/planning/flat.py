"""Launching the flat walk."""

from typing import Any, NamedTuple

from quantplan.core.vocabulary import BackendKind
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import Divisor, divisor

FILLS_A_GPU = 512  # CTAs; with fewer, it is better for each thread to take one vector


class Tiling(NamedTuple):
    """A thread takes `steps` vectors of `lanes` elements. The CPU has only `lanes`."""

    lanes: int
    threads: int = 1
    steps: int = 1
    banded: bool = False

    def options(self) -> dict[str, Any]:
        return self._asdict() if self.threads > 1 else {"lanes": self.lanes}

    def walk(self, count: int, columns: int = 1) -> tuple[int, dict[str, int | Divisor]]:
        """The work of a launch over `count` elements, and the schedule's own arguments."""
        if self.threads == 1:
            return ceil_div(count, self.lanes), {"count": count}
        step = self.lanes * self.threads
        if self.banded:
            blocks = ceil_div(ceil_div(count, self.steps * columns) * columns, step)
            return blocks, {"count": count, "stretch": step * self.steps, "band": divisor(columns)}
        stretch = step * self.steps if count >= FILLS_A_GPU * step * self.steps else step
        return ceil_div(count, stretch), {"count": count, "stretch": stretch}


def tiling(backend: BackendKind, lookup: str, read_bits: int, written_bits: int) -> Tiling:
    """How to cut up a job that reads and writes elements of these widths, the widest if there are several."""
    if backend is BackendKind.CPU:
        return Tiling(8 if lookup in ("ragged", "gather") else 32)
    # Two neighbouring 16-byte loads a thread halve the work on scales and cost nothing. Two such stores cost a quarter.
    lanes = max(2, min(256 // read_bits, 128 // written_bits) if written_bits < read_bits else 128 // written_bits)
    if lookup in ("tensor", "runs"):
        return Tiling(lanes, 128, 4)
    return Tiling(min(lanes, 8), 128, 1 if lookup == "gather" else 4, banded=lookup == "columns")
