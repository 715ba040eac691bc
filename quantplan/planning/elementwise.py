"""The candidates for a job whose scales are given: the flat walk, with each way for a vector to find its scales."""

from collections.abc import Callable
from functools import cache, partial
from math import lcm
from typing import NamedTuple

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.planning import flat
from quantplan.planning.granularity import ScaleBlocks
from quantplan.planning.jobs import Job, KernelOp, sku_of
from quantplan.runtime.launch import Constants, Launch


class ElementwiseProblem(NamedTuple):
    op: KernelOp
    job: Job
    blocks: ScaleBlocks
    constants: Constants
    scale_may_be_number: bool = False


class Lookup(NamedTuple):
    name: str
    method: str
    objection: Callable[[ScaleBlocks, flat.Tiling], str | None]


def _tensor(blocks: ScaleBlocks, tiling: flat.Tiling) -> str | None:
    return f"there are {scales} scales" if (scales := blocks.scales) > 1 else None


def _columns(blocks: ScaleBlocks, tiling: flat.Tiling) -> str | None:
    if blocks.block_columns > 1:
        return "neighbours share a scale"
    if blocks.columns % tiling.lanes:
        return f"a row of {blocks.columns} is not whole vectors of {tiling.lanes}"
    splits_a_stack = blocks.down > 1 and blocks.block_rows % tiling.steps
    if splits_a_stack or (blocks.batch > 1 and blocks.rows % tiling.steps):
        return f"the {tiling.steps} rows of a thread would not share their scales"
    return None


def _ragged(blocks: ScaleBlocks, tiling: flat.Tiling) -> str | None:
    return f"a vector of {tiling.lanes} could meet three scales" if blocks.shortest_run < tiling.lanes - 1 else None


def _wide_ragged(blocks: ScaleBlocks, tiling: flat.Tiling) -> str | None:
    return _ragged(blocks, tiling) if tiling.lanes == 16 else "16 results are not one store"


def _repeating(blocks: ScaleBlocks, tiling: flat.Tiling) -> str | None:
    if tiling.steps == 1:
        return "a thread takes one row at a time"
    if blocks.down * blocks.batch > 1:
        return "the rows do not all have the same scales"
    return "there are too few rows to share a search" if blocks.rows < tiling.steps * tiling.lanes else None


LOOKUPS = (
    Lookup("tensor", "one scale for all", _tensor),
    Lookup("runs", "one scale for each vector", lambda blocks, tiling: blocks.split_vector(tiling.lanes)),
    Lookup("columns", "a vector of scales for each vector", _columns),
    Lookup("repeating", "one search for the scales of several rows", _repeating),
    Lookup("wide_ragged", "two scales for each vector of 16", _wide_ragged),
    Lookup("ragged", "two scales for each vector", _ragged),
    Lookup("gather", "a search for each element's scale", lambda blocks, tiling: None),
)


@cache
def _tiling(job: Job, backend: BackendKind, lookup: str) -> flat.Tiling:
    read, written = job.read_bits, job.written_bits
    if backend is BackendKind.CPU:
        return flat.Tiling(min(8 if lookup in ("ragged", "gather") else 32, job.longest_run))
    # Two neighbouring 16-byte loads a thread halve the work on scales and cost nothing. Two such stores cost a quarter.
    lanes = max(2, min(256 // read, 128 // written) if written < read else 128 // written)
    lanes = min(lanes if lookup in ("tensor", "runs", "wide_ragged") else min(lanes, 8), job.longest_run)
    steps = {"gather": 1, "tensor": 2 if read == 8 else 4, "repeating": 8 // job.inputs if read <= 16 else 4}
    return flat.Tiling(lanes, 128, steps.get(lookup, 4), banded=lookup in ("columns", "repeating"))


def best_lookup(job: Job, backend: BackendKind, blocks: ScaleBlocks) -> str:
    return next(one.name for one in LOOKUPS if not one.objection(blocks, _tiling(job, backend, one.name)))


def launches(job: Job, backend: BackendKind, lookup: str, blocks: ScaleBlocks, constants: Constants) -> list[Launch]:
    tiling = _tiling(job, backend, lookup)
    work, own = tiling.walk(blocks.elements, lcm(blocks.columns, tiling.lanes))
    if lookup != "tensor":
        own |= blocks.arguments()
    return [Launch(flat.recipe(job, tiling, lookup=lookup), work, job.operands, {**own, **constants})] if work else []


def _objection(lookup: Lookup, backend: BackendKind, problem: ElementwiseProblem) -> str | None:
    if problem.scale_may_be_number and lookup.name != "tensor":
        return "it cannot take a scale given as a number"
    return lookup.objection(problem.blocks, _tiling(problem.job, backend, lookup.name))


def _build(lookup: Lookup, backend: BackendKind, problem: ElementwiseProblem) -> Program:
    op, job, blocks, constants, _ = problem
    steps = launches(job, backend, lookup.name, blocks, constants)
    return Program(sku_of(op, lookup.name), steps, blocks.elements * op.operations)


CANDIDATES = tuple(
    Candidate(one.name, backend, one.method, partial(_objection, one, backend), partial(_build, one, backend))
    for backend in (BackendKind.CUDA, BackendKind.CPU)
    for one in LOOKUPS
    if backend is BackendKind.CUDA or one.name not in ("repeating", "wide_ragged")
)
