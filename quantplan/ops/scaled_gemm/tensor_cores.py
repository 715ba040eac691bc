"""Launching our own tensor-core GEMMs of codes: one for a few tokens, and one in tiles for more."""

from functools import partial

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.ops.scaled_gemm.problem import GROUP, ScaledProblem, Sums, wrong_element
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import Constants, TensorMap, divisor
from quantplan_kernels.schedules.cuda.scaled_gemm.config import FewTokensConfig, TiledConfig

_WIDEST_FEW = 32  # tokens
_LONGEST_EXACT_ROW = 2**17 - 1  # whose sum fits i32
_LARGEST_EXTENT = 2**30  # and the most tiles: the kernels count in 31 bits
_MOST_WARPS = 8
_TILES = {  # tokens, rows, and the CTAs of a cluster
    True: (
        (128, 256, 2),
        (128, 256, 1),
        (128, 224, 2),
        (128, 192, 2),
        (128, 128, 2),
        (128, 128, 1),
        (128, 64, 1),
        (64, 128, 1),
        (64, 64, 1),
        (64, 32, 1),
    ),
    False: ((128, 128, 1), (128, 64, 1), (64, 128, 1), (64, 64, 1)),
}
_VARIANTS = {True: "wgmma", False: "tiled_mma"}
_BAND_TOKENS = 2048
_REGISTERS = 168  # for each of three warpgroups
_L2_BYTES, _TILE_OVERHEAD = 40, 2  # that an SM gets in a cycle; and the steps that an epilogue is worth


def _objection(problem: ScaledProblem) -> str | None:
    if not problem.m * problem.n * problem.k:
        return wrong_element(problem) or "there is nothing to multiply"
    if problem.exact and problem.k > _LONGEST_EXACT_ROW:
        return f"a sum of more than {_LONGEST_EXACT_ROW} terms could overflow i32"
    tiles = (problem.bucket * problem.routing.top_k if problem.routing else ceil_div(problem.bucket, 8)) * ceil_div(
        problem.n, 16
    )
    too_large = max(problem.bucket, problem.n, problem.k, tiles) > _LARGEST_EXTENT
    return wrong_element(problem) or (f"it counts rows and tiles up to {_LARGEST_EXTENT}" if too_large else None)


def _arch(problem: ScaledProblem) -> ArchSku:
    return ArchSku.SM90 if problem.context.has_sm90 else ArchSku.SM89 if problem.is_fp8 else ArchSku.SM80


def _tokens(problem: ScaledProblem) -> int:
    """That meet one weight. With experts, twice their mean, which leaves few with more."""
    routing = problem.routing
    return (
        min(problem.bucket, ceil_div(2 * problem.bucket * routing.top_k, routing.experts))
        if routing
        else problem.bucket
    )


def _few_tokens(problem: ScaledProblem) -> Program:
    """A CTA reads the activations again, so it takes at least as many rows as tokens. Few CTAs get more warps."""
    block_m = min(_WIDEST_FEW, max(8, 1 << (_tokens(problem) - 1).bit_length()))
    config, table = (
        FewTokensConfig(block_m, 16 if block_m == 8 else 32),
        problem.table(block_m) if problem.m > 1 else None,
    )
    token_tiles = table.tiles if table else problem.slots if problem.routing else ceil_div(problem.m, block_m)
    row_tiles = ceil_div(problem.n, config.block_n)
    warps = (
        _MOST_WARPS
        if row_tiles * (token_tiles if problem.routing else 1) < 2 * problem.context.device.sm_count
        else _MOST_WARPS // 2
    )
    launch = problem.launch(
        "scaled_gemm.few_tokens",
        {"threads": 32 * _MOST_WARPS, **config._asdict()},
        row_tiles * token_tiles,
        {"token_tiles": divisor(token_tiles), "warps": warps},
        table,
        threads=32 * warps,
        shared_bytes=warps * config.warp_bytes,
        pdl=problem.context.has_sm90,
    )
    name = f"{config.block_n}x{config.block_m}"
    sku = problem.sku("mma", Sums.F16_TENSOR_CORES, name, "sorted" * bool(table), arch=_arch(problem))
    return problem.program(sku, launch, table)


