"""Launching the flat walk, and the ways in which its vectors can find their scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

from quantplan.ops.granularity import Blocks, ceil_div
from quantplan.vocabulary import BackendKind


class Tiling(NamedTuple):
    """A thread takes `steps` vectors of `lanes` elements. The CPU has only `lanes`."""

    lanes: int
    threads: int = 1
    steps: int = 1

    def work(self, count: int) -> int:
        return ceil_div(count, self.lanes * self.threads * self.steps)

    def options(self) -> dict[str, Any]:
        return self._asdict() if self.threads > 1 else {"lanes": self.lanes}


class Lookup(NamedTuple):
    name: str
    method: str
    objection: Callable[[Blocks, int], str | None]  # takes the lanes of a vector


def _tensor(blocks: Blocks, lanes: int) -> str | None:
    return f"there are {blocks.scales} scales" if blocks.scales > 1 else None


def _runs(blocks: Blocks, lanes: int) -> str | None:
    run = blocks.block_columns if blocks.block_columns % lanes else blocks.shortest_run
    return f"a run of {run} elements with one scale is not whole vectors of {lanes}" if run % lanes else None


def _columns(blocks: Blocks, lanes: int) -> str | None:
    if blocks.block_columns > 1:
        return "neighbours share a scale"
    return f"a row of {blocks.columns} is not whole vectors of {lanes}" if blocks.columns % lanes else None


def _ragged(blocks: Blocks, lanes: int) -> str | None:
    return f"a vector of {lanes} could meet three scales" if blocks.shortest_run < lanes - 1 else None


LOOKUPS = (
    Lookup("tensor", "one scale for all", _tensor),
    Lookup("runs", "one scale for each vector", _runs),
    Lookup("columns", "a vector of scales for each vector", _columns),
    Lookup("ragged", "two scales for each vector", _ragged),
    Lookup("gather", "a search for each element's scale", lambda blocks, lanes: None),
)


def tiling(backend: BackendKind, lookup: str, read_bits: int, written_bits: int) -> Tiling:
    """How to cut up a job that reads and writes elements of these widths, the widest if there are several."""
    if backend is BackendKind.CPU:
        return Tiling(8 if lookup in ("ragged", "gather") else 16)
    return Tiling(128 // max(read_bits, written_bits), 256, 2)
