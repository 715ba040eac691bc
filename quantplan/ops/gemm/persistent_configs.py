"""Choosing how the persistent GEMM cuts up a problem, by a model of its time that is fitted to an H100."""

from collections.abc import Iterator
from functools import cache, lru_cache
from math import hypot
from typing import NamedTuple

from quantplan.core.binding import aligned
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan.planning.routing import Table
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE, SPAN
from quantplan_kernels.schedules.cuda.gemm.persistent.config import FLAG_BYTES, PersistentConfig

_FEW, _MANY, _WIDENED = (8, 16, 24, 32, 48, 64, 96, 128), (64, 128, 160, 192, 224, 256), (16, 32, 64)  # `block_m`
_FOR_EXPERTS = (16, 32, 64), (16, 32, 48, 64, 96, 144, 192, 224, 256)  # in place of the first two
_SPLITS = 2, 3, 4, 6, 8  # workers for each tile, where there are too few tiles for all


class Work(NamedTuple):
    """As `stream_k.py` describes it."""

    output_tiles: int
    tiles: int
    steps: int  # in a tile
    workers: int
    shared_tiles: int = 0
    share: int = 1


class Workspace(NamedTuple):
    """Where its parts lie. Experts' table comes before them."""

    flags_start: int
    partials_start: int
    staged_start: int
    tile_bytes: int  # of staged activations
    end: int