def _cycles(problem: ScaledProblem, config: TiledConfig) -> float:
    """An estimate, from the waves of tiles and from what holds up a step: the tensor cores, shared memory or L2."""
    _, _, block_m, block_n, cluster = config
    down = ceil_div(problem.bucket, block_m * cluster)
    if routing := problem.routing:
        down = round(routing.likely_tiles(problem.bucket * routing.top_k, block_m))
    tiles = down * ceil_div(problem.n, block_n)
    multiplying = block_m * block_n * GROUP / (4096 if config.hopper else 2048)
    reading = config.consumers // 32 * sum(config.warp_shape) if not config.hopper else block_m // 64 * (64 + block_n)
    loading = (block_m + block_n / cluster) * GROUP / _L2_BYTES
    waves = ceil_div(tiles, max(1, problem.context.device.sm_count // cluster))
    return waves * (ceil_div(problem.k, GROUP) * max(multiplying, reading, loading) + _TILE_OVERHEAD * multiplying)


def _suits(problem: ScaledProblem, config: TiledConfig) -> bool:
    """A tile has no part of a second block of scales, and neighbouring tiles of tokens may meet other experts."""
    straddles = problem.grouped and GROUP % config.block_n and config.block_n % GROUP
    return not (straddles or (problem.routing and config.cluster > 1))


def _tiled(problem: ScaledProblem) -> Program:
    device, hopper = problem.context.device, problem.on_hopper
    configs = (TiledConfig(hopper, device.shared_bytes, *tile) for tile in _TILES[hopper])
    config = min(filter(partial(_suits, problem), configs), key=partial(_cycles, problem))
    _, _, block_m, block_n, cluster = config
    table, across = problem.table(block_m), ceil_div(problem.n, block_n)
    down = table.tiles if table else ceil_div(problem.m, block_m * cluster)
    height = _BAND_TOKENS // (block_m * cluster)
    last_band, workers = (down - 1) // height, min(down * across, max(1, device.sm_count // cluster))
    box_tokens = min(problem.m, block_m)  # TMA takes longer over a row of zeros than over one that it reads
    own: Constants = {
        "box_tokens": box_tokens,
        "tiles": down * across,
        "workers": workers,
        "row_tiles": divisor(across),
        "band_tiles": divisor(min(height, down) * across),
        "height": divisor(height),
        "last_band": last_band,
        "last_height": divisor(down - last_band * height),
    }
    maps = (
        TensorMap("activation", problem.m, problem.k, box_tokens, GROUP, swizzled=True),
        TensorMap("weight", problem.n, problem.k, block_n // cluster, GROUP, swizzled=True),
    )
    launch = problem.launch(
        "scaled_gemm.tiled",
        {"threads": config.threads, "registers": _REGISTERS, **config._asdict()},
        workers * cluster,
        own,
        table,
        shared_bytes=config.shared_bytes,
        cluster=cluster,
        pdl=problem.context.has_sm90,
        tensor_maps=maps if hopper and not table else (),
    )
    arch = problem.context.arch(ArchSku.SM90A if hopper else _arch(problem))
    sums = Sums.F16_TENSOR_CORES if arch is ArchSku.SM80 else Sums.FP8_TENSOR_CORES
    sku = problem.sku(_VARIANTS[hopper], sums, f"{block_n}x{block_m}", "paired" * (cluster > 1), arch=arch)
    return problem.program(sku, launch, table)


def _not_for_tiles(hopper: bool, problem: ScaledProblem) -> str | None:
    if hopper != problem.on_hopper:
        return "`wgmma` is Hopper's alone" if hopper else "Hopper has `wgmma`"
    return _objection(problem)


def _most_for_mma(problem: ScaledProblem) -> int:
    """Tokens. Tiles are faster for any number, once there is one for nearly every SM."""
    if problem.routing or not problem.on_hopper:
        return _WIDEST_FEW
    fills = ceil_div(problem.n, _TILES[True][-1][1]) >= 0.9 * problem.context.device.sm_count
    return 0 if fills else 8


def _too_many(problem: ScaledProblem) -> str | None:
    return "each CTA reads all of its tokens for a few rows" if _tokens(problem) > _most_for_mma(problem) else None


def _too_few(problem: ScaledProblem) -> str | None:
    most = _most_for_mma(problem)
    return f"up to {most} tokens its tiles are too few to read at full speed" if _tokens(problem) <= most else None


CANDIDATES = (
    Candidate("mma", BackendKind.CUDA, "reads weights straight into `mma.sync`", _objection, _few_tokens, _too_many),
    *(
        Candidate(
            variant,
            BackendKind.CUDA,
            "stages tiles in shared memory",
            partial(_not_for_tiles, hopper),
            _tiled,
            _too_few,
        )
        for hopper, variant in _VARIANTS.items()
    ),
)
