"""Choosing how the few-token GEMM on packed weights cuts up a problem, and laying out its shared memory."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from quantplan.ops.gemm.heuristics.cost_model import BYTES_PER_MICROSECOND, Terms, overlapped
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan_kernels.dsl.cuda.pipeline import MOST_STAGES
from quantplan_kernels.schedules.cuda.gemm.configs import (
    BOX_WORD,
    CHUNK,
    SPAN,
    SPAN_PITCH,
    SPAN_SUM_TOKENS,
    VECTOR,
    FewTokensConfig,
    odd_pitch,
)

_TILE_TOKENS = 32, 16, 8, 4, 2  # the most that fit are taken
_SHARING_TOKENS = 4  # the most with which a CTA takes half of an SM
_RESERVED_BYTES = 1024  # of an SM's shared memory, for each CTA


class Stages(NamedTuple):
    start: int
    stage_bytes: int
    num_stages: int

    @property
    def end(self) -> int:
        return self.start + self.stage_bytes * self.num_stages


class Choice(NamedTuple):
    """It holds for every `m` in a bucket."""

    config: FewTokensConfig
    tokens: int  # in an M tile
    warps_k: int
    row_pitch: int
    scale_starts: tuple[int, ...]
    scale_pitches: tuple[int, ...]
    resident: bool  # all of the activations stay in shared memory
    partials: Stages
    activations: Stages
    weights: Stages

    @property
    def block_n(self) -> int:
        return self.config.consumer_warps // self.warps_k * self.config.warp_rows

    def k_tiles(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.warps_k * CHUNK)

    def row_groups(self, problem: GemmProblem) -> int:
        """Return the rows of all M tiles together, in groups of 16."""
        return (problem.m if problem.sums_experts else problem.m_tiles(self.tokens)) * ceil_div(problem.n, 16)

    def ctas(self, problem: GemmProblem) -> int:
        return min(self.row_groups(problem), problem.context.device.sm_count)

    def terms(self, problem: GemmProblem) -> Terms:
        """Return the parts of its time, in microseconds. The busiest CTA sets it.

        The constants are fitted to a sweep of every choice on an H200, so as to pick the fastest.
        """
        config, stage_size = self.config, self.weights.stage_bytes / 2**15
        rows = 16 * ceil_div(self.row_groups(problem), self.ctas(problem))
        tiles = ceil_div(rows, self.block_n) * (problem.top_k if problem.sums_experts else 1)
        stage = self._stage_microseconds(problem) + 0.27 * stage_size / self.weights.num_stages
        reading = 0.64 * (problem.slots if problem.routing else 1) * problem.weight_bytes / BYTES_PER_MICROSECOND
        starts_early = config.shares_sm and self.resident and problem.constant_weight
        return {
            "launches": 1.49,
            "starting": 0.67 * (not starts_early) + 0.24 * stage_size,
            "waiting": min(self.tokens, 4) / 2 * (config.hopper and not (problem.constant_weight or problem.routing)),
            "without_pdl": 3.46 * (not config.hopper),
            "routing": 1.41 * bool(problem.routing),
            "gathering": (1 if self.resident else tiles) * self.tokens * problem.k * 2.24e-5,
            **overlapped(multiplying=tiles * self.k_tiles(problem) * stage, reading=reading),
            "storing": 0.81 * config.warp_rows / 16 + tiles * (0.21 + self.tokens * self.block_n * 9.6e-4),
        }

    def uses_tma(self, problem: GemmProblem) -> bool:
        """Tell whether a tensor map can describe the codes. A box is at most 256 words wide."""
        fits = self.row_pitch <= 256 * BOX_WORD and problem.weights.packed_bytes(problem.k) % VECTOR == 0
        return self.config.hopper and fits

    def _stage_microseconds(self, problem: GemmProblem) -> float:
        """Either the consumers or the loader of weights set the pace. Its few warps are slow at all but asking TMA."""
        config, is_wide = self.config, not problem.has_4_bit_codes
        multiplying = 0.35 + 0.12 * is_wide + (0.18 * config.token_tiles - 0.09) * (not config.sums_by_span)
        by_bytes = (0.96 if config.hopper else 0.5) * self.weights.stage_bytes / 2**15
        by_rows = 0.007 * self.block_n * (self.warps_k == 1)  # a row of one chunk takes longer to find than to copy
        copying = 0 if self.uses_tma(problem) else max(by_bytes, by_rows)
        loading = 0.13 + 0.21 * len(self.scale_pitches) * ceil_div(self.block_n, 64) + copying
        return sum(overlapped(consumers=0.3 + config.warp_rows / 16 * multiplying, loader=loading).values())


def _config(problem: GemmProblem, tokens: int, warp_rows: int, shares_sm: bool) -> FewTokensConfig:
    format = problem.weights
    alignment = gcd(format.alignment(SPAN), format.packed_bytes(problem.k), VECTOR)
    block_m = SPAN_SUM_TOKENS if tokens <= SPAN_SUM_TOKENS else max(8, 1 << (tokens - 1).bit_length())
    span_runs = format.span_runs(SPAN, problem.k)
    return FewTokensConfig(
        format.name, problem.context.has_sm90, block_m, warp_rows, alignment, span_runs, problem.sums_experts, shares_sm
    )


def _for_tma(size: int) -> int:
    """Round up to the alignment that TMA needs of a box."""
    return ceil_div(size, 128) * 128


def _lay_out(problem: GemmProblem, config: FewTokensConfig, tokens: int, warps_k: int) -> Choice | None:
    """Fit the pipelines into a share of an SM's shared memory. The weights get all that the others leave."""
    format, block_k = problem.weights, warps_k * CHUNK
    block_n, k_tiles = config.consumer_warps // warps_k * config.warp_rows, ceil_div(problem.k, block_k)
    room = (problem.context.device.shared_bytes + _RESERVED_BYTES) // (1 + config.shares_sm) - _RESERVED_BYTES
    row_pitch = odd_pitch(format.packed_bytes(block_k) + VECTOR - config.alignment)
    pitches = tuple(odd_pitch(size + VECTOR - 1) for size in format.scale_bytes(block_k)) if config.span_runs else ()
    starts = tuple(block_n * (row_pitch + sum(pitches[:plane])) for plane in range(len(pitches)))
    weight_stage_bytes, activation_stage_bytes = (
        _for_tma(block_n * (row_pitch + sum(pitches))),
        _for_tma(warps_k * tokens * 4 * SPAN_PITCH),
    )
    partials = Stages(config.stages_start, _for_tma(warps_k * tokens * (block_n + 4) * 4), 1)
    room -= partials.end + VECTOR  # a decoder may read a little past its span
    can_stay = not problem.routing and problem.m <= tokens and k_tiles <= MOST_STAGES
    resident = can_stay and k_tiles * activation_stage_bytes + 2 * weight_stage_bytes <= room
    activations = Stages(
        partials.end,
        activation_stage_bytes,
        k_tiles if resident else min(3, room // (activation_stage_bytes + weight_stage_bytes)),
    )
    depth = min(MOST_STAGES, (room - activations.num_stages * activation_stage_bytes) // weight_stage_bytes)
    if depth < 2 or (activations.num_stages < 2 and not resident):
        return None
    weights = Stages(activations.end, weight_stage_bytes, depth)
    return Choice(config, tokens, warps_k, row_pitch, starts, pitches, resident, partials, activations, weights)


def choices(problem: GemmProblem) -> list[Choice]:
    """With PDL and the fewest tokens, every kernel that can takes half of an SM, even if it would be faster with all.

    Behind a kernel that takes whole SMs, two CTAs of the next would land on each SM that falls free first.
    Experts gain nothing by an early start, as they must wait for their ids.
    """
    if problem.context.has_sm90 and problem.m <= _SHARING_TOKENS and not problem.routing:
        heights = (16, 32) if problem.weights.interleaves else (16,)  # other decoders would spill registers
        halves = _fitting(problem, problem.m, heights, shares_sm=True)
        if halves := [one for one in halves if one.resident or problem.m <= SPAN_SUM_TOKENS]:
            return halves
    counts = [1] if problem.routing else [ceil_div(problem.m, ceil_div(problem.m, most)) for most in _TILE_TOKENS]
    return next(filter(None, (_fitting(problem, tokens, (16, 32), shares_sm=False) for tokens in counts)), [])


def _fitting(problem: GemmProblem, tokens: int, heights: tuple[int, ...], shares_sm: bool) -> list[Choice]:
    configs = (_config(problem, tokens, warp_rows, shares_sm) for warp_rows in heights)
    laid_out = (_lay_out(problem, config, tokens, warps_k) for config in configs for warps_k in (8, 4, 2, 1))
    return [*filter(None, laid_out)]


def choose(problem: GemmProblem) -> Choice | None:
    return _choose(problem.largest)


@lru_cache(maxsize=4096)
def _choose(problem: GemmProblem) -> Choice | None:
    promised = problem._replace(constant_weight=True)  # the promise changes no kernel, and so no bits
    return min(choices(problem), key=lambda choice: sum(choice.terms(promised).values()), default=None)
