"""The candidates for a job that works out its own scales."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import NamedTuple

from quantplan.core.selection import Candidate, Program, SelectContext
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.planning import elementwise, teams
from quantplan.planning.early_start import starting_early
from quantplan.planning.granularity import ScaleBlocks, ceil_div
from quantplan.planning.jobs import Job, KernelOp, sku_of
from quantplan.runtime.launch import Constants, Launch

CUDA, CPU = BackendKind.CUDA, BackendKind.CPU
_CACHED_BLOCK = {CUDA: 2**16, CPU: 2**17}  # elements that a team can expect to find in the cache on its second pass
_CACHED_ROWS = 256  # the same, for a strip of columns
_LONG_RUN = 256  # elements; shorter runs are split down their columns instead
_LEAST_PART, _PARTS = 4096, 4096  # elements in a part of a run, and how many parts keep any GPU busy to the end
_LEAST_BAND, _STRIPS = 64, 1024  # the same for parts of columns: rows in one, and strips in all
_BETWEEN_GEMMS = "rows", "cluster"  # the variants that quantize a layer's input, and so gain from PDL
_CPU_BAND = 16  # with more rows at once, the CPU's own prefetch loses track of them


class Stages(NamedTuple):
    """A job in pieces, for the candidates that take more than one kernel."""

    scales: Job  # all but the codes
    parts: Job
    from_parts: Job  # reads a plane of the workspace for each of its `inputs`
    codes: Job | None  # for the flat walk


class ScalingProblem(NamedTuple):
    op: KernelOp
    context: SelectContext
    job: Job
    blocks: ScaleBlocks
    constants: Constants
    stages: Stages | None = None  # needed unless runs are short, and never split a byte of codes

    @property
    def backend(self) -> BackendKind:
        return self.context.backend


Schedule = Callable[[Job, BackendKind, ScaleBlocks, Constants], Launch]


def _one_kernel(variant: str, schedule: Schedule, problem: ScalingProblem, *, reads: int = 1) -> Program:
    op, context, job, blocks, constants, _ = problem
    launch = schedule(job, context.backend, blocks, constants)
    launch = starting_early(launch, context.arch(ArchSku.SM90), context.device) if variant in _BETWEEN_GEMMS else launch
    sku = sku_of(op, variant, arch=ArchSku.SM90 if launch.pdl else None)
    again = (reads - 1) * _input_bytes(problem)
    return Program(sku, [launch] if launch.work else [], blocks.elements * op.operations, 0, again)


def _then_codes(variant: str, problem: ScalingProblem, stages: Stages, scales: list[Launch], scratch: int) -> Program:
    op, backend, blocks, constants = problem.op, problem.backend, problem.blocks, problem.constants
    names, launches = [launch.recipe.schedule for launch in scales], scales
    if stages.codes:
        names.append(lookup := elementwise.best_lookup(stages.codes, backend, blocks))
        launches = scales + elementwise.launches(stages.codes, backend, lookup, blocks, constants)
    sku = sku_of(op, variant, "+".join(names))
    return Program(sku, launches, blocks.elements * op.operations, scratch, _input_bytes(problem))


def _input_bytes(problem: ScalingProblem) -> int:
    """What a second pass for the codes reads."""
    job = problem.job
    return problem.blocks.elements * job.inputs * job.read_bits // 8 if job.written_bits else 0


def _splits_a_byte(problem: ScalingProblem) -> bool:
    return problem.job.written_bits == 4 and problem.blocks.block_columns % 2 == 1


def _not_equal_rows(blocks: ScaleBlocks, lanes: int) -> str | None:
    if blocks.block_rows > 1 or blocks.columns % blocks.block_columns:
        return "blocks are not equally long stretches of memory"
    return blocks.split_vector(lanes)


def _groups_objection(problem: ScalingProblem) -> str | None:
    blocks = problem.blocks
    if problem.backend is CPU:
        few = blocks.scales < teams.CPU_GROUPS and f"there are fewer than {teams.CPU_GROUPS} blocks"
        return few or _not_equal_rows(blocks, teams.CPU_LANES)
    lanes = teams.resident_lanes(problem.job, "rows")
    too_long = blocks.block_size > teams.WARP * lanes and f"a block is more than a warp's {teams.WARP * lanes} elements"
    return too_long or _not_equal_rows(blocks, lanes)


def _groups_drawback(problem: ScalingProblem) -> str | None:
    longest = 256 if problem.backend is CPU else 64
    return f"blocks of over {longest} are better taken one at a time" if problem.blocks.block_size > longest else None


def _resident_objection(shape: str, problem: ScalingProblem, parts: int = 1) -> str | None:
    blocks, lanes = problem.blocks, teams.resident_lanes(problem.job, shape)
    if blocks.block_size > (most := parts * teams.LARGEST_TEAM * teams.resident_elements(problem.job, shape)):
        return f"a block of {blocks.block_size} elements is more than the {most} that registers hold"
    if shape != "ragged":
        return _not_equal_rows(blocks, lanes) if shape == "rows" else blocks.split_vector(lanes)
    if blocks.block_rows > 1 or blocks.block_columns < 2 * lanes:
        return f"blocks are not single runs of at least {2 * lanes}"
    return "two blocks would share a byte of codes" if _splits_a_byte(problem) else None


def _cluster_objection(problem: ScalingProblem) -> str | None:
    return (
        _resident_objection("rows", problem, teams.CLUSTER) if problem.context.has_sm90 else "clusters came with sm_90"
    )


def _cluster_drawback(problem: ScalingProblem) -> str | None:
    most = teams.LARGEST_TEAM // 2 * min(32, teams.resident_elements(problem.job, "rows"))
    return f"one SM is enough for a block of up to {most}" if problem.blocks.block_size <= most else None


def _not_columns(job: Job, backend: BackendKind, blocks: ScaleBlocks) -> str | None:
    if blocks.block_columns > 1:
        return "neighbours share a scale"
    lanes = teams.column_lanes(job, backend)
    return f"a row is less than a vector of {lanes}" if blocks.columns < lanes else None


def _columns_drawback(problem: ScalingProblem) -> str | None:
    rows = problem.blocks.block_rows
    return f"{rows} rows are too many for one team" if rows > _CACHED_ROWS else None


def _sweep(problem: ScalingProblem) -> Program:
    backend, blocks, constants, stages = problem.backend, problem.blocks, problem.constants, problem.stages
    if stages and _splits_a_byte(problem) and constants.get("count") != 0:
        return _then_codes("sweep", problem, stages, [teams.sweep(stages.scales, backend, blocks, constants)], 0)
    return _one_kernel("sweep", teams.sweep, problem, reads=1 + (blocks.block_size > _CACHED_BLOCK[backend]))


def _sweep_drawback(problem: ScalingProblem) -> str | None:
    blocks, cached = problem.blocks, _CACHED_BLOCK[problem.backend]
    if blocks.block_size > cached:
        return f"a block of {blocks.block_size} elements is too much for one team"
    scattered = blocks.block_rows > _LEAST_BAND and blocks.block_columns < _LONG_RUN and blocks.elements > 4 * cached
    return "its runs are short and far apart" if scattered else None


def _split(problem: ScalingProblem, job: Job) -> tuple[Schedule, ScaleBlocks, ScaleBlocks] | None:
    """The first pass's schedule, the parts that it reduces, and which of the parts' amaxes share a scale."""
    batch, rows, columns, block_rows, block_columns = blocks = problem.blocks
    if block_columns >= _LONG_RUN and columns % block_columns == 0:
        part = min(block_columns, _LEAST_PART * ceil_div(blocks.elements, _LEAST_PART * _PARTS))
        parts = ceil_div(block_columns, part)
        first = ScaleBlocks(1, blocks.elements // block_columns, block_columns, 1, part)
        return teams.sweep, first, ScaleBlocks(batch, rows, blocks.across * parts, block_rows, parts)
    rows_folded = gcd(rows, 8 if columns % 8 and columns >= _LONG_RUN else 1 << (_LONG_RUN // columns).bit_length())
    wide = ScaleBlocks(
        batch, rows // rows_folded, columns * rows_folded, 1, 1
    )  # narrow or uneven rows, several side by side
    if rows == 1 or block_rows < rows or _not_columns(job, problem.backend, wide):
        return None
    strips = batch * teams.strips(job, problem.backend, wide.columns)
    band = max(_LEAST_BAND, ceil_div(wide.rows * strips, _STRIPS)) if problem.backend is CUDA else _CPU_BAND
    partials_per_column = ceil_div(wide.rows, band) * rows_folded
    return (
        teams.columns,
        wide._replace(block_rows=band),
        ScaleBlocks(batch, partials_per_column, columns, partials_per_column, block_columns),
    )


def _two_pass_objection(problem: ScalingProblem) -> str | None:
    splits = problem.stages and _split(problem, problem.stages.parts)
    return None if splits else "blocks have neither long runs nor whole columns to be split"


def _two_pass(problem: ScalingProblem) -> Program:
    backend, constants, stages = problem.backend, problem.constants, problem.stages
    assert stages
    split = _split(problem, stages.parts)
    assert split
    schedule, parts, amaxes = split
    plane_bytes = ceil_div(amaxes.elements * stages.from_parts.read_bits, 128) * 16
    constants = {**constants, "plane_bytes": plane_bytes}
    by_columns = schedule is teams.columns and not _not_columns(stages.from_parts, backend, amaxes)
    finish = teams.columns if by_columns else teams.sweep
    scales = [schedule(stages.parts, backend, parts, constants), finish(stages.from_parts, backend, amaxes, constants)]
    return _then_codes("two_pass", problem, stages, scales, plane_bytes * stages.from_parts.inputs)


def _resident(shape: str, method: str) -> Candidate[ScalingProblem]:
    build = partial(_one_kernel, shape, partial(teams.register_resident, shape))
    return Candidate(shape, CUDA, method, partial(_resident_objection, shape), build)


def _on(
    backend: BackendKind, short: str, *resident: Candidate[ScalingProblem]
) -> tuple[Candidate[ScalingProblem], ...]:
    return (
        Candidate(
            "groups", backend, short, _groups_objection, partial(_one_kernel, "groups", teams.groups), _groups_drawback
        ),
        *resident,
        Candidate(
            "columns",
            backend,
            "a strip of columns, read again from the cache",
            lambda problem: _not_columns(problem.job, backend, problem.blocks),
            partial(_one_kernel, "columns", teams.columns),
            _columns_drawback,
        ),
        Candidate("sweep", backend, "any block, read again from the cache", lambda _: None, _sweep, _sweep_drawback),
        Candidate("two_pass", backend, "amaxes of parts through the workspace", _two_pass_objection, _two_pass),
    )


CANDIDATES = _on(
    CUDA,
    "several short blocks to a warp",
    Candidate(
        "cluster",
        CUDA,
        "a long row in the registers of several SMs",
        _cluster_objection,
        partial(_one_kernel, "cluster", teams.resident_in_cluster),
        _cluster_drawback,
    ),
    _resident("rows", "a row in the registers of one team"),
    _resident("tiles", "a tile or a partial group in the registers of one team"),
    _resident("ragged", "a row with loose ends in the registers of one team"),
) + _on(CPU, "eight short blocks side by side")
