"""Choosing a persistent GEMM's tile shape, and whether to use stream-K, by a model of its time on an H100."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from quantplan.core.binding import aligned
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.heuristics.cost_model import BYTES_PER_MICROSECOND, Terms, decoding, overlapped
from quantplan.ops.gemm.heuristics.promises import QUICK_ROUNDINGS, most_roundings
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.ops.gemm.routing import SortedTable, slots_per_round
from quantplan.planning.granularity import ceil_div
from quantplan_kernels.jobs.gemm import GROUP
from quantplan_kernels.schedules.cuda.gemm.configs import (
    CHUNK,
    FLAG_BYTES,
    SLICE_BYTES,
    SPAN,
    VECTOR,
    PackedConfig,
    PersistentConfig,
    ScaledConfig,
)

# `block_m` on packed weights: where they are decoded quickly, where they are rounded once, and for other activations.
_QUICK, _ROUNDED_ONCE = (8, 16, 24, 32, 48, 64, 96, 128), (64, 128, 160, 192, 224, 256)
_QUICK_FOR_EXPERTS, _ROUNDED_ONCE_FOR_EXPERTS = (16, 32, 64), (16, 32, 48, 64, 96, 144, 192, 224, 256)
_GATHERED = 8, 16
_TRANSPOSED, _F32, _S8, _FP8 = (64, 128, 256), (16, 32, 64), (16, 32, 64, 128, 192, 256), (16, 32, 64, 128)
_SCALED_TILES = {  # with `wgmma` and without: `block_m`, `block_n` and the CTAs of a cluster
    True: (
        *((128, 256, 2), (128, 256, 1), (128, 224, 2), (128, 192, 2), (128, 128, 2), (128, 128, 1), (128, 64, 1)),
        *((64, 128, 1), (64, 64, 1), (64, 32, 1)),
    ),
    False: ((128, 128, 1), (128, 64, 1), (64, 128, 1), (64, 64, 1)),
}
_SPLITS = 2, 3, 4, 6, 8  # workers for each tile, where there are too few tiles for all
_CYCLES_PER_MICROSECOND, _L2_BYTES_PER_CYCLE = 1700, 40  # for one SM
_GATHERING = 0.066  # microseconds that the gathering warps need for each token of a K tile
_L2_BYTES = 15e6  # that activations can count on


class Work(NamedTuple):
    """The arguments of `tile_scheduler.py`."""

    n_tiles: int
    tiles: int
    k_tiles: int
    workers: int
    streamed_tiles: int = 0
    share: int = 1


class Workspace(NamedTuple):
    """Where its parts lie. The experts' table comes before them."""

    flags_start: int
    partials_start: int
    staged_start: int
    staged_tile_bytes: int
    end: int


