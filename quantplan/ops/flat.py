"""Launching the flat walk, and the ways in which its vectors can find their scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

from quantplan.ops.granularity import Blocks, ceil_div
from quantplan.runtime.launch import Divisor, divisor
from quantplan.vocabulary import BackendKind

_FILLS_A_GPU = 512  # blocks of threads; with fewer, it is better for each thread to take one vector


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
        stretch = step * self.steps if count >= _FILLS_A_GPU * step * self.steps else step
        return ceil_div(count, stretch), {"count": count, "stretch": stretch}


class Lookup(NamedTuple):
    name: str
    method: str
    objection: Callable[[Blocks, Tiling], str | None]


def _tensor(blocks: Blocks, tiling: Tiling) -> str | None:
    return f"there are {blocks.scales} scales" if blocks.scales > 1 else None


def _runs(blocks: Blocks, tiling: Tiling) -> str | None:
    lanes = tiling.lanes
    run = blocks.block_columns if blocks.block_columns % lanes else blocks.shortest_run
    return f"a run of {run} elements with one scale is not whole vectors of {lanes}" if run % lanes else None


def _columns(blocks: Blocks, tiling: Tiling) -> str | None:
    if blocks.block_columns > 1:
        return "neighbours share a scale"
    if blocks.columns % tiling.lanes:
        return f"a row of {blocks.columns} is not whole vectors of {tiling.lanes}"
    splits_a_stack = blocks.down > 1 and blocks.block_rows % tiling.steps
    if splits_a_stack or (blocks.batch > 1 and blocks.rows % tiling.steps):
        return f"the {tiling.steps} rows of a thread would not share their scales"
    return None


def _ragged(blocks: Blocks, tiling: Tiling) -> str | None:
    return f"a vector of {tiling.lanes} could meet three scales" if blocks.shortest_run < tiling.lanes - 1 else None


LOOKUPS = (
    Lookup("tensor", "one scale for all", _tensor),
    Lookup("runs", "one scale for each vector", _runs),
    Lookup("columns", "a vector of scales for each vector", _columns),
    Lookup("ragged", "two scales for each vector", _ragged),
    Lookup("gather", "a search for each element's scale", lambda blocks, tiling: None),
)


def tiling(backend: BackendKind, lookup: str, read_bits: int, written_bits: int) -> Tiling:
    """How to cut up a job that reads and writes elements of these widths, the widest if there are several."""
    if backend is BackendKind.CPU:
        return Tiling(8 if lookup in ("ragged", "gather") else 32)
    # Two neighbouring 16-byte loads a thread halve the work on scales and cost nothing. Two such stores cost a quarter.
    lanes = max(2, min(256 // read_bits, 128 // written_bits) if written_bits < read_bits else 128 // written_bits)
    if lookup in ("tensor", "runs"):
        return Tiling(lanes, 128, 4)
    return Tiling(min(lanes, 8), 128, 1 if lookup == "gather" else 4, banded=lookup == "columns")
