"""The persistent GEMMs, on packed weights and on codes: with `wgmma` on Hopper, and `mma.sync` on other cards."""

from dataclasses import asdict
from functools import cache, partial
from typing import Any

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.candidates.few_tokens import arch_for_codes
from quantplan.ops.gemm.candidates.objections import not_for_tensor_cores, nothing_to_multiply, too_large
from quantplan.ops.gemm.guarantees import Fp8Sums, Kernel, sku_of
from quantplan.ops.gemm.heuristics import persistent
from quantplan.ops.gemm.heuristics.cost_model import Estimate, Terms
from quantplan.ops.gemm.heuristics.persistent import Choice
from quantplan.ops.gemm.heuristics.promises import fp8_accumulation_drawback, most_roundings
from quantplan.ops.gemm.problem import GemmProblem, recipe
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Axis, Constants, Launch, TensorMap, divisor
from quantplan_kernels.schedules.cuda.gemm.configs import (
    CHUNK,
    SLICE_BYTES,
    STAGED_ROWS,
    VECTOR,
    WARP,
    PackedConfig,
    ScaledConfig,
)

_STAGING = {"threads": 128, "registers": 32}
_BAND_TOKENS = 2048  # that stay in L2 while all the weights meet them


def _objection(hopper: bool, problem: GemmProblem) -> str | None:
    if hopper != problem.on_hopper:
        return "`wgmma` is Hopper's alone" if hopper else "Hopper has `wgmma`"
    if problem.transposed and problem.activation_bytes != 2:
        return "it transposes only 16-bit weights"
    if problem.format and problem.quantized is ElementKind.FP8E4M3 and not hopper:
        return "only `wgmma` takes FP8 that is decoded in registers"
    work_units = problem.largest.m_tiles(8) * ceil_div(problem.gemm_n, 128) * ceil_div(problem.gemm_k, 128)
    objection = not_for_tensor_cores(problem) or nothing_to_multiply(problem) or too_large(problem, work_units)
    return objection or (None if persistent.choose(problem) else "no tile fits in shared memory")


def _choice(problem: GemmProblem) -> Choice:
    choice = persistent.choose(problem)
    assert choice
    return choice


def _terms(problem: GemmProblem) -> Terms:
    terms = (choice := _choice(problem)).terms(problem)
    return terms | choice.format_terms(problem, terms)


@cache
def _options(config: PackedConfig | ScaledConfig) -> dict[str, int]:
    return {"threads": config.threads, "registers": config.registers, **asdict(config)}


def _launch(problem: GemmProblem, choice: Choice, mainloop: str, own: Constants, **how: Any) -> Launch:
    """Return a mainloop's launch, with the tile scheduler's arguments."""
    config, work, workspace = choice.config, choice.work(problem), choice.workspace(problem)
    scheduler: Constants = {
        **work._asdict(),
        **{name: divisor(getattr(work, name)) for name in ("n_tiles", "k_tiles", "workers")},
        "flags_start": workspace.flags_start,
        "partials_start": workspace.partials_start,
    }
    how |= {"shared_bytes": config.shared_bytes, "cluster": config.cluster}
    ctas, table = work.workers * config.cluster, choice.table(problem)
    return problem.launch(f"gemm.mainloops.{mainloop}", _options(config), ctas, {**scheduler, **own}, table, **how)


