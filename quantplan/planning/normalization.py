"""The candidates for a job that normalizes each row before it quantizes."""

from functools import partial
from math import prod
from typing import NamedTuple

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.planning import elementwise, teams
from quantplan.planning.granularity import ScaleBlocks, ceil_div, cut, past_the_end
from quantplan.planning.jobs import Job, KernelOp, sku_of
from quantplan.runtime.launch import Constants, Launch, divisor

CUDA, CPU = BackendKind.CUDA, BackendKind.CPU
LEAF, SUMS = 8, 256  # as in `formulas/normalization.py`: the elements in a thread's vector, and the threads in a team
_HELD = {"rows_2k": 1, "rows_4k": 2, "rows_8k": 4, "rows_16k": 8}  # the leaves in each thread's registers


class NormJobs(NamedTuple):
    fused: Job
    norms: Job  # leaves two planes in the workspace: each row's amax, and its inverse RMS
    from_amaxes: Job | None  # these two serve a scale for the whole tensor
    rows_again: Job
    scales: Job | None  # and these any other
    codes: Job


class NormProblem(NamedTuple):
    op: KernelOp
    backend: BackendKind
    jobs: NormJobs
    shape: tuple[int, ...]
    blocks: ScaleBlocks
    scales: int  # of which an empty tensor may yet have some
    whole: bool  # there is one scale for the whole tensor
    span: int | None  # the columns that share a scale, if no block needs another row's values
    constants: Constants

    @property
    def height(self) -> int:
        return prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]


def _by_rows(problem: NormProblem, job: Job, variant: str, span: int, row_scales: int) -> Launch:
    constants = {**problem.constants, "span": divisor(span), "row_scales": row_scales}
    if problem.backend is CPU:
        return Launch(
            teams.kernel(job, "normalize", lanes=2 * teams.CPU_LANES), problem.height, job.operands, constants
        )
    steps, grouped = _HELD.get(variant, 0), span < problem.width
    recipe = teams.kernel(job, "normalize", threads=SUMS, steps=steps, grouped=grouped)
    team = teams.team_size(min(SUMS, ceil_div(problem.width, LEAF)))
    return teams.in_teams(recipe, job, problem.height, constants, team)


def _not_held(variant: str, problem: NormProblem) -> str | None:
    most = min(_HELD.get(variant, 2**40) * LEAF * SUMS, 2**19 // problem.jobs.fused.read_bits)
    return (
        f"a row of {problem.width} is more than the {most} that it holds"
        if variant in _HELD and problem.width > most
        else None
    )


def _fused_objection(variant: str, problem: NormProblem) -> str | None:
    span = problem.span
    if not problem.blocks.elements:
        return "there are no elements"
    if span is None:
        return "a scale belongs to several rows"
    if span % 2 and problem.jobs.fused.written_bits == 4:
        return "two blocks would share a byte of codes"
    if (
        problem.backend is CUDA
        and span < problem.width
        and (span.bit_count() > 1 or not LEAF <= span <= teams.WARP * LEAF)
    ):
        return f"a group of {span} is no power of two from {LEAF} to {teams.WARP * LEAF}"
    return _not_held(variant, problem)


def _fused(variant: str, problem: NormProblem) -> Program:
    op, span = problem.op, problem.span
    assert span
    launch = _by_rows(problem, problem.jobs.fused, variant, span, 0 if problem.whole else ceil_div(problem.width, span))
    stages = ["groups"] * (problem.backend is CUDA and span < problem.width)
    return Program(sku_of(op, variant, *stages), [launch], problem.blocks.elements * op.operations)


def _two_pass(problem: NormProblem) -> Program:
    op, backend, jobs, _, blocks, count, whole, _, constants = problem
    by_rows = next(one for one in (*(_HELD if backend is CUDA else ()), "sweep") if not _not_held(one, problem))
    height, elements, plane_bytes = problem.height, blocks.elements, ceil_div(problem.height, 2) * 16
    problem = problem._replace(constants=(constants := {**constants, "plane_bytes": plane_bytes}))
    launches = []
    if count and (job := jobs.from_amaxes if whole else jobs.scales):
        picture, limit = (cut(1, 1, height, 1, height) if whole else blocks, {}) if elements else past_the_end(count)
        launches = [teams.sweep(job, backend, picture, {**constants, **limit})]
    if elements:
        launches.insert(0, _by_rows(problem, jobs.norms, by_rows, problem.width, 1))
        if whole:
            launches.append(_by_rows(problem, jobs.rows_again, by_rows, problem.width, 0))
        else:
            launches += elementwise.launches(jobs.codes, backend, "gather", blocks, constants)
    again = elements * jobs.codes.read_bits // 8 * (1 + bool(jobs.scales and not whole))
    sku = sku_of(op, "two_pass", by_rows, "tensor" if whole else "blocks")
    return Program(sku, launches, elements * op.operations, 2 * plane_bytes * bool(elements), again)


def _on(backend: BackendKind, methods: dict[str, str]) -> list[Candidate[NormProblem]]:
    fused = [
        Candidate(variant, backend, method, partial(_fused_objection, variant), partial(_fused, variant))
        for variant, method in {**methods, "sweep": "a row of any length, read again from the cache"}.items()
    ]
    return [*fused, Candidate("two_pass", backend, "each row's norm through the workspace", lambda _: None, _two_pass)]


CANDIDATES = (*_on(CUDA, dict.fromkeys(_HELD, "a row in the registers of one team")), *_on(CPU, {}))
