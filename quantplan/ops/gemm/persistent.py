"""Launching the persistent GEMM: on `wgmma` for Hopper, and on `mma.sync` for other cards."""

from dataclasses import asdict
from functools import cache, partial

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import persistent_configs
from quantplan.ops.gemm.problem import ROW_GAPS, GemmProblem, not_for_tensor_cores
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.routing import Table
from quantplan.runtime.launch import Constants, Launch, TensorMap, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PersistentConfig

_MOST_STEPS = 2**30  # of all tiles, and the most rows and tokens: the kernels count in 31 bits
_STAGING = {"threads": 128, "registers": 32, "columns": 4}
_VARIANTS = {True: "wgmma", False: "persistent_mma"}
_STAGED_COLUMNS = 16  # by one CTA


def _rows(problem: GemmProblem) -> int:
    return problem.n * (problem.routing.experts if problem.routing else 1)


def _objection(hopper: bool, problem: GemmProblem) -> str | None:
    if hopper != problem.on_hopper:
        return "`wgmma` is Hopper's alone" if hopper else "Hopper has `wgmma`"
    if not problem.operations:
        return "there is nothing to multiply"
    if problem.transposed and problem.element is ElementKind.F32:
        return "it transposes only 16-bit weights"
    most = problem._replace(m=problem.bucket)
    steps = most.token_tiles(8) * ceil_div(problem.outputs, 128) * ceil_div(problem.terms, 128)
    too_large = max(steps, problem.bucket, _rows(problem)) > _MOST_STEPS
    if too_large:
        return f"it counts rows and steps up to {_MOST_STEPS}"
    return not_for_tensor_cores(problem) or (
        None if persistent_configs.choose(problem) else "no tile fits in shared memory"
    )


def _tensor_maps(problem: GemmProblem, config: PersistentConfig) -> tuple[TensorMap, ...]:
    """A plane of scales that is not laid out as a stage has it gets rows of no bytes, which TMA cannot read."""
    n, k, (codes, *scales) = _rows(problem), problem.k, problem.format.planes
    maps = [
        TensorMap(
            codes.name, n, problem.format.packed_bytes(k), config.block_n, config.row_pitch, config.swizzles_weights
        )
    ]
    for plane in scales:
        as_staged = k % plane.weights == 0 and config.scale_pitch * plane.weights == 4 * CHUNK
        maps.append(TensorMap(plane.name, n, as_staged * 4 * k // plane.weights, config.block_n, config.scale_pitch))
    return tuple(maps)


@cache
def _options(config: PersistentConfig) -> dict[str, int]:
    return {"threads": config.threads, "registers": config.registers, **asdict(config)}


def _staging(problem: GemmProblem, config: PersistentConfig, start: int, table: Table | None) -> Launch:
    """It asks for some shared memory only so that the SM keeps its split for the kernel that follows."""
    options = {name: getattr(config, name) for name in ("transposed", "widened", "interleaved")}
    options["reorders"] = problem.reorders
    chunks, operands = ceil_div(problem.terms, CHUNK), words("activation", "workspace") | ROW_GAPS
    recipe = Recipe.of("gemm.nothing", {}, "gemm.persistent.activations", _STAGING | options)
    sizes: Constants = {
        "m": problem.m,
        "terms": problem.terms,
        "staged_start": start,
        "chunks": divisor(chunks),
        "block_m": divisor(config.block_m),
    }
    if problem.reorders:
        operands, sizes = operands | words("column_order"), {**sizes, "k": problem.k}
    columns = table.tiles * config.block_m if table else problem.m * (1 + config.widened)
    launch = Launch(
        recipe, chunks * ceil_div(columns, _STAGED_COLUMNS), operands, sizes, shared_bytes=PIECE, pdl=config.hopper
    )
    return table.routing.told(launch, table) if table else launch


def _build(problem: GemmProblem) -> Program:
    choice = persistent_configs.choose(problem)
    assert choice
    config, work, table = choice.config, choice.work(problem), choice.table(problem)
    room = choice.workspace(problem)
    maps = _tensor_maps(problem, config) if config.hopper else ()
    each = problem.slots / table.routing.experts if table else problem.m  # the tokens that meet a weight
    own: Constants = {
        "terms": problem.terms,
        "staged_start": room.staged_start,
        "outputs": problem.outputs,
        "tiles": work.tiles,
        "shared_tiles": work.shared_tiles,
        "share": work.share,
        "workers": divisor(work.workers),
        "steps": divisor(work.steps),
        "output_tiles": divisor(work.output_tiles),
        "flags_start": room.flags_start,
        "partials_start": room.partials_start,
        "tile_bytes": room.tile_bytes,
        "row_bytes": problem.format.packed_bytes(problem.k),
        "mapped": int(all(one.row_bytes and one.row_bytes % PIECE == 0 for one in maps)),
        "read_once": int(each <= config.tokens and not problem.transposed),
    }
    how = {"shared_bytes": config.shared_bytes, "cluster": config.cluster, "pdl": config.hopper, "tensor_maps": maps}
    multiply = problem.launch(
        "gemm.persistent.kernel", _options(config), work.workers * config.cluster, own, table, **how
    )
    roundings = 0 if config.widened else max(1, problem.most_roundings)
    name = f"{config.block_n}x{config.block_m}", "round_once" * (roundings == 1), "2_scales" * (config.scales > 1)
    sku = problem.sku(
        _VARIANTS[config.hopper],
        BackendKind.CUDA,
        *name,
        "skewed" * config.skewed,
        weight_roundings=roundings,
        arch=ArchSku.SM90A if config.hopper else ArchSku.SM80,
    )
    launches = [_staging(problem, config, room.staged_start, table), multiply]
    if table:
        rounds = table.rounds(
            problem.slots, problem.outputs, problem.element_bytes, problem.context.device.sm_count, config.hopper
        )
        launches = [launch for grouping in rounds for launch in (grouping, *launches)]
    return Program(sku, launches, problem.operations, room.end, can_do_without=problem.can_do_without)


CANDIDATES = tuple(
    Candidate(
        variant,
        BackendKind.CUDA,
        "decodes large tiles, for the tensor cores",
        partial(_objection, hopper),
        _build,
    )
    for hopper, variant in _VARIANTS.items()
)
