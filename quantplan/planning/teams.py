"""Launching the schedules that reduce scale blocks: how many threads share one, and how much each takes."""

from functools import cache
from typing import Any

from quantplan.core.vocabulary import BackendKind
from quantplan.planning.flat import FILLS_A_GPU
from quantplan.planning.granularity import ScaleBlocks, ceil_div
from quantplan.planning.jobs import Job
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe

WARP, LARGEST_TEAM, CLUSTER = 32, 1024, 8
CPU_LANES, CPU_GROUPS = 16, 8
_SMALL_TEAMS_CTA = 128  # threads in a CTA that several teams share
_STEPS = 4  # vectors of a run for each sweeping thread
_COLUMN_WARPS, _COLUMN_STEPS = 8, 8  # few enough CTAs then run at once for their strips to stay in L2


def resident_lanes(job: Job, shape: str) -> int:
    """Return the elements of each vector access, in a kernel that keeps its block in registers."""
    if (job.read_bits, job.written_bits, job.longest_run) == (16, 4, 32):  # one thread can have a block to itself
        return 32
    return min(256 // job.read_bits, 8 if shape == "ragged" else 16, 128 // (job.written_bits or 1))


def resident_elements(job: Job, shape: str) -> int:
    """What fits a thread's registers, of which the largest team has 64 each.

    Fewer do if it is busy with the ends of a row, with noise, with `valid_rows`, or with decoding its own codes.
    """
    is_busy = shape == "ragged" or job.options.get("manner") or job.options.get("limited") or job.written_bits > 8
    return min(32 if is_busy else 64, 1024 // (job.read_bits * job.inputs))


def column_lanes(job: Job, backend: BackendKind) -> int:
    return 2 * CPU_LANES if backend is BackendKind.CPU else 128 // job.read_bits


def strips(job: Job, backend: BackendKind, columns: int) -> int:
    return ceil_div(columns, column_lanes(job, backend) * (1 if backend is BackendKind.CPU else WARP))


def groups(job: Job, backend: BackendKind, blocks: ScaleBlocks, constants: Constants) -> Launch:
    if backend is BackendKind.CPU:
        recipe = kernel(job, "groups", lanes=CPU_LANES, blocks=CPU_GROUPS)
        return Launch(recipe, ceil_div(blocks.scales, CPU_GROUPS), job.operands, {**blocks.arguments(), **constants})
    lanes = resident_lanes(job, "rows")
    each = resident_elements(job, "rows") // lanes
    registers = 64 if (lanes, each) == (32, 2) else 0  # MXFP4 fits in them, but ptxas would take 96
    limits = {"threads": 2 * WARP, "registers": registers}
    recipe = kernel(job, "register_resident", **limits, shape="rows", lanes=lanes, steps=1, blocks=each)
    return _for_blocks(recipe, job, blocks, constants, team_size(blocks.block_columns // lanes), each)


def register_resident(shape: str, job: Job, backend: BackendKind, blocks: ScaleBlocks, constants: Constants) -> Launch:
    recipe, wanted = _holding(job, shape, blocks, 1)
    least = resident_lanes(job, shape) if shape == "ragged" else 1
    return _for_blocks(recipe, job, blocks, constants, team_size(max(wanted, least)))


def resident_in_cluster(job: Job, backend: BackendKind, blocks: ScaleBlocks, constants: Constants) -> Launch:
    recipe, wanted = _holding(job, "rows", blocks, CLUSTER)
    launch = _for_blocks(recipe, job, blocks, constants, team_size(max(wanted, 2 * WARP)))
    return launch._replace(work=launch.work * CLUSTER, cluster=CLUSTER)


def _holding(job: Job, shape: str, blocks: ScaleBlocks, parts: int) -> tuple[Recipe, int]:
    """The kernel, and the threads that each of a team's `parts` should have."""
    lanes = resident_lanes(job, shape)
    steps, vectors = resident_elements(job, shape) // lanes, ceil_div(blocks.block_size // lanes, parts)
    limits = {"threads": LARGEST_TEAM, "registers": 64}  # left to itself, ptxas may spill to get by with half as many
    recipe = kernel(job, "register_resident", **limits, shape=shape, lanes=lanes, steps=steps, parts=parts)
    has_threads_to_spare = blocks.scales * parts * vectors < FILLS_A_GPU * _SMALL_TEAMS_CTA
    return recipe, min(vectors, LARGEST_TEAM) if has_threads_to_spare else ceil_div(vectors, steps)


def sweep(job: Job, backend: BackendKind, blocks: ScaleBlocks, constants: Constants) -> Launch:
    if backend is BackendKind.CPU:
        recipe = kernel(job, "sweep", lanes=2 * CPU_LANES, steps=1)
        return Launch(recipe, blocks.scales, job.operands, {**blocks.arguments(), **constants})
    lanes = min(8, 256 // (job.read_bits * job.inputs))
    recipe = kernel(job, "sweep", threads=LARGEST_TEAM, lanes=lanes, steps=job.in_flight)
    most = LARGEST_TEAM if blocks.scales < FILLS_A_GPU else LARGEST_TEAM // 4
    across = min(most, _power_of_two(ceil_div(blocks.block_columns, lanes * _STEPS)))
    team = min(most, across * _power_of_two(blocks.block_rows))
    return _for_blocks(recipe, job, blocks, {**constants, "team_across": divisor(across)}, team)


def columns(job: Job, backend: BackendKind, blocks: ScaleBlocks, constants: Constants) -> Launch:
    lanes, across = column_lanes(job, backend), strips(job, backend, blocks.columns)
    arguments = {**blocks.arguments(), **constants, "strips": divisor(across)}
    work = blocks.batch * blocks.down * across
    if backend is BackendKind.CPU:
        return Launch(kernel(job, "columns", lanes=lanes, steps=1), work, job.operands, arguments)
    registers = 0 if job.written_bits or job.inputs > 1 else 80  # with fewer, loads wait for each other
    limits = {"threads": _COLUMN_WARPS * WARP, "registers": registers}
    recipe = kernel(job, "columns", **limits, lanes=lanes, steps=_COLUMN_STEPS // job.inputs)
    warps = min(_COLUMN_WARPS, ceil_div(blocks.block_rows, _COLUMN_STEPS))
    return Launch(recipe, work, job.operands, arguments, warps * WARP)


@cache
def kernel(job: Job, schedule: str, **options: Any) -> Recipe:
    return Recipe.of(job.name, dict(job.options), schedule, options)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def team_size(threads: int) -> int:
    return _power_of_two(threads) if threads <= WARP else ceil_div(threads, WARP) * WARP


def in_teams(recipe: Recipe, job: Job, items: int, constants: Constants, team: int, each: int = 1) -> Launch:
    """A launch in which a team of `team` threads has `each` of the items."""
    teams = min(recipe.threads, _SMALL_TEAMS_CTA) // team if team <= WARP else 1
    arguments = {**constants, "team": divisor(team), "teams": teams}
    return Launch(recipe, ceil_div(items, teams * each), job.operands, arguments, team * teams)


def _for_blocks(
    recipe: Recipe, job: Job, blocks: ScaleBlocks, constants: Constants, team: int, each: int = 1
) -> Launch:
    return in_teams(recipe, job, blocks.scales, {**blocks.arguments(), **constants}, team, each)
