"""Launching the flat walk, and the candidates for a job that needs nothing more."""

from functools import cache
from typing import Any, NamedTuple

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import Job, KernelOp, sku_of
from quantplan.runtime.launch import Constants, Divisor, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe

FILLS_A_GPU = 512  # CTAs; with fewer, it is better for each thread to take one vector


class Tiling(NamedTuple):
    """A thread takes `steps` vectors of `lanes` elements. The CPU has only `lanes`."""

    lanes: int
    threads: int = 1
    steps: int = 1
    banded: bool = False

    def options(self) -> dict[str, Any]:
        return self._asdict() if self.threads > 1 else {"lanes": self.lanes}

    def walk(self, count: int, band: int = 1) -> tuple[int, dict[str, int | Divisor]]:
        """The work of a launch over `count` elements, and the schedule's own arguments."""
        if self.threads == 1:
            return ceil_div(count, self.lanes), {"count": count}
        step = self.lanes * self.threads
        if self.banded:
            ctas = ceil_div(ceil_div(count, self.steps * band) * band, step)
            return ctas, {"count": count, "stretch": step * self.steps, "band": divisor(band)}
        stretch = step * self.steps if count >= FILLS_A_GPU * step * self.steps else step
        return ceil_div(count, stretch), {"count": count, "stretch": stretch}


class FlatProblem(NamedTuple):
    op: KernelOp
    job: Job
    elements: int
    constants: Constants


def vector_tiling(arch: ArchSku, bits: int) -> Tiling:
    return Tiling(16 if bits == 64 else 32) if arch is ArchSku.CPU else Tiling(128 // bits, 128, 4)


@cache
def recipe(job: Job, tiling: Tiling, **options: Any) -> Recipe:
    """`options` are those of the job that a candidate decides."""
    return Recipe.of(job.name, {**job.options, **options}, "flat", tiling.options())


def program(problem: FlatProblem, variant: str = "flat", tiling: Tiling | None = None, **options: Any) -> Program:
    op, job, count, constants = problem
    tiling = tiling or vector_tiling(op.arch, job.read_bits)
    work, own = tiling.walk(count)
    launch = Launch(recipe(job, tiling, **options), work, job.operands, {**own, **constants})
    return Program(sku_of(op, variant), [launch] if count else [], count * op.operations)


CANDIDATES = tuple(
    Candidate("flat", backend, "vectors in memory order", lambda problem: None, program)
    for backend in (BackendKind.CUDA, BackendKind.CPU)
)