class Choice(NamedTuple):
    config: PersistentConfig
    sharers: int  # the most workers that share tiles; with 0, every tile goes whole

    def table(self, problem: GemmProblem) -> Table | None:
        """With experts: for as many slots at a time as the workspace can stage."""
        if not (routing := problem.routing):
            return None

        def size(slots: int) -> int:
            return self._workspace(problem, Table(routing, slots, self.config.tokens)).end

        slots = routing.round(problem.bucket * routing.top_k, size, problem.room)
        return Table(routing, min(slots, problem.slots), self.config.tokens)

    def work(self, problem: GemmProblem) -> Work:
        """Where there are enough tiles, over a wave of them is shared, so that no tile has more than two workers."""
        config, workers = self.config, self.sharers or problem.context.device.sm_count // self.config.cluster
        across = ceil_div(problem.outputs, config.block_n * config.cluster)
        down = table.tiles if (table := self.table(problem)) else ceil_div(problem.m, config.tokens)
        tiles, steps = across * down, ceil_div(problem.terms, config.block_k)
        if table and self.sharers:
            return Work(across, tiles, steps, min(tiles * steps, workers), tiles)
        if not self.sharers or tiles % workers == 0:
            return Work(across, tiles, steps, min(tiles, workers))
        shared = tiles % workers + workers * (tiles > workers)
        share = ceil_div(shared * steps, workers)
        return Work(across, tiles, steps, workers if tiles > shared else ceil_div(shared * steps, share), shared, share)

    def workspace(self, problem: GemmProblem) -> Workspace:
        return self._workspace(problem, self.table(problem))

    def _workspace(self, problem: GemmProblem, table: Table | None) -> Workspace:
        config, ctas = self.config, self.sharers * self.config.cluster
        flags, tiles = (aligned(table.nbytes), table.tiles) if table else (0, ceil_div(problem.bucket, config.tokens))
        staged = flags + ctas * (FLAG_BYTES + config.partial_bytes)
        tile = 2 * config.block_m * CHUNK * ceil_div(problem.terms, CHUNK)
        return Workspace(flags, flags + ctas * FLAG_BYTES, staged, tile, staged + tiles * tile)

    def microseconds(self, problem: GemmProblem) -> float:
        if table := self.table(problem):
            return self._microseconds_for_experts(problem, table)
        config, (across, tiles, steps, workers, shared, share) = self.config, self.work(problem)
        busiest = share * bool(shared) + ceil_div(tiles - shared, workers) * steps
        imbalance = busiest * (problem.context.device.sm_count // config.cluster) / (tiles * steps)
        token_bytes = 2 * problem.terms * (1 + config.widened)
        time = (3.1 if config.hopper else 4.8) + problem.m * token_bytes / 1.65e6  # to start, and to stage activations
        time += overlapped(busiest * _step_microseconds(config), problem.weight_bytes / 2.48e6 * imbalance**0.33)
        time += config.transposed * (0.4 + 0.5 * _area(config) * ceil_div(tiles, workers))
        if shared and (others := ceil_div(steps, share) - (steps % share == 0)):
            time += _sharing_microseconds(config, others)
            # Workers that are out of step with each other need all of their activations in L2 at once.
            time += max(0, ceil_div(shared, across) * config.tokens * token_bytes - 15e6) / 1e6
        return time

    def _microseconds_for_experts(self, problem: GemmProblem, table: Table) -> float:
        """Only for comparing tiles. Each round leaves every expert a last tile that is not full."""
        config, rounds = self.config, ceil_div(problem.slots, table.slots)
        tiles = rounds * table.routing.likely_tiles(table.slots, config.tokens) * problem.outputs / config.block_n
        return tiles * _tile_microseconds(problem, config) / problem.context.device.sm_count


def _tile_microseconds(problem: GemmProblem, config: PersistentConfig) -> float:
    return problem.terms / config.block_k * _step_microseconds(config)


def _area(config: PersistentConfig) -> float:
    return config.block_m * config.block_n / 2**14


def _sharing_microseconds(config: PersistentConfig, others: int) -> float:
    """For the owner of a tile to add so many workers' partial sums."""
    return 0.95 + _area(config) * (3.8 + 0.52 * others) + 0.07 * ceil_div(others, config.gathered)


def _step_microseconds(config: PersistentConfig) -> float:
    width = config.block_m / 256
    if config.transposed:
        each = 0.26 + 0.3 * width
    else:
        each = (0.178 + 0.78 * width + 0.15 * config.round_once * (1 - width)) * (1 + 0.82 * config.widened)
    by_mma = 0 if config.hopper else (0.146 + 0.625 * width) * config.block_k / CHUNK
    return (each + by_mma) * (config.warpgroups + 0.82)


def overlapped(a: float, b: float) -> float:
    """The time of two things that go on at once: the longer, and up to a fifth more where they are close."""
    return float(hypot(a * a, b * b) ** 0.5)


@cache
def _fits(config: PersistentConfig) -> bool:
    return config.fits


def _rounds_in_f32(problem: GemmProblem) -> bool:
    """Some formats' quick way rounds only once as it is."""
    is_quick = not (problem.element is ElementKind.F32 or problem.transposed)
    return problem.most_roundings < 4 and not (is_quick and problem.format.rounds_once(problem.element))


def config_for(problem: GemmProblem, block_m: int, warpgroups: int) -> PersistentConfig:
    format, k, hopper, widened = problem.format, problem.k, problem.on_hopper, problem.element is ElementKind.F32
    return PersistentConfig(
        format=format.name,
        hopper=hopper,
        shared_limit=problem.context.device.shared_bytes,
        block_m=block_m,
        warpgroups=warpgroups,
        cluster=2 if hopper and (block_m > 96 or problem.transposed) else 1,
        round_once=_rounds_in_f32(problem),
        widened=widened,
        transposed=problem.transposed,
        scales=format.staged_scales(SPAN, k),
        skewed=bool((format.packed_bytes(k) | format.packed_bytes(CHUNK)) % PIECE),
    )


def _configs(problem: GemmProblem) -> Iterator[PersistentConfig]:
    """The smallest tile that holds the tokens, and for a small weight some that make more tiles."""
    hopper, widened, once = problem.on_hopper, problem.element is ElementKind.F32, problem.most_roundings < 4
    few, many = _FOR_EXPERTS if problem.routing else (_FEW, _MANY)
    sizes = _WIDENED if widened else (64, 128, 256) if problem.transposed else many if once else few
    usable = [size for size in sizes if hopper or (size <= 128 and size % 16 == 0)]
    for size in usable:
        if problem.routing or size in (32, 64, 128) or size >= min(problem.m * (1 + widened), 160, usable[-1]):
            groups = (2, 3) if hopper and 16 < size <= _FEW[-1] and not _rounds_in_f32(problem) else (2,)
            fitting = [one for count in groups if _fits(one := config_for(problem, size, count))]
            yield from fitting[-1:] if problem.routing else fitting
        if size >= problem.m * (1 + widened):
            break


def _choices(problem: GemmProblem) -> Iterator[Choice]:
    for config in _configs(problem):
        tiles, workers = Choice(config, 0).work(problem).tiles, problem.context.device.sm_count // config.cluster
        sharers = [0, *(tiles * split for split in _SPLITS if tiles * split < workers), workers]
        if problem.routing:  # the last wave of whole tiles is half empty, on average; of equals, the first wins
            pays = _sharing_microseconds(config, 1) < _tile_microseconds(problem, config) / 2
            sharers = [workers] * pays + [0]
        yield from (Choice(config, count) for count in sharers)


def choose(problem: GemmProblem) -> Choice | None:
    """The fastest that fits the workspace, or else the one that needs least of it."""
    return _choose(problem._replace(m=problem.bucket))


@lru_cache(maxsize=4096)
def _choose(problem: GemmProblem) -> Choice | None:
    def cost(choice: Choice) -> tuple[int, float]:
        return max(choice.workspace(problem).end, problem.room, 0), choice.microseconds(problem)

    return min(_choices(problem), key=cost, default=None)
