"""The ways for a vector of elements to find its scales. The host picks the cheapest that the shape allows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, each, i32, i64
from quantplan_kernels.dsl.primitives import at_most, lane_numbers, where
from quantplan_kernels.jobs.granularity import locate


class Scales(Protocol):
    """What is stored for each block, and what formulas make of it."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes: ...

    def load(self, p: Arguments, block: Lanes, lanes: int = 1) -> Any: ...

    def prepare(self, p: Arguments, stored: Any) -> Any: ...


@dataclass(frozen=True)
class Gather:
    """Each element finds its own scale, which works for any shape."""

    scales: Scales

    def misalignment(self, p: Arguments, lanes: int) -> Lanes | int:
        return 0

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Any]:
        stored = self.load(p, index, lanes)
        return lambda: self.scales.prepare(p, stored)

    def load(self, p: Arguments, index: Lanes, lanes: int) -> Any:
        return self.scales.load(p, locate(p, index + lane_numbers(lanes, i64)).block)


class Single(Gather):
    """There is only one scale."""

    def load(self, p: Arguments, index: Lanes, lanes: int) -> Any:
        return self.scales.load(p, constant(0, i64))


class Runs(Gather):
    """Runs are whole vectors, so a vector has one scale."""

    def load(self, p: Arguments, index: Lanes, lanes: int) -> Any:
        return self.scales.load(p, locate(p, index).block)


class Columns(Gather):
    """Blocks are one column wide and rows are whole vectors, so a vector's scales are a vector too."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes | int:
        return self.scales.misalignment(p, lanes)

    def load(self, p: Arguments, index: Lanes, lanes: int) -> Any:
        return self.scales.load(p, locate(p, index).block, lanes)


class Ragged(Gather):
    """No run fits strictly inside a vector, so each element has the scale of the vector's first or of its last."""

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Any]:
        if lanes <= 2:
            return super().fetch(p, index, lanes)
        ends = locate(p, index + constant([0, lanes - 1], i64))
        stored = [self.scales.load(p, block) for block in ends.block]

        def finish() -> Any:
            in_first = lane_numbers(lanes, i32) < at_most(ends.run_left[0], lanes).to(i32)
            first, last = (self.scales.prepare(p, one) for one in stored)
            return each(lambda a, b: where(in_first, a, b), first, last)

        return finish


LOOKUPS = {
    "tensor": Single,
    "runs": Runs,
    "columns": Columns,
    "repeating": Gather,
    "wide_ragged": Ragged,
    "ragged": Ragged,
    "gather": Gather,
}