class Choice(NamedTuple):
    config: PersistentConfig
    streaming_workers: int  # the most that share tiles under stream-K; with 0, every tile goes whole

    @property
    def gathers(self) -> bool:
        return isinstance(self.config, PackedConfig) and self.config.gathers

    def table(self, problem: GemmProblem) -> SortedTable | None:
        """With experts, return one for as many slots at a time as the workspace can stage."""
        if not (routing := problem.routing):
            return None
        if self.gathers:
            return SortedTable(routing, problem.slots, self.config.tokens, in_shared=True)

        def size(slots: int) -> int:
            return self._workspace(problem, SortedTable(routing, slots, self.config.tokens)).end

        slots = slots_per_round(problem.largest.slots, size, problem.room)
        return SortedTable(routing, min(slots, problem.slots), self.config.tokens)

    def work(self, problem: GemmProblem) -> Work:
        """Where there are enough tiles, over a wave of them is streamed, so that no tile has more than two workers."""
        config, (down, across) = self.config, self.config.cluster_shape
        workers = self.streaming_workers or _all_workers(problem, config)
        n_tiles, k_tiles = ceil_div(problem.gemm_n, config.block_n * across), ceil_div(problem.gemm_k, config.block_k)
        tiles = n_tiles * (table.tiles if (table := self.table(problem)) else ceil_div(problem.m, config.tokens * down))
        if table and self.streaming_workers:
            return Work(n_tiles, tiles, k_tiles, min(tiles * k_tiles, workers), tiles)
        if not self.streaming_workers or tiles % workers == 0:
            return Work(n_tiles, tiles, k_tiles, min(tiles, workers))
        streamed = tiles % workers + workers * (tiles > workers)
        share = ceil_div(streamed * k_tiles, workers)
        busy = workers if tiles > streamed else ceil_div(streamed * k_tiles, share)
        return Work(n_tiles, tiles, k_tiles, busy, streamed, share)

    def workspace(self, problem: GemmProblem) -> Workspace:
        return self._workspace(problem, self.table(problem))

    def _workspace(self, problem: GemmProblem, table: SortedTable | None) -> Workspace:
        config, ctas = self.config, self.streaming_workers * self.config.cluster
        flags, m_tiles = (aligned(table.nbytes), table.tiles) if table else (0, ceil_div(problem.bucket, config.tokens))
        staged = flags + ctas * (FLAG_BYTES + config.partial_bytes)
        tile = staged_k_blocks(problem) * 4 * SLICE_BYTES * config.block_m if self._stages(problem) else 0
        return Workspace(flags, flags + ctas * FLAG_BYTES, staged, tile, staged + m_tiles * tile)

    def _stages(self, problem: GemmProblem) -> bool:
        """Tell whether a launch ahead copies the activations to the workspace."""
        return bool(problem.format) and not self.gathers

    def format_terms(self, problem: GemmProblem, terms: Terms) -> Terms:
        """Return what a format adds: its own decoding, and rows that TMA cannot take."""
        if not (format := problem.format):
            return {}
        rows = [format.packed_bytes(problem.k), *(4 * problem.k // plane.weights for plane in format.planes[1:])]
        routing, tokens = problem.routing, self.config.tokens
        by_threads = self.config.hopper and any(size % VECTOR for size in rows)
        return {
            **decoding(problem, routing.likely_tiles(problem.slots, tokens) if routing else problem.m_tiles(tokens)),
            "copying": (terms["multiplying"] + terms["reading"]) / 2 * by_threads,
        }

    def terms(self, problem: GemmProblem) -> Terms:
        """Return the parts of its time that tell one choice from another, in microseconds."""
        config, table = self.config, self.table(problem)
        token_bytes = problem.gemm_k * problem.activation_bytes
        gathering, staging = (2.3, 3.1) if config.hopper else (2.8, 4.8)
        start = {
            "launches": gathering if self.gathers else staging,
            "staging": self._stages(problem) * problem.slots * token_bytes / 1.65e6,
        }
        if table:
            return start | self._terms_for_experts(problem, table)
        n_tiles, tiles, k_tiles, workers, streamed, share = self.work(problem)
        busiest = share * bool(streamed) + ceil_div(tiles - streamed, workers) * k_tiles
        imbalance = busiest * _all_workers(problem, config) / (tiles * k_tiles)
        reading = problem.weight_bytes / BYTES_PER_MICROSECOND * imbalance**0.33
        terms = start | overlapped(multiplying=busiest * _k_tile_microseconds(config), reading=reading)
        if self.gathers and config.hopper:  # its warps slow the consumers, and staging overlaps the kernel ahead
            terms["gathering"] = 0.15 * busiest
        terms["storing"] = 0.4 * problem.transposed + _epilogue_microseconds(config) * ceil_div(tiles, workers)
        if streamed and (others := ceil_div(k_tiles, share) - (k_tiles % share == 0)):
            terms["reducing"] = _reduction_microseconds(config, others)
            # Workers that are out of step with each other need all of their activations in L2 at once.
            terms["spilling"] = max(0, ceil_div(streamed, n_tiles) * config.tokens * token_bytes - _L2_BYTES) / 1e6
        return terms

    def _terms_for_experts(self, problem: GemmProblem, table: SortedTable) -> Terms:
        """Each round leaves every expert a last tile that is not full."""
        config, routing, rounds = self.config, table.routing, ceil_div(problem.slots, table.slots)
        tiles = rounds * routing.likely_tiles(table.slots, config.tokens) * problem.gemm_n / config.block_n
        sm_count = problem.context.device.sm_count
        multiplying = tiles * (_tile_microseconds(problem, config) + _epilogue_microseconds(config)) / sm_count
        reading = routing.likely_experts(table.slots) * rounds * problem.weight_bytes / BYTES_PER_MICROSECOND
        sorting = {"sorting_in_shared": 2.0} if self.gathers else {"sorting": 5.0 * rounds}
        changing = {"changing_tiles": tiles / sm_count} if problem.format else {}  # consumers wait for the first scales
        return sorting | changing | overlapped(multiplying=multiplying, reading=reading)


def staged_k_blocks(problem: GemmProblem) -> int:
    """Return how many blocks of four K slices a staged token has."""
    return ceil_div(problem.gemm_k, CHUNK * (2 if problem.quantized else 1))


def _all_workers(problem: GemmProblem, config: PersistentConfig) -> int:
    return max(1, problem.context.device.sm_count // config.cluster)


def _area(config: PersistentConfig) -> float:
    return config.block_m * config.block_n / 2**14


def _tile_microseconds(problem: GemmProblem, config: PersistentConfig) -> float:
    return problem.gemm_k / config.block_k * _k_tile_microseconds(config)


def _reduction_microseconds(config: PersistentConfig, others: int) -> float:
    """Return the time for the owner of a tile to add so many workers' partial accumulators."""
    return 0.95 + _area(config) * (3.8 + 0.52 * others) + 0.07 * ceil_div(others, config.partials_in_flight)


def _epilogue_microseconds(config: PersistentConfig) -> float:
    """The packed mainloop's is part of its K tiles' time, as that was fitted."""
    if isinstance(config, PackedConfig):
        return 0.5 * _area(config) * config.transposed
    return _area(config) * (0.6 if config.hopper else 1.2)


def _k_tile_microseconds(config: PersistentConfig) -> float:
    """Return a CTA's time for one K tile. The packed mainloop's constants are fitted to a sweep of tiles on an H100."""
    if isinstance(config, ScaledConfig):  # the tensor cores, shared memory or L2 holds it up
        multiplying = config.block_m * config.block_n * GROUP / (4096 if config.hopper else 2048)
        reading = (
            config.block_m // 64 * (64 + config.block_n)
            if config.hopper
            else config.consumers // 32 * sum(config.warp_shape)
        )
        loading = (config.block_m + config.block_n / config.cluster) * GROUP / _L2_BYTES_PER_CYCLE
        return max(multiplying, reading, loading) / _CYCLES_PER_MICROSECOND
    assert isinstance(config, PackedConfig)
    width, overhead = config.block_m / 256, 0.82
    if config.activation_bits == 8:
        each, overhead = 0.29 + 0.38 * width, 0.14
    elif config.transposed:
        each = 0.26 + 0.3 * width
    else:
        each = (0.178 + 0.78 * width + 0.15 * config.round_once * (1 - width)) * (1 + 0.82 * config.splits_f32)
    by_mma_sync = 0 if config.hopper else (0.146 + 0.625 * width) * config.k_slices / 4
    return max((each + by_mma_sync) * (config.block_n / 64 + overhead), _GATHERING * config.block_m * config.gathers)


@cache
def _fits(config: PackedConfig) -> bool:
    return config.fits


def _decodes_in_f32(problem: GemmProblem) -> bool:
    """Tell whether decoding in 16 bits would round a weight more often than is promised."""
    is_quick = not (problem.element is ElementKind.F32 or problem.transposed)
    is_enough = most_roundings(problem) == QUICK_ROUNDINGS or (
        is_quick and problem.weights.rounds_once(problem.element)
    )
    return bool(problem.quantized) or not is_enough


def packed_config(problem: GemmProblem, block_m: int, block_n: int, gathers: bool = False) -> PackedConfig:
    format, k, hopper = problem.weights, problem.k, problem.on_hopper
    return PackedConfig(
        hopper=hopper,
        shared_limit=problem.context.device.shared_bytes,
        block_m=block_m,
        block_n=block_n,
        cluster=2 if hopper and (block_m > 96 or problem.transposed) else 1,
        format=format.name,
        round_once=_decodes_in_f32(problem),
        activation_bits=8 * problem.activation_bytes,
        transposed=problem.transposed,
        scales=format.staged_scales(SPAN, k),
        skewed=bool((format.packed_bytes(k) | format.packed_bytes(CHUNK)) % VECTOR),
        gathers=gathers,
        sorts=gathers and bool(problem.routing),
    )


def _block_ms(problem: GemmProblem) -> tuple[int, ...]:
    if problem.quantized:
        return _S8 if problem.is_exact else _FP8
    if problem.element is ElementKind.F32 or problem.transposed:
        return _TRANSPOSED if problem.transposed else _F32
    if most_roundings(problem) == QUICK_ROUNDINGS:
        return _QUICK_FOR_EXPERTS if problem.routing else _QUICK
    return _ROUNDED_ONCE_FOR_EXPERTS if problem.routing else _ROUNDED_ONCE


def _packed_configs(problem: GemmProblem) -> Iterator[PersistentConfig]:
    """Yield the smallest tile that holds the tokens, and for a small weight some that make more tiles."""
    hopper, columns = problem.on_hopper, problem.m * (2 if problem.activation_bytes == 4 else 1)
    usable = [size for size in _block_ms(problem) if hopper or (size <= 128 and size % 16 == 0)]
    # A third consumer warpgroup leaves each too few registers to decode in f32, or to promote many accumulators.
    widest_for_three = (
        (128 if problem.is_exact else 64) if problem.quantized else 0 if _decodes_in_f32(problem) else 128
    )

    def fitting(size: int, gathers: bool = False) -> list[PackedConfig]:
        heights = (128, 192) if hopper and (gathers or size > 16) and size <= widest_for_three else (128,)
        return [one for block_n in heights if _fits(one := packed_config(problem, size, block_n, gathers))]

    for size in _GATHERED[not hopper :] if problem.activation_bytes < 4 and not problem.transposed else ():
        if problem.routing:
            yield from (one for one in fitting(size, True)[-1:] if one.can_sort(problem.slots, problem.routing.experts))
        elif problem.m <= size:
            yield from fitting(size, True)[:1]  # taller tiles gain less by it than by staging
            break
    for size in usable:
        if problem.routing or size in (32, 64, 128) or size >= min(columns, 160, usable[-1]):
            yield from fitting(size)[-1:] if problem.routing else fitting(size)
        if size >= columns:
            break


def _scaled_configs(problem: GemmProblem) -> Iterator[PersistentConfig]:
    """A tile has no part of a second block of scales. A cluster needs two tiles of tokens on the same weights."""
    for block_m, block_n, cluster in _SCALED_TILES[problem.on_hopper]:
        straddles = problem.blockwise and GROUP % block_n and block_n % GROUP
        if not (straddles or (cluster > 1 and (problem.routing or problem.m <= block_m))):
            yield ScaledConfig(problem.on_hopper, problem.context.device.shared_bytes, block_m, block_n, cluster)


def choices(problem: GemmProblem) -> Iterator[Choice]:
    for config in _packed_configs(problem) if problem.format else _scaled_configs(problem):
        tiles, workers = Choice(config, 0).work(problem).tiles, _all_workers(problem, config)
        counts = [0, *(tiles * split for split in _SPLITS if tiles * split < workers), workers]
        if problem.routing:  # the last wave of whole tiles is half empty, on average; of equals, the first wins
            pays = _reduction_microseconds(config, 1) < _tile_microseconds(problem, config) / 2
            counts = [workers] * pays + [0]
        yield from (Choice(config, count) for count in counts)


def choose(problem: GemmProblem) -> Choice | None:
    """Return the fastest that fits the workspace, or else the one that needs least of it."""
    return _choose(problem.largest)


@lru_cache(maxsize=4096)
def _choose(problem: GemmProblem) -> Choice | None:
    def cost(choice: Choice) -> tuple[int, float]:
        return max(choice.workspace(problem).end, problem.room, 0), sum(choice.terms(problem).values())

    return min(choices(problem), key=cost, default=None)