def _packed_maps(problem: GemmProblem, config: PackedConfig) -> tuple[TensorMap, ...]:
    """A plane of scales that is not laid out as a stage has it gets rows of no bytes, which TMA cannot read."""
    k, (codes, *scales) = problem.k, problem.weights.planes
    maps = [
        problem.weight_map(
            codes.name,
            problem.weights.packed_bytes(k),
            config.block_n,
            config.row_pitch,
            config.swizzles_weights,
        )
    ]
    for plane in scales:
        as_staged = k % plane.weights == 0 and config.scale_pitch * plane.weights == 4 * CHUNK
        maps.append(
            problem.weight_map(plane.name, as_staged * 4 * k // plane.weights, config.block_n, config.scale_pitch)
        )
    return tuple(maps)


def _staging(problem: GemmProblem, choice: Choice, config: PackedConfig) -> Launch:
    """It asks for some shared memory only so that the SM keeps its split for the kernel that follows."""
    table, k_blocks = choice.table(problem), persistent.staged_k_blocks(problem)
    options = {
        **_STAGING,
        "transposed": config.transposed,
        "interleaved": config.interleaved,
        "reorders": problem.reorders,
    }
    types = (
        {"element": "f32", "quantized": problem.quantized.value}
        if problem.quantized
        else {"element": "f32" if config.splits_f32 else "bf16"}
    )
    kernel = recipe("multiply", "gemm.stage_activations", options, **types, routing=table and "sorted")
    sizes: Constants = {
        "m": problem.m,
        "k": problem.k,
        "gemm_k": problem.gemm_k,
        "staged_start": choice.workspace(problem).staged_start,
        "k_blocks": divisor(k_blocks),
        "block_m": divisor(config.block_m),
    }
    rows = table.tiles * config.block_m if table else problem.m * (1 + config.splits_f32)
    ctas = k_blocks * ceil_div(rows, _STAGING["threads"] // WARP * STAGED_ROWS)
    operands = words("activation", "activation_padding", "column_order", "workspace")
    launch = Launch(kernel, ctas, operands, sizes, shared_bytes=VECTOR, pdl=config.hopper)
    return table.routing.routed(launch, table) if table else launch


def _packed(problem: GemmProblem) -> Program:
    config = (choice := _choice(problem)).config
    assert isinstance(config, PackedConfig)
    workspace, maps = choice.workspace(problem), _packed_maps(problem, config) if config.hopper else ()
    tokens_per_weight = problem.slots / (problem.routing.experts if problem.routing else 1)
    own = {
        "staged_start": workspace.staged_start,
        "staged_tile_bytes": workspace.staged_tile_bytes,
        "row_bytes": problem.weights.packed_bytes(problem.k),
        "has_tensor_maps": int(all(one.row_bytes for one in maps)),
        "read_once": int(tokens_per_weight <= config.tokens and not problem.transposed),
        "constant_weight": int(problem.constant_weight),
    }
    if config.sorts:
        own |= {"table_start": config.sorted_table_start, "end_slot": problem.slots, **problem.output_rows}
    launches = [_launch(problem, choice, "packed", own, pdl=config.hopper, tensor_maps=maps)]
    if not config.gathers:
        launches = problem.after_sorting(choice.table(problem), [_staging(problem, choice, config), *launches])
    roundings = max(1, most_roundings(problem)) if config.activation_bits == 16 else 0
    details = (
        f"{config.block_n}x{config.block_m}",
        "round_once" * (roundings == 1),
        "2_scales" * (config.scales > 1),
        "skewed" * config.skewed,
        "gathering" * config.gathers,
    )
    variant, arch = ("wgmma", ArchSku.SM90A) if config.hopper else ("persistent_mma", ArchSku.SM80)
    sku = sku_of(problem, Kernel(variant, details, arch, roundings, Fp8Sums.LONG_TENSOR_CORES))
    return Program(sku, launches, problem.operations, workspace.end)


def _scaled(problem: GemmProblem) -> Program:
    config = (choice := _choice(problem)).config
    block_m, block_n, cluster = config.block_m, config.block_n, config.cluster
    work, table, hopper = choice.work(problem), choice.table(problem), problem.on_hopper
    m_tiles, height = work.tiles // work.n_tiles, _BAND_TOKENS // (block_m * cluster)
    last_band = (m_tiles - 1) // height
    box_tokens = min(problem.m, block_m)  # TMA takes longer over a row of zeros than over one that it reads
    own: Constants = {
        "box_tokens": box_tokens,
        "band_tiles": divisor(min(height, m_tiles) * work.n_tiles),
        "band_height": divisor(height),
        "last_band": last_band,
        "last_band_height": divisor(m_tiles - last_band * height),
    }
    maps = (
        TensorMap(
            "activation",
            problem.k * (problem.k % VECTOR == 0),
            SLICE_BYTES,
            (Axis(problem.m, box_tokens, problem.k, 1),),
            swizzled=True,
        ),
        problem.weight_map("weight", problem.k, block_n // cluster, SLICE_BYTES, swizzled=True),
    )
    launch = _launch(
        problem, choice, "scaled", own, pdl=problem.context.has_sm90, tensor_maps=maps if hopper and not table else ()
    )
    arch = problem.context.arch(ArchSku.SM90A if hopper else arch_for_codes(problem))
    sums = Fp8Sums.F16_TENSOR_CORES if arch is ArchSku.SM80 else Fp8Sums.TENSOR_CORES
    kernel = Kernel(
        "wgmma" if hopper else "tiled_mma", (f"{block_n}x{block_m}", "paired" * (cluster > 1)), arch, fp8_sums=sums
    )
    return Program(
        sku_of(problem, kernel),
        problem.after_sorting(table, [launch]),
        problem.operations,
        choice.workspace(problem).end,
    )


def _for_both(variants: tuple[str, str], method: str, model: str, **own: Any) -> tuple[Candidate[GemmProblem], ...]:
    """Return the candidates for Hopper and for other cards."""
    return tuple(
        Candidate(
            variant,
            BackendKind.CUDA,
            method,
            partial(_objection, hopper),
            estimate=Estimate(f"{model}_{variant}", _terms),
            **own,
        )
        for variant, hopper in zip(variants, (True, False), strict=True)
    )


PACKED = _for_both(("wgmma", "persistent_mma"), "decodes large tiles, for the tensor cores", "packed", build=_packed)
REQUANTIZED = _for_both(
    ("wgmma", "persistent_mma"), "decodes large tiles to 8 bits, for the tensor cores", "requantized", build=_packed
)
SCALED = _for_both(
    ("wgmma", "tiled_mma"), "stages tiles in shared memory", "scaled", build=_scaled, drawback=fp8_accumulation_drawback
)
